"""Small matrix products, four rows at a time so that each loaded element is reused four times."""

from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    broadcast_like,
    device_function,
    gather,
    sum_lanes,
    to_float,
)

Quad = tuple[Value, Value, Value, Value]


@device_function
def compute_four_sums(
    group: WorkGroup, weights: Array, layout: tuple[int, int, int], rows: Array, first: int, pitch: int, count: int
) -> Quad:
    """Four weighted sums of `count` rows. `layout` is the first weight, and the strides between sums and rows."""
    weight_index, sum_stride, row_stride = layout
    a = b = c = d = broadcast_like(to_float(group.indices(0)), F(0))
    for _ in range(count):
        row = to_float(group.load(rows, first))
        a += gather(weights, weight_index) * row
        b += gather(weights, weight_index + sum_stride) * row
        c += gather(weights, weight_index + 2 * sum_stride) * row
        d += gather(weights, weight_index + 3 * sum_stride) * row
        weight_index += row_stride
        first += pitch
    return a, b, c, d


@device_function
def compute_four_dots(group: WorkGroup, rows: Array, first: int, pitch: int, other_row: int, count: int) -> Quad:
    """The dot products of four consecutive rows with the row at `other_row`."""
    a = b = c = d = broadcast_like(to_float(group.indices(0)), F(0))
    for i in range(0, count, group.lanes()):
        row = group.load(rows, other_row + i)
        a += group.load(rows, first + i) * row
        b += group.load(rows, first + pitch + i) * row
        c += group.load(rows, first + 2 * pitch + i) * row
        d += group.load(rows, first + 3 * pitch + i) * row
    return sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)


@device_function
def store_four(group: WorkGroup, rows: Array, first: int, pitch: int, values: Quad) -> None:
    group.store(rows, first, values[0])
    group.store(rows, first + pitch, values[1])
    group.store(rows, first + 2 * pitch, values[2])
    group.store(rows, first + 3 * pitch, values[3])
