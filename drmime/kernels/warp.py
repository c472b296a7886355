"""Resampling an image at given positions.

Pixels are read as 32-bit words that hold up to four 8-bit, two 16-bit or one float channel, so that one compiled
kernel serves every data type.
"""

from typing import NamedTuple

from drmime.kernels.lanes import (
    LANES,
    Array,
    F,
    Value,
    WorkGroup,
    any_lane,
    bits_of_float,
    clamp,
    device_function,
    float_from_bits,
    gather,
    gather_bytes,
    gather_eight_bytes,
    minimum,
    store_bytes,
    to_float,
    to_int,
    where,
)

NEAREST, LINEAR, CUBIC = range(3)
_PREFETCH_ROWS = 4


class Pixels(NamedTuple):
    data: Array
    """Bytes, at least four."""
    columns: int
    rows: int
    pixel_bytes: int
    bits: int
    """Of one channel: 8 or 16 for integers, 32 for floats."""
    sign_bits: int
    """Flipping these makes signed channels unsigned."""


class Warp(NamedTuple):
    source: Pixels
    row_bytes: int
    """From one row of the source to the next."""
    offset: int
    """The first byte in each pixel of the word to resample."""
    width: int
    """How many bytes of that word to write."""
    interpolation: int
    fill: int
    positions: Array
    """From `start` on: for each output row, a row of x and a row of y, `pitch` long."""
    start: int
    pitch: int
    columns: int
    """At least one vector wide."""
    warped: Array
    warped_row_bytes: int


@device_function
def read_word(source: Pixels, offset: Value) -> Value:
    """The word that starts at byte `offset`, without reading past the end."""
    inside = minimum(offset, len(source.data) - 4)
    return gather_bytes(source.data, inside) >> ((offset - inside) << 3) ^ source.sign_bits


@device_function
def extract_channel(word: Value, shift: int, bits: int) -> Value:
    if bits == 32:
        return float_from_bits(word)
    return to_float(word >> shift & (1 << bits) - 1)


@device_function
def encode_channel(value: Value, shift: int, bits: int) -> Value:
    if bits == 32:
        return bits_of_float(value)
    return to_int(clamp(value + F(0.5), F(0), F((1 << bits) - 1))) << shift


@device_function
def lerp(a: Value, b: Value, t: Value) -> Value:
    """Exactly `a` at t = 0, even if `b` is NaN."""
    return where(t > F(0), a + t * (b - a), a)


@device_function
def catmull_rom(a: Value, b: Value, c: Value, d: Value, t: Value) -> Value:
    a, c, d = a - b, c - b, d - b
    polynomial = c - a + t * (a + a + F(4) * c - d + t * (d - a - F(3) * c))
    return where(t > F(0), b + F(0.5) * t * polynomial, b)


@device_function
def read_two_words(source: Pixels, offset: Value, right: Value) -> tuple[Value, Value]:
    """The words at `offset` and `right` bytes further on. Where `right` is 0, the second may be anything."""
    if source.pixel_bytes > 4 or any_lane(offset > len(source.data) - 8):
        return read_word(source, offset), read_word(source, offset + right)
    first, second = gather_eight_bytes(source.data, offset)
    if source.pixel_bytes < 4:
        second = first >> 8 * source.pixel_bytes | second << 32 - 8 * source.pixel_bytes
    return first ^ source.sign_bits, second ^ source.sign_bits


@device_function
def _blend_words(words: tuple[Value, Value, Value, Value], tx: Value, ty: Value, bits: int, width: int) -> Value:
    """For integers, which need no care for NaN or overflow. With `bits` constant, the loop unrolls."""
    word = words[0] & 0
    for shift in range(0, 32, bits):
        if shift < 8 * width:
            a, b = extract_channel(words[0], shift, bits), extract_channel(words[1], shift, bits)
            c, d = extract_channel(words[2], shift, bits), extract_channel(words[3], shift, bits)
            upper, lower = a + tx * (b - a), c + tx * (d - c)
            word |= to_int(upper + F(0.5) + ty * (lower - upper)) << shift
    return word


