"""CPAB transformations of the unit square and cube: flows of continuous piecewise-affine velocity fields."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from drmime.backends import Backend, select_backend
from drmime.cpab import integration
from drmime.cpab.basis import build_basis
from drmime.errors import ArgumentError
from drmime.kernels.bilinear import ImageLayout
from drmime.kernels.lanes import Array
from drmime.kernels.transport import read_velocities

Boundary = Literal["free", "zero", "extended"]
Padding = Literal["zeros", "border"]

MAX_STEPS = 1_000_000
_MAX_CELLS_PER_SIDE = 512
_MAX_CELLS_VOLUME_PRESERVING = 32 * 32
"""That basis is dense, and its construction is cubic in the cell count."""
_MAX_SPATIAL_CELLS = 128**3
_MAX_COUPLED_SPATIAL_CORNERS = 11**3
"""In 3-D, the basis is dense with an extended boundary too, and its size follows the corner count."""
_MAX_PIXELS = 2**31 - 1
_AXIS_NAMES = "slices", "rows", "columns"


class _DeviceArguments(NamedTuple):
    """Fields and one set of points on a device, in units of cells."""

    backend: Backend
    dtype: np.dtype
    batch: int
    velocities: Array
    points: Array


class CPAB:
    """A space of continuous piecewise-affine velocity fields on the unit square or cube, and their flows.

    Points are (x, y) or (x, y, z). A field is a vector `theta` of `dim` parameters, and zero gives the identity.
    Results are float64 if any argument needs it, and otherwise float32. On a GPU they are always float32.

    Parameters
    ----------
    columns, rows : int
        Number of cells along x and y, from 1 to 512. A 2-D cell has four triangles.
    boundary : {"free", "zero", "extended"}
        With "free", the velocity outside the square is that at the nearest edge. "zero" also allows no flow across
        the edge. "extended" continues each edge triangle's affine field to infinity.
    volume_preserving : bool
        Whether the fields have zero divergence. In 2-D it requires ``columns * rows <= 1024``.
    slices : int, optional
        Number of cells along z, which makes the space 3-D. A cell has the six tetrahedra that share its main diagonal.
        The limit is 128^3 cells, or 11^3 corners with `volume_preserving` or the boundary "extended".

    Attributes
    ----------
    dim : int
        Length of `theta`.
    cells : tuple of int
        Number of cells along x, y[, z].

    References
    ----------
    Detlefsen, Freifeld and Hauberg, "Deep Diffeomorphic Transformer Networks", CVPR 2018.

    Examples
    --------
    >>> space = CPAB(4, 4)
    >>> space.transform([[0.25, 0.5]], np.zeros(space.dim))
    array([[0.25, 0.5 ]])
    >>> CPAB(4, 4, slices=2).dim
    225
    """

    def __init__(
        self,
        columns: int,
        rows: int,
        boundary: Boundary = "free",
        volume_preserving: bool = False,
        *,
        slices: int | None = None,
    ) -> None:
        self.cells = check_cells(columns, rows, slices)
        self.columns, self.rows = self.cells[:2]
        self.slices = None if slices is None else self.cells[2]
        self.boundary = check_choice("boundary", boundary, Boundary)
        self.volume_preserving = bool(volume_preserving)
        self._check_basis_size()
        self.basis = build_basis(self.cells, boundary, self.volume_preserving)
        self.dim = self.basis.dim
        self.grid = integration.make_grid(self.cells, boundary == "extended")

    def __repr__(self) -> str:
        options = f"boundary={self.boundary!r}, volume_preserving={self.volume_preserving}"
        return f"CPAB({self.columns}, {self.rows}, {options}{f', slices={self.slices}' if self.slices else ''})"

    def velocity(self, points: ArrayLike, theta: ArrayLike, *, device: str | Backend = "cpu") -> np.ndarray:
        """The field at (N, D) points: (N, D) for a (dim,) `theta`, and (B, N, D) for a (B, dim) one."""
        return self._launch_at_points(points, theta, 1, device, read_velocities)

    def transform(
        self, points: ArrayLike, theta: ArrayLike, steps: int = 50, device: str | Backend = "cpu"
    ) -> np.ndarray:
        """Where (N, D) points flow in unit time, shaped as by `velocity`. `-theta` takes them nearly back."""
        return self._launch_at_points(points, theta, check_count("`steps`", steps, MAX_STEPS), device)

    def transform_gradient(
        self, points: ArrayLike, theta: ArrayLike, gradient: ArrayLike, steps: int = 50, device: str | Backend = "cpu"
    ) -> tuple[np.ndarray, np.ndarray]:
        """From a loss's `gradient` at the result of `transform`, its gradients at `points` and at `theta`."""
        points, theta, gradient = (
            _as_real_array("points", points),
            _as_real_array("theta", theta),
            _as_real_array("gradient", gradient),
        )
        check_shape("gradient", gradient.shape, self.get_transformed_shape(points.shape, theta.shape))
        arguments = self._upload_arguments(points * self._cells, theta, device, points.dtype)
        in_cells = np.swapaxes(gradient / self._cells, -1, -2)
        points_gradient = arguments.backend.upload(integration.pad_rows(in_cells, arguments.dtype))
        theta_gradient = self._backpropagate_to_theta(arguments, steps, points_gradient).reshape(theta.shape)
        rows = integration.download_rows(arguments.backend, points_gradient, (arguments.batch, *points.shape[::-1]))
        return rows.sum(0).T * self._cells, theta_gradient

    def warp(
        self,
        images: ArrayLike,
        theta: ArrayLike,
        size: tuple[int, ...] | None = None,
        *,
        steps: int = 50,
        padding: Padding = "zeros",
        device: str | Backend = "cpu",
    ) -> np.ndarray:
        """(B, channels, [slices,] rows, columns) images, each interpolated where its `theta` takes the output's pixels.

        Interpolation is bilinear or trilinear. The unit square or cube spans the outer edges of both images. `size` is
        the output's ([slices,] rows, columns), by default the input's.
        """
        images, theta = _as_real_array("images", images), _as_real_array("theta", theta)
        layout, shape = self.get_warp_layout(images.shape, theta.shape, size, padding)
        arguments, device_images, moved = self._transform_pixels(images, theta, shape, steps, device)
        values = integration.sample_images(arguments.backend, layout, device_images, moved)
        return integration.download_rows(arguments.backend, values, (*shape[:2], math.prod(shape[2:]))).reshape(shape)

    def warp_gradient(
        self,
        images: ArrayLike,
        theta: ArrayLike,
        gradient: ArrayLike,
        *,
        steps: int = 50,
        padding: Padding = "zeros",
        device: str | Backend = "cpu",
    ) -> tuple[np.ndarray, np.ndarray]:
        """From a loss's `gradient` at the result of `warp`, its gradients at `images` and at `theta`."""
        images, theta, gradient = (
            _as_real_array("images", images),
            _as_real_array("theta", theta),
            _as_real_array("gradient", gradient),
        )
        check_shape("gradient", gradient.shape, (*images.shape[:2], *_AXIS_NAMES[-len(self.cells) :]))
        layout, shape = self.get_warp_layout(images.shape, theta.shape, gradient.shape[2:], padding)
        arguments, device_images, moved = self._transform_pixels(images, theta, shape, steps, device)
        values_gradient = arguments.backend.upload(
            integration.pad_rows(gradient.reshape(*shape[:2], math.prod(shape[2:])), arguments.dtype)
        )
        images_gradient, moved_gradient = integration.backpropagate_sampling(
            arguments.backend, layout, device_images, moved, values_gradient
        )
        return arguments.backend.download(images_gradient).reshape(images.shape), self._backpropagate_to_theta(
            arguments, steps, moved_gradient
        )

    def get_transformed_shape(self, points: Sequence[int], theta: Sequence[int]) -> tuple[int, ...]:
        """Check the shapes of points and parameters, and return that of the transformed points."""
        check_shape("points", points, ("N", len(self.cells)))
        check_shape("theta", theta, ("B", self.dim) if len(theta) > 1 else (self.dim,))
        return *theta[:-1], *points

    def check_warp_shapes(self, images: Sequence[int], theta: Sequence[int]) -> None:
        check_shape("images", images, ("B", "channels", *_AXIS_NAMES[-len(self.cells) :]))
        check_shape("theta", theta, (images[0], self.dim))

    def get_warp_layout(
        self, images: Sequence[int], theta: Sequence[int], size: Sequence[int] | None, padding: Padding
    ) -> tuple[ImageLayout, tuple[int, ...]]:
        """Check the shapes of images and parameters; return the kernels' image layout and the output's shape."""
        self.check_warp_shapes(images, theta)
        batch, channels, *input_size = images
        check_count("the channel count of `images`", channels, _MAX_PIXELS)
        pixel_count = check_count("the pixel count of `images`", math.prod(input_size), _MAX_PIXELS)
        border = check_choice("padding", padding, Padding) == "border"
        shape = batch, channels, *(input_size if size is None else check_size(size, len(self.cells)))
        return ImageLayout(channels, pixel_count, tuple(input_size[::-1]), self.cells, border), shape

    def make_pixel_centres(self, *size: int) -> np.ndarray:
        """The pixels of an image of `size` ([slices,] rows, columns) as (N, D) points in cells, in memory order."""
        axes = [(np.arange(side) + 0.5) * count / side for side, count in zip(size, self.cells[::-1], strict=True)]
        return np.stack(np.meshgrid(*axes, indexing="ij", copy=False)[::-1]).reshape(len(axes), -1).T

    @property
    def _cells(self) -> np.ndarray:
        return np.array(self.cells, np.float32)

    def _check_basis_size(self) -> None:
        cell_count = math.prod(self.cells)
        if self.slices is None:
            if self.volume_preserving:
                check_count("`columns` * `rows` with `volume_preserving`", cell_count, _MAX_CELLS_VOLUME_PRESERVING)
        elif self.volume_preserving or self.boundary == "extended":
            name = "(`columns` + 1) * (`rows` + 1) * (`slices` + 1) with `volume_preserving` or the boundary 'extended'"
            check_count(name, math.prod(count + 1 for count in self.cells), _MAX_COUPLED_SPATIAL_CORNERS)
        else:
            check_count("`columns` * `rows` * `slices`", cell_count, _MAX_SPATIAL_CELLS)

    def _upload_arguments(
        self, points: np.ndarray, theta: np.ndarray, device: str | Backend, precision: np.dtype
    ) -> _DeviceArguments:
        backend = select_backend(device)
        dtype = np.result_type(precision, theta, np.float32)
        dtype = np.dtype(np.float64 if backend.name == "cpu" and dtype.itemsize > 4 else np.float32)
        velocities = self.basis.fields(np.atleast_2d(theta).astype(dtype))
        rows = integration.pad_rows(points.T, dtype)
        return _DeviceArguments(backend, dtype, len(velocities), backend.upload(velocities), backend.upload(rows))

    def _launch_at_points(
        self, points: ArrayLike, theta: ArrayLike, steps: int, device: str | Backend, *kernel: Any
    ) -> np.ndarray:
        points, theta = _as_real_array("points", points), _as_real_array("theta", theta)
        shape = self.get_transformed_shape(points.shape, theta.shape)
        arguments = self._upload_arguments(points * self._cells, theta, device, points.dtype)
        result = integration.launch_flow(
            arguments.backend, self.grid, arguments.velocities, arguments.points, steps, *kernel
        )
        rows = integration.download_rows(arguments.backend, result, (arguments.batch, *points.shape[::-1]))
        return np.divide(rows.swapaxes(1, 2), self._cells, order="C").reshape(shape)

    def _transform_pixels(
        self, images: np.ndarray, theta: np.ndarray, shape: Sequence[int], steps: int, device: str | Backend
    ) -> tuple[_DeviceArguments, Array, Array]:
        """Also returns the images on the device, and the moved pixel centres."""
        arguments = self._upload_arguments(self.make_pixel_centres(*shape[2:]), theta, device, images.dtype)
        steps = check_count("`steps`", steps, MAX_STEPS)
        moved = integration.launch_flow(arguments.backend, self.grid, arguments.velocities, arguments.points, steps)
        return arguments, arguments.backend.upload(images.astype(arguments.dtype, copy=False)), moved

    def _backpropagate_to_theta(self, arguments: _DeviceArguments, steps: int, gradient: Array) -> np.ndarray:
        steps = check_count("`steps`", steps, MAX_STEPS)
        sums, copies = integration.backpropagate_flow(
            arguments.backend, self.grid, arguments.velocities, arguments.points, steps, gradient
        )
        fields_gradient = arguments.backend.download(sums).reshape(copies, arguments.batch, self.basis.size).sum(axis=0)
        return self.basis.gradient(fields_gradient)


