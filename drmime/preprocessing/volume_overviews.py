"""Reduced volumes on a common grid, for averages and previews."""

import numpy as np

from drmime.backends import Backend
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.io.arrays import open_array, to_array
from drmime.preprocessing.volume_source import VolumeRegion
from drmime.resampling.options import WarpOptions
from drmime.resampling.tracing import make_resize_matrix
from drmime.resampling.volume_geometry import VolumeGeometry
from drmime.resampling.volume_warp import VolumeWarp


def warp_overview(backend: Backend, overview: VolumeRegion, mapping: AnyMapping) -> np.ndarray:
    """(z, y, x): `overview` resampled on its own blocks, with NaN outside. `mapping` is in full-size voxels."""
    to_full, size = make_resize_matrix(np.array(overview.step)), overview.values.shape[::-1]
    stages = CompositeTransform([to_full, mapping, np.linalg.inv(to_full)])
    geometry = VolumeGeometry(ImageGrid(size), (0, 0, 0, *size), stages)
    options = WarpOptions(device=backend, interpolation="linear", fill=np.nan)
    return to_array(VolumeWarp(open_array(overview.values, axes="ZYX"), geometry, False, options).create_image())
