"""TIFF and its dialects. tifffile's series give the main image, its axes and its pyramid."""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.arrays import make_array_level
from drmime.io.image import (
    MAX_PAGES,
    Image,
    Level,
    Size,
    check_header_size,
    compute_level_step,
    fits_compressed,
    get_box_shape,
    translate_decoder_errors,
)
from drmime.io.imagej import apply_calibration, get_unit_length
from drmime.io.ome import add_volume_grid, apply_ome_axes, check_ome, match_pixels, read_external_xml
from drmime.io.raw import Raster, make_raw_raster
from drmime.io.segments import SegmentRaster
from drmime.io.selection import Plane, find_plane_pages
from drmime.io.tiff_metadata import read_grid, read_pixel_metadata
from drmime.io.tiff_series import check_tile_overlap, list_companions, list_local_series, select_local_planes

# tifffile logs every irregular tag. The relevant ones are validated here.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_MIN_PAGE_WIDTH = 16


def open_tiff(path: Path, *, log_selection: bool = True) -> Image:
    return open_tiff_at_plane(path, log_selection=log_selection)[0]


def open_tiff_at_plane(
    path: Path, plane: Plane | None = None, parameter_name: str = "plane", *, log_selection: bool = True
) -> tuple[Image, Plane | None]:
    """Return the image and what remains of `plane`, which errors call `parameter_name`.

    Images of one layout are a stack along I if their metadata is equal. Otherwise the index of `plane` along I, or
    else 0, selects one of them.
    """
    with _open_with_metadata(path) as (tiff, metadata_files):
        if tiff.ome_metadata:
            check_ome(tiff.ome_metadata, path)
        local_series = list_local_series(tiff)
        series = _select_main_series(tiff, local_series, path)
        check_tile_overlap(series, path)
        elements, stacked_series = match_pixels(tiff), [series]
        if _pages_are_planes(series):
            stacked_series = [other for other in local_series if _get_layout(other) == _get_layout(series)]
            image = _open_by_region(stacked_series, path)
        else:
            image = _open_in_memory(series, path)

        def add_metadata(image: Image, series: TiffPageSeries) -> Image:
            pixels = elements.get(id(series))
            if pixels is not None and series.kind == "generic" and image.axes == "I":
                image = apply_ome_axes(image, pixels)
            metadata = read_pixel_metadata(tiff, series, image.get_axis_length("C"), image.sample_count, pixels)
            pyramid = tuple(level.size for level in image.levels[1:])
            grid = replace(read_grid(tiff, series, image.size, pixels), pyramid=pyramid)
            return replace(image, grid=grid, metadata=metadata)

        if len({_get_stack_key(add_metadata(image, other)) for other in stacked_series}) > 1:
            index, inner_plane = _split_image_index(image, plane, parameter_name)
            stacked_series = [stacked_series[index]]
            image = replace(_open_by_region(stacked_series, path), resolved_plane=(plane, inner_plane))
            plane = inner_plane
        index = next(index for index, other in enumerate(local_series) if other is stacked_series[0])
        # A slide's thumbnail, label and macro images are not alternatives to its main image.
        if (
            log_selection
            and len(stacked_series) < len(local_series)
            and series.kind in ("ome", "generic", "shaped", "scn")
        ):
            message = "%s: contains %d images; reading image %d (from 0), of %d x %d pixels."
            logging.getLogger("drmime").info(message, path.name, len(local_series), index, *image.size)
        image = select_local_planes(add_metadata(image, stacked_series[0]), tiff, stacked_series)
        image = apply_calibration(image, tiff.imagej_metadata or {})
        # ImageJ omits a Z step of one unit.
        image = add_volume_grid(image, get_unit_length(tiff.imagej_metadata or {}, "zunit"))
        companions = tuple(dict.fromkeys((*list_companions(tiff), *metadata_files)))
        return replace(image, companions=companions, series_index=index), plane


@contextmanager
def _open_with_metadata(path: Path) -> Iterator[tuple[TiffFile, tuple[Path, ...]]]:
    """Yield the open file and, if its OME-XML is stored in another file, that file's path."""
    with TiffFile(path) as tiff:
        if not tiff.pages:
            raise DrmimeError(f"{path}: is truncated or damaged: it contains no image")
        _check_page(path, tiff.pages.first)
        external = read_external_xml(tiff.ome_metadata, path) if tiff.ome_metadata else None
        if external is None:
            yield tiff, ()
            return
    xml, metadata_path = external
    with TiffFile(path, omexml=xml) as tiff:
        yield tiff, (metadata_path,)


