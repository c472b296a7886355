"""The grids of an image whose physical space is LPS in millimetres."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmime.geometry.grid import ImageGrid
from drmime.io.image import Image

_MAX_OUT_OF_PLANE_COSINE = 1e-6


def set_patient_space(image: Image, spacing: ArrayLike, origin: ArrayLike, direction: ArrayLike) -> Image:
    """Position `image` as ITK does. The arguments have two or more dimensions, x first; those after z are ignored."""
    spacing, origin, direction = np.asarray(spacing), np.asarray(origin), np.asarray(direction)
    x, y = spacing[:2].tolist()
    grid, volume_grid = ImageGrid(image.size, (x * 1e3, y * 1e3), (x, y)), None
    if (depth := image.get_axis_length("Z")) > 1:
        volume_grid = ImageGrid((*image.size, depth))
        volume_grid = volume_grid.with_physical_space(spacing[:3], origin[:3], direction[:3, :3], "mm")
    elif np.abs(direction[2:, :2]).max(initial=0) < _MAX_OUT_OF_PLANE_COSINE:
        grid = grid.with_physical_space((x, y), origin[:2], direction[:2, :2], "mm")
    else:  # A plane that is not axial has no position in two coordinates.
        grid = grid.with_physical_space((x, y), unit="mm")
    return replace(image, grid=grid, volume_grid=volume_grid, is_medical=True)