@device_function
def _interpolate_linear(warp: Warp, column: Value, row: Value, tx: Value, ty: Value) -> Value:
    source = warp.source
    offset = row * warp.row_bytes + column * source.pixel_bytes + warp.offset
    right = where(column < source.columns - 1, source.pixel_bytes, 0)
    down = where(row < source.rows - 1, warp.row_bytes, 0)
    (a, b), (c, d) = read_two_words(source, offset, right), read_two_words(source, offset + down, right)
    if source.bits == 8:
        return _blend_words((a, b, c, d), tx, ty, 8, warp.width)
    if source.bits == 16:
        return _blend_words((a, b, c, d), tx, ty, 16, warp.width)
    upper, lower = lerp(float_from_bits(a), float_from_bits(b), tx), lerp(float_from_bits(c), float_from_bits(d), tx)
    return bits_of_float(lerp(upper, lower, ty))


@device_function
def _read_four_words(warp: Warp, column: Value, row: Value) -> tuple[Value, Value, Value, Value]:
    source, last = warp.source, warp.source.columns - 1
    offset = clamp(row, 0, source.rows - 1) * warp.row_bytes + warp.offset
    return (
        read_word(source, offset + clamp(column - 1, 0, last) * source.pixel_bytes),
        read_word(source, offset + column * source.pixel_bytes),
        read_word(source, offset + clamp(column + 1, 0, last) * source.pixel_bytes),
        read_word(source, offset + clamp(column + 2, 0, last) * source.pixel_bytes),
    )


@device_function
def _interpolate_row(words: tuple[Value, Value, Value, Value], shift: int, bits: int, t: Value) -> Value:
    a, b = extract_channel(words[0], shift, bits), extract_channel(words[1], shift, bits)
    return catmull_rom(a, b, extract_channel(words[2], shift, bits), extract_channel(words[3], shift, bits), t)


@device_function
def _interpolate_cubic(warp: Warp, column: Value, row: Value, tx: Value, ty: Value) -> Value:
    first, second = _read_four_words(warp, column, row - 1), _read_four_words(warp, column, row)
    third, fourth = _read_four_words(warp, column, row + 1), _read_four_words(warp, column, row + 2)
    word, bits = first[0] & 0, warp.source.bits
    for shift in range(0, 8 * warp.width, bits):
        a, b = _interpolate_row(first, shift, bits, tx), _interpolate_row(second, shift, bits, tx)
        value = catmull_rom(
            a, b, _interpolate_row(third, shift, bits, tx), _interpolate_row(fourth, shift, bits, tx), ty
        )
        word |= encode_channel(value, shift, bits)
    return word


@device_function
def _prefetch_rows(group: WorkGroup, warp: Warp, offset: int) -> None:
    """Hardware prefetchers miss a diagonal access pattern, and the cache misses would triple the time."""
    source, offset = warp.source, min(offset + 2 * _PREFETCH_ROWS * warp.pitch, len(warp.positions) - 1 - warp.pitch)
    column = to_int(clamp(gather(warp.positions, offset), F(0), F(source.columns - 1)))
    row = to_int(clamp(gather(warp.positions, offset + warp.pitch), F(0), F(source.rows - 1)))
    group.prefetch(source.data, row * warp.row_bytes + column * source.pixel_bytes)


@device_function
def warp_row(group: WorkGroup, task: int, scratch: Array, warp: Warp) -> None:
    source, row_start = warp.source, warp.start + 2 * task * warp.pitch
    right, bottom = F(source.columns - 1), F(source.rows - 1)
    for i in group.each(warp.columns):
        first = min(i, warp.columns - group.lanes())
        x, y = group.load(warp.positions, row_start + first), group.load(warp.positions, row_start + warp.pitch + first)
        # Each row prefetches for a different lane, so that consecutive rows cover most cache lines.
        _prefetch_rows(group, warp, row_start + first + (5 * task & LANES - 1))
        inside = (x >= F(-0.5)) & (x <= right + F(0.5)) & (y >= F(-0.5)) & (y <= bottom + F(0.5))
        rounding_offset = F(0.5) if warp.interpolation == NEAREST else F(0)
        x, y = clamp(x + rounding_offset, F(0), right), clamp(y + rounding_offset, F(0), bottom)
        column, row = to_int(x), to_int(y)
        if not any_lane(inside):
            word = column
        elif warp.interpolation == LINEAR:
            word = _interpolate_linear(warp, column, row, x - to_float(column), y - to_float(row))
        elif warp.interpolation == CUBIC:
            word = _interpolate_cubic(warp, column, row, x - to_float(column), y - to_float(row))
        else:
            word = read_word(source, row * warp.row_bytes + column * source.pixel_bytes + warp.offset)
        word = where(inside, word ^ source.sign_bits, warp.fill)
        store_bytes(warp.warped, task * warp.warped_row_bytes + first * warp.width, word, warp.width)
