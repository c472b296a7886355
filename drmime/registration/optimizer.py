"""Train a batch of states: upload them, run every iteration on the device, and download the results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

import numpy as np

from drmime.backends.base import Backend
from drmime.geometry.mapping import project_points
from drmime.kernels.critic import TILE, count_weights
from drmime.kernels.pairs import count_inputs, make_training_layouts
from drmime.kernels.sampling import PATCH
from drmime.kernels.state import (
    MATRIX_STRIDE,
    MAX_LEVELS,
    OPTIMIZER_RECORD,
    PARTIAL_SUMS,
    PLAN,
    Critics,
    Images,
    Training,
)
from drmime.preprocessing.levels import FeatureType, compute_orientation_rotations, intersect_windows
from drmime.registration import field, volume_field
from drmime.registration.batching import Batch, Call, Task
from drmime.registration.model import GENERATORS
from drmime.registration.schedule import Stage, plan_levels, plan_rates
from drmime.registration.state import CriticState, OptimizationState, StartPoints

_EXPONENTIAL_STEPS = 1 << 14
_AVERAGES = ("usable", "shuffled", "partition")
_INITIAL_AVERAGE = 0.7
_FIELD_MODULES = {2: field, 3: volume_field}
"""Each dimension has its own parameters for the deformation, and so its own launches."""
_AGREEING_FEATURES = {"structure": [1, 2], "invariant": [1]}
"""The features that are alike in a match of any two modalities: the orientation or the strength of edges."""


def train_states(states: Sequence[OptimizationState], stage: Stage) -> Task[list[OptimizationState]]:
    """Train each state's critic and transform together through `stage`."""
    return (yield [Call(Batch(_train_batch, (stage, get_batch_key(s)), get_cost(stage)), s) for s in states])


def get_batch_key(state: OptimizationState) -> tuple:
    """States with equal keys can share a launch."""
    model = state.model
    return state.domain.atlas, model.flow_steps, model.cells, model.finest_correction, state.start_points is None


def get_cost(stage: Stage) -> int:
    return stage.iterations * stage.sampling.tile_count


def _train_batch(
    backend: Backend, stage: Stage, key: tuple, states: list[OptimizationState]
) -> list[OptimizationState]:
    return download_states(backend, states, run_stage(backend, states, stage))


def run_stage(backend: Backend, states: Sequence[OptimizationState], stage: Stage) -> Training:
    """Upload `states` and launch all iterations of `stage`. Nothing waits for the device."""
    work = upload_states(backend, states, stage)
    if stage.iterations:
        _FIELD_MODULES[len(work.origin)].run_iterations(
            backend, work, stage, states, get_tile_scratch_size(backend, work)
        )
    return work


def get_tile_scratch_size(backend: Backend, work: Training) -> int:
    return make_training_layouts(work, backend.lanes)[1].end


def upload_states(backend: Backend, states: Sequence[OptimizationState], stage: Stage) -> Training:
    atlas, model, sampling = states[0].domain.atlas, states[0].model, stage.sampling
    level_counts = sorted({len(state.domain.levels) for state in states})
    plans = np.array([plan_levels(stage, count) for count in level_counts])
    start_points = [_pack_start_points(state, state.start_points) for state in states if state.start_points]
    if start_points:
        plans = np.concatenate([plans, np.full((*plans.shape[:2], 1), np.array((0, 1), PLAN))], axis=2)

    records, patches = np.zeros(len(states), OPTIMIZER_RECORD), list[np.ndarray]()
    dimension, field_module = model.dimension, _FIELD_MODULES[model.dimension]
    word_count, oriented, width = len(atlas.feature_types), atlas.feature_types[0] == "structure", stage.critic_width
    records["seed"] = [state.seed for state in states]
    records["plan"] = [level_counts.index(len(state.domain.levels)) * plans[0].size for state in states]
    records["levels"] = [len(state.domain.levels) for state in states]
    records["degrees_of_freedom"] = [state.model.degrees_of_freedom for state in states]
    half_sides = np.array([state.domain.half_sides for state in states])
    half_cells = np.array([field_module.count_cells(state) for state in states]) / 2
    records["half_sides"][:, :dimension], records["centre_cell"][:, :dimension] = half_sides, half_cells
    records["to_cells"][:, :dimension] = half_cells / half_sides
    if oriented:
        records["rotation"] = compute_orientation_rotations(np.array([state.jacobian for state in states]))
    records["matrices"].reshape(-1, 2, MATRIX_STRIDE)[..., : (dimension + 1) ** 2] = np.eye(dimension + 1).ravel()
    records["usable"] = records["shuffled"] = records["partition"] = _INITIAL_AVERAGE
    patch_count = 0
    for record, state in zip(records, states, strict=True):
        if state.critic and state.critic.averages is not None:
            record["usable"], record["shuffled"], record["partition"] = state.critic.averages
        if state.start_points:
            record["start_tolerance"] = state.start_points.tolerance / state.domain.radius
        patches.append(_make_patch_records(state))
        box_count = 1 if state.domain.boxes is None else len(state.domain.boxes)
        starts = list(accumulate((box_count * len(level) for level in state.domain.levels), initial=patch_count))
        record["first_patch"][: len(starts)], patch_count = starts, starts[-1]

    input_count, tile_count = count_inputs(word_count), plans.shape[2]
    weights = np.array(
        [
            s.critic.weights if s.critic else _initialize_critic(input_count, width, s.seed, atlas.feature_types[0])
            for s in states
        ]
    )
    patch_table, is_stratified = backend.upload(np.concatenate(patches)), states[0].domain.boxes is not None
    return Training(
        states=backend.upload(records),
        images=Images(
            atlas.features, atlas.planes, patch_table, word_count, oriented, sampling.candidate_count, is_stratified
        ),
        critics=Critics(width, backend.upload(weights), backend.zeros(2 * weights.size, np.float32)),
        fields=field_module.upload_fields(backend, states, sampling.tile_count * TILE),
        origin=(np.float32(0),) * dimension,
        generators=backend.upload(GENERATORS[dimension]),
        corrected=model.finest_correction,
        iterations=stage.iterations,
        tiles=tile_count,
        critic_tile_count=sampling.critic_tile_count,
        plans=backend.upload(plans),
        rates=backend.upload(plan_rates(stage)),
        partial_sums=backend.zeros(tile_count * (len(states) * PARTIAL_SUMS + weights.size), np.float32),
        history=backend.zeros(len(states) * stage.iterations * MAX_LEVELS, np.float32),
        start_points=backend.upload(np.array(start_points, np.float32)),
    )


