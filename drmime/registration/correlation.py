"""Find starting poses by FFT correlation: every translation, at each of a grid of rotations, mirrors and scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.kernels.correlation import (
    ORIENTATION_MAP,
    Correlation,
    correlate_orientations,
    get_correlation_scratch_size,
)
from drmime.preprocessing.levels import FeatureAtlas, Level, Pyramid, compute_orientation_rotations, get_centre
from drmime.registration.batching import Batch, Call, Task

_FILL_FRACTION = 0.8
"""The fraction of a map's side that the larger image spans."""
_OVERSAMPLING = 2.0
_TREND_SIGMA = 4.0
_MAX_RIM_ERROR = 1.3
"""How far the rim of the smaller image may lie from its position at the nearest grid pose, in map pixels."""
_VIEWS = np.array([[0, 1], [math.pi, 1], [0, -1], [math.pi, -1]])
"""The rotation and the sign of x under which the fixed image is rendered."""


@dataclass(frozen=True)
class SearchGrid:
    """The poses to try for one pair. Every rotation and mirror is tried: poses that may not win still show what
    chance scores."""

    fixed: Pyramid
    moving: Pyramid
    side: int
    """Of the maps that are correlated: a power of two."""
    scales: tuple[float, float]
    """The range, in moving pixels for each fixed pixel."""
    anchor_scale: float
    """A scale in that range that is tried exactly."""
    stretch: tuple[float, float] = (1.0, 0.0)
    """The ratio and the angle of an area-preserving stretch of the fixed image."""
    max_rotation: float = math.pi / 2
    """In radians either way from upright and from upside down. The default covers all rotations."""


class Peaks(NamedTuple):
    poses: np.ndarray
    """(N, 3, 3), from fixed to moving pixels."""
    heights: np.ndarray
    """In standard deviations of each pose's correlation surface."""
    pixel_sizes: np.ndarray
    """Of each pose's map, in fixed pixels."""


class _Maps(NamedTuple):
    fixed: np.ndarray
    moving: np.ndarray
    """ORIENTATION_MAP records; the moving ones number their fixed spectra from zero."""
    linear: np.ndarray
    """For each moving map and view of the fixed image, the pose's 2 x 2 part."""
    axes: np.ndarray
    """Likewise, the matrix from a shift of the map to fixed pixels."""


def find_peaks(grids: Sequence[SearchGrid]) -> Task[Peaks]:
    """The best translation at each pose of `grids`. An atlas with intensities is correlated on those."""
    found = yield [Call(Batch(_correlate_batch, (grid.fixed.atlas, grid.side)), grid) for grid in grids]
    return Peaks(*map(np.concatenate, zip(*found, strict=True)))


def make_stretch(ratio: float, angle: float) -> np.ndarray:
    """The 2 x 2 matrix of determinant 1 that makes the direction `angle` longer than its normal by `ratio`."""
    cosine, sine, strain = math.cos(2 * angle), math.sin(2 * angle), math.log(ratio) / 2
    return math.cosh(strain) * np.eye(2) + math.sinh(strain) * np.array([[cosine, sine], [sine, -cosine]])


def _get_sides(level: Level) -> np.ndarray:
    return np.array([level.columns, level.rows]) * level.step


def _plan_maps(grid: SearchGrid) -> _Maps:
    stretch = make_stretch(*grid.stretch)
    fixed_side = (np.linalg.norm(stretch, axis=0) * _get_sides(grid.fixed.levels[0])).max()
    moving_side, span = _get_sides(grid.moving.levels[0]).max(), _FILL_FRACTION * grid.side

    def get_spacing(scale: float) -> float:
        """Of the grid, in radians and in the logarithm of the scale."""
        ratio = fixed_side * scale / moving_side
        return min(4 * _MAX_RIM_ERROR / (span * min(ratio, 1 / ratio)), 0.2)

    scales = [grid.anchor_scale]
    while scales[-1] * math.exp(get_spacing(scales[-1]) / 2) < grid.scales[1]:
        scales.append(scales[-1] * math.exp(get_spacing(scales[-1])))
    while scales[0] / math.exp(get_spacing(scales[0]) / 2) > grid.scales[0]:
        scales.insert(0, scales[0] / math.exp(get_spacing(scales[0])))
    # The fixed image is rendered in four views, so the moving one need only rotate through 180 degrees, unmirrored.
    counts = np.array([math.ceil(grid.max_rotation / get_spacing(scale)) for scale in scales])
    angles = np.concatenate([np.arange(-count, count) / count * grid.max_rotation for count in counts])
    scale_index = np.repeat(np.arange(len(scales)), 2 * counts)
    pixel_sizes = np.maximum(fixed_side, moving_side / np.array(scales)) / span
    fixed_axes = np.linalg.inv(stretch) @ make_rotations(*_VIEWS.T) * pixel_sizes[:, None, None, None]
    moving_axes = make_rotations(angles, np.ones_like(angles)) * (pixel_sizes * scales)[scale_index, None, None]
    fixed = _make_records(grid.fixed, grid.side, fixed_axes.reshape(-1, 2, 2), np.arange(len(scales) * len(_VIEWS)))
    moving = _make_records(grid.moving, grid.side, moving_axes, len(_VIEWS) * scale_index)
    linear = moving_axes[:, None] @ np.linalg.inv(fixed_axes)[scale_index]
    return _Maps(fixed, moving, linear.reshape(-1, 2, 2), fixed_axes[scale_index].reshape(-1, 2, 2))


