"""Points as tuples of two or three values, in the order x, y[, z].

A tuple's length is part of its compiled type, so a kernel that uses these functions is written once and compiled for
each dimension that it is launched with.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from drmime.kernels.lanes import Array, Value, WorkGroup, device_function, where
from drmime.kernels.overloads import declare_overload

Point = tuple[Value, ...]


def select_by_dimension(planar: Callable[..., Any], spatial: Callable[..., Any]) -> Callable[..., Any]:
    """A device function that is `planar` if its argument `point` has two elements, and `spatial` if it has three."""
    position, variants = list(inspect.signature(planar).parameters).index("point"), {2: planar, 3: spatial}

    @wraps(planar)
    def call_variant(*arguments: Any) -> Any:
        return variants[len(arguments[position])](*arguments)

    @wraps(planar)
    def select_variant(*argument_types: Any) -> Any:
        return variants[len(argument_types[position])]

    declare_overload(call_variant, select_variant)
    return call_variant


read_point = select_by_dimension(
    lambda array, point: (array[0], array[1]),
    lambda array, point: (array[0], array[1], array[2]),
)
"""The first elements of `array`, as many as `point` has."""

repeat_value = select_by_dimension(lambda value, point: (value, value), lambda value, point: (value, value, value))
"""`value` as many times as `point` has elements."""

add_points = select_by_dimension(
    lambda point, other: (point[0] + other[0], point[1] + other[1]),
    lambda point, other: (point[0] + other[0], point[1] + other[1], point[2] + other[2]),
)

subtract_points = select_by_dimension(
    lambda point, other: (point[0] - other[0], point[1] - other[1]),
    lambda point, other: (point[0] - other[0], point[1] - other[1], point[2] - other[2]),
)

multiply_points = select_by_dimension(
    lambda point, other: (point[0] * other[0], point[1] * other[1]),
    lambda point, other: (point[0] * other[0], point[1] * other[1], point[2] * other[2]),
)

scale_point = select_by_dimension(
    lambda point, factor: (point[0] * factor, point[1] * factor),
    lambda point, factor: (point[0] * factor, point[1] * factor, point[2] * factor),
)

divide_value = select_by_dimension(
    lambda value, point: (value / point[0], value / point[1]),
    lambda value, point: (value / point[0], value / point[1], value / point[2]),
)

compute_dot = select_by_dimension(
    lambda point, other: point[0] * other[0] + point[1] * other[1],
    lambda point, other: point[0] * other[0] + point[1] * other[1] + point[2] * other[2],
)
"""`other` is a point, or an array that starts with one."""

select_point = select_by_dimension(
    lambda condition, point, other: (where(condition, point[0], other[0]), where(condition, point[1], other[1])),
    lambda condition, point, other: (
        where(condition, point[0], other[0]),
        where(condition, point[1], other[1]),
        where(condition, point[2], other[2]),
    ),
)

load_point = select_by_dimension(
    lambda group, array, first, pitch, point: (group.load(array, first), group.load(array, first + pitch)),
    lambda group, array, first, pitch, point: (
        group.load(array, first),
        group.load(array, first + pitch),
        group.load(array, first + 2 * pitch),
    ),
)
"""A point with the dimension of `point`, from a row for each axis. The rows start `pitch` apart."""


@device_function
def store_point(group: WorkGroup, array: Array, first: int, pitch: int, point: Point) -> None:
    for coordinate in point:
        group.store(array, first, coordinate)
        first += pitch


def _project_planar(matrix: Array, point: Point, weight: Value) -> tuple[Point, Value]:
    """The product of a homogeneous matrix, stored by rows, with (`point`, `weight`)."""
    x, y = point
    return (
        (matrix[0] * x + matrix[1] * y + matrix[2] * weight, matrix[3] * x + matrix[4] * y + matrix[5] * weight),
        matrix[6] * x + matrix[7] * y + matrix[8] * weight,
    )


def _project_spatial(matrix: Array, point: Point, weight: Value) -> tuple[Point, Value]:
    """Volumes have no perspective, so the last row is not read."""
    x, y, z = point
    return (
        matrix[0] * x + matrix[1] * y + matrix[2] * z + matrix[3] * weight,
        matrix[4] * x + matrix[5] * y + matrix[6] * z + matrix[7] * weight,
        matrix[8] * x + matrix[9] * y + matrix[10] * z + matrix[11] * weight,
    ), weight


def _backproject_planar(matrix: Array, point: Point, weight: Value) -> tuple[Point, Value]:
    """Like `project_point`, with the matrix transposed."""
    x, y = point
    return (
        (matrix[0] * x + matrix[3] * y + matrix[6] * weight, matrix[1] * x + matrix[4] * y + matrix[7] * weight),
        matrix[2] * x + matrix[5] * y + matrix[8] * weight,
    )


def _backproject_spatial(matrix: Array, point: Point, weight: Value) -> tuple[Point, Value]:
    x, y, z = point
    return (
        matrix[0] * x + matrix[4] * y + matrix[8] * z,
        matrix[1] * x + matrix[5] * y + matrix[9] * z,
        matrix[2] * x + matrix[6] * y + matrix[10] * z,
    ), matrix[3] * x + matrix[7] * y + matrix[11] * z + weight


project_point = select_by_dimension(_project_planar, _project_spatial)
backproject_point = select_by_dimension(_backproject_planar, _backproject_spatial)
