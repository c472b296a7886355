"""MetaImage (MHA, MHD) and NRRD, through SimpleITK."""

import math
import os
import re
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.image import (
    Image,
    Level,
    PixelMetadata,
    check_header_shape,
    get_box_shape,
    get_box_slices,
    translate_decoder_errors,
)
from drmime.io.medical import set_patient_space
from drmime.io.raw import MAX_HELD_BYTES

_MAX_HEADER_BYTES = 1 << 20
_MAX_DEFLATE_RATIO = 1032
_itk_lock = threading.RLock()


@dataclass(frozen=True)
class _Storage:
    """Where the pixels are. SimpleITK does not report this, and allocates whatever size a header claims."""

    data_files: tuple[Path, ...]
    """Empty if the pixels follow the header."""
    header_bytes: int
    is_raw: bool
    encoded_bytes: int = 0
    """The length of the compressed pixels, if the header states it."""
    checksum: int | None = None
    """The Adler-32 of the decoded pixels. MetaIO does not notice a compressed stream that lacks its end."""


def open_metaimage(path: Path) -> Image:
    header = re.match(rb".*?^ElementDataFile\s*=\s*(.*?)\s*?\n", _read_header(path), re.DOTALL | re.MULTILINE)
    if header is None:
        raise DrmimeError(f"{path}: is truncated or not a MetaImage: its header has no ElementDataFile")
    encoded_size = re.search(rb"^CompressedDataSize\s*=\s*(\d+)", header[0], re.MULTILINE)
    storage = _Storage(
        () if header[1].upper() == b"LOCAL" else (_resolve_data_file(path, header[1]),),
        header.end(),
        is_raw=not re.search(rb"^(CompressedData\s*=\s*[Tt1]|BinaryData\s*=\s*[Ff0])", header[0], re.MULTILINE),
        encoded_bytes=int(encoded_size[1]) if encoded_size else 0,
    )
    if storage.encoded_bytes > 4 and not re.search(rb"ByteOrderMSB\s*=\s*[Tt1]|HeaderSize", header[0]):
        storage = replace(storage, checksum=_read_zlib_checksum(path, storage))
    return _open_with_itk(path, "MetaImageIO", storage)


def _read_zlib_checksum(path: Path, storage: _Storage) -> int | None:
    with open((*storage.data_files, path)[0], "rb") as file:
        start = file.seek(0 if storage.data_files else storage.header_bytes)
        if file.read(1) != b"x":  # MetaIO also accepts gzip.
            return None
        file.seek(start + storage.encoded_bytes - 4)
        return int.from_bytes(file.read(4))


def open_nrrd(path: Path) -> Image:
    header = re.split(rb"\r?\n\r?\n", _read_header(path), maxsplit=1)[0]
    data_file = re.search(rb"^data ?file: *(.*?)\s*$", header, re.MULTILINE | re.IGNORECASE)
    storage = _Storage(
        (_resolve_data_file(path, data_file[1]),) if data_file else (),
        len(header) + 2,
        is_raw=bool(re.search(rb"^encoding: *raw", header, re.MULTILINE | re.IGNORECASE)),
    )
    return _open_with_itk(path, "NrrdImageIO", storage)


def _read_header(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(_MAX_HEADER_BYTES) + b"\n"


def _resolve_data_file(path: Path, name: bytes) -> Path:
    data_file = path.parent / os.fsdecode(name)
    if data_file.is_file():
        return data_file
    if name.startswith(b"LIST") or b"%" in name:
        raise DrmimeError(f"{path}: stores its pixels in several files, which is not read; save it as one file")
    raise DrmimeError(f"{path}: its data file {data_file.name!r} is missing")


def _open_with_itk(path: Path, image_io: str, storage: _Storage) -> Image:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    with _translate_itk_errors(path):
        reader.ReadImageInformation()
    dimension, sample_count = reader.GetDimension(), reader.GetNumberOfComponents()
    dtype = sitk.GetArrayFromImage(sitk.Image((1, 1), reader.GetPixelID())).dtype
    if not 2 <= dimension <= 4 or dtype.kind not in "uif":
        raise DrmimeError(f"{path}: has {dimension} dimension(s) of {dtype}; an image has 2 to 4, of real numbers")
    width, height, *outer_sizes = reader.GetSize()
    counts = outer_sizes[::-1]
    decoded_bytes = math.prod(reader.GetSize()) * sample_count * dtype.itemsize
    stored_bytes = sum(file.stat().st_size for file in storage.data_files or (path,))
    stored_bytes -= 0 if storage.data_files else storage.header_bytes
    capacity = stored_bytes * (1 if storage.is_raw else _MAX_DEFLATE_RATIO)
    is_plausible = decoded_bytes <= capacity and storage.encoded_bytes <= stored_bytes
    check_header_shape(path, (width, height), counts, is_plausible=is_plausible)
    reads_regions = image_io == "MetaImageIO" and storage.is_raw and decoded_bytes > MAX_HELD_BYTES

    def execute_reader() -> np.ndarray:
        with _translate_itk_errors(path):
            pixels = sitk.GetArrayFromImage(reader.Execute())
        if storage.checksum is not None and storage.checksum != zlib.adler32(pixels.data):
            raise DrmimeError(f"{path}: is damaged: its compressed pixels do not match their checksum")
        return pixels

    read_all = cache(execute_reader)

    def read(page: int, box: Box) -> np.ndarray:
        with _itk_lock:
            if not reads_regions:
                return read_all().reshape(-1, height, width, sample_count)[page][get_box_slices(box)]
            reader.SetExtractIndex([*box[:2], *map(int, np.unravel_index(page, counts)[::-1])])
            reader.SetExtractSize([*get_box_shape(box)[::-1], *[1] * len(counts)])
            return execute_reader().reshape(*get_box_shape(box), sample_count)

    stack = {axis: count for axis, count in zip("TZ"[4 - dimension :], counts, strict=True) if count > 1}
    image = Image(
        path.name,
        dtype,
        sample_count,
        (Level((width, height), read),),
        ImageGrid((width, height)),
        PixelMetadata("rgb" if sample_count == 3 and dtype == np.uint8 else "minisblack"),
        axes="".join(stack),
        counts=tuple(stack.values()),
        path=path,
        companions=storage.data_files,
    )
    direction = np.reshape(reader.GetDirection(), (dimension, dimension))
    return set_patient_space(image, reader.GetSpacing(), reader.GetOrigin(), direction)


@contextmanager
def _translate_itk_errors(path: Path) -> Iterator[None]:
    """Raise one line for a failure. MetaIO writes its errors to file descriptor 2, and raises none for corrupt data."""
    with _itk_lock, translate_decoder_errors(path), tempfile.TemporaryFile() as capture:
        saved_descriptor = os.dup(2)
        os.dup2(capture.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            # The first lines of an ITK exception are source locations.
            raise RuntimeError(str(error).strip().splitlines()[-1]) from error
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
        capture.seek(0)
        output = capture.read().decode(errors="replace")
        if failure := re.search("Uncompress failed|data not read completely", output):
            raise RuntimeError(failure[0])
        sys.stderr.write(output)  # Other threads may have written meanwhile.