def download_states(backend: Backend, states: Sequence[OptimizationState], work: Training) -> list[OptimizationState]:
    records = backend.download(work.states)
    averages = np.stack([records[name] for name in _AVERAGES], axis=1)
    weights = backend.download(work.critics.weights).reshape(len(states), -1)
    histories = backend.download(work.history).reshape(len(states), work.iterations, MAX_LEVELS)
    poses = _compute_poses(states, records)
    flows = _FIELD_MODULES[len(work.origin)].download_fields(backend, states, work.fields)
    trained = []
    for index, state in enumerate(states):
        level_count = len(state.domain.levels)
        history = np.vstack([state.history.reshape(-1, level_count), histories[index, :, :level_count]])
        critic = CriticState(weights[index], averages[index])
        trained.append(replace(state, pose=poses[index], critic=critic, flow=flows[index], history=history))
    return trained


def _pack_start_points(state: OptimizationState, points: StartPoints) -> np.ndarray:
    """(2 * dimension, TILE): the points repeated or thinned to fill a tile, in normalized coordinates."""
    indices, to_pixels = np.arange(TILE) * len(points.fixed) // TILE, state.domain.to_pixels
    fixed = project_points(np.linalg.inv(to_pixels), points.fixed[indices])
    return np.hstack([fixed, project_points(np.linalg.inv(state.pose @ to_pixels), points.moving[indices])]).T


def _make_patch_records(state: OptimizationState) -> np.ndarray:
    domain, dimension, to_moving = state.domain, state.model.dimension, state.pose @ state.domain.to_pixels
    to_moving /= to_moving[-1, -1]
    fixed, moving = zip(*(patch for patches in domain.levels for patch in patches), strict=True)
    records = np.zeros(len(fixed), PATCH)
    records["fixed"], records["moving"] = [level.plane for level in fixed], [level.plane for level in moving]
    records["matrix"][: len(domain.levels[0])] = MATRIX_STRIDE * state.model.finest_correction
    to_fixed = np.array([level.from_full for level in fixed]) @ domain.to_pixels
    records["fixed_offset"][:, :dimension], records["fixed_scale"] = to_fixed[:, :-1, -1], to_fixed[:, 0, 0]
    to_planes = np.array([level.from_full for level in moving]) @ to_moving
    records["to_moving"][:, : to_moving.size] = to_planes.reshape(len(records), -1)
    if domain.boxes is None:
        boxes = np.reshape([intersect_windows(level.window, domain.window) for level in fixed], (-1, 2, dimension))
    else:
        records, boxes = records.repeat(len(domain.boxes)), np.tile(domain.boxes, (len(records), 1, 1))
    records["corner"][:, :dimension] = (boxes[:, 0] - domain.centre) / domain.radius
    records["sides"][:, :dimension] = (boxes[:, 1] - boxes[:, 0]) / domain.radius
    return records


@lru_cache(8)
def _initialize_critic(input_count: int, width: int, seed: int, feature_type: FeatureType) -> np.ndarray:
    random = np.random.default_rng(seed)
    first, second = (random.normal(0, fan_in**-0.5, (width, fan_in)) for fan_in in (input_count + 1, width + 1))
    last = random.normal(0, 0.3 * width**-0.5, width)
    if agreeing := _AGREEING_FEATURES.get(feature_type):
        # One path through the network starts as the agreement of edges, which the pose search maximizes.
        # Otherwise the first iterations learn from a misaligned pair and lead away from the optimum.
        products = (input_count - 1) // 3
        first[0], second[0], second[:, 1], last[0] = 0, 0, 0, 0.3
        first[0, [*(products + feature for feature in agreeing), input_count]] = 1
        second[0, 1] = 1
    weights = np.concatenate([first.ravel(), second.ravel(), last], dtype=np.float32)
    return np.pad(weights, (0, count_weights(input_count, width) - len(weights)))


def _compute_poses(states: Sequence[OptimizationState], records: np.ndarray) -> np.ndarray:
    """The trained poses in float64: the device's float32 matrices would not stay exactly within their model."""
    generators = GENERATORS[states[0].model.dimension]
    coefficients = (
        records["coefficients"][:, : len(generators)].astype(float) + records["corrections"][:, : len(generators)]
    )
    step = (coefficients[:, :, None, None] * generators).sum(axis=1) / _EXPONENTIAL_STEPS
    change = np.linalg.matrix_power(np.eye(step.shape[-1]) + step + step @ step / 2, _EXPONENTIAL_STEPS)
    to_pixels = np.array([state.domain.to_pixels for state in states])
    poses = np.array([state.pose for state in states]) @ to_pixels @ change @ np.linalg.inv(to_pixels)
    return poses / np.abs(poses[:, -1:, -1:])
