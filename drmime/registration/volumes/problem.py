"""One pair of volumes with its settings and its pyramids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.preprocessing.volume_frames import FramedVolume, frame_volumes
from drmime.preprocessing.volume_pyramid import (
    DeviceVolume,
    FeatureScales,
    VolumePyramid,
    VolumePyramidSpec,
    build_volume_pyramids,
    lay_out_levels,
)
from drmime.preprocessing.volume_source import VolumeSource
from drmime.registration.model import project_to_similarity
from drmime.registration.problem import Problem, PyramidPair
from drmime.registration.ranking import UPRIGHT_PRIOR, is_upright
from drmime.registration.state import OptimizationState

_SCALES = FeatureScales(fine=0.6, wide=1.6, deviation_floor=0.3)
_VOXELS_PER_PIXEL = 16
"""The finest level has up to this many times the voxels of a square image's, whose side is `pyramid.size`."""
_UNMIRRORED_PRIOR = 1.3
_MAX_VOXEL_COUNT = 200_000_000


@dataclass(frozen=True, kw_only=True)
class VolumeProblem(Problem):
    images: tuple[FramedVolume, FramedVolume]
    """Fixed, then moving."""
    dimension = 3
    finest_step = 1.0

    @classmethod
    def load(cls, backend: Backend, settings: Settings, sources: tuple[VolumeSource, VolumeSource], seed: int) -> Self:
        voxel_count = min(_VOXELS_PER_PIXEL * settings.pyramid.size**2, _MAX_VOXEL_COUNT)
        images = frame_volumes(backend, sources, voxel_count, settings.pyramid.mask)
        return cls(backend=backend, settings=settings, seed=seed % 2**32, images=images)

    @cached_property
    def physical_pose(self) -> np.ndarray:
        return np.linalg.solve(self.images[1].to_physical, self.images[0].to_physical)

    @cached_property
    def voxel_volume(self) -> float:
        """That of the coarser volume's voxels, in those of the finest level."""
        return max(1 / abs(np.linalg.det(image.volume.from_full)) for image in self.images)

    def weigh_pose(self, state: OptimizationState) -> float:
        """Anatomy is nearly symmetric, so a mirror must earn its place even among rotated poses."""
        rotation = project_to_similarity(np.linalg.solve(self.physical_pose[:3, :3], state.jacobian), 1.0)
        return 1.0 if np.linalg.det(rotation) < 0 else UPRIGHT_PRIOR if is_upright(rotation, 1) else _UNMIRRORED_PRIOR

    @cached_property
    def pyramids(self) -> PyramidPair:
        return PyramidPair(*(built.pyramid for built in self._built_pyramids))

    def get_intensities(self, level: int) -> list[DeviceVolume]:
        """Each volume, smoothed for resampling at the voxel size of `level`."""
        return [
            [image.volume, *built.smoothed][min(level, len(built.smoothed))]
            for image, built in zip(self.images, self._built_pyramids, strict=True)
        ]

    @cached_property
    def _built_pyramids(self) -> list[VolumePyramid]:
        level_count = self.settings.pyramid.levels
        specs = [
            VolumePyramidSpec(image.volume, lay_out_levels(image.window, 1.0, level_count)) for image in self.images
        ]
        return build_volume_pyramids(self.backend, specs, _SCALES)
