"""Single-file NIfTI-1 and NIfTI-2, plain or gzipped. nibabel converts the header; the voxels are streamed."""

import gzip
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.atomic import PathLike, atomic_path
from drmime.io.image import (
    Image,
    Level,
    PixelMetadata,
    check_header_shape,
    get_box_slices,
    translate_decoder_errors,
)
from drmime.io.medical import set_patient_space
from drmime.io.raw import MAX_HELD_BYTES, Raster, make_raw_raster, store_in_scratch_file

NIFTI_SUFFIXES = (".nii", ".nii.gz")

_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_DEFLATE_RATIO = 1032
_STRIP_BYTES = 8 << 20
_LPS_FROM_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MILLIMETRES_PER_UNIT_CODE = {1: 1e3, 3: 1e-3}
_SECONDS_PER_UNIT_CODE = {8: 1.0, 16: 1e-3, 24: 1e-6}
_SPACE_UNIT_BITS, _TIME_UNIT_BITS = 0x07, 0x38
_SCANNER_CODE = 1
_ORTHOGONALITY_TOLERANCE = 1e-4
"""ITK's, on the products of the direction's columns."""
_MAX_NIFTI1_SIDE = 32767


def open_nifti(path: Path) -> Image:
    """Open a NIfTI file. Its third, fourth and fifth dimensions are the axes Z, T and C.

    The grid is the one that ITK reads, in LPS millimetres. Pages hold the stored values; `metadata.scaling` has
    `scl_slope` and `scl_inter`. A gzipped file is decompressed once, on the first read.
    """
    path = Path(path)
    with translate_decoder_errors(path):
        with open(path, "rb") as file:
            is_compressed = file.read(2) == _GZIP_SIGNATURE
        with gzip.open(path) if is_compressed else open(path, "rb") as stream:
            header = _parse_header(stream.read(540), path)
        shape: tuple[int, ...] = header.get_data_shape()
        width, height, depth, frame_count, channel_count = (*shape, 1, 1, 1, 1, 1)[:5]
        dtype, sample_count = _get_sample_type(header.get_data_dtype(), path)
        page_count, offset = math.prod(shape[2:]), header.get_data_offset()
        if math.prod(shape[5:]) != 1:
            raise DrmimeError(f"{path}: has the shape {shape}; expected x, y and at most z, time and channel")
        offset = max(offset, header.single_vox_offset)
        stored_bytes = offset + math.prod(shape) * sample_count * dtype.itemsize
        max_bytes = path.stat().st_size * (_MAX_DEFLATE_RATIO if is_compressed else 1)
        check_header_shape(path, (width, height), shape[2:], is_plausible=stored_bytes <= max_bytes)
        patient_space = _read_patient_space(header)

    raster = (
        _GzipRaster(path, offset, (page_count * height, width, sample_count), dtype)
        if is_compressed
        else make_raw_raster(path, offset, width, sample_count, dtype)
    )

    def read(page: int, box: Box) -> np.ndarray:
        with translate_decoder_errors(path):
            return raster((box[0], page * height + box[1], box[2], page * height + box[3]))

    counts = {axis: count for axis, count in zip("CTZ", (channel_count, frame_count, depth), strict=True) if count > 1}
    image = Image(
        path.name,
        dtype.newbyteorder("="),
        sample_count,
        (Level((width, height), read),),
        ImageGrid((width, height)),
        _read_metadata(header, sample_count, frame_count),
        axes="".join(counts),
        counts=tuple(counts.values()),
        path=path,
    )
    return set_patient_space(image, *patient_space)


