"""The pose search's kernel: correlate two images' edge orientations over all shifts, for one map in each task.

An orientation map is a small square of complex numbers, each a doubled edge angle. It is stored in scratch as a real
and an imaginary plane. The FFT works on whole rows at a time and leaves frequencies in bit-reversed order, which does
not affect a product of two spectra.
"""

from typing import NamedTuple

import numpy as np

from drmime.kernels.lanes import (
    LANES,
    Array,
    F,
    Record,
    Value,
    WorkGroup,
    broadcast_like,
    device_function,
    gather,
    maximum,
    sqrt,
    to_float,
    to_int,
    where,
)
from drmime.kernels.sampling import are_unmasked, gather_corners, interpolate_feature, locate_neighbours

ORIENTATION_MAP = np.dtype(
    [
        ("plane", np.int32),
        ("spectrum", np.int32),  # The fixed image's, to be written or correlated with
        ("to_plane", np.float32, 6),  # From map pixels, as two rows
        ("rotation", np.float32, 4),
    ],
    align=True,
)

_SLOTS = 256


class Correlation(NamedTuple):
    features: Array
    planes: Array
    orientation_maps: Array
    first: int
    fixed: bool
    """Whether these maps' filtered spectra are stored, rather than correlated with stored ones."""
    bits: int
    """A map is `1 << bits` pixels a side."""
    tables: Array
    """The cosines of angles from 0 to pi, their sines, and for each bit-reversed frequency a Gaussian's response."""
    spectra: Array
    peaks: Array
    """For each map: the peak's height in standard deviations of the correlation, and its shift in x and y."""
    views: int = 1
    """How many stored spectra, from index `spectrum` on, each map is correlated with. Each gives a peak."""
    intensity_word: int = -1
    """If not negative, correlate this word's first two features instead of orientations, and find the peak of the
    magnitude. It is invariant to how each image mixes the two, and to their signs."""


def get_correlation_scratch_size(side: int) -> int:
    return 6 * side * (side + LANES)


@device_function
def _render_orientation_map(group: WorkGroup, scratch: Array, work: Correlation, orientation_map: Record) -> None:
    side, plane, to_plane, rotation = (
        1 << work.bits,
        work.planes[orientation_map["plane"]],
        orientation_map["to_plane"],
        orientation_map["rotation"],
    )
    pitch, shift = side + LANES, 16 if work.intensity_word < 0 else 8
    for i in group.each(side * side):
        row, column = i >> work.bits, i & side - 1
        u, v = to_float(group.indices(column)), F(row)
        x, y = to_plane[0] * u + to_plane[1] * v + to_plane[2], to_plane[3] * u + to_plane[4] * v + to_plane[5]
        first, fractions, inside = locate_neighbours(plane, (x, y))
        words = gather_corners(
            work.features, plane, first + max(work.intensity_word, 0) * plane["word_stride"], fractions
        )
        weight = where(inside & are_unmasked(words), F(1), F(0))
        cosine, sine = (
            weight * interpolate_feature(words, shift, fractions)[0],
            weight * interpolate_feature(words, shift + 8, fractions)[0],
        )
        group.store(scratch, row * pitch + column, rotation[0] * cosine + rotation[1] * sine)
        group.store(scratch, (side + row) * pitch + column, rotation[2] * cosine + rotation[3] * sine)
    group.sync()


@device_function
def _fft_columns(group: WorkGroup, data: Array, work: Correlation, inverse: bool) -> None:
    bits, side = work.bits, 1 << work.bits
    pitch, imaginary = side + LANES, side * (side + LANES)
    for stage in range(bits):
        shift = stage if inverse else bits - 1 - stage
        for i in group.each(side * side >> 1):
            pair, column = i >> bits, i & side - 1
            within = pair & (1 << shift) - 1
            upper = (2 * pair - within) * pitch + column
            lower, angle = upper + (pitch << shift), within << bits - 1 - shift
            cosine, sine = gather(work.tables, angle), gather(work.tables, (side >> 1) + angle)
            a, b = group.load(data, upper), group.load(data, imaginary + upper)
            c, d = group.load(data, lower), group.load(data, imaginary + lower)
            if inverse:
                c, d = c * cosine - d * sine, d * cosine + c * sine
            a, b, c, d = a + c, b + d, a - c, b - d
            if not inverse:
                c, d = c * cosine + d * sine, d * cosine - c * sine
            group.store(data, upper, a)
            group.store(data, imaginary + upper, b)
            group.store(data, lower, c)
            group.store(data, imaginary + lower, d)
        group.sync()


