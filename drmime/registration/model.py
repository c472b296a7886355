"""The families of transforms that a registration may use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from drmime.config.settings import Settings
from drmime.errors import DrmimeError


def _make_generators(side: int, *entries: Mapping[tuple[int, int], float]) -> np.ndarray:
    generators = np.zeros((len(entries), side, side), np.float32)
    for matrix, values in zip(generators, entries, strict=True):
        matrix[*zip(*values, strict=True)] = list(values.values())
    return generators


_PLANES = ((0, 1), (0, 2), (1, 2))
GENERATORS = {
    2: _make_generators(
        3,
        *({(axis, 2): 1} for axis in range(2)),
        {(0, 1): -1, (1, 0): 1},
        {(0, 0): 1, (1, 1): 1},
        {(0, 0): 1, (1, 1): -1},
        {(0, 1): 1, (1, 0): 1},
        *({(2, axis): 0.5} for axis in range(2)),
    ),
    3: _make_generators(
        4,
        *({(axis, 3): 1} for axis in range(3)),
        *({(a, b): -1, (b, a): 1} for a, b in _PLANES),
        {(0, 0): 1, (1, 1): 1, (2, 2): 1},
        {(0, 0): 1, (1, 1): -1},
        {(0, 0): 0.5, (1, 1): 0.5, (2, 2): -1},
        *({(a, b): 1, (b, a): 1} for a, b in _PLANES),
    ),
}
"""For each dimension, homogeneous matrices: translations, rotations, scale, stretches, shears and perspective."""

LINEAR_MODELS = {
    2: {"cpab": 0, "translation": 2, "rigid": 3, "similarity": 4, "affine": 6, "homography": 8},
    3: {"cpab": 0, "translation": 3, "rigid": 6, "similarity": 7, "affine": 12},
}
"""How many of the `GENERATORS`, from the first, span each linear model."""


@dataclass(frozen=True)
class TransformModel:
    degrees_of_freedom: int
    """Of the linear part."""
    flow_steps: int = 0
    """Integration steps of the deformation during training; zero for no deformation."""
    cells: int = 31
    """Along each side of the deformation's grid; in a volume, along the longest side."""
    stiffness: float = 1.0
    finest_correction: bool = False
    """Whether the finest level has corrections of its own to the linear part."""
    dimension: int = 2

    @classmethod
    def from_settings(cls, settings: Settings, dimension: int = 2) -> Self:
        """The model that is trained first. Under `auto` the evidence may then select another."""
        name = "affine+cpab" if settings.model == "auto" else settings.model
        if (linear_model := name.partition("+")[0]) not in LINEAR_MODELS[dimension]:
            raise DrmimeError(f"the model `{name}` is for 2-D images: volumes have no perspective")
        return cls(
            degrees_of_freedom=LINEAR_MODELS[dimension][linear_model],
            flow_steps=2 if name.endswith("cpab") else 0,
            cells=settings.deformation.cells,
            stiffness=settings.deformation.stiffness,
            finest_correction=settings.training.finest_correction,
            dimension=dimension,
        )

    def includes(self, linear_model: str) -> bool:
        return self.degrees_of_freedom >= LINEAR_MODELS[self.dimension][linear_model]

    def without_deformation(self) -> Self:
        return replace(self, flow_steps=0)

    def with_linear_model(self, name: str) -> Self:
        return replace(self, degrees_of_freedom=LINEAR_MODELS[self.dimension][name])


def project_to_similarity(linear: np.ndarray, scale: float | None = None) -> np.ndarray:
    """The rotation or reflection nearest to the matrix `linear`, times `scale` or else the matrix's own mean scale."""
    left, singular_values, right = np.linalg.svd(linear)
    return (scale or singular_values.prod() ** (1 / len(linear))) * left @ right


def measure_rotation_angle(rotation: np.ndarray) -> float:
    """Of a 3 x 3 orthogonal matrix, in radians. That of a reflection in a plane is zero."""
    return float(np.arccos(np.clip((np.trace(rotation) - np.linalg.det(rotation)) / 2, -1, 1)))
