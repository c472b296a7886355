"""Reads a batch's output directory, which is sufficient to evaluate the batch without its source."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.batch_results import LANDMARKS, TRANSFORM, Row, SourceKind, read_results

if TYPE_CHECKING:
    from drmime.transforms.transform import Transform


class Landmarks(msgspec.Struct):
    """(x, y[, z]) as read from the source; None if it has none for that image."""

    fixed: list[tuple[float, ...]] | None = None
    moving: list[tuple[float, ...]] | None = None
    physical: bool = False
    """Whether they are physical coordinates instead of pixels."""

    def __post_init__(self) -> None:
        if {*map(len, self.fixed or ()), *map(len, self.moving or ())} not in (set(), {2}, {3}):
            raise ValueError("all points must have 2 coordinates, or all 3")

    def get_pairs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Fixed and moving (N, dimension) points, truncated to the shorter list; None unless both are known."""
        if not self.fixed or not self.moving:
            return None
        count = min(len(self.fixed), len(self.moving))
        return np.array(self.fixed[:count], float), np.array(self.moving[:count], float)

    def get_pixel_pairs(self, transform: "Transform") -> tuple[np.ndarray, np.ndarray] | None:
        """`get_pairs`, in the pixels of the two images of `transform`."""
        if (pairs := self.get_pairs()) is None:
            return None
        if pairs[0].shape[1] != transform.fixed.dimension:
            raise DrmimeError(f"the landmarks are {pairs[0].shape[1]}-D, but the transform is not")
        return convert_to_pixels(pairs, transform.fixed, transform.moving) if self.physical else pairs


def convert_to_pixels(
    points: tuple[np.ndarray, np.ndarray], fixed: ImageGrid, moving: ImageGrid
) -> tuple[np.ndarray, np.ndarray]:
    """Convert fixed and moving physical coordinates. Raises DrmimeError if a grid states no pixel size."""
    for role, grid in (("fixed", fixed), ("moving", moving)):
        if not grid.has_physical_space:
            raise DrmimeError(f"`physical=True` needs a pixel size, but the {role} image has none")
    return fixed.to_pixels(points[0]), moving.to_pixels(points[1])


@dataclass(frozen=True)
class BatchDirectory:
    path: Path
    kind: SourceKind
    rows: list[Row]
    """One per pair of the source, in its order, including failed and unfinished pairs."""

    def get_transform_path(self, row: Row) -> Path | None:
        """The pair's transform, or None if it failed."""
        return None if row.verdict == "error" else self.path / row.name / TRANSFORM

    def read_landmark_pairs(self, row: Row) -> tuple[np.ndarray, np.ndarray] | None:
        """Fixed and moving (N, dimension) points as in the source, equal in number; None unless both are known."""
        return read_landmarks(self.path / row.name / LANDMARKS).get_pairs()


def find_pair_landmarks(directory: Path, file_names: tuple[str, str]) -> tuple[np.ndarray, np.ndarray] | None:
    """The landmarks in `directory`, if they are in pixels and of a batch's pair with these file names."""
    with suppress(DrmimeError):  # `update_parent_batch` reports a damaged batch.
        batch = read_batch(directory.parent)
        for row in batch.rows:
            if (row.name, row.fixed, row.moving) == (directory.name, *file_names):
                landmarks = read_landmarks(directory / LANDMARKS)
                return None if landmarks.physical else landmarks.get_pairs()
    return None


def read_landmarks(path: Path) -> Landmarks:
    """Read a pair's landmarks.json. Both lists are None if it does not exist."""
    if not path.exists():
        return Landmarks()
    try:
        return msgspec.json.decode(path.read_bytes(), type=Landmarks)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise DrmimeError(f"{path}: cannot be read: {error}") from None


def read_batch(path: str | os.PathLike[str]) -> BatchDirectory:
    """Read the output directory of a batch.

    Parameters
    ----------
    path : path-like
        A directory written by `register_batch` or `drmime batch`.

    Returns
    -------
    BatchDirectory
        `kind` is the kind of source, and `rows` has the columns of results.csv for each pair, in source order.
        `fixed_width`, `fixed_height` and `fixed_depth` are in pixels.

    Raises
    ------
    DrmimeError
        If `path` is not a batch directory, is damaged or has a newer format.

    Examples
    --------
    >>> [row.name for row in read_batch("results").rows if row.verdict != "ok"]
    """
    return BatchDirectory(Path(path), *read_results(Path(path)))
