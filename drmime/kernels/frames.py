"""The critic's score of movie frames against their templates, and its gradient, on a lattice of a level's pixels.

The gradient is taken through the template, whose slopes are almost free of noise, and not through the frame.
"""

from typing import NamedTuple

import numpy as np

from drmime.kernels.critic import (
    TILE,
    CriticLayout,
    compute_input_gradient,
    compute_output,
    load_weights,
    run_backward,
    run_forward,
)
from drmime.kernels.flow import CellGrid, get_plane_size, integrate_step
from drmime.kernels.lanes import Array, F, WorkGroup, device_function, divmod_index, maximum, to_float, where
from drmime.kernels.pairs import ScratchLayout, finish_inputs, make_layouts, read_moving
from drmime.kernels.points import project_point
from drmime.kernels.products import compute_four_dots
from drmime.kernels.sampling import FEATURES_PER_WORD
from drmime.kernels.state import Images

BLOCK_SIDE = 8
"""A block of samples fills one tile."""
SUMS_PER_BLOCK = 8
"""Usable samples; their scores; the product of the first features; the gradient's x and y; its xx, xy and yy."""
_BLOCK_BITS = 3
_INPUT_GRADIENT_ROWS = 12

PLANE_VIEW = np.dtype(
    [
        ("moving", np.int32),  # The plane's index
        ("rotation", np.float32, 4),  # Brings its orientation features into the template's frame
        ("to_cells", np.float32, 4),  # Offset and scale in x, then in y, from the template's plane
        ("to_plane", np.float32, 9),  # From cells, after the flow
        ("steps", np.int32),  # Of the flow
    ],
    align=True,
)


class FrameMatch(NamedTuple):
    template: Images
    frame: Images
    """One word of features each."""
    views: Array
    """For each frame, a PLANE_VIEW of its template and then one of itself."""
    level: int
    stride: int
    """Pixels of the level between samples."""
    phase_count: int
    """How many of the `stride * stride` interleaved lattices are sampled."""
    weights: Array
    width: int
    """Of the critic."""
    grid: CellGrid
    velocities: Array
    """A field for each frame."""
    block_rows: int
    block_columns: int
    sums: Array
    """`SUMS_PER_BLOCK` for each block. A task is a row of blocks, of one lattice of one frame."""


def get_match_scratch_size(width: int, lanes: int) -> int:
    return make_layouts(1, width, 0, lanes, 2)[1].end + _INPUT_GRADIENT_ROWS * TILE


@device_function
def _read_block(
    group: WorkGroup,
    scratch: Array,
    critic: CriticLayout,
    layout: ScratchLayout,
    work: FrameMatch,
    left: int,
    task: int,
) -> None:
    """Samples lie midway between four template pixels, where the bilinear slopes are central differences."""
    lattice, row = divmod_index(task, work.block_rows)
    index, phase = divmod_index(lattice, work.phase_count)
    template, frame, top = work.views[2 * index], work.views[2 * index + 1], row * BLOCK_SIDE
    to_cells, (phase_y, phase_x) = frame["to_cells"], divmod_index(phase, work.stride)
    field = index * 4 * get_plane_size(work.grid)
    for i in group.each(TILE):
        x = to_float(((group.indices(i) & BLOCK_SIDE - 1) + left) * work.stride + phase_x) + F(0.5)
        y = to_float(((group.indices(i) >> _BLOCK_BITS) + top) * work.stride + phase_y) + F(0.5)
        u, v = to_cells[0] + to_cells[1] * x, to_cells[2] + to_cells[3] * y
        for _ in range(frame["steps"]):
            u, v = integrate_step(work.grid, work.velocities, field, F(1) / F(frame["steps"]), (u, v))
        (u, v), depth = project_point(frame["to_plane"], (u, v), F(1))
        inverse_depth = F(1) / maximum(depth, F(1e-3))
        rows = critic.input_rows + i, layout.gradients + i, critic.pitch
        usable = read_moving(group, scratch, rows, work.frame, frame, frame, (u * inverse_depth, v * inverse_depth))
        rows = critic.input_rows + 2 * FEATURES_PER_WORD * critic.pitch + i, layout.gradients + i, critic.pitch
        usable &= read_moving(group, scratch, rows, work.template, template, template, (x, y))
        group.store(scratch, critic.output_gradient + i, where(usable, F(1), F(0)))
        finish_inputs(group, scratch, critic, 1, work.level, i, i)
    group.sync()


@device_function
def _store_terms(group: WorkGroup, scratch: Array, critic: CriticLayout, layout: ScratchLayout) -> None:
    """Put each sample's `SUMS_PER_BLOCK` terms in the first hidden layer's rows."""
    products, pitch = critic.input_rows + FEATURES_PER_WORD * critic.pitch, critic.pitch
    for i in group.each(TILE):
        usable = group.load(scratch, critic.output_gradient + i)
        gx = gy = usable * F(0)
        for k in range(FEATURES_PER_WORD):
            at = layout.end + (FEATURES_PER_WORD + k) * TILE + i
            error = group.load(scratch, at) * group.load(scratch, critic.input_rows + k * pitch + i)
            error += group.load(scratch, at + FEATURES_PER_WORD * TILE)
            # To move the frame's sample one way is to move the template's the other way.
            gx -= error * group.load(scratch, layout.gradients + 2 * k * TILE + i)
            gy -= error * group.load(scratch, layout.gradients + (2 * k + 1) * TILE + i)
        score, product = usable * compute_output(group, scratch, critic, i), usable * group.load(scratch, products + i)
        at = critic.hidden1 + i
        for term in (usable, score, product, gx, gy, gx * gx, gx * gy, gy * gy):
            group.store(scratch, at, term)
            at += pitch
    group.sync()


@device_function
def match_block_row(group: WorkGroup, task: int, scratch: Array, work: FrameMatch) -> None:
    critic, layout = make_layouts(1, work.width, 0, group.lanes(), 2)
    load_weights(group, scratch, critic, work.weights, 0)
    for column in range(work.block_columns):
        _read_block(group, scratch, critic, layout, work, column * BLOCK_SIDE, task)
        run_forward(group, scratch, critic, TILE)
        run_backward(group, scratch, critic, TILE)
        compute_input_gradient(group, scratch, critic, 3 * FEATURES_PER_WORD, layout.end)
        group.sync()
        _store_terms(group, scratch, critic, layout)
        for part in group.each_single(SUMS_PER_BLOCK // 4):
            first = critic.hidden1 + 4 * part * critic.pitch
            sums = compute_four_dots(group, scratch, first, critic.pitch, critic.ones, TILE)
            at = (task * work.block_columns + column) * SUMS_PER_BLOCK + 4 * part
            work.sums[at], work.sums[at + 1], work.sums[at + 2], work.sums[at + 3] = sums
        group.sync()
