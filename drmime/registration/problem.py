"""One pair of images with its settings, and the pyramids that are built from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.preprocessing.levels import FeatureType, Pyramid
from drmime.preprocessing.pyramid import DeviceImage, PyramidSpec, build_pyramids
from drmime.preprocessing.source import ImageRegion, ImageSource
from drmime.preprocessing.statistics import compute_statistics
from drmime.registration.batching import Batch, Call, Task
from drmime.registration.model import TransformModel
from drmime.registration.ranking import UPRIGHT_PRIOR, is_upright
from drmime.registration.schedule import Stage, make_main_stage
from drmime.registration.state import CriticState, Domain, OptimizationState, StartPoints

_MAX_STEP_RATIO = 1.12
"""Levels whose pixel sizes differ by less than this factor show the same features."""


class PyramidPair(NamedTuple):
    fixed: Pyramid
    moving: Pyramid

    @property
    def feature_types(self) -> tuple[FeatureType, ...]:
        return self.fixed.atlas.feature_types


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """What the registration of a pair needs in either dimension."""

    backend: Backend
    settings: Settings
    seed: int
    start_pose: np.ndarray | None = None
    start_points: StartPoints | None = None
    images: tuple[Any, Any]
    """Fixed, then moving. Each has the `sides` of its content, and the `density` of that box."""
    dimension: ClassVar[int]

    @cached_property
    def model(self) -> TransformModel:
        return TransformModel.from_settings(self.settings, self.dimension)

    @cached_property
    def main_stage(self) -> Stage:
        return make_main_stage(self.settings)

    @property
    @abstractmethod
    def physical_pose(self) -> np.ndarray:
        """The pose of no motion."""

    @property
    def given_pose(self) -> np.ndarray | None:
        """The only start that may win, if the user gave one or turned the search off."""
        if self.start_pose is not None:
            return self.start_pose
        return None if self.settings.search.enabled and self.model.includes("translation") else self.physical_pose

    @property
    @abstractmethod
    def finest_step(self) -> float:
        """The pixel size of the fixed image's finest whole level."""

    def weigh_pose(self, state: OptimizationState) -> float:
        """The factor on a pose's support that expresses how likely it is beforehand."""
        return UPRIGHT_PRIOR if is_upright(state.jacobian, state.scale) else 1.0

    def make_state(
        self, pyramids: PyramidPair, model: TransformModel, pose: np.ndarray, parent: OptimizationState | None = None
    ) -> OptimizationState:
        """An untrained state at `pose`. It starts with the critic of `parent`, if that has the same features."""
        critic = None
        if parent and parent.critic and parent.domain.atlas.feature_types == pyramids.feature_types:
            critic = CriticState(parent.critic.weights)
        domain = Domain.from_pyramids(*pyramids, pose)
        return OptimizationState(model, domain, pose, self.seed, critic, start_points=self.start_points)


@dataclass(frozen=True, kw_only=True)
class RegistrationProblem(Problem):
    sources: tuple[ImageSource, ImageSource]
    images: tuple[DeviceImage, DeviceImage]
    """An overview of each source: fixed, then moving."""
    is_piece: bool = False
    """Whether the fixed image is one of several pieces, for each of which the widest searches would take too long."""
    dimension = 2

    @classmethod
    def load(cls, backend: Backend, settings: Settings, sources: tuple[ImageSource, ImageSource], seed: int) -> Self:
        regions = backend.map(lambda source: source.overview(settings.pyramid.size), sources)
        images = _upload_regions(backend, settings, regions)
        return cls(backend=backend, settings=settings, seed=seed % 2**32, sources=sources, images=images)

    def with_regions(self, regions: Sequence[ImageRegion]) -> Self:
        """This problem with other overviews of its sources."""
        return replace(self, images=_upload_regions(self.backend, self.settings, regions))

    @cached_property
    def finest_step(self) -> float:
        return self._choose_steps(None)[0]

    @cached_property
    def physical_scale(self) -> float:
        """Moving pixels for each fixed pixel under a rigid motion: as the pixel sizes say, or else 1."""
        fixed, moving = (source.pixel_size for source in self.sources)
        return math.sqrt(math.prod(fixed) / math.prod(moving)) if fixed and moving else 1.0

    @property
    def physical_pose(self) -> np.ndarray:
        return np.diag([self.physical_scale, self.physical_scale, 1.0])

    @cached_property
    def size_ratio(self) -> float:
        """The scale at which both images show the same field of view."""
        return max(self.images[1].sides) / max(self.images[0].sides)

    def build_pair(self, feature_types: tuple[FeatureType, ...], scale: float | None = None) -> Task[PyramidPair]:
        """Pyramids at each image's own best resolution, or with levels that show the same detail under `scale`."""
        steps, level_count = self._choose_steps(scale), self.settings.pyramid.levels
        specs = [PyramidSpec(image, step, level_count) for image, step in zip(self.images, steps, strict=True)]
        return PyramidPair(*(yield from request_pyramids(specs, feature_types)))

    def suits_scale(self, scale: float) -> bool:
        """Whether each image's own pyramid has the levels that `scale` requires, or finer ones."""
        (fixed, moving), required = self._choose_steps(None), self._choose_steps(scale)[0]
        octaves = math.log2(fixed * scale / moving)
        in_step = abs(octaves - round(octaves)) < math.log2(_MAX_STEP_RATIO)
        return in_step and max(fixed, moving / scale) < _MAX_STEP_RATIO**2 * required

    def _choose_steps(self, scale: float | None) -> tuple[float, float]:
        """The finest level's pixel size in each image."""
        size, finest = self.settings.pyramid.size, [max(image.region.step) for image in self.images]
        fixed, moving = (max(max(image.sides) / size, step) for image, step in zip(self.images, finest, strict=True))
        if scale is None:
            return fixed, moving
        # The smaller image keeps its resolution, as far as the larger one has it and stays affordable.
        step = max(min(fixed, moving / scale), max(fixed, moving / scale) / 2, finest[0], finest[1] / scale)
        return step, step * scale


def request_pyramids(specs: Sequence[PyramidSpec], feature_types: tuple[FeatureType, ...]) -> Task[list[Pyramid]]:
    return (yield [Call(Batch(build_pyramids, (feature_types,)), spec) for spec in specs])


def _upload_regions(
    backend: Backend, settings: Settings, regions: Sequence[ImageRegion]
) -> tuple[DeviceImage, DeviceImage]:
    mask, rim = settings.pyramid.mask, settings.pyramid.rim
    fixed, moving = (
        DeviceImage.upload(backend, r, compute_statistics(r, automatic_mask=mask, rim=rim)) for r in regions
    )
    return fixed, moving
