"""Launching flows of piecewise-affine velocity fields, reading images along them, and the gradients of both.

Points are in units of cells. Except in `transform_points`, arrays are flat and on the device.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.kernels import bilinear, transport
from drmime.kernels.flow import CellGrid, Grid, get_field_size
from drmime.kernels.lanes import Array, Kernel, pad_count
from drmime.kernels.tetrahedra import CubeGrid
from drmime.kernels.transport import Flow, count_tasks

_CPU_PARTIAL_SUM_COUNT = 16
"""A gradient is summed in about this many parts at any thread count, so that its bits do not depend on that."""


class Launcher(Protocol):
    """The subset of `Backend` that this module uses. The PyTorch layer has one whose arrays are tensors."""

    adds_atomically: bool

    def empty(self, count: int, dtype: Any) -> Array: ...

    def zeros(self, count: int, dtype: Any) -> Array: ...

    def run(self, launch: Launch, work: Any) -> None: ...


def make_grid(cells: Sequence[int], extended: bool = False) -> Grid:
    """The grid of unpadded fields with this many `cells` along x, y[, z]."""
    grid_type: Any = CellGrid if len(cells) == 2 else CubeGrid
    return grid_type(*cells, cells[0] + 1, extended)


def get_cell_counts(grid: Grid) -> tuple[int, ...]:
    """Along x, y[, z]."""
    return grid[:-2]


def pack_velocities(corners: np.ndarray, centres: np.ndarray | None) -> np.ndarray:
    """Velocities in kernel layout.

    In 2-D they are at (..., rows + 1, columns + 1, 2) `corners` and (..., rows, columns, 2) `centres`. In 3-D they are
    at (..., slices + 1, rows + 1, columns + 1, 3) `corners`, and `centres` is None.
    """
    if centres is None:
        return np.ascontiguousarray(np.moveaxis(corners, -1, -4))
    fields = np.zeros((*corners.shape[:-3], 2, 2, *corners.shape[-3:-1]), corners.dtype)
    fields[..., 0, :, :] = np.moveaxis(corners, -1, -3)
    fields[..., 1, :-1, :-1] = np.moveaxis(centres, -1, -3)
    return fields


def unpack_velocities(fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.moveaxis(fields[..., 0, :, :], -3, -1), np.moveaxis(fields[..., 1, :-1, :-1], -3, -1)


def pad_rows(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy whose last axis is zero-padded to a multiple of the vector length."""
    padded = np.zeros((*rows.shape[:-1], pad_count(rows.shape[-1])), dtype)
    padded[..., : rows.shape[-1]] = rows
    return padded


def download_rows(backend: Backend, array: Array, shape: tuple[int, ...]) -> np.ndarray:
    """Download padded rows, without their padding."""
    return backend.download(array).reshape(*shape[:-1], pad_count(shape[-1]))[..., : shape[-1]]


def transform_points(backend: Backend, fields: np.ndarray, points: np.ndarray, steps: int) -> np.ndarray:
    """Integrate (N, D) points through B packed fields for unit time, to (B, N, D), in the precision of the fields."""
    count, dimension = points.shape
    grid = make_grid([vertex_count - 1 for vertex_count in fields.shape[::-1][:dimension]])
    moved = launch_flow(backend, grid, backend.upload(fields), backend.upload(pad_rows(points.T, fields.dtype)), steps)
    return download_rows(backend, moved, (len(fields), dimension, count)).swapaxes(1, 2)


def _make_flow(grid: Grid, velocities: Array, points: Array, moved: Array, steps: int) -> tuple[int, Flow]:
    """Also returns the number of fields."""
    cells = get_cell_counts(grid)
    field_size = get_field_size(grid, cells)
    batch = len(velocities) // field_size
    set_size = len(moved) // max(batch, 1)
    stride = set_size if len(points) > set_size else 0
    return batch, Flow(grid, cells, field_size, velocities, points, stride, moved, set_size // len(cells), steps)


def launch_flow(
    backend: Launcher,
    grid: Grid,
    velocities: Array,
    points: Array,
    steps: int,
    kernel: Kernel = transport.integrate_points,
    *,
    shares_points: bool = True,
) -> Array:
    """The points after unit time in each field. There is one set if `shares_points`, and else one for each field."""
    repeats = len(velocities) // get_field_size(grid, get_cell_counts(grid)) if shares_points else 1
    batch, flow = _make_flow(grid, velocities, points, backend.empty(repeats * len(points), points.dtype), steps)
    backend.run(Launch(kernel, batch * count_tasks(flow.length)), flow)
    return flow.moved


def backpropagate_flow(
    backend: Launcher, grid: Grid, velocities: Array, points: Array, steps: int, gradient: Array
) -> tuple[Array, int]:
    """Replace the `gradient` at the result of `launch_flow` by that at each field's starting points, in place.

    Returns the gradient at the velocities as concatenated partial sums, and their count.
    """
    batch, flow = _make_flow(grid, velocities, points, gradient, steps)
    groups = count_tasks(flow.length)
    if not backend.adds_atomically:
        groups = min(groups, -(-_CPU_PARTIAL_SUM_COUNT // max(batch, 1)))
    copies = 1 if backend.adds_atomically else groups
    sums = backend.zeros(copies * len(velocities), points.dtype)
    scratch = transport.get_trajectory_size(len(flow.cells)) * points.dtype.itemsize // 4
    backend.run(
        Launch(transport.backpropagate_points, batch * groups, scratch),
        transport.FlowGradient(flow, sums, copies, groups),
    )
    return sums, copies


def sample_images(backend: Launcher, layout: bilinear.ImageLayout, images: Array, points: Array) -> Array:
    """Every channel of each image at that image's set of points."""
    values = backend.empty(len(points) // len(layout.size) * layout.channels, images.dtype)
    batch, sampling = _make_sampling(layout, images, points, values)
    backend.run(Launch(bilinear.read_images, batch * count_tasks(sampling.length)), sampling)
    return values


def backpropagate_sampling(
    backend: Launcher,
    layout: bilinear.ImageLayout,
    images: Array,
    points: Array,
    gradient: Array,
    needs_image_gradient: bool = True,
) -> tuple[Array, Array]:
    """The gradients of the images (empty unless requested) and points, given that of `sample_images`."""
    batch, sampling = _make_sampling(layout, images, points, gradient)
    groups = count_tasks(sampling.length) if backend.adds_atomically or not needs_image_gradient else 1
    images_gradient = backend.zeros(len(images) * needs_image_gradient, images.dtype)
    work = bilinear.ImageSamplingGradient(
        sampling, backend.empty(len(points), images.dtype), images_gradient, needs_image_gradient, groups
    )
    backend.run(Launch(bilinear.backpropagate_images, batch * groups), work)
    return images_gradient, work.points_gradient


def _make_sampling(
    layout: bilinear.ImageLayout, images: Array, points: Array, values: Array
) -> tuple[int, bilinear.ImageSampling]:
    batch = len(images) // (layout.channels * layout.plane_size)
    return batch, bilinear.ImageSampling(
        layout, images, points, values, len(points) // (len(layout.size) * max(batch, 1))
    )
