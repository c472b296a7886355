"""Kernels for bilinear or trilinear sampling of a batch of float images, each at its own points, and its gradient."""

from typing import NamedTuple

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
    to_float,
    to_int,
    where,
)
from drmime.kernels.points import (
    Point,
    add_points,
    load_point,
    repeat_value,
    scale_point,
    select_by_dimension,
    store_point,
)
from drmime.kernels.transport import count_tasks, get_task_range


class ImageLayout(NamedTuple):
    """The shape of each image, and its extent in the points' coordinates."""

    channels: int
    plane_size: int
    """The pixel count of one channel."""
    size: tuple[int, ...]
    """The pixel count along x, y[, z]."""
    extent: tuple[int, ...]
    """Points run from zero to these, between the image's outer edges."""
    border: bool
    """Whether the edge pixels repeat outside the image. Otherwise it is zero there."""


class ImageSampling(NamedTuple):
    layout: ImageLayout
    images: Array
    points: Array
    """A set of points for each image."""
    values: Array
    """A row for each image and channel."""
    length: int


class ImageSamplingGradient(NamedTuple):
    sampling: ImageSampling
    """Its `values` hold the gradient at the values."""
    points_gradient: Array
    images_gradient: Array
    """Zeroed. It is not written unless `needs_image_gradient`."""
    needs_image_gradient: bool
    groups: int
    """For each image: one, unless they add atomically."""


class _AxisNeighbours(NamedTuple):
    """Along one axis: the two pixels around a point, their weights, and the weights' derivatives."""

    pixels: tuple[Value, Value]
    weights: tuple[Value, Value]
    derivatives: tuple[Value, Value]


_Neighbours = tuple[_AxisNeighbours, ...]
"""For each axis of a point."""


@device_function
def _locate_axis_neighbours(layout: ImageLayout, point: Point, axis: int) -> _AxisNeighbours:
    position, pixels = point[axis], layout.size[axis]
    scale = broadcast_like(position, F(pixels)) / F(layout.extent[axis])
    shifted = clamp(position * scale + F(0.5), F(-0.5), F(pixels + 1))
    second = to_int(shifted + F(1)) - 1
    # Multiplying by zero keeps a NaN, which the clamp would hide.
    t, outside = shifted - to_float(second) + F(0) * position, F(1) if layout.border else F(0)
    has_first = where((second > 0) & (second <= pixels), F(1), outside)
    has_second = where((second >= 0) & (second < pixels), F(1), outside)
    return _AxisNeighbours(
        (clamp(second - 1, 0, pixels - 1), clamp(second, 0, pixels - 1)),
        (has_first * (F(1) - t), has_second * t),
        (-has_first * scale, has_second * scale),
    )


_locate_neighbours = select_by_dimension(
    lambda layout, point: (_locate_axis_neighbours(layout, point, 0), _locate_axis_neighbours(layout, point, 1)),
    lambda layout, point: (
        _locate_axis_neighbours(layout, point, 0),
        _locate_axis_neighbours(layout, point, 1),
        _locate_axis_neighbours(layout, point, 2),
    ),
)


@device_function
def _compute_indices(layout: ImageLayout, first_row: Value, point: _Neighbours) -> tuple[Value, Value, Value, Value]:
    """The four pixels around a point, in the slice that starts at `first_row`."""
    (left, right), (upper, lower) = point[0].pixels, point[1].pixels
    upper, lower = (first_row + upper) * layout.size[0], (first_row + lower) * layout.size[0]
    return upper + left, upper + right, lower + left, lower + right


@device_function
def _blend_corners(
    corners: tuple[Value, Value, Value, Value], along_x: tuple[Value, Value], along_y: tuple[Value, Value]
) -> Value:
    return along_y[0] * (along_x[0] * corners[0] + along_x[1] * corners[1]) + along_y[1] * (
        along_x[0] * corners[2] + along_x[1] * corners[3]
    )


