"""The update of planar velocity fields, which are sums of smooth modes."""

from drmime.kernels.adam import apply_adam_step
from drmime.kernels.flow import get_plane_size
from drmime.kernels.lanes import Array, F, Record, WorkGroup, device_function, divmod_index
from drmime.kernels.products import compute_four_sums, store_four
from drmime.kernels.state import (
    ADAM_PLANES,
    AMPLITUDE_PLANES,
    GRADIENT_UNIT,
    MODE_PRECISIONS,
    MODE_RATES,
    Fields,
    Training,
)
from drmime.kernels.update import UPDATE_SCRATCH_SIZE, UPDATE_TASK_COUNT, update_parameters


@device_function
def count_update_tasks(fields: Fields) -> int:
    """For each state: those of `update_parameters`, then each component's modes in blocks of four rows."""
    return UPDATE_TASK_COUNT + (fields.modes // 2 if fields.steps > 0 else 0)


@device_function
def count_rebuild_tasks(fields: Fields) -> int:
    return fields.grid.rows // 4 + 1 if fields.steps > 0 else 0


def get_update_scratch_size(fields: Fields) -> int:
    return max(8 * fields.grid.pitch + 4 * fields.modes, UPDATE_SCRATCH_SIZE)


@device_function
def _update_modes(
    group: WorkGroup, scratch: Array, fields: Fields, state: Record, index: int, part: int, rates: Record
) -> None:
    """Project the velocities' gradient on four rows of modes, step their amplitudes, and sum them along x again."""
    modes, pitch, plane = fields.modes, fields.grid.pitch, get_plane_size(fields.grid)
    component, block = divmod_index(part, modes // 4)
    points, amplitudes, to_cells = 2 * pitch, fields.amplitudes, state["to_cells"][component]
    for point in group.each(points):
        centres, column = divmod_index(point, pitch)
        layout = centres * pitch * modes + 4 * block, 1, modes
        first = (4 * index + 2 * component + centres) * plane + column
        sums = compute_four_sums(group, fields.basis, layout, fields.gradients, first, pitch, fields.grid.rows + 1)
        store_four(group, scratch, point, points, sums)
    group.sync()
    mode_offset, area = 4 * points, modes * modes
    for mode in group.each(modes):
        sums = compute_four_sums(group, scratch, (0, points, 1), fields.basis, mode, modes, points)
        store_four(group, scratch, mode_offset + mode, modes, sums)
    group.sync()
    for i in group.each(4 * modes):
        first = index * AMPLITUDE_PLANES * area + 4 * block * modes + i
        at, gradient = (
            first + ADAM_PLANES * component * area,
            group.load(scratch, mode_offset + i) * (to_cells * F(GRADIENT_UNIT)),
        )
        value, mean, square = apply_adam_step(
            group.load(amplitudes, at),
            group.load(amplitudes, at + area),
            group.load(amplitudes, at + 2 * area),
            gradient,
            group.load(amplitudes, first + MODE_RATES * area) * rates["field"],
            group.load(amplitudes, first + MODE_PRECISIONS * area) * rates["stiffness"],
        )
        group.store(amplitudes, at, value)
        group.store(amplitudes, at + area, mean)
        group.store(amplitudes, at + 2 * area, square)
        group.store(scratch, mode_offset + i, value * to_cells)
    group.sync()
    for point in group.each(points):
        sums = compute_four_sums(
            group, scratch, (mode_offset, modes, 1), fields.basis, points * modes + point, points, modes
        )
        store_four(
            group, fields.half_sums, ((2 * index + component) * modes + 4 * block) * points + point, points, sums
        )


@device_function
def update_with_modes(group: WorkGroup, task: int, scratch: Array, work: Training) -> None:
    index, part = divmod_index(task, count_update_tasks(work.fields))
    state = work.states[index]
    if part < UPDATE_TASK_COUNT:
        update_parameters(group, index * UPDATE_TASK_COUNT + part, scratch, work)
    else:
        _update_modes(group, scratch, work.fields, state, index, part - UPDATE_TASK_COUNT, work.rates[state["sampled"]])


@device_function
def rebuild_velocities(group: WorkGroup, task: int, scratch: Array, work: Training) -> None:
    """Finish the modes' sum along y for four rows of vertices, and clear their gradients."""
    fields = work.fields
    modes, pitch = fields.modes, fields.grid.pitch
    index, block = divmod_index(task, count_rebuild_tasks(fields))
    for item in group.each(4 * pitch):
        plane, column = divmod_index(item, pitch)
        layout = ((plane & 1) * pitch + 4 * block) * modes, modes, 1
        first = (2 * index + (plane >> 1)) * modes * 2 * pitch + (plane & 1) * pitch + column
        at = (4 * index + plane) * get_plane_size(fields.grid) + 4 * block * pitch + column
        row = 4 * block
        for velocity in compute_four_sums(group, fields.basis, layout, fields.half_sums, first, 2 * pitch, modes):
            if row <= fields.grid.rows:
                group.store(fields.velocities, at, velocity)
                group.store(fields.gradients, at, 0)
            at, row = at + pitch, row + 1