def _get_stack_key(image: Image) -> tuple[object, ...]:
    """The metadata that the images of one stack must share."""
    metadata = image.metadata
    return image.grid.pixel_size, metadata.channel_names, metadata.channel_colours, *metadata.stack_steps.items()


def _split_image_index(stack: Image, plane: Plane | None, parameter_name: str) -> tuple[int, list[int] | None]:
    """Split `plane` into its index along the first axis of `stack` and its indices along the other stack axes."""
    if plane is None:
        return 0, None
    index, *indices = map(int, np.unravel_index(find_plane_pages(stack, plane, parameter_name)[0], stack.counts))
    other_axes = zip(stack.axes[1:], stack.counts[1:], indices, strict=True)
    return index, [position for axis, count, position in other_axes if axis != "C" and count > 1] or None


def _select_main_series(tiff: TiffFile, candidates: list[TiffPageSeries], path: Path) -> TiffPageSeries:
    """The largest image, which on a slide is never the label or the macro image."""
    series = max(candidates, key=lambda candidate: math.prod(candidate.keyframe.shaped[2:4]))
    if series.dtype.kind not in "buif":
        raise DrmimeError(f"{path}: contains {series.dtype} values; only real numbers can be registered")
    if len(series) > MAX_PAGES:
        raise DrmimeError(f"{path}: claims {len(series):,} planes; the limit is {MAX_PAGES:,}")
    # tifffile reads the remaining planes of a truncated stack without an error.
    declared_count = (tiff.imagej_metadata or {}).get("images", 1)
    if _has_broken_ifd_chain(tiff) or (series.kind == "generic" and declared_count > len(tiff.pages)):
        raise DrmimeError(f"{path}: is truncated or damaged: some of its planes are missing")
    return series


def _has_broken_ifd_chain(tiff: TiffFile) -> bool:
    """Whether the last page that could be read points to another."""
    if tiff.is_ndpi or tiff.is_lsm or tiff.is_scanimage or (end := tiff.pages.next_page_offset) is None:
        return False
    tiff.filehandle.seek(end)
    pointer = tiff.filehandle.read(tiff.tiff.offsetsize)
    return len(pointer) == tiff.tiff.offsetsize and struct.unpack(tiff.tiff.offsetformat, pointer)[0] != 0


def _check_page(path: Path, page: TiffPage | TiffFrame) -> None:
    keyframe, file_size = page.keyframe, page.parent.filehandle.size
    assert keyframe is not None
    size = keyframe.imagewidth, keyframe.imagelength
    check_header_size(path, size, is_plausible=True)
    if keyframe.dtype is None:
        raise DrmimeError(f"{path}: contains {keyframe.bitspersample}-bit samples of a type that cannot be read")
    ends = np.add(page.dataoffsets, page.databytecounts, dtype=float)
    is_complete = len(ends) >= math.prod(keyframe.chunked) and ends.max() <= file_size
    decoded_bytes = max(keyframe.size, math.prod(keyframe.chunks)) * keyframe.dtype.itemsize
    if keyframe.compression == COMPRESSION.NONE and all(page.databytecounts):
        fits_file = keyframe.size * np.min(keyframe.bitspersample) <= 8 * file_size
    else:
        fits_file = fits_compressed(decoded_bytes, file_size)
    check_header_size(path, size, is_plausible=bool(is_complete and fits_file))


def _pages_are_planes(series: TiffPageSeries) -> bool:
    """Whether each page is one whole plane of the image, as in nearly every file."""
    keyframe, shape = series.keyframe, series.shape
    tail = series.axes[-len(keyframe.axes) :]
    return (
        shape[-len(keyframe.shape) :] == keyframe.shape
        and all(tail.find(axis) == keyframe.axes.find(axis) for axis in "YX")
        and keyframe.imagedepth == 1
        and series.transform is None
        and not _is_unlabelled_channels_last(series)
    )


def _is_unlabelled_channels_last(series: TiffPageSeries) -> bool:
    """An array of (rows, columns, channels) saved without axes becomes a page for each row."""
    return series.axes == "QYX" and series.shape[2] < min(_MIN_PAGE_WIDTH, *series.shape[:2])


def _get_layout(series: TiffPageSeries) -> tuple[object, ...]:
    return series.axes, series.dtype, series.keyframe.shaped, [level.shape for level in series.levels]


