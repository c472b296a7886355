"""Find the separate pieces of a specimen on an empty background."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drmime.preprocessing.pyramid import DeviceImage
from drmime.preprocessing.statistics import fit_shape, resize_nearest

_THUMBNAIL_SIDE = 256
_MIN_CONTRAST = 0.15
"""Foreground differs from the background by this fraction of the image's range."""
_MIN_AREA_FRACTION = 0.004
"""Of the image. A smaller piece has too few pixels to be registered alone."""
_MAX_COMPONENT_COUNT = 16


class Component(NamedTuple):
    points: np.ndarray
    """(N, 2) full-size coordinates of the thumbnail pixels that it covers."""
    image: DeviceImage
    """The image with everything else masked."""


def find_components(image: DeviceImage) -> list[Component]:
    """The largest connected components of the foreground; none if the image has no flat background."""
    if not image.statistics.has_flat_background:
        return []
    from scipy import ndimage

    region, shape = image.region, fit_shape(image.region.pixels.shape, _THUMBNAIL_SIDE)
    valid = resize_nearest(image.statistics.mask, shape)
    with np.errstate(all="ignore"):
        values = np.nan_to_num(resize_nearest(region.pixels, shape) @ image.statistics.structure, posinf=0, neginf=0)
    background = np.median(values[valid & ~ndimage.binary_erosion(valid, iterations=2)])
    contrast = ndimage.uniform_filter(np.abs(values - background) * valid, 3)
    foreground = ndimage.binary_closing(contrast > _MIN_CONTRAST * np.quantile(contrast, 0.99), iterations=2)
    labels, _ = ndimage.label(ndimage.binary_fill_holes(foreground))
    areas, components = np.bincount(labels.ravel())[1:], []
    step = np.multiply(region.pixels.shape[1::-1], region.step) / shape[::-1]
    for index in np.argsort(-areas, kind="stable")[:_MAX_COMPONENT_COUNT]:
        if areas[index] >= _MIN_AREA_FRACTION * labels.size:
            inside = labels == index + 1
            mask = ndimage.binary_dilation(inside, iterations=4, mask=inside | (labels == 0)) & valid
            points = (np.argwhere(inside)[:, ::-1] + 0.5) * step - 0.5 + region.origin
            components.append(Component(points, replace(image, statistics=replace(image.statistics, mask=mask))))
    return components