def write_nifti(
    path: PathLike,
    grid: ImageGrid,
    slabs: Iterable[np.ndarray],
    dtype: np.dtype,
    scaling: tuple[float, float] | None = None,
    *,
    frame_count: int = 1,
    channel_count: int = 1,
    is_rgb: bool = False,
    frame_seconds: float | None = None,
    intent: str | None = None,
    verify: Callable[[], None] = lambda: None,
) -> None:
    """Write a NIfTI file atomically and in bounded memory, gzipped if `path` ends in .gz.

    Parameters
    ----------
    path : path
    grid : ImageGrid
        2-D or 3-D. Its physical space is taken as LPS, and as millimetres unless its unit is "um".
    slabs : iterable of ndarray
        The stored values in file order, in pieces of any size, such as (z, y, x): x varies fastest, then y, z, the
        frame and the channel. With `is_rgb`, each piece has a last axis of `channel_count` samples instead.
    dtype : dtype
        The type to store. Booleans are stored as uint8, and float16 as float32.
    scaling : (float, float), optional
        `scl_slope` and `scl_inter`. They are not applied to `slabs`.
    frame_count, channel_count : int
        The fourth and fifth dimensions.
    is_rgb : bool
        Store three or four uint8 channels as NIfTI's RGB or RGBA type.
    frame_seconds : float, optional
        The time between frames.
    intent : str, optional
        nibabel's name for the intent code. By default "vector" if there is a fifth dimension, as ITK requires.
    verify : callable
        Called once the voxels are written. If it raises, `path` is left as it was.

    Examples
    --------
    >>> write_nifti("zeros.nii.gz", ImageGrid((4, 3, 2)), [np.zeros((2, 3, 4))], np.dtype("int16"))
    """
    import nibabel

    dtype = np.dtype({"bool": "uint8", "float16": "float32"}.get(np.dtype(dtype).name, dtype)).newbyteorder("=")
    shape = [*(*grid.size, 1)[:3], frame_count, 1 if is_rgb else channel_count]
    while len(shape) > grid.dimension and shape[-1] == 1:
        shape.pop()
    header: Any = (nibabel.Nifti1Header if max(shape) <= _MAX_NIFTI1_SIDE else nibabel.Nifti2Header)()
    header.set_data_shape(shape)
    header.set_data_dtype("RGBA"[:channel_count] if is_rgb else dtype)
    header.set_slope_inter(*(scaling or (1, 0)))
    header.set_intent(intent or ("vector" if len(shape) == 5 else "none"))
    header.set_data_offset(header.single_vox_offset)
    header.set_xyzt_units("mm", "sec" if frame_seconds else "unknown")
    _write_grid(header, grid)
    header["pixdim"][4] = frame_seconds or 1
    missing_count = math.prod(grid.size) * frame_count * channel_count
    with atomic_path(path) as temporary:
        with open(temporary, "wb") as file, _wrap_for_writing(file, Path(path)) as stream:
            stream.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
            for slab in slabs:
                stream.write(np.ascontiguousarray(slab, dtype).data.cast("B"))
                missing_count -= slab.size
        if missing_count:
            raise ValueError(f"`slabs` differs from the shape {shape} by {-missing_count} values")
        verify()


def _wrap_for_writing(file: IO[bytes], path: Path) -> Any:
    if path.suffix.lower() != ".gz":
        return nullcontext(file)
    # Without a name and a time stamp, equal volumes give equal files.
    return gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)


