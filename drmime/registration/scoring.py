"""Score trained states on fresh samples.

A sample's score difference is how much higher the critic scores its match than the same point displaced by a few
pixels. It is near zero wherever the map is wrong, however much the two images' broad shapes tell about each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.geometry.mapping import Mapping
from drmime.kernels.critic import TILE
from drmime.kernels.probe import SCORE_DIFFERENCE_UNIT, SUMS_PER_REGION, Probe, probe_level
from drmime.kernels.state import MAX_LEVELS
from drmime.registration.batching import Batch, Call, Task
from drmime.registration.optimizer import download_states, get_batch_key, get_cost, get_tile_scratch_size, run_stage
from drmime.registration.schedule import TRIAL_LEVEL_COUNT, Stage
from drmime.registration.state import OptimizationState

_OFFSETS = {2: np.float32(4), 3: np.float32(2)}
"""For each dimension, the least displacement in pixels of the level; the largest is twice that."""
_UNITS = np.array([1, *[SCORE_DIFFERENCE_UNIT] * (SUMS_PER_REGION - 1)])


class ProbeSpec(NamedTuple):
    tile_count: int = 64
    """On each level."""
    region_count: int = 8
    """Along each side of the window."""
    first_level: int = 0
    level_count: int = MAX_LEVELS


class RegionSums(NamedTuple):
    """Sums over the usable samples, each of shape (levels, [regions,] regions, regions)."""

    counts: np.ndarray
    differences: np.ndarray
    squared_differences: np.ndarray
    fixed_energy: np.ndarray
    moving_energy: np.ndarray
    orientation_cosines: np.ndarray
    orientation_sines: np.ndarray


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A trained transform with its model and feature type, and its scores."""

    state: OptimizationState
    sums: RegionSums
    sample_count: int
    """Drawn on each level, usable or not."""

    @cached_property
    def mean_differences(self) -> np.ndarray:
        """The mean score difference on each level, in nats."""
        return _sum_regions(self.sums.differences) / np.maximum(_sum_regions(self.sums.counts), 1)

    @cached_property
    def pixel_counts(self) -> np.ndarray:
        """About how many pixels of each level the images share."""
        domain, counts = self.state.domain, _sum_regions(self.sums.counts)
        return domain.sides.prod() / domain.steps[: len(counts)] ** len(domain.sides) * counts / self.sample_count

    @cached_property
    def level_supports(self) -> np.ndarray:
        """Each level's mean score difference times the root of its pixel count, so that chance scores alike on all."""
        return self.mean_differences * np.sqrt(self.pixel_counts)

    @cached_property
    def support(self) -> float:
        """The score by which poses are ranked: that of the coarse levels, on which every hypothesis is trained."""
        return float(self.level_supports[-TRIAL_LEVEL_COUNT:].sum())

    @cached_property
    def has_content(self) -> np.ndarray:
        """The regions where the critic responds to the images, whether or not they match."""
        counts = self.sums.counts.sum(axis=0)
        response = self.sums.squared_differences.sum(axis=0) / np.maximum(counts, 1)
        return (counts > 0.3 * counts.mean()) & (response > 0.03 * np.sort(response, axis=None)[-4])

    @cached_property
    def region_supports(self) -> np.ndarray:
        """For each region with content, the support that all levels would have if they matched as it does."""
        means = self.sums.differences / np.maximum(self.sums.counts, 1)
        return np.tensordot(np.sqrt(self.pixel_counts), means, 1)[self.has_content]

    @cached_property
    def content_points(self) -> np.ndarray:
        """(N, dimension): the centres of the regions with content, or of all regions if none has any."""
        centres = self.state.domain.compute_region_centres(len(self.has_content))
        return centres[self.has_content] if self.has_content.any() else centres.reshape(self.has_content.size, -1)

    @cached_property
    def curvature_anisotropy(self) -> complex:
        """How the score's curvature varies with the direction of a translation, from the mean structure tensor: zero
        if it is alike in all, and otherwise pointing to twice the angle of the most curved one in the fixed image."""
        tensor = complex(self.sums.orientation_cosines.sum(), self.sums.orientation_sines.sum())
        return tensor / max(self.sums.counts.sum(), 1)

    @cached_property
    def overlap_area(self) -> float:
        """In fixed pixels."""
        return float((self.sums.counts.sum(axis=0) > 0).mean() * self.state.domain.sides.prod())

    def measure_distance(self, other: Mapping) -> float:
        """The mean distance between the two maps over this one's content, as a fraction of the window's radius."""
        offsets = self.state.mapping.to_moving(self.content_points) - other.to_moving(self.content_points)
        return float(np.linalg.norm(offsets, axis=1).mean()) / self.state.scale / self.state.domain.radius


def _sum_regions(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(axis=1)


def train_and_score(states: Sequence[OptimizationState], stage: Stage, probe: ProbeSpec) -> Task[list[Hypothesis]]:
    """Train `states` through `stage` and score them without leaving the device. Equal seeds give equal samples."""
    cost = get_cost(stage)
    return (yield [Call(Batch(_train_and_score_batch, (stage, probe, get_batch_key(s)), cost), s) for s in states])


def score_states(states: Sequence[OptimizationState], main: Stage, probe: ProbeSpec) -> Task[list[Hypothesis]]:
    """Score trained `states` as they are."""
    return train_and_score(states, replace(main, iterations=0, warm_up=0), probe)


def _train_and_score_batch(
    backend: Backend, stage: Stage, probe: ProbeSpec, key: tuple, states: list[OptimizationState]
) -> list[Hypothesis]:
    work = run_stage(backend, states, stage)
    level_count = min(probe.level_count, max(len(state.domain.levels) for state in states))
    shape = len(states), level_count, *[probe.region_count] * len(work.origin), SUMS_PER_REGION
    totals = backend.zeros(int(np.prod(shape)), np.int32)
    backend.run(
        Launch(probe_level, len(states) * level_count, get_tile_scratch_size(backend, work)),
        Probe(
            work,
            probe.first_level,
            level_count,
            probe.tile_count,
            probe.region_count,
            _OFFSETS[len(work.origin)],
            totals,
        ),
    )
    trained, sums = download_states(backend, states, work), backend.download(totals).reshape(shape) * _UNITS
    return [
        Hypothesis(state, RegionSums(*np.moveaxis(part[: len(state.domain.levels)], -1, 0)), probe.tile_count * TILE)
        for state, part in zip(trained, sums, strict=True)
    ]
