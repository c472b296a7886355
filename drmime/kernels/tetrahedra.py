"""One step of a CPAB flow in three dimensions, and its gradient.

Each cubic cell is cut into the six tetrahedra that share its main diagonal. Points and velocities are in units of
cells. A field is its velocities at the corners: for x, y and then z, a block of (`slices + 1`, `rows + 1`, `pitch`).
"""

from typing import NamedTuple

from drmime.kernels.lanes import Array, F, Value, WorkGroup, clamp, device_function, gather, to_float, to_int, where
from drmime.kernels.points import Point, add_points, compute_dot, scale_point

_UNBOUNDED = 1e30

Jacobian = tuple[Point, Point, Point]
"""A row for each component of the velocity."""


class CubeGrid(NamedTuple):
    columns: int
    rows: int
    slices: int
    pitch: int
    extended: bool
    """Whether edge tetrahedra extend to infinity. Otherwise the velocity outside is that at the nearest face."""


class Tetrahedron(NamedTuple):
    """The tetrahedron that contains a point. Its vertices are a path of three edges from the cell's first corner to
    its last, along the axes in descending order of the point's position in the cell."""

    vertices: tuple[Value, Value, Value, Value]
    is_first: Point
    is_last: Point
    """For each axis, whether the path's first or last edge runs along it."""
    position: Point
    """From the cell's first corner, clamped to the cell unless the grid is extended."""
    varies: Point
    """0 where the point is past a face and the field is constant along that axis, else 1."""


@device_function
def get_block_size(grid: CubeGrid) -> int:
    return (grid.slices + 1) * (grid.rows + 1) * grid.pitch


@device_function
def _locate_on_axis(coordinate: Value, cell_count: int, margin: Value) -> tuple[Value, Value, Value]:
    cell = to_int(clamp(coordinate, F(0), F(cell_count - 1)))
    offset = coordinate - to_float(cell)
    position = clamp(offset, -margin, F(1) + margin)
    return cell, position, where(position == offset, F(1), F(0))


@device_function
def locate_tetrahedron(grid: CubeGrid, field: int, point: Point) -> Tetrahedron:
    """Cell look-up, for the field that starts at index `field`."""
    margin, slice_pitch = F(_UNBOUNDED) if grid.extended else F(0), (grid.rows + 1) * grid.pitch
    column, x, varies_x = _locate_on_axis(point[0], grid.columns, margin)
    row, y, varies_y = _locate_on_axis(point[1], grid.rows, margin)
    depth, z, varies_z = _locate_on_axis(point[2], grid.slices, margin)
    is_first = (x >= y) & (x >= z), (y > x) & (y >= z), (z > x) & (z > y)
    is_last = (x < y) & (x < z), (y <= x) & (y < z), (z <= x) & (z <= y)
    first = field + depth * slice_pitch + row * grid.pitch + column
    last = first + (slice_pitch + grid.pitch + 1)
    second = first + where(is_first[0], 1, where(is_first[1], grid.pitch, slice_pitch))
    third = last - where(is_last[0], 1, where(is_last[1], grid.pitch, slice_pitch))
    return Tetrahedron((first, second, third, last), is_first, is_last, (x, y, z), (varies_x, varies_y, varies_z))


@device_function
def _evaluate_component(velocities: Array, block: int, cell: Tetrahedron, time: Value) -> tuple[Value, Point]:
    """One component of the velocity at the point, and its gradient, both times `time`."""
    a, b = gather(velocities, cell.vertices[0] + block) * time, gather(velocities, cell.vertices[1] + block) * time
    c, d = gather(velocities, cell.vertices[2] + block) * time, gather(velocities, cell.vertices[3] + block) * time
    first, middle, last = b - a, c - b, d - c
    x = where(cell.is_first[0], first, where(cell.is_last[0], last, middle))
    y = where(cell.is_first[1], first, where(cell.is_last[1], last, middle))
    z = where(cell.is_first[2], first, where(cell.is_last[2], last, middle))
    return a + compute_dot(cell.position, (x, y, z)), (x * cell.varies[0], y * cell.varies[1], z * cell.varies[2])


