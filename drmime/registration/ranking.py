"""Rank the trained candidates of a pose search, and measure by how much the best one beats chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmime.registration.scoring import Hypothesis

CHANCE_SUPPORT = 8.0
"""About the least support that the best of the wrong poses reaches."""
UPRIGHT_PRIOR = 1.5
"""A rotated or mirrored pose needs this many times the support of an upright one to replace it."""
_MAX_UPRIGHT_DEVIATION = 0.45
_MIN_POSE_DISTANCE = 0.15
"""Poses are distinct if they move the window apart by this fraction of its radius."""


class Candidate(NamedTuple):
    hypothesis: Hypothesis
    allowed: bool
    """False for a pose that the settings, the model or a given start rule out. It counts only as an alternative."""
    support: float
    """Its score, less the penalty for the parameters that it has beyond the search's simplest model."""
    prior: float = 1.0
    """Multiplies `support` in the choice of the leader."""


@dataclass(frozen=True)
class CandidateRanking:
    candidates: tuple[Candidate, ...]
    leader: Candidate
    alternatives: tuple[Candidate, ...]
    """The best candidate at each pose that is distinct from the leader's, best first."""

    @property
    def chance_support(self) -> float:
        """From the second alternative: the first may be the twin pose of a symmetric subject."""
        return CHANCE_SUPPORT + max(0, min((other.support for other in self.alternatives[:2]), default=0))

    @property
    def margin(self) -> float:
        return max(0, self.leader.support) / self.chance_support

    def get_leaders(self, count: int) -> list[Candidate]:
        """The leader and the best alternatives."""
        return [self.leader, *self.alternatives[: count - 1]]


def rank_candidates(candidates: Sequence[Candidate]) -> CandidateRanking:
    ranked = sorted(candidates, key=lambda candidate: -candidate.support)
    leader = max((candidate for candidate in ranked if candidate.allowed), key=lambda each: each.support * each.prior)
    points = _project_control_points(leader.hypothesis, [leader, *ranked])
    same = np.linalg.norm(points[:, None] - points, axis=2).mean(axis=2) <= _MIN_POSE_DISTANCE
    distinct = [0]
    for index in range(1, len(points)):
        if not same[index, distinct].any():
            distinct.append(index)
    return CandidateRanking(tuple(ranked), leader, tuple(ranked[index - 1] for index in distinct[1:]))


def is_upright(linear: np.ndarray, scale: float) -> np.ndarray:
    """Whether (..., dimension, dimension) matrices are near `scale` times the identity."""
    return np.abs(linear / scale - np.eye(linear.shape[-1])).sum(axis=-1).max(axis=-1) < _MAX_UPRIGHT_DEVIATION


def _project_control_points(reference: Hypothesis, candidates: Sequence[Candidate]) -> np.ndarray:
    """(candidates, dimension, points): points of the reference's window, mapped by each pose and back by its own."""
    to_pixels = reference.state.domain.to_pixels
    offsets = np.kron(np.eye(len(to_pixels) - 1), [0.5, -0.5])
    points = np.vstack([offsets, np.ones(offsets.shape[1])])
    poses = np.array([candidate.hypothesis.state.pose for candidate in candidates])
    returned = np.linalg.inv(reference.state.pose @ to_pixels) @ poses @ to_pixels @ points
    return returned[:, :-1] / returned[:, -1:]
