"""A volume's preview: its maximum projection along z, above that along y."""

import numpy as np
from PIL import Image

from drmime.backends import select_backend
from drmime.geometry.composite import AnyMapping
from drmime.geometry.grid import ImageGrid
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.volume_overviews import warp_overview
from drmime.preprocessing.volume_source import VolumeSource
from drmime.report.display import DisplayImage

_MAX_VOXEL_COUNT = 1 << 21


def get_projection_size(grid: ImageGrid) -> tuple[int, int]:
    """The width and the height of both projections together, in square pixels as wide as a voxel."""
    width, height, depth = np.multiply(grid.size, grid.spacing) / grid.spacing[0]
    return round(width), max(round(height + depth), 2)


def project_before_and_after(source: VolumeSource, mapping: AnyMapping, size: tuple[int, int]) -> list[Image.Image]:
    """Two images of `size` with one intensity window: `source` as it is, and resampled through `mapping`."""
    overview, (width, height) = source.overview(_MAX_VOXEL_COUNT), size
    _, *extents = np.multiply(source.size, source.grid.spacing)
    upper_height = max(round(height * extents[0] / sum(extents)), 1)
    parts = [
        Image.fromarray(np.fmax.reduce(values, axis)).resize((width, rows), Image.Resampling.NEAREST)
        for values in (overview.values, warp_overview(select_backend("cpu", threads=1), overview, mapping))
        for axis, rows in enumerate((upper_height, height - upper_height))
        if rows
    ]
    both = DisplayImage.from_region(ImageRegion(np.concatenate(list(map(np.asarray, parts)))[..., np.newaxis]), 1).image
    return [both.crop((0, top, width, top + height)) for top in (0, height)]
