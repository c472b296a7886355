"""Resampling a volume at given positions. Voxels are read as 32-bit words, as pixels are in `warp.py`."""

from typing import NamedTuple

from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    any_lane,
    clamp,
    device_function,
    store_bytes,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import Point
from drmime.kernels.volume_trace import Index, VolumeLattice
from drmime.kernels.warp import (
    LINEAR,
    NEAREST,
    Pixels,
    catmull_rom,
    encode_channel,
    extract_channel,
    lerp,
    read_two_words,
    read_word,
)


class VolumeWarp(NamedTuple):
    source: Pixels
    """Contiguous. Its `rows` are those of one slice."""
    slices: int
    source_origin: Index
    """The position of the source's first voxel."""
    offset: int
    """The first byte in each voxel of the word to resample."""
    width: int
    """How many bytes of that word to write."""
    interpolation: int
    fill: int
    positions: VolumeLattice
    warped: Array
    """A row of `positions.pitch` words of `width` bytes for each row of `positions`."""


@device_function
def _get_row_offset(warp: VolumeWarp, row: Value, depth: Value) -> Value:
    source = warp.source
    row_index = clamp(depth, 0, warp.slices - 1) * source.rows + clamp(row, 0, source.rows - 1)
    return row_index * (source.columns * source.pixel_bytes) + warp.offset


@device_function
def _interpolate_linear(warp: VolumeWarp, voxel: Point, fractions: Point, shift: int) -> Value:
    source, (column, row, depth) = warp.source, voxel
    right = where(column < source.columns - 1, source.pixel_bytes, 0)
    upper = lower = front = back = fractions[0]
    for dz in range(2):
        for dy in range(2):
            offset = _get_row_offset(warp, row + dy, depth + dz) + column * source.pixel_bytes
            a, b = read_two_words(source, offset, right)
            value = lerp(extract_channel(a, shift, source.bits), extract_channel(b, shift, source.bits), fractions[0])
            upper, lower = lower, value
        front, back = back, lerp(upper, lower, fractions[1])
    return lerp(front, back, fractions[2])


@device_function
def _read_channel(source: Pixels, row_offset: Value, column: Value, shift: int) -> Value:
    word = read_word(source, row_offset + clamp(column, 0, source.columns - 1) * source.pixel_bytes)
    return extract_channel(word, shift, source.bits)


@device_function
def _interpolate_cubic(warp: VolumeWarp, voxel: Point, fractions: Point, shift: int) -> Value:
    source, (column, row, depth) = warp.source, voxel
    rows = slices = fractions[0], fractions[0], fractions[0], fractions[0]
    for dz in range(-1, 3):
        for dy in range(-1, 3):
            offset = _get_row_offset(warp, row + dy, depth + dz)
            a, b = _read_channel(source, offset, column - 1, shift), _read_channel(source, offset, column, shift)
            c, d = _read_channel(source, offset, column + 1, shift), _read_channel(source, offset, column + 2, shift)
            rows = rows[1], rows[2], rows[3], catmull_rom(a, b, c, d, fractions[0])
        slices = slices[1], slices[2], slices[3], catmull_rom(rows[0], rows[1], rows[2], rows[3], fractions[1])
    return catmull_rom(slices[0], slices[1], slices[2], slices[3], fractions[2])


@device_function
def _locate_on_axis(warp: VolumeWarp, position: Value, origin: int, count: int) -> tuple[Value, Value, Value]:
    """The voxel's index, the position's offset from it, and whether the position is inside the source."""
    position, last = position - to_float(origin), to_float(count - 1)
    clamped = clamp(position + (F(0.5) if warp.interpolation == NEAREST else F(0)), F(0), last)
    index = to_int(clamped)
    return index, clamped - to_float(index), (position >= F(-0.5)) & (position <= last + F(0.5))


@device_function
def warp_volume_row(group: WorkGroup, task: int, scratch: Array, warp: VolumeWarp) -> None:
    source, nodes, pitch, origin = warp.source, warp.positions.nodes, warp.positions.pitch, warp.source_origin
    for i in group.each(warp.positions.counts[0]):
        first = 3 * task * pitch + i
        column, tx, inside_x = _locate_on_axis(warp, group.load(nodes, first), origin[0], source.columns)
        row, ty, inside_y = _locate_on_axis(warp, group.load(nodes, first + pitch), origin[1], source.rows)
        depth, tz, inside_z = _locate_on_axis(warp, group.load(nodes, first + 2 * pitch), origin[2], warp.slices)
        inside, word = inside_x & inside_y & inside_z, column & 0
        if warp.interpolation == NEAREST:
            word = read_word(source, _get_row_offset(warp, row, depth) + column * source.pixel_bytes)
        elif any_lane(inside):
            for shift in range(0, 8 * warp.width, source.bits):
                if warp.interpolation == LINEAR:
                    value = _interpolate_linear(warp, (column, row, depth), (tx, ty, tz), shift)
                else:
                    value = _interpolate_cubic(warp, (column, row, depth), (tx, ty, tz), shift)
                word |= encode_channel(value, shift, source.bits)
        word = where(inside, word ^ source.sign_bits, warp.fill)
        store_bytes(warp.warped, (task * pitch + i) * warp.width, word, warp.width)
