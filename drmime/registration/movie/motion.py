"""The parameters of a frame's motion, and the prior on them that is fitted across frames.

The linear part is the exponential of a sum of generators. The deformation is a CPAB flow whose vertex velocities are
a sum of Legendre polynomials. Both displace a point by polynomials to first order, so one basis gives all gradients.
Where a method allows leading axes for frames, no frame's result depends on the others.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from drmime.config.settings import Settings
from drmime.geometry.mapping import Deformation, Mapping, make_translation
from drmime.registration.model import GENERATORS, LINEAR_MODELS, TransformModel

_MAX_DEGREE = 8
MAX_CELLS = 12
_EXPONENTIAL_SQUARINGS = 14
_FREE_DEVIATION = 0.05
"""The prior deviation of the parameters that are not fitted, as a fraction of the frame's radius."""
_INITIAL_DEVIATION = 0.01
"""Likewise, at degree 1, of the others before they are fitted."""
_MIN_DEVIATION = 1e-3
"""In pixels."""
_PRIOR_ITERATIONS = 8
_TAIL_ITERATIONS = 4
_TAIL_DEGREES_OF_FREEDOM = 8
_COMPOSITION_ITERATIONS = 4
_POOLED_FRAME_COUNT = 16
"""The weight, in frames, with which a parameter's variance is drawn to that of all parameters of its degree."""


class Motion(NamedTuple):
    pose: np.ndarray
    """The starting matrix, from the template's pixels to the frame's."""
    parameters: np.ndarray
    """The generators' coefficients, then the polynomials' amplitudes, in pixels."""


def stack_motions(motions: Sequence[Motion]) -> Motion:
    """One `Motion` with a leading axis for the frames."""
    return Motion(*map(np.array, zip(*motions, strict=True)))


class Likelihood(NamedTuple):
    """A Gaussian in a frame's parameters: its logarithm is `shift @ p - p @ precision @ p / 2`."""

    precision: np.ndarray
    shift: np.ndarray


class Posterior(NamedTuple):
    parameters: np.ndarray
    covariance: np.ndarray


@cache
def _evaluate_polynomials(first: float, step: float, count: int, degree: int) -> np.ndarray:
    """(count, degree + 1) values at evenly spaced points, of polynomials that have a mean square of 1 on [-1, 1]."""
    return legvander(np.clip(first + step * np.arange(count), -1, 1), degree) * np.sqrt(2 * np.arange(degree + 1) + 1)


