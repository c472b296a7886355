"""Start from what the user knows: a saved transform, or a few corresponding points."""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import DrmimeError
from drmime.geometry.mapping import project_points
from drmime.io.point_arrays import convert_points
from drmime.registration.alignment import Alignment
from drmime.registration.model import LINEAR_MODELS, TransformModel
from drmime.registration.problem import Problem
from drmime.registration.state import StartPoints

_MAX_COORDINATE = 1e9
_MAX_RESIDUAL_RATIO = 0.5
"""A mirrored or affine fit replaces a simpler one only if it leaves less than this fraction of its residual."""
_MIN_TOLERANCE = 2.0
"""In pixels of the finest whole level: about how well a point can be placed by eye."""


class Start(NamedTuple):
    """Corresponding points, in the images' stored pixels."""

    fixed: ArrayLike
    moving: ArrayLike
    binding: bool
    """Whether they stay in the objective. Those that merely sample an earlier transform do not."""


class WorkingFrame(Protocol):
    @property
    def from_stored(self) -> np.ndarray:
        """The matrix from an image's stored pixels to the coordinates in which it is registered."""


def apply_start[P: Problem](problem: P, start: Start, frames: tuple[WorkingFrame, WorkingFrame]) -> P:
    points = _validate_points((start.fixed, start.moving), problem.model)
    fixed, moving = (project_points(frame.from_stored, part) for frame, part in zip(frames, points, strict=True))
    pose, start_points = _fit_start(fixed, moving, problem.model, problem.physical_pose, problem.finest_step)
    return replace(problem, start_pose=pose, start_points=start_points if start.binding else None)


def check_start_residuals(problem: Problem, alignment: Alignment) -> Alignment:
    """Record how far the result leaves the start points, and reject it if that is beyond their tolerance."""
    if (points := problem.start_points) is None:
        return alignment
    residuals = np.linalg.norm(alignment.mapping.to_fixed(points.moving) - points.fixed, axis=1)
    figures = {"start_residual_mean": float(residuals.mean()), "start_residual_max": float(residuals.max())}
    alignment = replace(alignment, evidence=alignment.evidence | figures)
    if not alignment.is_ok:
        advice = "check that the start points pair by row, fixed image first, and give at least three"
        return replace(alignment, reason=f"{alignment.reason}; {advice}")
    if residuals.mean() > points.tolerance:
        unit = "px" if problem.dimension == 2 else "voxels"
        return alignment.mark_unreliable(
            f"the result is {residuals.mean():.1f} {unit} from the start points on average"
        )
    return alignment


def _validate_points(points: tuple[ArrayLike, ArrayLike], model: TransformModel) -> tuple[np.ndarray, np.ndarray]:
    """The fixed and the moving points as (N, dimension) arrays, if they determine a pose in `model`."""
    if not model.includes("translation"):
        raise DrmimeError(
            "the model `cpab` has no linear part to start: choose `translation+cpab` or a more general one"
        )
    try:
        fixed, moving = (convert_points(part, model.dimension) for part in points)
    except (DrmimeError, TypeError, ValueError) as error:
        raise DrmimeError(f"start points: {error}") from None
    if fixed.ndim != 2 or fixed.shape[1] != model.dimension or fixed.shape != moving.shape:
        axes = ", ".join("xyz"[: model.dimension])
        raise DrmimeError(f"start points: expected two equal lists of {axes}, not {fixed.shape} and {moving.shape}")
    if not (np.abs([fixed, moving]) <= _MAX_COORDINATE).all():
        raise DrmimeError(f"start points: a coordinate is not a number, or is beyond {_MAX_COORDINATE:g} px")
    min_count = model.dimension if model.includes("rigid") else 1
    if min(len(np.unique(part, axis=0)) for part in (fixed, moving)) < min_count:
        raise DrmimeError(f"start points: need at least {min_count} different pair{'s' * (min_count > 1)}")
    return fixed, moving


def _fit_start(
    fixed: np.ndarray, moving: np.ndarray, model: TransformModel, physical_pose: np.ndarray, pixel_size: float
) -> tuple[np.ndarray, StartPoints]:
    """The pose in `model` that best maps the `fixed` points to the `moving` ones, and the points with a tolerance.

    The tolerance is the scatter about that pose, widened where few points leave it uncertain. `pixel_size` is that of
    the finest whole level, in fixed pixels.
    """
    pose, parameter_count = physical_pose.copy(), model.dimension
    if model.includes("rigid"):
        centred = fixed - fixed.mean(axis=0), moving - moving.mean(axis=0)
        pose[:-1, :-1], parameter_count = _fit_linear_part(*centred, model, physical_pose[:-1, :-1])
    pose[:-1, -1] = moving.mean(axis=0) - pose[:-1, :-1] @ fixed.mean(axis=0)
    redundancy, min_tolerance = fixed.size - parameter_count, _MIN_TOLERANCE * pixel_size
    if redundancy <= 0:
        return pose, StartPoints(fixed, moving, math.hypot(*np.ptp(fixed, axis=0), 50 * min_tolerance) / 10)
    scatter = math.sqrt(
        model.dimension * np.square(project_points(np.linalg.inv(pose), moving) - fixed).sum() / redundancy
    )
    return pose, StartPoints(fixed, moving, max(scatter * (1 + 4 / redundancy), min_tolerance))


def _fit_linear_part(
    fixed: np.ndarray, moving: np.ndarray, model: TransformModel, unmoved: np.ndarray
) -> tuple[np.ndarray, int]:
    """The matrix between centred points, and its model's parameter count. `unmoved` is the matrix of no motion.

    Points near one line, or in a volume near one plane, cannot show a mirror or a stretch.
    """
    dimension, counts, determinant = model.dimension, LINEAR_MODELS[model.dimension], np.linalg.det(unmoved)
    spread = np.linalg.svd(fixed, compute_uv=False)
    is_spanning = len(fixed) > dimension and spread[-1] > 0.1 * spread[0]
    left, correlations, right = np.linalg.svd(moving.T @ fixed)
    fits, name = [], "similarity" if model.includes("similarity") else "rigid"
    for handedness in (1, -1) if is_spanning else (1,):
        signs = np.append(np.ones(dimension - 1), handedness * np.sign(determinant * np.linalg.det(left @ right)))
        scale = (name == "similarity" and correlations @ signs / np.square(fixed).sum()) or abs(determinant) ** (
            1 / dimension
        )
        fits.append((scale * left * signs @ right, counts[name]))
    if is_spanning and model.includes("affine") and len(fixed) > dimension + 1:
        fits.append((np.linalg.lstsq(fixed, moving)[0].T, counts["affine"]))
    best = fits[0]
    for fit in fits[1:]:
        residual, best_residual = (np.linalg.norm(fixed @ matrix.T - moving) for matrix, _ in (fit, best))
        if residual < _MAX_RESIDUAL_RATIO * best_residual and np.linalg.cond(fit[0]) < 100:
            best = fit
    return best
