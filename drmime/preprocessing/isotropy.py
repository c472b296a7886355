"""Present an image with non-square pixels in coordinates that are isotropic in physical space."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from drmime.geometry.box import Box
from drmime.geometry.mapping import make_translation
from drmime.preprocessing.source import ImageRegion, ImageSource

_MIN_ASPECT_RATIO = 1.001
"""Files round their pixel sizes, so a smaller ratio of the two counts as square."""


@dataclass(frozen=True)
class IsotropicSource:
    """An `ImageSource` whose unit of length is the shorter side of another one's pixel. No pixel is resampled."""

    source: ImageSource

    @cached_property
    def factors(self) -> np.ndarray:
        """Isotropic units for each stored pixel, in x and y."""
        factors = np.array(self.source.pixel_size or (1.0, 1.0))
        factors /= factors.min()
        return factors if factors.max() >= _MIN_ASPECT_RATIO else np.ones(2)

    @property
    def from_stored(self) -> np.ndarray:
        """The matrix from stored pixels to isotropic coordinates. Both have the image's corner at (-0.5, -0.5)."""
        return make_translation((self.factors - 1) / 2) @ np.diag([*self.factors, 1])

    @property
    def size(self) -> tuple[int, int]:
        width, height = np.rint(self.factors * self.source.size).astype(int).tolist()
        return width, height

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        stored = self.source.pixel_size
        return stored and (min(stored), min(stored))

    def overview(self, side: int) -> ImageRegion:
        return self._scale_region(self.source.overview(side))

    def detail(self, box: Box, step: float) -> ImageRegion:
        left, top = map(int, np.divide(box[:2], self.factors))
        right, bottom = map(math.ceil, np.minimum(np.divide(box[2:], self.factors), self.source.size))
        return self._scale_region(self.source.detail((left, top, right, bottom), max(1, step / self.factors.max())))

    def _scale_region(self, region: ImageRegion) -> ImageRegion:
        step, origin = (tuple((self.factors * pair).tolist()) for pair in (region.step, region.origin))
        return replace(region, step=step, origin=origin)