@device_function
def evaluate_affine_field(grid: CubeGrid, velocities: Array, cell: Tetrahedron, time: Value) -> tuple[Point, Jacobian]:
    """The velocity at the point and its Jacobian, both times `time`."""
    u, row_x = _evaluate_component(velocities, 0, cell, time)
    v, row_y = _evaluate_component(velocities, get_block_size(grid), cell, time)
    w, row_z = _evaluate_component(velocities, 2 * get_block_size(grid), cell, time)
    return (u, v, w), (row_x, row_y, row_z)


@device_function
def _scatter_gradient(
    group: WorkGroup, sums: Array, block: int, cell: Tetrahedron, value: Value, gradient: Point
) -> None:
    """The transpose of `_evaluate_component`."""
    x = gradient[0] * cell.varies[0] + value * cell.position[0]
    y = gradient[1] * cell.varies[1] + value * cell.position[1]
    z = gradient[2] * cell.varies[2] + value * cell.position[2]
    first = where(cell.is_first[0], x, where(cell.is_first[1], y, z))
    last = where(cell.is_last[0], x, where(cell.is_last[1], y, z))
    middle = x + y + z - first - last
    group.add(sums, cell.vertices[0] + block, value - first)
    group.add(sums, cell.vertices[1] + block, first - middle)
    group.add(sums, cell.vertices[2] + block, middle - last)
    group.add(sums, cell.vertices[3] + block, last)


@device_function
def _apply_horner_step(jacobian: Jacobian, velocity: Point, term: Point, divisor: Value) -> Point:
    return (
        velocity[0] + compute_dot(term, jacobian[0]) * (F(1) / divisor),
        velocity[1] + compute_dot(term, jacobian[1]) * (F(1) / divisor),
        velocity[2] + compute_dot(term, jacobian[2]) * (F(1) / divisor),
    )


@device_function
def _apply_transpose(jacobian: Jacobian, vector: Point) -> Point:
    partial = add_points(scale_point(jacobian[0], vector[0]), scale_point(jacobian[1], vector[1]))
    return add_points(partial, scale_point(jacobian[2], vector[2]))


@device_function
def expand_series(jacobian: Jacobian, velocity: Point) -> tuple[Point, Point, Point]:
    """Horner's terms of phi(M) v to the third power of M, outermost first, where phi(z) = (e^z - 1) / z.

    The first is the displacement under the affine field's exponential. Its relative error is |M|^4 / 120, which is far
    below that of holding a point in one tetrahedron for the whole step.
    """
    inner = _apply_horner_step(jacobian, velocity, velocity, F(4))
    middle = _apply_horner_step(jacobian, velocity, inner, F(3))
    return _apply_horner_step(jacobian, velocity, middle, F(2)), middle, inner


def integrate_spatial_step(grid: CubeGrid, velocities: Array, field: int, time: Value, point: Point) -> Point:
    """Move a point by the matrix exponential of its tetrahedron's affine field."""
    velocity, jacobian = evaluate_affine_field(grid, velocities, locate_tetrahedron(grid, field, point), time)
    return add_points(point, expand_series(jacobian, velocity)[0])


def backpropagate_spatial_step(
    group: WorkGroup,
    grid: CubeGrid,
    velocities: Array,
    sums: Array,
    field: int,
    time: Value,
    point: Point,
    gradient: Point,
) -> Point:
    """Backpropagate `gradient` through the step from `point`, and add the velocities' gradient to `sums`."""
    cell = locate_tetrahedron(grid, field, point)
    velocity, jacobian = evaluate_affine_field(grid, velocities, cell, time)
    _, middle, inner = expand_series(jacobian, velocity)
    outer_factor = scale_point(gradient, F(1 / 2))
    at_middle = _apply_transpose(jacobian, outer_factor)
    middle_factor = scale_point(at_middle, F(1) / F(3))
    at_inner = _apply_transpose(jacobian, middle_factor)
    inner_factor = scale_point(at_inner, F(1 / 4))
    at_velocity = add_points(
        add_points(gradient, at_middle), add_points(at_inner, _apply_transpose(jacobian, inner_factor))
    )
    for axis in range(3):
        row = add_points(scale_point(middle, outer_factor[axis]), scale_point(inner, middle_factor[axis]))
        row = scale_point(add_points(row, scale_point(velocity, inner_factor[axis])), time)
        _scatter_gradient(group, sums, axis * get_block_size(grid), cell, at_velocity[axis] * time, row)
    return add_points(gradient, _apply_transpose(jacobian, at_velocity))
