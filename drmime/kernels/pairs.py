"""Filling a tile with pairs of features: draw a point, map it to the moving image, and read both."""

from typing import NamedTuple

from drmime.kernels.critic import TILE, CriticLayout, make_critic_layout
from drmime.kernels.flow import get_field_size, integrate_step
from drmime.kernels.lanes import Array, F, Record, Value, WorkGroup, device_function, gather
from drmime.kernels.points import (
    Point,
    add_points,
    divide_value,
    multiply_points,
    read_point,
    scale_point,
    store_point,
    subtract_points,
)
from drmime.kernels.sampling import (
    FEATURES_PER_WORD,
    are_unmasked,
    gather_corners,
    interpolate_feature,
    locate_neighbours,
    map_to_fixed_plane,
)
from drmime.kernels.state import Images, Training


class ScratchLayout(NamedTuple):
    """Rows of scratch, one `TILE` wide, that follow those of `CriticLayout`."""

    usable: int
    gradients: int
    """Of each moving feature, along each axis."""
    trajectory: int
    """The point in cells before each step, and after the last in the state's coordinates."""
    input_gradients: int
    terms: int
    """Of the bound: which true and shuffled pairs are usable, the true ones' scores and the others' exponentials."""
    end: int


@device_function
def count_inputs(words: int) -> int:
    """The critic's inputs are the moving features, their products with the fixed ones, those, and the level."""
    return 3 * FEATURES_PER_WORD * words + 1


@device_function
def make_layouts(words: int, width: int, steps: int, lanes: int, dimension: int) -> tuple[CriticLayout, ScratchLayout]:
    critic = make_critic_layout(count_inputs(words), width, lanes)
    gradients = critic.end + TILE
    trajectory = gradients + dimension * FEATURES_PER_WORD * words * TILE
    input_gradients = trajectory + dimension * (steps + 1) * TILE
    terms = input_gradients + (2 * FEATURES_PER_WORD * words + 3) // 4 * 4 * TILE
    return critic, ScratchLayout(critic.end, gradients, trajectory, input_gradients, terms, terms + 4 * TILE)


@device_function
def make_training_layouts(work: Training, lanes: int) -> tuple[CriticLayout, ScratchLayout]:
    return make_layouts(work.images.words, work.critics.width, work.fields.steps, lanes, len(work.origin))


@device_function
def deform_sample(group: WorkGroup, scratch: Array, trajectory: int, work: Training, index: int, point: Point) -> Point:
    fields, state = work.fields, work.states[index]
    if fields.steps > 0:
        centre, to_cells = read_point(state["centre_cell"], point), read_point(state["to_cells"], point)
        point, field = add_points(centre, multiply_points(point, to_cells)), index * get_field_size(fields.grid, point)
        for _ in range(fields.steps):
            store_point(group, scratch, trajectory, TILE, point)
            trajectory += len(point) * TILE
            point = integrate_step(fields.grid, fields.velocities, field, F(1) / F(fields.steps), point)
        point = multiply_points(subtract_points(point, centre), divide_value(F(1), to_cells))
    store_point(group, scratch, trajectory, TILE, point)
    return point


@device_function
def read_fixed(
    group: WorkGroup, scratch: Array, critic: CriticLayout, images: Images, patch: Record, column: int, point: Point
) -> Value:
    """Store a point's fixed features in its true and its shuffled column. Returns whether they exist."""
    plane = images.planes[patch["fixed"]]
    first, fractions, usable = locate_neighbours(plane, map_to_fixed_plane(patch, point))
    row = critic.input_rows + 2 * FEATURES_PER_WORD * images.words * critic.pitch + column
    for word in range(images.words):
        words = gather_corners(images.features, plane, first + word * plane["word_stride"], point)
        usable &= are_unmasked(words)
        for shift in range(8, 32, 8):
            value = interpolate_feature(words, shift, fractions)[0]
            group.store(scratch, row, value)
            group.store(scratch, row + TILE, value)
            row += critic.pitch
    return usable


@device_function
def read_moving(
    group: WorkGroup,
    scratch: Array,
    rows: tuple[int, int, int],
    images: Images,
    state: Record,
    patch: Record,
    point: Point,
) -> Value:
    """Store the features at a moving pixel and their gradients; `rows` has the offset of each, and the pitch."""
    row, gradients, pitch = rows
    plane, rotation = images.planes[patch["moving"]], state["rotation"]
    first, fractions, usable = locate_neighbours(plane, point)
    for word in range(images.words):
        words = gather_corners(images.features, plane, first + word * plane["word_stride"], point)
        usable &= are_unmasked(words)
        a, b, c = (
            interpolate_feature(words, 8, fractions),
            interpolate_feature(words, 16, fractions),
            interpolate_feature(words, 24, fractions),
        )
        if word == 0 and images.oriented:
            b, c = _combine_linearly(rotation[0], b, rotation[1], c), _combine_linearly(rotation[2], b, rotation[3], c)
        for value, gradient in (a, b, c):
            group.store(scratch, row, value)
            store_point(group, scratch, gradients, TILE, gradient)
            row += pitch
            gradients += len(point) * TILE
    return usable


@device_function
def _combine_linearly(s: Value, a: tuple[Value, Point], t: Value, b: tuple[Value, Point]) -> tuple[Value, Point]:
    return s * a[0] + t * b[0], add_points(scale_point(a[1], s), scale_point(b[1], t))


@device_function
def finish_inputs(
    group: WorkGroup, scratch: Array, critic: CriticLayout, words: int, level: int, column: int, partner: int
) -> None:
    """Complete a column's inputs, with the moving features of the column `partner`."""
    block = FEATURES_PER_WORD * words * critic.pitch
    for row in range(critic.input_rows, critic.input_rows + block, critic.pitch):
        moving = group.load(scratch, row + partner)
        if partner != column:
            group.store(scratch, row + column, moving)
        group.store(scratch, row + block + column, moving * group.load(scratch, row + 2 * block + column))
    group.store(scratch, critic.input_rows + 3 * block + column, F(0.5) * F(level) - F(1))


@device_function
def select_patch(images: Images, state: Record, level: int, position: int) -> Record:
    """The patch of a level at `position`, from 0 to 65,535."""
    first = gather(state["first_patch"], level)
    return images.patches[first + (position * (gather(state["first_patch"], level + 1) - first) >> 16)]
