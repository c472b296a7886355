"""Where in the fixed image a registration was verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmime.geometry.composite import AnyMapping

Window = tuple[Any, ...]
"""Four or six floats. Typed loosely so that 2-D code can use it as a 4-tuple."""

_RESAMPLED_SIDE_RANGES = {2: (256, 1024), 3: (48, 64)}
"""The minimum and maximum cell count along an axis of a resampled map, by dimension."""
_OUTLINE_CELL_COUNTS = {2: 32, 3: 12}
_MAX_UNREPORTED_FAILED_FRACTION = 0.05
_RESAMPLED_CELLS_PER_CELL = 4
_BOUNDARY_TOLERANCE = 1e-6
"""In cells. A cell that only touches another does not overlap it."""


class Quality(IntEnum):
    NO_CONTENT = 0
    FAILED = 1
    VERIFIED = 2


@dataclass(frozen=True, eq=False)
class QualityMap:
    """A `Quality` for each cell of a regular grid over part of the fixed image.

    Attributes
    ----------
    window
        The lower edge along x, y[, z] and then the upper edges, in fixed pixel coordinates. A whole image starts at
        -0.5.
    labels
        ([slices,] rows, columns) uint8 values of `Quality`.
    """

    window: Window
    labels: np.ndarray

    @property
    def failed_fraction(self) -> float:
        """The failed cells as a fraction of those that are failed or verified; 0 if there are none."""
        return float(np.sum(self.labels == Quality.FAILED) / max(np.sum(self.labels != Quality.NO_CONTENT), 1))

    @property
    def has_failed_area(self) -> bool:
        """Whether enough cells failed for the summary and the report to draw attention to them."""
        return self.failed_fraction > _MAX_UNREPORTED_FAILED_FRACTION

    def get_labels(self, fixed_xy: ArrayLike) -> np.ndarray:
        """Return the label at each of (..., dimension) points: `NO_CONTENT` outside `window`."""
        points = np.asarray(fixed_xy, np.float64)
        cells = np.floor(self._to_cells(points if points.size else points.reshape(0, self.labels.ndim)))
        is_inside = ((cells >= 0) & (cells < self.labels.shape[::-1])).all(axis=-1)
        indices = np.where(is_inside[..., np.newaxis], cells, 0).astype(np.intp)
        return np.where(is_inside, self.labels[_to_array_index(indices)], Quality.NO_CONTENT).astype(np.uint8)

    def get_lattice_labels(self, coordinates: Sequence[np.ndarray]) -> np.ndarray:
        """Like `get_labels` for every combination of `coordinates` along x, y[, z]. The result has x last."""
        low, high = np.reshape(self.window, (2, -1))
        axes = zip(coordinates, low, high, self.labels.shape[::-1], strict=True)
        cells = [
            np.floor((values - start) / (end - start) * count).clip(-1, count) for values, start, end, count in axes
        ]
        labels = np.pad(self.labels, 1, constant_values=Quality.NO_CONTENT)
        for axis, indices in enumerate(cells[::-1]):
            labels = labels.take(indices.astype(np.intp) + 1, axis=axis)
        return labels

    def project_to_moving(self, mapping: AnyMapping, moving_size: tuple[int, ...]) -> "QualityMap":
        """Return this map in the moving image's coordinates."""
        dimension = self.labels.ndim
        low, high = np.full(dimension, -0.5), np.subtract(moving_size, 0.5)
        outline = _make_cell_corners(self.window, (_OUTLINE_CELL_COUNTS[dimension],) * dimension).reshape(-1, dimension)
        with np.errstate(all="ignore"):
            mapped = np.nan_to_num(mapping.to_moving(outline)).clip(low, high)
        if np.ptp(mapped, axis=0).all():
            low, high = mapped.min(axis=0), mapped.max(axis=0)
        window = (*low.tolist(), *high.tolist())
        side = int(np.clip(_RESAMPLED_CELLS_PER_CELL * max(self.labels.shape), *_RESAMPLED_SIDE_RANGES[dimension]))
        with np.errstate(all="ignore"):
            corners = mapping.to_fixed(_make_cell_corners(window, (side,) * dimension))
        return QualityMap(window, self._find_lowest_labels(corners))

    def intersect(self, other: "QualityMap", mapping: AnyMapping) -> "QualityMap":
        """Return the lower label of the two maps. `other` is in the moving coordinates of `mapping`."""
        labels, (min_side, _) = self.labels, _RESAMPLED_SIDE_RANGES[self.labels.ndim]
        for axis, side in enumerate(self.labels.shape):
            labels = labels.repeat(-(-min_side // side), axis=axis)
        with np.errstate(all="ignore"):
            corners = mapping.to_moving(_make_cell_corners(self.window, labels.shape))
        return QualityMap(self.window, np.minimum(labels, other._find_lowest_labels(corners)))

    def _to_cells(self, points: np.ndarray) -> np.ndarray:
        low, high = np.reshape(self.window, (2, -1))
        return (points - low) / (high - low) * self.labels.shape[::-1]

    def _find_lowest_labels(self, corners: np.ndarray) -> np.ndarray:
        """The lowest label in the bounding box of each cell of a mesh with (..., columns + 1, dimension) `corners`.

        So resampling can shrink a verified region, but not extend it.
        """
        dimension, limits = self.labels.ndim, np.array(self.labels.shape[::-1])
        cells = np.nan_to_num(self._to_cells(corners), nan=-1).clip(-1, limits + 1)
        vertices = np.stack([cells[index] for index in product((slice(-1), slice(1, None)), repeat=dimension)])
        low = np.floor(vertices.min(axis=0) + _BOUNDARY_TOLERANCE).astype(np.intp)
        high = np.maximum(np.ceil(vertices.max(axis=0) - _BOUNDARY_TOLERANCE).astype(np.intp), low + 1)
        cell_counts = (high - low).prod(axis=-1)
        low, high = low.clip(0, limits), high.clip(0, limits)
        labels = np.zeros(cell_counts.shape, np.uint8)
        for quality in (Quality.FAILED, Quality.VERIFIED):
            sums = np.pad(self.labels >= quality, (1, 0)).astype(np.intp)
            for axis in range(dimension):
                sums = sums.cumsum(axis=axis)
            # Inclusion-exclusion over the corners of each box in the summed-area table.
            counts = sum(
                (-1) ** sum(is_low) * sums[_to_array_index(np.where(is_low, low, high))]
                for is_low in product((False, True), repeat=dimension)
            )
            labels[counts == cell_counts] = quality
        return labels


def _to_array_index(cells: np.ndarray) -> tuple[np.ndarray, ...]:
    """From (..., dimension) integers with x first to an index with x last."""
    return tuple(np.moveaxis(cells, -1, 0)[::-1])


def _make_cell_corners(window: Window, shape: tuple[int, ...]) -> np.ndarray:
    edges = np.reshape(window, (2, -1)).T[::-1]
    axes = [np.linspace(low, high, count + 1) for (low, high), count in zip(edges, shape, strict=True)]
    return np.stack(np.meshgrid(*axes, indexing="ij")[::-1], axis=-1)
