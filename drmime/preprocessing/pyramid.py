"""Building feature pyramids on the device, for many images at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from drmime.backends.base import Backend, Launch
from drmime.errors import DrmimeError
from drmime.kernels import features as feature_kernels
from drmime.kernels.features import FINE_RADIUS, WIDE_RADIUS, Features, get_line_scratch_size
from drmime.kernels.lanes import Array, pad_count
from drmime.kernels.pyramid import ROW_BITS, Halve, Rows, Shrink, halve_row, shrink_row
from drmime.kernels.sampling import PLANE
from drmime.kernels.warp import Pixels
from drmime.preprocessing.filters import make_gaussian_taps
from drmime.preprocessing.levels import FeatureAtlas, FeatureType, Level, Pyramid
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.statistics import ImageStatistics
from drmime.resampling.interpolation import is_native, upload_pixels

FEATURE_TYPES: dict[str, tuple[FeatureType, ...]] = {
    "structure": ("structure",),
    "tone": ("tone",),
    "both": ("structure", "tone"),
}

_FINE_SIGMA = 1.0
_WIDE_SIGMA = 3.5
_MAX_INDEX = 2**31 - 1
_MIN_LEVEL_SIDE = 44


@dataclass(frozen=True)
class DeviceImage:
    """An `ImageRegion` whose pixels are on the device, with the statistics that normalize them."""

    region: ImageRegion
    statistics: ImageStatistics
    pixels: Pixels
    centre: np.ndarray
    """`statistics.centre` in the encoding of `pixels`."""
    unit: float
    """The difference in `region.pixels` that a difference of 1 in `pixels` represents."""

    @classmethod
    def upload(cls, backend: Backend, region: ImageRegion, statistics: ImageStatistics) -> "DeviceImage":
        pixels, centre, unit = region.pixels, statistics.centre, 1.0
        if not is_native(pixels.dtype):
            # float32 keeps the differences of a wider type only once their offset and scale are taken out.
            unit = float(np.abs(statistics.samples).max(initial=0)) or 1.0
            with np.errstate(over="ignore"):
                pixels = ((pixels - centre) / unit).astype(np.float32)
            centre = np.zeros_like(centre)
        elif pixels.dtype.kind == "i":
            centre = centre + 2 ** (8 * pixels.itemsize - 1)  # Kernels read every integer as unsigned.
        return cls(region, statistics, upload_pixels(backend, pixels), centre, unit)

    @cached_property
    def content(self) -> tuple[np.ndarray, np.ndarray]:
        """The corner and the sides of the box around what is not masked, in whole pixels of `region`."""
        mask, size = self.statistics.mask, np.array([self.pixels.columns, self.pixels.rows])
        projections = mask.max(axis=0), mask.max(axis=1)
        first = np.array([line.argmax() * side // len(line) for line, side in zip(projections, size, strict=True)])
        last = size - [line[::-1].argmax() * side // len(line) for line, side in zip(projections, size, strict=True)]
        return first, last - first

    @property
    def density(self) -> float:
        """The fraction of the content's box that is not masked."""
        return self.statistics.mask.mean() * self.pixels.columns * self.pixels.rows / self.content[1].prod()

    @cached_property
    def sides(self) -> list[float]:
        """Of the content, in full-size pixels."""
        return (self.content[1] * self.region.step).tolist()


ImagePair = tuple[DeviceImage, DeviceImage]


@dataclass(frozen=True)
class PyramidSpec:
    """A pyramid to build: its finest level has pixels `step` full-size pixels apart."""

    image: DeviceImage
    step: float
    max_levels: int


def build_pyramids(
    backend: Backend, feature_types: tuple[FeatureType, ...], specs: Sequence[PyramidSpec]
) -> list[Pyramid]:
    """A pyramid for each of `specs`, all in one atlas with a word of features for each of `feature_types`."""
    pyramids, table = _lay_out_planes([(_make_finest_level(spec), spec.max_levels) for spec in specs])
    size = int(table["word_stride"][0])
    values = backend.empty((3 if "tone" in feature_types else 1) * size, np.float32)

    def fill_layer(feature_type: FeatureType, layer: int, planes: Array) -> None:
        for spec, levels in zip(specs, pyramids, strict=True):
            statistics = spec.image.statistics
            weights = statistics.principal_components[layer] if feature_type == "tone" else statistics.structure
            _downsample_image(backend, spec.image, weights, levels[0], planes, values, layer * size)

    return _compute_features(backend, feature_types, pyramids, table, values, fill_layer)


