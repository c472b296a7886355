"""The deformation of a volume: a composition of flows, from coarse to fine.

Before each flow is trained, the moving volume is resampled through the map so far and its features are computed again.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmime.config.settings import Settings
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.kernels.critic import TILE
from drmime.kernels.mine import MAX_STRATIFIED_TILES
from drmime.preprocessing.levels import Level, Window, get_sides, split_window
from drmime.preprocessing.volume_pyramid import (
    FeatureScales,
    VolumePyramidSpec,
    build_volume_pyramids,
    download_features,
    lay_out_levels,
)
from drmime.registration.batching import Task
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import Sampling, Stage, make_critic_only_stage
from drmime.registration.scoring import Hypothesis, ProbeSpec, score_states
from drmime.registration.state import CriticState, Domain, OptimizationState
from drmime.registration.volumes.problem import VolumeProblem

_SCALES = FeatureScales(fine=0.5, wide=1.5, deviation_floor=0.05)
_BOX_SIDE = 12
"""In voxels of the level. A tile's samples lie in one box, so they share the processor's cache."""
_MIN_BOX_WEIGHT = 5
_CRITIC_TILE_COUNT = 16
_WARM_UP_ITERATIONS = 40
_MAX_CELL_COUNT = 4_000_000
"""Keeps a transform within the limits of its file."""
_RATE_DECAY = 5.0
_MIN_VALIDATED_GAIN = 0.075
"""In nats, on the next finer level. A flow that fits only noise gains under half of this there."""
_DEFAULTS = Settings()
_PROBE = ProbeSpec(tile_count=512)


class FlowSpec(NamedTuple):
    """A flow under the default settings. Lengths are in voxels of its level."""

    level: int
    cell_side: float
    iterations: int
    sample_fraction: float
    """Samples in each iteration, for each voxel with content that the volumes resolve."""
    rate: float
    stiffness: float
    flow_steps: int


FLOWS = (
    FlowSpec(level=2, cell_side=2.0, iterations=60, sample_fraction=0.5, rate=0.3, stiffness=1.0, flow_steps=2),
    FlowSpec(level=1, cell_side=2.0, iterations=60, sample_fraction=0.25, rate=0.3, stiffness=0.5, flow_steps=2),
    FlowSpec(level=0, cell_side=2.0, iterations=50, sample_fraction=0.12, rate=0.5, stiffness=0.5, flow_steps=1),
)


def add_finer_flows(problem: VolumeProblem, first: Hypothesis) -> Task[AnyMapping]:
    """Returns the whole map.

    A flow is kept only if it also improves the match on the next finer level, whose noise it has not seen. That on the
    finest level is trained only if the one before it was kept.
    """
    window, level_count = first.state.domain.window, len(first.state.domain.levels)
    accepted: tuple[AnyMapping, OptimizationState] = first.state.mapping, first.state
    pending, critic = None, None
    for spec in (spec for spec in FLOWS if spec.level < level_count):
        state = yield from _train_critic(problem, window, (pending or accepted)[0], spec, critic)
        if pending and (yield from _measure_gain(problem, state, pending[1])) > _MIN_VALIDATED_GAIN:
            accepted = pending
        elif pending and spec.level == 0:
            return accepted[0]
        elif pending:
            state = yield from _train_critic(problem, window, accepted[0], spec, critic)
        if spec.level == 0 and not (pending and problem.settings.pyramid.finer):
            return accepted[0]
        (trained,) = yield from train_states([state], _make_stage(problem, state, spec))
        pending, critic = (CompositeTransform([trained.mapping, accepted[0]]), trained), trained.critic
    return (pending or accepted)[0]


def score_mapping(problem: VolumeProblem, window: Window, mapping: AnyMapping) -> Task[Hypothesis]:
    """Scores by a new critic, on a level above the noise that the finest flow has fitted."""
    state = yield from _train_critic(problem, window, mapping, FLOWS[-2], None)
    (scored,) = yield from score_states(
        [replace(state, model=state.model.without_deformation())], problem.main_stage, _PROBE
    )
    return scored


def _train_critic(
    problem: VolumeProblem, window: Window, mapping: AnyMapping, spec: FlowSpec, critic: CriticState | None
) -> Task[OptimizationState]:
    state = _make_state(problem, window, mapping, spec, critic)
    stage = make_critic_only_stage(problem.main_stage, _WARM_UP_ITERATIONS)
    stage = replace(stage, sampling=Sampling(_CRITIC_TILE_COUNT, 1, "equal", _CRITIC_TILE_COUNT))
    (trained,) = yield from train_states([replace(state, model=state.model.without_deformation())], stage)
    return replace(state, critic=trained.critic)


def _measure_gain(problem: VolumeProblem, state: OptimizationState, previous: OptimizationState) -> Task[float]:
    """The score of `state`, whose moving volume was resampled through the flow of `previous`, less that without it."""
    assert previous.flow is not None
    inverse = previous.flow._replace(deformation=previous.flow.deformation.negate())
    domain = replace(state.domain, window=previous.domain.window)
    states = (
        replace(state, model=state.model.without_deformation()),
        replace(state, model=previous.model, domain=domain, flow=inverse),
    )
    with_flow, without_flow = yield from score_states(states, problem.main_stage, _PROBE)
    return float(with_flow.mean_differences[0] - without_flow.mean_differences[0])


def _make_state(
    problem: VolumeProblem, window: Window, mapping: AnyMapping, spec: FlowSpec, critic: CriticState | None
) -> OptimizationState:
    """A state at the identity, on the fixed volume and on the moving one as `mapping` resamples it."""
    (level,) = levels = lay_out_levels(window, 2.0**spec.level, 1)
    fixed, moving = problem.get_intensities(spec.level)
    specs = VolumePyramidSpec(fixed, levels), VolumePyramidSpec(moving, levels, mapping)
    first, second = (built.pyramid for built in build_volume_pyramids(problem.backend, specs, _SCALES))
    planes = first.levels[0], second.levels[0]
    boxes = _find_content_boxes([download_features(problem.backend, first.atlas, plane)[0] for plane in planes], level)
    window = *boxes[:, 0].min(axis=0).tolist(), *boxes[:, 1].max(axis=0).tolist()
    cell_side = spec.cell_side * level.step * min(max(_DEFAULTS.deformation.cells / problem.model.cells, 0.5), 16)
    cell_side = max(cell_side, (math.prod(get_sides(window)) / _MAX_CELL_COUNT) ** (1 / 3))
    model = replace(
        problem.model,
        degrees_of_freedom=0,
        flow_steps=spec.flow_steps,
        cells=round(max(get_sides(window)) / cell_side),
        stiffness=problem.model.stiffness * spec.stiffness,
        finest_correction=False,
    )
    points = problem.start_points and problem.start_points._replace(
        moving=mapping.to_fixed(problem.start_points.moving)
    )
    domain, critic = Domain(first.atlas, [[planes]], window, boxes), critic and CriticState(critic.weights)
    return OptimizationState(model, domain, np.eye(4), problem.seed, critic, start_points=points)


def _make_stage(problem: VolumeProblem, state: OptimizationState, spec: FlowSpec) -> Stage:
    """The training settings scale the iterations and the samples."""
    domain, training, default = state.domain, problem.settings.training, _DEFAULTS.training
    assert domain.boxes is not None
    voxel_count = np.diff(domain.boxes, axis=1).prod(axis=2).sum() / max(domain.steps[0] ** 3, problem.voxel_volume)
    sample_count = min(spec.sample_fraction * training.samples / default.samples, 1) * voxel_count
    tile_count = _CRITIC_TILE_COUNT + min(math.ceil(sample_count / TILE), MAX_STRATIFIED_TILES)
    rate = spec.rate * domain.steps[0] / domain.radius
    rates = replace(problem.main_stage.rates, field=(rate, rate / _RATE_DECAY), first_stiffening=1.0)
    iterations = math.ceil(spec.iterations * training.iterations / default.iterations)
    return Stage(iterations, Sampling(tile_count, 1, "equal", _CRITIC_TILE_COUNT), rates, training.width, warm_up=0)


def _find_content_boxes(weights: list[np.ndarray], level: Level) -> np.ndarray:
    """(N, 2, 3): the boxes of a regular partition in which either volume has detail and both are present."""
    fixed, moving = (each[::2, ::2, ::2] for each in weights)
    has_content = (np.maximum(fixed, moving) >= _MIN_BOX_WEIGHT) & (np.minimum(fixed, moving) > 0)
    edges = [np.linspace(0, side, math.ceil(side / _BOX_SIDE) + 1) for side in level.size]
    for axis, along in enumerate(edges[::-1]):
        has_content = np.logical_or.reduceat(has_content, (along[:-1] / 2).astype(int), axis)
    indices = np.nonzero(has_content | ~has_content.any())[::-1]
    corners = [np.stack([along[index], along[index + 1]], axis=1) for along, index in zip(edges, indices, strict=True)]
    return np.stack(corners, axis=2) * level.step + split_window(level.window)[0]
