"""Converts pixels of any type and channel count to small 8-bit images for a browser."""

import base64
import colorsys
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from drmime.backends import select_backend
from drmime.io.reduction import reduce_pixels
from drmime.preprocessing.source import ImageRegion
from drmime.resampling.interpolation import Positions, resample_pixels

_SAMPLE_SIDE = 128
_WINDOW_PERCENTILES = (0.1, 99.9)  # Excludes hot pixels.
_MIN_PEAK_VALUE = 128


@dataclass(frozen=True)
class DisplayImage:
    """An 8-bit image region. `step` and `origin` have the same meaning as in `ImageRegion`."""

    image: Image.Image
    """Grey or RGB."""
    valid: Image.Image
    """255 where there are pixels, 0 where they are missing."""
    step: np.ndarray
    origin: np.ndarray

    @classmethod
    def from_region(cls, region: ImageRegion, step: float) -> "DisplayImage":
        """Convert `region` at a spacing of `step` full-size pixels, or the nearest that its resolution allows."""
        factor = 1 if _is_displayable(region.pixels) else max(1, int(step / max(region.step)))
        image, valid = _convert_to_8_bit(reduce_pixels(region.pixels, factor))
        extent = np.multiply(image.size, region.step) * factor
        width, height = np.clip(np.rint(extent / step), 1, image.size).astype(int).tolist()
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1.0)
        valid = valid.resize((width, height), Image.Resampling.NEAREST)
        return cls(image, valid, extent / image.size, np.array(region.origin))

    def to_full_size(self, points: np.ndarray) -> np.ndarray:
        return self.origin + (points + 0.5) * self.step - 0.5

    def resample_onto(self, lattice: np.ndarray, spacing: int, target: "DisplayImage") -> "DisplayImage":
        """Resample onto the grid of `target`. `lattice` has the source position of every `spacing`-th pixel."""
        pixels = np.asarray(
            Image.merge("RGBA" if self.image.mode == "RGB" else "LA", [*self.image.split(), self.valid])
        )
        backend, xy = select_backend("cpu", threads=1), (lattice - self.origin + 0.5) / self.step - 0.5
        positions = Positions.upload(backend, _interpolate_lattice(xy, spacing, target.image.size))
        warped = np.empty((target.image.height, target.image.width, pixels.shape[2]), np.uint8)
        resample_pixels(pixels, positions, warped, fill=[0], backend=backend)
        layers = Image.fromarray(warped)
        return DisplayImage(layers.convert(self.image.mode), layers.getchannel("A"), target.step, target.origin)


def _interpolate_lattice(lattice: np.ndarray, spacing: int, size: tuple[int, int]) -> np.ndarray:
    """(rows, columns, 2) values, interpolated from those of every `spacing`-th pixel."""
    values, parts = lattice.astype(np.float32).transpose(1, 2, 0), np.arange(spacing, dtype=np.float32)
    for count in size:
        values = np.ascontiguousarray(values)[:, np.newaxis]
        steps = np.diff(values, axis=0, append=values[-1:]) / np.float32(spacing)
        dense = steps * parts[:, np.newaxis, np.newaxis]
        dense += values
        values = dense.reshape(-1, *dense.shape[2:])[:count].T
    return values.transpose(2, 0, 1)


def encode_image(image: Image.Image, kind: str) -> bytes:
    """The bytes of a "jpeg" or "png" file, with no metadata."""
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=80)
    return buffer.getvalue()


def encode_data_uri(image: Image.Image, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encode_image(image, kind)).decode()}"


def subsample_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return a strided sample that is sufficient for statistics."""
    stride = max(1, min(pixels.shape[:2]) // _SAMPLE_SIDE)
    return pixels[::stride, ::stride]


def _convert_to_8_bit(pixels: np.ndarray) -> tuple[Image.Image, Image.Image]:
    """Return the image and its valid mask. Unless it is displayable, each channel is stretched and coloured."""
    channels = pixels.shape[2]
    if _is_displayable(pixels):
        return Image.fromarray(pixels if channels == 3 else pixels[..., 0]), Image.new("L", (1, 1), 255)

    colours = _get_channel_colours(channels)
    bands = np.zeros((colours.shape[1], *pixels.shape[:2]), np.float32)
    valid = np.zeros(pixels.shape[:2], bool)
    for plane, colour in zip(np.moveaxis(pixels, 2, 0), colours, strict=True):
        valid |= np.isfinite(plane)
        stretched = _stretch_contrast(plane)
        for band in np.flatnonzero(colour):
            bands[band] += colour[band] * stretched
    images = [Image.fromarray((255 * band).astype(np.uint8)) for band in map(_stretch_contrast, bands)]
    return Image.merge("L" if channels == 1 else "RGB", images), Image.fromarray(valid).convert("L")


def _is_displayable(pixels: np.ndarray) -> bool:
    """Whether this is 8-bit grey or RGB that is bright enough to see."""
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        return False
    return bool(100 * np.mean(subsample_pixels(pixels) < _MIN_PEAK_VALUE) < _WINDOW_PERCENTILES[1])


def _get_channel_colours(channels: int) -> np.ndarray:
    """White for one channel, orange and azure for two, and hues around the wheel from red for more."""
    if channels == 1:
        return np.ones((1, 1), np.float32)
    first = 1 / 12 if channels == 2 else 0
    return np.array([colorsys.hsv_to_rgb(first + i / channels, 1, 1) for i in range(channels)], np.float32)


def _stretch_contrast(plane: np.ndarray) -> np.ndarray:
    """Scale to [0, 1], with 0 for missing values."""
    low, high = compute_window(plane)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = ((plane - np.float64(low)) / (high - low or 1)).astype(np.float32)
    return np.fmin(np.fmax(scaled, 0), 1)


def compute_window(pixels: np.ndarray) -> tuple[float, float]:
    """Return the display range: the values shown as black and as white."""
    sample = subsample_pixels(pixels)
    sample = sample[np.isfinite(sample)].astype(np.float64)
    if not sample.size:
        return 0.0, 0.0
    low, high = np.percentile(sample, _WINDOW_PERCENTILES)
    return (low, high) if low < high else (low, float(np.fmax.reduce(pixels, axis=None)))
