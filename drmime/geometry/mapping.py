"""The map between two images' coordinates: a deformation of the fixed frame, then a matrix."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

_MIN_POINTS_FOR_THREADS = 4096
_POINTS_PER_BLOCK = 1 << 17
"""Bounds the temporary arrays of `Deformation.apply`."""
_MAX_DISCONTINUITY = 0.002
"""In pixels."""
_MAX_SPATIAL_DISCONTINUITY = 0.0005
"""In voxels. A 3-D trajectory crosses more faces, and a volume's map composes several flows."""


@dataclass(frozen=True)
class Deformation:
    """A CPAB velocity field in fixed pixels, given at the vertices of a grid of cells.

    A 2-D cell is cut into four triangles at its centre, and a 3-D cell into the six tetrahedra that share its main
    diagonal. Outside the box the velocity is that of the nearest point of the box, so the flow is a diffeomorphism of
    the whole plane or space. The arrays must not be modified.
    """

    box: tuple[float, ...]
    """The grid's lowest x, y[, z], then its highest."""
    corners: np.ndarray
    """(rows + 1, columns + 1, 2) or (slices + 1, rows + 1, columns + 1, 3) velocities, as x, y[, z]."""
    centres: np.ndarray | Any
    """(rows, columns, 2) velocities, or None in 3-D."""
    steps: int
    """Kernels take all the steps within one tetrahedron at once (`kernels.flow.integrate_flow`), so in 3-D the cost
    follows the number of faces that a point crosses, not `steps`."""

    @classmethod
    def from_cells(cls, box: tuple[float, ...], corners: np.ndarray, centres: np.ndarray | None) -> Self:
        """From velocities in cells, with enough steps that discontinuities at the cells' faces are negligible.

        A step that crosses a face is off by about `change of slope * speed / (2 * steps^2)`.
        """
        cell = _get_cell_size(box, corners)
        if centres is None:
            return cls(box, corners * cell, None, _choose_spatial_steps(corners, cell))
        return cls(box, corners * cell, centres * cell, _choose_planar_steps(corners, cell))

    @property
    def dimension(self) -> int:
        return len(self.box) // 2

    @property
    def cell(self) -> np.ndarray:
        """A cell's size along x, y[, z]."""
        return _get_cell_size(self.box, self.corners)

    def pack_velocities(self) -> np.ndarray:
        """The field in cells, as kernels read it: (2, 2, rows + 1, columns + 1) or (3, slices + 1, rows + 1,
        columns + 1). It is cached and read-only."""
        return self._packed_velocities

    @cached_property
    def _packed_velocities(self) -> np.ndarray:
        from drmime.cpab.integration import pack_velocities

        packed = pack_velocities(self.corners / self.cell, None if self.centres is None else self.centres / self.cell)
        packed.flags.writeable = False
        return packed

    def negate(self) -> Self:
        """The inverse, except for the small discontinuities where a step crosses a face."""
        return replace(self, corners=-self.corners, centres=None if self.centres is None else -self.centres)

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Move (..., dimension) points along the flow."""
        return self._integrate_points(self.pack_velocities(), points)

    def apply_inverse(self, points: np.ndarray) -> np.ndarray:
        """In 2-D, one correction removes the negated field's discontinuities. In 3-D, `steps` makes them negligible."""
        estimate = self._integrate_points(self._negated_velocities, points)
        if self.dimension == 3:
            return estimate
        return 2 * estimate - self._integrate_points(self._negated_velocities, self.apply(estimate))

    @cached_property
    def _negated_velocities(self) -> np.ndarray:
        return -self.pack_velocities()

    def _integrate_points(self, field: np.ndarray, points: np.ndarray) -> np.ndarray:
        from drmime.backends import select_backend
        from drmime.cpab.integration import transform_points

        flat = points.reshape(-1, self.dimension)
        origin, cell = np.reshape(self.box[: self.dimension], (-1, 1)), self.cell[:, np.newaxis]
        # Always on the CPU and in float64: a point must map alike wherever the transform is opened.
        backend = select_backend("cpu", threads=None if len(flat) >= _MIN_POINTS_FOR_THREADS else 1)
        moved = np.empty(flat.shape)
        for first in range(0, len(flat), _POINTS_PER_BLOCK):
            block = slice(first, first + _POINTS_PER_BLOCK)
            rows = np.ascontiguousarray(flat[block].T)
            start = (rows - origin) / cell
            end = transform_points(backend, field[np.newaxis], start.T, self.steps)[0].T
            moved[block] = (rows + (end - start) * cell).T
        return moved.reshape(points.shape)

    def compute_jacobian_determinants(self, points: np.ndarray) -> np.ndarray:
        """Central differences over one pixel at (N, dimension) points."""
        offsets = 0.5 * np.eye(self.dimension)[:, np.newaxis]
        after, before = self.apply(points + np.stack([offsets, -offsets]))
        return np.linalg.det(np.moveaxis(after - before, 0, -1))


