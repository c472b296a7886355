"""Feature pyramids of volumes, built on the device, optionally through a map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.kernels.blur import Blur, Lattice, blur_slice, get_blur_scratch_size
from drmime.kernels.lanes import Array, pad_count
from drmime.kernels.sampling import PLANE
from drmime.kernels.voxels import FLOW, Resampling, VoxelFeatures, measure_detail, pack_invariant_slice, resample_slice
from drmime.preprocessing.filters import make_gaussian_taps
from drmime.preprocessing.levels import FeatureAtlas, Level, Pyramid, Window, get_sides, split_window

_MIN_LONG_SIDE, _MIN_SHORT_SIDE = 16, 4
_MAX_FLOW_STEPS = 12
"""Enough to follow a flow to a few hundredths of a voxel."""
_UNCHANGED = (-3e38, 3e38, 0.0, 1.0)


@dataclass(frozen=True)
class DeviceVolume:
    """Intensities on the device, with NaN where they are missing."""

    values: Array
    lattice: Lattice
    from_full: np.ndarray
    """The matrix from the coordinates that levels are placed in to the indices of `values`."""
    window: tuple[float, ...] = _UNCHANGED
    """See `Resampling.window`."""

    @classmethod
    def upload(cls, backend: Backend, values: np.ndarray, from_full: np.ndarray, window: tuple[float, ...]) -> Self:
        slices, rows, columns = values.shape
        return cls(backend.upload(values), Lattice(columns, rows, slices, columns), from_full, window)


class FeatureScales(NamedTuple):
    """The local contrast is the difference of two blurs, whose standard deviations are in voxels of a level."""

    fine: float
    wide: float
    deviation_floor: float
    """Added to the local deviation, as a fraction of the volume's contrast."""

    @property
    def radius(self) -> int:
        return _get_radius(self.wide)


class VolumePyramidSpec(NamedTuple):
    volume: DeviceVolume
    levels: Sequence[Level]
    """Finest first. Their plane indices are ignored."""
    mapping: AnyMapping | None = None
    """From the levels' coordinates to those of `volume`."""


class VolumePyramid(NamedTuple):
    pyramid: Pyramid
    smoothed: list[DeviceVolume]
    """The intensities of each level."""


