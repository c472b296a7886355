"""The images of a report: before, after, and full-size details."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from drmime.geometry.box import Box
from drmime.preprocessing.source import ImageSource
from drmime.report.display import DisplayImage
from drmime.report.scene import Scene

OVERVIEW_SIDE = 720
DETAIL_SIDE = 256
MAX_DETAIL_COUNT = 4

_LATTICE_SPACING = 8
_GRID_SIDE = 48

PointFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Detail:
    box: Box
    is_failed: bool
    scene: Scene


def create_overview_scenes(
    fixed: ImageSource, moving: ImageSource, to_moving: PointFunction, cached_side: int
) -> tuple[Scene, Scene, DisplayImage]:
    """Return the scenes before and after alignment, and the moving image on its own grid.

    The overviews for `cached_side` are already decoded.
    """
    fixed_image = DisplayImage.from_region(fixed.overview(cached_side), max(fixed.size) / OVERVIEW_SIDE)
    before, after, source = resample_before_and_after(fixed_image, fixed.size, moving, to_moving, cached_side)
    if not 0.8 <= max(source.image.size) / OVERVIEW_SIDE <= 1.4:  # Otherwise reusing it saves a tenth of the time.
        source = DisplayImage.from_region(moving.overview(cached_side), max(moving.size) / OVERVIEW_SIDE)
    aligned = Scene(fixed_image, after)
    return Scene(fixed_image, before, aligned.correlation), aligned, source


def resample_before_and_after(
    target: DisplayImage, fixed_size: tuple[int, int], moving: ImageSource, to_moving: PointFunction, cached_side: int
) -> tuple[DisplayImage, DisplayImage, DisplayImage]:
    """Return `moving` on the grid of `target`, centred and scaled to fit and then aligned; and on its own grid."""
    fit_scale = max(np.divide(moving.size, fixed_size))
    fixed_centre, moving_centre = (np.array([fixed_size, moving.size]) - 1) / 2
    before = _map_lattice(target, lambda points: moving_centre + fit_scale * (points - fixed_centre))
    after = _map_lattice(target, to_moving)
    source = DisplayImage.from_region(moving.overview(cached_side), min(_estimate_step(before), _estimate_step(after)))
    return (
        source.resample_onto(before, _LATTICE_SPACING, target),
        source.resample_onto(after, _LATTICE_SPACING, target),
        source,
    )


def create_details(
    fixed: ImageSource, moving: ImageSource, to_moving: PointFunction, after: Scene, failure_xy: np.ndarray | None
) -> list[Detail]:
    """Crop the aligned pair at full size. The first crop is centred on `failure_xy`, in fixed pixels, if given."""
    details: list[Detail] = []
    for box in _select_detail_boxes(after, failure_xy, fixed.size):
        fixed_image = DisplayImage.from_region(fixed.detail(box, 1), 1)
        lattice = _map_lattice(fixed_image, to_moving)
        low = np.clip(np.floor(lattice.min(axis=(0, 1))) - 1, 0, np.subtract(moving.size, 1))
        high = np.clip(np.ceil(lattice.max(axis=(0, 1))) + 2, low + 1, moving.size)
        left, top, right, bottom = (int(edge) for edge in (*low, *high))
        # The last term bounds the memory for a degenerate map.
        step = max(1, _estimate_step(lattice), max(high - low) / (4 * DETAIL_SIDE))
        source = DisplayImage.from_region(moving.detail((left, top, right, bottom), step), step)
        scene = Scene(fixed_image, source.resample_onto(lattice, _LATTICE_SPACING, fixed_image), after.correlation)
        details.append(Detail(box, failure_xy is not None and not details, scene))
    return details


def _map_lattice(target: DisplayImage, to_moving: PointFunction) -> np.ndarray:
    """Map every `_LATTICE_SPACING`-th pixel of `target` to full-size moving coordinates."""
    axes = (np.arange(0, side + _LATTICE_SPACING, _LATTICE_SPACING) for side in target.image.size)
    points = target.to_full_size(np.stack(np.meshgrid(*axes), axis=-1))
    return np.nan_to_num(to_moving(points.reshape(-1, 2)), nan=-1e9, posinf=1e9, neginf=-1e9).reshape(points.shape)


def _estimate_step(lattice: np.ndarray) -> float:
    """Return the median distance, in moving pixels, between adjacent display pixels."""
    return max(float(np.median(np.linalg.norm(np.diff(lattice, axis=1), axis=2))) / _LATTICE_SPACING, 1e-6)


def _select_detail_boxes(after: Scene, failure_xy: np.ndarray | None, size: tuple[int, int]) -> list[Box]:
    """Select distant boxes with texture in both images, after the one around `failure_xy`."""
    side = min(DETAIL_SIDE, *size, max(32, min(size) // 4))
    cell = np.divide(size, _GRID_SIDE)
    footprint = np.ceil(side / cell).astype(int).clip(1, _GRID_SIDE)

    def downsample(image: Image.Image) -> np.ndarray:
        return np.asarray(image.convert("F").resize((_GRID_SIDE,) * 2, Image.Resampling.BOX))

    def extract_windows(cells: np.ndarray) -> np.ndarray:
        """Return the (windows, cells) values under each candidate crop."""
        return sliding_window_view(cells, (footprint[1], footprint[0])).reshape(-1, footprint.prod())

    texture = extract_windows(
        np.sqrt(downsample(after.edges[0]) * downsample(after.edges[1])) * (downsample(after.overlap) > 127)
    )
    # Uniform texture scores higher than one strong edge, such as the border of the field of view.
    min_texture = texture.min(axis=1) * (extract_windows(downsample(after.foreground)).min(axis=1) > 127)
    saliency = np.sqrt(min_texture * np.median(texture, axis=1)) + 0.01 * texture.mean(axis=1)
    starts = np.stack(np.meshgrid(*map(np.arange, _GRID_SIDE + 1 - footprint)), axis=-1).reshape(-1, 2)
    corners = ((starts + footprint / 2) * cell - side / 2).clip(0, np.subtract(size, side)).astype(int)

    boxes: list[Box] = []
    distance = np.full(len(corners), max(size))
    while len(boxes) < MAX_DETAIL_COUNT:
        if failure_xy is not None and not boxes:
            left, top = (failure_xy - side / 2).clip(0, np.subtract(size, side)).astype(int).tolist()
        elif (saliency * distance).any():
            left, top = corners[np.argmax(saliency**2 * distance)].tolist()
        else:
            break
        boxes.append((left, top, left + side, top + side))
        distance = np.minimum(distance, (np.abs(corners - (left, top)).max(axis=1) - side).clip(0))
    return boxes
