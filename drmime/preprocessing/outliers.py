"""Remove values that are not part of the signal and would dominate its contrast: sentinels, hot pixels and flares."""

from dataclasses import dataclass, replace

import numpy as np

from drmime.geometry.box import Box
from drmime.preprocessing.source import ImageRegion, ImageSource
from drmime.preprocessing.statistics import resize_nearest

_SAMPLED_SIDE = 32
_NEIGHBOURS = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]).T[:, :, None]
_MIN_SPOT_SHOULDER = 0.15
"""Optics leave the neighbours of a real spot at least this fraction of its height."""
_MAX_EXCESS = 3.0
"""A value is extreme if it lies this many times the usual range beyond that range."""
_MIN_GRADIENT_AGREEMENT = 0.7
"""The fraction of neighbouring gradients that have the same sign, above which pixels show structure and not noise."""


@dataclass(frozen=True)
class CleanedSource:
    """An `ImageSource` that shows another one without its outliers."""

    source: ImageSource

    @property
    def size(self) -> tuple[int, int]:
        return self.source.size

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        return self.source.pixel_size

    def overview(self, side: int) -> ImageRegion:
        return remove_outliers(self.source.overview(side))

    def detail(self, box: Box, step: float) -> ImageRegion:
        return remove_outliers(self.source.detail(box, step))


def remove_outliers(region: ImageRegion) -> ImageRegion:
    pixels = region.pixels
    if pixels.dtype.kind == "b":
        return region
    sample = np.sort(pixels[_make_lattice(pixels)], axis=None)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return region
    if (sentinel := _find_sentinel(sample)) is not None:
        valid = (pixels != sentinel).all(axis=2)
        region = replace(
            region, mask=valid if region.mask is None else valid & resize_nearest(region.mask, valid.shape)
        )
        sample = sample[sample != sentinel]
    low, median, high = sample[[sample.size // 50, sample.size // 2, -1 - sample.size // 50]].tolist()
    limits = np.finfo(pixels.dtype) if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype)
    # In a reduced image, a real spot may be one pixel.
    if max(region.step) <= 1 and 2 * high - low < float(limits.max):
        pixels = _replace_hot_pixels(pixels, low, median, high)
    floor = max(low - _MAX_EXCESS * (high - low), float(limits.min))
    ceiling = min(high + _MAX_EXCESS * (high - low), float(limits.max))
    # Where the usual range holds only noise, the extreme values are the signal.
    if (
        pixels.itemsize > 1
        and high > low
        and (pixels.max() > ceiling or pixels.min() < floor)
        and _has_structure(pixels)
    ):
        clipped = np.clip(pixels, *np.array([floor, ceiling]).astype(pixels.dtype))
        pixels = np.where(np.isinf(pixels), pixels, clipped) if pixels.dtype.kind == "f" else clipped
    return replace(region, pixels=pixels)


def _make_lattice(pixels: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(None, None, side // _SAMPLED_SIDE + 1) for side in pixels.shape[:2])


def _find_sentinel(sample: np.ndarray) -> np.generic | None:
    """The least or greatest of the sorted `sample`, if it is far from all other values, which marks missing data."""
    for value in sample[[0, -1]]:
        others = sample[sample != value]
        if len(np.unique(others)) > _SAMPLED_SIDE:
            low, high = others[[0, -1]].tolist()
            if max(low - value.item(), value.item() - high) > _MAX_EXCESS * (high - low):
                return value
    return None


def _has_structure(pixels: np.ndarray) -> bool:
    """Whether the diagonal gradients at vertically adjacent pixels mostly agree in sign, in any channel."""
    if min(pixels.shape[:2]) < _SAMPLED_SIDE:
        return False
    lattice = _make_lattice(pixels)
    upper, lower = (
        np.sign(np.subtract(rows[3:, 3:][lattice], rows[:-3, :-3][lattice], dtype=float))
        for rows in (pixels[:-1], pixels[1:])
    )
    return bool((upper * lower > 0).mean(axis=(0, 1)).max() > _MIN_GRADIENT_AGREEMENT)


def _replace_hot_pixels(pixels: np.ndarray, low: float, median: float, high: float) -> np.ndarray:
    """Single pixels far above the usual range take their neighbours' median. They belong to the camera, so they would
    match each other better than a faint signal does."""
    rows, columns = pixels.shape[:2]
    y, x, channel = np.unravel_index(np.flatnonzero(pixels > 2 * high - low), pixels.shape)
    near_y, near_x = np.clip(y + _NEIGHBOURS[0], 0, rows - 1), np.clip(x + _NEIGHBOURS[1], 0, columns - 1)
    around = np.sort(pixels[near_y, near_x, channel], axis=0)
    # One neighbour may be hot as well.
    hot = around[-2].astype(float) - median < _MIN_SPOT_SHOULDER * (pixels[y, x, channel].astype(float) - median)
    # On a flat background that holds little else, single pixels are the signal.
    if not hot.any() or (high == low and hot.mean() > 0.5):
        return pixels
    pixels = pixels.copy()
    pixels[y[hot], x[hot], channel[hot]] = around[4, hot]
    return pixels
