"""Three orthogonal series of slices through the fixed volume, with the moving volume before and after alignment."""

import math
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from PIL import Image

from drmime.backends import Backend, select_backend
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation
from drmime.preprocessing.volume_source import VolumeSource
from drmime.report.display import DisplayImage, compute_window
from drmime.report.scene import THUMBNAIL_SIDE, Scene
from drmime.resampling.interpolation import VolumePositions, resample_pixels
from drmime.resampling.tracing import make_resize_matrix
from drmime.resampling.volume_tracing import VolumeTracer, choose_step_counts
from drmime.transforms.transform import Transform

MAX_SLICE_COUNT = 25
SHEET_COLUMNS = 5

_MAX_SIDE = 288
_OVERVIEW_VOXELS = 1 << 23
_STEP_TOLERANCE = 0.3
"""In displayed voxels, at a deformation's sharpest vertices."""
_ANATOMICAL_VIEWS = {"Axial": ((0, 1), (1, 1)), "Coronal": ((0, 1), (2, -1)), "Sagittal": ((1, 1), (2, -1))}
"""The LPS axis and its sign that point right, then those that point down. This is the radiological convention."""
_STACK_VIEWS = {"XY": ((0, 1), (1, 1)), "XZ": ((0, 1), (2, 1)), "YZ": ((1, 1), (2, 1))}


