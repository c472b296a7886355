"""A volume as an input to registration: one intensity for each voxel, read by region in bounded memory."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.array_likes import open_array_like
from drmime.io.arrays import open_array
from drmime.io.image import Image, Level
from drmime.io.opening import ImageLike, open_image
from drmime.io.reduction import read_reduced
from drmime.io.selection import Channel, Plane, choose_channels, find_plane_pages, list_signal_channels
from drmime.preprocessing.channels import get_channel_labels, has_validity, read_channels

_STRIP_VOXELS = 1 << 22
_WEIGHT_SLICE_COUNT = 8
_WEIGHT_SLICE_SIDE = 256


@dataclass(frozen=True)
class VolumeRegion:
    """A part of a volume at some resolution.

    Value `i` is the mean of `step` voxels, and lies at `origin + (i + 0.5) * step - 0.5` in full-size voxels.
    """

    values: np.ndarray
    """(z, y, x) in float32. NaN where every voxel of the block is masked or missing."""
    origin: tuple[int, int, int]
    """The first voxel of the first block, as x, y, z."""
    step: tuple[int, int, int]
    """Voxels per block along x, y, z."""


class VolumeSource:
    """One volume of a pair. `open_volume` creates one from a path or an array.

    `pages` lists, for each Z, the page of each index along C. Several `channels` are summed, each divided by its
    standard deviation. Reading is thread-safe.
    """

    def __init__(
        self, image: Image, channels: list[int], pages: Sequence[list[int]], mask: "VolumeSource | None" = None
    ) -> None:
        self.image, self.channels = image, channels
        self._pages, self._mask = pages, mask
        self._overviews: dict[tuple[int, int, int], VolumeRegion] = {}

    @property
    def name(self) -> str:
        return self.image.name

    @property
    def grid(self) -> ImageGrid:
        """The 3-D grid, with unit spacing if none is stated."""
        return get_volume_grid(self.image)

    @property
    def size(self) -> tuple[int, int, int]:
        """Voxels along x, y, z."""
        return self.grid.size

    @property
    def channel_labels(self) -> list[str]:
        return get_channel_labels(self.image, self.channels)

    def overview(self, max_voxel_count: int) -> VolumeRegion:
        """Return the whole volume in at most `max_voxel_count` blocks that are as near to cubes as possible.

        The result is cached, so do not modify it.
        """
        step = choose_steps(self.grid, max_voxel_count)
        if step not in self._overviews:
            region = self.read_region((0, 0, 0, *self.size), step)
            if np.isnan(region.values).all():
                if self._mask:
                    label = self._mask.image.label
                    raise DrmimeError(f"{label}: is empty; a mask is non-zero at the voxels to register")
                raise DrmimeError(f"{self.image.label}: has no valid voxels")
            self._overviews[step] = region
        return self._overviews[step]

    def preload(self, side: int) -> None:
        """Decompress a file that cannot be read by region. `side` applies only to 2-D images."""
        self.read_region((0, 0, 0, 1, 1, 1))

    def get_cached_overview(self) -> VolumeRegion | None:
        """Return the finest overview that has been read, if any."""
        return max(self._overviews.values(), key=lambda region: region.values.size, default=None)

    def read_region(self, box: Sequence[int], step: Sequence[int] = (1, 1, 1)) -> VolumeRegion:
        """Read the means of blocks of `step` (x, y, z) voxels in `box` (x0, y0, z0, x1, y1, z1; ends exclusive).

        `box` is clipped to the volume, and `step` to the box. An incomplete block at the far end is left out.
        """
        start, end = np.clip(box[:3], 0, self.size), np.clip(box[3:], 0, self.size)
        if (end <= start).any():
            raise ValueError(f"the box {tuple(box)} is outside a volume of size {self.size}")
        steps = np.clip(step, 1, end - start)
        (left, top, front), (step_x, step_y, step_z) = start.tolist(), steps.tolist()
        width, height, depth = ((end - start) // steps).tolist()
        level, factor = self._select_level(math.gcd(left, top, step_x, step_y))
        values = np.empty((depth, height, width), np.float32)
        row_count = max(1, _STRIP_VOXELS * factor**2 // (width * step_x * step_y * len(self.channels)))
        for index, plane in enumerate(values):
            slices = range(front + index * step_z, front + (index + 1) * step_z)
            for row in range(0, height, row_count):
                strip = plane[row : row + row_count]
                full_box = left, top + row * step_y, left + width * step_x, top + (row + len(strip)) * step_y
                x0, y0, x1, y1 = (coordinate // factor for coordinate in full_box)
                strip[:] = self._average_blocks(level, slices, (x0, y0, x1, y1), step_x // factor, step_y // factor)
        if scaling := self.image.metadata.scaling:
            values *= scaling[0]
            values += scaling[1]
        return VolumeRegion(values, (left, top, front), (step_x, step_y, step_z))

    def _select_level(self, common_divisor: int) -> tuple[Level, int]:
        """Return the coarsest stored level whose factor divides `common_divisor`, and that factor."""
        levels = [
            level
            for level in self.image.levels[: 1 if self._mask else None]
            if level.step[0] == level.step[1] == int(level.step[0]) and common_divisor % level.step[0] == 0
        ]
        level = max(levels, key=lambda level: level.step)
        return level, int(level.step[0])

    def _average_blocks(self, level: Level, slices: range, box: Box, step_x: int, step_y: int) -> np.ndarray:
        shape = box[3] - box[1], box[2] - box[0]
        sums, invalid_counts = np.zeros(shape, np.float32), None
        for z in slices:
            values, is_valid = self._read_slice(level, z, box)
            if is_valid is not None:
                invalid_counts = np.zeros(shape, np.float32) if invalid_counts is None else invalid_counts
                invalid_counts += ~is_valid
                values = np.where(is_valid, values, 0)
            np.add(sums, values, out=sums, dtype=np.float32, casting="unsafe")
        counts: np.ndarray | int = len(slices) * step_x * step_y
        if invalid_counts is not None:
            counts = counts - _sum_blocks(invalid_counts, step_x, step_y)
        with np.errstate(invalid="ignore"):
            return _sum_blocks(sums, step_x, step_y) / counts

    def _read_slice(self, level: Level, z: int, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """Return (rows, columns) of intensities, and where they are valid unless all are."""
        pixels = read_channels(self.image, level, self._pages[z], self.channels, box)
        masks = [pixels[..., -1] > 0] if has_validity(self.image, level) else []
        values = pixels[..., 0] if len(self.channels) == 1 else pixels[..., : len(self.channels)] @ self._weights
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            masks.append(is_finite)
        if self._mask:
            masks.append(self._mask._read_nonzero(z, box))
        return values, np.logical_and.reduce(masks) if masks else None

    def _read_nonzero(self, z: int, box: Box) -> np.ndarray:
        """Read a slice of this volume as a mask."""
        pixels = read_channels(self.image, self.image.levels[0], self._pages[z], self.channels, box)
        values, metadata = pixels[..., : len(self.channels)], self.image.metadata
        if metadata.scaling:
            # A scaled integer represents zero only to within half a quantisation step.
            tolerance = 0.5 if values.dtype.kind in "iu" else 0
            inside = np.abs(values + metadata.scaling[1] / metadata.scaling[0]) > tolerance
        else:
            inside = values > 127 if metadata.lossy else np.abs(values) > 0
        return inside.any(axis=2) & (pixels[..., len(self.channels) :] > 0).all(axis=2)

    @cached_property
    def _weights(self) -> np.ndarray:
        """The reciprocal of each channel's standard deviation in a sample of slices."""
        level, depth = self.image.levels[-1], len(self._pages)
        factor, samples = max(1, max(level.size) // _WEIGHT_SLICE_SIDE), []
        for z in np.unique((np.arange(_WEIGHT_SLICE_COUNT) + 0.5) * depth // _WEIGHT_SLICE_COUNT).astype(int):

            def read(box: Box, pages: list[int] = self._pages[z]) -> np.ndarray:
                return read_channels(self.image, level, pages, self.channels, box)[..., : len(self.channels)]

            samples.append(read_reduced(read, level.box, factor).reshape(-1, len(self.channels)))
        deviations = np.ma.masked_invalid(np.concatenate(samples).astype(np.float64)).std(axis=0).filled(0)
        # A channel that is constant in the sample may have content elsewhere.
        return (1 / np.where(deviations > 0, deviations, deviations.max() or 1)).astype(np.float32)


def open_volume(
    source: ImageLike,
    spacing: ArrayLike | None = None,
    *,
    axes: str = "ZYX",
    channel: Channel | None = None,
    mask: ImageLike | None = None,
    name: str = "array",
) -> VolumeSource:
    """Open a file or an array as a `VolumeSource`.

    Parameters
    ----------
    source : path, Image or ndarray
    spacing : array_like of shape (3,), optional
        The size of a voxel along x, y, z. It overrides a file's own.
    axes, name : str
        An array's dimensions, and its name in messages.
    channel : int or str, optional
        By default all channels are mixed.
    mask : path or ndarray, optional
        (z, y, x), non-zero where voxels count.

    Examples
    --------
    >>> open_volume(np.ones((8, 64, 64)), spacing=(0.5, 0.5, 2.0)).overview(4096).step
    (4, 4, 1)
    """
    image = open_image(source) if is_opened_or_path(source) else open_array_like(source, name, axes=axes)
    if spacing is not None:
        image = set_volume_spacing(image, spacing)
    return select_volume(image, choose_channels((image, image), (channel, channel))[0], mask=mask)


def select_volume(
    image: Image,
    channels: list[int],
    plane: Plane | None = None,
    mask: ImageLike | None = None,
    parameter_name: str = "plane",
) -> VolumeSource:
    """Select the volume of `image` at `plane`, which indexes its stack axes other than Z, and attach `mask`."""
    pages = _find_slice_pages(image, plane, parameter_name)
    if mask is None:
        return VolumeSource(image, channels, pages)
    grid = get_volume_grid(image)
    if is_opened_or_path(mask):
        mask_image = open_image(mask)
    else:
        array = np.asarray(mask)
        mask_image = open_array(array, f"{image.name} mask", axes="ZYX" if array.ndim == 3 else None)
    if mask_image.axes in ("Q", "I"):
        mask_image = replace(mask_image, axes="Z")
    if mismatch := get_volume_grid(mask_image).describe_mismatch(grid):
        raise DrmimeError(f"{mask_image.label}: the mask and the volume {image.name} have different {mismatch}")
    has_other_axes = mask_image.page_count > grid.size[2] * mask_image.get_axis_length("C")
    mask_pages = _find_slice_pages(mask_image, plane if has_other_axes else None, parameter_name)
    return VolumeSource(image, channels, pages, VolumeSource(mask_image, list_signal_channels(mask_image), mask_pages))


def set_volume_spacing(image: Image, spacing: ArrayLike) -> Image:
    """Override the size of a voxel along x, y, z. The origin and the direction, and so the handedness, are kept."""
    grid = get_volume_grid(image)
    return replace(image, volume_grid=grid.with_physical_space(spacing, grid.origin, grid.direction))


def is_opened_or_path(source: ImageLike) -> bool:
    return isinstance(source, str | os.PathLike | Image)


def get_volume_grid(image: Image) -> ImageGrid:
    """Return `image.volume_grid`, or a grid without a physical space if the file states no Z spacing."""
    size = *image.size, image.get_axis_length("Z")
    return image.volume_grid or replace(
        image.grid, size=size, pixel_size=None, pyramid=(), geotiff_tags=(), physical_space=None
    )


def choose_steps(grid: ImageGrid, max_voxel_count: int) -> tuple[int, int, int]:
    """Return the steps along x, y, z of the finest near-cubic blocks of which `grid` has at most `max_voxel_count`."""
    size, spacing, steps = np.array(grid.size), np.array(grid.spacing), np.ones(3, int)
    while math.prod((size // steps).tolist()) > max(max_voxel_count, 1):
        # An axis is coarsened when the block length passes the geometric mean of its present and next length.
        thresholds = np.where(size // steps > 1, spacing * np.sqrt(steps * (steps + 1.0)), np.inf)
        steps += thresholds <= thresholds.min() * 1.001
    return int(steps[0]), int(steps[1]), int(steps[2])


def _find_slice_pages(image: Image, plane: Plane | None, parameter_name: str) -> list[list[int]]:
    """For each Z, the page of each index along C."""
    if image.get_axis_length("Z") == 1:
        raise DrmimeError(f"{image.label}: is not a volume: it has no Z axis")
    z_axis = image.axes.index("Z")
    pages = np.moveaxis(np.arange(image.page_count).reshape(image.counts), z_axis, 0)
    first_slice = replace(image, axes=image.axes.replace("Z", ""), counts=pages.shape[1:])
    return pages.reshape(len(pages), -1)[:, find_plane_pages(first_slice, plane, parameter_name)].tolist()


def _sum_blocks(values: np.ndarray, step_x: int, step_y: int) -> np.ndarray:
    rows = values.reshape(-1, step_y, values.shape[1]).sum(axis=1) if step_y > 1 else values
    return sum((rows[:, offset::step_x] for offset in range(1, step_x)), rows[:, ::step_x])
