"""The best translation of two volumes under each of many linear maps, by correlating coarse features."""

import math
from typing import NamedTuple

import numpy as np

from drmime.backends.base import Backend
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import make_translation
from drmime.kernels.blur import Lattice
from drmime.kernels.lanes import pad_count
from drmime.preprocessing.levels import Pyramid, get_centre, get_sides
from drmime.preprocessing.volume_pyramid import DeviceVolume, download_features, resample_volume

_FAST_LENGTHS = np.array(sorted(2**a * 3**b * 5**c for a in range(1, 12) for b in range(3) for c in range(2)))
_HIGH_PASS_SIGMA = 2.0
"""In voxels of the correlation. The content's overall shape would otherwise pull any part of it to the centre."""
_MIN_STEP, _MIN_SIDE = 2.0, 24
"""The correlation's voxels are at least this large, unless it would have fewer than that many along every side."""
_MAX_LEVEL_RATIO = 1.25


class Peaks(NamedTuple):
    poses: np.ndarray
    heights: np.ndarray


def find_peaks(backend: Backend, fixed: Pyramid, moving: Pyramid, linear_maps: np.ndarray, voxel_count: int) -> Peaks:
    """For each of (N, 3, 3) `linear_maps` from fixed to moving, the best pose on about `voxel_count` voxels.

    The score adds the correlation of edge strengths to the magnitude of that of local contrasts, whose sign depends on
    the modalities.
    """
    windows = fixed.levels[0].window, moving.levels[0].window
    fixed_sides = np.array(get_sides(windows[0]))
    moving_sides = np.abs(np.linalg.inv(linear_maps) * get_sides(windows[1])).max(axis=(0, 2))
    # Shifts that leave under half of the smaller volume inside the larger one wrap around.
    sides = np.maximum(fixed_sides, moving_sides) + np.minimum(fixed_sides, moving_sides) / 2
    step = max(
        (sides.prod() / voxel_count) ** (1 / 3),
        sides.max() / _FAST_LENGTHS[-1],
        min(_MIN_STEP, sides.max() / _MIN_SIDE),
    )
    size = _FAST_LENGTHS[np.searchsorted(_FAST_LENGTHS, sides / step - 1)]
    to_offsets = np.diag([step, step, step, 1]) @ make_translation(-(size - 1) / 2)
    lattice = Lattice(int(size[0]), int(size[1]), int(size[2]), pad_count(int(size[0])))

    def compute_spectra(channels: list[DeviceVolume], linear: np.ndarray, centre: np.ndarray) -> np.ndarray:
        matrix = np.vstack([np.column_stack([linear, centre]), [0, 0, 0, 1]]) @ to_offsets
        rendered = []
        for channel in channels:
            target = backend.empty(2 * lattice.slices * lattice.rows * lattice.pitch, np.float32)
            resample_volume(single, channel, CompositeTransform([matrix, channel.from_full]), lattice, target)
            rendered.append(backend.download(target).reshape(2, *size[:0:-1], -1)[0, ..., : size[0]])
        return np.fft.rfftn(np.array(rendered), axes=(1, 2, 3))

    single, (fixed_centre, moving_centre) = backend.among(backend.threads), map(get_centre, windows)
    frequencies = np.meshgrid(np.fft.fftfreq(size[2]), np.fft.fftfreq(size[1]), np.fft.rfftfreq(size[0]), indexing="ij")
    high_pass = 1 - np.exp(-2 * (math.pi * _HIGH_PASS_SIGMA) ** 2 * np.square(frequencies).sum(axis=0))
    reference = compute_spectra(_load_channels(backend, fixed, step), np.eye(3), fixed_centre)
    reference = reference.conj() * high_pass.astype(np.float32)
    scale = float(np.median(np.abs(np.linalg.det(linear_maps)))) ** (1 / 3)
    moving_channels = _load_channels(backend, moving, step * scale)

    def find_peak(linear: np.ndarray) -> tuple[np.ndarray, float]:
        spectra = compute_spectra(moving_channels, linear, moving_centre) * reference
        contrasts, edges = np.fft.irfftn(spectra, size[::-1].tolist(), axes=(1, 2, 3))
        scores = edges + np.abs(contrasts)
        peak = np.unravel_index(scores.argmax(), scores.shape)
        shift = ((np.array(peak[::-1]) + size // 2) % size - size // 2) * step
        pose = np.eye(4)
        pose[:3] = np.column_stack([linear, moving_centre + linear @ (shift - fixed_centre)])
        return pose, float(scores[peak])

    poses, heights = zip(*backend.map(find_peak, linear_maps), strict=True)
    return Peaks(np.array(poses), np.array(heights))


def _load_channels(backend: Backend, pyramid: Pyramid, step: float) -> list[DeviceVolume]:
    """The local contrast and the edge strength, standardized, on the coarsest level that resolves `step`."""
    level = [pyramid.levels[0], *(level for level in pyramid.levels if level.step <= _MAX_LEVEL_RATIO * step)][-1]
    weights, *features = download_features(backend, pyramid.atlas, level)
    channels = []
    for feature in features[:2]:
        present = feature[weights > 0] if weights.any() else feature
        window = 0.0, 255.0, float(present.mean()), 1 / max(float(present.std()), 1.0)
        values = np.where(weights > 0, feature, window[2]).astype(np.float32)
        channels.append(DeviceVolume.upload(backend, values, level.from_full, window))
    return channels
