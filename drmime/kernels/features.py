"""The features that the critic compares, from the planes of a pyramid.

Structure is the local contrast and the orientation of edges. It ignores lighting, and orientation ignores which
side of an edge is the brighter. Intensity features are the smoothed values.
"""

import math
from typing import NamedTuple

from drmime.kernels.lanes import (
    Array,
    F,
    Record,
    Value,
    WorkGroup,
    broadcast_like,
    clamp,
    device_function,
    gather,
    maximum,
    minimum,
    sqrt,
    to_float,
    to_int,
    where,
)
from drmime.kernels.pyramid import Rows, get_task_row, split_missing
from drmime.kernels.sampling import FEATURE_UNIT

FINE_RADIUS = 3
WIDE_RADIUS = 9
MARGIN = 16
"""Zeros on either side of a line in scratch."""
_LATTICE_COLUMNS = 256
_DEVIATION_FLOOR = 0.5
"""Added to the local deviation, as a fraction of the plane's contrast."""
_HALF_LENGTH_ENERGY = 0.1
"""The squared gradient, over the local variance, at which an orientation has half its full length."""


class Features(NamedTuple):
    rows: Rows
    taps: Array
    """The fine Gaussian, then the wide one."""
    values: Array
    fine: Array
    detail: Array
    """The fine blur minus the wide one."""
    contrasts: Array
    """For each plane, the root mean square of its detail."""
    words: Array
    word: int
    """Added to a plane's first index in `words`."""
    layer_size: int


@device_function
def _blur_vertically(
    group: WorkGroup,
    line: Array,
    taps: Array,
    radius: int,
    values: Array,
    first: int,
    plane: Record,
    row: int,
    square: bool,
) -> None:
    """Store a row's vertical sums of values and of weights in two lines, each between margins."""
    pitch = plane["pitch"]
    length = pitch + 2 * MARGIN
    for i in group.each(length):
        total = weight_sum = broadcast_like(to_float(group.indices(i)), F(0))
        if MARGIN <= i < MARGIN + pitch:
            for y in range(max(row - radius, 0), min(row + radius + 1, plane["rows"])):
                value, present = split_missing(group.load(values, first + y * pitch + i - MARGIN))
                tap = gather(taps, y - row + radius)
                total, weight_sum = total + tap * (value * value if square else value), weight_sum + tap * present
        group.store(line, i, total)
        group.store(line, length + i, weight_sum)


@device_function
def _blur_horizontally(group: WorkGroup, line: Array, taps: Array, radius: int, pitch: int, i: int) -> Value:
    total = weight_sum = broadcast_like(to_float(group.indices(i)), F(0))
    for k in range(2 * radius + 1):
        address, tap = MARGIN + i - radius + k, gather(taps, k)
        total, weight_sum = (
            total + tap * group.load(line, address),
            weight_sum + tap * group.load(line, address + pitch + 2 * MARGIN),
        )
    return total / maximum(weight_sum, F(1e-9))


def get_line_scratch_size(pitch: int) -> int:
    return max(5 * (pitch + 2 * MARGIN), 2 * _LATTICE_COLUMNS)


@device_function
def smooth_row(group: WorkGroup, task: int, line: Array, work: Features) -> None:
    index, row = get_task_row(work.rows, task)
    plane = work.rows.planes[index]
    first, pitch = work.rows.layer + plane["first"], plane["pitch"]
    second, wide = line[2 * (pitch + 2 * MARGIN) :], work.taps[2 * FINE_RADIUS + 1 :]
    _blur_vertically(group, line, work.taps, FINE_RADIUS, work.values, first, plane, row, False)
    _blur_vertically(group, second, wide, WIDE_RADIUS, work.values, first, plane, row, False)
    group.sync()
    for i in group.each(pitch):
        address = first + row * pitch + i
        present = split_missing(group.load(work.values, address))[1] > F(0)
        fine = where(present, _blur_horizontally(group, line, work.taps, FINE_RADIUS, pitch, i), F(math.nan))
        group.store(work.fine, address, fine)
        group.store(
            work.detail,
            address - work.rows.layer,
            fine - _blur_horizontally(group, second, wide, WIDE_RADIUS, pitch, i),
        )


@device_function
def measure_contrast(group: WorkGroup, index: int, scratch: Array, work: Features) -> None:
    """A task is a plane. A sparse lattice of its pixels is enough."""
    plane = work.rows.planes[index]
    for column in group.each(_LATTICE_COLUMNS):
        x = to_int((to_float(group.indices(column)) + F(0.5)) * (F(plane["columns"]) / F(_LATTICE_COLUMNS)))
        total = weight_sum = broadcast_like(to_float(x), F(0))
        for y in range(plane["rows"] >> 7, plane["rows"], (plane["rows"] >> 6) + 1):
            value, present = split_missing(gather(work.detail, x + (plane["first"] + y * plane["pitch"])))
            total, weight_sum = total + value * value, weight_sum + present
        group.store(scratch, column, total)
        group.store(scratch, _LATTICE_COLUMNS + column, weight_sum)
    group.sync()
    for _ in group.each_single(1):
        square_sum = count = F(0)
        for column in range(_LATTICE_COLUMNS):
            square_sum, count = square_sum + gather(scratch, column), count + gather(scratch, _LATTICE_COLUMNS + column)
        work.contrasts[index] = sqrt(square_sum / maximum(count, F(1)))


