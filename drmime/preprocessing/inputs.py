"""The two images of a registration as inputs to the optimiser: the selected channels of one plane, with a mask."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import ArgumentError, DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.array_likes import get_named_axes, open_array_like
from drmime.io.arrays import MAX_INFERRED_CHANNELS, describe_ambiguous_axes
from drmime.io.cache import BoundedCache
from drmime.io.image import Image, Level, Size
from drmime.io.opening import ImageLike, open_image, open_image_at_plane
from drmime.io.reduction import read_reduced
from drmime.io.selection import (
    Channel,
    Plane,
    choose_channels,
    claim_unnamed_axis,
    describe_stack,
    find_plane_pages,
    list_signal_channels,
    name_axes,
    selects_volume,
)
from drmime.preprocessing.channels import get_channel_labels, has_validity, read_channels
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.volume_source import VolumeSource, is_opened_or_path, select_volume, set_volume_spacing

Axes = str | tuple[str | None, str | None]
"""The dimensions of both arrays, such as "CYX", or of the fixed and of the moving one."""

ROLES = ("fixed", "moving")
MIN_SLIDE_SIDE = 4096
"""An image with a longer side than this may have a smaller mask."""
MIN_OVERVIEW_SIDE = 32
"""An overview's shorter side is not reduced below this many pixels."""

# The backend downsamples faster than this module, so an image within these limits is passed unreduced.
_MAX_UNREDUCED_SIDE_RATIO = 8
_MAX_UNREDUCED_FILE_BYTES = 64 << 20
_MAX_UNREDUCED_ARRAY_BYTES = 256 << 20
_OVERVIEW_CACHE: BoundedCache[ImageRegion] = BoundedCache(
    32 << 20, lambda region: region.pixels.nbytes + (0 if region.mask is None else region.mask.nbytes)
)


