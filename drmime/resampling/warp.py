"""A warped image is an `Image` whose pixels are computed when they are read."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from drmime.backends import Backend, select_backend
from drmime.geometry.box import Box
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation
from drmime.io.cache import BoundedCache
from drmime.io.image import BLOCK, Image, Level, Size, expand_to_blocks, get_box_shape, get_box_slices, iterate_blocks
from drmime.io.reduction import compute_reduced_size, read_reduced, replace_with_nan
from drmime.resampling.defaults import ResamplingOptions, choose_resampling_options
from drmime.resampling.filtering import blur_pixels, choose_blur, get_filter_radius, resample_around_nodata
from drmime.resampling.geometry import Geometry
from drmime.resampling.interpolation import Positions
from drmime.resampling.options import WarpOptions
from drmime.resampling.tracing import Tracer, compute_input_bounds, estimate_stride, make_resize_matrix

MAX_SOURCE_BYTES = 64 << 20
"""A block that needs more of the input than this is split, so memory does not depend on the transform."""

_POSITION_CACHE_BYTES = 128 << 20


class Warp:
    """`image` on the grid of `geometry`."""

    def __init__(
        self,
        image: Image,
        geometry: Geometry,
        labels: bool,
        options: WarpOptions,
        page_options: list[ResamplingOptions] | None = None,
    ) -> None:
        """`page_options` replaces the interpolation and the fill that `labels` and `options` would select."""
        self.source, self._level, self.geometry = image, image.levels[options.get("level", 0)], geometry
        self._page_options, self.summary = (
            (page_options, "") if page_options else choose_resampling_options(image, self._level, labels, options)
        )
        device = options.get("device", "auto")
        self.backend = device if isinstance(device, Backend) else select_backend(device)
        self._stride = estimate_stride(geometry.mapping, geometry.grid.size, geometry.source_size)
        self._block_backend = self.backend.among(max(1, math.prod(geometry.grid.size) // math.prod(BLOCK)))
        self._tracer = Tracer(geometry.mapping, geometry.grid.size, self._block_backend)
        # The pages of a stack share their positions.
        self._positions = BoundedCache[Positions](
            _POSITION_CACHE_BYTES * (image.page_count > 1), lambda positions: positions.values.nbytes
        )

    @property
    def has_labels(self) -> bool:
        """Whether some page must not be blended."""
        return any(resampling.has_labels for resampling in self._page_options)

    def create_image(self) -> Image:
        grid = self.geometry.grid
        return replace(
            self.source, levels=(Level(grid.size, self._read_warped),), grid=grid, path=None, volume_grid=None
        )

    def create_valid_mask(self) -> Image:
        """255 where a pixel of the result comes from inside the input and is not missing there, else 0."""
        pages = range(self.source.page_count)
        level = Level(self._level.size, lambda _, box: read_validity(self.source, self._level, pages, box))
        image = Image("valid", np.dtype(np.uint8), 1, (level,), ImageGrid(level.size))
        return Warp(image, self.geometry, True, {"device": self.backend}).create_image()

    def _read_warped(self, page: int, box: Box) -> np.ndarray:
        """Blocks lie on one grid whatever `box` is, so any way of reading gives the same bits."""
        block_box = expand_to_blocks(box, BLOCK, self.geometry.grid.size)
        pixels = np.empty((*get_box_shape(block_box), self.source.sample_count), self.source.dtype)
        resampling = self._page_options[page]

        def render_block(block: Box) -> None:
            out = pixels[get_box_slices(block, block_box)]
            self._render_box(page, resampling, block, out)
            if resampling.label_samples:
                copied = np.empty_like(out)
                self._render_box(page, replace(resampling, interpolation="nearest"), block, copied)
                out[..., resampling.label_samples] = copied[..., resampling.label_samples]

        self.backend.map(render_block, iterate_blocks(block_box, *BLOCK))
        return pixels[get_box_slices(box, block_box)]

    def _render_box(self, page: int, resampling: ResamplingOptions, box: Box, out: np.ndarray) -> None:
        rows, columns = get_box_shape(box)
        nodata = None if resampling.interpolation == "nearest" else self.source.nodata
        # Against aliasing: a box reduction to within four times the output's resolution, then a Gaussian.
        factor = 1 if resampling.interpolation == "nearest" else max(1, int(min(self._stride) / 2))
        sigma = choose_blur(self._stride, resampling.interpolation, factor)
        mapping = CompositeTransform([self.geometry.mapping, make_resize_matrix(1 / factor)])
        radius = get_filter_radius(resampling.interpolation, max(sigma))
        source_box = _compute_source_box(mapping, box, radius, compute_reduced_size(self._level.size, factor))
        if min(get_box_shape(source_box)) <= 0:
            out[:] = np.tile(resampling.fill, (columns, 1))
            return
        # A blur works on floats, and has a copy of them.
        pixel_bytes = self.source.pixel_bytes + (any(sigma) or nodata is not None) * self.source.sample_count * 8
        if math.prod(get_box_shape(source_box)) * pixel_bytes > MAX_SOURCE_BYTES and rows * columns > 1:
            # A power of two, so that the halves keep the block's lattice.
            is_wide, half = columns > rows, 1 << (max(rows, columns) - 1).bit_length() - 1
            for part in iterate_blocks(box, half if is_wide else columns, rows if is_wide else half):
                self._render_box(page, resampling, part, out[get_box_slices(part, box)])
            return
        pixels = self._read_source(page, source_box, factor, sigma, nodata)
        key, crop = (
            (box, source_box, factor),
            make_translation(np.negative(source_box[:2])) @ make_resize_matrix(1 / factor),
        )
        positions = self._positions.find(key) or self._tracer.trace(box, crop)
        resample_around_nodata(pixels, positions, out, resampling, nodata, self._block_backend)
        # Only now has a GPU finished them, so that other threads may use them.
        self._positions.get_or_compute(key, lambda: positions)

    def _read_source(
        self, page: int, source_box: Box, factor: int, sigma: tuple[float, ...], nodata: np.generic | None
    ) -> np.ndarray:
        """The prefiltered input. If `nodata` is given, it is in floats with NaN for that value."""
        (left, top, right, bottom), (width, height) = source_box, self._level.size
        box = left * factor, top * factor, min(right * factor, width), min(bottom * factor, height)
        read = partial(self._level.read, page)
        pixels = read_reduced(
            read if nodata is None else lambda part: replace_with_nan(read(part), nodata), box, factor
        )
        return blur_pixels(pixels, sigma) if any(sigma) else pixels


def read_validity(image: Image, level: Level, pages: Iterable[int], box: Box) -> np.ndarray:
    """(rows, columns, 1) values that are 255 where one of `pages` has data in `box`, else 0."""
    nodata, read_valid = image.nodata, level.read_valid
    valid = np.full(get_box_shape(box), nodata is None and read_valid is None)
    for page in pages:
        if valid.all():
            break
        present = np.True_ if read_valid is None else read_valid(page, box)
        if nodata is not None:
            pixels = level.read(page, box)
            present = present & ((pixels != nodata) & ~np.isnan(pixels)).any(axis=2)
        valid |= present
    return valid[..., np.newaxis] * np.uint8(255)


def _compute_source_box(mapping: CompositeTransform, box: Box, radius: int, size: Size) -> Box:
    """The part of an input of `size` that a box of the output comes from; it has no extent if there is none."""
    low, high = compute_input_bounds(mapping, box)
    low, high = np.maximum(np.floor(low) - radius, 0), np.minimum(np.ceil(high) + 1 + radius, size)
    return int(low[0]), int(low[1]), int(high[0]), int(high[1])
