"""The common frame of a stack, and the parameters of the mappings from it to the sections."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

from drmime.geometry.mapping import Deformation, Mapping, make_translation
from drmime.preprocessing.source import ImageSource
from drmime.registration.model import GENERATORS

ROTATION, SCALE = 2, 3
"""Indices into `GENERATORS`, after the two translations."""
_LINEAR_BANDS = np.array([0, 0, 1, 2, 3, 3, 4, 4])
"""Generators with the same label share their variances."""


@dataclass(frozen=True)
class CommonFrame:
    """Coordinates that are centred on `source` and physically isotropic, with 1 at half of its longer side."""

    source: ImageSource

    @cached_property
    def to_pixels(self) -> np.ndarray:
        """The matrix from frame coordinates to the pixels of `source`."""
        return self.make_placement(self.source)

    def make_placement(self, other: ImageSource) -> np.ndarray:
        """The matrix from frame coordinates to the pixels of `other`, if that is centred and at its stated scale."""
        own_spacing = np.array(self.source.pixel_size or (1.0, 1.0))
        spacing = np.array(other.pixel_size or own_spacing)
        if not self.source.pixel_size:
            spacing /= spacing.min()
        radius = (own_spacing * self.source.size).max() / 2
        return make_translation(np.subtract(other.size, 1) / 2) @ np.diag([*radius / spacing, 1.0])

    @property
    def half_sides(self) -> np.ndarray:
        return np.divide(self.source.size, 2 * self.to_pixels.diagonal()[:2])


@dataclass(frozen=True)
class Lattice:
    """Vertices over a box in frame coordinates, and the modes of the (..., rows, columns, 2) fields on them."""

    frame: CommonFrame
    low: np.ndarray
    high: np.ndarray
    cell_count: int
    """Along each side."""
    generator_count: int

    @cached_property
    def points(self) -> np.ndarray:
        """(rows, columns, 2) frame coordinates."""
        return np.dstack(np.meshgrid(*np.linspace(self.low, self.high, self.cell_count + 1).T))

    @property
    def cell(self) -> np.ndarray:
        return (self.high - self.low) / self.cell_count

    @cached_property
    def generator_fields(self) -> np.ndarray:
        """(generators, rows, columns, 2): the velocity of each generator."""
        homogeneous = np.dstack([self.points, np.ones(self.points.shape[:2])])
        moved = np.einsum("gij,yxj->gyxi", self._generators, homogeneous)
        return moved[..., :2] - self.points * moved[..., 2:]

    @cached_property
    def generator_norms(self) -> np.ndarray:
        """The root mean square speed of each generator."""
        return np.sqrt(np.square(self.generator_fields).sum(axis=-1).mean(axis=(1, 2)))

    @property
    def linear_bands(self) -> list[np.ndarray]:
        """Indices of generators."""
        return _group_indices(_LINEAR_BANDS[: self.generator_count])

    @cached_property
    def cosine_bands(self) -> list[np.ndarray]:
        """Indices into the result of `to_cosine_modes`, by half octaves of spatial frequency."""
        sides = self.high - self.low
        x, y = np.arange(self.cell_count + 1) * (sides.max() / sides)[:, np.newaxis]
        half_octaves = np.floor(2 * np.log2(np.maximum(np.hypot(x, y[:, np.newaxis]), 1)) + 0.25)
        return _group_indices(half_octaves.repeat(2))

    def split_linear(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares (N, generators) coefficients of N fields, and the remaining fields."""
        # Not a matrix product: BLAS rounds differently with the thread count, and its idle threads spin.
        coefficients = np.einsum("nv,gv->ng", fields.reshape(len(fields), -1), self._projection)
        return coefficients, fields - self.make_linear_fields(coefficients)

    def make_linear_fields(self, coefficients: np.ndarray) -> np.ndarray:
        return np.einsum("ng,gyxi->nyxi", coefficients, self.generator_fields)

    def to_cosine_modes(self, fields: np.ndarray) -> np.ndarray:
        """(N, modes) root mean square amplitudes."""
        return fft.dctn(fields, axes=(1, 2), norm="ortho").reshape(len(fields), -1) / (self.cell_count + 1)

    def from_cosine_modes(self, modes: np.ndarray) -> np.ndarray:
        return fft.idctn(modes.reshape(-1, *self.points.shape), axes=(1, 2), norm="ortho") * (self.cell_count + 1)

    def make_matrix(self, coefficients: np.ndarray) -> np.ndarray:
        """Within frame coordinates: the exponentials of perspective, translation, strain and rotation, in turn."""
        padded = np.pad(coefficients, (0, len(GENERATORS[2]) - len(coefficients)))
        generator = np.einsum("g,gij->ij", padded[SCALE:], GENERATORS[2][SCALE:])
        strain, perspective = np.eye(3), np.eye(3)
        log_stretches, axes = np.linalg.eigh(generator[:2, :2])
        strain[:2, :2], perspective[2, :2] = axes * np.exp(log_stretches) @ axes.T, generator[2, :2]
        return make_rotation(padded[ROTATION]) @ strain @ make_translation(padded[:ROTATION]) @ perspective

    def make_mapping(self, placement: np.ndarray, coefficients: np.ndarray, velocities: np.ndarray) -> Mapping:
        """The mapping from the frame's pixels: the flow of `velocities`, `make_matrix`, and then `placement`."""
        to_pixels = self.frame.to_pixels
        matrix = placement @ self.make_matrix(coefficients) @ np.linalg.inv(to_pixels)
        if not velocities.any():
            return Mapping(matrix)
        corners = velocities / self.cell
        centres = (corners[:-1, :-1] + corners[:-1, 1:] + corners[1:, :-1] + corners[1:, 1:]) / 4
        left, top, right, bottom = (np.array([self.low, self.high]) @ to_pixels[:2, :2] + to_pixels[:2, 2]).flat
        box = float(left), float(top), float(right), float(bottom)
        return Mapping(matrix, Deformation.from_cells(box, corners, centres))

    @property
    def _generators(self) -> np.ndarray:
        return GENERATORS[2][: self.generator_count].astype(np.float64)

    @cached_property
    def _projection(self) -> np.ndarray:
        fields = self.generator_fields.reshape(self.generator_count, self.points.size)
        return np.einsum("gh,hv->gv", np.linalg.inv(np.einsum("gv,hv->gh", fields, fields)), fields)


def make_rotation(angle: float) -> np.ndarray:
    cosine, sine = math.cos(angle), math.sin(angle)
    return np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])


def _group_indices(labels: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]
