"""What the optimizer takes and returns for one pair and one starting pose."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from drmime.geometry.mapping import Deformation, Mapping
from drmime.preprocessing.levels import (
    FeatureAtlas,
    Patches,
    Pyramid,
    Window,
    compute_jacobian,
    compute_scale,
    find_shared_window,
    get_centre,
    get_sides,
    pair_levels,
)
from drmime.registration.model import TransformModel

_FINAL_ITERATIONS = 30


@dataclass(frozen=True, eq=False)
class Domain:
    """Where samples are drawn: a window of the fixed image, on paired pyramid levels.

    Normalized coordinates are centred on the window and scaled alike on all axes to within 1.
    """

    atlas: FeatureAtlas
    levels: list[Patches]
    """Finest first."""
    window: Window
    boxes: np.ndarray | None = None
    """(N, 2, dimension): the first and the last corner of each part of the window that tiles draw from in turn. By
    default a tile draws from all of a patch."""

    @classmethod
    def from_pyramids(cls, fixed: Pyramid, moving: Pyramid, pose: np.ndarray) -> Self:
        window = find_shared_window(fixed.levels[0], moving.levels[0], pose)
        return cls(fixed.atlas, pair_levels(fixed.levels, moving.levels, pose, window), window)

    @cached_property
    def sides(self) -> np.ndarray:
        return np.array(get_sides(self.window))

    @cached_property
    def centre(self) -> np.ndarray:
        return get_centre(self.window)

    @cached_property
    def radius(self) -> float:
        """Fixed pixels for each normalized unit."""
        return float(self.sides.max()) / 2

    @cached_property
    def half_sides(self) -> tuple[float, ...]:
        """Of the window, in normalized units."""
        return tuple((self.sides / 2 / self.radius).tolist())

    @cached_property
    def to_pixels(self) -> np.ndarray:
        """The matrix from normalized coordinates to the fixed image's full-size pixels."""
        matrix = np.eye(len(self.centre) + 1) * self.radius
        matrix[:, -1] = *self.centre, 1
        return matrix

    @cached_property
    def steps(self) -> np.ndarray:
        """Each level's pixel size, in the fixed image's full-size pixels."""
        return np.array([patches[0][0].step for patches in self.levels])

    def compute_region_centres(self, count: int) -> np.ndarray:
        """([count,] count, count, dimension): the centres of the window's regions, with x varying fastest."""
        along = (np.arange(count)[:, None] + 0.5) / count * self.sides + self.window[: len(self.sides)]
        return np.stack(np.meshgrid(*along.T[::-1], indexing="ij")[::-1], axis=-1)


class CriticState(NamedTuple):
    weights: np.ndarray
    averages: np.ndarray | None = None
    """The moving averages of the bound's terms. They are valid only on the levels that they were trained on."""


class FieldState(NamedTuple):
    """A trained velocity field, as amplitudes of smooth modes in normalized coordinates. A volume has no modes."""

    amplitudes: np.ndarray
    """(2, modes, modes)."""
    curvatures: np.ndarray
    """The mean squared gradient of each amplitude."""
    precisions: np.ndarray | None
    """(modes, modes): the Gaussian prior on the amplitudes. None selects the model's default."""
    deformation: Deformation


class StartPoints(NamedTuple):
    """Corresponding points that stay in the objective."""

    fixed: np.ndarray
    moving: np.ndarray
    tolerance: float
    """The largest residual that a point may keep, in fixed pixels."""


@dataclass(frozen=True)
class OptimizationState:
    model: TransformModel
    domain: Domain
    pose: np.ndarray
    """The linear part, from fixed to moving full-size pixels."""
    seed: int
    critic: CriticState | None = None
    flow: FieldState | None = None
    start_points: StartPoints | None = None
    history: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """(iterations, levels): the mutual information bound, in nats."""

    @property
    def mapping(self) -> Mapping:
        return Mapping(self.pose, self.flow and self.flow.deformation)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Of the pose, at the window's centre."""
        return compute_jacobian(self.pose, self.domain.centre)

    @cached_property
    def scale(self) -> float:
        """Moving pixels for each fixed pixel."""
        return compute_scale(self.pose, self.domain.window)

    @cached_property
    def information(self) -> np.ndarray:
        """The bound on each level at the end of training, in nats."""
        last = self.history[-_FINAL_ITERATIONS:]
        return np.nansum(last, axis=0) / np.maximum(np.isfinite(last).sum(axis=0), 1)

    def perturb_pose(self, perturbation: np.ndarray) -> np.ndarray:
        """The pose composed with `perturbation`, a matrix in normalized coordinates."""
        return self.pose @ self.domain.to_pixels @ perturbation @ np.linalg.inv(self.domain.to_pixels)
