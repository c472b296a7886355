"""The local verdict as the report shows it: an image of the three states, and the largest failed area."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from drmime.transforms.quality import Quality, QualityMap

COLOURS = {Quality.VERIFIED: (40, 130, 200), Quality.FAILED: (230, 60, 20), Quality.NO_CONTENT: (128, 128, 128)}

_MAX_SIDE = 360


@dataclass(frozen=True)
class QualityFigure:
    image: Image.Image
    """Covers the whole fixed image, in `COLOURS`."""
    fractions: dict[str, float]
    """The fraction of the fixed image in each state, by lower-case name."""
    failure_xy: np.ndarray | None
    """The cell of the largest connected failed area that is nearest to its centroid, in fixed pixels."""


def create_quality_figure(quality: QualityMap, size: tuple[int, int]) -> QualityFigure:
    """Sample `quality` over a fixed image whose width and height are `size`."""
    counts = np.ceil(_MAX_SIDE * np.divide(size, max(size))).astype(int)
    axes = ((np.arange(count) + 0.5) * side / count - 0.5 for side, count in zip(size, counts, strict=True))
    labels = quality.get_lattice_labels(list(axes))
    image = Image.fromarray(labels)
    image.putpalette([value for state in sorted(Quality) for value in COLOURS[state]])
    fractions = {state.name.lower(): float(np.mean(labels == state)) for state in COLOURS}
    return QualityFigure(image, fractions, _locate_largest_failure(quality))


def _locate_largest_failure(quality: QualityMap) -> np.ndarray | None:
    """Components are labelled with Pillow, because importing scipy.ndimage would add 0.25 s to `register`."""
    is_failed = quality.labels == Quality.FAILED
    if not is_failed.any():
        return None
    cells = np.argwhere(is_failed)[:, ::-1]
    components = Image.fromarray(-is_failed.astype(np.int32)).copy()
    for label, (x, y) in enumerate(cells.tolist(), 1):
        if components.getpixel((x, y)) == -1:
            ImageDraw.floodfill(components, (x, y), label)
    component_labels = np.asarray(components)[is_failed]
    cells = cells[component_labels == np.bincount(component_labels).argmax()]
    cell = cells[np.linalg.norm(cells - cells.mean(axis=0), axis=1).argmin()]
    low, high = np.reshape(quality.window, (2, 2))
    return low + (cell + 0.5) * (high - low) / is_failed.shape[::-1]
