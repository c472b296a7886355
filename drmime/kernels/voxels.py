"""Resampling a volume through a chain of flows, and the features that the critic compares.

Missing voxels are NaN. For blurring, a volume is two blocks: its values with zeros for those, and ones where present.
"""

import math
from typing import NamedTuple

import numpy as np

from drmime.kernels.blur import Lattice
from drmime.kernels.features import pack_features
from drmime.kernels.flow import integrate_flow
from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    broadcast_like,
    clamp,
    device_function,
    divmod_index,
    gather,
    maximum,
    minimum,
    sqrt,
    to_float,
    where,
)
from drmime.kernels.points import Point, add_points, compute_dot, project_point
from drmime.kernels.pyramid import split_missing
from drmime.kernels.sampling import gather_corners, interpolate_corners, locate_neighbours
from drmime.kernels.tetrahedra import CubeGrid

FLOW = np.dtype(
    [
        *((name, np.int32) for name in ("first", "columns", "rows", "slices", "pitch", "steps")),
        ("matrix", np.float32, 12),
    ],
    align=True,
)
"""One link of a chain: a matrix, and then `steps` steps, which may be none, through the field at index `first`."""
_MEAN_UNIT = 2.0**-24


class Resampling(NamedTuple):
    lattice: Lattice
    """Of `target`. A task is a slice."""
    flows: Array
    """From the target's voxels to the source's."""
    velocities: Array
    source: Array
    planes: Array
    """One PLANE, which describes `source`."""
    window: tuple[float, float, float, float]
    """Values are clamped between the first two, and then the third is subtracted and the fourth multiplies."""
    target: Array
    """Two blocks."""


class VoxelFeatures(NamedTuple):
    lattice: Lattice
    """A task is a slice."""
    fine: Array
    wide: Array
    """Two blurs, of two blocks each."""
    values: Array
    """Receives the fine blur, normalized."""
    squares: Array
    """Receives the squared difference of the two blurs."""
    variances: Array
    """The wide blur of `squares`."""
    means: Array
    """Zeroed integers. For each slice, the mean of `squares` and the fraction of them that are not zero."""
    deviation_floor: Value
    """Added to the local deviation, as a fraction of the volume's contrast."""
    words: Array
    first_word: int


@device_function
def map_through_flows(flows: Array, velocities: Array, point: Point) -> Point:
    for index in range(len(flows)):
        flow = flows[index]
        grid = CubeGrid(flow["columns"], flow["rows"], flow["slices"], flow["pitch"], False)
        point = project_point(flow["matrix"], point, F(1))[0]
        if flow["steps"] > 0:
            point = add_points(point, integrate_flow(grid, velocities[flow["first"] :], flow["steps"], point))
    return point


@device_function
def resample_slice(group: WorkGroup, depth: int, scratch: Array, work: Resampling) -> None:
    lattice, plane, (low, high, centre, scale) = work.lattice, work.planes[0], work.window
    area = lattice.rows * lattice.pitch
    for i in group.each(area):
        row, column = divmod_index(i, lattice.pitch)
        x = to_float(group.indices(column))
        voxel = x, broadcast_like(x, F(row)), broadcast_like(x, F(depth))
        point = map_through_flows(work.flows, work.velocities, voxel)
        first, fractions, _ = locate_neighbours(plane, point)
        value = interpolate_corners(gather_corners(work.source, plane, first, point), fractions)[0]
        present = (value == value) & (x < F(lattice.columns))
        # A voxel extends half a step beyond its centre.
        for axis, count in enumerate((plane["columns"], plane["rows"], plane["slices"])):
            present &= abs(point[axis] - F(0.5) * F(count - 1)) <= F(0.5) * F(count)
        group.store(work.target, depth * area + i, where(present, (clamp(value, low, high) - centre) * scale, F(0)))
        group.store(work.target, (lattice.slices + depth) * area + i, where(present, F(1), F(0)))


@device_function
def _load_normalized(group: WorkGroup, blurred: Array, size: int, index: int) -> tuple[Value, Value]:
    weight = group.load(blurred, size + index)
    return group.load(blurred, index) / maximum(weight, F(1e-6)), weight


@device_function
def measure_detail(group: WorkGroup, depth: int, scratch: Array, work: VoxelFeatures) -> None:
    area = work.lattice.rows * work.lattice.pitch
    size, total = work.lattice.slices * area, broadcast_like(to_float(group.indices(0)), F(0))
    count = total
    for i in group.each(area):
        index = depth * area + i
        fine, weight = _load_normalized(group, work.fine, size, index)
        present = weight > F(0.4)
        detail = where(present, fine - _load_normalized(group, work.wide, size, index)[0], F(0))
        group.store(work.values, index, where(present, fine, F(math.nan)))
        group.store(work.squares, index, detail * detail)
        total, count = total + detail * detail, count + where(abs(detail) > F(1e-4), F(1), F(0))
    first = group.indices(0) * 0 + 2 * depth
    group.add(work.means, first, total * (F(1 / _MEAN_UNIT) / F(area)))
    group.add(work.means, first + 1, count * (F(1 / _MEAN_UNIT) / F(area)))


@device_function
def _differentiate(centre: Value, before: Value, after: Value) -> Value:
    """A central difference, or a one-sided one beside a missing voxel."""
    (backward, has_backward), (forward, has_forward) = split_missing(centre - before), split_missing(after - centre)
    return (backward + forward) * where(has_backward * has_forward > F(0), F(0.5), F(1))


@device_function
def pack_invariant_slice(group: WorkGroup, depth: int, scratch: Array, work: VoxelFeatures) -> None:
    """The local contrast, the strength of edges, and the intensity."""
    lattice, values = work.lattice, work.values
    pitch, area = lattice.pitch, lattice.rows * lattice.pitch
    size, square_sum, count = lattice.slices * area, F(0), F(0)
    for other in range(lattice.slices):
        square_sum += to_float(gather(work.means, 2 * other))
        count += to_float(gather(work.means, 2 * other + 1))
    contrast = maximum(sqrt(square_sum / maximum(count, F(1))), F(1e-3))
    front, back = area if depth > 0 else 0, area if depth < lattice.slices - 1 else 0
    for i in group.each(area):
        index, (row, column) = depth * area + i, divmod_index(i, pitch)
        above, below = pitch if row > 0 else 0, pitch if row < lattice.rows - 1 else 0
        centre, columns = group.load(values, index), group.indices(column)
        left = gather(values, index - column + maximum(columns - 1, 0))
        right = gather(values, index - column + minimum(columns + 1, pitch - 1))
        gradient = (
            _differentiate(centre, left, right),
            _differentiate(centre, group.load(values, index - above), group.load(values, index + below)),
            _differentiate(centre, group.load(values, index - front), group.load(values, index + back)),
        )
        mean, weight = _load_normalized(group, work.wide, size, index)
        local = sqrt(group.load(work.variances, index) / maximum(weight, F(1e-6)))
        deviation, (value, present) = local + work.deviation_floor * contrast, split_missing(centre)
        edge = sqrt(compute_dot(gradient, gradient)) / (local + contrast)
        sampling_weight = present * minimum(F(1) + F(100) * local / contrast, F(100))
        word = pack_features(sampling_weight, present * (value - mean) / deviation, F(2) * edge - F(1), value)
        group.store(work.words, work.first_word + index, word)
