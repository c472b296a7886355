"""Place two volumes in isotropic frames of one voxel size, and find their content and its intensity range."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drmime.backends.base import Backend
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import project_points
from drmime.preprocessing.levels import Window, get_corners, get_sides, intersect_windows
from drmime.preprocessing.volume_pyramid import DeviceVolume
from drmime.preprocessing.volume_source import VolumeRegion, VolumeSource

_MILLIMETRES_PER_UNIT = {"um": 1e-3, "mm": 1.0}
_OVERVIEW_RATIO = 3
"""An overview has up to this many times the voxels of the finest level, as its content may be only a part of it."""
_SAMPLE_COUNT = 200_000
_MIN_BACKGROUND_FRACTION = 0.02
_CONTENT_MARGIN = 0.07
"""As a fraction of the content's longest side."""
_CLIPPED_FRACTION = 0.001
_MAX_DEVIATIONS = 16
"""The intensity range after scaling, which keeps the kernels' integer sums from overflowing."""
_MAX_UPSAMPLING = 1.5
"""Voxels are at least the geometric mean of a volume's spacings, divided by this."""


class VolumeStatistics(NamedTuple):
    background: float | None
    """The one value of the voxels around the content, as after masking or padding."""
    window: tuple[float, ...]
    """See `Resampling.window`."""
    box: Window
    """Around the content, in the overview's voxels."""
    points: np.ndarray
    weights: np.ndarray
    """A lattice of the overview's voxels, and by how much each differs from the surround."""

    @property
    def blank(self) -> bool:
        return self.window[0] == self.window[1] and self.background is None


@dataclass(frozen=True)
class FramedVolume:
    """A volume in its working frame, whose axes are those of its voxels and whose unit is the finest level's voxel."""

    volume: DeviceVolume
    statistics: VolumeStatistics
    from_stored: np.ndarray
    """From the full-size volume's voxels."""
    to_physical: np.ndarray
    """To the header's space, in units that both volumes share."""
    density = 1.0

    @cached_property
    def window(self) -> Window:
        corners = project_points(np.linalg.inv(self.volume.from_full), get_corners(self.statistics.box))
        return *corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()

    @property
    def sides(self) -> list[float]:
        return get_sides(self.window)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The content's centre of mass and its covariance."""
        points = project_points(np.linalg.inv(self.volume.from_full), self.statistics.points)
        weights = self.statistics.weights + 1e-9
        return np.average(points, 0, weights), np.cov(points.T, aweights=weights, ddof=0) + np.eye(3)


