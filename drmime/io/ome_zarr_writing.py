"""OME-Zarr 0.5 output: a pyramid in chunks of one plane, written block by block."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from drmime.geometry.box import Box
from drmime.io.image import BLOCK, Image, get_box_slices, iterate_blocks
from drmime.io.ome import MICROMETRES
from drmime.io.reduction import compute_reduced_size, reduce_pixels
from drmime.io.selection import get_channel_names

_CHUNK_SIDE = BLOCK[1]
_MAX_CONCURRENT_BLOCKS = 4
_TASKS_PER_BATCH = 64
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_RGB_COLOURS = {"red": "FF0000", "green": "00FF00", "blue": "0000FF"}
_SECONDS = {"s": 1.0, "ms": 1e-3, "min": 60.0, "h": 3600.0}


def write_ome_zarr(image: Image, path: Path, *, labels: bool, thread_count: int) -> None:
    """Samples are stored as channels. `labels` keeps the reduced levels unblended."""
    counts = {axis: image.get_axis_length(axis) for axis in "TCZ"}
    counts["C"] *= image.sample_count
    counts = {axis: count for axis, count in counts.items() if count > 1 or axis == "C"}
    axes, sizes = "".join(counts) + "YX", [image.size]
    while max(sizes[-1]) > _CHUNK_SIDE:
        sizes.append(compute_reduced_size(sizes[-1], 2))
    group = zarr.open_group(zarr.storage.LocalStore(path), mode="w-", zarr_format=3)
    arrays = [
        group.create_array(
            str(level),
            shape=(*counts.values(), height, width),
            dtype=image.dtype,
            chunks=(*[1] * len(counts), min(height, _CHUNK_SIDE), min(width, _CHUNK_SIDE)),
            dimension_names=list(axes.lower()),
            fill_value=0,
            config={"write_empty_chunks": True},
        )
        for level, (width, height) in enumerate(sizes)
    ]

    def write_block(level: int, page: int, box: Box) -> tuple[float, float]:
        """Returns the range of the block's finite values."""
        plane = dict(zip(image.axes, map(int, np.unravel_index(page, image.counts)), strict=True))
        first_channel = plane.get("C", 0) * image.sample_count
        channels = slice(first_channel, first_channel + image.sample_count)
        index = [channels if axis == "C" else plane[axis] for axis in counts]
        if level == 0:
            pixels = image.read(box, page)
        else:
            source_slices = get_box_slices((2 * box[0], 2 * box[1], 2 * box[2], 2 * box[3]))
            pixels = reduce_pixels(
                np.moveaxis(np.asarray(arrays[level - 1][*index, *source_slices]), 0, -1), 2, labels=labels
            )
        arrays[level][*index, *get_box_slices(box)] = np.moveaxis(pixels, -1, 0)
        finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
        return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)

    low = high = 0.0
    with ThreadPoolExecutor(min(thread_count, _MAX_CONCURRENT_BLOCKS)) as pool:
        for level, size in enumerate(sizes):
            blocks = product(range(image.page_count), iterate_blocks((0, 0, *size), *BLOCK))
            for batch in batched(blocks, _TASKS_PER_BATCH):
                for block_low, block_high in pool.map(partial(write_block, level), *zip(*batch, strict=True)):
                    low, high = min(low, block_low), max(high, block_high)
    group.attrs["ome"] = {
        "version": "0.5",
        "multiscales": [_build_multiscale(image, axes, len(sizes))],
        "omero": {"channels": _build_channels(image, low, high)},
    }


def _build_multiscale(image: Image, axes: str, level_count: int) -> dict[str, Any]:
    steps, origin = _get_steps(image), {}
    if (grid := image.volume_grid) and grid.unit == "um":
        origin = dict(zip("XYZ", grid.origin, strict=True))
    datasets = []
    for level in range(level_count):
        scale, translation = [], []
        for axis in axes:
            step, factor = steps.get(axis, 1.0), 2**level if axis in "YX" else 1
            scale.append(step * factor)
            translation.append(origin.get(axis, 0.0) + step * (factor - 1) / 2)
        transformations = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    units = {axis: {"unit": "second" if axis == "T" else "micrometer"} for axis in steps}
    return {
        "name": "image",
        "axes": [{"name": axis.lower(), "type": _AXIS_TYPES[axis], **units.get(axis, {})} for axis in axes],
        "datasets": datasets,
    }


def _get_steps(image: Image) -> dict[str, float]:
    """Micrometres or seconds along each axis for which they are known."""
    steps, stack_steps = dict(zip("XY", image.grid.pixel_size or (), strict=False)), image.metadata.stack_steps
    for axis, key, units, default in (("Z", "PhysicalSizeZ", MICROMETRES, "µm"), ("T", "TimeIncrement", _SECONDS, "s")):
        steps[axis] = float(stack_steps.get(key, 0)) * units.get(stack_steps.get(f"{key}Unit", default), 0)
    if (grid := image.volume_grid) and grid.unit:
        steps["Z"] = grid.spacing[2] * MICROMETRES[grid.unit]
    return {axis: step for axis, step in steps.items() if step > 0}


def _build_channels(image: Image, low: float, high: float) -> list[dict[str, Any]]:
    colours = dict(enumerate(image.metadata.channel_colours))
    channels = []
    for index, name in enumerate(get_channel_names(image)):
        colour = colours.get(index)
        text = _RGB_COLOURS.get(name, "FFFFFF") if colour is None else f"{colour >> 8 & 0xFFFFFF:06X}"
        window = {"min": low, "max": high, "start": low, "end": high}
        channels.append({"color": text, "window": window, "active": True, **({"label": name} if name else {})})
    return channels
