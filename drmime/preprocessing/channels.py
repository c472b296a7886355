"""Reads the selected channels of one plane as intensities, with their validity."""

from collections.abc import Sequence

import numpy as np

from drmime.geometry.box import Box
from drmime.io.image import Image, Level
from drmime.io.reduction import replace_with_nan
from drmime.io.selection import get_channel_names


def get_channel_labels(image: Image, channels: Sequence[int]) -> list[str]:
    """Return the name of each of `channels`, or its index where it has no name."""
    names = get_channel_names(image)
    return [names[channel] or str(channel) for channel in channels]


def has_validity(image: Image, level: Level) -> bool:
    """Whether pixels can be transparent or missing, other than by being NaN."""
    return image.metadata.alpha is not None or image.nodata is not None or level.read_valid is not None


def read_channels(image: Image, level: Level, pages: Sequence[int], channels: Sequence[int], box: Box) -> np.ndarray:
    """Read `channels` of the plane whose page for each index along C is in `pages`, as (rows, columns, channels).

    If `has_validity`, one more channel is 0 where a pixel is transparent or missing.
    """
    metadata, nodata = image.metadata, image.nodata
    sample_count = image.sample_count if metadata.palette is None else 3
    samples_by_page: dict[int, list[int]] = {}
    for channel in channels:
        samples_by_page.setdefault(pages[channel // sample_count], []).append(channel % sample_count)
    parts, masks = [], []
    for page, indices in samples_by_page.items():
        stored = level.read(page, box)
        part = _take_samples(_convert_to_intensities(image, stored), indices)
        if nodata is not None and metadata.colour in ("rgb", "palette"):
            masks.append((stored[..., :3] != nodata).any(axis=2))
        elif nodata is not None:
            # The sentinel may lie far outside the data's range, so no average may include it.
            part = replace_with_nan(_take_samples(stored, indices), nodata)
            masks.append(~np.isnan(part).all(axis=2))
        if level.read_valid is not None:
            masks.append(level.read_valid(page, box))
        parts.append(part)
    if has_validity(image, level):
        validity = np.ones_like(part[..., 0]) if metadata.alpha is None else stored[..., metadata.alpha]
        parts.append((validity * np.logical_and.reduce(masks) if masks else validity)[..., np.newaxis])
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def _convert_to_intensities(image: Image, stored: np.ndarray) -> np.ndarray:
    if (palette := image.metadata.palette) is not None:
        return np.take((palette >> 8).astype(np.uint8), stored[..., 0], axis=0, mode="clip")
    return stored * np.uint8(255) if stored.dtype == bool and image.path else stored


def _take_samples(pixels: np.ndarray, samples: list[int]) -> np.ndarray:
    """Select `samples`; consecutive indices give a view instead of a copy."""
    if samples == list(range(samples[0], samples[-1] + 1)):
        return pixels[..., samples[0] : samples[-1] + 1]
    return pixels[..., samples]
