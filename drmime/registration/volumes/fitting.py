"""Train the leader of a search of volumes in full, and keep the simplest model that matches as well."""

from dataclasses import replace

import numpy as np

from drmime.geometry.mapping import make_translation
from drmime.registration.batching import Task
from drmime.registration.fitting import Fit
from drmime.registration.model import project_to_similarity
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import TRIAL_LEVEL_COUNT, Stage, make_fine_tuning_stage, make_trial_stage
from drmime.registration.scoring import Hypothesis, ProbeSpec, score_states, train_and_score
from drmime.registration.trials import Search
from drmime.registration.volumes.problem import VolumeProblem

_PROBE = ProbeSpec(tile_count=192)
_TUNING_SAMPLE_RATIO = 4
_MIN_AFFINE_GAIN = 1.01
_MIN_DEFORMATION_GAIN = 1.06
"""The factors by which the fine levels' score must rise. Two modalities of one rigid subject gain about 1.03."""
_CELL_RATIO = 0.4
"""Of the first flow's cells along the longest side, to `deformation.cells`."""
_PERTURBATION = 0.3
_MIN_MAP_DISTANCE = 0.1
"""The shift of a challenger, and how far from the leader it must end, as fractions of the window's radius."""


def fit_linear_part(problem: VolumeProblem, search: Search) -> Task[Fit]:
    leader = search.ranking.leader.hypothesis.state
    start = problem.make_state(problem.pyramids, problem.model.without_deformation(), leader.pose, leader)
    (state,) = yield from train_states([start], problem.main_stage)
    starts = [state]
    if problem.settings.model == "auto":
        pose, centre = state.pose.copy(), problem.images[0].moments[0]
        pose[:3, :3] = project_to_similarity(state.jacobian, 1.0)
        pose[:3, 3] += (state.jacobian - pose[:3, :3]) @ centre
        starts.append(replace(state, pose=pose, model=state.model.with_linear_model("rigid")))
    general, *rigid = yield from train_and_score(starts, _make_tuning_stage(problem), _PROBE)
    best = rigid[0] if rigid and _score_detail(general) < _MIN_AFFINE_GAIN * _score_detail(rigid[0]) else general
    return Fit(best, best.state, (yield from _measure_ambiguity(problem, search)))


def fit_first_flow(problem: VolumeProblem, linear: Hypothesis) -> Task[Hypothesis]:
    """`linear` with a smooth deformation that is trained on all levels, if the settings or the evidence ask for one."""
    if not problem.model.flow_steps:
        return linear
    model, main = problem.model, problem.main_stage
    model = replace(model, cells=max(3, round(_CELL_RATIO * model.cells)))
    rates = replace(main.rates, linear=(3e-4, 1e-5), field=(1e-2, 3e-4), first_stiffening=1.0)
    sampling = replace(main.sampling, tile_count=_TUNING_SAMPLE_RATIO * main.sampling.tile_count)
    stage = replace(main, iterations=main.iterations // 2, warm_up=0, sampling=sampling, rates=rates)
    (deformed,) = yield from train_and_score([replace(linear.state, model=model)], stage, _PROBE)
    # Each map is scored by both critics, since a critic favours the map that it was trained with.
    exchanged = [
        replace(one.state, critic=other.state.critic) for one, other in ((deformed, linear), (linear, deformed))
    ]
    scores = [_score_detail(each) for each in (deformed, linear, *(yield from score_states(exchanged, main, _PROBE)))]
    is_needed = scores[0] + scores[2] > _MIN_DEFORMATION_GAIN * (scores[1] + scores[3])
    return deformed if is_needed or problem.settings.model != "auto" else linear


def _make_tuning_stage(problem: VolumeProblem) -> Stage:
    stage = make_fine_tuning_stage(problem.main_stage, 1e-3)
    return replace(stage, sampling=replace(stage.sampling, tile_count=_TUNING_SAMPLE_RATIO * stage.sampling.tile_count))


def _score_detail(hypothesis: Hypothesis) -> float:
    return float(hypothesis.level_supports[:2].sum())


def _measure_ambiguity(problem: VolumeProblem, search: Search) -> Task[float]:
    """The score of the best distinct map over the leader's: among the search's poses, and along any direction in which
    the score is flat, as it is for tubes and layers."""
    leader, alternatives = search.ranking.leader, search.ranking.alternatives
    best = max((other.support * other.prior for other in alternatives if other.allowed), default=0.0)
    ambiguity, state = best / max(leader.support * leader.prior, 1), leader.hypothesis.state
    if not state.model.includes("translation") or problem.start_points:
        return ambiguity
    poses = [state.perturb_pose(make_translation(shift)) for shift in _PERTURBATION * np.diag(state.domain.half_sides)]
    starts = [problem.make_state(problem.pyramids, state.model, pose, state) for pose in poses]
    for other in (yield from train_and_score(starts, make_trial_stage(problem.main_stage), ProbeSpec(16))):
        if leader.hypothesis.measure_distance(other.state.mapping) > _MIN_MAP_DISTANCE * min(state.domain.half_sides):
            ambiguity = max(ambiguity, _sum_differences(other) / max(_sum_differences(leader.hypothesis), 1e-3))
    return ambiguity


def _sum_differences(hypothesis: Hypothesis) -> float:
    return float(hypothesis.mean_differences[-TRIAL_LEVEL_COUNT:].sum())