@device_function
def _interpolate_slice(layout: ImageLayout, plane: Array, first_row: Value, point: _Neighbours) -> tuple[Value, Point]:
    """The bilinear value at a point, and its derivatives in x and y."""
    index, along_x, along_y = _compute_indices(layout, first_row, point), point[0], point[1]
    corners = gather(plane, index[0]), gather(plane, index[1]), gather(plane, index[2]), gather(plane, index[3])
    return _blend_corners(corners, along_x.weights, along_y.weights), (
        _blend_corners(corners, along_x.derivatives, along_y.weights),
        _blend_corners(corners, along_x.weights, along_y.derivatives),
    )


def _interpolate_volume(layout: ImageLayout, plane: Array, point: _Neighbours) -> tuple[Value, Point]:
    slices, weights, derivatives = point[2]
    near, near_gradient = _interpolate_slice(layout, plane, slices[0] * layout.size[1], point)
    far, far_gradient = _interpolate_slice(layout, plane, slices[1] * layout.size[1], point)
    x, y = add_points(scale_point(near_gradient, weights[0]), scale_point(far_gradient, weights[1]))
    return weights[0] * near + weights[1] * far, (x, y, derivatives[0] * near + derivatives[1] * far)


@device_function
def _scatter_to_slice(
    group: WorkGroup, layout: ImageLayout, sums: Array, first_row: Value, point: _Neighbours, value: Value
) -> None:
    """The transpose of `_interpolate_slice`."""
    index, (left, right), (upper, lower) = (
        _compute_indices(layout, first_row, point),
        point[0].weights,
        point[1].weights,
    )
    group.add(sums, index[0], value * upper * left)
    group.add(sums, index[1], value * upper * right)
    group.add(sums, index[2], value * lower * left)
    group.add(sums, index[3], value * lower * right)


def _scatter_to_volume(group: WorkGroup, layout: ImageLayout, sums: Array, point: _Neighbours, value: Value) -> None:
    slices, weights, _ = point[2]
    _scatter_to_slice(group, layout, sums, slices[0] * layout.size[1], point, value * weights[0])
    _scatter_to_slice(group, layout, sums, slices[1] * layout.size[1], point, value * weights[1])


_interpolate_plane = select_by_dimension(
    lambda layout, plane, point: _interpolate_slice(layout, plane, 0, point), _interpolate_volume
)
_scatter_to_plane = select_by_dimension(
    lambda group, layout, sums, point, value: _scatter_to_slice(group, layout, sums, 0, point, value),
    _scatter_to_volume,
)


@device_function
def read_images(group: WorkGroup, task: int, scratch: Array, sampling: ImageSampling) -> None:
    image, chunk = divmod_index(task, count_tasks(sampling.length))
    layout, (first, count) = sampling.layout, get_task_range(sampling.length, chunk)
    for i in group.each(count):
        offset = len(layout.size) * image * sampling.length + first + i
        neighbours = _locate_neighbours(
            layout, load_point(group, sampling.points, offset, sampling.length, layout.size)
        )
        for plane in range(image * layout.channels, (image + 1) * layout.channels):
            value, _ = _interpolate_plane(layout, sampling.images[plane * layout.plane_size :], neighbours)
            group.store(sampling.values, plane * sampling.length + first + i, value)


@device_function
def backpropagate_images(group: WorkGroup, task: int, scratch: Array, work: ImageSamplingGradient) -> None:
    sampling, layout = work.sampling, work.sampling.layout
    image, member = divmod_index(task, work.groups)
    for chunk in range(member, count_tasks(sampling.length), work.groups):
        first, count = get_task_range(sampling.length, chunk)
        for i in group.each(count):
            offset = len(layout.size) * image * sampling.length + first + i
            point = load_point(group, sampling.points, offset, sampling.length, layout.size)
            neighbours = _locate_neighbours(layout, point)
            point_gradient = repeat_value(broadcast_like(point[0], F(0)), point)
            for plane in range(image * layout.channels, (image + 1) * layout.channels):
                start = plane * layout.plane_size
                _, derivatives = _interpolate_plane(layout, sampling.images[start:], neighbours)
                gradient = group.load(sampling.values, plane * sampling.length + first + i)
                point_gradient = add_points(point_gradient, scale_point(derivatives, gradient))
                if work.needs_image_gradient:
                    _scatter_to_plane(group, layout, work.images_gradient[start:], neighbours, gradient)
            store_point(group, work.points_gradient, offset, sampling.length, point_gradient)