@device_function
def pack_features(weight: Value, a: Value, b: Value, c: Value) -> Value:
    word = to_int(weight)
    shift = 8
    for value in (a, b, c):
        word |= to_int(clamp(value * F(FEATURE_UNIT) + F(128.5), F(0), F(255))) << shift
        shift += 8
    return word


@device_function
def _smooth_tensor_vertically(group: WorkGroup, line: Array, fine: Array, first: int, plane: Record, row: int) -> None:
    """Store the gradient's doubled-angle vector and energy in three lines, smoothed vertically."""
    pitch = plane["pitch"]
    length = pitch + 2 * MARGIN
    for i in group.each(length):
        cosine = sine = energy = broadcast_like(to_float(group.indices(i)), F(0))
        if MARGIN <= i < MARGIN + pitch:
            for y in range(max(row - 1, 1), min(row + 2, plane["rows"] - 1)):
                address = first + y * pitch + i - MARGIN
                gx, has_gx = split_missing(group.load(fine, address + 1) - group.load(fine, address - 1))
                gy, has_gy = split_missing(group.load(fine, address + pitch) - group.load(fine, address - pitch))
                weight = has_gx * has_gy * (F(2 / 64) if y == row else F(1 / 64))
                cosine += weight * (gx * gx - gy * gy)
                sine += weight * F(2) * gx * gy
                energy += weight * (gx * gx + gy * gy)
        group.store(line, i, cosine)
        group.store(line, length + i, sine)
        group.store(line, 2 * length + i, energy)


@device_function
def _smooth_tensor_horizontally(group: WorkGroup, line: Array, address: int) -> Value:
    return group.load(line, address - 1) + F(2) * group.load(line, address) + group.load(line, address + 1)


@device_function
def pack_structure_row(group: WorkGroup, task: int, line: Array, work: Features) -> None:
    index, row = get_task_row(work.rows, task)
    plane = work.rows.planes[index]
    first, pitch = plane["first"], plane["pitch"]
    length, wide = pitch + 2 * MARGIN, work.taps[2 * FINE_RADIUS + 1 :]
    tensor = line[2 * length :]
    _blur_vertically(group, line, wide, WIDE_RADIUS, work.detail, first, plane, row, True)
    _smooth_tensor_vertically(group, tensor, work.fine, work.rows.layer + first, plane, row)
    group.sync()
    # The floor keeps noise in flat regions small; its own floor does the same for rounding in a constant image.
    floor = F(_DEVIATION_FLOOR) * maximum(gather(work.contrasts, index), F(1e-3))
    for i in group.each(pitch):
        detail, present = split_missing(group.load(work.detail, first + row * pitch + i))
        deviation = sqrt(_blur_horizontally(group, line, wide, WIDE_RADIUS, pitch, i)) + floor
        energy, half_length_energy = (
            _smooth_tensor_horizontally(group, tensor, 2 * length + MARGIN + i),
            F(_HALF_LENGTH_ENERGY) * deviation * deviation,
        )
        normalization = F(1.5) / (energy + half_length_energy)
        cosine, sine = (
            _smooth_tensor_horizontally(group, tensor, MARGIN + i),
            _smooth_tensor_horizontally(group, tensor, length + MARGIN + i),
        )
        weight = present * minimum(F(4) + F(40) * sqrt(energy / half_length_energy), F(255))
        word = pack_features(weight, detail / deviation, cosine * normalization, sine * normalization)
        group.store(work.words, work.word + first + row * pitch + i, word)


@device_function
def pack_intensity_row(group: WorkGroup, task: int, line: Array, work: Features) -> None:
    """Packs three layers, from that of `work.rows` on. All pixels have the same sampling weight."""
    index, row = get_task_row(work.rows, task)
    plane = work.rows.planes[index]
    for i in group.each(plane["pitch"]):
        address = plane["first"] + row * plane["pitch"] + i
        a, present = split_missing(group.load(work.values, work.rows.layer + address))
        b = split_missing(group.load(work.values, work.rows.layer + work.layer_size + address))[0]
        c = split_missing(group.load(work.values, work.rows.layer + 2 * work.layer_size + address))[0]
        group.store(work.words, work.word + address, pack_features(present, a, b, c))
