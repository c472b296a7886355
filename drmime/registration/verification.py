"""Where a trained map holds, from a dense probe of its most informative level."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmime.kernels.critic import TILE
from drmime.registration.batching import Task
from drmime.registration.problem import Problem
from drmime.registration.scoring import Hypothesis, ProbeSpec, RegionSums, score_states
from drmime.transforms.quality import Quality, QualityMap

_MAX_REGION_COUNTS = {2: 64, 3: 24}
"""Along each side, for each dimension."""
_MIN_REGION_SIDE = 6
"""In pixels of the probed level."""
_SAMPLES_PER_REGION = 8
_MIN_T_STATISTIC = 2.5
_MIN_RELATIVE_SCORE = 0.35
"""A region's score difference, over that of the typical region with as much content."""
_MIN_RELATIVE_ENERGY = 0.15
"""An image has content where its features have this fraction of their mean energy."""


class Verification(NamedTuple):
    quality: QualityMap
    verified_fraction: float
    """Of the regions in which both images have content."""


def verify_locally(problem: Problem, hypothesis: Hypothesis) -> Task[Verification]:
    """A region is verified if it scores significantly above zero, and failed if significantly below the typical one."""
    state, level = replace(hypothesis.state, start_points=None), int(hypothesis.level_supports.argmax())
    if problem.dimension == 3:
        # On the finest level, the noise in the air around a subject would count as content that fails to match.
        level = max(level, min(1, len(state.domain.levels) - 1))
    side = 2 * state.domain.radius / state.domain.steps[level]
    region_count = int(np.clip(side / _MIN_REGION_SIDE // 8 * 8, 8, _MAX_REGION_COUNTS[problem.dimension]))
    probe = ProbeSpec(
        region_count**problem.dimension * _SAMPLES_PER_REGION // TILE, region_count, first_level=level, level_count=1
    )
    (dense,) = yield from score_states([state], problem.main_stage, probe)

    # Each region is pooled with half of each neighbour.
    weights = np.maximum(1 - np.abs(np.arange(region_count) - np.arange(region_count)[:, None]) / 2, 0)
    sums = RegionSums(*(_pool_regions(values[0], weights) for values in dense.sums))
    counts = sums.counts + 1e-9
    mean, error = (
        sums.differences / counts,
        np.sqrt(_pool_regions(dense.sums.squared_differences[0], weights**2)) / counts,
    )
    expected = sums.fixed_energy / counts * max(sums.differences.sum(), 0) / max(sums.fixed_energy.sum(), 1e-9)
    comparable = sums.counts >= 1
    for energy in (sums.fixed_energy, sums.moving_energy):
        comparable &= energy / counts > _MIN_RELATIVE_ENERGY * energy.sum() / counts.sum()
    verified = comparable & (mean > np.maximum(_MIN_T_STATISTIC * error, _MIN_RELATIVE_SCORE * expected))
    failed = comparable & (mean < _MIN_RELATIVE_SCORE * expected) & (expected - mean > _MIN_T_STATISTIC * error)
    labels = (Quality.VERIFIED * verified + Quality.FAILED * failed).astype(np.uint8)
    return Verification(QualityMap(state.domain.window, labels), float(verified.sum() / max(comparable.sum(), 1)))


def _pool_regions(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply the symmetric matrix `weights` along every axis."""
    for _ in range(values.ndim):
        values = np.moveaxis(values @ weights, -1, 0)
    return values
