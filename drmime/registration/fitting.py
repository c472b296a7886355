"""Train the search's leader in full, keep the simplest transform that matches as well, and challenge the result."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmime.geometry.fitting import fit_matrix
from drmime.geometry.mapping import Mapping, make_translation, project_points
from drmime.preprocessing.levels import pair_levels
from drmime.preprocessing.pyramid import FEATURE_TYPES
from drmime.registration import schedule
from drmime.registration.batching import Task, gather_tasks
from drmime.registration.field import fit_field_prior
from drmime.registration.model import TransformModel
from drmime.registration.optimizer import train_states
from drmime.registration.problem import PyramidPair, RegistrationProblem
from drmime.registration.refinement import benefits_from_refinement
from drmime.registration.scoring import Hypothesis, ProbeSpec, score_states, train_and_score
from drmime.registration.search import OUTLINE, measure_outline_information
from drmime.registration.state import Domain, OptimizationState
from drmime.registration.trials import CLEAR_MARGIN, MIN_IMPROVEMENT, Search

_MIN_DETAIL_FRACTION = 0.15
"""The finest level's bound over the best level's, below which the images share no detail."""
_COARSE_STIFFNESS = 0.6
"""Coarse levels exert less force, so the prior is this much weaker where only they count."""
_MAX_NOISE_AMPLITUDE = 3.0
"""Only a deformation smaller than this, in pixels of the finest level, may be all noise."""
_IDENTITY_TOLERANCE = 1e-4
"""Of the score. A map that fits the samples' noise gains a fifth of this, and a shift of 0.05 px four times it."""
_OVERFIT_GAIN = 0.3
"""Divided by the margin: the fraction of the score that a deformation gains by fitting noise alone."""
_PERTURBATION = 0.1
_MIN_MAP_DISTANCE = 0.02
"""The perturbation of a challenger, and how far from the leader it must end, as fractions of the window's radius."""
_MIN_OUTLINE_DISTANCE = 0.05
_MIN_SCREENED_RATIO = 0.5
_MAX_ANISOTROPY = 0.6
_MAX_DEFORMATION_GAIN = 3.0
"""If full training raises the support by more than this factor, the pose was far from the best linear fit."""
_MIN_FIT_REGIONS = 16
_MAX_CHALLENGE_ROUNDS = 4


class Fit(NamedTuple):
    best: Hypothesis
    """Scored on the features that the verdict is calibrated for."""
    trained: OptimizationState
    """The same transform on the features that it was trained on."""
    ambiguity: float = 0.0
    """The support of the best distinct map near this one, over this one's."""


def fit_transform(problem: RegistrationProblem, search: Search) -> Task[Fit]:
    if search.objective is OUTLINE:
        return (yield from _fit_outline(problem, search))
    leader, pyramids, margin = search.ranking.leader.hypothesis, search.context.pyramids, search.ranking.margin
    features, pose, scale = problem.settings.pyramid.features, leader.state.pose, leader.state.scale
    feature_types = pyramids.feature_types if features == "structure" else FEATURE_TYPES[features]
    if features != "structure" and not problem.settings.search.enabled and problem.given_pose is not None:
        pose = problem.given_pose  # Other features then get no help from the trial on structure.
    if feature_types != pyramids.feature_types or not problem.suits_scale(scale):
        pyramids = yield from problem.build_pair(feature_types, scale)
    model = replace(problem.model, degrees_of_freedom=leader.state.model.degrees_of_freedom)
    best = yield from _train_fully(problem, problem.make_state(pyramids, model, pose, leader.state), margin)
    if features == "structure":
        return (yield from _challenge_leader(problem, pyramids, best, leader.support, margin))

    # The verdict is calibrated on structure. There the map is only tested for a flat direction, and never replaced.
    pyramids = yield from problem.build_pair(FEATURE_TYPES["structure"], scale)
    scored = yield from _rescore_state(problem, pyramids, best.state)
    fit = yield from _challenge_leader(problem, pyramids, scored, math.inf, CLEAR_MARGIN)
    return Fit(scored, best.state, fit.ambiguity if fit.best is scored else 1.0)