def _open_by_region(stacked_series: list[TiffPageSeries], path: Path) -> Image:
    """Several images of one layout, such as positions or frames saved one by one, are a stack along I."""
    series, keyframe = stacked_series[0], stacked_series[0].keyframe
    size, outer = (keyframe.imagewidth, keyframe.imagelength), len(series.shape) - len(keyframe.shape)
    axes, counts, sample_count = series.axes[:outer], series.shape[:outer], keyframe.samplesperpixel
    if len(stacked_series) > 1:
        axes, counts = "I" + axes, (len(stacked_series), *counts)
    # Colour stored as planes is interleaved; other sample planes become an axis.
    is_greyscale = keyframe.photometric <= PHOTOMETRIC.MINISBLACK and not any(keyframe.extrasamples) and "C" not in axes
    if keyframe.axes == "SYX" and (is_greyscale or series.axes[outer] in "CZT"):
        axes, counts, sample_count = axes + series.axes[outer].replace("S", "C"), (*counts, sample_count), 1
    levels = tuple(
        _make_level([other.levels[index] for other in stacked_series], path, size, sample_count // keyframe.shaped[-1])
        for index, level in enumerate(series.levels)
        if _pages_are_planes(level) and level.keyframe.axes == keyframe.axes
    )
    return Image(path.name, series.dtype, sample_count, levels, ImageGrid(size), axes=axes, counts=counts, path=path)


def _make_level(stacked_series: list[TiffPageSeries], path: Path, full_size: Size, planes_per_page: int) -> Level:
    rasters = [raster for series in stacked_series for raster in _make_rasters(series, path)]

    def read(page: int, box: Box) -> np.ndarray:
        with translate_decoder_errors(path):
            parts = [raster(box) for raster in rasters[page * planes_per_page : (page + 1) * planes_per_page]]
            return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    def read_valid(page: int, box: Box) -> np.ndarray:
        valid = np.ones(get_box_shape(box), bool)
        for raster in rasters[page * planes_per_page : (page + 1) * planes_per_page]:
            if isinstance(raster, SegmentRaster):
                valid &= raster.read_valid(box)
        return valid

    is_sparse = any(isinstance(raster, SegmentRaster) and raster.is_sparse for raster in rasters)
    size = stacked_series[0].keyframe.imagewidth, stacked_series[0].keyframe.imagelength
    return Level(size, read, compute_level_step(full_size, size), read_valid if is_sparse else None)


def _make_rasters(series: TiffPageSeries, path: Path) -> list[Raster]:
    """One for each page, or for each sample of a page where they are stored as planes."""
    keyframe = series.keyframe
    plane_count, _, height, width, sample_count = keyframe.shaped
    stored_dtype = series.dtype.newbyteorder(keyframe.parent.byteorder)
    plane_bytes = height * width * sample_count * stored_dtype.itemsize

    def make_raw_rasters(file: Path, start: int, count: int) -> list[Raster]:
        return [
            make_raw_raster(file, start + index * plane_bytes, width, sample_count, stored_dtype)
            for index in range(count)
        ]

    # ImageJ describes only the first page of a large stack; the rest follow it.
    if not series.is_multifile and series.dataoffset is not None:
        check_header_size(
            path, (width, height), is_plausible=series.dataoffset + series.nbytes <= keyframe.parent.filehandle.size
        )
        return make_raw_rasters(Path(keyframe.parent.filehandle.path), series.dataoffset, series.nbytes // plane_bytes)
    rasters: list[Raster] = []
    for page in series:
        if page is None:
            raise DrmimeError(f"{path}: some of its planes are missing; it is truncated or needs its companion files")
        _check_page(path, page)
        file = Path(page.parent.filehandle.path)
        if page.is_final and all(page.databytecounts) and _is_contiguous(page):
            rasters += make_raw_rasters(file, page.dataoffsets[0], plane_count)
        else:
            rasters += [SegmentRaster(file, page, plane) for plane in range(plane_count)]
    return rasters


def _is_contiguous(page: TiffPage | TiffFrame) -> bool:
    return np.array_equal(np.diff(page.dataoffsets), page.databytecounts[:-1])


def _open_in_memory(series: TiffPageSeries, path: Path) -> Image:
    """Decode all of a series whose pages do not correspond to its planes."""
    _make_rasters(series, path)
    axes = "YXS" if _is_unlabelled_channels_last(series) else series.axes
    if "Y" not in axes or "X" not in axes:
        raise DrmimeError(f"{path}: has the axes {axes}, without rows (Y) and columns (X)")
    pixels = series.asarray()
    if "S" not in axes:
        axes, pixels = axes + "S", pixels[..., np.newaxis]
    pixels = np.moveaxis(pixels, [axes.index(axis) for axis in "YXS"], [-3, -2, -1])
    level, outer = make_array_level(pixels), "".join(axis for axis in axes if axis not in "YXS")
    counts, sample_count = pixels.shape[:-3], pixels.shape[-1]
    return Image(
        path.name, series.dtype, sample_count, (level,), ImageGrid(level.size), axes=outer, counts=counts, path=path
    )
