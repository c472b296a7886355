"""A separable blur of volumes, with zeros beyond their faces.

A volume is a block of (`slices`, `rows`, `pitch`). The padding of its rows is zero, and at least as wide as the radius.
"""

from typing import NamedTuple

from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    broadcast_like,
    device_function,
    divmod_index,
    gather,
    to_float,
    where,
)


class Lattice(NamedTuple):
    columns: int
    rows: int
    slices: int
    pitch: int


class Blur(NamedTuple):
    lattice: Lattice
    taps: Array
    """An odd number."""
    source: Array
    target: Array
    """Like `source`, any number of blocks. A task is one slice of one block."""


def get_blur_scratch_size(lattice: Lattice, tap_count: int) -> int:
    return (2 * lattice.rows + 3 * (tap_count // 2 + 1)) * lattice.pitch


@device_function
def _convolve(group: WorkGroup, values: Array, first: int, stride: int, taps: Array, start: int, stop: int) -> Value:
    total = broadcast_like(to_float(group.indices(0)), F(0))
    for tap in range(start, stop):
        total += gather(taps, tap) * group.load(values, first + tap * stride)
    return total


@device_function
def start_blur(group: WorkGroup, scratch: Array, blur: Blur, task: int) -> None:
    """Blur a slice along z and y. Scratch holds the two results, each between margins of zeros."""
    lattice, radius = blur.lattice, len(blur.taps) // 2
    area, margin = lattice.rows * lattice.pitch, (radius + 1) * lattice.pitch
    depth = divmod_index(task, lattice.slices)[1]
    start, stop = max(radius - depth, 0), min(len(blur.taps), lattice.slices - depth + radius)
    for i in group.each(margin):
        for part in range(3):
            group.store(scratch, part * (margin + area) + i, broadcast_like(to_float(group.indices(0)), F(0)))
    for i in group.each(area):
        value = _convolve(group, blur.source, (task - radius) * area + i, area, blur.taps, start, stop)
        group.store(scratch, margin + i, value)
    group.sync()
    for i in group.each(area):
        value = _convolve(group, scratch, lattice.pitch + i, lattice.pitch, blur.taps, 0, len(blur.taps))
        group.store(scratch, 2 * margin + area + i, value)
    group.sync()


@device_function
def finish_blur(group: WorkGroup, scratch: Array, blur: Blur, index: int) -> Value:
    """After `start_blur`, the blurred value at `index` in the slice."""
    lattice, radius = blur.lattice, len(blur.taps) // 2
    first = (2 * radius + 2 + lattice.rows) * lattice.pitch + index - radius
    value = _convolve(group, scratch, first, 1, blur.taps, 0, len(blur.taps))
    return where(group.indices(divmod_index(index, lattice.pitch)[1]) < lattice.columns, value, F(0))


@device_function
def blur_slice(group: WorkGroup, task: int, scratch: Array, blur: Blur) -> None:
    area = blur.lattice.rows * blur.lattice.pitch
    start_blur(group, scratch, blur, task)
    for i in group.each(area):
        group.store(blur.target, task * area + i, finish_blur(group, scratch, blur, i))