class _GzipRaster:
    """The rows of all pages. They are decompressed on first use: into memory or, if large, into a temporary file."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, int, int], dtype: np.dtype) -> None:
        self._path, self._offset, self._shape, self._dtype = path, offset, shape, dtype
        self._raster: Raster | None = None
        self._lock = threading.Lock()

    def __call__(self, box: Box) -> np.ndarray:
        with self._lock:
            self._raster = self._raster or self._decompress()
        return self._raster(box)

    def _decompress(self) -> Raster:
        row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        if self._shape[0] * row_bytes > MAX_HELD_BYTES:
            return store_in_scratch_file(self._iterate_strips(max(1, _STRIP_BYTES // row_bytes)), self._path)
        (rows,) = self._iterate_strips(self._shape[0])
        return lambda box: rows[get_box_slices(box)]

    def _iterate_strips(self, row_count: int) -> Iterator[np.ndarray]:
        with gzip.open(self._path) as file:
            file.seek(self._offset)
            for top in range(0, self._shape[0], row_count):
                shape = min(row_count, self._shape[0] - top), *self._shape[1:]
                byte_count = math.prod(shape) * self._dtype.itemsize
                if len(data := file.read(byte_count)) < byte_count:
                    raise EOFError("the file ends early")
                yield np.frombuffer(data, self._dtype).reshape(shape).astype(self._dtype.newbyteorder("="), copy=False)
            while file.read(_STRIP_BYTES):  # The checksum is verified at the end of the stream.
                pass


def _parse_header(data: bytes, path: Path) -> Any:
    import nibabel

    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if len(data) >= header_class.sizeof_hdr:
            # nibabel's check would rewrite fields that ITK interprets, such as a negative `pixdim`.
            header = header_class(data[: header_class.sizeof_hdr], check=False)
            if header["magic"] == header_class.single_magic:
                return header
    raise DrmimeError(f"{path}: is not a single-file NIfTI image (.nii or .nii.gz)")


def _get_sample_type(stored: np.dtype, path: Path) -> tuple[np.dtype, int]:
    if stored.names:
        return stored[0], len(stored.names)
    if stored.kind not in "uif" or stored.itemsize > 8:
        raise DrmimeError(f"{path}: has the data type {stored}; expected real numbers of at most 64 bits")
    return stored, 1


def _read_metadata(header: Any, sample_count: int, frame_count: int) -> PixelMetadata:
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    scaling = slope, intercept if math.isfinite(intercept) else 0.0
    is_scaled = sample_count == 1 and math.isfinite(slope) and slope != 0 and scaling != (1, 0)
    seconds = float(header["pixdim"][4]) * _SECONDS_PER_UNIT_CODE.get(int(header["xyzt_units"]) & _TIME_UNIT_BITS, 0)
    return PixelMetadata(
        "rgb" if sample_count > 1 else "minisblack",
        alpha=3 if sample_count == 4 else None,
        stack_steps={"TimeIncrement": f"{seconds:.7g}"} if frame_count > 1 and 0 < seconds < math.inf else {},
        scaling=scaling if is_scaled else None,
    )


def _read_patient_space(header: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the spacing, origin and direction. The choice between the qform and the sform is ITK's."""
    header = header.copy()
    pixdim = header["pixdim"][1:4].astype(np.float64)
    pixdim[~np.isfinite(pixdim) | (pixdim == 0)] = 1
    spacing, has_qform = np.abs(pixdim), header["qform_code"] > 0
    header["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, *spacing
    sform = header.get_sform() if header["sform_code"] > 0 else None
    is_orthogonal = sform is not None and _is_orthogonal(sform)
    if sform is not None and (not has_qform or (is_orthogonal and header["sform_code"] == _SCANNER_CODE)):
        matrix = _LPS_FROM_RAS @ sform
        if not is_orthogonal:  # ITK refuses this header, so the whole sform applies.
            pixdim = spacing = np.linalg.norm(sform[:3, :3], axis=0)
    else:
        matrix = _LPS_FROM_RAS @ header.get_qform() if has_qform else np.eye(4)
    scale = _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)
    direction = _normalize_columns(matrix) * np.sign(pixdim)
    if not (np.isfinite(matrix).all() and abs(np.linalg.det(direction)) > _ORTHOGONALITY_TOLERANCE):
        raise ValueError("its qform or sform is not an invertible matrix")
    return spacing * scale, matrix[:3, 3] * scale, direction


def _write_grid(header: Any, grid: ImageGrid) -> None:
    matrix, indices = np.eye(4), [*range(grid.dimension), 3]
    matrix[np.ix_(indices, indices)] = grid.physical_from_pixel
    matrix[: grid.dimension] *= 1e-3 if grid.unit == "um" else 1
    matrix = _LPS_FROM_RAS @ matrix
    header.set_sform(matrix, _SCANNER_CODE)
    # A qform cannot represent shear. Setting it also sets `pixdim`.
    header.set_qform(matrix, _SCANNER_CODE if _is_orthogonal(matrix) else 0)


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(matrix[:3, :3] / np.linalg.norm(matrix[:3, :3], axis=0))


def _is_orthogonal(matrix: np.ndarray) -> bool:
    direction = _normalize_columns(matrix)
    return bool(np.abs(direction @ direction.T - np.eye(3)).max() <= _ORTHOGONALITY_TOLERANCE)
