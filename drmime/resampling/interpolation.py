"""Resample an array of any data type at given positions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from drmime.backends.base import Backend, Launch
from drmime.kernels.lanes import LANES, Array
from drmime.kernels.volume_trace import Index, VolumeLattice
from drmime.kernels.volume_warp import VolumeWarp, warp_volume_row
from drmime.kernels.warp import CUBIC, LINEAR, NEAREST, Pixels, Warp, warp_row

Interpolation = Literal["nearest", "linear", "cubic"]

MAX_BYTES = 2**31 - 1
"""Kernels index a source with 32 bits."""

_INTERPOLATIONS = {"nearest": NEAREST, "linear": LINEAR, "cubic": CUBIC}
_SIGN_BITS = {np.dtype(np.int8): 0x80808080, np.dtype(np.int16): 0x80008000}
_NATIVE = {np.dtype(name) for name in ("uint8", "int8", "uint16", "int16", "float32")}


class Positions(NamedTuple):
    """The source x and y of each output pixel, on the device."""

    values: Array
    """From `start` on: for each row, a row of x and a row of y, `pitch` long and at least a vector."""
    start: int
    pitch: int

    @classmethod
    def upload(cls, backend: Backend, xy: np.ndarray) -> Self:
        """From (rows, columns, 2) numbers."""
        rows, columns, _ = xy.shape
        values = np.zeros((rows, 2, max(columns, LANES)), np.float32)
        values[..., :columns] = xy.swapaxes(1, 2)
        return cls(backend.upload(values), 0, values.shape[2])


class VolumePositions(NamedTuple):
    """The source x, y and z of each output voxel, on the device."""

    lattice: VolumeLattice
    source_origin: Index
    """The position of the first voxel that is resampled."""


def is_native(dtype: np.dtype) -> bool:
    """Whether kernels can compute with pixels of this type as they are."""
    return dtype in _NATIVE


def upload_pixels(backend: Backend, pixels: np.ndarray, data: Array | None = None) -> Pixels:
    """(rows, columns, channels) pixels as kernels read them. `data` is their bytes, if the device has them."""
    if pixels.nbytes > MAX_BYTES:
        raise ValueError(f"pixels has {pixels.nbytes} bytes; the limit is {MAX_BYTES}")
    if data is None:
        flat = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        data = backend.upload(flat if flat.size >= 4 else np.pad(flat, (0, 4)))
    rows, columns, channels = pixels.shape
    bits, signs = 8 * min(pixels.itemsize, 4), _SIGN_BITS.get(pixels.dtype, 0)
    return Pixels(data, columns, rows, channels * pixels.itemsize, bits, signs)


def resample_pixels(
    pixels: np.ndarray,
    positions: Positions | VolumePositions,
    out: np.ndarray,
    *,
    interpolation: Interpolation = "linear",
    fill: Sequence[float] | np.ndarray,
    backend: Backend,
) -> None:
    """Resample ([slices,] rows, columns, channels) `pixels` into `out`, whose channels and type are the same.

    Integers are rounded and clipped, and `nearest` copies bits.
    """
    fill = np.broadcast_to(np.asarray(fill), pixels.shape[-1:]).astype(pixels.dtype)
    if interpolation == "nearest" or is_native(pixels.dtype):
        if isinstance(positions, VolumePositions):
            _resample_voxel_words(pixels, positions, out, _INTERPOLATIONS[interpolation], fill, backend)
        else:
            _resample_words(pixels, positions, out, _INTERPOLATIONS[interpolation], fill, backend)
        return
    # Other types are split into a float32 and a remainder, so that flat regions keep their exact value.
    with np.errstate(over="ignore", invalid="ignore"):
        single_precision = pixels.astype(np.float32)
        parts = np.concatenate(
            [single_precision, np.nan_to_num((pixels - single_precision).astype(np.float32), posinf=0, neginf=0)],
            axis=-1,
        )
    warped, outside = np.empty((*out.shape[:-1], parts.shape[-1]), np.float32), np.empty((*out.shape[:-1], 1), bool)
    resample_pixels(parts, positions, warped, interpolation=interpolation, fill=[0], backend=backend)
    resample_pixels(
        np.zeros((*pixels.shape[:-1], 1), bool), positions, outside, interpolation="nearest", fill=[1], backend=backend
    )
    values = warped[..., : len(fill)].astype(np.float64) + warped[..., len(fill) :]
    if pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        values = np.clip(np.rint(values), limits.min, np.nextafter(float(limits.max + 1), 0))
    out[:] = values >= 0.5 if pixels.dtype.kind == "b" else values
    np.copyto(out, fill, where=outside)


def _resample_words(
    pixels: np.ndarray, positions: Positions, out: np.ndarray, interpolation: int, fill: np.ndarray, backend: Backend
) -> None:
    (rows, columns, _), (data, row_bytes) = out.shape, _upload_strided_view(backend, pixels) or (None, pixels[0].nbytes)
    source, padded = upload_pixels(backend, pixels, data), max(columns, LANES)
    target = _upload_strided_view(backend, out) if source.pixel_bytes <= 4 and columns == padded else None
    words = []
    for offset in range(0, source.pixel_bytes, 4):
        fill_bytes = fill.tobytes()[offset : offset + 4]
        warped = target or (backend.empty(rows * padded * len(fill_bytes), np.uint8), padded * len(fill_bytes))
        word = offset, len(fill_bytes), interpolation, int.from_bytes(fill_bytes, "little")
        backend.run(Launch(warp_row, rows), Warp(source, row_bytes, *word, *positions, padded, *warped))
        if target:
            return
        words.append(backend.download(warped[0]).view(f"V{len(fill_bytes)}"))
    _unpack_words(words, padded, out)


def _resample_voxel_words(
    voxels: np.ndarray,
    positions: VolumePositions,
    out: np.ndarray,
    interpolation: int,
    fill: np.ndarray,
    backend: Backend,
) -> None:
    (slices, rows, *row_shape), (lattice, origin) = voxels.shape, positions
    source = upload_pixels(backend, voxels.reshape(-1, *row_shape))._replace(rows=rows)
    row_count, words = out.shape[0] * out.shape[1], []
    for offset in range(0, source.pixel_bytes, 4):
        fill_bytes = fill.tobytes()[offset : offset + 4]
        warped = backend.empty(row_count * lattice.pitch * len(fill_bytes), np.uint8)
        word = offset, len(fill_bytes), interpolation, int.from_bytes(fill_bytes, "little")
        backend.run(Launch(warp_volume_row, row_count), VolumeWarp(source, slices, origin, *word, lattice, warped))
        words.append(backend.download(warped).view(f"V{len(fill_bytes)}"))
    _unpack_words(words, lattice.pitch, out)


def _unpack_words(words: list[np.ndarray], pitch: int, out: np.ndarray) -> None:
    """Interleave `words`, whose rows are `pitch` long, into (..., columns, channels) `out`."""
    packed = words[0] if len(words) == 1 else np.rec.fromarrays(words).view(np.ndarray)
    out[:] = packed.view(np.uint8).view(out.dtype).reshape(*out.shape[:-2], pitch, -1)[..., : out.shape[-2], :]


def _upload_strided_view(backend: Backend, pixels: np.ndarray) -> tuple[Array, int] | None:
    """The bytes and the row stride of a view into a larger array, or None if kernels need a copy."""
    first, row_bytes = pixels[0], pixels.strides[0]
    span = (len(pixels) - 1) * row_bytes + first.nbytes
    if backend.name != "cpu" or not first.flags.c_contiguous or row_bytes < 0 or not 4 <= span <= MAX_BYTES:
        return None
    return backend.upload(as_strided(first.reshape(-1).view(np.uint8), (span,), (1,))), row_bytes
