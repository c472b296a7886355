"""A warped volume is an `Image` whose slices are computed, a slab at a time, when they are read."""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from cachetools import LRUCache

from drmime.backends import Backend, select_backend
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.cache import BoundedCache
from drmime.io.image import Image, Level, get_box_slices
from drmime.io.reduction import replace_with_nan
from drmime.kernels.volume_trace import VolumeLattice
from drmime.resampling.defaults import ResamplingOptions, choose_resampling_options
from drmime.resampling.filtering import blur_pixels, choose_blur, get_filter_radius, resample_around_nodata
from drmime.resampling.interpolation import VolumePositions, is_native
from drmime.resampling.options import WarpOptions
from drmime.resampling.volume_geometry import VolumeGeometry
from drmime.resampling.volume_source import BlockReader, get_block_slices, open_block_reader
from drmime.resampling.volume_tracing import VolumeTracer, compute_position_bounds, download_positions
from drmime.resampling.warp import MAX_SOURCE_BYTES, read_validity

MAX_HELD_BYTES = 256 << 20
"""Of decoded input. Larger volumes are read through a temporary file."""
MAX_SLAB_BYTES = 192 << 20
"""Of output that is computed ahead of the slice that is read."""

_BLOCK = (128, 128, 64)
_MAX_CONCURRENT_BLOCKS = 4
_POSITION_CACHE_BYTES = 192 << 20
_POSITION_BYTES_PER_VOXEL = 16
"""With the padding of rows."""


