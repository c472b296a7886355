"""Drawing sample positions, and reading features with their gradients.

Features are packed three to a 32-bit word, a byte each. The word's lowest byte is the pixel's sampling weight,
and is zero where it is masked.
"""

import numpy as np

from drmime.kernels.lanes import (
    Array,
    F,
    Record,
    Value,
    broadcast_like,
    clamp,
    device_function,
    gather,
    maximum,
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import (
    Point,
    add_points,
    multiply_points,
    project_point,
    read_point,
    repeat_value,
    scale_point,
    select_by_dimension,
    select_point,
    subtract_points,
)
from drmime.kernels.random import hash_counter, make_uniform_pair, make_uniform_point

FEATURES_PER_WORD = 3
FEATURE_UNIT = 32
"""A feature's byte holds `128 + FEATURE_UNIT * value`."""

PLANE = np.dtype(
    [(name, np.int32) for name in ("first", "columns", "rows", "pitch", "word_stride", "slices")], align=True
)
"""Where one level of one image lies in a flat array. The slices of a volume are `rows * pitch` apart."""

PATCH = np.dtype(
    [
        ("fixed", np.int32),
        ("moving", np.int32),
        ("matrix", np.int32),  # Where in the state's matrices the one for this level starts
        ("corner", np.float32, 3),  # The first corner and the sides of the box to draw from
        ("sides", np.float32, 3),
        ("fixed_offset", np.float32, 3),  # With the scale, to the fixed plane's pixels
        ("fixed_scale", np.float32),
        ("to_moving", np.float32, 16),  # The starting pose, to the moving plane's pixels
    ],
    align=True,
)
"""Two planes that show the same area, in a state's coordinates."""

_OFF_IMAGE_WEIGHT = 0.05
"""Not zero: the deformation may later map such a point onto the moving image."""

Corners = tuple[Value, ...]
"""The four or eight pixels around a point, with x varying fastest."""


@device_function
def map_to_fixed_plane(patch: Record, point: Point) -> Point:
    return add_points(read_point(patch["fixed_offset"], point), scale_point(point, patch["fixed_scale"]))


@device_function
def map_to_moving_plane(state: Record, patch: Record, point: Point) -> tuple[Point, Value]:
    """A deformed point in the moving plane's pixels, and one over its projective depth."""
    projected, depth = project_point(state["matrices"][patch["matrix"] :], point, F(1))
    projected, depth = project_point(patch["to_moving"], projected, depth)
    inverse_depth = F(1) / maximum(depth, F(1e-3))
    return scale_point(projected, inverse_depth), inverse_depth


@device_function
def _locate_on_axis(coordinate: Value, count: int) -> tuple[Value, Value, Value]:
    last = F(count - 1)
    pixel = to_int(clamp(coordinate, F(0), last - F(1)))
    return pixel, clamp(coordinate - to_float(pixel), F(0), F(1)), (coordinate >= F(0)) & (coordinate <= last)


@device_function
def _locate_pixels(plane: Record, point: Point) -> tuple[Value, Point, Value]:
    """The index of the first of the pixels around a point, its fractional position, and whether it is inside."""
    column, x, inside_x = _locate_on_axis(point[0], plane["columns"])
    row, y, inside_y = _locate_on_axis(point[1], plane["rows"])
    return plane["first"] + row * plane["pitch"] + column, (x, y), inside_x & inside_y


def _locate_voxels(plane: Record, point: Point) -> tuple[Value, Point, Value]:
    index, (x, y), inside = _locate_pixels(plane, point)
    depth, z, inside_z = _locate_on_axis(point[2], plane["slices"])
    return index + depth * (plane["rows"] * plane["pitch"]), (x, y, z), inside & inside_z


locate_neighbours = select_by_dimension(_locate_pixels, _locate_voxels)


@device_function
def _round_on_axis(coordinate: Value, count: int) -> tuple[Value, Value]:
    clamped = clamp(coordinate, F(0), F(count - 1))
    return to_int(clamped + F(0.5)), clamped == coordinate


@device_function
def _locate_nearest_pixel(plane: Record, point: Point) -> tuple[Value, Value]:
    """Its index, and whether the point is inside."""
    column, inside_x = _round_on_axis(point[0], plane["columns"])
    row, inside_y = _round_on_axis(point[1], plane["rows"])
    return plane["first"] + row * plane["pitch"] + column, inside_x & inside_y


def _locate_nearest_voxel(plane: Record, point: Point) -> tuple[Value, Value]:
    index, inside = _locate_nearest_pixel(plane, point)
    depth, inside_z = _round_on_axis(point[2], plane["slices"])
    return index + depth * (plane["rows"] * plane["pitch"]), inside & inside_z


_locate_nearest = select_by_dimension(_locate_nearest_pixel, _locate_nearest_voxel)


@device_function
def _read_sampling_weight(features: Array, plane: Record, point: Point) -> Value:
    """That of the nearest pixel, and zero outside."""
    index, inside = _locate_nearest(plane, point)
    return where(inside, to_float(gather(features, index) & 255), F(0))


@device_function
def draw_sample(
    features: Array, planes: Array, state: Record, patch: Record, counter: Value, candidate_count: int, origin: Point
) -> Point:
    """A sub-pixel position: one of `candidate_count` uniform ones, in proportion to the fixed pixels' weights.

    Candidates that map outside the moving image have a low weight, so a small overlap still fills the tile.
    """
    corner, sides = read_point(patch["corner"], origin), read_point(patch["sides"], origin)
    total_weight = broadcast_like(to_float(counter), F(0))
    chosen = repeat_value(total_weight, origin)
    for _ in range(candidate_count):
        counter = hash_counter(counter + 0x3C6EF372)
        point = add_points(corner, multiply_points(sides, make_uniform_point(counter, origin)))
        if candidate_count == 1:
            return point
        weight = _read_sampling_weight(features, planes[patch["fixed"]], map_to_fixed_plane(patch, point))
        moving = _read_sampling_weight(features, planes[patch["moving"]], map_to_moving_plane(state, patch, point)[0])
        weight *= where(moving > F(0), F(1), F(_OFF_IMAGE_WEIGHT))
        total_weight += weight
        chosen = select_point(make_uniform_pair(hash_counter(counter))[0] * total_weight <= weight, point, chosen)
    return chosen


@device_function
def _gather_square(values: Array, plane: Record, first: Value, point: Point) -> Corners:
    """The pixels from index `first` on, for the dimension of `point`."""
    below = first + plane["pitch"]
    return gather(values, first), gather(values, first + 1), gather(values, below), gather(values, below + 1)


def _gather_cube(values: Array, plane: Record, first: Value, point: Point) -> Corners:
    behind = first + plane["rows"] * plane["pitch"]
    return _gather_square(values, plane, first, point) + _gather_square(values, plane, behind, point)


gather_corners = select_by_dimension(_gather_square, _gather_cube)


@device_function
def _interpolate_square(corners: Corners, point: Point) -> tuple[Value, Point]:
    """The linear interpolation at the fractional position `point`, and its gradient."""
    a, b, c, d = corners
    upper, lower = a + point[0] * (b - a), c + point[0] * (d - c)
    return upper + point[1] * (lower - upper), (b - a + point[1] * (d - c - b + a), lower - upper)


def _interpolate_cube(corners: Corners, point: Point) -> tuple[Value, Point]:
    front, front_gradient = _interpolate_square(corners[:4], point)
    back, back_gradient = _interpolate_square(corners[4:], point)
    x, y = add_points(front_gradient, scale_point(subtract_points(back_gradient, front_gradient), point[2]))
    return front + point[2] * (back - front), (x, y, back - front)


interpolate_corners = select_by_dimension(_interpolate_square, _interpolate_cube)


@device_function
def are_unmasked(words: Corners) -> Value:
    unmasked = (words[0] & 255) > 0
    for word in words[1:]:
        unmasked &= (word & 255) > 0
    return unmasked


@device_function
def _extract_four_bytes(words: Corners, shift: int, point: Point) -> Corners:
    a, b = to_float(words[0] >> shift & 255), to_float(words[1] >> shift & 255)
    return a, b, to_float(words[2] >> shift & 255), to_float(words[3] >> shift & 255)


_extract_bytes = select_by_dimension(
    _extract_four_bytes,
    lambda words, shift, point: _extract_four_bytes(words, shift, point) + _extract_four_bytes(words[4:], shift, point),
)


@device_function
def interpolate_feature(words: Corners, shift: int, fractions: Point) -> tuple[Value, Point]:
    """The value of the feature at bit `shift`, and its gradient."""
    value, gradient = interpolate_corners(_extract_bytes(words, shift, fractions), fractions)
    return (value - F(128)) * F(1 / FEATURE_UNIT), scale_point(gradient, F(1 / FEATURE_UNIT))
