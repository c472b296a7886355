"""One step of a CPAB flow in two dimensions, and its gradient.

Points and velocities are in units of cells. A field is its velocities at the vertices, as four planes of
`rows + 1` by `pitch` numbers: x at the corners, x at the cell centres, then the same for y.
"""

from typing import NamedTuple

from drmime.kernels.expm import compute_affine_exponential
from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    clamp,
    device_function,
    gather,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import (
    Point,
)

_UNBOUNDED = 1e30


class CellGrid(NamedTuple):
    columns: int
    rows: int
    pitch: int
    extended: bool
    """Whether edge triangles extend to infinity. Otherwise the velocity outside is that at the nearest edge."""


class Triangle(NamedTuple):
    """The triangle that contains a point, and the point's local coordinates."""

    centre: Value
    first: Value
    second: Value
    """Indices of the cell's centre and of the two corners, in the order of the axis that runs between them."""
    is_left_or_right: Value
    """Whether it is the cell's left or right triangle."""
    side: Value
    """-1 for the left or top triangle, else 1."""
    offset_x: Value
    offset_y: Value
    """The point's offset from the centre."""
    x: Value
    y: Value
    """The offset at which the velocity is evaluated, clamped to the cell unless the grid is extended."""
    varies_x: Value
    varies_y: Value
    """0 where the point is past the edge and the field is constant along that axis, else 1."""


@device_function
def get_plane_size(grid: CellGrid) -> int:
    return (grid.rows + 1) * grid.pitch


@device_function
def locate_triangle(grid: CellGrid, field: int, x: Value, y: Value) -> Triangle:
    """Cell look-up, for the field that starts at index `field`."""
    column, row = to_int(clamp(x, F(0), F(grid.columns - 1))), to_int(clamp(y, F(0), F(grid.rows - 1)))
    x, y = x - to_float(column) - F(0.5), y - to_float(row) - F(0.5)
    is_left_or_right = abs(x) > abs(y)
    is_positive = where(is_left_or_right, x, y) > F(0)
    corner = field + row * grid.pitch + column
    first = corner + where(is_positive, where(is_left_or_right, 1, grid.pitch), 0)
    max_offset = F(_UNBOUNDED) if grid.extended else F(0.5)
    return Triangle(
        corner + get_plane_size(grid),
        first,
        first + where(is_left_or_right, grid.pitch, 1),
        is_left_or_right,
        where(is_positive, F(1), F(-1)),
        x,
        y,
        clamp(x, -max_offset, max_offset),
        clamp(y, -max_offset, max_offset),
        where(abs(x) > max_offset, F(0), F(1)),
        where(abs(y) > max_offset, F(0), F(1)),
    )


@device_function
def evaluate_component(velocities: Array, plane: int, triangle: Triangle, time: Value) -> tuple[Value, Value, Value]:
    """One component of the velocity at the point, and its derivatives in x and y, all times `time`."""
    centre = gather(velocities, triangle.centre + plane) * time
    first, second = (
        gather(velocities, triangle.first + plane) * time,
        gather(velocities, triangle.second + plane) * time,
    )
    normal, tangential = triangle.side * (first + second - centre - centre), second - first
    derivative_x, derivative_y = (
        where(triangle.is_left_or_right, normal, tangential),
        where(triangle.is_left_or_right, tangential, normal),
    )
    return (
        centre + derivative_x * triangle.x + derivative_y * triangle.y,
        derivative_x * triangle.varies_x,
        derivative_y * triangle.varies_y,
    )


@device_function
def _scatter_gradient(
    group: WorkGroup,
    sums: Array,
    plane: int,
    triangle: Triangle,
    value: Value,
    derivative_x: Value,
    derivative_y: Value,
) -> None:
    """The transpose of `evaluate_component`."""
    derivative_x, derivative_y = (
        derivative_x * triangle.varies_x + value * triangle.x,
        derivative_y * triangle.varies_y + value * triangle.y,
    )
    normal, tangential = (
        triangle.side * where(triangle.is_left_or_right, derivative_x, derivative_y),
        where(triangle.is_left_or_right, derivative_y, derivative_x),
    )
    group.add(sums, triangle.centre + plane, value - normal - normal)
    group.add(sums, triangle.first + plane, normal - tangential)
    group.add(sums, triangle.second + plane, normal + tangential)


def integrate_planar_step(grid: CellGrid, velocities: Array, field: int, time: Value, point: Point) -> Point:
    """Move a point by the matrix exponential of its triangle's affine field."""
    x, y = point
    triangle = locate_triangle(grid, field, x, y)
    u, a, b = evaluate_component(velocities, 0, triangle, time)
    v, c, d = evaluate_component(velocities, 2 * get_plane_size(grid), triangle, time)
    alpha, beta, _, _ = compute_affine_exponential(a + d, a * d - b * c)
    return x + (alpha * u + beta * (a * u + b * v)), y + (alpha * v + beta * (c * u + d * v))


def backpropagate_planar_step(
    group: WorkGroup,
    grid: CellGrid,
    velocities: Array,
    sums: Array,
    field: int,
    time: Value,
    point: tuple[Value, Value],
    gradient: tuple[Value, Value],
) -> tuple[Value, Value]:
    """Backpropagate `gradient` through the step from `point`, and add the velocities' gradient to `sums`."""
    triangle = locate_triangle(grid, field, point[0], point[1])
    u, a, b = evaluate_component(velocities, 0, triangle, time)
    v, c, d = evaluate_component(velocities, 2 * get_plane_size(grid), triangle, time)
    trace, determinant = a + d, a * d - b * c
    alpha, beta, r, s = compute_affine_exponential(trace, determinant)

    gx, gy = gradient
    grad_u, grad_v = alpha * gx + beta * (a * gx + c * gy), alpha * gy + beta * (b * gx + d * gy)
    grad_alpha, grad_beta = gx * u + gy * v, gx * (a * u + b * v) + gy * (c * u + d * v)
    grad_trace = grad_beta * (r + s * trace) - grad_alpha * s * determinant
    grad_determinant = -(grad_alpha * r + grad_beta * s)
    grad_a, grad_b = beta * gx * u + grad_trace + grad_determinant * d, beta * gx * v - grad_determinant * c
    grad_c, grad_d = beta * gy * u - grad_determinant * b, beta * gy * v + grad_trace + grad_determinant * a
    _scatter_gradient(group, sums, 0, triangle, grad_u * time, grad_a * time, grad_b * time)
    _scatter_gradient(group, sums, 2 * get_plane_size(grid), triangle, grad_v * time, grad_c * time, grad_d * time)
    return gx + a * grad_u + c * grad_v, gy + b * grad_u + d * grad_v