class VolumeWarp:
    """`image`, which has an axis Z, on the grid of `geometry`. Each channel and time point is a volume of its own."""

    def __init__(
        self,
        image: Image,
        geometry: VolumeGeometry,
        labels: bool,
        options: WarpOptions,
        page_options: list[ResamplingOptions] | None = None,
    ) -> None:
        """`page_options` is as for `Warp`."""
        self.source, self._level, self.geometry = image, image.levels[options.get("level", 0)], geometry
        self._depth_axis = image.axes.index("Z")
        pages = np.moveaxis(np.arange(image.page_count).reshape(image.counts), self._depth_axis, -1)
        self._volume_pages: list[list[int]] = pages.reshape(-1, pages.shape[-1]).tolist()
        # One fill serves a whole volume.
        middle_pages = [pages[len(pages) // 2] for pages in self._volume_pages]
        self._volume_options, self.summary = (
            ([page_options[page] for page in middle_pages], "")
            if page_options
            else choose_resampling_options(image, self._level, labels, options, middle_pages)
        )
        if geometry.note:
            self.summary = f"{self.summary} {image.name}: {geometry.note}.".strip()
        device = options.get("device", "auto")
        self.backend = device if isinstance(device, Backend) else select_backend(device)
        self._tracer = VolumeTracer(geometry.mapping, self.backend)
        self._stride = tuple(np.linalg.norm(geometry.mapping.matrix[:3, :3], axis=1).tolist())

        # The slices of these volumes alternate in page order, so that each needs a reader and a slab at once.
        self._interleaved_count = math.prod(image.counts[self._depth_axis + 1 :])
        slice_bytes = math.prod(geometry.grid.size[:2]) * image.pixel_bytes * self._interleaved_count
        self._slab_depth = min(MAX_SLAB_BYTES // slice_bytes, _BLOCK[2])
        self._readers: LRUCache[int, BlockReader] = LRUCache(self._interleaved_count)
        self._slabs: dict[int, tuple[tuple[int, int], np.ndarray]] = {}
        self._lock = threading.RLock()
        position_bytes = math.prod(geometry.grid.size) * _POSITION_BYTES_PER_VOXEL
        is_shared = len(self._volume_pages) > 1 and (
            position_bytes <= _POSITION_CACHE_BYTES or self._interleaved_count > 1
        )
        self._positions = BoundedCache[VolumeLattice](
            _POSITION_CACHE_BYTES * is_shared, lambda lattice: lattice.nodes.nbytes
        )

    @property
    def has_labels(self) -> bool:
        """Whether some volume must not be blended."""
        return any(resampling.has_labels for resampling in self._volume_options)

    def create_image(self) -> Image:
        grid, counts = self.geometry.grid, list(self.source.counts)
        counts[self._depth_axis] = grid.size[2]
        plane = replace(grid, size=grid.size[:2], physical_space=None)
        return replace(
            self.source,
            levels=(Level(plane.size, self._read_warped),),
            grid=plane,
            volume_grid=grid if grid.physical_space else None,
            counts=tuple(counts),
            metadata=replace(self.source.metadata, stack_steps=self._get_stack_steps()),
            path=None,
        )

    def create_valid_mask(self) -> Image:
        """255 where a voxel of the result comes from inside the input and is not missing there, else 0."""
        slice_pages = list(zip(*self._volume_pages, strict=True))
        level = Level(
            self._level.size, lambda depth, box: read_validity(self.source, self._level, slice_pages[depth], box)
        )
        image = Image(
            "valid", np.dtype(np.uint8), 1, (level,), ImageGrid(level.size), axes="Z", counts=(len(slice_pages),)
        )
        if self.source.nodata is not None or self._level.read_valid is not None:
            image = replace(image, path=self.source.path)  # It reads the file, so it is decoded once as well.
        return VolumeWarp(image, self.geometry, True, {"device": self.backend}).create_image()

    def _get_stack_steps(self) -> dict[str, str]:
        """The source's time step, and the target's distance between slices."""
        grid, steps = self.geometry.grid, self.source.metadata.stack_steps
        steps = {key: value for key, value in steps.items() if not key.startswith("PhysicalSizeZ")}
        if grid.physical_space and (micrometres := grid.to_micrometres((1, 1, 1))) is not None:
            steps |= {"PhysicalSizeZ": f"{micrometres[2]:.12g}", "PhysicalSizeZUnit": "µm"}
        return steps

    def _read_warped(self, page: int, box: Box) -> np.ndarray:
        width, height, depth_count = self.geometry.grid.size
        outer_and_depth, inner = divmod(page, self._interleaved_count)
        outer, depth = divmod(outer_and_depth, depth_count)
        volume = outer * self._interleaved_count + inner
        if not self._slab_depth:
            return self._render_region(volume, np.array([*box[:2], depth]), np.array([*box[2:], depth + 1]))[0]
        front = depth - depth % self._slab_depth
        with self._lock:
            if inner not in self._slabs or self._slabs[inner][0] != (volume, front):
                self._slabs.pop(inner, None)
                high = np.array([width, height, min(front + self._slab_depth, depth_count)])
                self._slabs[inner] = (volume, front), self._render_region(volume, np.array([0, 0, front]), high)
            # A copy, because a view would retain the slab while the next one is computed.
            return self._slabs[inner][1][depth - front][get_box_slices(box)].copy()

    def _get_reader(self, volume: int) -> BlockReader:
        with self._lock:
            if volume not in self._readers:
                if len(self._readers) == self._interleaved_count:
                    self._readers.popitem()
                max_bytes = MAX_HELD_BYTES // self._interleaved_count
                self._readers[volume] = open_block_reader(
                    self.source, self._level, self._volume_pages[volume], max_bytes
                )
            return self._readers[volume]

    def _render_region(self, volume: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        voxels = np.empty((*(high - low)[::-1], self.source.sample_count), self.source.dtype)
        read, resampling = self._get_reader(volume), self._volume_options[volume]
        blocks = list(_iterate_blocks(low, high, _BLOCK))
        worker_count = min(len(blocks), self.backend.threads, _MAX_CONCURRENT_BLOCKS)
        render = partial(self._render_block, read, self.backend.among(worker_count))

        def render_blocks(worker: int) -> None:
            for first, end in blocks[worker::worker_count]:
                out = voxels[get_block_slices(first - low, end - low)]
                render(resampling, first, end, out)
                if resampling.label_samples:
                    copied = np.empty_like(out)
                    render(replace(resampling, interpolation="nearest"), first, end, copied)
                    out[..., resampling.label_samples] = copied[..., resampling.label_samples]

        self.backend.map(render_blocks, range(worker_count))
        return voxels

    def _render_block(
        self,
        read: BlockReader,
        backend: Backend,
        resampling: ResamplingOptions,
        low: np.ndarray,
        high: np.ndarray,
        out: np.ndarray,
    ) -> None:
        key, interpolation = (*low.tolist(), *high.tolist()), resampling.interpolation
        lattice = self._positions.find(key) or self._tracer.trace(low, high, backend)
        lowest, highest = compute_position_bounds(download_positions(lattice, backend))
        self._positions.get_or_compute(key, lambda: lattice)
        nodata = None if interpolation == "nearest" else self.source.nodata
        sigma = choose_blur(self._stride, interpolation)
        # One more voxel covers the error of the traced positions.
        margin = np.array([get_filter_radius(interpolation, value) + 1 for value in sigma])
        size = (*self._level.size, len(self._volume_pages[0]))
        first, end = (bound.clip(0, size).astype(int) for bound in (lowest - margin, highest + 2 + margin))
        if (first >= end).any():
            out[:] = resampling.fill
            return
        # These work on several copies in floating point.
        has_copies = any(sigma) or nodata is not None or not (interpolation == "nearest" or is_native(out.dtype))
        voxel_bytes = self.source.pixel_bytes + has_copies * self.source.sample_count * 16
        if np.prod(end - first) * voxel_bytes > MAX_SOURCE_BYTES and out[..., 0].size > 1:
            sides = high - low
            axis = np.argmax((sides - 1) * np.linalg.norm(self.geometry.mapping.matrix[:3, :3], axis=0))
            sides[axis] = (sides[axis] + 1) // 2
            for part in _iterate_blocks(low, high, tuple(sides)):
                self._render_block(read, backend, resampling, *part, out[get_block_slices(*np.subtract(part, low))])
            return
        voxels = read(first, end) if nodata is None else replace_with_nan(read(first, end), nodata)
        voxels = blur_pixels(voxels, sigma) if any(sigma) else voxels
        resample_around_nodata(
            voxels, VolumePositions(lattice, tuple(first.tolist())), out, resampling, nodata, backend
        )


def _iterate_blocks(
    low: np.ndarray, high: np.ndarray, sides: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for first in map(np.array, product(*map(range, low, high, sides))):
        yield first, np.minimum(first + sides, high)
