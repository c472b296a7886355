"""CPAB flows in either dimension: a step, a segment of steps within one triangle or tetrahedron, and a whole flow.

Points and velocities are in units of cells. `triangles` and `tetrahedra` describe the layout of a field.
"""

from typing import NamedTuple

from drmime.kernels.expm import compute_affine_exponential
from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    any_lane,
    broadcast_like,
    clamp,
    device_function,
    maximum,
    minimum,
    sqrt,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import (
    Point,
    add_points,
    compute_dot,
    multiply_points,
    repeat_value,
    scale_point,
    select_by_dimension,
    select_point,
)
from drmime.kernels.tetrahedra import (
    CubeGrid,
    Tetrahedron,
    backpropagate_spatial_step,
    evaluate_affine_field,
    expand_series,
    get_block_size,
    integrate_spatial_step,
    locate_tetrahedron,
)
from drmime.kernels.triangles import (
    CellGrid,
    Triangle,
    backpropagate_planar_step,
    evaluate_component,
    get_plane_size,
    integrate_planar_step,
    locate_triangle,
)

_UNBOUNDED = 1e30
_STRIDE_DOUBLINGS = 3
_STRIDE = 1 << _STRIDE_DOUBLINGS
"""The number of 2-D steps that are taken as one where none of them can leave the triangle."""
_FACE_TOLERANCE = 1e-7
"""In cells. A point on a face stays in its tetrahedron unless it moves further than this across the face."""
_MAX_SEGMENT_NORM = 0.25
"""The limit on a 3-D segment's duration times its Jacobian's Frobenius norm, which bounds the series' error."""


Grid = CellGrid | CubeGrid


class _Bounds(NamedTuple):
    """The displacements that keep a point in the convex region where its affine field holds."""

    horizontal: tuple[Value, Value]
    vertical: tuple[Value, Value]
    """The least and the greatest of x, and of y."""
    signs: tuple[Value, Value]
    minima: tuple[Value, Value]
    """`signs` times x + y and x - y must be at least `minima`."""


_AffineMap = tuple[Value, Value, Value, Value, Value, Value]
"""A 2 x 2 matrix by rows, then a translation."""


def _evaluate_planar_velocity(grid: CellGrid, velocities: Array, point: Point) -> Point:
    triangle = locate_triangle(grid, 0, point[0], point[1])
    return evaluate_component(velocities, 0, triangle, F(1))[0], evaluate_component(
        velocities, 2 * get_plane_size(grid), triangle, F(1)
    )[0]


def _evaluate_spatial_velocity(grid: CubeGrid, velocities: Array, point: Point) -> Point:
    return evaluate_affine_field(grid, velocities, locate_tetrahedron(grid, 0, point), F(1))[0]


@device_function
def _measure_cell_margins(offset: Value) -> tuple[Value, Value]:
    """The signed distances from `offset` to the previous and the next grid line along one axis."""
    before, after = offset < F(-0.5), offset > F(0.5)
    low, high = where(after, F(0.5), F(-0.5)) - offset, where(before, F(-0.5), F(0.5)) - offset
    return where(before, F(-_UNBOUNDED), low), where(after, F(_UNBOUNDED), high)


@device_function
def _measure_bounds(triangle: Triangle) -> _Bounds:
    x, y = triangle.offset_x, triangle.offset_y
    signs = triangle.side, where(triangle.is_left_or_right, triangle.side, -triangle.side)
    return _Bounds(
        _measure_cell_margins(x), _measure_cell_margins(y), signs, (-signs[0] * (x + y), -signs[1] * (x - y))
    )


@device_function
def _is_within_bounds(bounds: _Bounds, displacement: Point) -> Value:
    (left, right), (top, bottom), signs, minima = bounds
    x, y = displacement
    in_cell = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    return in_cell & (signs[0] * (x + y) >= minima[0]) & (signs[1] * (x - y) >= minima[1])


@device_function
def _apply_affine_map(affine: _AffineMap, point: Point) -> Point:
    a, b, c, d, u, v = affine
    return u + a * point[0] + b * point[1], v + c * point[0] + d * point[1]


