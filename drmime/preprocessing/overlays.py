"""Find what is drawn over an image: burnt-in text, which two images share, and pen marks on a slide."""

import numpy as np

from drmime.preprocessing.filters import average_box, dilate_box, erode_box

_MAX_RESIDUAL_RATIO = 0.1
"""Where the images' difference has less than this fraction of their energy, they are the same."""
_MIN_EDGE_RATIO = 8.0
"""An edge's energy over the tenth percentile of the image's energy."""
_MAX_WIDTH = 1 / 12
"""Of an overlay, as a fraction of the image's side. Anything wider is part of the scene."""
_MIN_MOVING_FRACTION = 0.15
_MARGIN = 4
MIN_INK_FRACTION = 0.002
_MIN_INK_DEPTH = 0.3
"""Below the glass, as a fraction of the darkest value's depth."""
_MAX_INK_VARIATION = 0.03
"""Between neighbouring pixels, as a fraction of the ink's contrast with the glass."""


def find_static_overlay(planes: np.ndarray, valid: np.ndarray) -> np.ndarray | None:
    """Thin structures that are the same in both (2, rows, columns) `planes`, unless little else shows."""
    fixed, moving = average_box(planes, 1) - average_box(planes, 6)
    # Each plane has its own unit, so fit the gain between them where both have the most contrast.
    product = fixed * moving
    strong = product >= max(np.quantile(product[::3, ::3], 0.995), 1e-12)
    if not strong.any():
        return None
    moving *= np.median(fixed[strong] / moving[strong])
    energy, residual = average_box(np.array([fixed**2 + moving**2, (fixed - moving) ** 2]), 3)
    low_energy, high_energy = np.quantile(energy[::3, ::3], (0.1, 0.99))
    edges = valid & (energy > max(_MIN_EDGE_RATIO * low_energy, 1e-4 * high_energy))
    static = dilate_box(erode_box(edges & (residual < _MAX_RESIDUAL_RATIO * energy), 2), 2)
    radius = _get_max_radius(valid)
    overlay = _keep_thin_parts(erode_box(dilate_box(static, radius // 4), radius // 4), radius + 2 * _MARGIN)
    static_count, moving_count = (static & overlay).sum(), (edges & ~static & ~overlay).sum()
    is_overlay = static_count > 0.5 * static.sum() and moving_count > _MIN_MOVING_FRACTION * static_count
    return dilate_box(overlay, _MARGIN) if is_overlay else None


def is_ink(neighbours: np.ndarray, glass: float) -> np.ndarray:
    """Whether nearby values, along the first axis of `neighbours`, are uniform and far below the bright background."""
    depth = glass - neighbours.max(axis=0)
    return (depth > _MIN_INK_DEPTH * (glass - neighbours.min())) & (
        np.ptp(neighbours, axis=0) < _MAX_INK_VARIATION * depth
    )


def find_pen_marks(plane: np.ndarray, glass: float) -> np.ndarray | None:
    """Dark strokes of uniform colour in a brightfield `plane` whose background is `glass`."""
    smooth = average_box(plane, 1)
    ink = erode_box(is_ink(np.array([np.roll(smooth, shift, axis) for shift in (-1, 1) for axis in (0, 1)]), glass), 1)
    ink &= _keep_thin_parts(dilate_box(ink, 3), _get_max_radius(plane))
    return dilate_box(ink, 3 * _MARGIN) if ink.mean() > MIN_INK_FRACTION else None


def _get_max_radius(plane: np.ndarray) -> int:
    return max(_MARGIN, round(_MAX_WIDTH * max(plane.shape) / 2))


def _keep_thin_parts(mask: np.ndarray, radius: int) -> np.ndarray:
    return mask & ~dilate_box(erode_box(mask, radius), radius + _MARGIN)
