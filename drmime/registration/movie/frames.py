"""Read a movie's frames as planes: one float32 channel at the working resolution, with NaN where it is masked."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import PyramidSettings
from drmime.errors import DrmimeError
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Mapping
from drmime.kernels.lanes import pad_count
from drmime.preprocessing.levels import Pyramid
from drmime.preprocessing.outliers import remove_outliers
from drmime.preprocessing.source import ImageRegion, ImageSource
from drmime.preprocessing.statistics import compute_statistics, resize_nearest
from drmime.resampling.interpolation import resample_pixels
from drmime.resampling.tracing import Tracer, make_resize_matrix

_SURVEYED_FRAME_COUNT = 8
_MAX_MASK_DIFFERENCE = 0.05
_MIN_SIDE = 8
_MAX_MAGNITUDE = 1e15


def spread_indices(frame_count: int, count: int) -> list[int]:
    """At most `count` indices below `frame_count`, evenly spaced."""
    count = min(count, frame_count)
    return [(2 * index + 1) * frame_count // (2 * count) for index in range(count)]


class FrameReader:
    """Decodes frames on demand and holds none. All frames share one mixture of channels and one field of view."""

    def __init__(self, frames: Sequence[ImageSource], settings: PyramidSettings) -> None:
        self._frames, self._side, self._size = frames, settings.size, frames[0].size
        indices = spread_indices(len(frames), _SURVEYED_FRAME_COUNT)
        region = self._read_region(indices[0])
        total, counts = np.zeros((2, *region.pixels.shape))
        for index in indices:
            pixels = self._read_region(index).pixels.astype(float)
            present = np.abs(pixels) < np.finfo(np.float32).max / 2
            total, counts = total + np.where(present, pixels, 0), counts + present
        mean = replace(region, pixels=total / np.where(counts, counts, np.nan), mask=None)
        cleaned = remove_outliers(mean).pixels
        # Hot pixels are found in the mean, since in a dim frame every photon looks like one. Those that were only
        # clipped have the cleaned image's maximum.
        ceiling = np.max(cleaned, where=counts > 0, initial=-np.inf)
        self._hot_indices = np.flatnonzero(((cleaned < mean.pixels) & (cleaned < ceiling)).any(axis=2))
        statistics = compute_statistics(replace(mean, pixels=cleaned), automatic_mask=settings.mask, rim=settings.rim)
        if not statistics.mask.all() and not any(self._has_mask(i, statistics.mask, settings.rim) for i in indices):
            # Averaging straightened the edge of a moving region. A real field of view also shows in single frames.
            statistics = compute_statistics(replace(mean, pixels=cleaned), automatic_mask=False)
        self._centre, self._mask = statistics.centre, statistics.mask
        self._weights = np.ones_like(self._centre) if statistics.blank else statistics.structure
        rows, columns = region.pixels.shape[:2]
        if min(rows, columns) < _MIN_SIDE:
            raise DrmimeError(f"frames of {columns} x {rows} pixels are too small: each side needs {_MIN_SIDE}")
        self._bin = min(math.ceil(max(rows, columns) / settings.size), min(rows, columns) // _MIN_SIDE)
        self.shape = rows // self._bin, columns // self._bin
        self.to_full = make_resize_matrix(np.multiply(region.step, self._bin))
        """The matrix from a plane's pixels to a frame's."""

    def __len__(self) -> int:
        return len(self._frames)

    def read_plane(self, index: int) -> np.ndarray | None:
        """Frame `index` less its mean, or None if it is blank."""
        region = self._read_region(index)
        pixels = region.pixels
        plane: np.ndarray | None = None
        with np.errstate(over="ignore", invalid="ignore"):
            dtype = np.promote_types(pixels.dtype, np.float32)
            for channel in np.flatnonzero(self._weights):
                values = np.subtract(pixels[..., channel], self._centre[channel], dtype=dtype)
                np.multiply(values, self._weights[channel], out=values, dtype=dtype)
                plane = values.astype(np.float32, copy=False) if plane is None else np.add(plane, values, out=plane)
        assert plane is not None
        plane.flat[self._hot_indices] = plane.flat[self._hot_indices - 1]
        if pixels.dtype.kind == "f":
            plane[~(np.abs(plane) < _MAX_MAGNITUDE)] = np.nan
        for mask in (self._mask, region.mask):
            if mask is not None and not mask.all():
                plane[~resize_nearest(mask, pixels.shape[:2])] = np.nan
        if self._bin > 1:
            (rows, columns), side = self.shape, self._bin
            plane = plane[: rows * side, : columns * side].reshape(rows, side, -1).mean(axis=1)
            plane = np.mean([plane[:, offset::side] for offset in range(side)], axis=0)
        values = plane[~np.isnan(plane)] if np.isnan(mean := plane.mean()) else plane
        if not values.size or values.min() == values.max():
            return None
        return np.subtract(plane, mean if values is plane else values.mean(), out=plane)

    def _has_mask(self, index: int, mask: np.ndarray, rim: float) -> bool:
        own = compute_statistics(replace(self._read_region(index), mask=None), automatic_mask=True, rim=rim).mask
        return bool((own != mask).mean() < _MAX_MASK_DIFFERENCE)

    def _read_region(self, index: int) -> ImageRegion:
        source = self._frames[index]
        if source.size != self._size:
            sizes = (" x ".join(map(str, size)) for size in (source.size, self._size))
            raise DrmimeError("frame {} has {} pixels, but frame 0 has {}".format(index, *sizes))
        return source.overview(self._side)


def warp_plane(backend: Backend, plane: np.ndarray, mapping: Mapping) -> np.ndarray:
    """`plane` in the common frame, with NaN where it does not cover that."""
    rows, columns = plane.shape
    positions = Tracer(CompositeTransform([mapping]), (columns, rows), backend).trace((0, 0, columns, rows), np.eye(3))
    warped = np.empty((rows, columns, 1), np.float32)
    resample_pixels(plane[..., None], positions, warped, interpolation="linear", fill=[np.nan], backend=backend)
    return warped[..., 0]


def read_contrasts(backend: Backend, pyramids: Sequence[Pyramid], level: int) -> np.ndarray:
    """(pyramids, rows, columns): one level's local contrast, on the host. It is zero where it is masked.

    `pyramids` are all those of one `build_plane_pyramids` call.
    """
    atlas, levels = pyramids[0]
    first, (_, columns, rows, *_) = (
        sum(finer.rows * pad_count(finer.columns + 1) for finer in levels[:level]),
        levels[level],
    )
    words = backend.download(atlas.features).reshape(len(pyramids), -1)[:, first:][:, : rows * pad_count(columns + 1)]
    weights, contrasts = np.moveaxis(words.view(np.uint8).reshape(len(words), rows, -1, 4)[:, :, :columns, :2], -1, 0)
    return np.subtract(contrasts, 128, dtype=np.float32) * (weights > 0)
