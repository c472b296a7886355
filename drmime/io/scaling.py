"""NIfTI's scaling of stored values, for the outputs that cannot state one."""

from dataclasses import replace
from functools import partial

import numpy as np

from drmime.geometry.box import Box
from drmime.io.image import Image, Level
from drmime.io.reduction import get_working_dtype


def apply_scaling(image: Image) -> Image:
    """Return `image` with the values that its stored values represent. They are floats if it has a scaling."""
    if image.metadata.scaling is None:
        return image
    (slope, intercept), dtype = image.metadata.scaling, get_working_dtype(image.dtype)

    def read_scaled(level: Level, page: int, box: Box) -> np.ndarray:
        return (level.read(page, box).astype(np.float64) * slope + intercept).astype(dtype)

    levels = tuple(replace(level, read=partial(read_scaled, level)) for level in image.levels)
    return replace(image, dtype=dtype, levels=levels, metadata=replace(image.metadata, scaling=None))


def remove_scaling(image: Image, values: np.ndarray) -> np.ndarray:
    """Return the stored values, as floats, that would represent `values` in `image`."""
    slope, intercept = image.metadata.scaling or (1.0, 0.0)
    return (values - intercept) / slope
