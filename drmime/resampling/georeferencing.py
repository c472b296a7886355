"""GeoTIFF tags for an output grid that is rescaled or widened."""

import numpy as np

from drmime.geometry.grid import GeoTiffTags

_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION, _KEY_DIRECTORY = 33550, 33922, 34264, 34735
_RASTER_TYPE_KEY, _PIXEL_IS_POINT = 1025, 2


def adjust_geotiff_tags(tags: GeoTiffTags, step: tuple[float, float], origin: tuple[int, int]) -> GeoTiffTags:
    """Tags for a grid whose pixels span `step` original pixels, and which starts at `origin` in its own pixels."""
    if step == (1, 1) and origin == (0, 0):
        return tags
    numbers = {code: np.array(value, float) for code, value in tags if not isinstance(value, str)}
    keys = _get_records(numbers, _KEY_DIRECTORY, 4)[1:]
    # Raster coordinates start at the first pixel's corner, or at its centre for PixelIsPoint.
    centre = 0.5 * ((keys[:, 0] == _RASTER_TYPE_KEY) & (keys[:, 3] == _PIXEL_IS_POINT)).any()
    offset = (np.array(origin) + centre) * step - centre  # original = output * step + offset
    tiepoints, scales = _get_records(numbers, _TIEPOINTS, 6), _get_records(numbers, _PIXEL_SCALE, 2)[:1]
    if len(tiepoints) == 1 and len(scales):
        # Many readers assume that a single tiepoint is at raster (0, 0), so its model position moves instead.
        tiepoints[:, 3:5] += (offset - tiepoints[:, :2]) * scales * (1, -1)
        tiepoints[:, :2] = 0
    else:
        tiepoints[:, :2] = (tiepoints[:, :2] - offset) / step
    scales *= step
    rows = _get_records(numbers, _TRANSFORMATION, 4)
    rows[:, 3] += rows[:, :2] @ offset
    rows[:, :2] *= step
    adjusted = (_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION)
    return tuple(
        (code, tuple(numbers[code].tolist()) if code in adjusted and code in numbers else value) for code, value in tags
    )


def _get_records(numbers: dict[int, np.ndarray], code: int, length: int) -> np.ndarray:
    """A writable (count, `length`) view of the complete records of tag `code`."""
    values = numbers.get(code, np.empty(0))
    return values[: len(values) // length * length].reshape(-1, length)
