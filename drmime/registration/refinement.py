"""Continue on finer levels while they carry information: whole levels while those are affordable, then patches."""

import math
from dataclasses import replace

import numpy as np

from drmime.geometry.box import Box
from drmime.preprocessing.pyramid import DeviceImage, ImagePair, PyramidSpec
from drmime.preprocessing.source import ImageRegion, ImageSource
from drmime.registration.batching import Task
from drmime.registration.field import fit_field_prior
from drmime.registration.optimizer import train_states
from drmime.registration.problem import RegistrationProblem, request_pyramids
from drmime.registration.schedule import make_refinement_stage
from drmime.registration.state import CriticState, Domain, OptimizationState

_MIN_EXPECTED_GAIN = 12.0
"""The finest level's bound in nats, which says that detail is shared, times its pixel size, which is what to gain."""
_MIN_INFORMATION = 0.1
_MIN_STEP_RATIO = 1.4
_MAX_WHOLE_SIDE = 1450
_PATCH_SIDE = 96
_PATCHES_PER_SIDE = 20


def benefits_from_refinement(problem: RegistrationProblem, state: OptimizationState) -> bool:
    ratio, information = state.domain.steps[0] / _get_finest_step(problem, state), state.information[0]
    informative = information >= _MIN_INFORMATION and information * ratio >= _MIN_EXPECTED_GAIN
    return bool(problem.settings.pyramid.finer and ratio >= _MIN_STEP_RATIO and informative)


def refine_state(problem: RegistrationProblem, state: OptimizationState) -> Task[OptimizationState]:
    """Each round trains on one or two levels, down to a quarter of the last round's pixel size."""
    history = state.history
    while benefits_from_refinement(problem, state):
        step, scale, finest = float(state.domain.steps[0]), state.scale, _get_finest_step(problem, state)
        fixed_side, moving_side = (max(image.sides) for image in problem.images)
        finer = max(finest, max(fixed_side, moving_side / scale) / _MAX_WHOLE_SIDE)
        if finer < step / _MIN_STEP_RATIO:
            pairs = [_load_whole_level(problem, finer, scale)]
        else:
            finer = max(finest, step / 4)
            pairs = _load_patches(problem, state, finer)
        if not pairs:
            break
        level_count = 2 if step / finer > 2.5 else 1
        steps = finer, finer * scale
        specs = [PyramidSpec(image, own, level_count) for pair in pairs for image, own in zip(pair, steps, strict=True)]
        pyramids = yield from request_pyramids(specs, state.domain.atlas.feature_types)
        patches = [
            list(zip(f.levels, m.levels, strict=False)) for f, m in zip(pyramids[::2], pyramids[1::2], strict=True)
        ]
        levels = [[patch[k] for patch in patches if k < len(patch)] for k in range(max(map(len, patches)))]
        # The images now hold the field more firmly, and so does the prior.
        state, radius = fit_field_prior(state, step / finer), state.domain.radius / finer
        cells = max(state.model.cells, 63 if radius < 3000 else 127)
        state = replace(
            state,
            model=replace(state.model, flow_steps=4 if state.model.flow_steps else 0, cells=cells),
            domain=Domain(pyramids[0].atlas, levels, state.domain.window),
            critic=state.critic and CriticState(state.critic.weights),
            history=np.zeros(0),
        )
        (state,) = yield from train_states([state], make_refinement_stage(problem.main_stage, radius))
        history = _join_histories(history, state.history)
    return replace(state, history=history)


def _get_finest_step(problem: RegistrationProblem, state: OptimizationState) -> float:
    """The smallest pixel size that both images resolve along both axes, in fixed pixels."""
    fixed, moving = (max(image.region.step) / min(image.region.step) for image in problem.images)
    return max(fixed, moving / state.scale)


def _join_histories(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    history = np.full(np.add(earlier.shape, later.shape), np.nan, np.float32)
    history[: len(earlier), later.shape[1] :], history[len(earlier) :, : later.shape[1]] = earlier, later
    return history


def _load_whole_level(problem: RegistrationProblem, step: float, scale: float) -> ImagePair:
    fixed, moving = (
        image
        if max(image.region.step) <= own
        else DeviceImage.upload(problem.backend, source.overview(math.ceil(max(source.size) / own)), image.statistics)
        for source, image, own in zip(problem.sources, problem.images, (step, step * scale), strict=True)
    )
    return fixed, moving


def _load_patches(problem: RegistrationProblem, state: OptimizationState, step: float) -> list[ImagePair]:
    """A lattice of fixed patches over the window, each with the part of the moving image that it maps to."""
    backend, (fixed_source, moving_source), steps = problem.backend, problem.sources, (step, step * state.scale)
    sides = state.domain.sides
    patch = np.minimum(_PATCH_SIDE * step, sides)
    counts = np.minimum(np.ceil(sides / patch), np.ceil(_PATCHES_PER_SIDE * sides / math.sqrt(sides.prod())))
    along = (np.linspace(0, side, int(count)) for side, count in zip(sides - patch, counts, strict=True))
    origins = np.stack(np.meshgrid(*along), axis=-1).reshape(-1, 1, 2) + state.domain.window[:2]
    outlines = origins + np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * patch
    requested = []
    for outline, mapped in zip(outlines, state.mapping.to_moving(outlines), strict=True):
        boxes = _bound_points(outline, 0, fixed_source.size), _bound_points(mapped, 6 * steps[1], moving_source.size)
        if all(min(b[2] - b[0], b[3] - b[1]) > _PATCH_SIDE / 4 * own for b, own in zip(boxes, steps, strict=True)):
            requested.append(boxes)
    fixed = backend.map(lambda boxes: _read_patch(fixed_source, boxes[0], steps[0]), requested)
    moving = backend.map(lambda boxes: _read_patch(moving_source, boxes[1], steps[1]), requested)
    pairs = []
    for regions in zip(fixed, moving, strict=True):
        masks = [_crop_mask(region, image) for region, image in zip(regions, problem.images, strict=True)]
        if min(mask.mean() for mask in masks) > 0.25:
            first, second = (
                DeviceImage.upload(backend, region, replace(image.statistics, mask=mask))
                for region, image, mask in zip(regions, problem.images, masks, strict=True)
            )
            pairs.append((first, second))
    return pairs


def _read_patch(source: ImageSource, box: Box, step: float) -> ImageRegion:
    region = source.detail(box, step)
    return replace(region, pixels=region.pixels.copy())  # A slice would keep its whole tile in memory.


def _bound_points(points: np.ndarray, margin: float, size: tuple[int, int]) -> Box:
    left, top = np.clip(points.min(axis=0) + 0.5 - margin, 0, size).astype(int).tolist()
    right, bottom = np.clip(points.max(axis=0) + 0.5 + margin, 0, size).astype(int).tolist()
    return left, top, right, bottom


def _crop_mask(part: ImageRegion, whole: DeviceImage) -> np.ndarray:
    """The whole image's mask over a part of it, combined with the part's own."""
    mask = whole.statistics.mask
    shape = (16, 16) if part.mask is None else part.mask.shape
    for axis in (0, 1):
        side, whole_side = (region.pixels.shape[1 - axis] * region.step[axis] for region in (part, whole.region))
        centres = part.origin[axis] + (np.arange(shape[1 - axis]) + 0.5) / shape[1 - axis] * side
        mask = mask.take((centres / whole_side * mask.shape[1 - axis]).astype(int), axis=1 - axis, mode="clip")
    return mask if part.mask is None else mask & part.mask