def frame_volumes(
    backend: Backend, sources: tuple[VolumeSource, VolumeSource], max_voxel_count: int, mask_padding: bool
) -> tuple[FramedVolume, FramedVolume]:
    """Read both volumes. The content of neither has more than about `max_voxel_count` voxels in its frame."""

    def read_volume(source: VolumeSource) -> tuple[VolumeRegion, VolumeStatistics]:
        region = source.overview(_OVERVIEW_RATIO * max_voxel_count)
        return region, measure_volume(region.values)

    regions, statistics = zip(*backend.map(read_volume, sources), strict=True)
    headers = _get_shared_headers(sources[0].grid, sources[1].grid)
    to_stored = [_get_region_matrix(region) for region in regions]
    voxel_size = 0.0
    for header, matrix, own in zip(headers, to_stored, statistics, strict=True):
        spacing = np.linalg.norm((header @ matrix)[:3, :3], axis=0)
        affordable = (spacing.prod() * math.prod(get_sides(own.box)) / max_voxel_count) ** (1 / 3)
        voxel_size = max(voxel_size, spacing.min(), spacing.prod() ** (1 / 3) / _MAX_UPSAMPLING, affordable)

    # An outline that both volumes have is a feature to match. One that only one has is the edge of its data.
    has_shared_outline = all(own.background is not None for own in statistics)
    framed = []
    for header, source, region, own in zip(headers, sources, regions, statistics, strict=True):
        # Interpolation reads only two voxels along an axis, so finer ones are averaged first.
        factors = np.maximum(voxel_size // np.linalg.norm((header @ _get_region_matrix(region))[:3, :3], axis=0), 1)
        if factors.max() > 1:
            region = source.read_region((0, 0, 0, *source.size), (factors * region.step).astype(int).tolist())
            own = measure_volume(region.values)._replace(background=own.background)
        matrix = _get_region_matrix(region)
        values, from_stored = region.values, np.eye(4)
        if mask_padding and own.background is not None and not has_shared_outline:
            values = _mask_background(values, own.background)
        from_stored[:3, :3] = np.linalg.cholesky(header[:3, :3].T @ header[:3, :3], upper=True) / voxel_size
        values = np.pad(values, [(0, side == 1) for side in values.shape], "edge") if 1 in values.shape else values
        volume = DeviceVolume.upload(backend, values, np.linalg.inv(from_stored @ matrix), own.window)
        framed.append(FramedVolume(volume, own, from_stored, header @ np.linalg.inv(from_stored)))
    return framed[0], framed[1]


def measure_volume(values: np.ndarray) -> VolumeStatistics:
    stride = np.minimum(math.ceil((values.size / _SAMPLE_COUNT) ** (1 / 3)), np.maximum(np.array(values.shape) // 8, 1))
    samples = values[tuple(slice(step // 2, None, step) for step in stride)]
    points = (np.moveaxis(np.indices(samples.shape), 0, -1) * stride + stride // 2)[..., ::-1].astype(float)
    is_content = np.isfinite(samples)
    faces = np.concatenate([np.take(samples, [0, -1], axis).ravel() for axis in range(3)])
    faces = faces[np.isfinite(faces)] if np.isfinite(faces).any() else samples[is_content]
    whole, background = (-0.5, -0.5, -0.5, *(side - 0.5 for side in values.shape[::-1])), None
    if not is_content.any():
        return VolumeStatistics(None, (0.0, 0.0, 0.0, 1.0), whole, points.reshape(-1, 3), np.ones(samples.size))
    distinct, counts = np.unique(faces, return_counts=True)
    if _is_background(samples, distinct[counts.argmax()]):
        background = float(distinct[counts.argmax()])
        is_content &= samples != background
    content, points = samples[is_content].astype(float), points[is_content]
    low, high = np.quantile(content, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]).tolist()
    if low == high:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
    content = content.clip(low, high)
    deviation = float(content.std()) or (high - low) or 1.0
    weights = np.minimum(np.abs(content - np.median(faces)), deviation)
    if background is not None:
        # A background far outside the content's range, as around a CT's field of view, must not dominate.
        limited = float(np.clip(background, low - 3 * deviation, high + 3 * deviation))
        low, high = min(low, limited), max(high, limited)
    deviation = max(deviation, (high - low) / _MAX_DEVIATIONS)
    first, last = points.min(axis=0) - stride[::-1], points.max(axis=0) + stride[::-1]
    margin = np.ceil(_CONTENT_MARGIN * (last - first)) + 0.5
    box = intersect_windows((*(first - margin).tolist(), *(last + margin).tolist()), whole)
    return VolumeStatistics(background, (low, high, float(content.mean()), 1 / deviation), box, points, weights)


def _is_background(samples: np.ndarray, value: float) -> bool:
    """Whether `value` fills a part of the volume. The commonest value of quantized noise does not: it is scattered."""
    is_equal = samples == value
    pairs = is_equal[..., 1:] & is_equal[..., :-1]
    is_part = _MIN_BACKGROUND_FRACTION * samples.size < is_equal.sum() < np.isfinite(samples).sum()
    return bool(is_part and pairs.sum() > 0.7 * is_equal[..., 1:].sum())


def _mask_background(values: np.ndarray, background: float) -> np.ndarray:
    """Mask runs of `background` and the voxels beside them, which interpolation may have mixed with it."""
    is_equal = values == background
    masked = np.zeros_like(is_equal)
    masked[:, 1:, 1:] = is_equal[:, 1:, 1:] & is_equal[:, :-1, 1:] & is_equal[:, 1:, :-1] & is_equal[:, :-1, :-1]
    for axis in (0, 1, 2, 1, 2):
        view = np.moveaxis(masked, axis, 0)
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return np.where(masked, np.float32(np.nan), values)


def _get_region_matrix(region: VolumeRegion) -> np.ndarray:
    """From a region's indices to the full-size volume's."""
    matrix = np.diag([*region.step, 1.0])
    matrix[:3, 3] = np.add(region.origin, np.subtract(region.step, 1) / 2)
    return matrix


def _get_shared_headers(fixed: ImageGrid, moving: ImageGrid) -> list[np.ndarray]:
    """Each grid's matrix to physical space, in one unit. A grid that states no spacing takes the other's."""
    grids = [own if own.has_physical_space else other for own, other in ((fixed, moving), (moving, fixed))]
    units = [_MILLIMETRES_PER_UNIT[grid.unit] for grid in grids if grid.unit]
    factors = units if len(units) == 2 else [1.0, 1.0]
    return [np.diag([*[factor] * 3, 1]) @ grid.physical_from_pixel for factor, grid in zip(factors, grids, strict=True)]
