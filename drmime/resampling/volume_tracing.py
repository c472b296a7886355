"""The input position of each output voxel of a warp.

Here a `CompositeTransform`'s `to_moving` goes from output voxels to input voxels.
"""

import math

import numpy as np

from drmime.backends import select_backend
from drmime.backends.base import Backend, Launch
from drmime.cpab.integration import transform_points
from drmime.geometry.composite import CompositeTransform, DeformationStage
from drmime.geometry.mapping import Deformation, make_translation
from drmime.kernels.lanes import LANES, F, pad_count
from drmime.kernels.volume_trace import VolumeLattice, VolumeTrace, get_volume_trace_scratch_size, trace_volume_row

_MAX_SPACING = 16
_MIN_NODES_PER_CELL = 1
"""In the coarsest lattice, so that no cell's curvature lies undetected between nodes."""
_STEP_TOLERANCE = 0.05
"""In input voxels, for each deformation."""
_PROBE_COUNT = 4096


class VolumeTracer:
    """Evaluates `mapping` at every voxel of a block, on a device."""

    def __init__(self, mapping: CompositeTransform, backend: Backend, step_counts: list[int] | None = None) -> None:
        """`step_counts` is that of `choose_step_counts`, which does not depend on the first matrix of `mapping`."""
        self._stage_count = len(mapping.deformations)
        self._stages = backend.upload(_pack_stages(mapping, step_counts or choose_step_counts(mapping)))
        self._spacings = _choose_spacings(mapping)
        # Completes the upload, so that other threads may use it.
        backend.download(backend.zeros(1, F))

    def trace(self, low: np.ndarray, high: np.ndarray, backend: Backend) -> VolumeLattice:
        """The positions of the output voxels from `low` up to, but excluding, `high`; both are x, y, z."""
        ranges = [(low, high - 1, self._spacings[0])]
        for spacing in self._spacings[1:]:
            first, last, finer = ranges[-1]
            halves = (spacing > finer).astype(int)
            ranges.append(((first >> halves) - halves, (last + halves >> halves) + halves, spacing))
        coarse = VolumeLattice(backend.empty(0, F), 0, (0, 0, 0), (0, 0, 0), (0, 0, 0))
        for first, last, spacing in reversed(ranges):
            counts, origin, steps = (tuple(values.tolist()) for values in (last - first + 1, first, spacing))
            pitch, row_count = pad_count(counts[0]) + LANES, counts[1] * counts[2]
            fine = VolumeLattice(backend.empty(3 * row_count * pitch, F), pitch, counts, origin, steps)
            trace = VolumeTrace(self._stages, self._stage_count, coarse, fine)
            backend.run(Launch(trace_volume_row, row_count, get_volume_trace_scratch_size(trace)), trace)
            coarse = fine
        return coarse


def download_positions(lattice: VolumeLattice, backend: Backend) -> np.ndarray:
    """(slices, rows, columns, 3) positions as x, y, z."""
    columns, rows, slices = lattice.counts
    return backend.download(lattice.nodes).reshape(slices, rows, 3, -1)[..., :columns].swapaxes(2, 3)


