"""Solve the mappings from the common frame to all sections of a connected group at once.

Each iteration measures every pair's residual on a lattice, solves for the increments between consecutive sections,
removes the part that is anatomy, and sums the rest into the mappings' parameters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, ndimage

from drmime.config.settings import Settings
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Mapping, project_points
from drmime.preprocessing.source import ImageSource
from drmime.registration.model import LINEAR_MODELS, TransformModel
from drmime.registration.sections.anatomical_drift import DriftModel, Variances
from drmime.registration.sections.common_frame import ROTATION, SCALE, CommonFrame, Lattice, make_rotation
from drmime.registration.sections.pair_graph import Pair, PairGraph, is_inside_image, list_neighbours
from drmime.transforms.quality import Quality

_COARSE_CELL_COUNT = 8
_COARSE_ITERATIONS = 3
_MAX_ITERATIONS = 10
_VARIANCE_ITERATIONS = 2
"""The variances are fitted in the first iterations only, so that the later ones converge."""
_CONVERGED_UPDATE = 0.01
"""The largest root mean square update of a section, in frame pixels."""
_MAX_CELL_COUNT = 64
"""A pair's velocity field has at most 32 modes along a side. The lattice samples it twice as densely."""
_EXTRAPOLATION_WEIGHT = 0.01
"""Of a pair at a point outside one of its images."""
_UNVERIFIED_WEIGHT = 0.1
_WEIGHT_SIGMA = 2.0
"""In cells. An abrupt change of weights would put a step into the solution."""
_MIN_SCALE_JUMP = 0.1
"""Smaller log scale ratios of a pair are left to the iteration, since their sum may be anatomy."""
_COVERED_QUANTILE = 0.75
_LINEAR_DRIFT_FRACTION = 0.1
"""The least anatomical variance of a linear mode, over the sum of that of all deformation modes."""
_MAX_TREND = 0.04
"""In frame coordinates per section. A faster steady motion is the sections' own."""
_POINTS_PER_CHUNK = 256


@dataclass(frozen=True)
class _Solution:
    lattice: Lattice
    placements: list[np.ndarray]
    """Constant matrices from frame coordinates to each section's pixels: pixel size, mirror and quarter turns."""
    coefficients: np.ndarray
    """(sections, generators)"""
    velocities: np.ndarray
    """(sections, rows, columns, 2)"""

    def make_mappings(self) -> list[Mapping]:
        return list(map(self.lattice.make_mapping, self.placements, self.coefficients, self.velocities))


