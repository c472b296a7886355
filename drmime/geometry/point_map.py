"""One direction of a transform, applied to points and to polylines."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.mapping import project_points

_MAX_SAMPLED_DEVIATION = 0.1
"""In output pixels. Between two samples the deviation can be twice as large; 0.25 is the documented bound."""
_SAMPLES_PER_CELL = 16
_MAX_INTERVALS_PER_EDGE = 1 << 14
_MAX_SAMPLES_PER_BATCH = 1 << 17
_MAX_BISECTIONS = 24

QUALITY_KEY = "aligned"


@dataclass(frozen=True)
class PointMap:
    transform_points: Callable[[np.ndarray], np.ndarray]
    """Maps (N, axes) pixels, with a pixel-centre origin."""
    sample_spacing: float = math.inf
    """The distance in input pixels at which edges are tested for curvature; infinite if lines stay straight."""
    output_pixel_size: float = 1.0
    """The shortest side of a pixel in output coordinates."""
    is_verified: Callable[[np.ndarray], np.ndarray] | None = None
    """Returns a boolean for each input point. If it is set, point files get the column or property `aligned`."""

    @classmethod
    def from_mapping(cls, mapping: AnyMapping, *, to_fixed: bool) -> Self:
        composite = CompositeTransform([mapping]).invert() if to_fixed else CompositeTransform([mapping])
        spacing = math.inf
        for matrix, stage in zip(composite.cumulative_matrices, composite.deformations, strict=False):
            # Convert the cell size to input coordinates by the smallest scale factor at the corners of the grid.
            deformation, inverse = stage.deformation, np.linalg.inv(matrix)
            corners = np.array(list(product(*np.reshape(deformation.box, (2, -1)).T)))[:, np.newaxis]
            neighbours = corners + np.eye(deformation.dimension)
            scales = np.linalg.svd(project_points(inverse, neighbours) - project_points(inverse, corners))[1]
            spacing = min(spacing, float(deformation.cell.min() / _SAMPLES_PER_CELL * scales.min()))
        return cls(composite.to_moving, spacing)

    def transform_polylines(self, vertices: np.ndarray, edge_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map (N, axes) `vertices`, and bisect each edge until it follows the curve that it is mapped to.

        An edge joins vertex `i` in `edge_starts` to vertex `i + 1`. Returns the output vertices in order and, for
        each, its fractional index into `vertices`: 3.5 is the midpoint of the edge from vertex 3 to vertex 4.
        """
        mapped = self.transform_points(vertices)
        all_mapped, all_indices = [mapped], [np.arange(len(vertices), dtype=np.float64)]
        if math.isinf(self.sample_spacing):
            return mapped, all_indices[0]
        ends = np.stack([edge_starts, edge_starts + 1], axis=1)
        edges, mapped_edges, edge_indices = vertices[ends], mapped[ends], ends.astype(np.float64)
        for _ in range(_MAX_BISECTIONS):
            if not len(edges) or not (is_curved := self._find_curved_edges(edges, mapped_edges)).any():
                break
            edges, mapped_edges, edge_indices = edges[is_curved], mapped_edges[is_curved], edge_indices[is_curved]
            midpoints = edges.mean(axis=1)
            all_mapped.append(self.transform_points(midpoints))
            all_indices.append(edge_indices.mean(axis=1))
            edges = _split_edges(edges, midpoints)
            mapped_edges = _split_edges(mapped_edges, all_mapped[-1])
            edge_indices = _split_edges(edge_indices, all_indices[-1])
        indices = np.concatenate(all_indices)
        order = np.argsort(indices, kind="stable")
        return np.concatenate(all_mapped)[order], indices[order]

    def _find_curved_edges(self, edges: np.ndarray, mapped_edges: np.ndarray) -> np.ndarray:
        """For (N, 2, axes) `edges`, return whether a sample's image is too far from the segment in `mapped_edges`."""
        lengths = np.linalg.norm(edges[:, 1] - edges[:, 0], axis=1)
        sample_counts = np.clip(np.ceil(lengths / self.sample_spacing), 2, _MAX_INTERVALS_PER_EDGE).astype(int) - 1
        batch_starts = np.flatnonzero(np.diff(np.cumsum(sample_counts) // _MAX_SAMPLES_PER_BATCH)) + 1
        batches = zip(*(np.split(array, batch_starts) for array in (edges, mapped_edges, sample_counts)), strict=True)
        deviations = np.concatenate([self._measure_deviations(*batch) for batch in batches])
        return deviations > _MAX_SAMPLED_DEVIATION * self.output_pixel_size

    def _measure_deviations(self, edges: np.ndarray, mapped_edges: np.ndarray, sample_counts: np.ndarray) -> np.ndarray:
        first_samples = np.cumsum(sample_counts) - sample_counts
        owners = np.repeat(np.arange(len(edges)), sample_counts)
        fractions = (np.arange(len(owners)) - first_samples[owners] + 1) / (sample_counts[owners] + 1)
        samples = edges[owners, 0] + fractions[:, np.newaxis] * (edges[:, 1] - edges[:, 0])[owners]
        offsets = self.transform_points(samples) - mapped_edges[owners, 0]
        chords = (mapped_edges[:, 1] - mapped_edges[:, 0])[owners]
        squared_lengths = np.maximum(np.einsum("ij,ij->i", chords, chords), np.finfo(np.float64).tiny)
        projections = np.clip(np.einsum("ij,ij->i", offsets, chords), 0, squared_lengths) / squared_lengths
        distances = np.linalg.norm(offsets - projections[:, np.newaxis] * chords, axis=1)
        return np.maximum.reduceat(distances, first_samples)


def _split_edges(edges: np.ndarray, midpoints: np.ndarray) -> np.ndarray:
    return np.concatenate([np.stack([edges[:, 0], midpoints], axis=1), np.stack([midpoints, edges[:, 1]], axis=1)])
