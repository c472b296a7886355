"""The input of registration, independent of files and devices."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from drmime.geometry.box import Box


@dataclass(frozen=True)
class ImageRegion:
    """Decoded pixels of an image, or of a part of it, at some resolution.

    Pixel `p` of the region lies at `origin + (p + 0.5) * step - 0.5` in the full-size image.
    """

    pixels: np.ndarray
    """(rows, columns, channels) in any numeric type, holding only the channels to match on."""
    step: tuple[float, float] = (1.0, 1.0)
    origin: tuple[float, float] = (0.0, 0.0)
    mask: np.ndarray | None = None
    """Booleans, true where pixels count. It covers the same area as `pixels`, at any resolution."""


class ImageSource(Protocol):
    """The interface through which registration reads an image."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height at full size."""

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """Micrometres a pixel in x and y, where the file states a real one."""

    def overview(self, side: int) -> ImageRegion:
        """The whole image, at the cheapest resolution with a longer side of at least `side` (or at full size)."""

    def detail(self, box: Box, step: float) -> ImageRegion:
        """A part inside the image, with pixels at most `step` full-size pixels apart."""
