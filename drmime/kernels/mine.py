"""One tile's part of a training iteration: the Donsker-Varadhan bound and its gradient for critic and transform.

The bound is `mean T(true pairs) - log mean exp T(shuffled pairs)`. Its gradient divides by a moving average of the
second mean, which removes most of a mini-batch's bias and lets tiles work without waiting for each other. Only the
true pairs move the transform: at the best critic the other term's gradient is zero on average, and adds only noise.
"""

import math

from drmime.kernels.critic import (
    TILE,
    CriticLayout,
    compute_input_gradient,
    compute_output,
    compute_weight_gradient,
    load_weights,
    run_backward,
    run_forward,
)
from drmime.kernels.flow import backpropagate_step, get_field_size
from drmime.kernels.lanes import (
    Array,
    F,
    Record,
    Value,
    WorkGroup,
    broadcast_like,
    clamp,
    device_function,
    divmod_index,
    exp,
    maximum,
    sqrt,
    where,
)
from drmime.kernels.pairs import (
    ScratchLayout,
    deform_sample,
    finish_inputs,
    make_training_layouts,
    read_fixed,
    read_moving,
    select_patch,
)
from drmime.kernels.points import (
    Point,
    add_points,
    backproject_point,
    compute_dot,
    divide_value,
    load_point,
    multiply_points,
    project_point,
    read_point,
    repeat_value,
    scale_point,
    store_point,
    subtract_points,
)
from drmime.kernels.products import compute_four_dots
from drmime.kernels.random import hash_counter
from drmime.kernels.sampling import FEATURES_PER_WORD, draw_sample, map_to_moving_plane
from drmime.kernels.state import GRADIENT_UNIT, PARTIAL_SUMS, TRUE_COUNT, Training

MAX_SCORE_EXCESS = 6.0
"""How far, in nats, a score may rise above the shuffled pairs' log mean exponential."""
MAX_STRATIFIED_TILES = 65_535
"""A tile's index and 16 random bits must fit in 32 bits."""
_START_FORCE = 128.0
"""The largest gradient of a start point, in nats per pixel. A tile of them outweighs all image samples together."""


@device_function
def cap_score(score: Value, cap: Value) -> tuple[Value, Value]:
    """A smooth minimum and its derivative. Capping both kinds of pair keeps the bound valid and its gradient finite."""
    excess = score - cap
    smooth_abs = sqrt(excess * excess + F(1))
    return cap + F(0.5) * (excess - smooth_abs), F(0.5) - F(0.5) * excess / smooth_abs


@device_function
def count_partial_sums(critic: CriticLayout) -> int:
    return PARTIAL_SUMS + critic.input_rows