class InputImage:
    """One image of a pair; implements `ImageSource`."""

    def __init__(self, image: Image, pages: list[int], channels: list[int], mask: "MaskImage | None" = None) -> None:
        self.image, self.channels = image, channels
        self._pages, self._mask = pages, mask
        self._overviews: dict[int, ImageRegion] = {}

    @property
    def name(self) -> str:
        return self.image.name

    @property
    def grid(self) -> ImageGrid:
        return self.image.grid

    @property
    def size(self) -> Size:
        return self.image.size

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        grid = self.image.grid
        return grid.pixel_size or (grid.spacing[0], grid.spacing[1]) if grid.has_physical_space else None

    @property
    def channel_labels(self) -> list[str]:
        return get_channel_labels(self.image, self.channels)

    def overview(self, side: int) -> ImageRegion:
        if side not in self._overviews:
            read_overview = partial(self._read_overview, side)
            file_key = self.image.snapshot.states, self.image.series_index, self.image.size
            key = (file_key, tuple(self._pages), tuple(self.channels), side)
            region = self._apply_mask(
                _OVERVIEW_CACHE.get_or_compute(key, read_overview) if self.image.files else read_overview()
            )
            if self._mask and region.mask is not None and not region.mask.any():
                raise DrmimeError(f"{self._mask.image.label}: is empty; a mask is non-zero at the pixels to register")
            self._overviews[side] = region
        return self._overviews[side]

    def preload(self, side: int) -> None:
        """Decode what a registration with an overview of `side` pixels reads first."""
        self.overview(side)

    def detail(self, box: Box, step: float) -> ImageRegion:
        level = self._select_level(step)
        return self._apply_mask(self._read_region(level, box, max(1, int(step / max(level.step)))))

    def _read_overview(self, side: int) -> ImageRegion:
        level = self._select_level(min(max(self.size) / side, min(self.size) / MIN_OVERVIEW_SIDE))
        decoded_bytes = math.prod(level.size) * len(self.channels) * self.image.dtype.itemsize
        fits_memory = decoded_bytes <= (_MAX_UNREDUCED_FILE_BYTES if self.image.path else _MAX_UNREDUCED_ARRAY_BYTES)
        is_unreduced = fits_memory and max(level.size) <= _MAX_UNREDUCED_SIDE_RATIO * side
        factor = max(1, min(max(level.size) // side, min(level.size) // MIN_OVERVIEW_SIDE))
        return self._read_region(level, (0, 0, *self.size), 1 if is_unreduced else factor)

    def _select_level(self, step: float) -> Level:
        """Return the coarsest level with pixels at most `step` apart."""
        candidates = [level for level in self.image.levels if max(level.step) <= step]
        return max(candidates, key=lambda level: level.step, default=self.image.levels[0])

    def _read_region(self, level: Level, box: Box, factor: int) -> ImageRegion:
        (step_x, step_y), (width, height) = level.step, level.size
        left, top = min(max(0, int(box[0] / step_x)), width - 1), min(max(0, int(box[1] / step_y)), height - 1)
        right, bottom = min(math.ceil(box[2] / step_x), width), min(math.ceil(box[3] / step_y), height)
        pixels, mask = read_reduced(partial(self._read_channels, level), (left, top, right, bottom), factor), None
        if has_validity(self.image, level):
            pixels, mask = pixels[..., :-1], pixels[..., -1] > 0
        return ImageRegion(pixels, (step_x * factor, step_y * factor), (left * step_x, top * step_y), mask)

    def _read_channels(self, level: Level, box: Box) -> np.ndarray:
        return read_channels(self.image, level, self._pages, self.channels, box)

    def _apply_mask(self, region: ImageRegion) -> ImageRegion:
        if self._mask is None:
            return region
        mask = self._mask.sample_region(region, self.size)
        return replace(region, mask=mask if region.mask is None else mask & region.mask)


class MaskImage(InputImage):
    """An image that is non-zero at the pixels of another image that are registered."""

    def sample_region(self, region: ImageRegion, size: Size) -> np.ndarray:
        """Booleans for each pixel of `region`, which shows an image of `size`."""
        scale = np.divide(self.size, size)
        x, y = (
            (region.origin[axis] + (np.arange(region.pixels.shape[1 - axis]) + 0.5) * region.step[axis]) * scale[axis]
            for axis in (0, 1)
        )
        part = self.detail((int(x[0]), int(y[0]), int(x[-1]) + 1, int(y[-1]) + 1), min(region.step * scale))
        inside = part.pixels[..., 0] if part.mask is None else part.pixels[..., 0] & part.mask
        for axis, centres in enumerate((x, y)):
            nearest = ((centres - part.origin[axis]) / part.step[axis]).astype(int)
            inside = inside.take(nearest, axis=1 - axis, mode="clip")
        return inside

    def _read_channels(self, level: Level, box: Box) -> np.ndarray:
        values = super()._read_channels(level, box)
        # Lossy compression causes ringing in the zero regions.
        inside = values > 127 if self.image.metadata.lossy else np.abs(values) > 0
        channel_count = len(self.channels)
        return np.concatenate(
            [inside[..., :channel_count].any(axis=2, keepdims=True), inside[..., channel_count:]], axis=2
        )


@dataclass(frozen=True)
class InputPair:
    fixed: InputImage
    moving: InputImage


@dataclass(frozen=True)
class VolumePair:
    fixed: VolumeSource
    moving: VolumeSource


AnyPair = InputPair | VolumePair


def open_pair(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    fixed_channel: Channel | None = None,
    moving_channel: Channel | None = None,
    fixed_plane: Plane | None = None,
    moving_plane: Plane | None = None,
    axes: Axes | None = None,
    spacing: ArrayLike | None = None,
) -> AnyPair:
    """Read the headers and select channels and planes, or volumes. Pixels are decoded on first access."""
    fixed_axes, moving_axes = _split_axes(axes, fixed, moving)
    fixed_image, fixed_inner_plane = _open_at_plane(fixed, "fixed", fixed_axes, fixed_channel, fixed_plane)
    moving_image, moving_inner_plane = _open_at_plane(moving, "moving", moving_axes, moving_channel, moving_plane)
    channels = choose_channels((fixed_image, moving_image), (fixed_channel, moving_channel))
    is_volume = selects_volume(fixed_image, fixed_inner_plane), selects_volume(moving_image, moving_inner_plane)
    if any(is_volume) and not all(is_volume):
        _refuse_mixed_dimensions((fixed_image, moving_image), (fixed_inner_plane, moving_inner_plane), is_volume)
    if spacing is not None:
        fixed_image, moving_image = _set_spacing((fixed_image, moving_image), spacing, 3 if all(is_volume) else 2)
    if all(is_volume):
        return VolumePair(
            select_volume(fixed_image, channels[0], fixed_inner_plane, fixed_mask, "fixed_plane"),
            select_volume(moving_image, channels[1], moving_inner_plane, moving_mask, "moving_plane"),
        )
    return InputPair(
        _open_input("fixed", fixed_image, channels[0], fixed_plane, fixed_inner_plane, fixed_mask),
        _open_input("moving", moving_image, channels[1], moving_plane, moving_inner_plane, moving_mask),
    )


def _refuse_mixed_dimensions(
    images: tuple[Image, Image], planes: tuple[Plane | None, Plane | None], is_volume: tuple[bool, bool]
) -> None:
    """Raise DrmimeError for a volume that is paired with a 2-D image, or the error of the other image's own plane."""
    index, other_index = is_volume.index(True), is_volume.index(False)
    volume, other = images[index], images[other_index]
    find_plane_pages(other, planes[other_index], f"{ROLES[other_index]}_plane")
    listing, example = describe_stack(volume)
    raise DrmimeError(
        f"{volume.label}: is a stack with the axes {listing}, but the {ROLES[other_index]} image is 2-D; "
        f'register two volumes, or choose a plane, as in `{ROLES[index]}_plane="{example}"`'
    )


def _set_spacing(images: tuple[Image, Image], spacing: ArrayLike, dimension: int) -> list[Image]:
    try:
        spacings = np.broadcast_to(np.asarray(spacing, float), (2, dimension))
    except (TypeError, ValueError):
        axis_names = "x and y for 2-D images" if dimension == 2 else "x, y and z for volumes"
        raise ArgumentError(f"`spacing=` must be {axis_names}, not {spacing!r}") from None
    return [
        set_volume_spacing(image, own) if dimension == 3 else replace(image, grid=image.grid.with_physical_space(own))
        for image, own in zip(images, spacings, strict=True)
    ]


def _open_at_plane(
    source: ImageLike, role: str, axes: str | None, channel: Channel | None, plane: Plane | None
) -> tuple[Image, Plane | None]:
    """Return the image of `source` that `plane` selects, and the plane within that image."""
    if axes is not None:
        return open_with_axes(source, role, None, axes), plane
    image, inner_plane = open_image_at_plane(source, role, plane, f"{role}_plane")
    return claim_unnamed_axis(image, channel, inner_plane), inner_plane


def open_with_axes(source: ImageLike, name: str, size: Size | None, axes: str | None) -> Image:
    """Like `open_image`, but `axes` may name the dimensions of an array, or the unnamed axes of a file."""
    if axes is None:
        return open_image(source, name, size)
    if not is_array(source):
        return name_axes(open_image(source), axes)
    return open_array_like(source, name, size, axes)


def is_array(source: ImageLike) -> bool:
    return not is_opened_or_path(source)


def _split_axes(axes: Axes | None, fixed: ImageLike, moving: ImageLike) -> tuple[str | None, str | None]:
    """One string applies to both images, except to a file or a 2-D array beside an array that it describes."""
    if isinstance(axes, tuple | list) and len(axes) == 2:
        return axes[0], axes[1]
    if not isinstance(axes, str | None):
        raise DrmimeError(f'`axes=` must be a string such as "CYX", or one for each of the two images, not {axes!r}')
    applies = [is_array(source) and np.ndim(source) >= min(len(axes or ""), 3) for source in (fixed, moving)]  # type: ignore[arg-type]
    return (axes if applies[0] or not applies[1] else None), (axes if applies[1] or not applies[0] else None)


def check_inferred_axes(
    sources: tuple[ImageLike, ImageLike], axes: Axes | None, channels: tuple[Channel | None, Channel | None]
) -> None:
    """For each array that `axes` does not describe: log the inferred layout, or refuse an ambiguous one."""
    for role, source, source_axes, channel in zip(ROLES, sources, _split_axes(axes, *sources), channels, strict=True):
        if source_axes is not None or not is_array(source) or get_named_axes(source, role):
            continue
        image, shape = open_array_like(source, role), np.shape(source)  # type: ignore[arg-type]
        if image.sample_count > MAX_INFERRED_CHANNELS and channel is None:
            raise DrmimeError(f"{describe_ambiguous_axes(role, shape)}, or name a channel with `{role}_channel=`")
        if image.sample_count > 1:
            message = "%s: the array of shape %s is read as %s; `axes=` overrides this."
            logging.getLogger("drmime").info(message, role, shape, "CYX" if image.samples_first else "YXC")


def _open_input(
    role: str, image: Image, channels: list[int], plane: Plane | None, inner_plane: Plane | None, mask: ImageLike | None
) -> InputImage:
    parameter_name = f"{role}_plane"
    pages = find_plane_pages(image, inner_plane, parameter_name)
    if mask is None:
        return InputImage(image, pages, channels)
    mask_image, mask_plane = open_image_at_plane(mask, f"{role} mask", plane, parameter_name, image.size)
    if mask_plane is plane and "I" not in mask_image.axes:  # The mask's file has one image.
        mask_plane = inner_plane
    return InputImage(image, pages, channels, open_mask(mask_image, image, mask_plane, parameter_name))


def open_mask(mask_image: Image, image: Image, plane: Plane | None = None, parameter_name: str = "plane") -> MaskImage:
    """Check that `mask_image` covers `image`. `plane` applies if the mask is a stack."""
    (width, height), (mask_width, mask_height) = image.size, mask_image.size
    has_same_aspect_ratio = abs(width * mask_height - height * mask_width) <= width + height
    if mask_image.size not in (image.size, *image.grid.pyramid) and not (
        has_same_aspect_ratio and max(image.size) > MIN_SLIDE_SIDE
    ):
        raise DrmimeError(
            f"{mask_image.label}: the mask is {mask_width} x {mask_height}, but {image.name} is {width} x {height}"
        )
    mask_pages = find_plane_pages(
        mask_image, plane if mask_image.page_count > mask_image.get_axis_length("C") else None, parameter_name
    )
    return MaskImage(mask_image, mask_pages, list_signal_channels(mask_image))
