"""Arrays as images, without a copy, and images as arrays."""

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.image import Image, Level, PixelMetadata, Size, get_box_slices

MAX_INFERRED_CHANNELS = 4
"""A longer axis may also be Z or time, so registration reads it as channels only on request."""


def open_array(array: np.ndarray, name: str = "array", size: Size | None = None, axes: str | None = None) -> Image:
    """Wrap `array`, whose dimensions are named by `axes`, such as "CYX", "YXC" or "TZYX".

    Without `axes`, channels are last or first, after any stack axes; the expected `size` disambiguates.
    """
    array = np.asarray(array)
    if array.ndim < 2 or array.size == 0 or array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
        raise DrmimeError(f"{name}: an image has rows and columns of real numbers, not {array.dtype} {array.shape}")
    samples_first = False
    if axes is None:
        samples_first = array.ndim > 2 and _has_samples_first(array.shape, size, name)
        pixels = np.moveaxis(array, -3, -1) if samples_first else np.atleast_3d(array)
        page_axes = "Q" * (pixels.ndim - 3)
    else:
        letters = set(axes) if isinstance(axes, str) else set()
        if not (set("YX") <= letters <= set("TZCYX") and len(letters) == len(axes) == array.ndim):
            raise DrmimeError(
                f"{name}: `axes={axes!r}` must name each dimension of the shape {array.shape} once, "
                "with Y, X and any of C, Z and T"
            )
        stored_axes = _get_stored_axes(axes)
        pixels, page_axes = array.transpose([axes.index(axis) for axis in stored_axes]), stored_axes.partition("Y")[0]
        if stored_axes.endswith("X"):
            pixels = pixels[..., np.newaxis]
    *counts, height, width, sample_count = pixels.shape
    return Image(
        name,
        array.dtype.newbyteorder("="),
        sample_count,
        (make_array_level(pixels),),
        ImageGrid((width, height)),
        PixelMetadata("rgb" if sample_count == 3 else "minisblack"),
        axes=page_axes,
        counts=tuple(counts),
        samples_first=samples_first,
    )


def restore_layout(pixels: np.ndarray, dimension_count: int, axes: str | None) -> np.ndarray:
    """Arrange `pixels`, a result of `to_array`, like the array that `open_array` was given."""
    if pixels.ndim < dimension_count:
        pixels = pixels[..., np.newaxis]
    return pixels if axes is None else pixels.transpose([_get_stored_axes(axes).index(axis) for axis in axes])


def _get_stored_axes(axes: str) -> str:
    """`axes` in the order of an `Image`: pages, rows, columns, then the channels if they come last."""
    sample_count = "C" * axes.endswith("C")
    return "".join(axis for axis in axes if axis not in "YX" + sample_count) + "YX" + sample_count


def make_array_level(pixels: np.ndarray) -> Level:
    """`pixels` is (..., rows, columns, samples)."""

    def read(page: int, box: Box) -> np.ndarray:
        region = pixels[np.unravel_index(page, pixels.shape[:-3])][get_box_slices(box)]
        return region.astype(region.dtype.newbyteorder("="), copy=False)

    return Level((pixels.shape[-2], pixels.shape[-3]), read)


def to_array(image: Image) -> np.ndarray:
    """Decode `image` as (*counts, rows, columns, samples). One sample has no axis; see also `samples_first`."""
    if image.page_count == 1:
        pixels = image.read()[np.newaxis]
    else:
        pixels = np.empty((image.page_count, *image.size[::-1], image.sample_count), image.dtype)
        for page in range(image.page_count):
            pixels[page] = image.read(page=page)
    pixels = pixels.reshape(*image.counts, *pixels.shape[1:])
    if image.samples_first:
        return np.moveaxis(pixels, -1, -3)
    return pixels[..., 0] if image.sample_count == 1 else pixels


def _has_samples_first(shape: tuple[int, ...], size: Size | None, name: str) -> bool:
    first, middle, last = shape[-3:]
    fits_first, fits_last = size == (last, middle), size == (middle, first)
    if fits_first != fits_last:
        return fits_first
    if last <= MAX_INFERRED_CHANNELS or last < min(first, middle):
        return False
    if first <= MAX_INFERRED_CHANNELS or first < min(middle, last):
        return True
    raise DrmimeError(describe_ambiguous_axes(name, shape))


def describe_ambiguous_axes(name: str, shape: tuple[int, ...]) -> str:
    """The error message for an array of `shape` that needs `axes`."""
    first, last, stack = ("TZ"[: len(shape) - 3] + axes for axes in ("CYX", "YXC", "ZYX"))
    return (
        f"{name}: the axes of an array of shape {shape} are ambiguous; "
        f'give `axes="{first}"` or `axes="{last}"` for channels, or `axes="{stack}"` for a stack'
    )
