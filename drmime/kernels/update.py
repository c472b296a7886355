"""The rest of a training iteration: sum the tiles' gradients, take Adam's step, and rebuild the matrix."""

import math

from drmime.kernels.adam import apply_adam_step
from drmime.kernels.critic import TILE, count_weights
from drmime.kernels.expm import EXPM_SCRATCH_MATRICES, compute_expm
from drmime.kernels.lanes import Array, F, Record, Value, WorkGroup, device_function, divmod_index, gather
from drmime.kernels.pairs import count_inputs
from drmime.kernels.state import (
    MATRIX_STRIDE,
    MAX_GENERATORS,
    MAX_LEVELS,
    PARTIAL_SUMS,
    SHUFFLED_COUNT,
    SHUFFLED_EXPONENTIAL,
    TRUE_COUNT,
    TRUE_SCORE,
    Training,
)

_AVERAGE_DECAY = 0.85
_CORRECTION_RATE = 0.1
UPDATE_TASK_COUNT = 3
"""For each state: the critic, the averages and the matrix."""
_GRADIENTS = EXPM_SCRATCH_MATRICES * MATRIX_STRIDE
UPDATE_SCRATCH_SIZE = _GRADIENTS + 2 * MATRIX_STRIDE


@device_function
def _update_critic(group: WorkGroup, work: Training, index: int, count: int, rate: float) -> None:
    critics, stride = work.critics, PARTIAL_SUMS + count
    first = index * work.tiles * stride + PARTIAL_SUMS
    for i in group.each(count):
        gradient = group.load(work.partial_sums, first + i)
        for tile in range(1, work.critic_tile_count):
            gradient += group.load(work.partial_sums, first + tile * stride + i)
        weight, mean, square = index * count + i, 2 * index * count + i, (2 * index + 1) * count + i
        value, moments = group.load(critics.weights, weight), critics.moments
        new = apply_adam_step(value, group.load(moments, mean), group.load(moments, square), gradient, rate, F(0))
        group.store(critics.weights, weight, new[0])
        group.store(moments, mean, new[1])
        group.store(moments, square, new[2])


@device_function
def _update_averages(group: WorkGroup, work: Training, index: int, stride: int) -> None:
    """Update each level's moving averages, and record its bound."""
    state = work.states[index]
    iteration = state["sampled"]
    for level in group.each_single(state["levels"]):
        samples = true = score = shuffled = exponential = F(0)
        for tile in range(work.critic_tile_count):
            if work.plans[state["plan"] + iteration * work.tiles + tile]["level"] == level:
                first = (index * work.tiles + tile) * stride
                samples += F(TILE)
                true += gather(work.partial_sums, first + TRUE_COUNT)
                score += gather(work.partial_sums, first + TRUE_SCORE)
                shuffled += gather(work.partial_sums, first + SHUFFLED_COUNT)
                exponential += gather(work.partial_sums, first + SHUFFLED_EXPONENTIAL)
        bound = F(math.nan)
        if shuffled > F(0):
            decay, gain = F(_AVERAGE_DECAY), F(1 - _AVERAGE_DECAY) / samples
            state["usable"][level] = decay * state["usable"][level] + gain * true
            state["shuffled"][level] = decay * state["shuffled"][level] + gain * shuffled
            state["partition"][level] = decay * state["partition"][level] + gain * exponential
            bound = score / true - math.log(state["partition"][level] / state["shuffled"][level])
        work.history[(index * work.iterations + iteration) * MAX_LEVELS + level] = bound


@device_function
def _sum_generators(work: Training, state: Record, finest: int, entry: int) -> Value:
    """One entry of the exponent of the state's matrix, with the corrections if `finest` is 1."""
    total, size = F(0), (len(work.origin) + 1) * (len(work.origin) + 1)
    for k in range(state["degrees_of_freedom"]):
        weight = state["coefficients"][k] + F(finest) * state["corrections"][k]
        total += weight * gather(work.generators, size * k + entry)
    return total


@device_function
def _update_matrix(group: WorkGroup, scratch: Array, work: Training, index: int, stride: int, rate: float) -> None:
    """Scratch holds the work of one exponential, and then the gradient at each exponent."""
    state, matrix_count, side = work.states[index], 2 if work.corrected else 1, len(work.origin) + 1
    plan, size = state["plan"] + state["sampled"] * work.tiles, side * side
    for finest in range(matrix_count):
        for entry in group.each_single(size):
            row, column = divmod_index(entry, side)
            total = F(0)
            for tile in range(work.tiles if row < 3 and state["degrees_of_freedom"] > 0 else 0):
                if not work.corrected or (work.plans[plan + tile]["level"] == 0) == (finest == 1):
                    total += gather(work.partial_sums, (index * work.tiles + tile) * stride + entry)
            scratch[column * side + row], scratch[size + entry] = _sum_generators(work, state, finest, entry), total
        derivative = compute_expm(group, scratch, side) + size
        for entry in group.each_single(size):
            scratch[_GRADIENTS + finest * size + entry] = scratch[derivative + entry]
    group.sync()
    for k in group.each_single(state["degrees_of_freedom"]):
        total_gradient = last_gradient = F(0)
        for finest in range(matrix_count):
            last_gradient = F(0)
            for entry in range(size):
                gradient = gather(scratch, _GRADIENTS + finest * size + entry)
                last_gradient += gradient * gather(work.generators, size * k + entry)
            total_gradient += last_gradient
        values, moments, corrections = state["coefficients"], state["moments"], state["corrections"]
        second, third = MAX_GENERATORS + k, 2 * MAX_GENERATORS + k
        values[k], moments[k], moments[second] = apply_adam_step(
            values[k], moments[k], moments[second], total_gradient, rate, F(0)
        )
        if work.corrected:
            corrections[k], corrections[second], corrections[third] = apply_adam_step(
                corrections[k], corrections[second], corrections[third], last_gradient, rate * F(_CORRECTION_RATE), F(0)
            )
    group.sync()
    for finest in range(matrix_count):
        for entry in group.each_single(size):
            scratch[entry] = _sum_generators(work, state, finest, entry)
        exponential = compute_expm(group, scratch, side)
        for entry in group.each_single(size):
            state["matrices"][finest * MATRIX_STRIDE + entry] = scratch[exponential + entry]
    for _ in group.each_single(1):
        state["iteration"] = state["sampled"] + 1


@device_function
def update_parameters(group: WorkGroup, task: int, scratch: Array, work: Training) -> None:
    index, part = divmod_index(task, UPDATE_TASK_COUNT)
    rates = work.rates[work.states[index]["sampled"]]
    weights = count_weights(count_inputs(work.images.words), work.critics.width)
    if part == 0:
        _update_critic(group, work, index, weights, rates["critic"])
    elif part == 1:
        _update_averages(group, work, index, PARTIAL_SUMS + weights)
    else:
        _update_matrix(group, scratch, work, index, PARTIAL_SUMS + weights, rates["linear"])
