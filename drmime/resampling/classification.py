"""Classify a channel as intensities, which may be interpolated, or as labels, which must be copied.

Interpolating labels creates false IDs, whereas copying intensities costs at most half a pixel. A channel therefore
counts as intensities only on positive evidence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from drmime.io.image import Image, Level, get_box_slices, iterate_blocks

ValueKind = Literal["intensities", "labels", "constant"]

_READ_SIDE = 512
_TILE_SIDE = 64
_SUFFICIENT_EDGE_COUNT = 6000
_MAX_CLASS_COUNT = 8
"""A channel with no more distinct values than this is never evidence of intensities."""
_MAX_SPARSE_CLASS_COUNT = 32
"""The same bound for values that are mostly not consecutive integers."""
_MIN_CONNECTED_FRACTION = 0.1
_MIN_GRADUAL_FRACTION = 0.36
_MIN_UNIT_STEP_FRACTION = 0.7
_MAX_LABEL_GRADUAL_FRACTION = 0.8
"""Above this, regions average under two pixels."""
_MAX_UNORDERED_MONOTONIC_FRACTION = 0.4
"""Three unrelated values are monotonic in a third of the cases."""
_MAX_UNORDERED_ADJACENT_FRACTION = 0.25
_SMALL_STEP_FRACTION = 1 / 16
"""Of a tile's range. An eighth of the steps between unrelated values are this small."""
_MIN_UNIQUE_CONNECTED_FRACTION = 0.6
_MAX_REGIONS_PER_INSTANCE = 1.5
_MAX_PALETTE_STEP = 65535 // 8


@dataclass(frozen=True)
class _Statistics:
    """Counts over runs of three pixels along rows and columns.

    The foreground excludes a tile's minimum, maximum and mode: background, outlines and saturation are the same
    in both kinds of image.
    """

    edge_count: int = 0
    """Runs that are not constant."""
    foreground_count: int = 0
    """Runs whose middle pixel is foreground."""
    connected_count: int = 0
    """Runs that are all foreground."""
    varying_count: int = 0
    """Connected runs that are not constant."""
    gradual_count: int = 0
    """Connected runs whose middle pixel differs from both neighbours."""
    monotonic_count: int = 0
    """Gradual runs whose middle pixel lies between its neighbours."""
    step_count: int = 0
    unit_step_count: int = 0
    adjacent_step_count: int = 0
    """Pairs of unequal neighbours; those that differ by 1; and those that differ little for the tile's values.
    All are counted along the axis with more steps other than 1."""
    region_count: int = 0
    """An upper bound on the connected regions of one foreground value."""
    value_count: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


def classify_samples(image: Image, level: Level, pages: Sequence[int]) -> list[ValueKind]:
    """The kind of each sample of `pages`, which belong to one channel. Alpha follows the other samples."""
    content = image.metadata
    if content.lossy:
        return ["intensities"] * image.sample_count
    if image.dtype == bool or (content.palette is not None and not is_continuous_palette(content.palette)):
        return ["labels"] * image.sample_count
    samples = [sample for sample in range(image.sample_count) if sample != content.alpha]
    if content.colour != "minisblack":
        kind = _classify_groups(image, level, pages, [samples])[0]
        # Three samples of an array are only presumed to be colour; one of them may be a mask.
        if kind != "intensities" or image.path is not None:
            return [kind] * image.sample_count
    kinds = _classify_groups(image, level, pages, [[sample] for sample in samples])
    if content.alpha is not None:
        kinds.insert(content.alpha, "labels" if "labels" in kinds else "intensities")
    return kinds


def is_continuous_palette(palette: np.ndarray) -> bool:
    """Whether an index between two others has a colour between theirs, as in a display look-up table."""
    # Trailing black entries are padding, and the first and last entries may mark saturation.
    entries = palette[1 : np.flatnonzero(palette.any(axis=1)).max(initial=0)].astype(np.int32)
    return len(entries) > _MAX_CLASS_COUNT and bool(np.abs(np.diff(entries, axis=0)).max() <= _MAX_PALETTE_STEP)


def _classify_groups(image: Image, level: Level, pages: Sequence[int], groups: list[list[int]]) -> list[ValueKind]:
    """One kind for each group of samples, from the tiles that are needed to see enough edges."""
    totals = [_Statistics() for _ in groups]
    values: list[set[float]] = [set() for _ in groups]
    pending = list(range(len(groups)))
    for block in _read_shuffled_blocks(level, pages):
        tiles = list(iterate_blocks((0, 0, block.shape[1], block.shape[0]), _TILE_SIDE, _TILE_SIDE))
        order = np.random.default_rng(0).permutation(len(tiles))
        for index in list(pending):
            for position, tile_index in enumerate(order):
                keys = _combine_samples(block[get_box_slices(tiles[tile_index])], groups[index])
                if keys.min() == keys.max():
                    values[index].add(keys.flat[0].item())
                    if position == 0 and all(
                        block[..., sample].min() == block[..., sample].max() for sample in groups[index]
                    ):
                        break
                    continue
                tile_values, counts = np.unique(keys, return_counts=True)
                values[index].update(tile_values[: _MAX_SPARSE_CLASS_COUNT + 1].tolist())
                totals[index] += _measure_tile(keys, tile_values, counts)
                if totals[index].edge_count >= _SUFFICIENT_EDGE_COUNT:
                    pending.remove(index)
                    break
        if not pending:
            break
    return [_decide_kind(total, seen) for total, seen in zip(totals, values, strict=True)]


