"""What a stage of training does at each iteration: its learning rates and the levels that it samples."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from drmime.config.settings import Settings
from drmime.kernels import state
from drmime.kernels.adam import correct_bias
from drmime.kernels.critic import TILE

TRIAL_LEVEL_COUNT = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2

LearningRateRange = tuple[float, float]
"""A rate's first and last value; it decays geometrically between them. Lengths are in normalized coordinates."""


@dataclass(frozen=True)
class Sampling:
    tile_count: int
    """Tiles of `TILE` samples in each iteration."""
    candidate_count: int
    """A sample is one of this many uniform candidates, chosen by edge strength."""
    weighting: str = "sliding"
    critic_tile_count: int = 8
    """The first tiles, which also train the critic."""
    first_focus: float = 1.5
    """The level that is sampled most at first, counted from the coarsest."""
    level_count: int = state.MAX_LEVELS
    """How many levels take part, from the coarsest."""
    slide_fraction: float = 0.6
    """The fraction of the iterations over which the focus slides to the finest of them."""


@dataclass(frozen=True)
class LearningRates:
    linear: LearningRateRange
    critic: LearningRateRange = (1e-2, 3e-3)
    field: LearningRateRange = (1.3e-3, 7e-5)
    first_stiffening: float = 30.0
    """The prior starts this much stronger, so that the low frequencies converge before the high ones."""


@dataclass(frozen=True)
class Stage:
    iterations: int
    sampling: Sampling
    rates: LearningRates
    critic_width: int
    warm_up: int = 10
    """Iterations in which only the critic learns."""


@lru_cache(32)
def plan_levels(stage: Stage, level_count: int) -> np.ndarray:
    """(iterations, tiles) PLAN entries.

    When sliding, every level has a tile in every iteration, and the other tiles follow the focus.
    A level's gradient doubles with its resolution, so levels finer than the focus are weighted down.
    """
    sampling = stage.sampling
    progress = (np.arange(stage.iterations)[:, None] - stage.warm_up) / (sampling.slide_fraction * stage.iterations)
    finest = max(0, level_count - sampling.level_count)
    first = max(finest, level_count - 1 - sampling.first_focus)
    focus = first + (finest - first) * np.clip(progress, 0, 1)
    indices = np.arange(stage.iterations * sampling.tile_count).reshape(-1, sampling.tile_count)
    plan = np.zeros(indices.shape, state.PLAN)
    if sampling.weighting == "equal":
        plan["level"], plan["weight"] = finest + indices % (level_count - finest), 1
    elif sampling.weighting == "in_turn":
        plan["level"], plan["weight"] = np.round(focus), 1
    else:
        plan["level"] = np.minimum(focus + 1.5 * (indices * _GOLDEN_RATIO % 1), level_count - 1)
        plan["level"][:, : level_count - finest] = np.arange(finest, level_count)
        plan["weight"] = 4.0 ** np.minimum(plan["level"] - np.floor(focus), 0)
    return plan


@lru_cache(32)
def plan_rates(stage: Stage) -> np.ndarray:
    """A RATES entry for each iteration."""

    def decay_rate(rate: LearningRateRange, first: int) -> np.ndarray:
        return correct_bias(np.concatenate([np.zeros(first), np.geomspace(*rate, stage.iterations - first)]))

    rates = np.zeros(stage.iterations, state.RATES)
    rates["critic"] = decay_rate(stage.rates.critic, 0)
    rates["linear"] = decay_rate(stage.rates.linear, stage.warm_up)
    rates["field"] = decay_rate(stage.rates.field, min(stage.warm_up + stage.iterations // 20, stage.iterations))
    rates["stiffness"] = stage.rates.first_stiffening ** np.maximum(1 - np.linspace(0, 1 / 0.7, stage.iterations), 0)
    return rates


def make_main_stage(settings: Settings) -> Stage:
    training = settings.training
    return Stage(
        iterations=training.iterations,
        sampling=Sampling(training.samples // TILE, 4 if training.sampling == "edges" else 1, training.weighting),
        rates=LearningRates(linear=(training.rate, training.rate / training.slowing)),
        critic_width=training.width,
    )


def make_trial_stage(main: Stage) -> Stage:
    """Brief and coarse: enough to tell a right pose from a wrong one."""
    sampling = Sampling(
        6, main.sampling.candidate_count, critic_tile_count=6, first_focus=1, level_count=TRIAL_LEVEL_COUNT
    )
    return replace(main, iterations=100, sampling=sampling, rates=LearningRates((6e-3, 1e-3), critic=(2e-2, 1e-2)))


def make_outline_stage(main: Stage) -> Stage:
    """A trial for intensities. They give the critic no initial estimate, and flat areas count as much as edges."""
    trial = make_trial_stage(main)
    return replace(trial, iterations=150, warm_up=30, sampling=replace(trial.sampling, candidate_count=1))


def make_coarse_stage(main: Stage) -> Stage:
    """The main stage again, with all levels sampled equally."""
    sampling, rates = replace(main.sampling, weighting="equal"), replace(main.rates, first_stiffening=1.0)
    return replace(main, sampling=sampling, rates=rates)


def make_fine_tuning_stage(main: Stage, first_linear_rate: float = 3e-4) -> Stage:
    """After the main stage: small steps, on the finest levels."""
    rates = LearningRates((first_linear_rate, 1e-5), critic=(4e-3, 2e-3), field=(5e-4, 4e-5), first_stiffening=1.0)
    sampling = replace(main.sampling, first_focus=state.MAX_LEVELS)
    return replace(main, iterations=main.iterations // 2, warm_up=4, sampling=sampling, rates=rates)


def make_screening_stage(main: Stage) -> Stage:
    """The main stage at a quarter of its cost."""
    tile_count = max(main.sampling.tile_count // 2, main.sampling.critic_tile_count)
    return replace(main, iterations=main.iterations // 2, sampling=replace(main.sampling, tile_count=tile_count))


def make_critic_only_stage(main: Stage, iterations: int = 80) -> Stage:
    """Only the critic learns; the transform stays as it is."""
    return replace(make_coarse_stage(main), iterations=iterations, warm_up=iterations)


def make_refinement_stage(main: Stage, radius: float) -> Stage:
    """Small corrections, for a window whose radius is `radius` pixels of the finest level."""
    linear, field = (0.2 / radius, 0.005 / radius), (0.12 / radius, 0.015 / radius)
    rates = LearningRates(linear, field=field, first_stiffening=1.0)
    return replace(main, sampling=replace(main.sampling, first_focus=0, slide_fraction=0.3), rates=rates)
