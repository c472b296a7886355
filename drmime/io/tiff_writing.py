"""TIFF output: uncompressed at ordinary sizes, which is fastest, and a compressed tiled pyramid when large."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import TiffWriter

from drmime.geometry.box import Box
from drmime.io import geotiff, imagej, ome
from drmime.io.image import BLOCK, Image, Size, get_box_slices, is_large, iterate_blocks
from drmime.io.raw import ScratchRaster
from drmime.io.reduction import compute_reduced_size, reduce_pixels

TILE_SIDE = BLOCK[1]

_BIGTIFF_BYTES = 1 << 31
_MAX_CONCURRENT_BLOCKS = 4
_COMPRESSION_BUFFER_BYTES = 16 << 20
_ROWS_PER_WRITE = 64
_ORIENTATION_TAG = 274
_COLOUR_SAMPLES = {"rgb": 3, "ycbcr": 3, "cielab": 3, "separated": 4}

_PageReader = Callable[[int, Box], np.ndarray]


def write_tiff(
    image: Image, path: Path, as_ome: bool, jpeg_quality: int | None, labels: bool, thread_count: int, pyramid: bool
) -> None:
    is_pyramid = pyramid or is_large(image.size, image.pixel_bytes)
    tags, description = _build_tags(image), _build_description(image, as_ome or is_pyramid)
    georeferencing_tags = {"extratags": tags["extratags"] + geotiff.encode_geotiff_tags(image.grid)}
    # Averaging would blend the missing value into its neighbours.
    labels = labels or image.metadata.nodata is not None
    is_contiguous = not (is_pyramid or jpeg_quality)
    # As in Micro-Manager's files, Bio-Formats reads the first of two descriptions and ImageJ the second.
    is_for_imagej = is_contiguous and not as_ome and "description" in description
    imagej_description = imagej.build_description(image) if is_for_imagej else None
    if imagej_description:
        description["metadata"] = {}  # Makes tifffile reserve a second tag.
    shaped = description["metadata"] is not None
    with TiffWriter(path, bigtiff=is_pyramid or image.nbytes > _BIGTIFF_BYTES, ome=False, shaped=shaped) as tiff:
        if is_contiguous:
            pages = (_convert_to_stored_layout(image.read(page=page)) for page in range(image.page_count))
            data = pages if image.dtype == bool else _iterate_row_bytes(pages)
            tiff.write(
                data,
                shape=_get_stored_shape(image, image.size),
                **tags | georeferencing_tags,
                **description,
                **_build_resolution(image, 1),
            )
            if imagej_description:
                tiff.overwrite_description(imagej_description)
            return
        tags |= _build_compression(image, jpeg_quality) | {
            "maxworkers": thread_count,
            "buffersize": _COMPRESSION_BUFFER_BYTES,
        }
        sizes = _compute_pyramid_sizes(image.size) if is_pyramid else [image.size]
        read: _PageReader = image.levels[0].read
        for index, size in enumerate(sizes):
            next_level = _ReducedLevel(image, sizes[index + 1], labels, path.parent) if index + 1 < len(sizes) else None
            level_tags: dict[str, Any] = (
                {"subfiletype": 1, "metadata": None}
                if index
                else description | georeferencing_tags | {"subifds": len(sizes) - 1 or None}
            )
            with closing(_read_blocks(read, next_level, image.page_count, size, thread_count)) as pixel_blocks:
                layout: dict[str, Any]
                if image.dtype == bool:
                    # Bio-Formats misreads 1-bit tiles unless the image width is a multiple of 8.
                    layout = {"data": _encode_bit_strips(pixel_blocks, size[0]), "rowsperstrip": TILE_SIDE}
                else:
                    layout = {"data": _split_tiles(pixel_blocks), "tile": (TILE_SIDE, TILE_SIDE)}
                tiff.write(
                    shape=_get_stored_shape(image, size),
                    **layout,
                    **tags | level_tags,
                    **_build_resolution(image, 2**index),
                )
            read = next_level.read if next_level else read


class _ReducedLevel:
    """The next level of a pyramid. Each written block is reduced by 2 and stored in a scratch file."""

    def __init__(self, image: Image, size: Size, labels: bool, directory: Path) -> None:
        self._scratch = ScratchRaster(size[0], image.sample_count, image.dtype, directory)
        self._height, self._labels = size[1], labels

    def add_block(self, page: int, box: Box, pixels: np.ndarray) -> None:
        top = page * self._height + box[1] // 2
        self._scratch.write(box[0] // 2, top, reduce_pixels(pixels, 2, labels=self._labels))

    def read(self, page: int, box: Box) -> np.ndarray:
        return self._scratch((box[0], page * self._height + box[1], box[2], page * self._height + box[3]))


def _read_blocks(
    read: _PageReader, next_level: _ReducedLevel | None, page_count: int, size: Size, thread_count: int
) -> Generator[np.ndarray, None, None]:
    def read_block(page: int, box: Box) -> np.ndarray:
        pixels = read(page, box)
        if next_level:
            next_level.add_block(page, box, pixels)
        return pixels

    tasks = (
        partial(read_block, page, box)
        for page, box in product(range(page_count), iterate_blocks((0, 0, *size), *BLOCK))
    )
    yield from _map_with_read_ahead(tasks, min(thread_count, _MAX_CONCURRENT_BLOCKS))


def _encode_bit_strips(pixel_blocks: Iterable[np.ndarray], width: int) -> Iterator[bytes]:
    """One deflated strip for each row of boolean blocks."""
    packed_blocks = (np.packbits(pixels[..., 0], axis=1) for pixels in pixel_blocks)
    for row in batched(packed_blocks, -(-width // BLOCK[0])):
        yield zlib.compress(np.hstack(row).tobytes(), 1)


def _split_tiles(pixel_blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for pixels in pixel_blocks:
        for tile in iterate_blocks((0, 0, pixels.shape[1], len(pixels)), TILE_SIDE, TILE_SIDE):
            # Edge values, unlike zeros, cause no ringing in a JPEG tile.
            part = pixels[get_box_slices(tile)]
            yield _convert_to_stored_layout(
                np.pad(part, ((0, TILE_SIDE - len(part)), (0, TILE_SIDE - part.shape[1]), (0, 0)), "edge")
            )


def _map_with_read_ahead(tasks: Iterable[Callable[[], np.ndarray]], thread_count: int) -> Iterator[np.ndarray]:
    """Yield results in order, with `thread_count` tasks pending. `Executor.map` is unbounded before Python 3.14."""
    if thread_count == 1:
        yield from (task() for task in tasks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[np.ndarray]] = deque()
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _compute_pyramid_sizes(size: Size) -> list[Size]:
    return [size] if max(size) <= TILE_SIDE else [size, *_compute_pyramid_sizes(compute_reduced_size(size, 2))]


def _convert_to_stored_layout(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _iterate_row_bytes(pages: Iterable[np.ndarray]) -> Iterator[bytes]:
    """Yield bytes, because `ndarray.tofile` does not report the errno of a failed write."""
    for pixels in pages:
        for top in range(0, len(pixels), _ROWS_PER_WRITE):
            yield pixels[top : top + _ROWS_PER_WRITE].tobytes()


def _get_stored_shape(image: Image, size: Size) -> tuple[int, ...]:
    return (*image.counts, size[1], size[0], *(image.sample_count,) * (image.sample_count > 1))


def _build_tags(image: Image) -> dict[str, Any]:
    metadata = image.metadata
    alpha = "assocalpha" if metadata.premultiplied else "unassalpha"
    extras = range(_COLOUR_SAMPLES.get(metadata.colour, 1), image.sample_count)
    return {
        "dtype": image.dtype,
        "photometric": metadata.colour if metadata.palette is None else "palette",
        "planarconfig": "contig" if image.sample_count > 1 else None,
        "extrasamples": [alpha if sample == metadata.alpha else "unspecified" for sample in extras] or None,
        "colormap": None if metadata.palette is None else _build_colormap(metadata.palette, image.dtype),
        "iccprofile": metadata.icc_profile,
        "extratags": [
            (_ORIENTATION_TAG, "H", 1, image.grid.orientation, False),
            *geotiff.encode_nodata(metadata.nodata),
        ],
        "software": "drmime",
    }


def _build_colormap(palette: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.pad(palette, ((0, 256**dtype.itemsize - len(palette)), (0, 0))).T


def _build_description(image: Image, as_ome: bool) -> dict[str, Any]:
    """Use OME-XML for metadata that tags cannot store, or tifffile's JSON for axes that OME cannot describe."""
    metadata = image.metadata
    has_ome_metadata = (
        image.axes or image.grid.pixel_size or any(metadata.channel_names) or any(metadata.channel_colours)
    )
    if (as_ome or (has_ome_metadata and set(image.axes) <= set("ZCT"))) and (xml := ome.build_xml(image)):
        return {"description": xml, "metadata": None}
    if image.axes:
        names = {"Channel": {"Name": image.metadata.channel_names}} if image.metadata.channel_names else {}
        return {"metadata": {"axes": image.axes + "YX" + "S" * (image.sample_count > 1), **names}}
    return {"metadata": None}


def _build_resolution(image: Image, step: int) -> dict[str, Any]:
    density = image.grid.dots_per_inch
    if density is None or not 2**-16 < min(density) <= max(density) < 2**32:
        return {}
    unit, inches = ("centimeter", 1 / 2.54) if image.grid.pixel_size else ("inch", 1)
    return {"resolution": (density[0] * inches / step, density[1] * inches / step), "resolutionunit": unit}


def _build_compression(image: Image, jpeg_quality: int | None) -> dict[str, Any]:
    if jpeg_quality:
        return {"compression": "jpeg", "compressionargs": {"level": jpeg_quality}}
    use_predictor = image.dtype.kind in "iu" and image.dtype.itemsize <= 4
    return {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": use_predictor}