@device_function
def _integrate_strides(step: _AffineMap, bounds: _Bounds, max_steps: Value) -> tuple[Point, Value]:
    """Take fewer than `max_steps` steps, `_STRIDE` at a time, while none can leave `bounds`.

    Returns displacement and step count. If the eigenvalues of the field are below 1 / `_STRIDE` for each step, the
    distance to a bound is convex over any stride in which it has a minimum, and so lies above its initial tangent. It
    therefore suffices to test the end of the stride and the end of that tangent.
    """
    count = broadcast_like(max_steps, F(0))
    # A single stride would not repay its set-up.
    displacement, active = (count, count), max_steps > F(2 * _STRIDE)
    if any_lane(active):
        a, b, c, d, u, v = step
        k, rest = F(_STRIDE), F(_STRIDE - 1)
        tangent = k * a - rest, k * b, k * c, k * d - rest, k * u, k * v
        for _ in range(_STRIDE_DOUBLINGS):
            u, v = _apply_affine_map((a, b, c, d, u, v), (u, v))
            a, b, c, d = a * a + b * c, b * (a + d), c * (a + d), d * d + b * c
        end = displacement
        while any_lane(active):
            active &= _is_within_bounds(bounds, _apply_affine_map(tangent, end))
            end = _apply_affine_map((a, b, c, d, u, v), end)
            active &= _is_within_bounds(bounds, end)
            displacement, count = select_point(active, end, displacement), where(active, count + k, count)
            active &= max_steps > count + k
    return displacement, count


def _integrate_planar_segment(
    grid: CellGrid, velocities: Array, time: Value, point: Point, max_steps: Value
) -> tuple[Point, Value]:
    """Repeat `integrate_step` within one triangle, up to `max_steps` times. Returns displacement and step count.

    These steps share one look-up and one exponential, and together they are a single step of their total length.
    """
    triangle = locate_triangle(grid, 0, point[0], point[1])
    u, a, b = evaluate_component(velocities, 0, triangle, time)
    v, c, d = evaluate_component(velocities, 2 * get_plane_size(grid), triangle, time)
    trace, determinant = a + d, a * d - b * c
    alpha, beta, _, _ = compute_affine_exponential(trace, determinant)
    u, v = alpha * u + beta * (a * u + b * v), alpha * v + beta * (c * u + d * v)
    # The linear part of the step is I + M phi(M).
    diagonal, scale = F(1) - beta * determinant, alpha + beta * trace
    step, bounds = (diagonal + scale * a, scale * b, scale * c, diagonal + scale * d, u, v), _measure_bounds(triangle)

    has_small_eigenvalues = (abs(trace) < F(0.5 / _STRIDE)) & (abs(determinant) < F(0.25 / _STRIDE**2))
    shift, step_count = _integrate_strides(step, bounds, where(has_small_eigenvalues, max_steps, F(0)))
    displacement, count, active = shift, step_count, max_steps > F(0)
    while any_lane(active):
        # Inactive lanes keep computing and are masked, so the next step does not depend on this step's comparisons.
        displacement, count = _apply_affine_map(step, displacement), count + F(1)
        shift, step_count = select_point(active, displacement, shift), where(active, count, step_count)
        active &= _is_within_bounds(bounds, displacement) & (max_steps > count)
    return shift, step_count


@device_function
def _compute_axis_exit_rate(coordinate: Value, cell_count: int, speed: Value) -> Value:
    """The reciprocal of the time to the next grid plane along one axis."""
    offset = coordinate - to_float(to_int(clamp(coordinate, F(0), F(cell_count - 1))))
    low, high = _measure_cell_margins(offset - F(0.5))
    return abs(speed) / (where(speed > F(0), high, -low) + F(_FACE_TOLERANCE))


