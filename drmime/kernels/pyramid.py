"""From decoded pixels to Gaussian pyramids of float planes, in which NaN marks what is masked or missing.

A task is one row. Planes are padded with at least one column of NaN.
"""

import math
from typing import NamedTuple

from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    broadcast_like,
    clamp,
    device_function,
    gather,
    maximum,
    minimum,
    to_float,
    to_int,
    where,
)
from drmime.kernels.warp import Pixels, extract_channel, read_word

ROW_BITS = 16
_MAX_MAGNITUDE = 1e15


class Shrink(NamedTuple):
    source: Pixels
    mixture: Array
    """For each channel a weight, then for each a value to subtract first."""
    mask: Array
    """Bytes that cover the source, zero where it is masked."""
    mask_columns: int
    mask_rows: int
    left: float
    top: float
    """The plane's corner in the source, whose own corner is at zero."""
    step_x: float
    step_y: float
    """Source pixels for each pixel of the plane."""
    planes: Array
    plane: int
    values: Array
    layer: int
    """Added to the plane's first index."""


class Rows(NamedTuple):
    """The rows to process, from several planes."""

    planes: Array
    entries: Array
    """For each row, `plane << ROW_BITS | row`."""
    first: int
    layer: int


class Halve(NamedTuple):
    rows: Rows
    """Each plane's parent is the one before it."""
    values: Array


@device_function
def get_task_row(rows: Rows, task: int) -> tuple[int, int]:
    entry = gather(rows.entries, rows.first + task)
    return entry >> ROW_BITS, entry & (1 << ROW_BITS) - 1


@device_function
def split_missing(value: Value) -> tuple[Value, Value]:
    """The value and 1, or two zeros where it is missing."""
    present = abs(value) < F(_MAX_MAGNITUDE)
    return where(present, value, F(0)), where(present, F(1), F(0))


@device_function
def _mix_channels(work: Shrink, address: Value) -> Value:
    source = work.source
    channels, value, index = len(work.mixture) // 2, broadcast_like(to_float(address), F(0)), 0
    for offset in range(0, source.pixel_bytes, 4):
        word = read_word(source, address + offset)
        for shift in range(0, 8 * min(4, source.pixel_bytes - offset), source.bits):
            weight = gather(work.mixture, index)
            if weight != F(0):
                value += weight * (extract_channel(word, shift, source.bits) - gather(work.mixture, channels + index))
            index += 1
    return value


@device_function
def _compute_coverage(index: Value, start: Value, step: Value) -> Value:
    """The fraction of source pixel `index` within the interval from `start` to `start + step`."""
    return maximum(minimum(to_float(index) + F(1), start + step) - maximum(to_float(index), start), F(0))


@device_function
def shrink_row(group: WorkGroup, row: int, line: Array, work: Shrink) -> None:
    """Mix the channels and average over each pixel's area. Needs scratch for two padded source rows."""
    source, plane = work.source, work.planes[work.plane]
    weights = (source.columns + 15) // 16 * 16
    top = work.top + F(row) * work.step_y
    for i in group.each(weights):
        columns = minimum(group.indices(i), source.columns - 1)
        total = weight_sum = broadcast_like(to_float(columns), F(0))
        for y in range(to_int(top), min(to_int(top + work.step_y - F(1e-3)) + 1, source.rows)):
            value, present = split_missing(_mix_channels(work, (columns + y * source.columns) * source.pixel_bytes))
            weight = _compute_coverage(y, top, work.step_y)
            total, weight_sum = total + weight * value, weight_sum + weight * present
        group.store(line, i, total)
        group.store(line, weights + i, weight_sum)
    group.sync()
    mask_row = min(to_int((top + F(0.5) * work.step_y) * F(work.mask_rows) / F(source.rows)), work.mask_rows - 1)
    for i in group.each(plane["pitch"]):
        left = work.left + to_float(group.indices(i)) * work.step_x
        total = weight_sum = broadcast_like(left, F(0))
        for tap in range(to_int(work.step_x) + 2):
            x = to_int(left) + tap
            weight, address = _compute_coverage(x, left, work.step_x), minimum(x, source.columns - 1)
            total, weight_sum = (
                total + weight * gather(line, address),
                weight_sum + weight * gather(line, address + weights),
            )
        centre_x = (left + F(0.5) * work.step_x) * (F(work.mask_columns) / F(source.columns))
        mask_value = gather(
            work.mask, to_int(minimum(centre_x, F(work.mask_columns - 1))) + mask_row * work.mask_columns
        )
        valid = (
            (group.indices(i) < plane["columns"])
            & (mask_value > 0)
            & (weight_sum > F(0.25) * work.step_x * work.step_y)
        )
        row_start = work.layer + plane["first"] + row * plane["pitch"]
        group.store(work.values, row_start + i, where(valid, total / maximum(weight_sum, F(1e-9)), F(math.nan)))


@device_function
def halve_row(group: WorkGroup, task: int, line: Array, work: Halve) -> None:
    """The binomial filter 1 3 3 1, which keeps pixel centres unbiased. Needs scratch for two parent rows."""
    index, row = get_task_row(work.rows, task)
    plane, parent = work.rows.planes[index], work.rows.planes[index - 1]
    pitch = parent["pitch"]
    for i in group.each(pitch):
        total = weight_sum = broadcast_like(to_float(group.indices(i)), F(0))
        for tap in range(4):
            address = work.rows.layer + parent["first"] + clamp(2 * row - 1 + tap, 0, parent["rows"] - 1) * pitch
            value, present = split_missing(group.load(work.values, address + i))
            weight = F(3) if 0 < tap < 3 else F(1)
            total, weight_sum = total + weight * value, weight_sum + weight * present
        group.store(line, i, total)
        group.store(line, pitch + i, weight_sum)
    group.sync()
    for i in group.each(plane["pitch"]):
        total = weight_sum = broadcast_like(to_float(group.indices(i)), F(0))
        for tap in range(4):
            x = clamp(2 * group.indices(i) + (tap - 1), 0, parent["columns"] - 1)
            weight = F(3) if 0 < tap < 3 else F(1)
            total, weight_sum = total + weight * gather(line, x), weight_sum + weight * gather(line, x + pitch)
        valid = (group.indices(i) < plane["columns"]) & (weight_sum > F(38))
        address = work.rows.layer + plane["first"] + row * plane["pitch"]
        group.store(work.values, address + i, where(valid, total / maximum(weight_sum, F(1)), F(math.nan)))
