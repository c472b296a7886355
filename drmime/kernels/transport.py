"""Kernels that integrate points through a batch of CPAB fields, and backpropagate their gradients.

A set of points is a row for each axis, in the order x, y[, z], each `length` long.
"""

from typing import NamedTuple

from drmime.kernels.flow import Grid, backpropagate_step, evaluate_velocity, integrate_flow, integrate_segment
from drmime.kernels.lanes import Array, F, Value, WorkGroup, any_lane, broadcast_like, device_function, divmod_index
from drmime.kernels.points import Point, add_points, load_point, store_point

POINTS_PER_TASK = 256
_MAX_SEGMENTS = 8


class Flow(NamedTuple):
    grid: Grid
    cells: tuple[int, ...]
    """The cell count along each axis. Its length selects the dimension."""
    field_size: int
    velocities: Array
    points: Array
    points_stride: int
    """The offset between the fields' sets of points: zero if they share one."""
    moved: Array
    """One set of points for each field."""
    length: int
    """A multiple of the vector length."""
    steps: int


class FlowGradient(NamedTuple):
    flow: Flow
    """Its `moved` holds the gradient at the moved points, and receives the gradient at the starting points."""
    sums: Array
    """Zeroed; receives the gradient at the velocities, as `copies` arrays like them that are to be added up."""
    copies: int
    groups: int
    """For each field. They need a copy each, unless they add atomically."""


@device_function
def count_tasks(count: int) -> int:
    return (count + POINTS_PER_TASK - 1) // POINTS_PER_TASK


@device_function
def get_task_range(count: int, chunk: int) -> tuple[int, int]:
    """The index of a task's first point, and its point count."""
    first = chunk * POINTS_PER_TASK
    return first, min(POINTS_PER_TASK, count - first)


def get_trajectory_size(dimension: int) -> int:
    """The number of scratch elements that `backpropagate_points` needs, in the precision of the points."""
    return (dimension + 1) * _MAX_SEGMENTS * POINTS_PER_TASK


@device_function
def _get_field_arrays(flow: Flow, index: int) -> tuple[Array, Array, Array]:
    """One field's velocities, points and results."""
    return (
        flow.velocities[index * flow.field_size :],
        flow.points[index * flow.points_stride :],
        flow.moved[index * len(flow.cells) * flow.length :],
    )


@device_function
def read_velocities(group: WorkGroup, task: int, scratch: Array, flow: Flow) -> None:
    index, chunk = divmod_index(task, count_tasks(flow.length))
    (velocities, points, results), (first, count) = _get_field_arrays(flow, index), get_task_range(flow.length, chunk)
    for i in group.each(count):
        point = load_point(group, points, first + i, flow.length, flow.cells)
        store_point(group, results, first + i, flow.length, evaluate_velocity(flow.grid, velocities, point))


@device_function
def integrate_points(group: WorkGroup, task: int, scratch: Array, flow: Flow) -> None:
    index, chunk = divmod_index(task, count_tasks(flow.length))
    (velocities, points, moved), (first, count) = _get_field_arrays(flow, index), get_task_range(flow.length, chunk)
    for i in group.each(count):
        point = load_point(group, points, first + i, flow.length, flow.cells)
        displacement = integrate_flow(flow.grid, velocities, flow.steps, point)
        store_point(group, moved, first + i, flow.length, add_points(point, displacement))


@device_function
def _get_slot_offset(segment: int, dimension: int) -> int:
    """The index in the ring buffer of a segment's step count, which the rows of its starting point follow."""
    return (segment & _MAX_SEGMENTS - 1) * (dimension + 1) * POINTS_PER_TASK


@device_function
def _record_trajectory(
    group: WorkGroup, trajectory: Array, flow: Flow, velocities: Array, point: Point, remaining: Value
) -> int:
    """Integrate `remaining` steps, storing each segment's start and step count in a ring buffer. Returns the count."""
    segment_count, time = 0, F(1) / broadcast_like(remaining, F(flow.steps))
    while any_lane(remaining > F(0)):
        slot = _get_slot_offset(segment_count, len(point))
        store_point(group, trajectory, slot + POINTS_PER_TASK, POINTS_PER_TASK, point)
        shift, step_count = integrate_segment(flow.grid, velocities, time, point, remaining)
        group.store(trajectory, slot, step_count)
        point, segment_count, remaining = add_points(point, shift), segment_count + 1, remaining - step_count
    return segment_count


@device_function
def backpropagate_points(group: WorkGroup, task: int, scratch: Array, work: FlowGradient) -> None:
    """Process segments in reverse. A trajectory of over `_MAX_SEGMENTS` is recomputed for its earlier segments."""
    flow, grid = work.flow, work.flow.grid
    index, member = divmod_index(task, work.groups)
    (velocities, points, gradients), trajectories = _get_field_arrays(flow, index), scratch.view(flow.points.dtype)
    sums = work.sums[divmod_index(member, work.copies)[1] * len(flow.velocities) + index * flow.field_size :]
    for chunk in range(member, count_tasks(flow.length), work.groups):
        first, count = get_task_range(flow.length, chunk)
        for i in group.each(count):
            point = load_point(group, points, first + i, flow.length, flow.cells)
            gradient, trajectory = load_point(group, gradients, first + i, flow.length, point), trajectories[i:]
            remaining = broadcast_like(point[0], F(flow.steps))
            while any_lane(remaining > F(0)):
                segment_count = _record_trajectory(group, trajectory, flow, velocities, point, remaining)
                for age in range(min(segment_count, _MAX_SEGMENTS)):
                    slot = _get_slot_offset(segment_count - 1 - age, len(point))
                    start = load_point(group, trajectory, slot + POINTS_PER_TASK, POINTS_PER_TASK, point)
                    step_count = group.load(trajectory, slot)
                    gradient = backpropagate_step(
                        group, grid, velocities, sums, 0, step_count / F(flow.steps), start, gradient
                    )
                    remaining -= step_count
            store_point(group, gradients, first + i, flow.length, gradient)
