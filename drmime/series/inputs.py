"""The images of a series. Headers are read once; pixels are read on demand from a bounded number of open files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid, format_size
from drmime.io.array_likes import get_named_axes, open_array_like
from drmime.io.arrays import MAX_INFERRED_CHANNELS, describe_ambiguous_axes
from drmime.io.image import Image, Level, Size, select_pages
from drmime.io.opening import ImageLike, open_image_at_plane, open_scene
from drmime.io.scaling import apply_scaling
from drmime.io.selection import Channel, Plane, choose_channels, claim_unnamed_axis, find_plane_pages
from drmime.preprocessing.inputs import InputImage, is_array, open_mask, open_with_axes
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.volume_source import VolumeSource, get_volume_grid, select_volume, set_volume_spacing
from drmime.transforms.series import ImageInfo, SeriesKind

log = logging.getLogger("drmime")

SERIES_AXES: dict[SeriesKind, str] = {"sections": "Z", "rounds": "T", "movie": "T"}
"""The axis along which one file holds the images of a series."""

_USUAL_KINDS: dict[str, SeriesKind] = {"Z": "sections", "T": "movie"}
_NOUNS = {"sections": "serial sections", "rounds": "imaging rounds", "movie": "a movie"}
_MAX_OPEN_FILES = 4
_MIN_VOLUME_DEPTH = 4


@dataclass(frozen=True, eq=False)
class LazyImage:
    """An image that holds no decoded pixels and, if it is a file, can be sent to another process."""

    header: Image
    """Without levels if `absolute_path` is set."""
    absolute_path: Path | None

    @classmethod
    def from_image(cls, image: Image, source: ImageLike) -> "LazyImage":
        if isinstance(source, str | os.PathLike):
            return cls(replace(image, levels=()), Path(source).absolute())
        return cls(image, None)

    def open(self) -> Image:
        if self.absolute_path is None:
            return self.header
        header = self.header
        levels = _open_levels(self.absolute_path, header.series_index, header.size, header.snapshot.states)
        return replace(header, levels=levels)


@lru_cache(_MAX_OPEN_FILES)
def _open_levels(path: Path, scene_index: int, size: Size, file_states: Hashable) -> tuple[Level, ...]:
    """A level may keep what it has decoded. `file_states` is only part of the cache key."""
    return apply_scaling(open_scene(path, f"I={scene_index}", size)).levels


def close_files() -> None:
    """Release the decoded pixels of the recently read files."""
    _open_levels.cache_clear()


@dataclass(frozen=True, eq=False)
class SeriesImage:
    """One section, round or frame; implements `ImageSource`."""

    name: str
    file: LazyImage
    pages: list[int]
    """The pages of `file` that belong to this image, row-major along `axes`."""
    axes: str
    counts: tuple[int, ...]
    matched_pages: list[int]
    """The page of `file` for each index along C in the matched plane."""
    channels: list[int]
    mask: LazyImage | None
    is_volume: bool = False
    """Whether it is matched in three dimensions, through `open_volume`. `matched_pages` is then its first slice."""

    @property
    def grid(self) -> ImageGrid:
        return get_volume_grid(self.header) if self.is_volume else self.file.header.grid

    @property
    def header(self) -> Image:
        """The layout and metadata of this image. Its levels must not be read."""
        return replace(self.file.header, axes=self.axes, counts=self.counts)

    @property
    def size(self) -> Size:
        return self.file.header.size

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        return self.file.header.grid.pixel_size

    @property
    def info(self) -> ImageInfo:
        header = self.file.header
        return ImageInfo(self.name, self.grid, InputImage(header, self.matched_pages, self.channels).channel_labels)

    def open_pixels(self) -> Image:
        """All channels and planes of this image."""
        return select_pages(self.file.open(), self.pages, self.axes, self.counts)

    def open_input(self) -> InputImage:
        """What is matched. The result caches its overviews, so it is not kept."""
        image = self.file.open()
        mask = None if self.mask is None else open_mask(self.mask.open(), image)
        return InputImage(image, self.matched_pages, self.channels, mask)

    def open_volume(self) -> VolumeSource:
        """Like `open_input`, if `is_volume`."""
        return select_volume(self.open_pixels(), self.channels, mask=self.mask.open() if self.mask else None)

    def overview(self, side: int) -> ImageRegion:
        return self.open_input().overview(side)

    def detail(self, box: Box, step: float) -> ImageRegion:
        return self.open_input().detail(box, step)


def open_series(
    images: Sequence[ImageLike] | ImageLike,
    kind: SeriesKind,
    *,
    channel: Channel | Sequence[Channel] | None,
    mask: ImageLike | Sequence[ImageLike] | None,
    plane: Plane | None,
    axes: str | None,
    spacing: ArrayLike | None = None,
) -> list[SeriesImage]:
    """Read the headers, split each stack into its images, and choose what to match on."""
    sources: list[Any] = list(images) if isinstance(images, list | tuple) else [images]
    if not sources:
        raise DrmimeError("a series needs at least two images, but none was given")
    channel_choices, masks = _broadcast("channel", channel, len(sources)), _broadcast("mask", mask, len(sources))
    is_stack = not isinstance(images, list | tuple)
    files = [
        _open_source(source, "array" if is_stack else f"array{index}", axes, is_stack, choice, plane)
        for index, (source, choice) in enumerate(zip(sources, channel_choices, strict=True))
    ]
    if kind == "rounds" and len(files) > 1:
        files = [replace(file, header=claim_unnamed_axis(file.header, 0, plane)) for file in files]
    series_images: list[SeriesImage] = []
    for index, file in enumerate(files):
        partner = 0 if index else min(1, len(files) - 1)
        headers, choices = (files[partner].header, file.header), (channel_choices[partner], channel_choices[index])
        is_volume = kind == "movie" and plane is None and _holds_volumes(file.header, len(files) > 1)
        is_one_image = len(files) > 1 and (kind == "rounds" or (is_volume and file.header.get_axis_length("T") == 1))
        axis = None if is_one_image else _find_series_axis(file.header, kind)
        if spacing is not None:
            if not is_volume:
                raise DrmimeError(f"{file.header.label}: `spacing=` applies only to a time series of volumes")
            file = replace(file, header=set_volume_spacing(file.header, spacing))
        lazy_mask = None if masks[index] is None else _open_lazy_mask(masks[index], file.header, is_volume)
        channels, matched_plane = choose_channels(headers, choices)[1], 0 if is_volume else plane
        parts = _split_file(file, axis, matched_plane, channels, lazy_mask, len(files) > 1)
        series_images += [replace(image, is_volume=True) for image in parts] if is_volume else parts
    if len(series_images) < 2:
        raise DrmimeError(f"{files[0].header.label}: holds one image, but a series needs at least two")
    if kind == "movie":
        _check_frames_alike(series_images)
    if kind != "rounds":
        _warn_about_order([file.header.name for file in files if file.absolute_path])
    names = make_unique([image.name for image in series_images])
    return [replace(image, name=name) for image, name in zip(series_images, names, strict=True)]


def list_files(images: Sequence[SeriesImage]) -> list[LazyImage]:
    """The distinct files and arrays of `images` and their masks."""
    return list(dict.fromkeys(file for image in images for file in (image.file, image.mask) if file))


def make_unique(names: list[str]) -> list[str]:
    """Append `#INDEX` to each name that occurs more than once."""
    while len(counts := Counter(names)) < len(names):
        names = [f"{name}#{index}" if counts[name] > 1 else name for index, name in enumerate(names)]
    return names


def _broadcast(parameter: str, value: object, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise DrmimeError(f"`{parameter}=` has {len(values)} values; give one, or one for each of the {count} inputs")
    return values * (count // len(values))


def _open_source(
    source: ImageLike, name: str, axes: str | None, is_stack: bool, channel: Channel | None, plane: Plane | None
) -> LazyImage:
    if isinstance(source, str | os.PathLike):
        image = open_with_axes(open_scene(source, plane), name, None, axes)
        return LazyImage.from_image(apply_scaling(image), source)
    if axes is not None or not is_array(source) or get_named_axes(source, name):
        return LazyImage.from_image(apply_scaling(open_with_axes(source, name, None, axes)), source)
    shape = np.shape(source)  # type: ignore[arg-type]
    if is_stack and len(shape) == 3:
        if shape[2] <= MAX_INFERRED_CHANNELS:
            raise DrmimeError(f"{name}: has the shape {shape} of one colour image; give a list or `axes=`")
        return LazyImage(replace(open_array_like(source, name, axes="TYX"), axes="Q"), None)
    image = open_array_like(source, name)
    if image.sample_count > MAX_INFERRED_CHANNELS and channel is None:
        raise DrmimeError(f"{describe_ambiguous_axes(name, shape)}, or name a channel with `channel=`")
    return LazyImage(image, None)


def _open_lazy_mask(source: ImageLike, image: Image, is_volume: bool) -> LazyImage:
    axes = "ZYX" if is_volume and is_array(source) and np.ndim(source) == 3 else None  # type: ignore[arg-type]
    mask = apply_scaling(open_with_axes(source, "mask", image.size, axes))
    return LazyImage.from_image(mask if is_volume else open_mask(mask, image).image, source)


def _holds_volumes(image: Image, has_other_files: bool) -> bool:
    """Whether the time points in `image` are volumes. ImageJ saves a plain movie along Z, but with no Z spacing."""
    stack_axes = {axis for axis, count in zip(image.axes, image.counts, strict=True) if axis != "C" and count > 1}
    is_depth_stated = image.is_medical or image.path is None or "PhysicalSizeZ" in image.metadata.stack_steps
    is_time_series = stack_axes == {"T", "Z"} or (stack_axes == {"Z"} and has_other_files and is_depth_stated)
    return is_time_series and image.get_axis_length("Z") >= _MIN_VOLUME_DEPTH


def _find_series_axis(image: Image, kind: SeriesKind) -> int | None:
    """The position in `image.axes` of the expected axis or else of the only stack axis; None for a single plane."""
    positions = [position for position, axis in enumerate(image.axes) if axis != "C" and image.counts[position] > 1]
    expected = [position for position in positions if image.axes[position] == SERIES_AXES[kind]]
    if len(positions) > 1 and not expected:
        axes = ", ".join(image.axes[position] for position in positions)
        raise DrmimeError(f"{image.label}: has the stack axes {axes}, but no axis {SERIES_AXES[kind]} to align along")
    position = next(iter(expected or positions), None)
    if position is not None and (usual := _USUAL_KINDS.get(image.axes[position], kind)) != kind:
        message = "%s: its %d planes along axis %s are aligned as %s; for %s, use `drmime %s`."
        nouns, command = (_NOUNS[kind], _NOUNS[usual]), {"movie": "stabilize", "sections": "stack"}[usual]
        log.info(message, image.name, image.counts[position], image.axes[position], *nouns, command)
    return position


def _split_file(
    file: LazyImage,
    series_axis: int | None,
    plane: Plane | None,
    channels: list[int],
    mask: LazyImage | None,
    has_other_files: bool,
) -> list[SeriesImage]:
    header = file.header
    pages = np.arange(header.page_count).reshape(header.counts)
    # A file name need not be valid UTF-8, but the name in every output must be.
    name = header.name.encode(errors="backslashreplace").decode()
    if series_axis is None:
        names, pages = [name], pages[np.newaxis]
    else:
        pages = np.moveaxis(pages, series_axis, 0)
        names = [f"{name}:{index}" if has_other_files else str(index) for index in range(len(pages))]
    kept = [position for position, count in enumerate(header.counts) if position != series_axis and count > 1]
    axes, counts = (
        "".join(header.axes[position] for position in kept),
        tuple(header.counts[position] for position in kept),
    )
    inner_plane = open_image_at_plane(header, name, plane)[1]
    matched = find_plane_pages(replace(header, axes=axes, counts=counts), inner_plane, "plane")
    return [
        SeriesImage(name, file, image_pages.tolist(), axes, counts, image_pages[matched].tolist(), channels, mask)
        for name, image_pages in zip(names, pages.reshape(len(pages), -1), strict=True)
    ]


def _check_frames_alike(frames: list[SeriesImage]) -> None:
    first = frames[0].file.header
    for frame in {frame.file: frame for frame in frames}.values():
        if frame.grid.size != frames[0].grid.size:
            sizes = f"is {format_size(frame.grid.size)}, but {first.name} is {format_size(frames[0].grid.size)}"
            raise DrmimeError(f"{frame.file.header.label}: {sizes}; the frames of a movie have one size")


def _warn_about_order(names: list[str]) -> None:
    """A shell expands s*.tif to s1, s10, s2."""

    def split_numbers(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]

    for name, numeric_name in zip(names, sorted(names, key=split_numbers), strict=True):
        if name != numeric_name:
            if names == sorted(names):
                log.warning("Warning: %s comes before %s; the files are used in the order given.", name, numeric_name)
            return
