"""Compressed TIFF pages, read by region in bounded memory. No file stays open between reads."""

import threading
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFrame, TiffPage

from drmime.geometry.box import Box
from drmime.io import raw
from drmime.io.cache import BoundedCache
from drmime.io.geotiff import read_nodata
from drmime.io.image import assemble_blocks, get_box_slices, iterate_blocks

_SEGMENT_CACHE: BoundedCache[np.ndarray] = BoundedCache(128 << 20)
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_CHROMA_STEP_OFFSET = 46
"""Of the second component's horizontal sampling step (XRsiz), from the start of a JPEG 2000 codestream."""
_SYCC_BOX = b"colr\x01\0\0\0\0\0\x12"


class SegmentRaster:
    """The tiles or strips of a page; of one of its samples, if they are stored as planes."""

    def __init__(self, path: Path, page: TiffPage | TiffFrame, plane: int) -> None:
        key = page.keyframe
        assert key is not None and key.dtype is not None
        self._path, self._offsets, self._byte_counts = path, page.dataoffsets, page.databytecounts
        self._decode = partial(key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader)
        self._size = key.imagewidth, key.imagelength
        self._segment_size = (key.tilewidth, key.tilelength) if key.is_tiled else (key.imagewidth, key.rowsperstrip)
        self._background = _get_background(key, plane)
        self.is_sparse = not (all(self._offsets) and all(self._byte_counts))
        self._is_aperio_ycbcr = (
            key.compression == COMPRESSION.APERIO_JP2000_YCBC and key.shaped[-1] == 3 and key.dtype == np.uint8
        )
        self._column_count, row_count = (
            -(-side // segment_side) for side, segment_side in zip(self._size, self._segment_size, strict=True)
        )
        self._first_index = plane * self._column_count * row_count
        self._cache_key = object()
        # Any region of a stripped page decodes the full width, so a large page is unpacked once instead.
        self._should_unpack = self._column_count == 1 and key.nbytes > raw.MAX_HELD_BYTES
        self._unpacked: raw.ScratchRaster | None = None
        self._lock = threading.Lock()

    def __call__(self, box: Box) -> np.ndarray:
        if self._should_unpack:
            with self._lock:
                self._unpacked = self._unpacked or self._unpack_strips()
            return self._unpacked(box)
        with open(self._path, "rb") as file:

            def read_cached_segment(segment_box: Box) -> np.ndarray:
                return _SEGMENT_CACHE.get_or_compute(
                    (self._cache_key, segment_box), partial(self._decode_segment, file, segment_box)
                )

            return assemble_blocks(box, self._size, self._segment_size, self._background, read_cached_segment)

    def read_valid(self, box: Box) -> np.ndarray:
        """(rows, columns) booleans, false in the segments that the file does not store."""

        def read_segment(segment_box: Box) -> np.ndarray:
            return np.broadcast_to(self._is_stored(self._get_index(segment_box)), (*self._segment_size[::-1], 1))

        return assemble_blocks(box, self._size, self._segment_size, np.ones(1, bool), read_segment)[..., 0]

    def _get_index(self, segment_box: Box) -> int:
        return (
            self._first_index
            + segment_box[1] // self._segment_size[1] * self._column_count
            + segment_box[0] // self._segment_size[0]
        )

    def _is_stored(self, index: int) -> bool:
        return bool(self._offsets[index] and self._byte_counts[index])

    def _decode_segment(self, file: IO[bytes], segment_box: Box) -> np.ndarray:
        index = self._get_index(segment_box)
        if not self._is_stored(index):
            return np.broadcast_to(self._background, (*self._segment_size[::-1], len(self._background)))
        file.seek(self._offsets[index])
        encoded = file.read(self._byte_counts[index])
        decoded = self._decode(encoded, index)[0]
        assert decoded is not None
        if self._is_aperio_ycbcr and not _is_decoded_to_rgb(encoded):
            decoded = np.rint((decoded - np.array([0, 128, 128], np.float32)) @ _YCBCR_TO_RGB).clip(0, 255)
        return decoded[0].astype(self._background.dtype, copy=False)

    def _unpack_strips(self) -> raw.ScratchRaster:
        with open(self._path, "rb") as file:
            segment_boxes = iterate_blocks((0, 0, *self._size), *self._segment_size)
            return raw.store_in_scratch_file(
                (
                    self._decode_segment(file, segment_box)[get_box_slices(segment_box, segment_box)]
                    for segment_box in segment_boxes
                ),
                self._path,
            )


def _is_decoded_to_rgb(encoded: bytes) -> bool:
    """The JPEG 2000 decoder converts YCbCr only if the chroma is subsampled or a JP2 header declares sYCC."""
    start = encoded.index(_CODESTREAM_START)
    return encoded[start + _CHROMA_STEP_OFFSET] != 1 or _SYCC_BOX in encoded[:start]


def _get_background(page: TiffPage, plane: int) -> np.ndarray:
    """The pixel of an absent segment: the missing value, else white for opaque colour, else 0."""
    assert page.dtype is not None
    pixel = np.zeros(page.samplesperpixel, page.dtype)
    if read_nodata(page) is not None:
        pixel[:] = page.nodata
    elif page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and page.dtype.kind == "u" and len(pixel) == 3:
        pixel[:] = 2 ** int(np.max(page.bitspersample)) - 1
    return pixel[plane : plane + page.shaped[-1]]
