"""The pose search for 2-D images: its objectives and their rounds."""

import math
from functools import partial

from drmime.registration import proposals
from drmime.registration.batching import Task
from drmime.registration.problem import RegistrationProblem
from drmime.registration.proposals import SearchContext
from drmime.registration.schedule import TRIAL_LEVEL_COUNT, make_outline_stage, make_trial_stage
from drmime.registration.scoring import Hypothesis
from drmime.registration.trials import (
    CLEAR_MARGIN,
    DECIDED_MARGIN,
    MIN_DETAIL_MARGIN,
    MIN_IMPROVEMENT,
    Objective,
    Proposal,
    Round,
    Search,
    propose_leaders,
    run_search,
    run_trials,
)

_MIN_OUTLINE_SCALE_GAIN = 1.5
"""Outlines in different modalities lie at different depths, so a free scale gains even where it is wrong."""
_MAX_RETRIALS = 3


def _score_detail(problem: RegistrationProblem, hypothesis: Hypothesis) -> float:
    extra = hypothesis.state.model.degrees_of_freedom > problem.model.degrees_of_freedom
    return hypothesis.support / (MIN_IMPROVEMENT if extra else 1)


def measure_outline_information(problem: RegistrationProblem, hypothesis: Hypothesis) -> float:
    """The mutual information, weighted as a support is by the number of pixels that both images resolve."""
    state = hypothesis.state
    weight = math.sqrt(hypothesis.pixel_counts[0]) * min(1, state.scale / problem.physical_scale)
    return float(state.information[-TRIAL_LEVEL_COUNT:].mean() * weight)


def _score_outline(problem: RegistrationProblem, hypothesis: Hypothesis) -> float:
    penalty = _MIN_OUTLINE_SCALE_GAIN if hypothesis.state.model.includes("similarity") else 1
    return measure_outline_information(problem, hypothesis) / penalty


STRUCTURE = Objective(
    ("structure",),
    make_trial_stage,
    _score_detail,
    (
        Round(partial(proposals.propose_correlation_peaks, side=64)),
        Round(partial(proposals.propose_correlation_peaks, side=128), CLEAR_MARGIN),
        Round(proposals.propose_crop_peaks, DECIDED_MARGIN),
        Round(propose_leaders, CLEAR_MARGIN),
        Round(proposals.propose_stretched_leader, CLEAR_MARGIN),
        Round(proposals.propose_zoomed_peaks, DECIDED_MARGIN),
        Round(proposals.propose_oblique_peaks, MIN_DETAIL_MARGIN),
        Round(propose_leaders, DECIDED_MARGIN),
    ),
)
INTENSITY = Objective(
    ("structure", "tone"),
    make_trial_stage,
    _score_detail,
    (
        Round(partial(proposals.propose_correlation_peaks, side=128)),
        Round(proposals.propose_detail_peaks, 1.0),
        Round(propose_leaders, CLEAR_MARGIN),
    ),
)
OUTLINE = Objective(
    ("structure", "tone"),
    make_outline_stage,
    _score_outline,
    (Round(proposals.propose_centred_pose), Round(proposals.propose_rotated_leader)),
)


def search_poses(problem: RegistrationProblem) -> Task[Search]:
    """Search on structure. If that decides nothing, add intensities; if they share no detail, match outlines."""
    context = SearchContext(problem, (yield from problem.build_pair(STRUCTURE.feature_types)))
    best = structure = yield from run_search(STRUCTURE, context)
    settings = problem.settings
    may_add_intensity = settings.search.enabled and settings.pyramid.features == "structure" and not problem.is_piece
    if structure.ranking.margin < DECIDED_MARGIN and may_add_intensity:
        context = SearchContext(problem, (yield from problem.build_pair(INTENSITY.feature_types)))
        leaders = structure.ranking.get_leaders(4)
        intensity = yield from run_search(INTENSITY, context, [Proposal.from_candidate(leader) for leader in leaders])
        if intensity.ranking.margin >= DECIDED_MARGIN:
            best = intensity
        elif structure.ranking.margin < MIN_DETAIL_MARGIN and _has_outline(problem):
            first = proposals.propose_similarities(context, [*leaders, *intensity.ranking.get_leaders(4)])
            return (yield from run_search(OUTLINE, context, first))
    return (yield from converge_leader(best)) if settings.search.enabled else best


def converge_leader(search: Search) -> Task[Search]:
    """Train the leader again for as long as it improves."""
    objective, context, ranking = search
    for _ in range(_MAX_RETRIALS):
        previous = ranking.leader.support
        ranking = yield from run_trials(
            objective, context, ranking, proposals.propose_projective_leader(context, ranking)
        )
        if ranking.leader.support <= MIN_IMPROVEMENT * previous:
            break
    return search._replace(ranking=ranking)


def _has_outline(problem: RegistrationProblem) -> bool:
    return problem.model.includes("rigid") and any(image.statistics.has_flat_background for image in problem.images)
