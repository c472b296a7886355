"""Proposal generators: each suggests poses for one round of the search.

A generator takes a `SearchContext` and the ranking so far, which is None in the first round. It is a coroutine if it
needs the device. `search.py` lists the rounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from drmime.geometry.mapping import make_translation, project_points
from drmime.preprocessing.levels import get_centre
from drmime.registration.batching import Task
from drmime.registration.correlation import Peaks, SearchGrid, find_peaks, make_rotations, make_stretch
from drmime.registration.model import project_to_similarity
from drmime.registration.problem import RegistrationProblem
from drmime.registration.ranking import Candidate, CandidateRanking, is_upright
from drmime.registration.trials import Proposal, TrialContext

_NEAR_SCALE_RANGE = 2.0
"""The first rounds try scales up to this factor from the physical scale."""
_SIZE_RATIO_RANGE = 1.25
_MIN_PEAK_DISTANCE = 4.0
"""Poses that put the overlap within this many pixels of a correlation map of each other are the same."""
_DETAIL_SCALE_RANGE = 1.35
_MAX_DETAIL_SEARCH_SUPPORT = 40.0
_MIN_MAP_SIDE = 64
_LOCAL_STRETCH = 1.22
_LOCAL_ROTATIONS = (-30, -15, 15, 30)
_VIEW_STRETCHES = ((1.5, 4), (2.2, 8))
"""The ratios by which an oblique view may be foreshortened, each with the number of directions to try."""


@dataclass(frozen=True)
class SearchContext(TrialContext[RegistrationProblem]):
    @property
    def may_search_widely(self) -> bool:
        return self.problem.given_pose is None and not self.problem.is_piece

    def get_scale_range(self, factor: float) -> tuple[float, float]:
        """Up to `factor` either way from the physical scale, as far as the settings allow."""
        factor = min(factor, self.problem.settings.search.scale)
        return self.problem.physical_scale / factor, self.problem.physical_scale * factor

    def make_grid(self, side: int, scales: tuple[float, float], stretch: tuple[float, float] = (1, 0)) -> SearchGrid:
        """A grid whose maps have at most `side` pixels a side, and no more than the larger image's finest level."""
        resolution = max(max(pyramid.levels[0].columns, pyramid.levels[0].rows) for pyramid in self.pyramids)
        side = min(side, max(_MIN_MAP_SIDE, 1 << resolution.bit_length()))
        anchor = min(max(self.problem.physical_scale, scales[0]), scales[1])
        return SearchGrid(*self.pyramids, side, scales, anchor, stretch)


def propose_correlation_peaks(
    context: SearchContext, ranking: CandidateRanking | None, side: int
) -> Task[list[Proposal]]:
    """Any rotation and mirror, at about the physical scale or that of equal fields of view."""
    problem, (low, high) = context.problem, context.get_scale_range(_NEAR_SCALE_RANGE)
    if problem.model.includes("similarity") and low < high:
        low, high = min(low, problem.size_ratio / _SIZE_RATIO_RANGE), max(high, problem.size_ratio * _SIZE_RATIO_RANGE)
    proposals = yield from _select_peaks(context, [context.make_grid(side, (low, high))])
    if ranking is None and context.problem.given_pose is not None:
        proposals.append(Proposal(context.problem.given_pose, True))
    return proposals


def propose_crop_peaks(context: SearchContext, ranking: CandidateRanking) -> Task[list[Proposal]]:
    """On large maps, where one image may be so small a part of the other that small maps hardly show it."""
    ratio = context.problem.size_ratio / context.problem.physical_scale
    if 1 / _NEAR_SCALE_RANGE / _SIZE_RATIO_RANGE < ratio < _NEAR_SCALE_RANGE * _SIZE_RATIO_RANGE:
        return []
    return (yield from _select_peaks(context, [context.make_grid(256, context.get_scale_range(_NEAR_SCALE_RANGE))]))


def propose_zoomed_peaks(context: SearchContext, ranking: CandidateRanking) -> Task[list[Proposal]]:
    """The scales beyond the first rounds' range."""
    near, far = context.get_scale_range(_NEAR_SCALE_RANGE), context.get_scale_range(math.inf)
    if far == near or not context.may_search_widely or not context.problem.model.includes("similarity"):
        return []
    grids = [context.make_grid(128, scales) for scales in ((far[0], near[0]), (near[1], far[1]))]
    return (yield from _select_peaks(context, grids))


def propose_oblique_peaks(context: SearchContext, ranking: CandidateRanking) -> Task[list[Proposal]]:
    """With the fixed image foreshortened along each of a set of directions."""
    if not context.may_search_widely or not context.problem.model.includes("affine"):
        return []
    scales = context.get_scale_range(_NEAR_SCALE_RANGE)
    stretches = [(ratio, math.pi * index / count) for ratio, count in _VIEW_STRETCHES for index in range(count)]
    return (yield from _select_peaks(context, [context.make_grid(64, scales, stretch) for stretch in stretches]))


def propose_stretched_leader(context: SearchContext, ranking: CandidateRanking) -> list[Proposal]:
    """The leader stretched along four directions, between the stretches that the correlation tries."""
    if not context.problem.model.includes("affine"):
        return []
    stretches = np.tile(np.eye(3), (4, 1, 1))
    stretches[:, :2, :2] = [make_stretch(_LOCAL_STRETCH, angle) for angle in np.arange(4) * np.pi / 4]
    return [Proposal(ranking.leader.hypothesis.state.perturb_pose(stretch)) for stretch in stretches]


