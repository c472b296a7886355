"""The aligned series as an `Image` whose pages are warped when they are read, and its canvas."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from drmime.backends import Backend
from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation
from drmime.io.image import Image, Level, get_box_shape
from drmime.resampling.defaults import ResamplingOptions, choose_resampling_options
from drmime.resampling.geometry import create_canvas_grid, plan_geometry, sample_outline, widen_canvas
from drmime.resampling.options import Side, WarpOptions
from drmime.resampling.volume_geometry import create_output_grid, plan_volume_geometry
from drmime.resampling.volume_warp import VolumeWarp
from drmime.resampling.warp import Warp
from drmime.series.inputs import LazyImage, SeriesImage
from drmime.series.layout import OutputLayout
from drmime.transforms.series import Series

_MAX_CACHED_WARPS = 2
"""The writer's read-ahead spans at most the end of one image and the start of the next."""
_POINTS_PER_EDGE = 64
_POINTS_PER_FACE_SIDE = 16


class AlignedSeries:
    """Resamples the images of `series` into its common frame. They should be read in order."""

    def __init__(
        self,
        series: Series,
        images: Sequence[SeriesImage],
        options: WarpOptions,
        backend: Backend,
        on_read: Callable[[int], None],
    ) -> None:
        """`on_read` is called with the image index before each block is read."""
        self._series, self._images, self._on_read = series, images, on_read
        self._options: WarpOptions = options | {"device": backend}
        self._lock = threading.Lock()
        self._create_cached_warp = lru_cache(_MAX_CACHED_WARPS)(self._create_warp)
        self._file_options: dict[LazyImage, list[ResamplingOptions]] = {}

    def has_labels(self) -> bool:
        """Whether some page must not be blended."""
        files = dict.fromkeys(image.file for image in self._images)
        return any(page.has_labels for file in files for page in self._get_file_options(file))

    def create_image(self, layout: OutputLayout) -> Image:
        def read(page: int, box: Box) -> np.ndarray:
            source, header = layout.page_sources[page], layout.header
            if source.page is None:
                return np.zeros((*get_box_shape(box), 1), header.dtype)
            warp = self._get_warp(source.image_index)
            pixels, palette = warp.create_image().read(box, source.page), warp.source.metadata.palette
            if source.applies_palette and palette is not None:
                pixels = np.take((palette >> 8).astype(np.uint8), pixels[..., 0], axis=0, mode="clip")
            if source.samples is not None and source.samples != list(range(pixels.shape[2])):
                pixels = pixels[..., source.samples]
            return pixels.astype(header.dtype, copy=False)

        return self._attach_grid(layout.header, read)

    def create_valid_mask(self, axis: str) -> Image:
        """One image after another along `axis`: 255 where the image has data."""
        depths = self._series.grid.size[2:]
        get_mask = lru_cache(1)(lambda index: self._get_warp(index).create_valid_mask())

        def read(page: int, box: Box) -> np.ndarray:
            index, depth = divmod(page, math.prod(depths))
            return get_mask(index).read(box, depth)

        axes, counts = axis + "Z" * len(depths), (len(self._images), *depths)
        return self._attach_grid(
            Image("valid", np.dtype(np.uint8), 1, (), self._series.grid, axes=axes, counts=counts), read
        )

    def _attach_grid(self, header: Image, read: Callable[[int, Box], np.ndarray]) -> Image:
        grid = self._series.grid
        if grid.dimension == 3:
            header = replace(header, volume_grid=grid if grid.physical_space else None)
            grid = replace(grid, size=grid.size[:2], physical_space=None)
        return replace(header, levels=(Level(grid.size, read),), grid=grid)

    def _get_warp(self, index: int) -> Warp | VolumeWarp:
        self._on_read(index)
        with self._lock:
            return self._create_cached_warp(index)

    def _create_warp(self, index: int) -> Warp | VolumeWarp:
        image, transform = self._images[index], self._series.get_transform(moving=index)
        pixels, file_options = image.open_pixels(), self._get_file_options(image.file)
        grids: dict[Side, ImageGrid] = {"fixed": transform.fixed, "moving": transform.moving}
        arguments = False, self._options, [file_options[page] for page in image.pages]
        if image.is_volume:
            return VolumeWarp(pixels, plan_volume_geometry(transform.mapping, grids, pixels, {}), *arguments)
        return Warp(pixels, plan_geometry(transform.mapping, grids, pixels, {}), *arguments)

    def _get_file_options(self, file: LazyImage) -> list[ResamplingOptions]:
        """Chosen once for a file, so that all frames of a movie are interpolated alike."""
        if file not in self._file_options:
            image = file.open()
            self._file_options[file], summary = choose_resampling_options(image, image.levels[0], False, self._options)
            if summary:
                logging.getLogger("drmime").info("%s", summary)
        return self._file_options[file]