def make_rotations(angle: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """Multiply x by `sign`, then rotate."""
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[sign * cosine, -sine], [sign * sine, cosine]]).transpose(2, 0, 1)


def _compute_pixel_sizes(axes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(axes[:, 0, 0] * axes[:, 1, 1] - axes[:, 0, 1] * axes[:, 1, 0]))


def _make_records(pyramid: Pyramid, side: int, axes: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
    """Maps about the image's centre whose pixels span `axes`, each read from a level somewhat finer than itself."""
    finest = pyramid.levels[0]
    level = np.log2(_compute_pixel_sizes(axes) / _OVERSAMPLING / finest.step)
    level = np.clip(level, 0, len(pyramid.levels) - 1).astype(int)
    step = finest.step * 2.0**level
    linear = axes / step[:, None, None]
    offset = _get_sides(finest) / 2 / step[:, None] - 0.5 - linear.sum(axis=2) * side / 2
    records = np.zeros(len(axes), ORIENTATION_MAP)
    records["plane"], records["spectrum"] = finest.plane + level, spectrum
    records["to_plane"] = np.concatenate([linear, offset[..., None]], axis=2).reshape(-1, 6)
    oriented = "tone" not in pyramid.atlas.feature_types
    records["rotation"] = compute_orientation_rotations(linear) if oriented else np.eye(2).ravel()
    return records


@cache
def _make_fft_tables(side: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(side // 2) / side
    order = np.array([int(f"{index:0{side.bit_length() - 1}b}"[::-1], 2) for index in range(side)])
    frequencies = 2 * np.pi * np.minimum(order, side - order) / side
    return np.concatenate(
        [np.cos(angles), np.sin(angles), np.exp(-0.5 * (_TREND_SIGMA * frequencies) ** 2)], dtype=np.float32
    )


def _correlate_batch(backend: Backend, atlas: FeatureAtlas, side: int, grids: list[SearchGrid]) -> list[Peaks]:
    plans = [_plan_maps(grid) for grid in grids]
    groups = [plan.fixed for plan in plans] + [plan.moving for plan in plans]
    records, counts = np.concatenate(groups, dtype=ORIENTATION_MAP), [len(group) for group in groups]
    firsts = np.cumsum([0, *counts[: len(plans)]])
    records["spectrum"] += np.repeat(np.tile(firsts[:-1], 2), counts).astype(np.int32)
    fixed_count, moving_count = int(firsts[-1]), len(records) - int(firsts[-1])
    work = Correlation(
        atlas.features,
        atlas.planes,
        backend.upload(records),
        first=0,
        fixed=True,
        bits=side.bit_length() - 1,
        tables=backend.upload(_make_fft_tables(side)),
        spectra=backend.empty(fixed_count * 2 * side**2, np.float32),
        peaks=backend.empty(3 * len(_VIEWS) * moving_count, np.float32),
        views=len(_VIEWS),
        intensity_word=atlas.feature_types.index("tone") if "tone" in atlas.feature_types else -1,
    )
    scratch_size = get_correlation_scratch_size(side)
    backend.run(Launch(correlate_orientations, fixed_count, scratch_size), work)
    backend.run(
        Launch(correlate_orientations, moving_count, scratch_size), work._replace(first=fixed_count, fixed=False)
    )
    ends = len(_VIEWS) * np.cumsum(counts[len(plans) : -1], dtype=int)
    peaks = np.split(backend.download(work.peaks).reshape(-1, 3), ends)
    return [_convert_peaks(*parts) for parts in zip(grids, plans, peaks, strict=True)]


def _convert_peaks(grid: SearchGrid, maps: _Maps, peaks: np.ndarray) -> Peaks:
    # The fixed point that maps to the moving image's centre.
    anchors = get_centre(grid.fixed.levels[0].window) - np.matvec(maps.axes, peaks[:, 1:])
    poses = np.tile(np.eye(3), (len(peaks), 1, 1))
    poses[:, :2, :2] = maps.linear
    poses[:, :2, 2] = get_centre(grid.moving.levels[0].window) - np.matvec(maps.linear, anchors)
    return Peaks(poses, peaks[:, 0].astype(float), _compute_pixel_sizes(maps.axes))
