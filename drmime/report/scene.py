"""Two images on one grid, and the filter parameters with which a browser compares them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from drmime.report.display import DisplayImage, encode_image, subsample_pixels
from drmime.report.intensities import GREY_LEVELS, compute_correlation, fit_intensity_curves

THUMBNAIL_SIDE = 256
EDGE_SIGMAS = (1.5, 4.0)
"""Edges are the absolute difference of two Gaussian blurs with these sigmas, in display pixels."""

_MAX_BLACK_VALUE = 10
_MIN_AGREEING_FRACTION = 0.75


@dataclass(frozen=True)
class Scene:
    fixed: DisplayImage
    moving: DisplayImage
    global_correlation: float = 0.0
    """The correlation of the whole aligned pair, used as a prior for contrast reversal."""

    @cached_property
    def overlap(self) -> Image.Image:
        return ImageChops.darker(self.fixed.valid, self.moving.valid).convert("1", dither=Image.Dither.NONE)

    @cached_property
    def foreground(self) -> Image.Image:
        """255 where neither side is black."""
        return ImageChops.darker(*self._greys).point(lambda grey: 255 * (grey > _MAX_BLACK_VALUE))

    @cached_property
    def correlation(self) -> float:
        return compute_correlation(*self._paired_greys)

    @cached_property
    def intensity_curves(self) -> tuple[np.ndarray, np.ndarray]:
        return fit_intensity_curves(*self._paired_greys, self.global_correlation)

    @cached_property
    def edges(self) -> list[Image.Image]:
        """The edge image of each side, at half resolution for speed."""
        blurs = [ImageFilter.GaussianBlur(sigma / 2) for sigma in EDGE_SIGMAS]
        halves = [grey.reduce(2) for grey in self._greys]
        return [ImageChops.difference(*(half.filter(blur) for blur in blurs)) for half in halves]

    @property
    def edge_gains(self) -> list[float]:
        """For each side, the gain that saturates its strongest edges."""
        return [255 / max(np.quantile(self._sample_overlap(edges), 0.97), 4) for edges in self.edges]

    def encode_thumbnail(self) -> bytes:
        """A small JPEG of the overlay."""
        fixed, moving = (
            grey.point(np.interp(range(256), GREY_LEVELS, 255 * curve).astype(int).tolist())
            for grey, curve in zip(self._greys, self.intensity_curves, strict=True)
        )
        moving = ImageChops.darker(moving, self.moving.valid)
        overlay = Image.merge("RGB", [moving, fixed, moving])
        return encode_image(overlay.reduce(math.ceil(max(overlay.size) / THUMBNAIL_SIDE)), "jpeg")

    @cached_property
    def _greys(self) -> list[Image.Image]:
        return [display_image.image.convert("L") for display_image in (self.fixed, self.moving)]

    @cached_property
    def _paired_greys(self) -> tuple[np.ndarray, np.ndarray]:
        """Sample the overlap, without a field-of-view border: a small area that is black in one image only."""
        fixed, moving = map(self._sample_overlap, self._greys)
        is_agreeing = (fixed > _MAX_BLACK_VALUE) == (moving > _MAX_BLACK_VALUE)
        return (
            (fixed[is_agreeing], moving[is_agreeing])
            if is_agreeing.mean() > _MIN_AGREEING_FRACTION
            else (fixed, moving)
        )

    def _sample_overlap(self, grey: Image.Image) -> np.ndarray:
        """A sample of the values that both sides cover, or one zero if there are none."""
        values = subsample_pixels(np.asarray(grey))[subsample_pixels(np.asarray(self.overlap.resize(grey.size)))]
        return values.astype(np.float32) if values.size else np.zeros(1, np.float32)
