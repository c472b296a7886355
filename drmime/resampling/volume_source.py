"""Reading any block of a volume, at a cost that does not depend on how its file is laid out."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from drmime.geometry.box import Box
from drmime.io.atomic import translate_os_errors
from drmime.io.image import Image, Level, get_box_shape
from drmime.io.raw import ScratchRaster

BlockReader = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(low, high) -> (slices, rows, columns, samples). The bounds are x, y, z, and `high` is excluded."""

_BRICK_SIDE = 32
_MAX_BAND_BYTES = 64 << 20


def open_block_reader(image: Image, level: Level, pages: Sequence[int], max_held_bytes: int) -> BlockReader:
    """Return a thread-safe reader of the volume whose slices are `pages`.

    A rotated warp needs a part of every slice for each part of its output. A file is therefore decoded once, in order:
    into memory or, above `max_held_bytes`, into a temporary file of cubic bricks.
    """
    if image.path is None:
        return lambda low, high: _read_slices(image, level, pages[low[2] : high[2]], _get_planar_box(low, high))
    if len(pages) * math.prod(level.size) * image.pixel_bytes > max_held_bytes:
        return partial(_read_bricks, _store_bricks(image, level, pages), -(-level.size[1] // _BRICK_SIDE))
    voxels = _read_slices(image, level, pages, level.box)
    return lambda low, high: voxels[get_block_slices(low, high)]


def get_block_slices(low: np.ndarray, high: np.ndarray) -> tuple[slice, ...]:
    """The index of a block in a (slices, rows, columns) array."""
    return tuple(map(slice, low[::-1], high[::-1]))


def _get_planar_box(low: np.ndarray, high: np.ndarray) -> Box:
    return int(low[0]), int(low[1]), int(high[0]), int(high[1])


def _read_slices(image: Image, level: Level, pages: Sequence[int], box: Box) -> np.ndarray:
    voxels = np.empty((len(pages), *get_box_shape(box), image.sample_count), image.dtype)
    for index, page in enumerate(pages):
        voxels[index] = level.read(page, box)
    return voxels


def _store_bricks(image: Image, level: Level, pages: Sequence[int]) -> ScratchRaster:
    """Return a raster with one row for each row of bricks, in the order z, y. Bricks at the edges are padded."""
    side, (width, height) = _BRICK_SIDE, level.size
    padded_width, raster_row = -(-width // side) * side, 0
    band_height = side * max(1, _MAX_BAND_BYTES // (padded_width * side**2 * image.pixel_bytes))
    description = f"a temporary copy of {image.label} in {tempfile.gettempdir()}"
    with translate_os_errors(description, "written"):
        raster = ScratchRaster(padded_width * side**2, image.sample_count, image.dtype)
    for front in range(0, len(pages), side):
        for top in range(0, height, band_height):
            box = 0, top, width, min(top + band_height, height)
            band = _read_slices(image, level, pages[front : front + side], box)
            for first_row in range(0, band.shape[1], side):
                part = band[:, first_row : first_row + side]
                padded = np.zeros((side, side, padded_width, image.sample_count), image.dtype)
                padded[: len(part), : part.shape[1], :width] = part
                bricks = np.moveaxis(padded.reshape(side, side, -1, side * image.sample_count), 2, 0)
                with translate_os_errors(description, "written"):
                    raster.write(0, raster_row, bricks.reshape(1, -1, image.sample_count))
                raster_row += 1
    return raster


def _read_bricks(raster: ScratchRaster, rows_per_layer: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    side = _BRICK_SIDE
    (left, top, front), (right, bottom, back) = (low // side).tolist(), (-(-high // side)).tolist()
    layers = []
    for layer in range(front, back):
        bricks = raster(
            (left * side**3, layer * rows_per_layer + top, right * side**3, layer * rows_per_layer + bottom)
        )
        depths = slice(max(low[2] - layer * side, 0), high[2] - layer * side)
        layers.append(
            bricks.reshape(bottom - top, right - left, side, side, side, -1).transpose(2, 0, 3, 1, 4, 5)[depths]
        )
    voxels = np.empty((high[2] - low[2], *layers[0].shape[1:]), layers[0].dtype)
    np.concatenate(layers, out=voxels)
    offset = np.array([left * side, top * side, low[2]])
    voxels = voxels.reshape(len(voxels), (bottom - top) * side, (right - left) * side, -1)
    return voxels[get_block_slices(low - offset, high - offset)]