def _as_real_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ArgumentError(f"`{name}` must be an array of real numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"`{name}` must be an array of real numbers, not of {array.dtype}")
    return array


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int | str]) -> None:
    """A name in `expected` stands for any length."""
    if len(shape) != len(expected) or any(
        not isinstance(b, str) and a != b for a, b in zip(shape, expected, strict=True)
    ):
        description = str(tuple(expected)).replace("'", "")
        raise ArgumentError(f"`{name}` must have shape {description}, not {tuple(shape)}")


def check_count(name: str, value: Any, maximum: int) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise ArgumentError(f"{name} must be an integer from 1 to {maximum}, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise ArgumentError(f"`{name}` must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}")
    return value


def check_cells(columns: Any, rows: Any, slices: Any) -> tuple[int, ...]:
    """The cell count along x, y[, z]."""
    counts = {"columns": columns, "rows": rows} | ({} if slices is None else {"slices": slices})
    return tuple(check_count(f"`{name}`", count, _MAX_CELLS_PER_SIDE) for name, count in counts.items())


def check_size(size: Any, dimension: int) -> tuple[int, ...]:
    if np.shape(size) != (dimension,):
        raise ArgumentError(f"`size` must be ({', '.join(_AXIS_NAMES[-dimension:])}), not {size!r}")
    sides = tuple(check_count("each element of `size`", side, _MAX_PIXELS) for side in size)
    check_count("the pixel count of `size`", math.prod(sides), _MAX_PIXELS)
    return sides
