"""The axes, channels and data type of aligned.ome.tif, and the input page behind each of its pages."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.image import Image, PixelMetadata
from drmime.io.ome import pack_colour
from drmime.io.selection import get_channel_names
from drmime.resampling.classification import is_continuous_palette
from drmime.series.inputs import SERIES_AXES, SeriesImage, make_unique
from drmime.transforms.series import SeriesKind, strip_suffix

_RGB_COLOURS = {"red": pack_colour(255, 0, 0), "green": pack_colour(0, 255, 0), "blue": pack_colour(0, 0, 255)}
_STEP_KEYS = {"Z": ("PhysicalSizeZ", "PhysicalSizeZUnit"), "T": ("TimeIncrement", "TimeIncrementUnit")}


class PageSource(NamedTuple):
    image_index: int
    page: int | None
    """None for a channel that the image lacks, which is written as zeros."""
    samples: list[int] | None = None
    """The samples to take, after a palette is applied if `applies_palette`. None takes the page as it is stored."""
    applies_palette: bool = False


@dataclass(frozen=True)
class OutputLayout:
    header: Image
    """Without levels, and on the first image's grid."""
    page_sources: list[PageSource]


class _Channel(NamedTuple):
    name: str
    colour: int | None
    planes: list[PageSource]


def plan_layout(images: Sequence[SeriesImage], kind: SeriesKind) -> OutputLayout:
    """Raises DrmimeError if one file cannot hold `images` without loss."""
    headers = [image.header for image in images]
    first, plane_axes = headers[0], _get_plane_axes(headers[0])
    for header in headers:
        if _get_plane_axes(header) != plane_axes:
            raise DrmimeError(f"{header.label}: has other stack axes or plane counts than {first.name}")
    shared = _find_shared_metadata(headers)
    axis, axes, counts = SERIES_AXES[kind], "".join(plane_axes), tuple(plane_axes.values())
    sample_count = 1
    if kind == "rounds":
        channels = _list_merged_channels(images)
        names, colours = tuple(channel.name for channel in channels), tuple(channel.colour for channel in channels)
        metadata = replace(shared, channel_names=names, channel_colours=colours)
        axes, counts, sources = (
            "C" + axes,
            (len(channels), *counts),
            [p for channel in channels for p in channel.planes],
        )
    elif len({_get_layout_key(header) for header in headers}) == 1:
        metadata = replace(
            first.metadata,
            channel_names=_join_channel_names(headers),
            stack_steps=shared.stack_steps,
            icc_profile=_get_shared([header.metadata.icc_profile for header in headers]),
        )
        axes, counts, sample_count = axis + first.axes, (len(images), *first.counts), first.sample_count
        sources = [PageSource(index, page) for index in range(len(images)) for page in range(first.page_count)]
    elif all(_is_grey_or_rgb(header) for header in headers) and any(map(_has_colours, headers)):
        metadata, sample_count = replace(shared, colour="rgb"), 3
        axes, counts = axis + axes, (len(images), *counts)
        sources = [
            PageSource(index, page, [0, 1, 2] if _has_colours(header) else [0, 0, 0], _applies_palette(header))
            for index, header in enumerate(headers)
            for page in range(header.page_count)
        ]
    else:
        channel_lists = [_list_channels(index, header) for index, header in enumerate(headers)]
        channel_count, sources = max(map(len, channel_lists)), []
        for index, channels in enumerate(channel_lists):
            sources += [plane for channel in channels for plane in channel.planes]
            sources += [PageSource(index, None)] * (math.prod(counts) * (channel_count - len(channels)))
        names = _join_names([[channel.name for channel in channels] for channels in channel_lists])
        metadata = replace(shared, channel_names=names)
        axes, counts = axis + "C" + axes, (len(images), channel_count, *counts)
    if kind != "rounds":
        metadata = replace(metadata, stack_steps=_select_steps(metadata.stack_steps, axes))
    dtype = _find_lossless_dtype(headers, sources)
    return OutputLayout(Image("aligned", dtype, sample_count, (), first.grid, metadata, axes, counts), sources)


def _get_plane_axes(header: Image) -> dict[str, int]:
    return {axis: count for axis, count in zip(header.axes, header.counts, strict=True) if axis != "C"}


def _get_layout_key(header: Image) -> tuple[object, ...]:
    metadata = header.metadata
    palette = None if metadata.palette is None else metadata.palette.tobytes()
    return header.axes, header.counts, header.sample_count, metadata.colour, metadata.alpha, palette


