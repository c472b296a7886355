"""Frames' starting poses, by FFT correlation with their templates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.geometry.mapping import Mapping
from drmime.preprocessing.levels import Pyramid
from drmime.preprocessing.pyramid import build_plane_pyramids
from drmime.registration.batching import run_tasks
from drmime.registration.correlation import SearchGrid, find_peaks
from drmime.registration.model import TransformModel
from drmime.registration.movie.frames import read_contrasts, warp_plane

_MAX_CORRELATED_SIDE = 256
_PEAK_RADIUS = 5
"""In pixels of the correlated level."""
_ROTATION_MAP_SIDE = 64


class Start(NamedTuple):
    pose: np.ndarray
    """From the template's pixels to the frame's."""
    height: float
    """Its correlation, in standard deviations of the correlation at all translations."""
    ambiguity: float
    """The correlation at the best other translation, as a fraction of its own."""


class Templates:
    """Averaged planes with their features in one atlas, against which any frame can be located."""

    def __init__(self, backend: Backend, settings: Settings, planes: Sequence[np.ndarray]) -> None:
        self._backend, self._settings, self.planes = backend.among(backend.threads), settings, planes
        self.features = build_plane_pyramids(backend, planes, settings.pyramid.levels)
        levels = self.features[0].levels
        self._level = sum(max(level.rows, level.columns) > _MAX_CORRELATED_SIDE for level in levels[:-1])
        self._spectra = _compute_spectra(read_contrasts(backend, self.features, self._level)).conj()

    def propose_translations(self, features: Sequence[Pyramid], template_indices: Sequence[int]) -> list[Start]:
        """The first start of each frame. `features` are all those of one atlas."""
        if not self._settings.search.enabled:
            return [Start(np.eye(3), math.inf, 0.0)] * len(features)
        return self.find_translations(features, template_indices)

    def find_translations(self, features: Sequence[Pyramid], template_indices: Sequence[int]) -> list[Start]:
        contrasts = read_contrasts(self._backend, features, self._level)
        count, rows, columns = contrasts.shape
        spectra = _compute_spectra(contrasts) * self._spectra[list(template_indices)]
        spectra[:, 0, 0] = 0
        surfaces = np.fft.irfft2(spectra, (rows, columns), norm="ortho")
        flat, frames = surfaces.reshape(count, -1), np.arange(count)
        row, column = np.divmod(flat.argmax(axis=1), columns)
        peaks, poses = surfaces[frames, row, column].astype(float).clip(1e-9), np.tile(np.eye(3), (count, 1, 1))
        for axis, lines, index in ((0, surfaces[frames, row], column), (1, surfaces[frames, :, column], row)):
            length = lines.shape[1]
            before, after = lines[frames, index - 1], lines[frames, (index + 1) % length]
            fraction = (after - before) / 2 / np.maximum(2 * peaks - before - after, 1e-9)
            shift = (index + fraction + length / 2) % length - length / 2
            poses[:, axis, 2] = shift * features[0].levels[self._level].step
        heights = peaks / np.sqrt(np.square(flat).mean(axis=1)).clip(1e-6)
        near = np.arange(-_PEAK_RADIUS, _PEAK_RADIUS + 1)
        frames, row, column = np.array([frames, row, column])[..., np.newaxis, np.newaxis]
        surfaces[frames, (row + near[:, np.newaxis]) % rows, (column + near) % columns] = 0
        return list(map(Start, poses, heights.tolist(), (surfaces.max(axis=(1, 2)) / peaks).tolist()))

    def find_rotation(self, plane: np.ndarray, template_index: int) -> Start | None:
        """The best start among the rotations that the settings allow, or None if there is none."""
        backend, search, level_count = self._backend, self._settings.search, self._settings.pyramid.levels
        if not (search.enabled and search.rotation and TransformModel.from_settings(self._settings).includes("rigid")):
            return None
        fixed, moving = build_plane_pyramids(backend, [self.planes[template_index], plane], level_count)
        [peaks] = run_tasks(backend, [find_peaks([SearchGrid(fixed, moving, _ROTATION_MAP_SIDE, (1, 1), 1)])])
        angles = np.degrees(np.arctan2(peaks.poses[:, 1, 0], peaks.poses[:, 0, 0]))
        allowed = (np.linalg.det(peaks.poses) > 0) & (np.abs(angles) <= search.rotation)
        if not allowed.any():
            return None
        pose = peaks.poses[allowed][peaks.heights[allowed].argmax()]
        features = build_plane_pyramids(backend, [warp_plane(backend, plane, Mapping(pose))], level_count)
        [start] = self.find_translations(features, [template_index])
        return start._replace(pose=pose @ start.pose)


def _compute_spectra(planes: np.ndarray) -> np.ndarray:
    # With the default `norm`, NumPy computes a float32 transform in float64, which takes five times as long.
    return np.fft.rfft2(planes, norm="ortho")
