"""The input position of each pixel of a warp: a matrix, then any number of stages of a CPAB flow and a matrix.

A coarse lattice is traced exactly. Each further launch halves its spacing, and traces the new nodes only where the
map is curved; elsewhere it interpolates. A node depends only on its neighbours, so adjacent blocks agree.
"""

from typing import NamedTuple

from drmime.kernels.flow import CellGrid, get_plane_size, integrate_flow
from drmime.kernels.lanes import (
    LANES,
    Array,
    F,
    Value,
    WorkGroup,
    any_lane,
    clamp,
    device_function,
    pad_count,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import store_point

MARGIN = 2
"""Nodes on every side of the requested ones."""
STAGE_HEADER_SIZE = 16

# The interpolation error is at most half the larger second difference at the two nodes: 0.05 px.
_MAX_SECOND_DIFFERENCE = 0.1
_MAX_COORDINATE = 1e9

Point = tuple[Value, Value]


class Lattice(NamedTuple):
    nodes: Array
    """For each row, a row of x and a row of y."""
    pitch: int
    columns: int
    spacing: int


class Trace(NamedTuple):
    first_matrix: tuple[Value, ...]
    """3 x 3, from the output to the first stage's pixels."""
    stages: Array
    """For each stage, `STAGE_HEADER_SIZE` floats and then its packed velocities.

    The header is the grid's columns and rows, the step count, a cell's width and height in pixels, the pixels'
    origin in cells, and the 3 x 3 matrix to the next stage's pixels or to the input.
    """
    stage_count: int
    coarse: Lattice
    """Without columns in the first launch."""
    fine: Lattice


def get_coarser_pitch(pitch: int) -> int:
    """Leaves room to read whole vectors of neighbours."""
    return pad_count(pitch // 2) + 2 * LANES


def get_trace_scratch_size(pitch: int) -> int:
    return 2 * pitch + LANES + 2 * get_coarser_pitch(pitch)


@device_function
def _project_point(matrix: tuple[Value, ...], x: Value, y: Value) -> Point:
    w = matrix[6] * x + (matrix[7] * y + matrix[8])
    u, v = matrix[0] * x + (matrix[1] * y + matrix[2]), matrix[3] * x + (matrix[4] * y + matrix[5])
    return clamp(u / w, F(-_MAX_COORDINATE), F(_MAX_COORDINATE)), clamp(v / w, F(-_MAX_COORDINATE), F(_MAX_COORDINATE))


@device_function
def _trace_exactly(trace: Trace, column: Value, row: Value) -> Point:
    (x, y), start = _project_point(trace.first_matrix, column, row), 0
    for _ in range(trace.stage_count):
        stage = trace.stages[start:]
        columns, rows, steps = to_int(stage[0]), to_int(stage[1]), to_int(stage[2])
        grid, width, height = CellGrid(columns, rows, columns + 1, False), stage[3], stage[4]
        dx, dy = integrate_flow(grid, stage[STAGE_HEADER_SIZE:], steps, (stage[5] + x / width, stage[6] + y / height))
        matrix = stage[7], stage[8], stage[9], stage[10], stage[11], stage[12], stage[13], stage[14], stage[15]
        x, y = _project_point(matrix, x + dx * width, y + dy * height)
        start += STAGE_HEADER_SIZE + 4 * get_plane_size(grid)
    return x, y


@device_function
def _measure_second_differences(group: WorkGroup, coarse: Lattice, index: int) -> Value:
    """The sizes of one coordinate's second differences along the row and the column."""
    nodes, row_stride = coarse.nodes, 2 * coarse.pitch
    centre = group.load(nodes, index)
    horizontal = (group.load(nodes, index - 1) - centre) + (group.load(nodes, index + 1) - centre)
    return abs(horizontal) + abs(
        (group.load(nodes, index - row_stride) - centre) + (group.load(nodes, index + row_stride) - centre)
    )


@device_function
def interpolate_midpoint(group: WorkGroup, values: Array, start: int, i: int) -> Value:
    """Node `i` of a row with half the spacing of the one index `start`."""
    return F(0.5) * (group.load_twice(values, 2 * start + i) + group.load_twice(values, 2 * start + i + 1))


@device_function
def _interpolate_rows(
    group: WorkGroup, task: int, pending: Array, curved: Array, coarse: Lattice, fine: Lattice
) -> None:
    """Fill two rows. New nodes beside a curved one are left at zero and listed in `pending`."""
    corner, pitch, row_stride = 2 * (task + 1) * coarse.pitch + 1, coarse.pitch, 2 * coarse.pitch
    for row in range(2):
        for i in group.each(fine.pitch // 2 + 1):
            x, y = (
                _measure_second_differences(group, coarse, corner + row * row_stride + i),
                _measure_second_differences(group, coarse, corner + row * row_stride + pitch + i),
            )
            group.store(curved, row * pitch + i, where(x * x + y * y > F(_MAX_SECOND_DIFFERENCE**2), F(1), F(0)))
    group.sync()
    for i in group.each(fine.pitch):
        x, y = (
            interpolate_midpoint(group, coarse.nodes, corner, i),
            interpolate_midpoint(group, coarse.nodes, corner + pitch, i),
        )
        u, v = (
            interpolate_midpoint(group, coarse.nodes, corner + row_stride, i),
            interpolate_midpoint(group, coarse.nodes, corner + row_stride + pitch, i),
        )
        u, v, column = F(0.5) * (x + u), F(0.5) * (y + v), group.indices(i)
        upper, lower = interpolate_midpoint(group, curved, 0, i), interpolate_midpoint(group, curved, pitch, i)
        upper, lower = (upper > F(0)) & (column & 1 == 1), upper + lower > F(0)
        if any_lane(lower):
            upper, lower = upper & (column < fine.columns), lower & (column < fine.columns)
            group.append(pending, to_float(column), upper)
            group.append(pending, to_float(column + fine.pitch), lower)
            x, y, u, v = where(upper, F(0), x), where(upper, F(0), y), where(lower, F(0), u), where(lower, F(0), v)
        store_point(group, fine.nodes, 4 * task * fine.pitch + i, fine.pitch, (x, y))
        store_point(group, fine.nodes, (4 * task + 2) * fine.pitch + i, fine.pitch, (u, v))


@device_function
def trace_rows(group: WorkGroup, task: int, scratch: Array, trace: Trace) -> None:
    """Two rows of the fine lattice. The nodes to trace are listed first, so that they fill whole vectors."""
    fine, first = trace.fine, 4 * task * trace.fine.pitch
    for i in group.each_single(1):
        scratch[i] = F(0)
    if trace.coarse.columns:
        _interpolate_rows(group, task, scratch, scratch[2 * fine.pitch + LANES :], trace.coarse, fine)
    else:
        group.sync()
        for i in group.each(2 * fine.pitch):
            store_point(group, fine.nodes, first + i, 2 * fine.pitch, (F(0), F(0)))
            column = group.indices(i)
            group.append(
                scratch, to_float(column), where(column < fine.pitch, column, column - fine.pitch) < fine.columns
            )
    group.sync()
    count = to_int(scratch[0])
    for i in group.each(count):
        listed = group.indices(i) < count
        node = to_int(where(listed, group.load(scratch, 1 + i), F(0)))
        row = where(node < fine.pitch, 0, 1)
        column = node - row * fine.pitch
        x, y = to_float((column - MARGIN) * fine.spacing), to_float((row + (2 * task - MARGIN)) * fine.spacing)
        (x, y), index = _trace_exactly(trace, x, y), node + row * fine.pitch + first
        group.add(fine.nodes, index, where(listed, x, F(0)))
        group.add(fine.nodes, index + fine.pitch, where(listed, y, F(0)))
