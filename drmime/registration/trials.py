"""A pose search. Each round proposes poses, trains them briefly as one batch and ranks them with all earlier ones."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from drmime.preprocessing.levels import FeatureType
from drmime.registration.batching import Task
from drmime.registration.model import TransformModel
from drmime.registration.problem import Problem, PyramidPair
from drmime.registration.ranking import Candidate, CandidateRanking, rank_candidates
from drmime.registration.schedule import Stage
from drmime.registration.scoring import Hypothesis, ProbeSpec, train_and_score

CLEAR_MARGIN = 6.0
"""After a win by this margin, no other pose is looked for."""
DECIDED_MARGIN = 2.5
"""Below this margin the expensive rounds run too."""
MIN_DETAIL_MARGIN = 1.5
"""Below this margin the images share no detail that determines a pose."""
MIN_IMPROVEMENT = 1.15
"""A score must be this many times another to count as better, and so must that of a projective pose."""
_TRIAL_PROBE = ProbeSpec(tile_count=16)


class Proposal(NamedTuple):
    pose: np.ndarray
    allowed: bool = True
    model: TransformModel | None = None
    """By default the search's own."""

    @classmethod
    def from_candidate(cls, candidate: Candidate) -> Self:
        return cls(candidate.hypothesis.state.pose, candidate.allowed, candidate.hypothesis.state.model)


@dataclass(frozen=True)
class TrialContext[P: Problem]:
    problem: P
    pyramids: PyramidPair


class Round(NamedTuple):
    propose: Callable[..., list[Proposal] | Task[list[Proposal]]]
    max_margin: float = math.inf
    """The round runs only while the leader's margin is below this."""


class Objective(NamedTuple):
    """How a search trains and scores its candidates."""

    feature_types: tuple[FeatureType, ...]
    make_stage: Callable[[Stage], Stage]
    score: Callable[[Any, Hypothesis], float]
    rounds: tuple[Round, ...]


class Search(NamedTuple):
    objective: Objective
    context: Any
    """A `TrialContext`."""
    ranking: CandidateRanking


def propose_leaders(context: TrialContext[Any], ranking: CandidateRanking) -> list[Proposal]:
    """The best distinct poses again: one at the edge of a trial's reach is still converging when the trial ends."""
    return [Proposal.from_candidate(candidate) for candidate in ranking.get_leaders(3)]


def run_search(objective: Objective, context: TrialContext[Any], first: Sequence[Proposal] = ()) -> Task[Search]:
    """Run the objective's rounds, the first of them together with the proposals `first`."""
    ranking = None
    for propose, max_margin in objective.rounds:
        if ranking is None or ranking.margin < max_margin:
            proposed = propose(context, ranking)
            proposed = (yield from proposed) if isinstance(proposed, Generator) else proposed
            ranking = yield from run_trials(objective, context, ranking, [*proposed, *(() if ranking else first)])
    assert ranking is not None
    return Search(objective, context, ranking)


def run_trials(
    objective: Objective, context: TrialContext[Any], ranking: CandidateRanking | None, proposed: Sequence[Proposal]
) -> Task[CandidateRanking]:
    if ranking and not proposed:
        return ranking
    problem, states = context.problem, []
    for pose, allowed, model in proposed:
        model = replace(model or problem.model, flow_steps=0, finest_correction=False)
        state = problem.make_state(context.pyramids, model, pose)
        # The alternatives show what chance scores, so the start points must not pull them.
        states.append(state if allowed else replace(state, start_points=None))
    trained = yield from train_and_score(states, objective.make_stage(problem.main_stage), _TRIAL_PROBE)
    candidates = [
        Candidate(
            hypothesis, proposal.allowed, objective.score(problem, hypothesis), problem.weigh_pose(hypothesis.state)
        )
        for hypothesis, proposal in zip(trained, proposed, strict=True)
    ]
    return rank_candidates([*(ranking.candidates if ranking else ()), *candidates])