def _fit_outline(problem: RegistrationProblem, search: Search) -> Task[Fit]:
    leader, stage = search.ranking.leader.hypothesis, schedule.make_coarse_stage(problem.main_stage)
    stage = replace(stage, sampling=replace(stage.sampling, candidate_count=1))
    start = problem.make_state(search.context.pyramids, leader.state.model, leader.state.pose, leader.state)
    (best,) = yield from train_and_score([start], stage, ProbeSpec())
    others = [candidate.hypothesis for candidate in search.ranking.candidates if candidate.allowed]
    distinct = [other for other in others if best.measure_distance(other.state.mapping) > _MIN_OUTLINE_DISTANCE]
    score, *scores = (measure_outline_information(problem, each) for each in (leader, *distinct))
    # The information falls slowly around its optimum, so only a distinct map with more of it is a competitor.
    return Fit(best, best.state, max(scores, default=0) / max(score, 1) / MIN_IMPROVEMENT)


def _challenge_leader(
    problem: RegistrationProblem, pyramids: PyramidPair, best: Hypothesis, trial_support: float, margin: float
) -> Task[Fit]:
    """Train nearby starts. A clearly better result replaces the leader, and the round repeats."""
    for _ in range(_MAX_CHALLENGE_ROUNDS):
        proposals = [(best.state.model, pose) for pose in _perturb_leader(problem, best, margin)]
        if best.support > _MAX_DEFORMATION_GAIN * trial_support:
            proposals += _absorb_deformation(problem, best)
        models = [replace(problem.model, degrees_of_freedom=model.degrees_of_freedom) for model, _ in proposals]
        starts = [
            problem.make_state(pyramids, model, pose, best.state)
            for model, (_, pose) in zip(models, proposals, strict=True)
        ]
        challenger = yield from _find_challenger(problem, best, starts, margin)
        if challenger is None or challenger.support <= MIN_IMPROVEMENT * best.support:
            return Fit(best, best.state, challenger.support / max(best.support, 1) if challenger else 0.0)
        best = challenger
    return Fit(best, best.state, ambiguity=1.0)


def prefer_identity(problem: RegistrationProblem, state: OptimizationState) -> Task[Mapping]:
    """The identity if it scores as well as `state`, whose noise would otherwise show wherever the images are blank."""
    identity, centre = Mapping(np.eye(3)), state.domain.centre
    distance = np.linalg.norm(project_points(state.pose, centre) - centre)
    if problem.physical_scale != 1 or distance > _MAX_NOISE_AMPLITUDE * state.domain.steps[0]:
        return state.mapping
    unmoved = replace(state, model=state.model.without_deformation(), pose=identity.matrix, flow=None)
    scored = yield from score_states([unmoved, state], problem.main_stage, ProbeSpec(256, level_count=1))
    unmoved_score, score = (hypothesis.mean_differences[0] for hypothesis in scored)
    return identity if unmoved_score > (1 - _IDENTITY_TOLERANCE) * score > 0 else state.mapping


def _train_fully(problem: RegistrationProblem, state: OptimizationState, margin: float) -> Task[Hypothesis]:
    """The main stage, then fine tuning under the prior that the pair supports."""
    stage = problem.main_stage
    (state,) = yield from train_states([state], stage)
    if _shares_no_detail(problem, state):
        stage, model = schedule.make_coarse_stage(stage), state.model
        model = replace(model, stiffness=_COARSE_STIFFNESS * model.stiffness)
        flow = state.flow and state.flow._replace(precisions=None)
        (state,) = yield from train_states([replace(state, model=model, flow=flow, seed=state.seed + 1)], stage)
    (tuned,) = yield from train_and_score([fit_field_prior(state)], schedule.make_fine_tuning_stage(stage), ProbeSpec())
    state, domain = tuned.state, state.domain
    amplitude = np.linalg.norm(state.flow.amplitudes) * domain.radius / domain.steps[0] if state.flow else np.inf
    if amplitude >= _MAX_NOISE_AMPLITUDE or benefits_from_refinement(problem, state):
        return tuned
    state = replace(state, model=state.model.without_deformation(), flow=None)
    (linear,) = yield from train_and_score([state], schedule.make_fine_tuning_stage(stage, 1e-3), ProbeSpec())
    deformed_score, linear_score = (hypothesis.mean_differences[:2].sum() for hypothesis in (tuned, linear))
    return linear if (deformed_score - linear_score) * margin < _OVERFIT_GAIN * linear_score else tuned


