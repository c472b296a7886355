"""A volume's deformation in the training state: a lattice of parameters whose blur is the velocity field."""

import math
from collections.abc import Sequence

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.geometry.mapping import Deformation
from drmime.kernels.blur import Blur, Lattice, blur_slice, get_blur_scratch_size
from drmime.kernels.critic import TILE
from drmime.kernels.lanes import pad_count
from drmime.kernels.mine import sample_tile_range
from drmime.kernels.state import Training, VolumeFields
from drmime.kernels.tetrahedra import CubeGrid, get_block_size
from drmime.kernels.update import UPDATE_SCRATCH_SIZE, UPDATE_TASK_COUNT, update_parameters
from drmime.kernels.velocities import FieldUpdate, collect_gradient, step_field_parameters
from drmime.preprocessing.filters import make_gaussian_taps
from drmime.registration.schedule import Stage
from drmime.registration.state import FieldState, OptimizationState

_SMOOTHING = 1.0
"""The blur's standard deviation, in cells."""
_RADIUS = 3
_MAX_COPIES = 16
_MIN_TILES_PER_THREAD = 32
_MEMBRANE_WEIGHT = 1.0


def count_cells(state: OptimizationState) -> tuple[int, ...]:
    return tuple(max(2, round(state.model.cells * half_side)) for half_side in state.domain.half_sides)


def upload_fields(backend: Backend, states: Sequence[OptimizationState], sample_count: int) -> VolumeFields:
    """The field of `states`: one state, unless there is no deformation. An iteration draws `sample_count` samples."""
    (columns, rows, slices), steps = count_cells(states[0]), states[0].model.flow_steps
    grid = CubeGrid(columns, rows, slices, pad_count(columns + 1 + _RADIUS), False)
    task_count = tile_count = len(states) * sample_count // TILE
    if not backend.adds_atomically:
        task_count = max(1, min(backend.threads, _MAX_COPIES, tile_count // _MIN_TILES_PER_THREAD))
    if not steps:
        return VolumeFields(grid, 0, backend.empty(1, np.float32), backend.empty(1, np.int32), 1, task_count)
    (state,) = states
    velocities = np.zeros((3, slices + 1, rows + 1, grid.pitch), np.float32)
    if state.flow is not None:
        deformation = state.flow.deformation
        velocities[..., : columns + 1] = np.moveaxis(deformation.corners / deformation.cell, -1, 0)
    copy_count = 1 if backend.adds_atomically else task_count
    gradients = backend.zeros(copy_count * velocities.size, np.int32)
    return VolumeFields(grid, steps, backend.upload(velocities), gradients, copy_count, task_count)


def run_iterations(
    backend: Backend, work: Training, stage: Stage, states: Sequence[OptimizationState], tile_scratch_size: int
) -> None:
    """The field is trained from zero."""
    fields, grid = work.fields, work.fields.grid
    steps: list[tuple[Launch, object]] = [
        (Launch(sample_tile_range, fields.task_count, tile_scratch_size), work),
        (Launch(update_parameters, len(states) * UPDATE_TASK_COUNT, UPDATE_SCRATCH_SIZE), work),
    ]
    if fields.steps:
        lattice, size = Lattice(grid.columns + 1, grid.rows + 1, grid.slices + 1, grid.pitch), 3 * get_block_size(grid)
        taps, parameters = backend.upload(make_gaussian_taps(_SMOOTHING, _RADIUS)), backend.zeros(size, np.float32)
        blur = Blur(lattice, taps, backend.empty(size, np.float32), parameters)
        # The images' gradient is a sum over the samples, of which a cell has this many.
        domain, cell_count = states[0].domain, math.prod(grid[:3])
        coverage = 1 if domain.boxes is None else np.diff(domain.boxes, axis=1).prod(axis=2).sum() / domain.sides.prod()
        weight = _MEMBRANE_WEIGHT * states[0].model.stiffness * work.tiles * TILE / (coverage * cell_count)
        moments = backend.zeros(2 * size, np.float32)
        update = FieldUpdate(fields, blur, moments, work.states, work.rates, np.float32(weight))
        task_count, scratch_size = 3 * lattice.slices, get_blur_scratch_size(lattice, len(taps))
        steps += [
            (Launch(collect_gradient, task_count), update),
            (Launch(step_field_parameters, task_count, scratch_size), update),
            (Launch(blur_slice, task_count, scratch_size), Blur(lattice, taps, parameters, fields.velocities)),
        ]
    backend.iterate(steps, stage.iterations)


def download_fields(
    backend: Backend, states: Sequence[OptimizationState], fields: VolumeFields
) -> list[FieldState | None]:
    if not fields.steps:
        return [None] * len(states)
    grid, domain = fields.grid, states[0].domain
    velocities = backend.download(fields.velocities).reshape(3, grid.slices + 1, grid.rows + 1, -1)
    corners = np.moveaxis(velocities[..., : grid.columns + 1], 0, -1)
    deformation = Deformation.from_cells(domain.window, corners, None)
    mean_square = np.mean(np.square(deformation.corners), axis=(0, 1, 2))
    return [FieldState(np.sqrt(mean_square) / domain.radius, np.zeros(0), None, deformation)]
