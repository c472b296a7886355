"""The objective that all frames share: one MINE critic, and the curvature of its score on each pyramid level."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.config.settings import Settings
from drmime.kernels.flow import CellGrid
from drmime.kernels.frames import (
    BLOCK_SIDE,
    PLANE_VIEW,
    SUMS_PER_BLOCK,
    FrameMatch,
    get_match_scratch_size,
    match_block_row,
)
from drmime.kernels.lanes import Array
from drmime.kernels.state import Images
from drmime.preprocessing.levels import Level, Pyramid, compute_orientation_rotations
from drmime.preprocessing.pyramid import build_plane_pyramids
from drmime.registration.batching import run_tasks
from drmime.registration.model import TransformModel
from drmime.registration.movie.motion import Motion, MotionModel
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import make_critic_only_stage, make_main_stage
from drmime.registration.state import CriticState, Domain, OptimizationState

_MIN_STRIDED_SIDES = 240, 120
"""Of the finest level and of the others. Features are smooth, so every second pixel of every second row holds most."""
_MAX_STEP_LENGTH = 0.2
"""Of the flow's integration, in cells. A step is exact within a triangle."""
_POOLING_WEIGHT = 0.25
"""How many mean blocks are added to each block's finite difference, which is noise where it has no content."""
_CALIBRATION_OFFSETS = np.array([[0.35, 0.35], [0.35, -0.35]])
"""In pixels of a level. Frames alternate between the two directions."""


class BlockSums(NamedTuple):
    """Sums over each block of a level. The first axis is the frames, and the last two the blocks' rows and columns."""

    counts: np.ndarray
    scores: np.ndarray
    products: np.ndarray
    """Of the template's and the frame's local contrast."""
    gradients: np.ndarray
    """Of the score, by a displacement in x and in y, in pixels of the level."""
    gradient_products: np.ndarray
    """xx, xy and yy."""


@dataclass(frozen=True)
class Critic:
    state: CriticState
    weights: Array
    """On the device."""
    width: int


class LevelCalibration(NamedTuple):
    """What a typical aligned frame gives on one level, as means over a block's samples."""

    curvatures: np.ndarray
    """(3, rows, columns): xx, xy and yy of the score's negative Hessian."""
    products: np.ndarray
    information: float
    """The precision of a translation, in inverse squared pixels of the finest level."""