def crop_series(series: Series) -> Series:
    """Restrict the common frame to a box that every image covers."""
    low, high = np.zeros(series.grid.dimension), np.subtract(series.grid.size, 1.0)
    find_inner_box = _find_inner_box if series.grid.dimension == 2 else _find_inner_cuboid
    for index in range(len(series)):
        image_low, image_high = find_inner_box(_map_outline(series, index))
        low, high = np.maximum(low, image_low), np.minimum(high, image_high)
    low, high = np.ceil(low.round(3)).astype(int), (high.round(3) + 1).astype(int)
    if (high <= low).any():
        raise DrmimeError("no area is covered by all images; run again without `crop=True`")
    return _set_canvas(series, (*low.tolist(), *high.tolist()))


def widen_series(series: Series) -> Series:
    """Extend the common frame to contain every image."""
    outlines = (_map_outline(series, index) for index in range(len(series)))
    extremes = np.array([bound for outline in outlines for bound in (outline.min(axis=0), outline.max(axis=0))])
    pixel_count = math.prod(series.grid.size) + max(math.prod(image.grid.size) for image in series.images)
    return _set_canvas(series, widen_canvas(series.grid.size, extremes, "an image of the series", pixel_count))


def _find_inner_box(outline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and the high corner of a box inside `outline`, whose four edges have equally many points.

    The diagonals of its bounding box divide the outline into four sectors, each of which limits one side.
    """
    centre, extent = (outline.min(axis=0) + outline.max(axis=0)) / 2, np.maximum(np.ptp(outline, axis=0), 1)
    edges = ((outline - centre) / extent).reshape(4, -1, 2)
    excess = np.abs(edges[..., 0]) - np.abs(edges[..., 1])
    crosses = excess[:, :-1] * excess[:, 1:] < 0
    fractions = excess[:, :-1][crosses] / -np.diff(excess)[crosses]
    crossings = edges[:, :-1][crosses] + fractions[:, np.newaxis] * np.diff(edges, axis=1)[crosses]
    x, y = np.r_[edges[excess >= 0, 0], crossings[:, 0]], np.r_[edges[excess <= 0, 1], crossings[:, 1]]
    low, high = [v[v < 0].max(initial=-0.5) for v in (x, y)], [v[v > 0].min(initial=0.5) for v in (x, y)]
    return centre + extent * low, centre + extent * high


def _find_inner_cuboid(surface: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `_find_inner_box`, for `_sample_faces`. Each face limits the side that it is nearest to."""
    faces, low, high = surface.reshape(6, -1, 3), surface.min(axis=0), surface.max(axis=0)
    for face, offset in zip(faces, (faces.mean(axis=1) - surface.mean(axis=0)) / (high - low), strict=True):
        if offset[axis := np.abs(offset).argmax()] < 0:
            low[axis] = max(low[axis], face[:, axis].max())
        else:
            high[axis] = min(high[axis], face[:, axis].min())
    return low, high


def _sample_faces(size: tuple[int, ...]) -> np.ndarray:
    """(N, 3) points through the outer voxels' centres, equally many on one face after another."""
    lattice = np.stack(np.meshgrid(*(np.linspace(0, side - 1, _POINTS_PER_FACE_SIDE) for side in size)), axis=-1)
    return np.reshape([lattice.take(end, axis) for axis in range(3) for end in (0, -1)], (-1, 3))


def _map_outline(series: Series, index: int) -> np.ndarray:
    size = series.images[index].grid.size
    with np.errstate(all="ignore"):
        outline = sample_outline(size, _POINTS_PER_EDGE) if len(size) == 2 else _sample_faces(size)
        return series.alignments[index].mapping.to_fixed(outline)


def _set_canvas(series: Series, canvas: tuple[Any, ...]) -> Series:
    origin = canvas[: series.grid.dimension]
    if len(origin) == 3:
        grid = create_output_grid(series.grid, canvas, make_translation(origin))
    else:
        grid = create_canvas_grid(replace(series.grid, pyramid=()), canvas, series.grid, (1.0, 1.0))
    return replace(series, grid=grid, origin=origin)