@dataclass(frozen=True)
class View:
    """Slices of one orientation. Each array is (slices, rows, columns) uint8; in an image, 0 means no data."""

    name: str
    axes: tuple[int, int, int]
    """The fixed volume's voxel axes along the columns, the rows and the slices."""
    signs: tuple[int, int]
    """-1 where the columns or the rows run against their axis."""
    positions: list[int]
    """The voxel index of each slice."""
    aspect: float
    """Physical width over height."""
    fixed: np.ndarray
    before: np.ndarray
    after: np.ndarray
    quality: np.ndarray | None

    def encode_thumbnail(self) -> bytes:
        """A small JPEG of the middle slice's overlay."""
        size = max(1, round(THUMBNAIL_SIDE * min(self.aspect, 1))), max(1, round(THUMBNAIL_SIDE / max(self.aspect, 1)))
        slices = (Image.fromarray(layer[len(layer) // 2]) for layer in (self.fixed, self.after))
        return create_scene(*(image.resize(size, Image.Resampling.BILINEAR) for image in slices)).encode_thumbnail()


@dataclass(frozen=True)
class _DisplayVolume:
    voxels: np.ndarray
    """(slices, rows, columns, 1) uint8, with 0 where a voxel is missing or masked."""
    from_full_size: np.ndarray

    @classmethod
    def read(cls, source: VolumeSource) -> "_DisplayVolume":
        region = source.get_cached_overview() or source.overview(_OVERVIEW_VOXELS)
        values = region.values
        low, high = compute_window(values[:: max(1, len(values) // 32)].transpose(1, 2, 0))
        voxels = np.empty(values.shape, np.uint8)
        for plane, out in zip(values, voxels, strict=True):
            out[:] = np.fmax(np.clip((plane - np.float32(low)) * np.float32(254 / (high - low or 1)), 0, 254) + 1, 0)
        return cls(voxels[..., np.newaxis], make_resize_matrix(np.divide(1, region.step)))

    def sample(
        self, mapping: CompositeTransform, size: tuple[int, ...], backend: Backend, step_counts: list[int] | None = None
    ) -> np.ndarray:
        """`mapping` goes from a grid of `size` to full-size voxels."""
        tracer = VolumeTracer(CompositeTransform([mapping, self.from_full_size]), backend, step_counts)
        positions = VolumePositions(tracer.trace(np.zeros(3, int), np.array(size), backend), (0, 0, 0))
        samples = np.empty((*size[::-1], 1), np.uint8)
        resample_pixels(self.voxels, positions, samples, fill=[0], backend=backend)
        return samples[..., 0]


def create_views(fixed: VolumeSource, moving: VolumeSource, transform: Transform, start: np.ndarray) -> list[View]:
    """`start` is the matrix from fixed to moving voxels that "before" shows. Only the shown slices are sampled."""
    grid, backend, is_medical = transform.fixed, select_backend("cpu"), fixed.image.is_medical
    fixed_volume, moving_volume = backend.map(_DisplayVolume.read, (fixed, moving))
    step_counts = choose_step_counts(
        CompositeTransform([transform.mapping, moving_volume.from_full_size]), _STEP_TOLERANCE
    )
    direction, views = grid.direction if is_medical else np.eye(3), []
    nearest_axes = max(permutations(range(3)), key=lambda order: np.abs(direction[range(3), order]).sum())
    for name, directions in (_ANATOMICAL_VIEWS if is_medical else _STACK_VIEWS).items():
        across, down = (nearest_axes[axis] for axis, _ in directions)
        x_sign, y_sign = (sign if direction[axis, nearest_axes[axis]] >= 0 else -sign for axis, sign in directions)
        axes, signs = (across, down, 3 - across - down), (x_sign, y_sign)
        positions = _choose_positions(grid.size[axes[2]])
        size = *(min(fixed_volume.voxels.shape[2 - axis], _MAX_SIDE) for axis in axes[:2]), len(positions)
        to_fixed = _make_view_matrix(grid.size, axes, signs, size, positions)
        layers = (
            fixed_volume.sample(CompositeTransform([to_fixed]), size, backend),
            moving_volume.sample(CompositeTransform([to_fixed, start]), size, backend),
            moving_volume.sample(CompositeTransform([to_fixed, transform.mapping]), size, backend, step_counts),
        )
        aspect = grid.size[across] * grid.spacing[across] / (grid.size[down] * grid.spacing[down])
        quality = _sample_quality(transform, axes, to_fixed, size)
        views.append(View(name, axes, signs, list(positions), aspect, *layers, quality))
    return views


def compute_start_matrix(fixed: ImageGrid, moving: ImageGrid) -> tuple[np.ndarray, bool]:
    """The unaligned map from fixed to moving voxels, and whether it is the one that the headers give.

    Otherwise the two centres coincide, because the headers state no position or leave no overlap.
    """
    matrix = moving.pixel_from_physical @ fixed.physical_from_pixel if fixed.unit == moving.unit else np.eye(4)
    centres = [np.subtract(grid.size, 1) / 2 for grid in (fixed, moving)]
    offset = centres[1] - (matrix[:3, :3] @ centres[0] + matrix[:3, 3])
    if fixed.unit == moving.unit == "mm" and (np.abs(offset) < centres[1] + 0.5).all():
        return matrix, True
    return make_translation(offset) @ matrix, False


def create_sheet(slices: np.ndarray) -> Image.Image:
    """Tile (slices, rows, columns) values row by row, `SHEET_COLUMNS` to a row."""
    count, height, width = slices.shape
    row_count = math.ceil(count / SHEET_COLUMNS)
    tiles = np.pad(slices, ((0, row_count * SHEET_COLUMNS - count), (0, 0), (0, 0)))
    return Image.fromarray(tiles.reshape(row_count, -1, height, width).swapaxes(1, 2).reshape(row_count * height, -1))


def create_scene(fixed: Image.Image, moving: Image.Image) -> Scene:
    """From two grey images that are 0 where they have no data."""
    fixed_side, moving_side = (
        DisplayImage(image, image.point(lambda grey: 255 * (grey > 0)), np.ones(2), np.zeros(2))
        for image in (fixed, moving)
    )
    return Scene(fixed_side, moving_side)


def _choose_positions(length: int) -> range:
    """Evenly spaced voxel indices, centred in `length`."""
    stride = math.ceil(length / MAX_SLICE_COUNT)
    return range((length - 1) % stride // 2, length, stride)


def _make_view_matrix(
    volume_size: tuple[int, ...], axes: tuple[int, ...], signs: tuple[int, int], size: tuple[int, ...], positions: range
) -> np.ndarray:
    """From a view's column, row and slice to fixed voxels."""
    matrix = np.diag([0.0, 0.0, 0.0, 1.0])
    for index, (axis, sign) in enumerate(zip(axes, signs, strict=False)):
        step = sign * volume_size[axis] / size[index]
        matrix[axis, [index, 3]] = step, (volume_size[axis] - 1 - step * (size[index] - 1)) / 2
    matrix[axes[2], [2, 3]] = positions.step, positions.start
    return matrix


def _sample_quality(
    transform: Transform, axes: tuple[int, ...], to_fixed: np.ndarray, size: tuple[int, ...]
) -> np.ndarray | None:
    if transform.quality is None:
        return None
    coordinates = [np.zeros(0)] * 3
    for index, axis in enumerate(axes):
        coordinates[axis] = to_fixed[axis, index] * np.arange(size[index]) + to_fixed[axis, 3]
    return transform.quality.get_lattice_labels(coordinates).transpose([2 - axis for axis in axes[::-1]])