def propose_projective_leader(context: SearchContext, ranking: CandidateRanking) -> list[Proposal]:
    """The leader again; where the user names no model, also with perspective."""
    leader = Proposal.from_candidate(ranking.leader)
    model = ranking.leader.hypothesis.state.model
    if context.problem.settings.model != "auto" or model.includes("homography"):
        return [leader]
    return [leader, leader._replace(model=model.with_linear_model("homography"))]


def propose_detail_peaks(context: SearchContext, ranking: CandidateRanking) -> Task[list[Proposal]]:
    """On large maps but over few scales and rotations, for sparse signal on a flat background that matched nothing."""
    is_sparse = any(image.statistics.has_flat_background for image in context.problem.images)
    if not is_sparse or ranking.leader.support > _MAX_DETAIL_SEARCH_SUPPORT:
        return []
    grid = context.make_grid(256, context.get_scale_range(_DETAIL_SCALE_RANGE))
    return (yield from _select_peaks(context, [replace(grid, max_rotation=math.radians(max(_LOCAL_ROTATIONS)))]))


def propose_similarities(context: SearchContext, candidates: Sequence[Candidate]) -> list[Proposal]:
    """Each candidate's pose without its stretch and, where that changes it little, also at the physical scale."""
    problem, proposed = context.problem, []
    for candidate in candidates:
        state = candidate.hypothesis.state
        for name, scale in (("rigid", problem.physical_scale), ("similarity", state.scale)):
            if problem.model.includes(name) and abs(math.log(scale / state.scale)) < math.log(_DETAIL_SCALE_RANGE):
                pose, centre = np.eye(3), state.domain.centre
                pose[:2, :2] = project_to_similarity(state.jacobian, scale)
                pose[:2, 2] = project_points(state.pose, centre) - pose[:2, :2] @ centre
                proposed.append(Proposal(pose, candidate.allowed, state.model.with_linear_model(name)))
    return proposed


def propose_centred_pose(context: SearchContext, ranking: CandidateRanking | None) -> list[Proposal]:
    """The images as they lie, centre on centre, or the given start."""
    problem = context.problem
    fixed, moving = ((np.array(source.size) - 1) / 2 for source in problem.sources)
    pose = make_translation(moving) @ problem.physical_pose @ make_translation(-fixed)
    rigid = problem.model.with_linear_model("rigid")
    if problem.start_pose is None:
        return [Proposal(pose, model=rigid)]
    return [Proposal(problem.start_pose, model=problem.model if problem.start_points else rigid)]


def propose_rotated_leader(context: SearchContext, ranking: CandidateRanking) -> list[Proposal]:
    """A round outline leaves the rotation weakly determined, with several optima."""
    angles = [angle for angle in _LOCAL_ROTATIONS if abs(angle) <= context.problem.settings.search.rotation]
    state, rotations = ranking.leader.hypothesis.state, np.tile(np.eye(3), (len(angles), 1, 1))
    rotations[:, :2, :2] = make_rotations(np.radians(angles), np.ones(len(angles)))
    return [Proposal(state.perturb_pose(rotation), model=state.model) for rotation in rotations]


def _select_peaks(context: SearchContext, grids: Sequence[SearchGrid]) -> Task[list[Proposal]]:
    """Distinct peaks: the best upright ones, so that a symmetric subject is tried as it lies, then the best allowed
    ones, then the best of all."""
    peaks, count = (yield from find_peaks(grids)), context.problem.settings.search.candidates
    linear, heights, allowed = peaks.poses[:, :2, :2], peaks.heights.copy(), _find_allowed(context, peaks)
    fixed, moving = (pyramid.levels[0] for pyramid in context.pyramids)
    scales = np.sqrt(np.abs(np.linalg.det(linear)))
    anchors = np.linalg.solve(linear, (get_centre(moving.window) - peaks.poses[:, :2, 2])[..., None])[..., 0]
    parameters = np.concatenate([linear.reshape(-1, 4).T, anchors.T])
    fixed_side, moving_side = (max(level.columns, level.rows) * level.step for level in (fixed, moving))
    upright, proposals = allowed & is_upright(linear, context.problem.physical_scale), list[Proposal]()
    while len(proposals) < count and heights.max() >= 0:
        favoured = upright if len(proposals) < count // 4 else allowed if len(proposals) < count // 2 else False
        best = np.where(heights < 0, -1, heights + favoured * (heights.max() + 1)).argmax()
        proposals.append(Proposal(peaks.poses[best], bool(allowed[best])))
        lever = min(fixed_side, moving_side / scales[best]) / 3 / scales[best]
        distances = np.abs(parameters - parameters[:, best, None]) * np.array([lever] * 4 + [1, 1])[:, None]
        same = distances.max(axis=0) < _MIN_PEAK_DISTANCE * peaks.pixel_sizes[best]
        heights[same & (allowed == allowed[best])] = -1
    return proposals


def _find_allowed(context: SearchContext, peaks: Peaks) -> np.ndarray:
    """Which poses the settings and the model allow."""
    model, search = context.problem.model, context.problem.settings.search
    (a, b), (c, d) = peaks.poses[:, :2, :2].transpose(1, 2, 0)
    determinant = a * d - b * c
    sign, rounding = np.sign(determinant), 1e-9
    angle = np.abs(np.arctan2(sign * c - b, sign * a + d))
    allowed = angle <= (math.radians(search.rotation) if model.includes("rigid") else 0) + rounding
    allowed &= (sign > 0) | (search.mirror and model.includes("rigid"))
    if not model.includes("similarity"):
        allowed &= np.abs(np.abs(determinant) / context.problem.physical_scale**2 - 1) < rounding
    return allowed & (context.problem.given_pose is None)