def _get_shared[T](values: list[T]) -> T | None:
    return values[0] if all(value == values[0] for value in values) else None


def _find_shared_metadata(headers: list[Image]) -> PixelMetadata:
    for header in headers:
        if str(header.nodata) != str(headers[0].nodata):  # NaN is a valid nodata value.
            values = f"has the nodata value {header.nodata}, but {headers[0].name} has {headers[0].nodata}"
            raise DrmimeError(f"{header.label}: {values}, and one file holds only one; give them the same value")
    steps = _get_shared([header.metadata.stack_steps for header in headers])
    return PixelMetadata(stack_steps=steps or {}, nodata=headers[0].metadata.nodata)


def _select_steps(steps: dict[str, str], axes: str) -> dict[str, str]:
    return {key: value for key, value in steps.items() if any(key in _STEP_KEYS.get(axis, ()) for axis in axes)}


def _applies_palette(header: Image) -> bool:
    """A continuous palette is a display look-up table, so the stored values are the measurement."""
    return header.metadata.palette is not None and not is_continuous_palette(header.metadata.palette)


def _has_colours(header: Image) -> bool:
    return header.metadata.colour == "rgb" or _applies_palette(header)


def _is_grey_or_rgb(header: Image) -> bool:
    expected_sample_count = {"rgb": 3, "minisblack": 1, "palette": 1}.get(header.metadata.colour)
    return "C" not in header.axes and header.sample_count == expected_sample_count


def _list_channels(image_index: int, header: Image) -> list[_Channel]:
    """Split the image into channels of one sample each."""
    pages = np.arange(header.page_count).reshape(header.counts)
    if "C" in header.axes:
        pages = np.moveaxis(pages, header.axes.index("C"), 0)
    metadata, applies_palette = header.metadata, _applies_palette(header)
    names, colours = get_channel_names(header), dict(enumerate(metadata.channel_colours))
    if metadata.palette is not None and not applies_palette:
        names, colours = [""] * header.get_axis_length("C"), {0: pack_colour(*(metadata.palette[-1] >> 8).tolist())}
    channels: list[_Channel] = []
    for channel_pages in pages.reshape(header.get_axis_length("C"), -1).tolist():
        for sample in range(3 if applies_palette else header.sample_count):
            name = names[len(channels)] or "alpha" * (sample == metadata.alpha)
            colour = _RGB_COLOURS.get(name) if _has_colours(header) else colours.get(len(channels))
            planes = [PageSource(image_index, page, [sample], applies_palette) for page in channel_pages]
            channels.append(_Channel(name, colour, planes))
    return channels


def _list_merged_channels(images: Sequence[SeriesImage]) -> list[_Channel]:
    """A name that is missing or not unique is extended by the round's name."""
    rounds = [_list_channels(index, image.header) for index, image in enumerate(images)]
    name_counts = Counter(channel.name for channels in rounds for channel in channels)
    names = []
    for round_name, channels in zip(make_unique([strip_suffix(image.name) for image in images]), rounds, strict=True):
        for index, channel in enumerate(channels):
            if channel.name:
                names.append(channel.name if name_counts[channel.name] == 1 else f"{channel.name} ({round_name})")
            else:
                names.append(f"{index} ({round_name})" if len(channels) > 1 else round_name)
    merged = (channel for channels in rounds for channel in channels)
    return [channel._replace(name=name) for channel, name in zip(merged, make_unique(names), strict=True)]


def _join_channel_names(headers: list[Image]) -> tuple[str, ...]:
    return _join_names([header.metadata.channel_names for header in headers])


def _join_names(name_lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """For each channel index, the distinct names that the images give it."""
    return tuple(
        " / ".join(dict.fromkeys(names[index] for names in name_lists if index < len(names) and names[index]))
        for index in range(max(map(len, name_lists)))
    )


def _find_lossless_dtype(headers: list[Image], sources: list[PageSource]) -> np.dtype:
    dtypes = {header.dtype for header in headers}
    if any(source.applies_palette for source in sources):
        dtypes.add(np.dtype(np.uint8))
    dtype = np.result_type(*dtypes)
    for header in headers:
        if dtype.kind == "f" and header.dtype.kind in "iu" and header.dtype.itemsize == 8:
            others = " and ".join(sorted(map(str, dtypes - {header.dtype})))
            raise DrmimeError(
                f"{header.label}: holds {header.dtype} values, and no data type holds these with {others}"
            )
    return np.dtype(np.float32) if dtype == np.float16 else dtype  # OME has no 16-bit floats.
