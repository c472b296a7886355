"""Separate the anatomy's change along Z from the sections' own motion, in the increments between sections.

For one spatial mode, the increment from a section to the next is the sum of three Gaussian processes:
the difference of two independent placements, a random walk's step, and a trend that persists over many sections.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

_TREND_CORRELATION = 0.97
"""Between consecutive increments."""
_VARIANCE_RATIOS = np.concatenate([[0], np.logspace(-5, 2, 15)])
"""The candidates for the variance of the walk and of the trend, over that of the placement."""
_MIN_LOG_LIKELIHOOD_GAIN = 5.0
"""The evidence that each of the walk and the trend needs."""
_MAX_INDEPENDENT_MODES = 3
"""A section that is more distorted than the others is so in all modes, so a band counts as at most this many."""
_MAX_SAMPLED_MODES = 48
_MIN_INCREMENT_COUNT = 4
_MIN_VARIANCE = 1e-12


class Variances(NamedTuple):
    """Per mode, in squared pixels."""

    placement: float
    walk: float = 0.0
    trend: float = 0.0
    own_walk: float = 0.0
    """A further random walk that is the sections' own motion, such as the drift of a stage."""


class DriftModel:
    """The three processes for sections with the given ascending `indices`, which may have gaps.

    Increments are multiplied by the matrix that whitens the trend, which makes every covariance pentadiagonal.
    """

    def __init__(self, indices: list[int]) -> None:
        gaps = np.diff(indices).astype(np.float64)
        count, innovation = len(gaps), np.sqrt(1 - _TREND_CORRELATION**2)
        diagonal = np.where(np.arange(count), 1 / innovation, 1.0)
        whitening = sparse.diags_array(diagonal) - _TREND_CORRELATION / innovation * sparse.eye_array(count, k=-1)
        self._whitening = whitening @ sparse.diags_array(1 / gaps)
        difference = sparse.eye_array(count, count + 1, k=1) - sparse.eye_array(count, count + 1)
        self._placement, self._walk = difference @ difference.T, sparse.diags_array(gaps)
        whitened = [self._whitening @ own @ self._whitening.T for own in (self._placement, self._walk)]
        self._bands = np.array(
            [
                [np.concatenate([matrix.diagonal(-offset), np.zeros(offset)])[:count] for offset in range(3)]
                for matrix in (*whitened, sparse.eye_array(count))
            ]
        )

    def fit_variances(self, increments: np.ndarray) -> Variances:
        """The most likely variances of (increments, modes) samples, with no process that is not significant."""
        mode_count, count = increments.shape[1], len(increments)
        sampled = np.linspace(0, mode_count - 1, min(mode_count, _MAX_SAMPLED_MODES)).round().astype(int)
        whitened = self._whitening @ increments[:, sampled]
        ratios = _VARIANCE_RATIOS if count >= _MIN_INCREMENT_COUNT else _VARIANCE_RATIOS[:1]
        candidates = []
        for walk, trend in product(ratios, repeat=2):
            factor = self._factorize(Variances(1.0, walk, trend))
            solved = linalg.cho_solve_banded((factor, True), whitened, check_finite=False)
            scale = max(float((whitened * solved).mean()), _MIN_VARIANCE)
            log_likelihood = -count / 2 * np.log(scale) - np.log(factor[0]).sum()
            penalty = _MIN_LOG_LIKELIHOOD_GAIN * np.count_nonzero([walk, trend])
            score = min(mode_count, _MAX_INDEPENDENT_MODES) * log_likelihood - penalty
            candidates.append((score, Variances(scale, scale * walk, scale * trend)))
        return max(candidates)[1]

    def estimate_own_motion(self, increments: np.ndarray, variances: Variances) -> np.ndarray:
        """The expected part of (increments, modes) values that is due to placement and to `own_walk`."""
        solved = linalg.cho_solve_banded((self._factorize(variances), True), self._whitening @ increments)
        return (variances.placement * self._placement + variances.own_walk * self._walk) @ (self._whitening.T @ solved)

    def _factorize(self, variances: Variances) -> np.ndarray:
        weights = variances.placement, variances.walk + variances.own_walk, variances.trend
        return linalg.cholesky_banded(np.einsum("p,pbn->bn", weights, self._bands), lower=True, check_finite=False)
