"""Which images and planes of a TIFF file or a multi-file data set are read."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from drmime.io.image import Image, OverlappingTilesError, select_pages


def list_local_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """The series with a page in this file, or all series if the file only describes other files."""
    local = [series for series in tiff.series if any(_find_local_pages(tiff, series))]
    return local or list(tiff.series)


def _find_local_pages(tiff: TiffFile, series: TiffPageSeries) -> list[bool]:
    if not series.is_multifile:
        return [series.keyframe.parent is tiff]
    return [page is not None and page.parent is tiff for page in series]


def list_companions(tiff: TiffFile) -> tuple[Path, ...]:
    """The other files of the data set, whose headers are read even when their pixels are not."""
    pages = (page for series in tiff.series for page in (series if series.is_multifile else [series.keyframe]))
    paths = {page.parent.filehandle.path for page in pages if page is not None} - {tiff.filehandle.path}
    return tuple(map(Path, sorted(paths)))


def select_local_planes(image: Image, tiff: TiffFile, stacked_series: list[TiffPageSeries]) -> Image:
    """Restrict `image` to the planes stored in this file, if they are a rectangular subset of its axes."""
    if not all(series.is_multifile for series in stacked_series):
        return image
    flags = np.concatenate([_find_local_pages(tiff, series) for series in stacked_series])
    if flags.all() or not flags.any() or image.page_count % len(flags):
        return image
    is_local = np.repeat(flags, image.page_count // len(flags)).reshape(image.counts)
    indices = {
        axis: np.unique(axis_indices).tolist()
        for axis, axis_indices in zip(image.axes, is_local.nonzero(), strict=True)
    }
    pages = np.flatnonzero(is_local).tolist()
    if math.prod(map(len, indices.values())) != len(pages):
        return image
    message = "%s: reading the %d of its data set's %d planes that this file stores."
    logging.getLogger("drmime").info(message, image.name, len(pages), image.page_count)

    def select_channels[T](values: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(values[index] for index in indices.get("C", range(len(values))) if index < len(values))

    names, colours = select_channels(image.metadata.channel_names), select_channels(image.metadata.channel_colours)
    metadata = replace(image.metadata, channel_names=names, channel_colours=colours)
    counts = {axis: len(axis_indices) for axis, axis_indices in indices.items() if len(axis_indices) > 1}
    return select_pages(replace(image, metadata=metadata), pages, "".join(counts), tuple(counts.values()))


def check_tile_overlap(series: TiffPageSeries, path: Path) -> None:
    """Refuse a Ventana or Trestle slide whose tiles overlap, since tifffile does not stitch them."""
    page, overlaps = series.keyframe, []
    if series.kind == "bif" and (xmp := page.tags.valueof("XMP")):
        joints = ElementTree.fromstring(xmp.rstrip(b"\0") if isinstance(xmp, bytes) else xmp).iter("TileJointInfo")
        overlaps = [joint.get(key, "0") for joint in joints for key in ("OverlapX", "OverlapY")]
    elif "OverlapsXY=" in page.description:
        overlaps = page.description.partition("OverlapsXY=")[2].partition(";")[0].split()
    if any(map(float, overlaps)):
        raise OverlappingTilesError(f"{path}: has overlapping tiles")
