"""Reading at a lower resolution, by averaging boxes of pixels, in bounded memory."""

import math
from collections.abc import Callable

import numpy as np

from drmime.geometry.box import Box
from drmime.io.image import Size, get_box_shape, get_box_slices, iterate_blocks

_BLOCK_SIDE = 2048
_BLOCK_BYTES = 16 << 20


def get_working_dtype(dtype: np.dtype) -> np.dtype:
    """The smallest float that represents `dtype`'s values."""
    return np.result_type(dtype, np.float32)


def convert_pixels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert floats to `dtype`, with rounding and saturation."""
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # The largest 64-bit integers round up as floats.
        maximum = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
        values = np.clip(np.rint(values), limits.min, maximum)
    return values.astype(dtype, copy=False)


def replace_with_nan(pixels: np.ndarray, nodata: np.generic) -> np.ndarray:
    """A float copy of `pixels` with NaN for `nodata`, which reductions and blurs then exclude."""
    values = pixels.astype(get_working_dtype(pixels.dtype))
    values[pixels == nodata] = np.nan
    return values


def reduce_pixels(pixels: np.ndarray, factor: int, *, labels: bool = False) -> np.ndarray:
    """Each box of `factor` x `factor` becomes the mean of its finite values or, for labels, the one at its centre."""
    if factor == 1:
        return pixels
    if labels:
        rows, columns = (np.minimum(np.arange(0, side, factor) + factor // 2, side - 1) for side in pixels.shape[:2])
        return pixels[rows][:, columns]
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        with np.errstate(invalid="ignore"):
            return convert_pixels(
                _sum_boxes(np.where(finite, pixels, 0), factor) / _sum_boxes(finite, factor), pixels.dtype
            )
    sums = _sum_boxes(pixels, factor)
    heights, widths = (np.minimum(side - np.arange(0, side, factor), factor) for side in pixels.shape[:2])
    flat = sums.reshape(len(sums), -1)
    flat /= np.outer(heights.astype(sums.dtype), np.repeat(widths, sums.shape[2]).astype(sums.dtype))
    return convert_pixels(sums, pixels.dtype)


def compute_reduced_size(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def read_reduced(read: Callable[[Box], np.ndarray], box: Box, factor: int) -> np.ndarray:
    """`reduce_pixels(read(box), factor)`, computed in blocks of bounded size."""
    if factor == 1:
        return read(box)
    first_pixel = read((box[0], box[1], box[0] + 1, box[1] + 1))
    side = max(1, min(_BLOCK_SIDE, math.isqrt(_BLOCK_BYTES // first_pixel.nbytes)) // factor) * factor
    reduced = np.empty((*compute_reduced_size(get_box_shape(box), factor), first_pixel.shape[2]), first_pixel.dtype)
    for block in iterate_blocks(box, side, side):
        part = reduce_pixels(read(block), factor)
        left, top = (block[0] - box[0]) // factor, (block[1] - box[1]) // factor
        reduced[get_box_slices((left, top, left + part.shape[1], top + part.shape[0]))] = part
    return reduced


def _sum_boxes(pixels: np.ndarray, factor: int) -> np.ndarray:
    # Rows are summed first: they are contiguous, so most of the additions are vectorised.
    rows = pixels[::factor].astype(get_working_dtype(pixels.dtype), order="C")
    for offset in range(1, min(factor, len(pixels))):
        part = pixels[offset::factor]
        rows[: len(part)] += part
    sums = rows[:, ::factor].copy()
    for offset in range(1, min(factor, rows.shape[1])):
        part = rows[:, offset::factor]
        for sample in range(sums.shape[2]):
            sums[:, : part.shape[1], sample] += part[..., sample]
    return sums
