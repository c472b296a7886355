"""Uncompressed rows on disk: in a user's file, or in a temporary file that replaces memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from drmime.geometry.box import Box
from drmime.io.atomic import translate_os_errors
from drmime.io.image import get_box_shape, get_box_slices

Raster = Callable[[Box], np.ndarray]
"""box -> (rows, columns, samples)."""

MAX_HELD_BYTES = 96 << 20
"""A page that cannot be decoded by region is moved to a temporary file if it is larger than this."""

_SHORT_ROW_BYTES = 4096
"""Rows this short are cheaper to read whole than to seek in."""


def read_raw(file: IO[bytes], offset: int, width: int, sample_count: int, dtype: np.dtype, box: Box) -> np.ndarray:
    """Read `box` from uncompressed rows. A memory map would be simpler, but its pages count as the process's memory."""
    pixel_bytes, whole_rows = sample_count * dtype.itemsize, (0, box[1], width, box[3])
    if box != whole_rows and width * pixel_bytes <= _SHORT_ROW_BYTES:
        return read_raw(file, offset, width, sample_count, dtype, whole_rows)[get_box_slices(box, whole_rows)]
    pixels = np.empty((*get_box_shape(box), sample_count), dtype)
    runs = pixels.view(np.uint8).reshape(1 if pixels.shape[1] == width else len(pixels), -1)
    for row, run in enumerate(runs, box[1]):
        file.seek(offset + (row * width + box[0]) * pixel_bytes)
        if file.readinto(run) != run.size:  # type: ignore[attr-defined]
            raise EOFError("the file ends early")
    return pixels.astype(dtype.newbyteorder("="), copy=False)


def make_raw_raster(path: Path, offset: int, width: int, sample_count: int, dtype: np.dtype) -> Raster:
    def read(box: Box) -> np.ndarray:
        with open(path, "rb") as file:
            return read_raw(file, offset, width, sample_count, dtype, box)

    return read


class ScratchRaster:
    """A raster in an anonymous temporary file, which is deleted with this object."""

    def __init__(self, width: int, sample_count: int, dtype: np.dtype, directory: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._layout = width, sample_count, dtype

    def write(self, left: int, top: int, pixels: np.ndarray) -> None:
        with self._lock:
            for row, values in enumerate(np.ascontiguousarray(pixels), top):
                self._file.seek((row * self._layout[0] + left) * values[0].nbytes)
                self._file.write(values.data)
            self._file.flush()

    def __call__(self, box: Box) -> np.ndarray:
        with self._lock:
            return read_raw(self._file, 0, *self._layout, box)


def store_in_scratch_file(strips: Iterable[np.ndarray], source: Path) -> ScratchRaster:
    """Store the decoded strips of `source`, ordered from the top, in the temporary directory."""
    scratch, top = None, 0
    for strip in strips:
        with translate_os_errors(f"a temporary copy of {source} in {tempfile.gettempdir()}", "written"):
            scratch = scratch or ScratchRaster(strip.shape[1], strip.shape[2], strip.dtype)
            scratch.write(0, top, strip)
        top += len(strip)
    assert scratch is not None
    return scratch
