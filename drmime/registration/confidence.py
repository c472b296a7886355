"""The verdict: the probability that a map is right, from a logistic model, and direct evidence against it.

`benchmarks/fit_confidence.py` fits the model's coefficients on known motions.
"""

import json
import math
from functools import cache
from importlib import resources

import numpy as np

from drmime.geometry.mapping import Mapping, project_points
from drmime.registration.alignment import MIN_CONFIDENCE, Alignment
from drmime.registration.fitting import Fit
from drmime.registration.model import measure_rotation_angle, project_to_similarity
from drmime.registration.problem import Problem, RegistrationProblem
from drmime.registration.ranking import CHANCE_SUPPORT, CandidateRanking
from drmime.registration.search import OUTLINE
from drmime.registration.trials import CLEAR_MARGIN, MIN_DETAIL_MARGIN, MIN_IMPROVEMENT, Search
from drmime.registration.verification import Verification
from drmime.transforms.verdict import Verdict

_MIN_OVERLAP = 0.05
_MAX_AMBIGUITY = 0.9
_MIN_SIDE = 8
_LARGE_DEFORMATION = 0.05
"""The root mean square velocity, as a fraction of the window's radius."""
_SUPPORT_QUANTILE = 0.4
"""`support` is what the other three fifths of the overlap reach, so that one outline is not enough."""


def find_obstacle(problem: RegistrationProblem) -> str | None:
    """Why a pair cannot be matched at all, if so."""
    for role, source, image in zip(("fixed", "moving"), problem.sources, problem.images, strict=True):
        if image.statistics.blank:
            return f"the {role} image is blank: there is nothing to match"
        width, height = source.size
        if min(image.sides) < _MIN_SIDE:
            return f"the {role} image is too small: its content is under {_MIN_SIDE} px along one side"
        if min(image.sides) / max(image.sides) * problem.settings.pyramid.size < _MIN_SIDE:
            return f"the {role} image is too elongated ({width} x {height}) to search: register a shorter part of it"
    return None


def compute_features(evidence: dict[str, float]) -> dict[str, float]:
    """The inputs of the logistic model. A map that deforms and stretches much finds some support in any pair."""
    return {
        "intercept": 1.0,
        "log_margin": math.log(max(evidence["margin"], 0.1)),
        "log_support": math.log1p(evidence["support"]),
        "deformation": min(evidence.get("deformation", 0) / _LARGE_DEFORMATION, 1),
        "strain": min(evidence["strain"], 1),
    }


@cache
def load_coefficients(dimension: int) -> dict[str, float]:
    return json.loads(resources.files(__package__).joinpath(f"confidence_{dimension}d.json").read_text())


def assess_reliability(problem: Problem, search: Search, fit: Fit, verification: Verification) -> Alignment:
    state, evidence = fit.best.state, _collect_evidence(problem, search, fit, verification)
    logit = sum(
        load_coefficients(problem.dimension)[name] * value for name, value in compute_features(evidence).items()
    )
    confidence = (1 + math.tanh(logit / 2)) / 2
    is_ok = confidence >= MIN_CONFIDENCE
    if is_ok and search.objective is OUTLINE:
        reason = "the images share no fine structure, but their regions and outlines determine this pose"
    elif is_ok:
        reason = (
            f"this pose matches {evidence['margin']:.1f} times as well as wrong ones, with support across the overlap"
        )
    elif evidence["margin"] < MIN_DETAIL_MARGIN:
        reason = "no pose matches clearly better than wrong ones do"
    else:
        reason = "the best pose matches weakly, or only in a part of the overlap"
    verdict, evidence = Verdict.OK if is_ok else Verdict.UNRELIABLE, {"confidence": confidence} | evidence
    alignment = Alignment(state.mapping, verdict, reason, evidence, state.history, verification.quality)
    if better := _describe_excluded_pose(search.ranking):
        return alignment.mark_unreliable(
            f"another pose ({better}) matches better, but the model, settings or start rule it out"
        )
    if evidence["overlap"] < _MIN_OVERLAP:
        return alignment.mark_unreliable("the images barely overlap at the best pose found")
    if is_ok and fit.ambiguity > _MAX_AMBIGUITY:
        return alignment.mark_unreliable(
            "a nearby map matches about as well, as on stripes, repeating structure or a bare outline"
        )
    return alignment


def _collect_evidence(problem: Problem, search: Search, fit: Fit, verification: Verification) -> dict[str, float]:
    best, state, regions = fit.best, fit.best.state, fit.best.region_supports
    fixed_area, moving_area = (math.prod(image.sides) * image.density for image in problem.images)
    return {
        "margin": search.ranking.margin,
        "support": max(0.0, float(np.quantile(regions, _SUPPORT_QUANTILE))) if regions.size else 0.0,
        "overlap": min(1.0, best.overlap_area / min(fixed_area, moving_area / state.scale**problem.dimension)),
        "information": max(0.0, float(state.information.max())),
        "ambiguity": fit.ambiguity,
        "verified_fraction": verification.verified_fraction,
        "deformation": float(np.linalg.norm(state.flow.amplitudes)) if state.flow else 0.0,
        "strain": math.log(np.linalg.cond(state.jacobian)),
    }


def _describe_excluded_pose(ranking: CandidateRanking) -> str | None:
    """A pose that clearly beats the leader and chance, but that is not allowed to win."""
    best = ranking.candidates[0]
    if best.allowed or best.support < max(MIN_IMPROVEMENT * ranking.leader.support, CLEAR_MARGIN * CHANCE_SUPPORT):
        return None
    state = best.hypothesis.state
    mirrored, rotation = Mapping(state.pose).mirrored, project_to_similarity(state.jacobian, 1.0)
    angle = math.atan2(-rotation[0, 1], rotation[1, 1]) if len(rotation) == 2 else measure_rotation_angle(rotation)
    shift = ", ".join(
        f"{length:.0f}" for length in project_points(state.pose, state.domain.centre) - state.domain.centre
    )
    motion = (
        f"rotated by {round(math.degrees(angle))} degrees, at {state.scale:.2f} times the size, shifted by {shift} px"
    )
    return "mirrored, " * mirrored + motion