@device_function
def _order_along_path(cell: Tetrahedron, vector: Point) -> Point:
    """The components of `vector` along the first, middle and last edge of the tetrahedron's path."""
    x, y, z = vector
    return (
        where(cell.is_first[0], x, where(cell.is_first[1], y, z)),
        where(cell.is_first[0] | cell.is_last[0], where(cell.is_first[1] | cell.is_last[1], z, y), x),
        where(cell.is_last[0], x, where(cell.is_last[1], y, z)),
    )


@device_function
def _compute_exit_rate(grid: CubeGrid, cell: Tetrahedron, point: Point, velocity: Point, min_rate: Value) -> Value:
    """The reciprocal of the time in which `point` leaves `cell` at a constant `velocity`, and at least `min_rate`."""
    rate = maximum(_compute_axis_exit_rate(point[0], grid.columns, velocity[0]), min_rate)
    rate = maximum(_compute_axis_exit_rate(point[1], grid.rows, velocity[1]), rate)
    rate = maximum(_compute_axis_exit_rate(point[2], grid.slices, velocity[2]), rate)
    first, middle, last = _order_along_path(cell, cell.position)
    first_speed, middle_speed, last_speed = _order_along_path(cell, multiply_points(velocity, cell.varies))
    rate = maximum((middle_speed - first_speed) / (first - middle + F(_FACE_TOLERANCE)), rate)
    return maximum((last_speed - middle_speed) / (middle - last + F(_FACE_TOLERANCE)), rate)


def _integrate_spatial_segment(
    grid: CubeGrid, velocities: Array, time: Value, point: Point, max_steps: Value
) -> tuple[Point, Value]:
    """Take the steps up to the predicted exit from one tetrahedron as one. Returns displacement and step count.

    The cost does not depend on the step count. The exit is predicted from the velocity at `point`, then again from the
    mean velocity up to that exit.
    """
    cell = locate_tetrahedron(grid, 0, point)
    velocity, (row_x, row_y, row_z) = evaluate_affine_field(grid, velocities, cell, time)
    norm = sqrt(compute_dot(row_x, row_x) + compute_dot(row_y, row_y) + compute_dot(row_z, row_z))
    min_rate = maximum(norm * F(1 / _MAX_SEGMENT_NORM), F(1) / (max_steps + F(1)))
    rate = _compute_exit_rate(grid, cell, point, velocity, min_rate)
    acceleration = compute_dot(velocity, row_x), compute_dot(velocity, row_y), compute_dot(velocity, row_z)
    mean_velocity = add_points(velocity, scale_point(acceleration, F(0.5) / rate))
    # The mean velocity is only valid near the first prediction.
    rate = _compute_exit_rate(grid, cell, point, mean_velocity, maximum(rate * F(0.5), min_rate))
    count = minimum(to_float(to_int(F(1) / rate)) + F(1), max_steps)
    jacobian = scale_point(row_x, count), scale_point(row_y, count), scale_point(row_z, count)
    return expand_series(jacobian, scale_point(velocity, count))[0], count


evaluate_velocity = select_by_dimension(_evaluate_planar_velocity, _evaluate_spatial_velocity)
integrate_segment = select_by_dimension(_integrate_planar_segment, _integrate_spatial_segment)


@device_function
def integrate_flow(grid: Grid, velocities: Array, steps: int, point: Point) -> Point:
    """The displacement of a point after unit time, in either dimension."""
    remaining, time = broadcast_like(point[0], F(steps)), F(1) / broadcast_like(point[0], F(steps))
    displacement = repeat_value(broadcast_like(point[0], F(0)), point)
    while any_lane(remaining > F(0)):
        shift, step_count = integrate_segment(grid, velocities, time, add_points(point, displacement), remaining)
        displacement, remaining = add_points(displacement, shift), remaining - step_count
    return displacement


integrate_step = select_by_dimension(integrate_planar_step, integrate_spatial_step)
backpropagate_step = select_by_dimension(backpropagate_planar_step, backpropagate_spatial_step)
get_field_size = select_by_dimension(
    lambda grid, point: 4 * get_plane_size(grid), lambda grid, point: 3 * get_block_size(grid)
)
"""The number of elements of one field with the dimension of `point`."""
