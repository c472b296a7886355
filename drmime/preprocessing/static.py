"""Remove what belongs to the sensor or the slide and not to the specimen, since it would dominate the match.

Periodic patterns lie over the specimen and are filtered out. Overlays hide it and are masked. Each has a cheap test on
a sample of the pixels, so that other pairs lose no time.
"""

import math
from dataclasses import replace

import numpy as np

from drmime.io.reduction import read_reduced
from drmime.preprocessing.overlays import MIN_INK_FRACTION, find_pen_marks, find_static_overlay, is_ink
from drmime.preprocessing.periodic import has_periodic_pattern, remove_periodic_pattern
from drmime.preprocessing.pyramid import DeviceImage, ImagePair
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.statistics import resize_nearest

_MIN_SIDE, _SAMPLED_SIDE, _MAX_SIDE = 64, 192, 1200
_MIN_STATIC_CORRELATION = 0.2


def remove_static_content(images: ImagePair) -> list[ImageRegion] | None:
    """The two regions without patterns, overlays and pen marks, or None if they have none."""
    if min(min(image.region.pixels.shape[:2]) for image in images) < _MIN_SIDE:
        return None
    may_repeat, may_overlay = _test_shared_content(images)
    glass_levels = [_find_marked_glass(image) for image in images]
    if not (may_repeat or may_overlay) and glass_levels == [None, None]:
        return None
    regions = [_reduce_region(image.region) for image in images]
    planes = [_mix_channels(image, region.pixels) for image, region in zip(images, regions, strict=True)]
    masks = [resize_nearest(image.statistics.mask, plane.shape) for image, plane in zip(images, planes, strict=True)]
    filtered = remove_periodic_pattern(np.array(planes)) if may_repeat else None
    overlay = None
    if may_overlay:
        overlay = find_static_overlay(np.array(planes if filtered is None else filtered), masks[0] & masks[1])
    changed = filtered is not None
    for side, (image, region, plane, glass) in enumerate(zip(images, regions, planes, glass_levels, strict=True)):
        if filtered is not None:
            # Only the mixture of the channels is corrected, since only that is matched.
            weights = image.statistics.structure.astype(np.float32)
            region = replace(
                region, pixels=region.pixels + (filtered[side] - plane)[..., None] * weights / (weights @ weights)
            )
        for hidden in (overlay, None if glass is None else find_pen_marks(plane, glass)):
            if hidden is not None:
                masks[side], changed = masks[side] & ~hidden, True
        regions[side] = replace(region, mask=masks[side])
    return regions if changed else None


def _test_shared_content(images: ImagePair) -> tuple[bool, bool]:
    """Whether the images may share a periodic pattern, and whether their fine detail correlates in place."""
    fixed, moving = (image.region for image in images)
    if fixed.pixels.shape[:2] != moving.pixels.shape[:2] or fixed.step != moving.step:
        return False, False
    stride, offset = (math.ceil(max(fixed.pixels.shape[:2]) / side) for side in (_SAMPLED_SIDE, _MAX_SIDE / 2))
    planes, shifted = (
        np.array([_mix_channels(image, image.region.pixels[part, part][::stride, ::stride]) for image in images])
        for part in (slice(None, -offset), slice(offset, None))
    )
    first, second = (planes - shifted).reshape(2, -1)
    correlates = first @ second > _MIN_STATIC_CORRELATION * math.sqrt(first @ first) * math.sqrt(second @ second)
    return min(planes.shape[1:]) >= 16 and has_periodic_pattern(planes), bool(correlates)


def _find_marked_glass(image: DeviceImage) -> float | None:
    """The level of a flat, bright background, if the image has one and some of its sampled pixels look like ink."""
    statistics = image.statistics
    if not statistics.has_flat_background:
        return None
    values = (statistics.samples + statistics.centre).reshape(4, -1, len(statistics.centre)) @ statistics.structure
    glass = float(np.quantile(values, 0.9))
    is_brightfield = glass - np.median(values) < np.median(values) - values.min()
    return glass if is_brightfield and is_ink(values, glass).mean() > MIN_INK_FRACTION else None


def _mix_channels(image: DeviceImage, pixels: np.ndarray) -> np.ndarray:
    """The mixture that is matched, with missing and masked pixels at its usual value."""
    statistics = image.statistics
    with np.errstate(all="ignore"):
        plane = pixels @ statistics.structure.astype(np.float32)
    valid = (np.abs(plane) < 1e15) & resize_nearest(statistics.mask, plane.shape)
    return np.where(valid, plane, np.float32(statistics.centre @ statistics.structure))


def _reduce_region(region: ImageRegion) -> ImageRegion:
    rows, columns = region.pixels.shape[:2]
    factor = math.ceil(max(rows, columns) / _MAX_SIDE)
    pixels = read_reduced(lambda box: region.pixels[box[1] : box[3], box[0] : box[2]], (0, 0, columns, rows), factor)
    return replace(region, pixels=pixels, step=(region.step[0] * factor, region.step[1] * factor))
