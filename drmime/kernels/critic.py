"""The MINE network: two hidden ReLU layers and one output, on a tile of samples.

A tile is stored in a work group's scratch as rows, with a column for each sample: first the `TILE` true pairs, then as
many shuffled ones. The row of ones lies between the inputs and the first layer, and so gives both layers a bias.
"""

from typing import NamedTuple

from drmime.kernels.lanes import (
    LANES,
    Array,
    F,
    Value,
    WorkGroup,
    device_function,
    divmod_index,
    gather,
    maximum,
    where,
)
from drmime.kernels.products import compute_four_dots, compute_four_sums, store_four

TILE = 64


class CriticLayout(NamedTuple):
    """The offset of each part of a tile in scratch. The weights come first and the inputs after them."""

    inputs: int
    width: int
    pitch: int
    input_rows: int
    ones: int
    hidden1: int
    hidden2: int
    gradients1: int
    gradients2: int
    output_gradient: int
    end: int


@device_function
def count_weights(inputs: int, width: int) -> int:
    """Layer 1 is `width` rows of inputs then bias, layer 2 as many of bias then inputs, and the output one row."""
    return (width * (inputs + width + 3) + LANES - 1) // LANES * LANES


@device_function
def make_critic_layout(inputs: int, width: int, lanes: int) -> CriticLayout:
    """`width` is a multiple of four. An odd pitch spreads a GPU's rows over its memory banks."""
    pitch = 2 * TILE + lanes
    first = count_weights(inputs, width)
    ones = first + inputs * pitch
    hidden, layer = ones + pitch, width * pitch
    last = hidden + 4 * layer
    return CriticLayout(
        inputs,
        width,
        pitch,
        first,
        ones,
        hidden,
        hidden + layer,
        hidden + 2 * layer,
        hidden + 3 * layer,
        last,
        last + pitch,
    )


@device_function
def load_weights(group: WorkGroup, scratch: Array, critic: CriticLayout, weights: Array, first: int) -> None:
    for i in group.each(critic.input_rows):
        group.store(scratch, i, group.load(weights, first + i))
    for i in group.each(2 * TILE):
        group.store(scratch, critic.ones + i, F(1))


@device_function
def _compute_layer(
    group: WorkGroup, scratch: Array, critic: CriticLayout, layer: tuple[int, int, int, int], columns: int
) -> None:
    weights, source, count, target = layer
    for item in group.each(critic.width // 4 * columns):
        block, column = divmod_index(item, columns)
        layout = weights + 4 * block * count, count, 1
        a, b, c, d = compute_four_sums(group, scratch, layout, scratch, source + column, critic.pitch, count)
        active = maximum(a, F(0)), maximum(b, F(0)), maximum(c, F(0)), maximum(d, F(0))
        store_four(group, scratch, target + 4 * block * critic.pitch + column, critic.pitch, active)
    group.sync()


@device_function
def run_forward(group: WorkGroup, scratch: Array, critic: CriticLayout, columns: int) -> None:
    """Fill the hidden layers from the inputs."""
    second = critic.width * (critic.inputs + 1)
    _compute_layer(group, scratch, critic, (0, critic.input_rows, critic.inputs + 1, critic.hidden1), columns)
    _compute_layer(group, scratch, critic, (second, critic.ones, critic.width + 1, critic.hidden2), columns)


@device_function
def compute_output(group: WorkGroup, scratch: Array, critic: CriticLayout, column: int) -> Value:
    weights = critic.width * (critic.inputs + critic.width + 2)
    layout = weights, 0, 1
    return compute_four_sums(group, scratch, layout, scratch, critic.hidden2 + column, critic.pitch, critic.width)[0]


@device_function
def run_backward(group: WorkGroup, scratch: Array, critic: CriticLayout, columns: int) -> None:
    """Backpropagate the output gradient to both hidden layers."""
    width, pitch = critic.width, critic.pitch
    second, last = width * (critic.inputs + 1), width * (critic.inputs + width + 2)
    for item in group.each(width // 4 * columns):
        block, column = divmod_index(item, columns)
        output_gradient = group.load(scratch, critic.output_gradient + column)
        for unit in range(4 * block, 4 * block + 4):
            active = group.load(scratch, critic.hidden2 + unit * pitch + column) > F(0)
            unit_gradient = where(active, output_gradient * gather(scratch, last + unit), F(0))
            group.store(scratch, critic.gradients2 + unit * pitch + column, unit_gradient)
    group.sync()
    for item in group.each(width // 4 * columns):
        block, column = divmod_index(item, columns)
        offset = 4 * block * pitch + column
        layout = second + 1 + 4 * block, 1, width + 1
        a, b, c, d = compute_four_sums(group, scratch, layout, scratch, critic.gradients2 + column, pitch, width)
        gradients = (
            where(group.load(scratch, critic.hidden1 + offset) > F(0), a, F(0)),
            where(group.load(scratch, critic.hidden1 + offset + pitch) > F(0), b, F(0)),
            where(group.load(scratch, critic.hidden1 + offset + 2 * pitch) > F(0), c, F(0)),
            where(group.load(scratch, critic.hidden1 + offset + 3 * pitch) > F(0), d, F(0)),
        )
        store_four(group, scratch, critic.gradients1 + offset, pitch, gradients)
    group.sync()


@device_function
def compute_input_gradient(group: WorkGroup, scratch: Array, critic: CriticLayout, inputs: int, first: int) -> None:
    """After `run_backward`, store the gradients of the true pairs' first `inputs` inputs, four rows at a time."""
    for item in group.each((inputs + 3) // 4 * TILE):
        block, column = divmod_index(item, TILE)
        layout = 4 * block, 1, critic.inputs + 1
        gradients = compute_four_sums(
            group, scratch, layout, scratch, critic.gradients1 + column, critic.pitch, critic.width
        )
        store_four(group, scratch, first + 4 * block * TILE + column, TILE, gradients)


@device_function
def compute_weight_gradient(
    group: WorkGroup, scratch: Array, critic: CriticLayout, gradient: Array, first: int
) -> None:
    """Sum the gradient of every weight over the tile, after `run_backward` on all its columns."""
    width, inputs = critic.width, critic.inputs
    for item in group.each_single(width // 4 * (inputs + width + 3)):
        block, source = divmod_index(item, inputs + width + 3)
        if source <= inputs:
            gradients, other_row, offset, stride = (
                critic.gradients1,
                critic.input_rows + source * critic.pitch,
                source,
                inputs + 1,
            )
        elif source <= inputs + width + 1:
            source -= inputs + 1
            gradients, other_row = critic.gradients2, critic.ones + source * critic.pitch
            offset, stride = width * (inputs + 1) + source, width + 1
        else:
            gradients, other_row = critic.hidden2, critic.output_gradient
            offset, stride = width * (inputs + width + 2), 1
        a, b, c, d = compute_four_dots(
            group, scratch, gradients + 4 * block * critic.pitch, critic.pitch, other_row, 2 * TILE
        )
        offset += first + 4 * block * stride
        gradient[offset], gradient[offset + stride] = a, b
        gradient[offset + 2 * stride], gradient[offset + 3 * stride] = c, d