@device_function
def _compute_fft(group: WorkGroup, source: Array, target: Array, work: Correlation, inverse: bool) -> None:
    """The two-dimensional transform, transposed and unscaled. It overwrites `source`."""
    side = 1 << work.bits
    pitch = side + LANES
    _fft_columns(group, source, work, inverse)
    for i in group.each(2 * side * side):
        row, column = i >> work.bits, i & side - 1
        at = group.indices(column) * pitch + ((row & side) * pitch + (row & side - 1))
        group.store(target, row * pitch + column, gather(source, at))
    group.sync()
    _fft_columns(group, target, work, inverse)


@device_function
def _interpolate_peak(before: Value, peak: Value, after: Value) -> Value:
    """Where a parabola through three neighbours peaks."""
    return F(0.5) * (after - before) / maximum(peak + peak - before - after, F(1e-20))


@device_function
def _find_peak(group: WorkGroup, surface: Array, slots: Array, work: Correlation, task: int) -> None:
    bits, side = work.bits, 1 << work.bits
    pitch, last = side + LANES, side - 1
    for slot in group.each(_SLOTS):
        best = best_index = squares = broadcast_like(to_float(group.indices(slot)), F(0))
        for i in range(slot, side * side, _SLOTS):
            at_value = (i >> bits) * pitch + (i & last)
            value = group.load(surface, at_value)
            if work.intensity_word >= 0:
                imaginary = group.load(surface, side * pitch + at_value)
                value = sqrt(value * value + imaginary * imaginary)
                group.store(surface, at_value, value)
            best_index, best = where(value > best, to_float(group.indices(i)), best_index), maximum(value, best)
            squares += value * value
        group.store(slots, slot, best)
        group.store(slots, _SLOTS + slot, best_index)
        group.store(slots, 2 * _SLOTS + slot, squares)
    group.sync()
    for _ in group.each_single(1):
        peak = at = energy = F(0)
        for slot in range(_SLOTS):
            if gather(slots, slot) > peak:
                peak, at = gather(slots, slot), gather(slots, _SLOTS + slot)
            energy += gather(slots, 2 * _SLOTS + slot)
        y, x = to_int(at) >> bits, to_int(at) & last
        left, right = gather(surface, y * pitch + (x - 1 & last)), gather(surface, y * pitch + (x + 1 & last))
        above, below = gather(surface, (y - 1 & last) * pitch + x), gather(surface, (y + 1 & last) * pitch + x)
        work.peaks[3 * task] = peak * F(side) / sqrt(maximum(energy, F(1e-20)))
        work.peaks[3 * task + 1] = F((x + (side >> 1) & last) - (side >> 1)) + _interpolate_peak(left, peak, right)
        work.peaks[3 * task + 2] = F((y + (side >> 1) & last) - (side >> 1)) + _interpolate_peak(above, peak, below)


@device_function
def correlate_orientations(group: WorkGroup, task: int, scratch: Array, work: Correlation) -> None:
    orientation_map, side = work.orientation_maps[work.first + task], 1 << work.bits
    pitch, area = side + LANES, side * side
    imaginary, spectrum, product = side * pitch, scratch[2 * side * pitch :], scratch[4 * side * pitch :]
    _render_orientation_map(group, scratch, work, orientation_map)
    _compute_fft(group, scratch, spectrum, work, False)
    for view in range(1 if work.fixed else work.views):
        for i in group.each(area):
            row, column = i >> work.bits, i & side - 1
            at, stored = row * pitch + column, 2 * area * (orientation_map["spectrum"] + view) + i
            a, b = group.load(spectrum, at), group.load(spectrum, imaginary + at)
            if work.fixed:
                # Broad trends in orientation match at many poses. Removing them from both images sharpens the peak.
                gain = F(1) - gather(work.tables, side + row) * group.load(work.tables, side + column)
                gain = gain * gain * (F(1) / F(area))
                group.store(work.spectra, stored, a * gain)
                group.store(work.spectra, stored + area, b * gain)
            else:
                c, d = group.load(work.spectra, stored), group.load(work.spectra, stored + area)
                group.store(product, at, a * c + b * d)
                group.store(product, imaginary + at, b * c - a * d)
        group.sync()
        if not work.fixed:
            _compute_fft(group, product, scratch, work, True)
            _find_peak(group, scratch, product, work, task * work.views + view)
            group.sync()