def build_plane_pyramids(backend: Backend, planes: Sequence[np.ndarray], max_levels: int) -> list[Pyramid]:
    """The `structure` pyramid of each of `planes`, in one atlas, with a launch count that does not depend on them.

    `planes` have one (rows, columns) shape, a deviation of about 1, and NaN where they are masked.
    """
    rows, columns = planes[0].shape
    pyramids, table = _lay_out_planes([(Level(0, columns, rows, 1.0), max_levels)] * len(planes))
    values = np.empty((len(planes), table["word_stride"][0] // len(planes)), np.float32)
    for plane, flat in zip(planes, values, strict=True):
        padded = flat[: rows * table["pitch"][0]].reshape(rows, -1)
        padded[:, :columns], padded[:, columns:] = plane, np.nan
    return _compute_features(backend, ("structure",), pyramids, table, backend.upload(values), lambda *_: None)


def _compute_features(
    backend: Backend,
    feature_types: tuple[FeatureType, ...],
    pyramids: list[list[Level]],
    table: np.ndarray,
    values: Array,
    fill_layer: Callable[[FeatureType, int, Array], None],
) -> list[Pyramid]:
    """`fill_layer(feature_type, layer, planes)` stores every finest level in one layer of `values`."""
    size, planes = int(table["word_stride"][0]), backend.upload(table)
    by_depth = [
        [levels[depth] for levels in pyramids if depth < len(levels)] for depth in range(max(map(len, pyramids)))
    ]
    entries = [
        np.arange(level.rows, dtype=np.int32) + (level.plane << ROW_BITS) for group in by_depth for level in group
    ]
    starts = np.cumsum([0, *(sum(level.rows for level in group) for group in by_depth)]).tolist()
    rows = Rows(planes, backend.upload(np.concatenate(entries)), 0, 0)
    scratch = get_line_scratch_size(int(table["pitch"].max()))

    words = backend.empty(len(feature_types) * size, np.int32)
    fine, detail = backend.empty(size, np.float32), backend.empty(size, np.float32)
    taps = np.concatenate([make_gaussian_taps(_FINE_SIGMA, FINE_RADIUS), make_gaussian_taps(_WIDE_SIGMA, WIDE_RADIUS)])
    contrasts = backend.empty(len(table), np.float32)
    work = Features(rows, backend.upload(taps), values, fine, detail, contrasts, words, 0, size)
    for word, feature_type in enumerate(feature_types):
        for layer in range(3 if feature_type == "tone" else 1):
            fill_layer(feature_type, layer, planes)
            for first, last in pairwise(starts[1:]):
                halve = Halve(rows._replace(first=first, layer=layer * size), values)
                backend.run(Launch(halve_row, last - first, scratch), halve)
        work = work._replace(word=word * size)
        if feature_type == "tone":
            backend.run(Launch(feature_kernels.pack_intensity_row, starts[-1]), work)
        else:
            backend.run(Launch(feature_kernels.smooth_row, starts[-1], scratch), work)
            backend.run(Launch(feature_kernels.measure_contrast, len(table), scratch), work)
            backend.run(Launch(feature_kernels.pack_structure_row, starts[-1], scratch), work)
    atlas = FeatureAtlas(words, planes, feature_types)
    return [Pyramid(atlas, levels) for levels in pyramids]


def _make_finest_level(spec: PyramidSpec) -> Level:
    columns, rows = (max(2, int(side / spec.step + 0.01)) for side in spec.image.sides)
    origin = tuple((spec.image.content[0] * spec.image.region.step + spec.image.region.origin).tolist())
    return Level(0, columns, rows, spec.step, origin)


def _lay_out_planes(finest_levels: Sequence[tuple[Level, int]]) -> tuple[list[list[Level]], np.ndarray]:
    """From each pyramid's finest level and its maximum level count."""
    pyramids, table, first = [], list[tuple](), 0
    for (_, columns, rows, step, origin, _), max_levels in finest_levels:
        levels = []
        while True:
            levels.append(Level(len(table), columns, rows, step, origin))
            table.append((first, columns, rows, pad_count(columns + 1), 0, 1))
            first += rows * pad_count(columns + 1)
            columns, rows, step = columns // 2, rows // 2, step * 2
            if len(levels) == max_levels or max(columns, rows) < _MIN_LEVEL_SIDE or min(columns, rows) < 8:
                break
        pyramids.append(levels)
    if 3 * first > _MAX_INDEX:
        raise DrmimeError("the pyramids are too large to hold at once: lower pyramid.size")
    records = np.array(table, PLANE)
    records["word_stride"] = first
    return pyramids, records


def _downsample_image(
    backend: Backend, image: DeviceImage, weights: np.ndarray, level: Level, planes: Array, values: Array, layer: int
) -> None:
    mixture = backend.upload(np.concatenate([weights * image.unit, image.centre], dtype=np.float32))
    mask_rows, mask_columns = image.statistics.mask.shape
    left, top, x, y = np.array([*image.content[0], *(level.step / step for step in image.region.step)], np.float32)
    mask = backend.upload(image.statistics.mask.view(np.uint8)), mask_columns, mask_rows
    work = Shrink(image.pixels, mixture, *mask, left, top, x, y, planes, level.plane, values, layer)
    backend.run(Launch(shrink_row, level.rows, 2 * pad_count(image.pixels.columns)), work)