def compute_position_bounds(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and maximum x, y and z of `download_positions`. The map never folds, so they lie on its faces."""
    faces = (positions[(slice(None),) * axis + (end,)].reshape(-1, 3).T for axis in range(3) for end in (0, -1))
    coordinates = np.nan_to_num(np.concatenate(list(faces), axis=1).astype(np.float64, order="C"))
    return coordinates.min(axis=1), coordinates.max(axis=1)


def _make_cell_matrix(deformation: Deformation) -> np.ndarray:
    """From the deformation's cells to its voxels."""
    return make_translation(deformation.box[:3]) @ np.diag([*deformation.cell, 1])


def choose_step_counts(mapping: CompositeTransform, tolerance: float = _STEP_TOLERANCE) -> list[int]:
    """For each deformation, the fewest steps that keep its probes within `tolerance` input voxels."""
    step_counts = []
    for stage, matrix in zip(mapping.deformations, mapping.cumulative_matrices, strict=False):
        to_input = mapping.matrix @ np.linalg.inv(matrix) @ _make_cell_matrix(stage.deformation)
        step_counts.append(_choose_step_count(stage, to_input[:3, :3] / tolerance))
    return step_counts


def _pack_stages(mapping: CompositeTransform, step_counts: list[int]) -> np.ndarray:
    """Return `VolumeTrace.stages`."""
    frames = [np.eye(4), *(_make_cell_matrix(stage.deformation) for stage in mapping.deformations), np.eye(4)]
    first_matrix, *matrices = (
        np.linalg.solve(target, matrix @ source) / matrix[3, 3]
        for matrix, source, target in zip(mapping.matrices, frames, frames[1:], strict=False)
    )
    parts = [first_matrix[:3].ravel()]
    for stage, matrix, steps in zip(mapping.deformations, matrices, step_counts, strict=True):
        velocities = stage.deformation.pack_velocities()
        cell_counts = np.subtract(velocities.shape[:0:-1], 1)
        header = *cell_counts, steps, (-1 if stage.inverted else 1) / steps, *matrix[:3].flat
        parts += np.array(header), velocities.ravel()
    return np.concatenate(parts, dtype=F)


def _choose_step_count(stage: DeformationStage, error_scale: np.ndarray) -> int:
    """`error_scale` converts an error in cells to multiples of the tolerance."""
    field, backend = stage.deformation.pack_velocities()[np.newaxis], select_backend("cpu", threads=1)
    field = -field if stage.inverted else field
    probes, max_steps = _choose_probes(field[0].astype(F)), stage.deformation.steps
    expected, steps = transform_points(backend, field, probes, max_steps)[0], 1
    while steps < max_steps:
        errors = (transform_points(backend, field, probes, steps)[0] - expected) @ error_scale.T
        if np.linalg.norm(errors, axis=1).max() <= 1:
            return steps
        steps += 1 + steps // 4
    return max_steps


def _choose_probes(velocities: np.ndarray) -> np.ndarray:
    """Points in cells: half of them anywhere, and half on paths past the vertices where a step's error is largest.

    That error is proportional to the speed and to the change of slope.
    """
    slope_changes = np.zeros(velocities.shape[1:], F)
    for axis in range(3):
        # The field is constant outside the grid.
        padded = np.pad(velocities, [(int(other == axis + 1),) * 2 for other in range(4)], "edge")
        slope_changes += np.abs(np.diff(padded, 2, axis + 1)).sum(axis=0)
    scores, random = (slope_changes * np.abs(velocities).sum(axis=0)).ravel(), np.random.default_rng(0)
    worst = np.argpartition(scores, max(len(scores) - _PROBE_COUNT // 8, 0))[-_PROBE_COUNT // 8 :]
    indices = np.append(np.resize(worst, _PROBE_COUNT // 2), random.integers(len(scores), size=_PROBE_COUNT // 2))
    vertices = np.stack(np.unravel_index(indices, slope_changes.shape)[::-1], axis=1)
    upstream = random.random((len(indices), 1)) * velocities.reshape(3, -1)[:, indices].T
    return vertices + random.uniform(-0.5, 0.5, vertices.shape) - upstream


def _choose_spacings(mapping: CompositeTransform) -> list[np.ndarray]:
    """The spacing along x, y and z of each lattice, finest first."""
    limits = np.full(3, float(_MAX_SPACING))
    for matrix, stage in zip(mapping.cumulative_matrices, mapping.deformations, strict=False):
        cells_per_voxel = np.abs(matrix[:3, :3] / stage.deformation.cell[:, np.newaxis]).max(axis=0)
        limits = np.minimum(limits, 1 / cells_per_voxel / _MIN_NODES_PER_CELL)
    # Every refinement halves the spacing along x.
    depths = np.array([int(math.log2(max(min(limit, limits[0]), 1))) for limit in limits])
    return [2 ** np.maximum(depths - level, 0) for level in range(depths[0], -1, -1)]