@device_function
def _get_partner_column(column: int) -> int:
    """The true pair whose moving features a column takes. Samples are independent, so any fixed shuffle is valid."""
    return column if column < TILE else (column + TILE // 2) % TILE


@device_function
def _compute_bound_terms(
    group: WorkGroup,
    scratch: Array,
    critic: CriticLayout,
    layout: ScratchLayout,
    state: Record,
    level: int,
    columns: int,
) -> None:
    """Store the terms of the bound, and its gradient with respect to the critic's output."""
    cap = math.log(state["partition"][level] / state["shuffled"][level]) + F(MAX_SCORE_EXCESS)
    for column in group.each(2 * TILE):
        usable = term = output_gradient = broadcast_like(group.load(scratch, layout.usable), F(0))
        if column < columns:
            usable = group.load(scratch, layout.usable + column % TILE)
            usable *= group.load(scratch, layout.usable + _get_partner_column(column))
            score, derivative = cap_score(compute_output(group, scratch, critic, column), cap)
            if column < TILE:
                term, output_gradient = usable * score, usable * derivative * (F(1) / state["usable"][level])
            else:
                term = usable * exp(score)
                output_gradient = term * derivative * (F(-1) / state["partition"][level])
        group.store(scratch, layout.terms + column, usable)
        group.store(scratch, layout.terms + 2 * TILE + column, term)
        group.store(scratch, critic.output_gradient + column, output_gradient)
    group.sync()


@device_function
def _compute_start_force(
    group: WorkGroup, work: Training, state: Record, patch: Record, first: int, point: Point
) -> Point:
    """The gradient that pulls a start point to its target. It rises over the last quarter of the tolerance."""
    target = load_point(group, work.start_points, first + len(point) * TILE, TILE, point)
    target, depth = project_point(patch["to_moving"], target, F(1))
    offset = subtract_points(scale_point(target, F(1) / depth), point)
    distance = sqrt(compute_dot(offset, offset)) + F(1e-6)
    excess = distance / (state["start_tolerance"] * patch["fixed_scale"]) - F(1)
    return scale_point(offset, F(_START_FORCE) * clamp(F(4) * excess + F(1), F(0), F(1)) / distance)


@device_function
def _backpropagate_transform(
    group: WorkGroup,
    scratch: Array,
    layouts: tuple[CriticLayout, ScratchLayout],
    work: Training,
    field_gradients: Array,
    index: int,
    patch: Record,
    weight: float,
    start_points: int,
) -> None:
    """Backpropagate from the moving features to the velocities, and to the matrix (stored in the hidden rows)."""
    (critic, layout), state, fields = layouts, work.states[index], work.fields
    features, pitch, dimension = FEATURES_PER_WORD * work.images.words, critic.pitch, len(work.origin)
    for i in group.each(TILE):
        trajectory = layout.trajectory + dimension * TILE * fields.steps + i
        point = load_point(group, scratch, trajectory, TILE, work.origin)
        gradient = repeat_value(broadcast_like(point[0], F(0)), point)
        for k in range(features):
            fixed = group.load(scratch, critic.input_rows + (2 * features + k) * pitch + i)
            feature_gradient = group.load(scratch, layout.input_gradients + k * TILE + i)
            feature_gradient += fixed * group.load(scratch, layout.input_gradients + (features + k) * TILE + i)
            slope = load_point(group, scratch, layout.gradients + dimension * k * TILE + i, TILE, point)
            gradient = add_points(gradient, scale_point(slope, feature_gradient))

        pixel, inverse_depth = map_to_moving_plane(state, patch, point)
        if start_points >= 0:
            gradient = _compute_start_force(group, work, state, patch, start_points + i, pixel)
        gradient = scale_point(gradient, inverse_depth * weight)
        gradient, depth_gradient = backproject_point(patch["to_moving"], gradient, -compute_dot(gradient, pixel))
        row = critic.hidden1 + i
        for factor in (gradient + (depth_gradient,))[:3]:  # noqa: RUF005
            store_point(group, scratch, row, pitch, scale_point(point, factor))
            group.store(scratch, row + dimension * pitch, factor)
            row += (dimension + 1) * pitch

        gradient = backproject_point(state["matrices"][patch["matrix"] :], gradient, depth_gradient)[0]
        gradient = multiply_points(gradient, divide_value(F(1 / GRADIENT_UNIT), read_point(state["to_cells"], point)))
        field, time = index * get_field_size(fields.grid, point), F(1) / maximum(F(fields.steps), F(1))
        for _ in range(fields.steps):
            trajectory -= dimension * TILE
            point = load_point(group, scratch, trajectory, TILE, point)
            gradient = backpropagate_step(
                group, fields.grid, fields.velocities, field_gradients, field, time, point, gradient
            )
    group.sync()


@device_function
def sample_tile(group: WorkGroup, task: int, scratch: Array, work: Training) -> None:
    _process_tile(group, task, scratch, work, work.fields.gradients)


@device_function
def sample_tile_range(group: WorkGroup, task: int, scratch: Array, work: Training) -> None:
    """For `VolumeFields`, whose one state is too large for one core."""
    fields, tile_count = work.fields, len(work.states) * work.tiles
    gradients = fields.gradients[divmod_index(task, fields.copy_count)[1] * len(fields.velocities) :]
    for tile in range(task * tile_count // fields.task_count, (task + 1) * tile_count // fields.task_count):
        _process_tile(group, tile, scratch, work, gradients)
        group.sync()


@device_function
def _process_tile(group: WorkGroup, task: int, scratch: Array, work: Training, field_gradients: Array) -> None:
    index, tile = divmod_index(task, work.tiles)
    state, images, origin = work.states[index], work.images, work.origin
    iteration = state["iteration"]
    plan = work.plans[state["plan"] + iteration * work.tiles + tile]
    level, trains_critic = plan["level"], tile < work.critic_tile_count
    columns = 2 * TILE if trains_critic else TILE
    bits = hash_counter(hash_counter(hash_counter(state["seed"]) + iteration) + tile)
    position = bits >> 16
    if images.is_stratified and not trains_critic:
        position = divmod_index((tile - work.critic_tile_count << 16) + position, work.tiles - work.critic_tile_count)[
            0
        ]
    patch = select_patch(images, state, level, position)
    critic, layout = make_training_layouts(work, group.lanes())

    has_start_points = len(work.start_points) > 0 and tile == work.tiles - 1
    start_points = 2 * len(origin) * TILE * index if has_start_points else -1

    load_weights(group, scratch, critic, work.critics.weights, index * critic.input_rows)
    for i in group.each(TILE):
        counter = group.indices(i) + bits
        point = draw_sample(images.features, images.planes, state, patch, counter, images.candidate_count, origin)
        if start_points >= 0:
            point = load_point(group, work.start_points, start_points + i, TILE, origin)
        usable = read_fixed(group, scratch, critic, images, patch, i, point)
        point = deform_sample(group, scratch, layout.trajectory + i, work, index, point)
        rows = critic.input_rows + i, layout.gradients + i, critic.pitch
        usable &= read_moving(group, scratch, rows, images, state, patch, map_to_moving_plane(state, patch, point)[0])
        group.store(scratch, layout.usable + i, where(usable, F(1), F(0)))
    group.sync()
    for column in group.each(columns):
        finish_inputs(group, scratch, critic, images.words, level, column, _get_partner_column(column))
    group.sync()

    run_forward(group, scratch, critic, columns)
    _compute_bound_terms(group, scratch, critic, layout, state, level, columns)
    run_backward(group, scratch, critic, columns)
    compute_input_gradient(group, scratch, critic, 2 * FEATURES_PER_WORD * images.words, layout.input_gradients)
    first = task * count_partial_sums(critic)
    if trains_critic:
        compute_weight_gradient(group, scratch, critic, work.partial_sums, first + PARTIAL_SUMS)
    group.sync()
    _backpropagate_transform(
        group, scratch, (critic, layout), work, field_gradients, index, patch, plan["weight"], start_points
    )

    for block in group.each_single(PARTIAL_SUMS // 4):
        start, pitch = (
            (layout.terms, TILE)
            if 4 * block == TRUE_COUNT
            else (critic.hidden1 + 4 * block * critic.pitch, critic.pitch)
        )
        sums = compute_four_dots(group, scratch, start, pitch, critic.ones, TILE)
        at = first + 4 * block
        work.partial_sums[at], work.partial_sums[at + 1], work.partial_sums[at + 2], work.partial_sums[at + 3] = sums
    if tile == 0:
        for _ in group.each_single(1):
            state["sampled"] = iteration
