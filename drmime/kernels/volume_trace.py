"""The input position of each voxel of a warp: a matrix, then any number of stages of a CPAB flow and a matrix.

As in `trace.py`, a coarse lattice is traced exactly, and each further launch halves its spacing and traces the new
nodes only where the map is curved. Nodes have global indices, so a voxel's position does not depend on its block.
"""

from typing import NamedTuple

from drmime.kernels.flow import integrate_step
from drmime.kernels.lanes import (
    LANES,
    Array,
    F,
    Value,
    WorkGroup,
    any_lane,
    device_function,
    divmod_index,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import Point, project_point, store_point
from drmime.kernels.tetrahedra import CubeGrid, get_block_size
from drmime.kernels.trace import interpolate_midpoint

_MATRIX_SIZE = 12
_STAGE_HEADER_SIZE = 5 + _MATRIX_SIZE
# The interpolation error is at most half the larger second difference at the two nodes: 0.05 voxels.
_MAX_SECOND_DIFFERENCE = 0.1

Index = tuple[int, int, int]
"""Along x, y and z."""


class VolumeLattice(NamedTuple):
    nodes: Array
    """For each slice and row: a row of x, a row of y and a row of z."""
    pitch: int
    """Whole vectors, with one to spare."""
    counts: Index
    origin: Index
    """The index of the first node, which lies at the output voxel `origin * spacing`."""
    spacing: Index


class VolumeTrace(NamedTuple):
    stages: Array
    """A 3 x 4 matrix from the output to the first stage's cells; then each stage's header and packed velocities.

    The header is the grid's columns, rows and slices, the step count, the signed duration of a step, and the 3 x 4
    matrix to the next stage's cells or to the input.
    """
    stage_count: int
    coarse: VolumeLattice
    """Without nodes in the first launch. Otherwise it extends one node beyond `fine` along each axis that is halved,
    and x is such an axis."""
    fine: VolumeLattice


def get_volume_trace_scratch_size(trace: VolumeTrace) -> int:
    return trace.fine.pitch + LANES + 4 * trace.coarse.pitch + LANES


@device_function
def _trace_exactly(trace: VolumeTrace, point: Point) -> Point:
    point, start = project_point(trace.stages, point, F(1))[0], _MATRIX_SIZE
    for _ in range(trace.stage_count):
        stage = trace.stages[start:]
        grid = CubeGrid(to_int(stage[0]), to_int(stage[1]), to_int(stage[2]), to_int(stage[0]) + 1, False)
        for _ in range(to_int(stage[3])):
            point = integrate_step(grid, stage[_STAGE_HEADER_SIZE:], 0, stage[4], point)
        point = project_point(stage[5:], point, F(1))[0]
        start += _STAGE_HEADER_SIZE + 3 * get_block_size(grid)
    return point


@device_function
def _measure_second_difference(group: WorkGroup, nodes: Array, index: int, stride: int) -> Value:
    centre = group.load(nodes, index)
    return abs((group.load(nodes, index - stride) - centre) + (group.load(nodes, index + stride) - centre))


@device_function
def _average_coarse_rows(group: WorkGroup, means: Array, trace: VolumeTrace, row: int, depth: int) -> bool:
    """Write the mean x, y, z and curvature flag of the coarse rows around the fine row with the given global indices.

    Returns whether that row is new, rather than a row of the coarse lattice.
    """
    coarse, pitch = trace.coarse, trace.coarse.pitch
    halves_y = 1 if coarse.spacing[1] > trace.fine.spacing[1] else 0
    halves_z = 1 if coarse.spacing[2] > trace.fine.spacing[2] else 0
    row_count, slice_count = 1 + (row & halves_y), 1 + (depth & halves_z)
    row_stride, slice_stride = 3 * pitch, 3 * pitch * coarse.counts[1]
    first = ((row >> halves_y) - coarse.origin[1]) * row_stride + 1
    first += ((depth >> halves_z) - coarse.origin[2]) * slice_stride
    weight = F(1) / to_float(row_count * slice_count)
    for i in group.each(coarse.counts[0] - 2):
        for axis in range(4):
            group.store(means, axis * pitch + i, to_float(group.indices(i) & 0))
        for slice_index in range(slice_count):
            for row_index in range(row_count):
                squares = to_float(group.indices(i) & 0)
                for axis in range(3):
                    index = first + slice_index * slice_stride + row_index * row_stride + axis * pitch + i
                    difference = (
                        _measure_second_difference(group, coarse.nodes, index, 1)
                        + _measure_second_difference(group, coarse.nodes, index, halves_y * row_stride)
                        + _measure_second_difference(group, coarse.nodes, index, halves_z * slice_stride)
                    )
                    squares += difference * difference
                    mean = group.load(means, axis * pitch + i) + weight * group.load(coarse.nodes, index)
                    group.store(means, axis * pitch + i, mean)
                flag = where(squares > F(_MAX_SECOND_DIFFERENCE**2), F(1), group.load(means, 3 * pitch + i))
                group.store(means, 3 * pitch + i, flag)
    return row_count * slice_count > 1


@device_function
def _interpolate_row(
    group: WorkGroup, first: int, pending: Array, means: Array, trace: VolumeTrace, is_new: bool
) -> None:
    """Fill the fine row at `first`. New nodes beside a curved one are left at zero and listed in `pending`."""
    fine, pitch, parity = trace.fine, trace.coarse.pitch, trace.fine.origin[0] & 1
    for i in group.each(fine.counts[0]):
        column = group.indices(i)
        is_pending = interpolate_midpoint(group, means, 3 * pitch, parity + i) > F(0)
        is_pending &= (((column + parity) & 1) + (1 if is_new else 0) > 0) & (column < fine.counts[0])
        if any_lane(is_pending):
            group.append(pending, to_float(column), is_pending)
        for axis in range(3):
            coordinate = where(is_pending, F(0), interpolate_midpoint(group, means, axis * pitch, parity + i))
            group.store(fine.nodes, first + axis * fine.pitch + i, coordinate)


@device_function
def trace_volume_row(group: WorkGroup, task: int, scratch: Array, trace: VolumeTrace) -> None:
    """One row of the fine lattice. The nodes to trace are listed first, so that they fill whole vectors."""
    fine, first, is_refinement = trace.fine, 3 * task * trace.fine.pitch, trace.coarse.counts[0] > 0
    depth, row = divmod_index(task, fine.counts[1])
    row, depth, count = row + fine.origin[1], depth + fine.origin[2], fine.counts[0]
    if is_refinement:
        for i in group.each_single(1):
            scratch[i] = F(0)
        means = scratch[fine.pitch + LANES :]
        is_new = _average_coarse_rows(group, means, trace, row, depth)
        group.sync()
        _interpolate_row(group, first, scratch, means, trace, is_new)
        group.sync()
        count = to_int(scratch[0])
    for i in group.each(count):
        column = group.indices(i)
        is_listed = column < count
        if is_refinement:
            column = to_int(where(is_listed, group.load(scratch, 1 + i), F(0)))
        x = to_float((column + fine.origin[0]) * fine.spacing[0])
        y, z = x * F(0) + to_float(row * fine.spacing[1]), x * F(0) + to_float(depth * fine.spacing[2])
        point = _trace_exactly(trace, (x, y, z))
        if is_refinement:
            for coordinate in point:
                group.add(fine.nodes, first + column, where(is_listed, coordinate, F(0)))
                column += fine.pitch
        else:
            store_point(group, fine.nodes, first + i, fine.pitch, point)