class MotionModel:
    """The family of maps that `settings.model` allows, on planes of (rows, columns) `shape`."""

    def __init__(self, settings: Settings, shape: tuple[int, int]) -> None:
        model = TransformModel.from_settings(settings)
        self.sides = np.array(shape[::-1])
        self.radius = float(self.sides.max()) / 2
        self.linear_count, self.cells = model.degrees_of_freedom, min(model.cells, MAX_CELLS)
        self.flow_steps = model.flow_steps
        self._stiffness = model.stiffness
        self._degree = min(_MAX_DEGREE, self.cells) if self.flow_steps else 2
        self._to_pixels = make_translation((self.sides - 1) / 2) @ np.diag([self.radius, self.radius, 1])
        self._generators = GENERATORS[2][: self.linear_count].astype(float)
        self._from_pixels = np.linalg.inv(self._to_pixels)
        self._pixel_generators = (self._to_pixels @ self._generators @ self._from_pixels).reshape(-1, 9) / self.radius

        orders = np.arange(self._degree + 1)
        degrees = np.tile(np.add.outer(orders, orders).ravel(), 2)
        first_degree = 2 if model.includes("affine") else 1 if model.includes("translation") else 0
        modes = np.flatnonzero((degrees >= first_degree) & (degrees <= self._degree) & bool(self.flow_steps))
        self._modes = modes
        """Indices into the x and then the y displacement's polynomials."""
        self._used = np.flatnonzero(degrees <= max(self._degree, 2))
        """Likewise, of those in the modes or the generators."""
        self._used_modes, self._linear_basis = self._used.searchsorted(modes), self._expand_generators()[:, self._used]
        axes, y, x = np.unravel_index(self._used, (2, len(orders), len(orders)))
        self._product_indices = np.ravel_multi_index(
            (axes[:, None] + axes, y[:, None], y, x[:, None], x), (3, *(len(orders),) * 4)
        )
        """Of each two used polynomials, into the curvatures' products with two polynomials in y and two in x."""
        self._degrees = np.concatenate([np.ones(self.linear_count, int), degrees[modes]])
        free_count = LINEAR_MODELS[2]["rigid"] if settings.model == "auto" else self.linear_count
        self._is_fitted = (np.arange(len(self._degrees)) >= free_count) & (self._degrees > 0)

    def _expand_generators(self) -> np.ndarray:
        nodes = np.linspace(-1, 1, self._degree + 1)
        x, y = np.meshgrid(*(nodes * side / 2 / self.radius for side in self.sides))
        points = np.array([x, y, np.ones_like(x)])
        velocities = np.tensordot(self._generators, points, 1)
        inverse = np.linalg.inv(_evaluate_polynomials(-1, 2 / self._degree, len(nodes), self._degree))
        coefficients = inverse @ (velocities[:, :2] - points[:2] * velocities[:, 2:]) @ inverse.T
        return coefficients.reshape(self.linear_count, 2 * x.size)

    def make_motion(self, pose: np.ndarray) -> Motion:
        """The motion that equals the rigid matrix `pose`."""
        parameters = np.zeros(len(self._degrees))
        if self.linear_count:
            return Motion(pose, parameters)
        parameters[self._degrees == 0] = pose[:2, 2]
        return Motion(np.eye(3), parameters)

    def compute_matrix(self, motion: Motion) -> np.ndarray:
        """(..., 3, 3)"""
        exponent = motion.parameters[..., None, : self.linear_count] @ self._pixel_generators
        step = exponent.reshape(motion.pose.shape) / 2**_EXPONENTIAL_SQUARINGS
        matrix = motion.pose @ np.linalg.matrix_power(np.eye(3) + step + step @ step / 2, 2**_EXPONENTIAL_SQUARINGS)
        return matrix / matrix[..., 2:, 2:]

    def compute_velocities(self, motion: Motion) -> np.ndarray:
        """(..., 2, 2, cells + 1, cells + 1) in cells, as kernels read them: x then y, at corners then centres."""
        cells, side, leading = self.cells, self._degree + 1, motion.parameters.shape[:-1]
        amplitudes = np.zeros((*leading, 2 * side**2))
        amplitudes[..., self._modes] = motion.parameters[..., self.linear_count :]
        amplitudes = amplitudes.reshape(*leading, 2, 1, side, side) * (cells / self.sides)[:, None, None, None]
        values = np.array([_evaluate_polynomials(x, 2 / cells, cells + 1, self._degree) for x in (-1, 1 / cells - 1)])
        return values @ amplitudes @ values.swapaxes(1, 2)

    def make_mapping(self, motion: Motion, to_full: np.ndarray | None = None) -> Mapping:
        """`motion` in a plane's pixels, or in those that the scaling `to_full` leads to."""
        to_full = np.eye(3) if to_full is None else to_full
        matrix = to_full @ self.compute_matrix(motion) @ np.linalg.inv(to_full)
        if not motion.parameters[self.linear_count :].any():
            return Mapping(matrix)
        corners, centres = self.compute_velocities(motion).transpose(1, 2, 3, 0)
        right, bottom = (self.sides * to_full.diagonal()[:2] - 0.5).tolist()
        return Mapping(matrix, Deformation.from_cells((-0.5, -0.5, right, bottom), corners, centres[:-1, :-1]))

    def project_blocks(self, gradients: np.ndarray, curvatures: np.ndarray, side: float) -> Likelihood:
        """The likelihood of a change of parameters, from that of each block's displacement.

        `gradients` is (frames, 2, rows, columns), and `curvatures` (frames, 3, rows, columns) holds xx, xy and yy.
        Blocks have `side` pixels a side.
        """
        across, down = (
            _evaluate_polynomials(side / length - 1, 2 * side / length, block_count, self._degree)
            for length, block_count in zip(self.sides.tolist(), gradients.shape[:1:-1], strict=True)
        )
        across_pairs, down_pairs = ((v[:, :, None] * v[:, None]).reshape(len(v), -1) for v in (across, down))
        products = (down_pairs.T @ curvatures @ across_pairs).reshape(len(gradients), -1)
        precision = self._project_rows(self._project_rows(products.take(self._product_indices, axis=1)).mT)
        shift = (down.T @ gradients @ across).reshape(len(gradients), -1, 1).take(self._used, axis=1)
        return Likelihood(precision, self._project_rows(shift)[..., 0])

    def _project_rows(self, by_polynomial: np.ndarray) -> np.ndarray:
        by_polynomial = np.ascontiguousarray(by_polynomial)
        return np.hstack([self._linear_basis @ by_polynomial, by_polynomial.take(self._used_modes, axis=1)])

    def average_motions(self, motions: Sequence[Motion], weights: Sequence[float] | None = None) -> Motion:
        """The weighted mean of `motions`, within the model."""
        mean = np.average([self.compute_matrix(motion) for motion in motions], 0, weights)
        pose, parameters = self.compute_matrix(motions[len(motions) // 2]), np.zeros(len(self._degrees))
        for _ in range(_COMPOSITION_ITERATIONS if self.linear_count else 0):
            change = self._from_pixels @ np.linalg.inv(pose) @ mean @ self._to_pixels - np.eye(3)
            coefficients = np.linalg.lstsq(self._generators.reshape(-1, 9).T, change.ravel())[0]
            parameters[: self.linear_count] = coefficients * self.radius
            pose = self.compute_matrix(Motion(pose, parameters))
        parameters = np.average([motion.parameters for motion in motions], 0, weights)
        parameters[: self.linear_count] = 0
        return Motion(pose, parameters)

    def subtract_motion(self, motion: Motion, origin: Motion) -> Motion:
        """`motion` in the common frame where `origin` is the identity, to first order in the deformations."""
        parameters = motion.parameters - origin.parameters
        parameters[: self.linear_count] = 0
        return Motion(self.compute_matrix(motion) @ np.linalg.inv(self.compute_matrix(origin)), parameters)

    def make_initial_prior(self) -> np.ndarray:
        """The variance of each parameter about zero, before any frame is aligned."""
        deviations = np.where(self._is_fitted, _INITIAL_DEVIATION / np.maximum(self._degrees, 1) ** 2, _FREE_DEVIATION)
        deviations[self._degrees == 0] = 1
        return (deviations * self.radius) ** 2

    def fit_prior(self, likelihoods: Sequence[Likelihood]) -> np.ndarray:
        """The variances under which the frames' `likelihoods` are most probable, by MacKay's fixed-point iteration."""
        variances = self.make_initial_prior()
        precisions, shifts = (np.array(part) for part in zip(*likelihoods, strict=True))
        pooling = (self._degrees[:, None] == self._degrees) & self._is_fitted
        pooling = _POOLED_FRAME_COUNT / len(shifts) * pooling / np.maximum(pooling.sum(axis=1, keepdims=True), 1)
        for _ in range(_PRIOR_ITERATIONS if self._is_fitted.any() else 0):
            covariances = np.linalg.inv(precisions + np.diag(1 / variances))
            powers = (np.matvec(covariances, shifts) ** 2).sum(axis=0)
            determined = (1 - np.diagonal(covariances, 0, 1, 2) / variances).sum(axis=0)
            fitted = (powers + pooling @ powers) / np.maximum(determined + pooling @ determined, 1e-9)
            variances = np.where(self._is_fitted, np.maximum(fitted, _MIN_DEVIATION**2), variances)
        return variances

    def compute_posterior(self, likelihood: Likelihood, variances: np.ndarray) -> Posterior:
        """With one leading axis. The prior has Student's tails: it widens for a frame that moves unusually far."""
        is_mode, diagonal = (
            self._is_fitted & (np.arange(len(variances)) >= self.linear_count),
            np.arange(len(variances)),
        )
        variances = np.where(is_mode, variances / max(self._stiffness, 1e-6), variances)
        result, active = Posterior(*map(np.empty_like, likelihood[::-1])), np.arange(len(likelihood.shift))
        for _ in range(_TAIL_ITERATIONS):
            precision = likelihood.precision[active]
            precision[:, diagonal, diagonal] += 1 / variances
            result.covariance[active] = covariance = np.linalg.inv(precision)
            result.parameters[active] = parameters = np.matvec(covariance, likelihood.shift[active])
            power = (parameters**2 / variances * self._is_fitted).sum(axis=1)
            determined = ((1 - covariance.diagonal(0, 1, 2) / variances) * self._is_fitted).sum(axis=1)
            factors = (power + _TAIL_DEGREES_OF_FREEDOM) / (determined + _TAIL_DEGREES_OF_FREEDOM)
            if not (is_widened := factors >= 2).any() or self._stiffness > 1:
                break
            variances = np.where(self._is_fitted, variances * factors[:, None], variances)[is_widened]
            active = active[is_widened]
        return result


def change_reference(mapping: Mapping, reference: Mapping) -> Mapping:
    """`mapping` after the inverse of `reference`, with their two deformations replaced by one on the same grid."""
    matrix = mapping.matrix @ np.linalg.inv(reference.matrix)
    matrix, grid = matrix / matrix[2, 2], mapping.deformation or reference.deformation
    if grid is None:
        return Mapping(matrix)
    cells = len(grid.centres)
    corners = np.dstack(np.meshgrid(*np.linspace(grid.box[:2], grid.box[2:], cells + 1).T))
    vertices = np.array([corners, corners + grid.cell / 2])
    targets = Mapping(matrix).to_fixed(mapping.to_moving(reference.to_fixed(vertices)))
    velocities, moved = np.zeros_like(vertices), vertices
    for _ in range(_COMPOSITION_ITERATIONS):
        velocities += (targets - moved) / grid.cell
        deformation = Deformation.from_cells(grid.box, velocities[0], velocities[1, :-1, :-1])
        moved = deformation.apply(vertices)
    return Mapping(matrix, deformation)
