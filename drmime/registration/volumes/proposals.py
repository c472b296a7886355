"""Proposal generators for volumes, and the rounds of their search."""

import math
from itertools import permutations, product

import numpy as np

from drmime.geometry.mapping import make_translation
from drmime.registration.model import measure_rotation_angle, project_to_similarity
from drmime.registration.ranking import CandidateRanking
from drmime.registration.schedule import make_trial_stage
from drmime.registration.trials import (
    CLEAR_MARGIN,
    DECIDED_MARGIN,
    Objective,
    Proposal,
    Round,
    TrialContext,
    propose_leaders,
)
from drmime.registration.volumes.correlation import find_peaks
from drmime.registration.volumes.problem import VolumeProblem

Context = TrialContext[VolumeProblem]

_SIGNS = np.array([np.diag(signs) for signs in product((1.0, -1.0), repeat=3)])
_AXIS_SYMMETRIES = np.concatenate([_SIGNS[:, order] for order in map(list, permutations(range(3)))])
"""The 48 permutations and flips of the axes, the identity first."""
_SMALL_MAP, _LARGE_MAP = 1 << 15, 1 << 17
_AXIAL_ANGLE_COUNT = 60
_ROTATION_COUNT = 500
"""Any rotation is then within about 20 degrees of one of them."""
_MIN_PEAK_DIFFERENCE = 0.3
"""The norm of the difference of two distinct rotation matrices: about 12 degrees."""


def propose_axis_poses(context: Context, ranking: CandidateRanking | None) -> list[Proposal]:
    """As the headers lie, centre on centre, and with the voxel axes or the principal axes matched in any order."""
    problem = context.problem
    (fixed_centre, fixed_covariance), (moving_centre, moving_covariance) = (image.moments for image in problem.images)
    principal = np.linalg.eigh(moving_covariance)[1] @ _SIGNS @ np.linalg.eigh(fixed_covariance)[1].T
    header = problem.physical_pose[:3, :3]
    peaks = _select_peaks(context, np.concatenate([[header], _AXIS_SYMMETRIES, principal]), _SMALL_MAP)
    if problem.given_pose is not None:
        return [Proposal(problem.given_pose), *peaks]
    centred = make_translation(moving_centre - header @ fixed_centre)
    centred[:3, :3] = header
    return [Proposal(problem.physical_pose), Proposal(centred), *peaks]


def propose_axial_rotations(context: Context, ranking: CandidateRanking) -> list[Proposal]:
    """Any rotation about the slices' normal, from either side and in either handedness."""
    if context.problem.given_pose is not None:
        return []
    angles = np.linspace(0, 2 * np.pi, _AXIAL_ANGLE_COUNT, endpoint=False)
    rotations = _make_rotations(np.column_stack([np.cos(angles / 2), 0 * angles, 0 * angles, np.sin(angles / 2)]))
    return _select_peaks(context, (rotations[:, None] @ _SIGNS[:4]).reshape(-1, 3, 3), _LARGE_MAP)


def propose_any_rotation(context: Context, ranking: CandidateRanking) -> list[Proposal]:
    """Rotations that a low-discrepancy spiral spreads evenly, and their mirror images."""
    if context.problem.given_pose is not None:
        return []
    index = np.arange(_ROTATION_COUNT) + 0.5
    radii = np.sqrt([index / _ROTATION_COUNT, 1 - index / _ROTATION_COUNT])
    angles = 2 * np.pi * index / np.array([[math.sqrt(2)], [1.533751168755204]])
    rotations = _make_rotations(np.concatenate([radii * np.sin(angles), radii * np.cos(angles)]).T)
    return _select_peaks(context, np.concatenate([rotations, -rotations]), _SMALL_MAP)


