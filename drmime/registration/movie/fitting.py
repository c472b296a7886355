"""Fit frames' motions: Fisher scoring of the shared critic's score, from coarse to fine, under the movie's prior."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drmime.kernels.frames import BLOCK_SIDE
from drmime.registration.movie.evidence import Evidence, estimate_gains, judge_regions
from drmime.registration.movie.motion import Likelihood, Motion, stack_motions
from drmime.registration.movie.objective import FrameBatch, LevelCalibration
from drmime.registration.movie.start import Start

_MAX_ITERATIONS = 6
_COARSE_TOLERANCE = 0.4
_FINE_TOLERANCE = 0.15
"""The root mean square step that ends a level, in its pixels. So does a step within the estimate's own error."""
_MIN_DENSE_UNCERTAINTY = 0.1
"""In pixels. A frame that is located less precisely than this takes a last step on every pixel."""
_GAIN_RANGE = 0.25, 4.0


class FrameFit(NamedTuple):
    motion: Motion
    likelihood: Likelihood
    evidence: Evidence
    labels: np.ndarray
    """The `Quality` of each cell of a grid over the template."""


class _Steps(NamedTuple):
    """Each field has a leading axis for the frames."""

    parameters: np.ndarray
    precisions: np.ndarray
    shifts: np.ndarray
    """Of a `Likelihood`."""
    lengths: np.ndarray
    uncertainties: np.ndarray
    """Root mean squares in pixels of the plane, weighted by where the frame has information."""
    products: np.ndarray
    expected_products: np.ndarray

    def assign(self, indices: np.ndarray, steps: "_Steps") -> None:
        for target, values in zip(self, steps, strict=True):
            target[indices] = values


def select_level(calibrations: Sequence[LevelCalibration]) -> int:
    """The level that determines a frame's position best."""
    return int(np.argmax([calibration.information for calibration in calibrations]))


def fit_frames(
    batch: FrameBatch,
    calibrations: Sequence[LevelCalibration],
    prior: np.ndarray,
    starts: Sequence[Start],
    *,
    is_final: bool,
) -> list[FrameFit]:
    """`prior` holds the parameters' variances. Only a final fit takes a dense step."""
    finest, gains = select_level(calibrations), np.full(len(starts), -np.inf)
    motions = stack_motions([batch.model.make_motion(start.pose) for start in starts])
    for level in range(len(calibrations) - 1, finest - 1, -1):
        tolerance = (_FINE_TOLERANCE if level == finest else _COARSE_TOLERANCE) * batch.levels[level].step
        steps = _maximize_scores(batch, level, calibrations[level], prior, motions, tolerance)
        motions = Motion(motions.pose, steps.parameters)
        level_gains, errors = estimate_gains(steps.products, steps.expected_products)
        gains = np.maximum(gains, level_gains)
    whole = max(BLOCK_SIDE**2 * calibrations[finest].products.clip(0).sum(), 1e-9)
    overlaps, ambiguities = _sum_each(steps.expected_products) / whole, [start.ambiguity for start in starts]
    failed_fractions, labels = judge_regions(steps.products, steps.expected_products)
    columns = level_gains / errors, gains, overlaps, ambiguities, failed_fractions, steps.uncertainties
    evidence = [Evidence(*row) for row in np.array(columns).T.tolist()]
    dense = np.flatnonzero([e.uncertainty > _MIN_DENSE_UNCERTAINTY and e.is_located for e in evidence])
    if is_final and dense.size and batch.get_stride(finest) > 1:
        steps.assign(dense, _take_steps(batch, finest, calibrations[finest], prior, motions, dense, dense=True))
    likelihoods = map(Likelihood, steps.precisions, steps.shifts)
    return list(map(FrameFit, map(Motion, motions.pose, steps.parameters), likelihoods, evidence, labels))


def _maximize_scores(
    batch: FrameBatch, level: int, calibration: LevelCalibration, prior: np.ndarray, motions: Motion, tolerance: float
) -> _Steps:
    """Step each frame until its step is short. A step that reverses the last shows by how much that one overshot."""
    active = np.arange(len(motions.pose))
    result = steps = _take_steps(batch, level, calibration, prior, motions, active, dense=False)
    dampings, changes = np.ones(len(active)), steps.parameters - motions.parameters
    for _ in range(_MAX_ITERATIONS - 1):
        is_moving = dampings * steps.lengths >= np.maximum(tolerance, steps.uncertainties)
        if not is_moving.any():
            break
        active, dampings, previous = active[is_moving], dampings[is_moving], changes[is_moving]
        motions = Motion(motions.pose, result.parameters)
        steps = _take_steps(batch, level, calibration, prior, motions, active, dense=False)
        changes, weighted = steps.parameters - result.parameters[active], np.matvec(steps.precisions, previous)
        dampings /= 1 + np.maximum(0, -np.vecdot(changes, weighted) / np.vecdot(previous, weighted).clip(1e-9))
        result.assign(active, steps._replace(parameters=result.parameters[active] + dampings[:, None] * changes))
    return result


def _take_steps(
    batch: FrameBatch,
    level: int,
    calibration: LevelCalibration,
    prior: np.ndarray,
    motions: Motion,
    indices: np.ndarray,
    *,
    dense: bool,
) -> _Steps:
    """One step for each of the frames `indices` of `batch`."""
    current, pixel_size = Motion(motions.pose[indices], motions.parameters[indices]), batch.levels[level].step
    sums = batch.select_frames(indices).evaluate_blocks(current, level, dense=dense)
    expected = calibration.products.clip(0) * sums.counts
    # A dim frame has a flatter optimum. So has a misaligned one, whose longer step the lower limit bounds.
    gains = np.clip(_sum_each(sums.products * expected) / _sum_each(expected**2).clip(1e-9), *_GAIN_RANGE)
    curvatures = calibration.curvatures * (gains[:, None, None] * sums.counts)[:, None]
    # The score is no log-likelihood, as neighbouring samples share their noise. The scatter of the blocks' gradients
    # measures the factor between the two, for this frame's noise and for whatever the template does not explain.
    traces = _sum_each(curvatures[:, ::2]).clip(1e-18)
    dispersions = np.maximum(_sum_each(sums.gradients**2), 1e-6 * traces).clip(1e-9) / traces
    scales = (dispersions * pixel_size)[:, None, None, None]
    precisions, gradients = batch.model.project_blocks(
        sums.gradients / scales, curvatures / (scales * pixel_size), BLOCK_SIDE * batch.get_stride(level) * pixel_size
    )
    likelihood = Likelihood(precisions, gradients + np.matvec(precisions, current.parameters))
    parameters, covariances = batch.model.compute_posterior(likelihood, prior)
    changes, information = parameters - current.parameters, traces / (2 * dispersions * pixel_size**2)
    lengths, uncertainties = (
        np.sqrt(squares.clip(0) / information)
        for squares in (np.vecdot(changes, np.matvec(precisions, changes)), _sum_each(covariances * precisions))
    )
    return _Steps(parameters, *likelihood, lengths, uncertainties, sums.products, expected)


def _sum_each(values: np.ndarray) -> np.ndarray:
    """Over all axes but the first, in an order that does not depend on the number of frames."""
    return np.ascontiguousarray(values).reshape(len(values), -1).sum(axis=1)