def _get_cell_size(box: tuple[float, ...], corners: np.ndarray) -> np.ndarray:
    low, high = np.reshape(box, (2, -1))
    return (high - low) / np.subtract(corners.shape[-2::-1], 1)


def _choose_planar_steps(corners: np.ndarray, cell: np.ndarray) -> int:
    """`corners` are in cells."""
    slope_changes = np.zeros(corners.shape[:2])
    slope_changes[1:-1] = np.abs(np.diff(corners, 2, 0)).max(axis=2)
    slope_changes[:, 1:-1] = np.maximum(slope_changes[:, 1:-1], np.abs(np.diff(corners, 2, 1)).max(axis=2))
    slopes = [np.abs(np.diff(corners, 1, axis)).max(axis=2) for axis in (0, 1)]
    # The field is constant outside the grid, so at its edge the slope changes by its whole value.
    slope_changes[[0, -1]], slope_changes[:, [0, -1]] = slopes[0][[0, -1]], slopes[1][:, [0, -1]]
    discontinuity = (slope_changes * np.abs(corners * cell).max(axis=2)).max() / 2
    steps = max(math.sqrt(discontinuity / _MAX_DISCONTINUITY), 8 * max(slope.max() for slope in slopes), 4)
    return math.ceil(steps)


def _choose_spatial_steps(corners: np.ndarray, cell: np.ndarray) -> int:
    """`corners` are in cells. Further steps cost little in 3-D, so the steepest slope stands for every change."""
    slope = max(np.abs(np.diff(corners, 1, axis)).max() for axis in range(3))
    discontinuity = slope * np.abs(corners).max() * cell.max() / 2
    return math.ceil(max(math.sqrt(discontinuity / _MAX_SPATIAL_DISCONTINUITY), 8 * slope, 4))


@dataclass(frozen=True)
class Mapping:
    """Fixed to moving is `matrix` (homogeneous) after the flow of `deformation`."""

    matrix: np.ndarray
    deformation: Deformation | None = None

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def to_moving(self, points: np.ndarray) -> np.ndarray:
        points = np.asarray(points, np.float64)
        return project_points(self.matrix, self.deformation.apply(points) if self.deformation else points)

    def to_fixed(self, points: np.ndarray) -> np.ndarray:
        points = project_points(np.linalg.inv(self.matrix), np.asarray(points, np.float64))
        return self.deformation.apply_inverse(points) if self.deformation else points

    def jacobian(self, points: np.ndarray) -> np.ndarray:
        """The factor by which the deformation alone scales areas or volumes at (N, dimension) fixed points."""
        return self.deformation.compute_jacobian_determinants(points) if self.deformation else np.ones(len(points))


def make_translation(offset: np.ndarray | tuple[float, ...]) -> np.ndarray:
    matrix = np.eye(len(offset) + 1)
    matrix[:-1, -1] = offset
    return matrix


def project_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a homogeneous (D + 1, D + 1) matrix to (..., D) points."""
    # Not a matrix product: BLAS would round differently from one machine to the next.
    first, *others = (points[..., axis] for axis in range(len(matrix) - 1))
    *coordinates, weight = (sum(map(operator.mul, row[1:], others), row[0] * first) + row[-1] for row in matrix)
    return np.stack([coordinate / weight for coordinate in coordinates], axis=-1)
