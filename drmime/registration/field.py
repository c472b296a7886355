"""The planar deformation's part of the training state: its modes, their learning rates and their prior."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.cpab.integration import unpack_velocities
from drmime.geometry.mapping import Deformation
from drmime.kernels.flow import CellGrid
from drmime.kernels.lanes import pad_count
from drmime.kernels.mine import sample_tile
from drmime.kernels.modes import (
    count_rebuild_tasks,
    count_update_tasks,
    get_update_scratch_size,
    rebuild_velocities,
    update_with_modes,
)
from drmime.kernels.state import ADAM_PLANES, AMPLITUDE_PLANES, MODE_PRECISIONS, MODE_RATES, Fields, Training
from drmime.registration import modes
from drmime.registration.schedule import Stage
from drmime.registration.state import FieldState, OptimizationState

_VALUES, _SQUARES = (slice(first, MODE_RATES, ADAM_PLANES) for first in (0, 2))
_MAX_MODES = 32
_MIN_WAVE_COUNT = 3.5
_PIXELS_FOR_ONE_WAVE = 80
_HALF_RATE_FREQUENCY = 3.0
_MEMBRANE_WEIGHT, _BENDING_WEIGHT = 8.0, 0.003


def count_cells(state: OptimizationState) -> tuple[int, ...]:
    return state.model.cells, state.model.cells


def run_iterations(
    backend: Backend, work: Training, stage: Stage, states: Sequence[OptimizationState], tile_scratch_size: int
) -> None:
    launches = (
        Launch(sample_tile, work.tiles, tile_scratch_size),
        Launch(update_with_modes, count_update_tasks(work.fields), get_update_scratch_size(work.fields)),
        Launch(rebuild_velocities, count_rebuild_tasks(work.fields)),
    )
    backend.repeat(launches, work, len(states), stage.iterations)


def upload_fields(backend: Backend, states: Sequence[OptimizationState], sample_count: int) -> Fields:
    """The fields of `states`, which have the same cells and steps. An iteration draws `sample_count` samples."""
    cells, steps = states[0].model.cells, states[0].model.flow_steps
    pitch = pad_count(cells + 1)
    grid, mode_count = CellGrid(cells, cells, pitch, False), pad_count(min(_MAX_MODES, cells + 1))
    if not steps:
        unused = backend.empty(1, np.float32)
        return Fields(grid, 0, mode_count, unused, unused, unused, unused, backend.empty(1, np.int32))
    basis = modes.compute_basis(cells, pitch, mode_count)
    amplitudes = np.zeros((len(states), AMPLITUDE_PLANES, mode_count, mode_count), np.float32)
    velocities = np.zeros((len(states), 2, 2, cells + 1, pitch), np.float32)
    for planes, velocity, state in zip(amplitudes, velocities, states, strict=True):
        frequencies = modes.compute_frequencies(mode_count, *state.domain.half_sides)
        planes[MODE_RATES] = _compute_mode_rates(state, frequencies)
        # The energies of a membrane and a thin plate, in the units of a gradient that is summed over all samples.
        energies = frequencies**2 * (_MEMBRANE_WEIGHT + _BENDING_WEIGHT * frequencies**2)
        planes[MODE_PRECISIONS] = state.model.stiffness * sample_count * energies
        if state.flow is not None:
            known = state.flow.amplitudes.shape[-1]
            if state.flow.precisions is not None:
                planes[MODE_PRECISIONS, :known, :known] = state.flow.precisions
            planes[_VALUES, :known, :known] = state.flow.amplitudes
            velocity[:] = basis[:, : cells + 1] @ planes[_VALUES, None] @ basis.swapaxes(1, 2)
            velocity *= cells / 2 / np.array(state.domain.half_sides)[:, None, None, None]
    rows = basis.reshape(2 * pitch, mode_count)
    return Fields(
        grid,
        steps,
        mode_count,
        basis=backend.upload(np.concatenate([rows.ravel(), rows.T.ravel()])),
        amplitudes=backend.upload(amplitudes),
        half_sums=backend.empty(len(states) * 4 * mode_count * pitch, np.float32),
        velocities=backend.upload(velocities),
        gradients=backend.zeros(velocities.size, np.int32),
    )


def download_fields(backend: Backend, states: Sequence[OptimizationState], fields: Fields) -> list[FieldState | None]:
    if not fields.steps:
        return [None] * len(states)
    vertices = fields.grid.columns + 1
    amplitudes = backend.download(fields.amplitudes).reshape(len(states), -1, fields.modes, fields.modes)
    velocities = backend.download(fields.velocities).reshape(len(states), 2, 2, vertices, -1)[..., :vertices]
    return [
        FieldState(
            planes[_VALUES],
            planes[_SQUARES],
            planes[MODE_PRECISIONS],
            Deformation.from_cells(state.domain.window, *unpack_velocities(velocity.astype(np.float64))),
        )
        for state, planes, velocity in zip(states, amplitudes, velocities, strict=True)
    ]


def fit_field_prior(state: OptimizationState, factor: float = 1.0) -> OptimizationState:
    """`state` with a new seed, and with the prior that its trained field supports, times `factor`."""
    state, flow = replace(state, seed=state.seed + 1), state.flow
    if flow is None or flow.precisions is None:
        return state
    frequencies = modes.compute_frequencies(len(flow.precisions), *state.domain.half_sides)
    curvatures, precisions = flow.curvatures.mean(axis=0), flow.precisions
    trained = (_compute_mode_rates(state, frequencies) > 0) & (curvatures > 0)
    if trained.any():
        curvature = float(np.median(curvatures[trained]))
        precisions = modes.fit_prior(frequencies, flow.amplitudes, curvature, precisions, trained)
    return replace(state, flow=flow._replace(precisions=precisions * factor))


def _compute_mode_rates(state: OptimizationState, frequencies: np.ndarray) -> np.ndarray:
    """Low frequencies learn fastest. Modes that the linear model spans do not learn, and neither do those that are
    so short in pixels that they would fit noise and aliasing."""
    rates = 1 / (1 + (frequencies / _HALF_RATE_FREQUENCY) ** 2)
    rates[0, 0] *= not state.model.includes("translation")
    rates[[0, 1], [1, 0]] *= not state.model.includes("affine")
    pixel_count = 2 * state.domain.radius / state.domain.steps[0]
    return rates * (frequencies < np.pi * max(_MIN_WAVE_COUNT, (pixel_count / _PIXELS_FOR_ONE_WAVE) ** 1.5))
