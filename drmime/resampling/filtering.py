"""What surrounds the interpolation of an image or a volume: a blur against aliasing, and the care of missing values."""

import math
from functools import partial

import numpy as np

from drmime.backends import Backend
from drmime.io.reduction import convert_pixels, get_working_dtype
from drmime.resampling.defaults import ResamplingOptions
from drmime.resampling.interpolation import Interpolation, Positions, VolumePositions, resample_pixels

_MIN_ANTIALIASED_STRIDE = 1.25
_SIGMA_PER_STRIDE = 0.5
_BLUR_TRUNCATION = 3.0
_MAX_SIGMA = 16.0
_CUBIC_RADIUS = 2


def resample_around_nodata(
    pixels: np.ndarray,
    positions: Positions | VolumePositions,
    out: np.ndarray,
    resampling: ResamplingOptions,
    nodata: np.generic | None,
    backend: Backend,
) -> None:
    """Interpolate, but copy the nearest pixel wherever a missing one would contribute or `nodata` would result.

    If `nodata` is given, `pixels` are floats with NaN for that value.
    """
    sample = partial(resample_pixels, pixels, positions, fill=resampling.fill, backend=backend)
    if nodata is None:
        sample(out, interpolation=resampling.interpolation)
        return
    values = np.empty(out.shape, pixels.dtype)
    sample(values, interpolation=resampling.interpolation)
    with np.errstate(invalid="ignore"):
        out[:] = convert_pixels(values, out.dtype)
        if (affected := np.isnan(values) | (out == nodata)).any():
            sample(values, interpolation="nearest")
            nearest = values[affected]
            out[affected] = np.where(np.isnan(nearest), nodata, convert_pixels(nearest, out.dtype))


def choose_blur(stride: tuple[float, ...], interpolation: Interpolation, factor: int = 1) -> tuple[float, ...]:
    """The Gaussian's sigma along x, y[, z], for an input that was reduced by `factor`.

    `stride` is the number of full-size input pixels that one output pixel spans along each axis.
    """
    if interpolation == "nearest" or max(stride) < _MIN_ANTIALIASED_STRIDE:
        return (0.0,) * len(stride)
    return tuple(min(_SIGMA_PER_STRIDE * math.sqrt(max((side / factor) ** 2 - 1, 0)), _MAX_SIGMA) for side in stride)


def get_filter_radius(interpolation: Interpolation, sigma: float) -> int:
    """How many input pixels around a position contribute to its value."""
    return 0 if interpolation == "nearest" else _CUBIC_RADIUS + math.ceil(_BLUR_TRUNCATION * sigma)


def blur_pixels(pixels: np.ndarray, sigma: tuple[float, ...]) -> np.ndarray:
    """Missing values stay where they are and do not spread."""
    from scipy.ndimage import gaussian_filter

    smooth = partial(gaussian_filter, sigma=(*sigma[::-1], 0), mode="mirror", truncate=_BLUR_TRUNCATION)
    values = pixels.astype(get_working_dtype(pixels.dtype))
    if (finite := np.isfinite(values)).all():
        return convert_pixels(smooth(values, output=values), pixels.dtype)
    np.divide(smooth(np.where(finite, values, 0)), smooth(finite.astype(values.dtype)), out=values, where=finite)
    return convert_pixels(values, pixels.dtype)
