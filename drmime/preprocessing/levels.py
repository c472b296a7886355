"""Feature pyramids on the device, and the geometry that ties their levels to the full-size images."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from drmime.geometry.mapping import project_points
from drmime.kernels.lanes import Array

_MIN_WINDOW_SIDES = {2: 60, 3: 12}
"""In pixels of a level, for each dimension."""

FeatureType = Literal["structure", "tone", "invariant"]
"""Volumes have `invariant` features, which a rotation does not change."""
Window = tuple[float, ...]
"""The first corner and then the last, in the fixed image's full-size pixels."""


class Level(NamedTuple):
    """One plane of features. Its pixel `p` lies at `origin + (p + 0.5) * step - 0.5` in the full-size image."""

    plane: int
    columns: int
    rows: int
    step: float
    origin: tuple[float, ...] = (0.0, 0.0)
    slices: int = 1

    @property
    def size(self) -> tuple[int, ...]:
        return (self.columns, self.rows, self.slices)[: len(self.origin)]

    @property
    def from_full(self) -> np.ndarray:
        matrix = np.eye(len(self.origin) + 1) / self.step
        matrix[:, -1] = *((0.5 - corner) / self.step - 0.5 for corner in self.origin), 1
        return matrix

    @property
    def window(self) -> Window:
        first = [corner - 0.5 for corner in self.origin]
        return *first, *(corner + side * self.step for corner, side in zip(first, self.size, strict=True))


@dataclass(frozen=True, eq=False)
class FeatureAtlas:
    """The feature planes of many images in one device array, so that one launch can serve them all."""

    features: Array
    planes: Array
    feature_types: tuple[FeatureType, ...]
    """One 32-bit word of features for each."""


class Pyramid(NamedTuple):
    atlas: FeatureAtlas
    levels: list[Level]
    """Finest first, each half the size of the one before."""


Patches = list[tuple[Level, Level]]
"""One level of a pair: fixed and moving planes that show the same area. A whole level is a single patch."""


def compute_jacobian(pose: np.ndarray, point: np.ndarray) -> np.ndarray:
    """The derivative of a projective map at `point`."""
    *mapped, depth = pose[:, :-1] @ point + pose[:, -1]
    return (pose[:-1, :-1] - np.outer(mapped, pose[-1, :-1]) / depth) / depth


def split_window(window: Window) -> tuple[Window, Window]:
    """The first corner and the last."""
    return window[: len(window) // 2], window[len(window) // 2 :]


def get_centre(window: Window) -> np.ndarray:
    return np.add(*split_window(window)) / 2


def get_sides(window: Window) -> list[float]:
    return [last - first for first, last in zip(*split_window(window), strict=True)]


def compute_scale(pose: np.ndarray, window: Window) -> float:
    """Moving pixels for each fixed pixel, at the centre of `window`."""
    return abs(float(np.linalg.det(compute_jacobian(pose, get_centre(window))))) ** (2 / len(window))


def compute_orientation_rotations(linear: np.ndarray) -> np.ndarray:
    """For (N, 2, 2) maps, the (N, 4) matrices that invert their effect on a doubled angle."""
    (a, b), (c, d) = linear.transpose(1, 2, 0)
    flip = np.where(a * d > b * c, 1, -1)
    angle = 2 * np.arctan2(flip * c - b, flip * a + d)
    return np.transpose([np.cos(angle), np.sin(angle), -flip * np.sin(angle), flip * np.cos(angle)])


def pair_levels(fixed: list[Level], moving: list[Level], pose: np.ndarray, window: Window) -> list[Patches]:
    """The levels that show the same detail under `pose`, finest first, down to where `window` is a few dozen pixels."""
    offset = round(math.log2(compute_scale(pose, window) * fixed[0].step / moving[0].step))
    offset = min(max(offset, 1 - len(fixed)), len(moving) - 1)
    finest, *coarser = zip(fixed[max(-offset, 0) :], moving[max(offset, 0) :], strict=False)
    sides = get_sides(window)
    max_step = math.prod(sides) ** (1 / len(sides)) / _MIN_WINDOW_SIDES[len(sides)]
    return [[finest], *([both] for both in coarser if both[0].step <= max_step)]


def intersect_windows(a: Window, b: Window) -> Window:
    count = len(a) // 2
    return *map(max, a[:count], b[:count]), *map(min, a[count:], b[count:])


def get_corners(window: Window) -> np.ndarray:
    """With x varying fastest."""
    return np.array(list(product(*list(zip(*split_window(window), strict=True))[::-1])))[:, ::-1]


def find_shared_window(fixed: Level, moving: Level, pose: np.ndarray) -> Window:
    """The part of the fixed image that the moving one may cover, with a margin; all of it if that is empty."""
    inverse, corners = np.linalg.inv(pose), get_corners(moving.window)
    if np.ptp(np.sign(corners @ inverse[-1, :-1] + inverse[-1, -1])):
        return fixed.window  # The horizon crosses the moving image.
    mapped = project_points(inverse, corners)
    low, high = mapped.min(axis=0), mapped.max(axis=0)
    margin = 0.04 * (high - low).max()
    window = intersect_windows((*(low - margin).tolist(), *(high + margin).tolist()), fixed.window)
    return window if min(get_sides(window)) > fixed.step else fixed.window