def lay_out_levels(window: Window, step: float, max_level_count: int) -> list[Level]:
    """Levels that cover `window`, from voxels of side `step` on, while they are large enough to match."""
    origin, levels = tuple(corner + 0.5 for corner in split_window(window)[0]), list[Level]()
    size = [max(2, math.ceil(side / step - 0.01)) for side in get_sides(window)]
    while not levels or (
        len(levels) < max_level_count and max(size) >= _MIN_LONG_SIDE and min(size) >= _MIN_SHORT_SIDE
    ):
        levels.append(Level(0, size[0], size[1], step, origin, size[2]))
        size, step = [side // 2 for side in size], 2 * step
    return levels


def build_volume_pyramids(
    backend: Backend, specs: Sequence[VolumePyramidSpec], scales: FeatureScales
) -> list[VolumePyramid]:
    """A pyramid for each of `specs`, all in one atlas."""
    levels = [level for spec in specs for level in spec.levels]
    lattices = [
        Lattice(level.columns, level.rows, level.slices, pad_count(level.columns + scales.radius)) for level in levels
    ]
    sizes = [lattice.slices * lattice.rows * lattice.pitch for lattice in lattices]
    starts = list(accumulate(sizes, initial=0))
    words = backend.empty(starts[-1], np.int32)
    planes = np.concatenate([_describe_plane(*both) for both in zip(lattices, starts, strict=False)])
    atlas = FeatureAtlas(words, backend.upload(planes), ("invariant",))
    buffers = [backend.empty(2 * max(sizes), np.float32) for _ in range(3)]
    pyramids, plane = [], 0
    for volume, own_levels, mapping in specs:
        pyramid = VolumePyramid(Pyramid(atlas, []), [])
        for level in own_levels:
            stages = np.linalg.inv(level.from_full), *([mapping] if mapping else []), volume.from_full
            resample_volume(backend, volume, CompositeTransform(stages), lattices[plane], buffers[0])
            values = _pack_features(backend, lattices[plane], scales, buffers, words, starts[plane])
            volume, mapping = DeviceVolume(values, lattices[plane], level.from_full), None
            pyramid.pyramid.levels.append(level._replace(plane=plane))
            pyramid.smoothed.append(volume)
            plane += 1
        pyramids.append(pyramid)
    return pyramids


def _get_radius(sigma: float) -> int:
    return max(1, round(2.2 * sigma))


def _describe_plane(lattice: Lattice, first: int) -> np.ndarray:
    return np.array([(first, lattice.columns, lattice.rows, lattice.pitch, 0, lattice.slices)], PLANE)


def resample_volume(
    backend: Backend, volume: DeviceVolume, mapping: CompositeTransform, lattice: Lattice, target: Array
) -> None:
    """Fill two blocks of `target`: the values that `mapping` takes its voxels to, and ones where those exist."""
    flows, fields, matrix = np.zeros(len(mapping.matrices), FLOW), [np.zeros(1, np.float32)], mapping.matrices[0]
    for flow, stage, following in zip(flows, mapping.deformations, mapping.matrices[1:], strict=False):
        deformation, from_cells = stage.deformation.negate() if stage.inverted else stage.deformation, np.eye(4)
        from_cells[:3] = np.column_stack([np.diag(deformation.cell), deformation.box[:3]])
        velocities = deformation.pack_velocities()
        flow["first"], flow["matrix"] = sum(map(len, fields)), np.linalg.solve(from_cells, matrix)[:3].ravel()
        flow["slices"], flow["rows"], flow["columns"] = np.subtract(velocities.shape[1:], 1)
        flow["pitch"], flow["steps"] = velocities.shape[-1], min(deformation.steps, _MAX_FLOW_STEPS)
        fields.append(velocities.astype(np.float32).ravel())
        matrix = following @ from_cells
    flows[-1]["matrix"] = matrix[:3].ravel()
    tables = backend.upload(flows), backend.upload(np.concatenate(fields))
    low, high, centre, scale = np.array(volume.window, np.float32)
    planes = backend.upload(_describe_plane(volume.lattice, 0))
    work = Resampling(lattice, *tables, volume.values, planes, (low, high, centre, scale), target)
    backend.run(Launch(resample_slice, lattice.slices), work)


def _pack_features(
    backend: Backend, lattice: Lattice, scales: FeatureScales, buffers: list[Array], words: Array, first_word: int
) -> Array:
    """Store the features of the two blocks in the first of `buffers`, and return the smoothed intensities."""

    def blur_blocks(source: Array, target: Array, sigma: float, block_count: int) -> None:
        taps = make_gaussian_taps(sigma, _get_radius(sigma))
        launch = Launch(blur_slice, block_count * lattice.slices, get_blur_scratch_size(lattice, len(taps)))
        backend.run(launch, Blur(lattice, backend.upload(taps), source, target))

    resampled, fine, wide = buffers
    blur_blocks(resampled, fine, scales.fine, 2)
    blur_blocks(resampled, wide, scales.wide, 2)
    values = backend.empty(lattice.slices * lattice.rows * lattice.pitch, np.float32)
    means, floor = backend.zeros(2 * lattice.slices, np.int32), np.float32(scales.deviation_floor)
    squares, variances = resampled, fine
    work = VoxelFeatures(lattice, fine, wide, values, squares, variances, means, floor, words, first_word)
    backend.run(Launch(measure_detail, lattice.slices), work)
    blur_blocks(squares, variances, scales.wide, 1)
    backend.run(Launch(pack_invariant_slice, lattice.slices), work)
    return values


def download_features(backend: Backend, atlas: FeatureAtlas, level: Level) -> np.ndarray:
    """(4, slices, rows, columns) bytes: the sampling weights, and each feature."""
    plane = backend.download(atlas.planes)[level.plane]
    first, shape = int(plane["first"]), (level.slices, level.rows, int(plane["pitch"]), 4)
    words = backend.download(atlas.features[first : first + math.prod(shape[:3])])
    return np.moveaxis(words.view(np.uint8).reshape(shape)[:, :, : level.columns], -1, 0)
