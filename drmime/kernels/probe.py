"""Scoring a trained state on fresh samples: the critic's score for each match, less that for a displaced one."""

from typing import NamedTuple

from drmime.kernels.critic import TILE, compute_output, load_weights, run_forward
from drmime.kernels.lanes import Array, F, Value, WorkGroup, clamp, device_function, divmod_index, sqrt, to_int, where
from drmime.kernels.pairs import (
    deform_sample,
    finish_inputs,
    make_training_layouts,
    read_fixed,
    read_moving,
    select_patch,
)
from drmime.kernels.points import add_points, compute_dot, repeat_value, scale_point, store_point, subtract_points
from drmime.kernels.random import hash_counter, make_uniform_pair, make_uniform_point
from drmime.kernels.sampling import FEATURES_PER_WORD, draw_sample, map_to_moving_plane
from drmime.kernels.state import Training

SUMS_PER_REGION = 7
"""Usable samples; their score differences, and the squares of those; the fixed and the moving features' energy
(of the local contrast and any orientation); and the two components of the fixed image's orientation feature."""
SCORE_DIFFERENCE_UNIT = 1 / 1024
_MAX_SCORE_DIFFERENCE = 4


class Probe(NamedTuple):
    training: Training
    first_level: int
    levels: int
    """A task is one of this many levels, from `first_level` on, of one state."""
    tiles: int
    regions: int
    """Along each side of a state's window."""
    offset: Value
    """The minimum offset, in pixels of the level; the maximum is twice that."""
    sums: Array
    """Zeroed integers, in multiples of `SCORE_DIFFERENCE_UNIT` but for the count. For each task and region."""


@device_function
def probe_level(group: WorkGroup, task: int, scratch: Array, probe: Probe) -> None:
    work = probe.training
    index, level = divmod_index(task, probe.levels)
    state, images, origin, level = work.states[index], work.images, work.origin, probe.first_level + level
    critic, layout = make_training_layouts(work, group.lanes())
    load_weights(group, scratch, critic, work.critics.weights, index * critic.input_rows)
    for tile in range(probe.tiles if level < state["levels"] else 0):
        bits = hash_counter(hash_counter(hash_counter(state["seed"]) - 1 - level) + tile)
        position = divmod_index((tile << 16) + (bits >> 16), probe.tiles)[0] if images.is_stratified else bits >> 16
        patch = select_patch(images, state, level, position)
        for i in group.each(TILE):
            counter = group.indices(i) + bits
            point = draw_sample(images.features, images.planes, state, patch, counter, images.candidate_count, origin)
            store_point(group, scratch, layout.terms + i, TILE, point)
            usable = read_fixed(group, scratch, critic, images, patch, i, point)
            point = deform_sample(group, scratch, layout.trajectory + i, work, index, point)
            point = map_to_moving_plane(state, patch, point)[0]
            direction = subtract_points(make_uniform_point(hash_counter(counter), point), repeat_value(F(0.5), point))
            distance = probe.offset * (F(1) + make_uniform_pair(hash_counter(counter ^ 0x55555555))[0])
            displacement = scale_point(direction, distance / sqrt(compute_dot(direction, direction)))
            for column in range(i, i + 2 * TILE, TILE):
                rows = critic.input_rows + column, layout.gradients + i, critic.pitch
                usable &= read_moving(group, scratch, rows, images, state, patch, point)
                finish_inputs(group, scratch, critic, images.words, level, column, column)
                point = add_points(point, displacement)
            group.store(scratch, layout.usable + i, where(usable, F(1), F(0)))
        group.sync()
        run_forward(group, scratch, critic, 2 * TILE)
        for i in group.each(TILE):
            usable_weight = group.load(scratch, layout.usable + i)
            difference = compute_output(group, scratch, critic, i) - compute_output(group, scratch, critic, TILE + i)
            difference = usable_weight * clamp(difference, F(-_MAX_SCORE_DIFFERENCE), F(_MAX_SCORE_DIFFERENCE))
            at = to_int(usable_weight) * 0 + task
            for axis in range(len(origin) - 1, -1, -1):
                coordinate = group.load(scratch, layout.terms + axis * TILE + i) / state["half_sides"][axis]
                region = (coordinate + F(1)) * (F(0.5) * F(probe.regions))
                at = at * probe.regions + to_int(clamp(region, F(0), F(probe.regions - 1)))
            at *= SUMS_PER_REGION
            group.add(probe.sums, at, usable_weight)
            group.add(probe.sums, at + 1, difference * F(1 / SCORE_DIFFERENCE_UNIT))
            group.add(probe.sums, at + 2, difference * difference * F(1 / SCORE_DIFFERENCE_UNIT))
            for side in range(2):
                row = critic.input_rows + (2 - 2 * side) * FEATURES_PER_WORD * images.words * critic.pitch + i
                energy = usable_weight * F(0)
                for feature in range(FEATURES_PER_WORD if images.oriented else 1):
                    value = group.load(scratch, row + feature * critic.pitch)
                    energy += value * value
                group.add(probe.sums, at + 3 + side, usable_weight * energy * F(1 / SCORE_DIFFERENCE_UNIT))
                row = critic.input_rows + (2 * FEATURES_PER_WORD * images.words + 1 + side) * critic.pitch + i
                group.add(
                    probe.sums, at + 5 + side, usable_weight * group.load(scratch, row) * F(1 / SCORE_DIFFERENCE_UNIT)
                )
        group.sync()
