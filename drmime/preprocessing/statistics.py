"""Statistics of a sparse sample of an image's pixels: its mask and its channel weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmime.preprocessing.masks import find_field_of_view
from drmime.preprocessing.source import ImageRegion

_THUMBNAIL_SIDE = 160
_MAX_MASK_SIDE = 1024
_SAMPLE_COUNT = 1024
_MIN_NODATA_MAGNITUDE = 1e38
"""Programs mark missing values with the ends of float32's range, as well as with NaN."""
_MAX_BACKGROUND_RANGE = 0.05
"""In standard deviations of the image."""
_COLOUR_WEIGHTS = np.array([0.2, 0.65, 0.15])


@dataclass(frozen=True)
class ImageStatistics:
    mask: np.ndarray
    """True at valid pixels. It covers the whole region, at any resolution."""
    centre: np.ndarray
    """Each channel's mean."""
    structure: np.ndarray
    """The mixture of channels that shows structure best, with about unit spread."""
    samples: np.ndarray
    """(N, channels) values from inside the mask, less `centre`."""

    @property
    def blank(self) -> bool:
        return not self.structure.any()

    @cached_property
    def has_flat_background(self) -> bool:
        """Whether a fifth of the image has nearly one value."""
        values = np.sort(self.samples @ self.structure)
        fifth = max(1, len(values) // 5)
        return bool((values[fifth:] - values[:-fifth]).min(initial=1) < _MAX_BACKGROUND_RANGE)

    @property
    def principal_components(self) -> np.ndarray:
        """(3, channels): the mixtures that vary most, each with about unit spread."""
        variances, axes = np.linalg.eigh(self.samples.T @ self.samples / max(1, len(self.samples)))
        mixtures = (axes / np.sqrt(np.maximum(variances + 0.03 * variances[-1], 1e-300))).T[::-1][:3]
        return np.pad(mixtures * (not self.blank), ((0, 3 - len(mixtures)), (0, 0)))


def compute_statistics(region: ImageRegion, *, automatic_mask: bool, rim: float = 0.0) -> ImageStatistics:
    pixels = region.pixels
    mask = np.ones((1, 1), bool)
    if automatic_mask:
        thumbnail = resize_nearest(pixels, fit_shape(pixels.shape, _THUMBNAIL_SIDE))
        thumbnail = thumbnail.astype(np.promote_types(pixels.dtype, np.float32))
        mask = find_field_of_view(
            np.where(np.abs(thumbnail) < _MIN_NODATA_MAGNITUDE, thumbnail, 0)
            if pixels.dtype.kind == "f"
            else thumbnail,
            rim,
        )
    if region.mask is not None:
        shape = fit_shape(pixels.shape, _MAX_MASK_SIDE)
        mask = resize_nearest(mask, shape) & resize_nearest(region.mask, shape)

    # Two pairs of neighbours, a short way apart. Structure makes their differences agree, and noise does not.
    values = _sample_pixels(pixels, mask, _SAMPLE_COUNT)
    if not (values != values[:1, :1]).any():
        values = _sample_pixels(pixels, mask, 256 * _SAMPLE_COUNT)  # A few spots on a flat background are easy to miss.
    channels = pixels.shape[2]
    if not values.size:
        return ImageStatistics(mask, np.zeros(channels), np.zeros(channels), np.zeros((0, channels)))
    centre = values[0].mean(axis=0)
    samples = values.reshape(-1, channels) - centre
    first, second = values[2] - values[0], values[3] - values[1]
    agreement = (np.sign(first) * np.sign(second) * np.sqrt(np.abs(first * second))).sum(axis=0)
    reliability = np.clip(agreement / np.maximum(np.abs(first).sum(axis=0), 1e-300), 0.02, 1) ** 2
    spread = np.where(np.ascontiguousarray((samples != samples[0]).T).any(axis=1), samples.std(axis=0), np.inf)
    # Colours share one scale, and green is their sharpest. Other channels each have a scale of their own.
    weights = reliability * (_COLOUR_WEIGHTS * np.isfinite(spread) if channels == 3 else 1 / spread)
    scale = (samples @ weights).std()
    return ImageStatistics(mask, centre, weights / scale if scale > 0 else 0 * weights, samples)


def _sample_pixels(pixels: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    """(4, N, channels) finite values inside the mask: a pixel, its neighbour, and both again a short way off."""
    rows, columns = pixels.shape[:2]
    across, down = np.random.default_rng(0).random((2, count))
    inside = mask[(down * mask.shape[0]).astype(int), (across * mask.shape[1]).astype(int)]
    apart = max(3, max(rows, columns) // 128)
    y = np.minimum((down[inside] * rows).astype(int) + np.array([[0], [1], [apart], [apart + 1]]), rows - 1)
    x = np.minimum((across[inside] * columns).astype(int) + np.array([[0], [0], [apart], [apart]]), columns - 1)
    values = pixels[y, x].astype(np.float64)
    if pixels.dtype.kind != "f":
        return values
    present = np.abs(values) < _MIN_NODATA_MAGNITUDE
    empty = ~present.any(axis=(0, 1))  # A channel that is all missing is merely empty.
    values[..., empty] = 0
    return values[:, (present | empty).all(axis=(0, 2))]


def fit_shape(shape: tuple[int, ...], side: int) -> tuple[int, int]:
    factor = min(1, side / max(shape[:2]))
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resize_nearest(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(image.shape, shape, strict=False)
    )
    return image[rows].take(columns, axis=1)
