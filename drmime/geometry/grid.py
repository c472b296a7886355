"""Pixel grids in two or three dimensions, and their position in physical space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from drmime.errors import ArgumentError
from drmime.geometry.mapping import project_points

GeoTiffTags = tuple[tuple[int, str | tuple[float, ...]], ...]
Unit = Literal["um", "mm"]

_MICROMETRES_PER_UNIT = {"um": 1.0, "mm": 1e3}
_MIN_DIRECTION_DETERMINANT = 1e-6
_SPACING_TOLERANCE = 1e-3
"""Relative. Files store lengths with few digits."""
_POINTS_PER_CHUNK = 1 << 18


@dataclass(frozen=True)
class PhysicalSpace:
    """Pixel `p` lies at `origin + direction @ (spacing * p)`, as in ITK. Axes are in the order x, y[, z]."""

    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    """The centre of the first pixel."""
    direction: tuple[tuple[float, ...], ...]
    """A matrix by rows. Column `i` is the physical direction of pixel axis `i`."""
    unit: Unit | None = None
    """None for the caller's own unit."""


@dataclass(frozen=True)
class ImageGrid:
    """An image's pixel grid: all that an output on that grid takes from it.

    Physical coordinates are those of `physical_space` if it is set (millimetres and LPS for medical formats, the
    caller's unit for arrays), else micrometres if `pixel_size` is set, else pixels.

    Examples
    --------
    >>> grid = ImageGrid((64, 64, 20)).with_physical_space((0.5, 0.5, 2.0), origin=(10, 0, 0), unit="mm")
    >>> grid.to_physical([[2, 0, 1]]).tolist()
    [[11.0, 0.0, 2.0]]
    """

    size: tuple[Any, ...]
    """Integers: width, height and, for a volume, depth. Typed loosely so that 2-D code can use it as a pair."""
    pixel_size: tuple[float, float] | None = None
    """Micrometres per pixel in x and y, where the file states a real one."""
    itk_spacing: tuple[float, float] | None = None
    """Millimetres per pixel as ITK reads a TIFF, PNG or JPEG, print density included."""
    orientation: int = 1
    """The TIFF and EXIF tag. Pixels are used as stored."""
    pyramid: tuple[tuple[int, int], ...] = ()
    """Sizes of the reduced levels that the file stores."""
    geotiff_tags: GeoTiffTags = ()
    """(tag code, value) of each GeoTIFF tag that georeferences this grid."""
    itk_applies_orientation: bool | None = False
    """Whether ITK flips the image by `orientation`, as it does a TIFF. None if a saved transform does not record it."""
    physical_space: PhysicalSpace | None = None
    """Set it through `with_physical_space`."""

    def __post_init__(self) -> None:
        if (space := self.physical_space) is None:
            return
        count = self.dimension
        if len(space.spacing) != count or not all(0 < length < np.inf for length in space.spacing):
            raise ArgumentError(f"`spacing=` must be {count} positive numbers, x first, not {space.spacing}")
        if len(space.origin) != count or not np.isfinite(space.origin).all():
            raise ArgumentError(f"the origin must be {count} finite numbers, not {space.origin}")
        is_valid = [len(row) for row in space.direction] == [count] * count and np.isfinite(space.direction).all()
        if not (is_valid and abs(np.linalg.det(space.direction)) > _MIN_DIRECTION_DETERMINANT):
            raise ArgumentError(f"the direction must be an invertible {count} x {count} matrix, not {space.direction}")

    def with_physical_space(
        self,
        spacing: ArrayLike,
        origin: ArrayLike | None = None,
        direction: ArrayLike | None = None,
        unit: Unit | None = None,
    ) -> Self:
        """Return this grid at the given position; see `PhysicalSpace`. `pixel_size` follows if `unit` is given."""
        origin = np.zeros(self.dimension) if origin is None else origin
        rows = np.eye(self.dimension) if direction is None else np.atleast_2d(np.asarray(direction))
        space = PhysicalSpace(_to_floats(spacing), _to_floats(origin), tuple(map(_to_floats, rows)), unit)
        grid = replace(self, physical_space=space, pixel_size=None)
        if unit is None:
            return grid
        x, y = (length * _MICROMETRES_PER_UNIT[unit] for length in space.spacing[:2])
        return replace(grid, pixel_size=(x, y))

    @property
    def dimension(self) -> int:
        return len(self.size)

    @property
    def has_physical_space(self) -> bool:
        """Whether the file or the caller stated a spacing. Otherwise physical coordinates equal pixel coordinates."""
        return bool(self.physical_space or self.pixel_size)

    @property
    def unit(self) -> Unit | None:
        if self.physical_space:
            return self.physical_space.unit
        return "um" if self.pixel_size else None

    @property
    def spacing(self) -> tuple[float, ...]:
        """Physical units per pixel along x, y[, z]."""
        if self.physical_space:
            return self.physical_space.spacing
        return (*(self.pixel_size or (1.0, 1.0)), 1.0)[: self.dimension]

    @property
    def origin(self) -> tuple[float, ...]:
        return self.physical_space.origin if self.physical_space else (0.0,) * self.dimension

    @property
    def direction(self) -> np.ndarray:
        return np.array(self.physical_space.direction) if self.physical_space else np.eye(self.dimension)

    @property
    def physical_from_pixel(self) -> np.ndarray:
        """The homogeneous matrix from pixel to physical coordinates."""
        matrix = np.eye(self.dimension + 1)
        matrix[:-1, :-1], matrix[:-1, -1] = self.direction * self.spacing, self.origin
        return matrix

    @property
    def pixel_from_physical(self) -> np.ndarray:
        return np.linalg.inv(self.physical_from_pixel)

    def to_physical(self, pixels: ArrayLike) -> np.ndarray:
        """Convert (..., dimension) pixel coordinates."""
        return project_points(self.physical_from_pixel, np.asarray(pixels, np.float64))

    def to_pixels(self, points: ArrayLike) -> np.ndarray:
        """Convert (..., dimension) physical coordinates."""
        return project_points(self.pixel_from_physical, np.asarray(points, np.float64))

    def to_micrometres(self, offsets: ArrayLike) -> np.ndarray | None:
        """Convert (..., dimension) offsets in pixels to micrometres along the pixel axes. None without a unit."""
        return np.multiply(offsets, self.spacing) * _MICROMETRES_PER_UNIT[self.unit] if self.unit else None

    def describe_mismatch(self, other: "ImageGrid") -> str | None:
        """Return how `other` differs in size or physical position, or None. What only one grid states is ignored."""
        if self.size != other.size:
            return f"sizes {format_size(self.size)} and {format_size(other.size)}"
        if self.has_physical_space and other.has_physical_space and self.unit == other.unit:
            difference = self.pixel_from_physical @ other.physical_from_pixel - np.eye(self.dimension + 1)
            if np.abs(difference[:, :-1]).max() > _SPACING_TOLERANCE or np.abs(difference[:, -1]).max() > 0.01:
                return f"spacings, origins or directions (spacing {self.spacing} and {other.spacing})"
        if (
            self.pixel_size
            and other.pixel_size
            and not np.allclose(self.pixel_size, other.pixel_size, _SPACING_TOLERANCE)
        ):
            return f"pixel sizes {self.pixel_size} and {other.pixel_size}"
        return None

    @property
    def dots_per_inch(self) -> tuple[float, float] | None:
        """The density to write: of the real pixel size, or else the one that the file had."""
        if self.pixel_size:
            return 25_400 / self.pixel_size[0], 25_400 / self.pixel_size[1]
        return self.itk_spacing and (25.4 / self.itk_spacing[0], 25.4 / self.itk_spacing[1])


def format_size(size: tuple[int, ...]) -> str:
    return " x ".join(map(str, size))


def iterate_pixel_coordinates(size: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield the (N, dimension) coordinates of all pixels in chunks, with x varying fastest."""
    count = math.prod(size)
    for start in range(0, count, _POINTS_PER_CHUNK):
        indices = np.unravel_index(np.arange(start, min(start + _POINTS_PER_CHUNK, count)), size, order="F")
        yield np.stack(indices, axis=-1).astype(np.float64)


def _to_floats(values: ArrayLike) -> tuple[float, ...]:
    return tuple(np.asarray(values, np.float64).ravel().tolist())
