"""The distances that a transform leaves between corresponding points."""

from dataclasses import dataclass

import numpy as np

from drmime.transforms.transform import Transform

PointPairs = tuple[np.ndarray, np.ndarray]
"""Fixed and moving (N, dimension) pixel coordinates, paired by row."""


@dataclass(frozen=True)
class Residuals:
    """All in the fixed image. A point that the transform maps to infinity has non-finite values."""

    fixed: np.ndarray
    transformed: np.ndarray
    """The moving points, mapped to the fixed image."""
    pixels: np.ndarray
    micrometres: np.ndarray | None
    """None if the fixed image has no pixel size."""


def compute_residuals(transform: Transform, points: PointPairs) -> Residuals:
    fixed, moving = points
    with np.errstate(all="ignore"):
        transformed = transform.to_fixed(moving)
        offsets = transformed - fixed
        physical_offsets = transform.fixed.to_micrometres(offsets)
        micrometres = None if physical_offsets is None else np.linalg.norm(physical_offsets, axis=1)
        return Residuals(fixed, transformed, np.linalg.norm(offsets, axis=1), micrometres)