def propose_matched_moments(context: Context, ranking: CandidateRanking) -> list[Proposal]:
    """For wrong voxel sizes: the maps that take one content's covariance to the other's."""
    problem = context.problem
    if problem.given_pose is not None or not problem.model.includes("similarity"):
        return []
    fixed, moving = (_compute_square_root(image.moments[1]) for image in problem.images)
    maps = moving @ _AXIS_SYMMETRIES @ np.linalg.inv(fixed)
    if not problem.model.includes("affine"):
        maps = np.array([project_to_similarity(linear) for linear in maps])
    maps = maps[np.abs(np.log(np.linalg.svdvals(maps))).max(axis=1) <= math.log(problem.settings.search.scale)]
    return _select_peaks(context, maps, _SMALL_MAP) if len(maps) else []


def propose_mirrored_leader(context: Context, ranking: CandidateRanking) -> list[Proposal]:
    """The leader, and its reflection in each principal plane: a symmetric subject matches its mirror image too."""
    centre, covariance = context.problem.images[0].moments
    proposals = [Proposal.from_candidate(ranking.leader)]
    for normal in np.linalg.eigh(covariance)[1].T if context.problem.given_pose is None else ():
        reflection = np.eye(4)
        reflection[:3] -= 2 * np.outer(normal, [*normal, -normal @ centre])
        pose = proposals[0].pose @ reflection
        proposals.append(Proposal(pose, _is_allowed(context.problem, pose)))
    return proposals


INVARIANT = Objective(
    ("invariant",),
    make_trial_stage,
    lambda problem, hypothesis: hypothesis.support,
    (
        Round(propose_axis_poses),
        Round(propose_leaders, CLEAR_MARGIN),
        Round(propose_axial_rotations, DECIDED_MARGIN),
        Round(propose_matched_moments, DECIDED_MARGIN),
        Round(propose_any_rotation, DECIDED_MARGIN),
        Round(propose_leaders, DECIDED_MARGIN),
        Round(propose_mirrored_leader),
    ),
)


def _select_peaks(context: Context, linear_maps: np.ndarray, voxel_count: int) -> list[Proposal]:
    """Distinct peaks: that of the first map, then the best allowed ones, then the best of all."""
    problem, count = context.problem, context.problem.settings.search.candidates
    poses, heights = find_peaks(problem.backend, *context.pyramids, linear_maps, voxel_count)
    allowed = np.array([_is_allowed(problem, pose) for pose in poses])
    remaining, proposals = np.ones(len(poses), bool), list[Proposal]()
    while len(proposals) < count and remaining.any():
        favoured = remaining & allowed if len(proposals) < count // 2 and (remaining & allowed).any() else remaining
        best = np.where(favoured, heights, -np.inf).argmax() if proposals else 0
        proposals.append(Proposal(poses[best], bool(allowed[best])))
        differences = np.linalg.norm(np.linalg.solve(linear_maps[best], linear_maps) - np.eye(3), axis=(1, 2))
        remaining &= (differences > _MIN_PEAK_DIFFERENCE) | (allowed != allowed[best])
    return proposals


def _is_allowed(problem: VolumeProblem, pose: np.ndarray) -> bool:
    """Whether the settings and the model allow `pose`, whose rotation is measured from the headers'."""
    if problem.given_pose is not None:
        return False
    linear, search = np.linalg.solve(problem.physical_pose[:3, :3], pose[:3, :3]), problem.settings.search
    if not problem.model.includes("rigid"):
        return bool(np.allclose(linear, np.eye(3)))
    rotation = project_to_similarity(linear, 1.0)
    angle = math.degrees(measure_rotation_angle(rotation))
    return bool(search.mirror or np.linalg.det(rotation) > 0) and angle <= search.rotation + 1e-3


def _make_rotations(quaternions: np.ndarray) -> np.ndarray:
    """From (N, 4) unit quaternions, the scalar first."""
    cross = np.cross(np.eye(3), quaternions[:, None, 1:])
    return np.eye(3) + 2 * quaternions[:, :1, None] * cross + 2 * cross @ cross


def _compute_square_root(covariance: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(variances) @ axes.T
