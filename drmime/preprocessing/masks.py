"""Finding the field of view: the black surround of a round aperture, and padding.

Their edges would match each other better than the content does. A specimen's own outline is worth matching, so a
flat surround is only masked where its edge is geometry: a circle, or straight lines.
"""

import numpy as np

_EDGE_TOLERANCE = 1.0
_RIM_FRACTION = 0.012
"""The fraction of the longer side that is dropped inside an edge, which is rarely sharp."""


def find_field_of_view(thumbnail: np.ndarray, rim: float = 0.0) -> np.ndarray:
    """Where a (rows, columns, channels) float thumbnail, of about 200 pixels a side, is inside the field of view."""
    inside = np.ones(thumbnail.shape[:2], bool)
    if min(inside.shape) < 16:
        return inside
    channels = np.ascontiguousarray(np.moveaxis(thumbnail, 2, 0))
    # Twice, for a round aperture that was rotated and padded in another colour.
    for _ in range(2):
        smaller = _remove_surround(channels, inside, rim)
        if smaller is None:
            break
        inside = smaller
    return inside


def _remove_surround(channels: np.ndarray, inside: np.ndarray, rim: float) -> np.ndarray | None:
    border = channels[:, inside & ~_erode_mask(inside, 1, outside=False)]
    sparse = channels[:, ::3, ::3][:, inside[::3, ::3]]
    if not sparse.size:
        return None
    tolerance = 0.02 * float(np.ptp(np.sort(sparse, axis=None)[[sparse.size // 200, -1 - sparse.size // 200]]))
    colour = _find_dominant_colour(border, tolerance)
    if colour is None:
        return None
    content = _erode_mask(inside & (np.abs(channels - colour[:, None, None]).max(axis=0) > tolerance), 1)
    if content.mean() < 0.02:
        return None
    spans = _fill_rows(content) & _fill_rows(content.T).T
    content_samples = np.ascontiguousarray(channels[:, ::3, ::3][:, content[::3, ::3]])
    if not content_samples.size or np.ptp(content_samples, axis=1).max() <= tolerance:
        return None  # Flat shapes have nothing but their outline.

    x, y, straight = _find_edge_points(content, _erode_mask(inside, 3))
    if len(x) < 8:
        return None
    disc = _fit_aperture(x, y, straight, inside.shape)
    if disc is not None and (content & ~disc).sum() < 0.02 * content.sum():
        spans &= _erode_mask(disc, round(rim * max(inside.shape)))
    elif straight.mean() < 0.6 or content.sum() < 0.6 * spans.sum() or not inside.all() or _has_gap(spans):
        return None
    return _erode_mask(spans, max(1, round(_RIM_FRACTION * max(inside.shape)) - 1))


def _has_gap(mask: np.ndarray) -> bool:
    """Whether some adjacent rows or columns within `mask` do not touch. A field of view is in one piece."""
    return any((lines[1:] & lines[:-1]).any(axis=1).sum() < lines.any(axis=1).sum() - 1 for lines in (mask, mask.T))


def _find_dominant_colour(border: np.ndarray, tolerance: float) -> np.ndarray | None:
    """The colour that a large part of the border has, if there is one."""
    candidates = np.ascontiguousarray(border[:, :: max(1, border.shape[1] // 64)])
    is_similar = np.abs(candidates[:, :, None] - candidates[:, None]).max(axis=0) <= tolerance / 2
    best = is_similar[is_similar.sum(axis=1).argmax()]
    return candidates[:, best].mean(axis=1) if best.mean() > 0.15 else None


def _erode_mask(mask: np.ndarray, times: int, outside: bool = True) -> np.ndarray:
    for _ in range(times):
        padded = np.full((mask.shape[0] + 2, mask.shape[1] + 2), outside)
        padded[1:-1, 1:-1] = mask
        rows = padded[:-2] & padded[1:-1] & padded[2:]
        mask = rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
    return mask


def _find_row_extremes(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return mask.argmax(axis=1), mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1), np.asarray(mask.any(axis=1))


def _fill_rows(mask: np.ndarray) -> np.ndarray:
    first, last, filled = _find_row_extremes(mask)
    columns = np.arange(mask.shape[1], dtype=np.int16)
    return (columns >= first[:, None].astype(np.int16)) & (columns <= last[:, None].astype(np.int16)) & filled[:, None]


def _find_edge_points(content: np.ndarray, interior: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The content's outermost points as seen from all four sides, and whether the edge is straight at each."""
    baseline = max(content.shape) // 12
    interior = _erode_mask(interior, 1, outside=False)
    found = []
    for transposed in (False, True):
        mask, is_interior = (content.T, interior.T) if transposed else (content, interior)
        first, last, filled = _find_row_extremes(mask)
        along, across = np.arange(len(mask)), np.array([first, last])
        curvature = np.full(across.shape, np.inf)
        curvature[:, baseline:-baseline] = np.abs(
            across[:, 2 * baseline :] - 2 * across[:, baseline:-baseline] + across[:, : -2 * baseline]
        )
        straight = curvature <= _EDGE_TOLERANCE
        # A point near a corner belongs to the straight segment that ends there.
        straight[:, baseline:] |= curvature[:, :-baseline] <= _EDGE_TOLERANCE
        straight[:, :-baseline] |= curvature[:, baseline:] <= _EDGE_TOLERANCE
        facing = np.abs(np.gradient(across, axis=1)) <= 1.5
        side, row = np.nonzero(filled & facing & is_interior[along, across])
        point = (row, across[side, row]) if transposed else (across[side, row], row)
        found.append((*point, straight[side, row]))
    x, y, straight = map(np.concatenate, zip(*found, strict=True))
    return x, y, straight


def _fit_aperture(x: np.ndarray, y: np.ndarray, straight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The inside of a circle that much of the edge lies on, where straight lines explain most of the rest."""
    points = x + 1j * y
    a, b, c = points[np.random.default_rng(0).integers(len(points), size=(3, 48))]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = (c - a) / (b - a)
        centres = a + (b - a) * (ratio - np.abs(ratio) ** 2) / (2j * ratio.imag)
        radii = np.abs(a - centres)
        near = np.abs(np.abs(points - centres[:, None]) - radii[:, None]) <= _EDGE_TOLERANCE
    near &= ((radii > 0.15 * min(shape)) & (radii < 0.75 * max(shape)))[:, None]
    best = near.sum(axis=1).argmax()
    if near[best].mean() < 0.4 or (near[best] | straight).mean() < 0.7:
        return None
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (columns - centres[best].real) ** 2 + (rows - centres[best].imag) ** 2 <= (radii[best] + 1.5) ** 2
