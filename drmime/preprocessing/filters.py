"""Box filters. NumPy computes them, since importing `scipy.ndimage` takes as long as a registration."""

import numpy as np


def average_box(values: np.ndarray, radius: int) -> np.ndarray:
    """The mean over a square of `2 * radius + 1` pixels along the last two axes, with the edges repeated."""
    width = 2 * radius + 1
    for _ in range(2):
        sums = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(radius + 1, radius)], "edge").cumsum(
            axis=-1, dtype=float
        )
        values = (sums[..., width:] - sums[..., :-width]).swapaxes(-1, -2)
    return (values / width**2).astype(np.float32)


def dilate_box(mask: np.ndarray, radius: int) -> np.ndarray:
    return average_box(mask, radius) > 0


def erode_box(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate_box(~mask, radius)


def make_gaussian_taps(sigma: float, radius: int) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
    return taps / taps.sum()