@dataclass(frozen=True)
class FrameBatch:
    """Frames and the template of each on the device. All frames are in one atlas, and so are all templates."""

    backend: Backend
    model: MotionModel
    critic: Critic
    templates: Sequence[Pyramid]
    frames: Sequence[Pyramid]

    @property
    def levels(self) -> list[Level]:
        return self.frames[0].levels

    def select_frames(self, indices: Iterable[int]) -> Self:
        templates, frames = zip(*((self.templates[i], self.frames[i]) for i in indices), strict=True)
        return replace(self, templates=templates, frames=frames)

    def get_stride(self, level: int) -> int:
        """The distance between samples, in pixels of `level`."""
        plane = self.levels[level]
        return 2 if math.sqrt(plane.rows * plane.columns) >= _MIN_STRIDED_SIDES[level > 0] else 1

    def evaluate_blocks(
        self, motions: Motion, level: int, *, offsets: np.ndarray | float = 0.0, dense: bool = False
    ) -> BlockSums:
        """Score the frames in one launch, each displaced by its `offsets` in pixels of `level`.

        `motions` has a leading axis for the frames. If `dense`, every pixel is a sample.
        """
        backend, model, count = self.backend, self.model, len(self.frames)
        plane, stride = self.levels[level], self.get_stride(level)
        matrices, velocities, cell = (
            model.compute_matrix(motions),
            model.compute_velocities(motions),
            model.sides / model.cells,
        )
        to_plane = plane.from_full @ matrices @ [[cell[0], 0, -0.5], [0, cell[1], -0.5], [0, 0, 1]]
        views = np.zeros((2, count), PLANE_VIEW)
        views["moving"] = [[p.levels[level].plane for p in pyramids] for pyramids in (self.templates, self.frames)]
        views["rotation"] = np.broadcast_arrays([1, 0, 0, 1], compute_orientation_rotations(matrices[:, :2, :2]))
        views["to_cells"][..., ::2], views["to_cells"][..., 1::2] = (
            (0.5 + offsets) * plane.step / cell,
            plane.step / cell,
        )
        views["to_plane"] = to_plane.reshape(count, -1)
        speeds = np.abs(velocities).reshape(count, -1).max(axis=1)
        views["steps"] = np.minimum(np.ceil(speeds / _MAX_STEP_LENGTH), model.flow_steps)
        rows, columns = (-(-(side - 1) // (BLOCK_SIDE * stride)) for side in (plane.rows, plane.columns))
        phase_count = stride**2 if dense else 1
        work = FrameMatch(
            template=_describe_images(self.templates[0]),
            frame=_describe_images(self.frames[0]),
            views=backend.upload(views.T),
            level=level,
            stride=stride,
            phase_count=phase_count,
            weights=self.critic.weights,
            width=self.critic.width,
            grid=CellGrid(model.cells, model.cells, model.cells + 1, False),
            velocities=backend.upload(velocities.astype(np.float32)),
            block_rows=rows,
            block_columns=columns,
            sums=backend.empty(count * phase_count * rows * columns * SUMS_PER_BLOCK, np.float32),
        )
        scratch_size = get_match_scratch_size(work.width, backend.lanes)
        backend.run(Launch(match_block_row, count * phase_count * rows, scratch_size), work)
        by_phase = backend.download(work.sums).reshape(count, phase_count, rows, columns, -1)
        sums = np.ascontiguousarray(np.moveaxis(by_phase, -1, 2), float).sum(axis=1)
        return BlockSums(sums[:, 0], sums[:, 1], sums[:, 2], sums[:, 3:5], sums[:, 5:])


def _describe_images(pyramid: Pyramid) -> Images:
    """Without patches, which only training reads."""
    return Images(pyramid.atlas.features, pyramid.atlas.planes, pyramid.atlas.planes, 1, True, 1)


def train_critic(
    backend: Backend, settings: Settings, seed: int, planes: Sequence[np.ndarray], previous: Critic | None
) -> Critic:
    """Train one critic on `planes`, which alternate between a template and a frame that is aligned to it."""
    pyramids = build_plane_pyramids(backend, planes, settings.pyramid.levels)
    levels = [list(zip(both[::2], both[1::2], strict=True)) for both in zip(*(p.levels for p in pyramids), strict=True)]
    domain = Domain(pyramids[0].atlas, levels, pyramids[0].levels[0].window)
    state = OptimizationState(TransformModel(0), domain, np.eye(3), seed, previous.state if previous else None)
    stage = make_critic_only_stage(make_main_stage(settings), settings.training.iterations)
    sampling = replace(stage.sampling, candidate_count=1, critic_tile_count=stage.sampling.tile_count)
    stage = replace(stage, sampling=sampling, rates=replace(stage.rates, critic=(1e-2, 5e-4)))
    trained = run_tasks(backend, [train_states([state], stage)])[0][0].critic
    assert trained is not None
    return Critic(trained, backend.upload(trained.weights), stage.critic_width)


def calibrate_level(batch: FrameBatch, motions: Motion, level: int) -> LevelCalibration:
    """In each block, the gradient's outer product gives the curvature's shape and a finite difference its scale."""
    offsets = np.resize(_CALIBRATION_OFFSETS, (len(batch.frames), 2))
    before, sums, after = (batch.evaluate_blocks(motions, level, offsets=sign * offsets) for sign in (-1, 0, 1))
    (x, y), is_comparable = offsets.T, before.counts == after.counts
    measured = np.einsum("fa,fayx,fyx->yx", offsets / 2, before.gradients - after.gradients, is_comparable)
    predicted = np.einsum("af,fayx,fyx->yx", [x * x, 2 * x * y, y * y], sums.gradient_products, is_comparable)
    total = BlockSums(*(part.sum(axis=0) for part in sums))
    measured, predicted = (values + _POOLING_WEIGHT * values.mean() for values in (measured, predicted))
    curvatures = total.gradient_products * (np.maximum(measured, 0) / np.maximum(predicted, 1e-9))
    trace, noise = curvatures[::2].sum(), (sums.gradients**2).sum()
    information = trace**2 / max(noise, 1e-9) / len(offsets) / 2 / batch.levels[level].step ** 2
    counts = np.maximum(total.counts, 1)
    return LevelCalibration(curvatures / counts, total.products / counts, float(information))
