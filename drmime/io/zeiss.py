"""Zeiss CZI, through czifile. A region is composed of the subblocks that intersect it."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from czifile import CziDirectoryEntryDV, CziFile, CziImage, CziSegment, CziSubBlockSegmentData

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.io.cache import BoundedCache
from drmime.io.image import (
    Image,
    Level,
    check_header_shape,
    fits_compressed,
    get_box_shape,
    translate_decoder_errors,
)
from drmime.io.microscopy import create_image, parse_hex_colour
from drmime.io.reduction import compute_reduced_size
from drmime.io.scenes import Scene

_CACHE_BYTES = 128 << 20

_Tile = tuple[np.ndarray, np.ndarray | None]
"""A subblock's pixels as (stack axes..., rows, columns, samples), and its mask of valid pixels."""


def list_scenes(path: Path) -> list[Scene]:
    czi = CziFile(path, squeeze=False)
    weakref.finalize(czi, czi.filehandle.close)
    czi.set_lock(True)
    # czifile reads the remaining subblocks of a truncated file without an error.
    header = czi.header
    _check_segment(path, czi, max(header.directory_position, header.metadata_position))
    _check_segment(path, czi, max((entry.file_position for entry in czi.subblock_directory), default=0))
    return [Scene(scene.bbox[2:], partial(_open_scene, path, czi, scene)) for scene in czi.scenes.values()]


def _check_segment(path: Path, czi: CziFile, position: int) -> None:
    header_end = position + 32
    if header_end > czi.filesize or header_end + CziSegment(czi, position).used_size > czi.filesize:
        raise DrmimeError(f"{path}: is truncated or damaged: a segment ends after the end of the file")


def _open_scene(path: Path, czi: CziFile, scene: CziImage) -> Image:
    stack = [(axis, count) for axis, count in scene.sizes.items() if axis not in "YXS"]
    axes, counts = [axis for axis, _ in stack], [count for _, count in stack]
    size, sample_count = scene.bbox[2:], scene.sizes["S"]
    raw_bytes = sum(
        entry.stored_size * entry.dtype.itemsize for entry in scene.directory_entries if not entry.compression
    )
    is_plausible = raw_bytes <= czi.filesize and fits_compressed(scene.nbytes, czi.filesize)
    check_header_shape(path, size, counts, is_plausible=is_plausible)
    cache = BoundedCache[_Tile](_CACHE_BYTES, lambda tile: tile[0].nbytes)

    def decode_tile(entry: CziDirectoryEntryDV) -> _Tile:
        subblock = cast(CziSubBlockSegmentData, entry.read_segment_data(czi))
        stored = subblock.data()
        order = [entry.dims.index(axis) for axis in (*axes, *"YXS") if axis in entry.dims]
        lengths = dict(zip(entry.dims, stored.shape, strict=True))
        pixels = np.moveaxis(stored, order, range(len(order)))
        return pixels.reshape([lengths.get(axis, 1) for axis in (*axes, *"YXS")]), subblock.mask()

    def read_tile(entry: CziDirectoryEntryDV) -> _Tile:
        with translate_decoder_errors(path):
            return cache.get_or_compute(entry.file_position, partial(decode_tile, entry))

    mosaics = [_Mosaic(scene, axes, level.directory_entries, read_tile) for level in scene.levels]
    levels = [
        mosaic.create_level(1 if mosaic is mosaics[0] else mosaic.factor)
        for mosaic in mosaics
        if mosaic is mosaics[0] or (mosaic.factor > 1 and mosaic.planes == mosaics[0].planes)
    ]
    steps = {axis: step * (1e6 if axis in "XYZ" else 1) for axis, step in scene.coord_scales.items()}
    first_channel = dict(zip(scene.dims, scene.start, strict=True)).get("C", 0)
    channels = list(scene.channels.items())[first_channel:][: scene.sizes.get("C", 1)]
    names, colours = [name for name, _ in channels], [parse_hex_colour(fields.get("Color")) for _, fields in channels]
    return create_image(path, scene.dtype, sample_count, levels, stack, steps, names, colours)


class _Mosaic:
    """The subblocks of one resolution. Those with a higher mosaic index cover the others."""

    def __init__(
        self,
        scene: CziImage,
        axes: list[str],
        entries: Sequence[CziDirectoryEntryDV],
        read_tile: Callable[[CziDirectoryEntryDV], _Tile],
    ) -> None:
        self._scene, self._read_tile = scene, read_tile
        self._entries = sorted(entries, key=lambda entry: entry.mosaic_index)
        self._counts = [scene.sizes[axis] for axis in axes]

        def select_axes(source: Any, values: Sequence[int], default: int) -> list[int]:
            by_axis = dict(zip(source.dims, values, strict=True))
            return [by_axis.get(axis, default) for axis in (*axes, "Y", "X")]

        self._starts = np.array([select_axes(entry, entry.start, 0) for entry in self._entries])
        self._starts -= select_axes(scene, scene.start, 0)
        self._shapes = np.array([select_axes(entry, entry.shape, 1) for entry in self._entries])
        self.planes = set(map(tuple, self._starts[:, :-2].tolist()))
        largest = max(entries, key=lambda entry: entry.stored_size)
        self.factor = round(math.sqrt(math.prod(largest.shape) / largest.stored_size))

    def create_level(self, factor: int) -> Level:
        size = self._scene.bbox[2:]
        is_dense = (self._shapes[:, -2:] == size[::-1]).all() and len(self.planes) == math.prod(self._counts)
        return Level(
            compute_reduced_size(size, factor),
            lambda page, box: self._compose(page, box, factor)[0],
            (float(factor), float(factor)),
            None if is_dense else lambda page, box: self._compose(page, box, factor)[1],
        )

    def _compose(self, page: int, box: Box, factor: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels of `box`, and whether a subblock covers each."""
        dtype, sample_count = self._scene.dtype, self._scene.sizes["S"]
        fill = np.iinfo(dtype).max if sample_count > 1 and dtype.kind == "u" else 0
        pixels, valid = np.full((*get_box_shape(box), sample_count), fill, dtype), np.zeros(get_box_shape(box), bool)
        plane = np.array(np.unravel_index(page, self._counts), int)
        # Pixel centres at full size, along Y and then X.
        centres = [
            np.minimum((np.arange(box[axis], box[axis + 2]) + 0.5) * factor, self._scene.bbox[axis + 2] - 0.5)
            for axis in (1, 0)
        ]
        first, last = ([*plane, centres[0][end], centres[1][end]] for end in (0, -1))
        for index in np.flatnonzero(((self._starts <= last) & (self._starts + self._shapes > first)).all(axis=1)):
            start, shape = self._starts[index], self._shapes[index]
            tile, mask = self._read_tile(self._entries[index])
            tile = tile[tuple(plane - start[:-2])]
            target, source = [], []
            for axis_centres, offset, length, stored in zip(centres, start[-2:], shape[-2:], tile.shape, strict=False):
                target.append(slice(*np.searchsorted(axis_centres, (offset, offset + length))))
                source.append(((axis_centres[target[-1]] - offset) * stored / length).astype(int))
            is_covered = True if mask is None else mask.take(source[0], 0, mode="clip").take(source[1], 1, mode="clip")
            part = tile[source[0]].take(source[1], 1)
            np.copyto(pixels[*target], part, where=True if mask is None else np.atleast_3d(is_covered))
            valid[*target] |= is_covered
        return pixels, valid
