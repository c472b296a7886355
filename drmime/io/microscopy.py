"""Builds an image from the fields that microscopy formats share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.image import Image, Level, PixelMetadata, validate_lengths


def create_image(
    path: Path,
    dtype: np.dtype,
    sample_count: int,
    levels: Sequence[Level],
    stack: Sequence[tuple[str, int]],
    steps: Mapping[str, float],
    channel_names: Sequence[str] = (),
    channel_colours: Sequence[int | None] = (),
) -> Image:
    """`stack` has the name and length of each page axis, outermost first. Three or four samples are colour.

    `steps` has micrometres along X, Y and Z and seconds along T, where the file states them.
    """
    if dtype.kind not in "buif":
        raise DrmimeError(f"{path}: contains {dtype} values; only real numbers can be registered")
    # I is reserved for the index of a scene.
    stack = [(axis if _is_letter(axis) and axis != "I" else "Q", count) for axis, count in stack if count > 1]
    counts, size = dict(stack), levels[0].size
    pixel_size = validate_lengths(steps.get("X", 0), steps.get("Y", 0))
    stack_steps = {
        key: repr(float(steps[axis]))
        for axis, key in (("Z", "PhysicalSizeZ"), ("T", "TimeIncrement"))
        if axis in counts and 0 < steps.get(axis, 0) < np.inf
    }
    volume_grid = None
    if pixel_size and "PhysicalSizeZ" in stack_steps:
        volume_grid = ImageGrid((*size, counts["Z"])).with_physical_space((*pixel_size, steps["Z"]), unit="um")
    metadata = PixelMetadata("rgb")
    if sample_count == 1:
        channel_count = counts.get("C", 1)
        metadata = PixelMetadata(
            channel_names=tuple(channel_names) if len(channel_names) == channel_count else (),
            channel_colours=tuple(channel_colours) if len(channel_colours) == channel_count else (),
        )
    metadata.stack_steps.update(stack_steps)
    return Image(
        path.name,
        dtype.newbyteorder("="),
        sample_count,
        tuple(levels),
        ImageGrid(size, pixel_size, pyramid=tuple(level.size for level in levels[1:])),
        metadata,
        axes="".join(axis for axis, _ in stack),
        counts=tuple(count for _, count in stack),
        path=path,
        volume_grid=volume_grid,
    )


def parse_hex_colour(text: object) -> int | None:
    """Pack `RRGGBB` or `#AARRGGBB` as OME does; None for any other value."""
    try:
        return int.from_bytes(bytes.fromhex(text[-6:] + "ff"), signed=True) if isinstance(text, str) and text else None
    except ValueError:
        return None


def _is_letter(axis: str) -> bool:
    return len(axis) == 1 and "A" <= axis <= "Z"