def _read_shuffled_blocks(level: Level, pages: Sequence[int]) -> Iterator[np.ndarray]:
    boxes = list(iterate_blocks(level.box, _READ_SIDE, _READ_SIDE))
    for index in np.random.default_rng(0).permutation(len(pages) * len(boxes)).tolist():
        yield level.read(pages[index // len(boxes)], boxes[index % len(boxes)])


def _combine_samples(pixels: np.ndarray, samples: list[int]) -> np.ndarray:
    """One finite (rows, columns) key that is equal where all `samples` are equal."""
    keys = np.ascontiguousarray(pixels[..., samples[0]])
    if len(samples) > 1:
        keys = keys.astype(np.float64)
        for sample in samples[1:]:
            keys = keys * 65537 + pixels[..., sample]
    if keys.dtype.kind == "f":
        return np.where(np.isfinite(keys), keys, 0).astype(np.float64, copy=False)
    return keys.astype(np.int32) if keys.itemsize < 4 else keys


def _measure_tile(keys: np.ndarray, values: np.ndarray, counts: np.ndarray) -> _Statistics:
    excluded = {values[0], values[-1], values[counts.argmax()]}
    foreground = np.logical_and.reduce([keys != value for value in excluded])
    small_step = max(np.sort(np.diff(values))[(len(values) - 1) // 2], (values[-1] - values[0]) * _SMALL_STEP_FRACTION)
    run_counts, step_counts = np.zeros(6, int), []
    for lines, inside in ((keys, foreground), (keys.T, foreground.T)):
        differs = lines[1:] != lines[:-1]
        edge, connected = differs[1:] | differs[:-1], inside[2:] & inside[1:-1] & inside[:-2]
        gradual, rises = connected & differs[1:] & differs[:-1], lines[1:] > lines[:-1]
        runs = edge, inside[1:-1], connected, connected & edge, gradual, gradual & (rises[1:] == rises[:-1])
        run_counts += [np.count_nonzero(run) for run in runs]
        sizes = np.maximum(lines[1:], lines[:-1]) - np.minimum(lines[1:], lines[:-1])
        step_counts.append([np.count_nonzero(step) for step in (differs, sizes == 1, differs & (sizes <= small_step))])
    # A region starts at a pixel that equals none of its neighbours earlier in raster order.
    starts = foreground
    starts[:, 1:] &= keys[:, 1:] != keys[:, :-1]
    starts[1:] &= keys[1:] != keys[:-1]
    starts[1:, 1:] &= keys[1:, 1:] != keys[:-1, :-1]
    starts[1:, :-1] &= keys[1:, :-1] != keys[:-1, 1:]
    steps = max(step_counts, key=lambda row: (row[0] - row[1], row[0]))
    return _Statistics(*map(int, (*run_counts, *steps, np.count_nonzero(starts), len(values) - len(excluded))))


def _decide_kind(total: _Statistics, values: set[float]) -> ValueKind:
    if len(values) == 1:
        return "constant"
    connected_fraction = total.connected_count / max(total.foreground_count, 1)
    gradual_fraction = total.gradual_count / max(total.varying_count, 1)
    unit_step_fraction = total.unit_step_count / max(total.step_count, 1)
    # Centroids and outlines have only background neighbours.
    if len(values) <= _MAX_CLASS_COUNT or connected_fraction < _MIN_CONNECTED_FRACTION:
        return "labels"
    # An instance ID occurs in one region, whereas an intensity recurs unless it is finely quantised.
    is_unique = total.region_count <= _MAX_REGIONS_PER_INSTANCE * total.value_count
    is_sparse = len(values) <= _MAX_SPARSE_CLASS_COUNT and np.median(np.diff(sorted(values))) > 1
    # The classes of neighbouring regions are unrelated numbers.
    is_unordered = (
        total.monotonic_count <= _MAX_UNORDERED_MONOTONIC_FRACTION * total.gradual_count
        and total.adjacent_step_count < _MAX_UNORDERED_ADJACENT_FRACTION * total.step_count
    )
    if gradual_fraction < _MAX_LABEL_GRADUAL_FRACTION and (is_unique or is_sparse or is_unordered):
        return "labels"
    if (is_unique and connected_fraction < _MIN_UNIQUE_CONNECTED_FRACTION) or (is_sparse and max(values) > 0xFFFF):
        return "labels"
    # Noise and blurred edges change at consecutive pixels; a quantised slope changes by one level at a time.
    is_gradual = gradual_fraction >= _MIN_GRADUAL_FRACTION or unit_step_fraction >= _MIN_UNIT_STEP_FRACTION
    return "intensities" if is_gradual else "labels"