class JointSolver:
    """The solver for the sections that `pairs` connect.

    Section `anchor` is centred in `frame` without rotation. If `is_reference`, it is not deformed either; otherwise
    the deformations of all sections sum to zero. Unless `keeps_anatomy`, the solution follows the pairs entirely.
    """

    def __init__(
        self,
        sources: Sequence[ImageSource],
        graph: PairGraph,
        pairs: list[Pair],
        settings: Settings,
        frame: CommonFrame,
        *,
        anchor: int,
        is_reference: bool,
        keeps_anatomy: bool,
    ) -> None:
        self._sources, self._graph, self._pairs, self._frame = sources, graph, pairs, frame
        self._anchor, self._is_reference, self._keeps_anatomy = anchor, is_reference, keeps_anatomy
        self._indices = sorted({index for pair in pairs for index in pair})
        self._rows = {index: row for row, index in enumerate(self._indices)}
        self._drift = DriftModel(self._indices)
        model = TransformModel.from_settings(settings)
        mappings = [CompositeTransform([graph.alignments[pair].mapping]) for pair in pairs]
        has_perspective = settings.model == "auto" and any(mapping.matrix[2, :2].any() for mapping in mappings)
        self._generator_count = LINEAR_MODELS[2]["homography"] if has_perspective else model.degrees_of_freedom
        self._deforms = bool(model.flow_steps) and any(mapping.deformations for mapping in mappings)
        self._cell_count = min(2 * model.cells, _MAX_CELL_COUNT) if self._deforms else _COARSE_CELL_COUNT

    def solve(self) -> dict[int, Mapping]:
        solution = self._iterate(self._initialize_solution(), _COARSE_ITERATIONS, deforms=False)
        low, high = self._find_covered_box(solution)
        lattice = replace(solution.lattice, low=low, high=high, cell_count=self._cell_count)
        solution = replace(solution, lattice=lattice, velocities=np.zeros((len(self._indices), *lattice.points.shape)))
        solution = self._iterate(solution, _MAX_ITERATIONS, deforms=self._deforms)
        return dict(zip(self._indices, solution.make_mappings(), strict=True))

    def _initialize_solution(self) -> _Solution:
        """Chain the pairs' mirrors, angles and large scale ratios outwards from the anchor."""
        frame, neighbours = self._frame, list_neighbours(self._pairs)
        lattice = Lattice(frame, -frame.half_sides, frame.half_sides, _COARSE_CELL_COUNT, self._generator_count)
        placements = {index: frame.make_placement(self._sources[index]) for index in self._indices}
        poses, queue = {self._anchor: (0.0, 0.0)}, [self._anchor]
        points = lattice.points.reshape(-1, 2) / 2
        for source in queue:
            for target in (index for index in neighbours[source] if index not in poses):
                mapped = self._graph.map_points(source, target, project_points(placements[source], points))
                linear = np.linalg.lstsq(points, project_points(np.linalg.inv(placements[target]), mapped))[0].T
                if np.linalg.det(linear) < 0:
                    placements[target], linear = placements[target] @ np.diag([-1.0, 1, 1]), linear * [[-1], [1]]
                similarity = np.log(complex(np.trace(linear), linear[1, 0] - linear[0, 1]) / 2)
                jump = similarity.real if abs(similarity.real) > _MIN_SCALE_JUMP else 0.0
                poses[target] = poses[source][0] + similarity.imag, poses[source][1] + jump
                queue.append(target)

        angles, log_scales = np.array([poses[index] for index in self._indices]).T
        coefficients = np.zeros((len(angles), LINEAR_MODELS[2]["homography"]))
        # Without its quarter turns, a section that lies upside down does not weaken the prior on the others' angles.
        reduced = np.unwrap(angles, period=math.pi / 2)
        coefficients[:, ROTATION], coefficients[:, SCALE] = reduced - reduced[self._rows[self._anchor]], log_scales
        turns = (make_rotation(angle).round() for angle in angles - coefficients[:, ROTATION])
        matrices = [placements[index] @ turn for index, turn in zip(self._indices, turns, strict=True)]
        velocities = np.zeros((len(angles), *lattice.points.shape))
        return _Solution(lattice, matrices, coefficients[:, : self._generator_count], velocities)

    def _find_covered_box(self, solution: _Solution) -> tuple[np.ndarray, np.ndarray]:
        """The frame, extended to most sections' extent, so that points also map between sections outside it."""
        lows, highs = [], []
        for index, mapping in zip(self._indices, solution.make_mappings(), strict=True):
            midpoints = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]]) * self._sources[index].size - 0.5
            points = project_points(np.linalg.inv(mapping.matrix @ self._frame.to_pixels), midpoints)
            lows.append(points.min(axis=0))
            highs.append(points.max(axis=0))
        low, high = np.quantile(lows, 1 - _COVERED_QUANTILE, axis=0), np.quantile(highs, _COVERED_QUANTILE, axis=0)
        return np.minimum(low, -self._frame.half_sides), np.maximum(high, self._frame.half_sides)

    def _iterate(self, solution: _Solution, iteration_count: int, *, deforms: bool) -> _Solution:
        lattice, anchor_row = solution.lattice, self._rows[self._anchor]
        variances: list[Variances] = []
        for iteration in range(iteration_count):
            increments, noise = self._solve_increments(solution)
            current = lattice.make_linear_fields(solution.coefficients) + solution.velocities
            coefficients, fields = lattice.split_linear(increments + np.diff(current, axis=0))
            linear, cosine = coefficients * lattice.generator_norms, lattice.to_cosine_modes(fields)
            bands = [(linear, band) for band in lattice.linear_bands]
            bands += [(cosine, band) for band in lattice.cosine_bands if deforms]
            if self._keeps_anatomy:
                if iteration < _VARIANCE_ITERATIONS:
                    variances = self._fit_variances([modes[:, band] for modes, band in bands], lattice, noise)
                for (modes, band), band_variances in zip(bands, variances, strict=True):
                    modes[:, band] = self._drift.estimate_own_motion(modes[:, band], band_variances)

            own = lattice.make_linear_fields(linear / lattice.generator_norms)
            if deforms:
                own += lattice.from_cosine_modes(cosine)
            own = np.cumulative_sum(own, axis=0, include_initial=True)
            own -= own[anchor_row] if self._is_reference else own.mean(axis=0)
            coefficients, velocities = lattice.split_linear(own)
            coefficients[:, : SCALE + 1] -= coefficients[anchor_row, : SCALE + 1]
            if deforms:
                update = velocities - solution.velocities
                velocities = solution.velocities + _shift_to_midpoints(update, solution.velocities / lattice.cell)
            solution = replace(solution, coefficients=coefficients, velocities=velocities * deforms)
            update = lattice.make_linear_fields(coefficients) + solution.velocities - current
            largest = np.sqrt(np.square(update).sum(axis=-1).mean(axis=(1, 2)).max())
            if largest * self._frame.to_pixels.diagonal().max() < _CONVERGED_UPDATE:
                break
        return solution

    def _fit_variances(self, bands: list[np.ndarray], lattice: Lattice, noise: np.ndarray) -> list[Variances]:
        """The variances of each band's (increments, modes) values, first the linear bands and then the others.

        A linear band has too few modes to show its anatomy, and its random walk may be a stage's. So its anatomical
        variances follow from those of the deformation, and from the `noise` variance of each generator.
        """
        variances, count = [self._drift.fit_variances(band) for band in bands], len(lattice.linear_bands)
        totals = np.array([band.shape[1] for band in bands[count:]]) @ np.reshape(variances[count:], (-1, 4))
        borrowed = Variances(*_LINEAR_DRIFT_FRACTION * totals)
        for index, generators in enumerate(lattice.linear_bands):
            fitted, walk = variances[index], borrowed.walk + noise[generators].mean()
            is_steady_motion = fitted.trend and np.square(bands[index].mean(axis=0)).sum() > _MAX_TREND**2
            if is_steady_motion:
                variances[index] = Variances(fitted.placement)
            else:
                trend = max(fitted.trend, borrowed.trend)
                variances[index] = Variances(fitted.placement, walk, trend, own_walk=max(fitted.walk - walk, 0))
        return variances

    def _solve_increments(self, solution: _Solution) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares residual from each section to the next, and the pairs' variance in each generator."""
        lattice, mappings = solution.lattice, solution.make_mappings()
        pixels, scale = project_points(self._frame.to_pixels, lattice.points), self._frame.to_pixels.diagonal()[:2]
        rows = np.array([[self._rows[index] for index in pair] for pair in self._pairs])
        residuals = np.empty((len(rows), *pixels.shape), np.float32)
        weights = np.empty(residuals.shape[:-1], np.float32)
        for number, (pair, (first, second)) in enumerate(zip(self._pairs, rows, strict=True)):
            fixed = mappings[first].to_moving(pixels)
            moving = self._graph.map_points(*pair, fixed)
            residuals[number] = (mappings[second].to_fixed(moving) - pixels) / scale
            weights[number] = self._compute_weights(pair, fixed, moving)
        weights /= weights.max()
        offsets = _solve_differences(rows, residuals.reshape(len(rows), -1, 2), weights.reshape(len(rows), -1))
        offsets = offsets.reshape(-1, *pixels.shape)
        solved = lattice.split_linear(offsets)[0]
        errors = lattice.split_linear(residuals)[0] - solved[rows[:, 1]] + solved[rows[:, 0]]
        noise = np.square(errors * lattice.generator_norms).mean(axis=0)
        return np.diff(offsets, axis=0), noise

    def _compute_weights(self, pair: Pair, fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """The weight of `pair` at (rows, columns, 2) corresponding pixels of its two sections."""
        alignment, sizes = self._graph.alignments[pair], self._graph.sizes
        weights = (is_inside_image(fixed, sizes[pair[0]]) & is_inside_image(moving, sizes[pair[1]])).astype(np.float64)
        if alignment.quality is not None:
            weights[alignment.quality.get_labels(fixed) != Quality.VERIFIED] *= _UNVERIFIED_WEIGHT
        smoothed = np.maximum(ndimage.gaussian_filter(weights, _WEIGHT_SIGMA), _EXTRAPOLATION_WEIGHT)
        return (1 + alignment.evidence["support"]) ** 2 * smoothed


def _solve_differences(rows: np.ndarray, differences: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(sections, points, 2) values that best have the (pairs, points, 2) `differences` between (pairs, 2) `rows`.

    The first section's values are zero. Each point has its own (pairs, points) `weights`, and a banded Laplacian.
    """
    (first, second), section_count = rows.T, rows.max() + 1
    values = np.empty((section_count, *differences.shape[1:]))
    for start in range(0, weights.shape[1], _POINTS_PER_CHUNK):
        chunk = slice(start, start + _POINTS_PER_CHUNK)
        chunk_weights = weights[:, chunk].astype(np.float64)
        bands = np.zeros(((second - first).max() + 1, section_count, chunk_weights.shape[1]))
        right_side = np.zeros((*bands.shape[1:], 2))
        bands[0, 0], bands[second - first, first] = 1.0, -chunk_weights
        for end, sign in ((first, -1), (second, 1)):
            np.add.at(bands[0], end, chunk_weights)
            np.add.at(right_side, end, sign * chunk_weights[..., np.newaxis] * differences[:, chunk])
        # One block-diagonal system for all points of the chunk.
        blocks = bands.swapaxes(1, 2).reshape(len(bands), -1)
        solved = linalg.solveh_banded(blocks, right_side.swapaxes(0, 1).reshape(-1, 2), lower=True)
        values[:, chunk] = solved.reshape(-1, section_count, 2).swapaxes(0, 1)
    return values


def _shift_to_midpoints(updates: np.ndarray, velocities: np.ndarray) -> np.ndarray:
    """Move (sections, rows, columns, 2) `updates` halfway along the flow of `velocities`, which are in cells.

    A point's displacement depends on the velocity along its whole path, not only at its start.
    """
    indices = np.indices(updates.shape[1:3])
    shifted = np.empty_like(updates)
    for update, velocity, output in zip(updates, velocities, shifted, strict=True):
        coordinates = indices - np.moveaxis(velocity, -1, 0)[::-1] / 2
        for axis in range(2):
            output[..., axis] = ndimage.map_coordinates(update[..., axis], coordinates, order=1, mode="nearest")
    return shifted
