"""The smooth modes that a trained velocity field is a sum of, and the prior that keeps it smooth.

They are the vibration modes of a beam with free ends: close to orthonormal, free at the image's edge, and ordered
by how much they bend. The prior on bending is then one number for each mode.
"""

from functools import cache

import numpy as np

_NOISE_FROM = 0.42
_BAND = 0.36
"""In octaves."""


def compute_wavenumbers(modes: int) -> np.ndarray:
    """In radians over the unit interval. The first two modes, a constant and a slope, do not bend."""
    return np.concatenate([[0, 0], (np.arange(1, modes - 1) + 0.5) * np.pi])


@cache
def compute_basis(cells: int, pitch: int, modes: int) -> np.ndarray:
    """Each mode at the corners and at the centres of `cells` equal cells, as (2, pitch, modes), padded with zeros."""
    values = np.zeros((2, pitch, modes), np.float32)
    beta, sign = compute_wavenumbers(modes)[2:], (-1.0) ** np.arange(modes - 2)
    for plane, nodes in zip(values, (np.arange(cells + 1), np.arange(cells) + 0.5), strict=True):
        x = nodes[:, None] / cells
        bending = np.cos(beta * x) - np.sin(beta * x) + np.exp(-beta * x) + sign * np.exp(beta * (x - 1))
        plane[: len(x)] = np.hstack([np.ones_like(x), np.sqrt(3) * (2 * x - 1), bending])
    values[..., cells + 1 :] = 0
    return values


def compute_frequencies(modes: int, half_width: float, half_height: float) -> np.ndarray:
    """Each (y, x) mode's wavenumber in a job's coordinates, for a window of the given half sides."""
    along = compute_wavenumbers(modes)
    along[1] = np.pi / 2
    return np.hypot(along[:, None] / (2 * half_height), along / (2 * half_width))


def fit_prior(
    frequencies: np.ndarray, amplitudes: np.ndarray, curvature: float, precisions: np.ndarray, trained: np.ndarray
) -> np.ndarray:
    """The precisions that a trained field supports: loose where it has power above the noise, tight where not.

    Undoing the old prior's shrinkage gives each mode's raw power. Noise has the same power in all modes and is
    nearly all there is in the finest, so each band's signal is the rest, and a Wiener filter gives its precision.
    """
    power = (amplitudes**2).mean(axis=0) * (1 + precisions / curvature) ** 2
    fine = trained & (frequencies > _NOISE_FROM * frequencies[trained].max())
    noise = max(float(power[fine].mean()), 1e-30)
    octaves = np.log2(np.maximum(frequencies, 1))
    centres = np.linspace(0, octaves.max(), 16)
    weights = np.exp(-0.5 * ((octaves[trained] - centres[:, None]) / _BAND) ** 2) + 1e-12
    bands = (weights * power[trained]).sum(axis=1) / weights.sum(axis=1)
    signal = np.exp(np.interp(octaves, centres, np.log(bands + 1e-30))) - noise
    return np.clip(curvature * noise / np.maximum(signal, 1e-3 * noise), 0.02 * precisions, 1e3 * precisions)
