"""The compact form of a 3-D deformation's velocities, which number millions.

A `Transform` rounds them to 16 bits when it is created, so that its file reads back exactly.
"""

import math
import zlib
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from drmime.geometry.composite import AnyMapping, CompositeTransform, DeformationStage

MAX_VERTICES = 1 << 24
"""In all 3-D deformations of one transform."""

_DTYPE = np.dtype("<i2")
_VertexCount = Annotated[int, Meta(ge=2, le=MAX_VERTICES)]


class PackedVelocities(Struct):
    shape: tuple[_VertexCount, _VertexCount, _VertexCount]
    """The vertex counts along z, y and x."""
    unit: Annotated[float, Meta(gt=0)]
    data: bytes
    """zlib of (3, *shape) int16 multiples of `unit`, each minus its predecessor along x, modulo 2^16."""


def round_velocities(mapping: AnyMapping) -> AnyMapping:
    """Return `mapping` with the velocities of its 3-D deformations as `encode_velocities` stores them."""
    stages, is_changed = CompositeTransform([mapping]).stages, False
    for index, stage in enumerate(stages):
        if isinstance(stage, DeformationStage) and stage.deformation.dimension == 3:
            multiples, unit = _quantize_velocities(stage.deformation.corners)
            if not np.array_equal(corners := multiples * unit, stage.deformation.corners):
                stages[index], is_changed = (
                    replace(stage, deformation=replace(stage.deformation, corners=corners)),
                    True,
                )
    return CompositeTransform(stages).simplify() if is_changed else mapping


def encode_velocities(corners: np.ndarray) -> PackedVelocities:
    """`corners` is (slices + 1, rows + 1, columns + 1, 3)."""
    multiples, unit = _quantize_velocities(corners)
    differences = np.diff(np.moveaxis(multiples, -1, 0), prepend=np.int16(0)).astype(_DTYPE, copy=False)
    # The differences have no long repeats, so searching for them would only cost time.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return PackedVelocities(corners.shape[:3], unit, compressor.compress(differences.tobytes()) + compressor.flush())


def decode_velocities(record: PackedVelocities) -> np.ndarray:
    """Raises ValueError if `record.data` is invalid. The caller limits `record.shape`."""
    byte_count, decompressor = 3 * math.prod(record.shape) * _DTYPE.itemsize, zlib.decompressobj()
    try:
        data = decompressor.decompress(record.data, byte_count + 1)
    except zlib.error as error:
        raise ValueError(f"the deformation's velocities cannot be decompressed: {error}") from error
    if len(data) != byte_count or not decompressor.eof:
        raise ValueError(f"the deformation's velocities do not match the shape {record.shape}")
    multiples = np.frombuffer(data, _DTYPE).reshape(3, *record.shape).cumsum(axis=-1, dtype=np.int16)
    with np.errstate(over="ignore"):
        return np.multiply(np.moveaxis(multiples, 0, -1), record.unit, order="C")


def _quantize_velocities(corners: np.ndarray) -> tuple[np.ndarray, float]:
    """int16 multiples, and their unit. It is a power of two, so that a second rounding changes nothing."""
    peak = max(float(corners.max()), -float(corners.min()))
    unit = 2.0 ** math.frexp(peak / np.iinfo(np.int16).max)[1]
    return np.rint(corners / unit).astype(np.int16), unit
