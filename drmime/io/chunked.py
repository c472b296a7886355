"""Reading by region from an array that is stored or computed in chunks, such as a Zarr or Dask array."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from drmime.geometry.box import Box
from drmime.io.cache import BoundedCache
from drmime.io.image import Level, assemble_blocks, get_box_slices

CACHE_BYTES = 256 << 20
_MIN_BLOCK_SIDE = 512


def make_chunked_level(array: Any, axes: Sequence[str], cache: BoundedCache[np.ndarray]) -> Level:
    """`axes` has Y and X, and S for samples; the other dimensions are the pages, in their order.

    A chunk that spans several pages is decoded once for all of them, while it stays in `cache`.
    """
    shape, dtype = array.shape, np.dtype(array.dtype).newbyteorder("=")
    # Dask lists the length of every chunk.
    chunks = [max(lengths) if isinstance(lengths, tuple) else lengths for lengths in array.chunks]
    page_dimensions = [index for index, axis in enumerate(axes) if axis not in ("Y", "X", "S")]
    y, x, *sample_dimensions = (axes.index(axis) for axis in "YXS" if axis in axes)
    sample_count = math.prod(shape[index] for index in sample_dimensions)
    size, page_chunks = (shape[x], shape[y]), [chunks[index] for index in page_dimensions]
    width, height = (-(-_MIN_BLOCK_SIDE // chunks[index]) * chunks[index] for index in (x, y))
    block_pixels = min(width, size[0]) * min(height, size[1]) * math.prod(page_chunks)
    fits_cache = block_pixels * sample_count * dtype.itemsize <= CACHE_BYTES
    cache_key = object()

    def fetch_region(starts: Sequence[int], lengths: Sequence[int], box: Box) -> np.ndarray:
        index = [slice(None)] * len(shape)
        index[y], index[x] = get_box_slices(box)
        for dimension, start, length in zip(page_dimensions, starts, lengths, strict=True):
            index[dimension] = slice(start, start + length)
        region = np.asarray(array[tuple(index)], dtype).transpose([*page_dimensions, y, x, *sample_dimensions])
        return region if sample_dimensions else region[..., np.newaxis]

    def read(page: int, box: Box) -> np.ndarray:
        plane = [int(index) for index in np.unravel_index(page, [shape[index] for index in page_dimensions])]
        if not fits_cache:
            return fetch_region(plane, [1] * len(plane), box)[(0,) * len(plane)]
        offsets = tuple(index % length for index, length in zip(plane, page_chunks, strict=True))
        starts = [index - offset for index, offset in zip(plane, offsets, strict=True)]

        def read_block(block: Box) -> np.ndarray:
            fetch_block = partial(fetch_region, starts, page_chunks, block)
            return cache.get_or_compute((cache_key, *starts, *block), fetch_block)[offsets]

        return assemble_blocks(box, size, (width, height), np.empty(sample_count, dtype), read_block)

    return Level(size, read)
