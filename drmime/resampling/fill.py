"""The default value outside a warped image. It must never look like signal."""

import numpy as np

from drmime.geometry.box import Box
from drmime.io.image import Image, Level

_MIN_UNIFORM_FRACTION = 0.5
_UNIFORM_TOLERANCE = 0.04
_MIN_BRIGHTFIELD_LEVEL = 0.6
"""Of full scale, in every colour."""
_MIN_BACKGROUND_TO_PEAK = 0.8
_AIR_HOUNSFIELD_RANGE = (-1100, -900)
_CT_PADDING_VALUES = (-2000, -2048, -3024)
_MIN_AIR_FRACTION = 0.25


def estimate_fill(image: Image, level: Level, page: int) -> tuple[np.ndarray, str]:
    """One value per sample for a page of intensities, and its reason.

    The value is 0, except for brightfield colour, CT, and an image whose border is already NaN.
    """
    zeros = np.zeros(image.sample_count)
    is_colour = image.metadata.colour in ("rgb", "ycbcr", "cielab")
    if not is_colour and image.dtype.kind not in "if":
        return zeros, ""
    width, height = level.size
    edges = (0, 0, width, 1), (0, height - 1, width, height), (0, 0, 1, height), (width - 1, 0, width, height)
    border = _read_pixels(level, page, edges)
    finite = border[np.isfinite(border).all(axis=1)]
    if len(finite) <= _MIN_UNIFORM_FRACTION * len(border):
        return np.full(image.sample_count, np.nan), "as on the border"
    if is_colour and (background := _find_brightfield_background(image, level, page, finite)) is not None:
        return background, "brightfield background"
    is_air = (finite >= _AIR_HOUNSFIELD_RANGE[0]) & (finite <= _AIR_HOUNSFIELD_RANGE[1])
    is_air |= np.isin(finite, _CT_PADDING_VALUES)
    if is_air.mean() >= _MIN_AIR_FRACTION:
        return zeros + np.percentile(finite[is_air], 50, method="nearest"), "CT air"
    if image.metadata.colour == "ycbcr" and image.dtype.kind == "u":
        zeros[1:3] = 2 ** (8 * image.dtype.itemsize - 1)  # Zero chroma is green.
    return zeros, ""


def _read_pixels(level: Level, page: int, boxes: tuple[Box, ...]) -> np.ndarray:
    """(pixel count, samples) float64 values."""
    parts = [level.read(page, box) for box in boxes]
    return np.concatenate([part.reshape(-1, part.shape[2]) for part in parts]).astype(np.float64)


def _find_brightfield_background(image: Image, level: Level, page: int, border: np.ndarray) -> np.ndarray | None:
    median, low, high = np.percentile(border, (50, 0, 99), axis=0, method="nearest")
    is_uniform = (np.abs(border - median) <= _UNIFORM_TOLERANCE * np.maximum(high - low, np.abs(high))).all(axis=1)
    background: np.ndarray = median if is_uniform.mean() >= _MIN_UNIFORM_FRACTION else high
    colours = slice(3 if image.metadata.colour == "rgb" else 1)
    peak = high[colours].max()
    if image.dtype == np.uint8:
        full_scale = 255.0
    elif image.dtype.kind == "f":
        full_scale = 1.0 if peak <= 1 else 255.0
    elif image.path is not None:
        full_scale = max(2.0 ** np.ceil(np.log2(max(peak, 1))), 4096)  # 12 or 14 bits may be stored in 16.
    else:
        return None  # Three channels of a wide integer array may as well be fluorescence.
    is_bright = background[colours].min() >= _MIN_BRIGHTFIELD_LEVEL * full_scale and peak <= full_scale
    if not is_bright or median[colours].mean() <= full_scale / 2:
        return None
    if image.dtype != np.uint8:
        # The full scale is inferred, so also require that the specimen is no brighter than its background.
        width, height = level.size
        lines = (0, height // 2, width, height // 2 + 1), (width // 2, 0, width // 2 + 1, height)
        interior = np.nan_to_num(_read_pixels(level, page, lines)[:, colours])
        if background[colours].max() < _MIN_BACKGROUND_TO_PEAK * np.percentile(interior, 99):
            return None
    return background