def _shares_no_detail(problem: RegistrationProblem, state: OptimizationState) -> bool:
    """Whether the level that training slid to carries almost no information, as between neighbouring sections."""
    sliding = problem.main_stage.sampling.weighting == "sliding"
    return sliding and bool(state.information[0] < _MIN_DETAIL_FRACTION * state.information.max())


def _rescore_state(problem: RegistrationProblem, pyramids: PyramidPair, state: OptimizationState) -> Task[Hypothesis]:
    """The transform of `state`, unchanged, scored by a new critic on other `pyramids`."""
    window = state.domain.window
    domain = Domain(
        pyramids.fixed.atlas, pair_levels(pyramids.fixed.levels, pyramids.moving.levels, state.pose, window), window
    )
    state = replace(state, domain=domain, critic=None, history=np.zeros(0))
    (scored,) = yield from train_and_score([state], schedule.make_critic_only_stage(problem.main_stage), ProbeSpec())
    return scored


def _perturb_leader(problem: RegistrationProblem, leader: Hypothesis, margin: float) -> list[np.ndarray]:
    """Poses from which training may reach another optimum: along a direction in which the score is flat, as on
    stripes, and under the strains that put a part of a repeating structure one period off."""
    state, perturbations = leader.state, []
    if state.model.includes("translation") and abs(leader.curvature_anisotropy) > _MAX_ANISOTROPY:
        angle = np.angle(leader.curvature_anisotropy) / 2
        perturbations.append(make_translation((-np.sin(angle), np.cos(angle))) - np.eye(3))
    if state.model.includes("affine") and 1 < margin < CLEAR_MARGIN and not _shares_no_detail(problem, state):
        perturbations.extend(np.pad(np.eye(4).reshape(4, 2, 2), ((0, 0), (0, 1), (0, 1))))
    return [state.perturb_pose(np.eye(3) + sign * _PERTURBATION * step) for step in perturbations for sign in (-1, 1)]


def _absorb_deformation(problem: RegistrationProblem, leader: Hypothesis) -> list[tuple[TransformModel, np.ndarray]]:
    """The linear fit to the trained map on its better half. A pose that was right in one part then reaches further."""
    state, supports = leader.state, leader.region_supports
    if not state.model.includes("affine") or len(supports) < _MIN_FIT_REGIONS:
        return []
    model = state.model.with_linear_model("homography") if problem.settings.model == "auto" else state.model
    points = leader.content_points[supports >= np.median(supports)]
    if np.linalg.matrix_rank(points - points.mean(axis=0)) < 2:
        return []
    return [(model, fit_matrix(points, state.mapping.to_moving(points), projective=model.includes("homography")))]


def _find_challenger(
    problem: RegistrationProblem, leader: Hypothesis, starts: list[OptimizationState], margin: float
) -> Task[Hypothesis | None]:
    """The best map, distinct from the leader's, that `starts` reach. Only the two most promising train in full."""

    def select_distinct(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        promising = (other for other in hypotheses if other.support > _MIN_SCREENED_RATIO * abs(leader.support))
        distinct = (other for other in promising if leader.measure_distance(other.state.mapping) > _MIN_MAP_DISTANCE)
        return sorted(distinct, key=lambda other: -other.support)

    screened = yield from train_and_score(starts, schedule.make_screening_stage(problem.main_stage), ProbeSpec(32))
    survivors = [starts[screened.index(hypothesis)] for hypothesis in select_distinct(screened)[:2]]
    trained = yield from gather_tasks([_train_fully(problem, state, margin) for state in survivors])
    return next(iter(select_distinct([*trained, *screened])), None)
