"""The update of a volume's velocity field, which is a blur of one parameter for each vertex and component."""

from typing import NamedTuple

from drmime.kernels.adam import apply_adam_step
from drmime.kernels.blur import Blur, finish_blur, start_blur
from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    device_function,
    divmod_index,
    gather,
    maximum,
    minimum,
    to_float,
    where,
)
from drmime.kernels.state import GRADIENT_UNIT, VolumeFields


class FieldUpdate(NamedTuple):
    """A task of either kernel is one slice of one component."""

    fields: VolumeFields
    blur: Blur
    """From the velocities' gradient to the parameters, which the blurred gradient updates."""
    moments: Array
    states: Array
    rates: Array
    membrane_weight: Value
    """Of the squared differences between neighbouring vertices, in the units of the gradient."""


@device_function
def collect_gradient(group: WorkGroup, task: int, scratch: Array, work: FieldUpdate) -> None:
    """Add up and clear the copies of the gradient, and add that of the membrane's energy."""
    fields, lattice = work.fields, work.blur.lattice
    velocities, pitch, area = fields.velocities, lattice.pitch, lattice.rows * lattice.pitch
    depth = divmod_index(task, lattice.slices)[1]
    front, back = area if depth > 0 else 0, area if depth < lattice.slices - 1 else 0
    weight = work.membrane_weight * work.rates[work.states[0]["sampled"]]["stiffness"]
    for i in group.each(area):
        index, (row, column) = task * area + i, divmod_index(i, pitch)
        total = group.load(fields.gradients, index)
        group.store(fields.gradients, index, 0)
        for copy in range(1, fields.copy_count):
            total += group.load(fields.gradients, copy * len(velocities) + index)
            group.store(fields.gradients, copy * len(velocities) + index, 0)
        centre, columns = group.load(velocities, index), group.indices(column)
        above, below = pitch if row > 0 else 0, pitch if row < lattice.rows - 1 else 0
        laplacian = gather(velocities, index - column + minimum(columns + 1, lattice.columns - 1)) - centre
        laplacian += gather(velocities, index - column + maximum(columns - 1, 0)) - centre
        for offset in (-above, below, -front, back):
            laplacian += group.load(velocities, index + offset) - centre
        gradient = to_float(total) * F(GRADIENT_UNIT) + weight * laplacian
        group.store(work.blur.source, index, where(columns < lattice.columns, gradient, F(0)))


@device_function
def step_field_parameters(group: WorkGroup, task: int, scratch: Array, work: FieldUpdate) -> None:
    blur, state = work.blur, work.states[0]
    area, parameters = blur.lattice.rows * blur.lattice.pitch, blur.target
    rate = work.rates[state["sampled"]]["field"] * state["to_cells"][0]
    start_blur(group, scratch, blur, task)
    for i in group.each(area):
        first, second = task * area + i, task * area + i + len(parameters)
        means, squares = group.load(work.moments, first), group.load(work.moments, second)
        gradient = finish_blur(group, scratch, blur, i)
        value, means, squares = apply_adam_step(group.load(parameters, first), means, squares, gradient, rate, F(0))
        group.store(parameters, first, value)
        group.store(work.moments, first, means)
        group.store(work.moments, second, squares)
