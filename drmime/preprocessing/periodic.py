"""Remove a periodic pattern that two images share in frequency and phase, such as tile shading or interference."""

import numpy as np

from drmime.preprocessing.filters import average_box

_MIN_PEAK_RATIO = 5.0
"""A spectral peak's amplitude over that of its neighbours. Noise alone stays under 4."""
_PEAK_RADIUS = 6
_OBLIQUE_OFFSETS = np.array([(y, x) for y in range(1, 9) for x in range(-8, 9) if x and max(y, abs(x)) > 1]).T
_MIN_PEAK_FREQUENCY = 3
"""In periods across the image."""


def has_periodic_pattern(planes: np.ndarray) -> bool:
    """Whether the (2, rows, columns) `planes` share a spectral peak."""
    return any(_find_pattern_bins(np.fft.rfft2(values)) is not None for values in _list_domains(planes))


def remove_periodic_pattern(planes: np.ndarray) -> np.ndarray | None:
    """`planes` without the pattern, or None if they have none.

    Shading multiplies the specimen and interference adds to it, so the pattern is removed from the values or from their
    logarithms, whichever leaves less in common.
    """
    candidates = []
    for values in _list_domains(planes):
        spectra = np.fft.rfft2(values)
        if (bins := _find_pattern_bins(spectra)) is not None:
            filtered = np.fft.irfft2(np.where(bins, 0, spectra), planes.shape[1:])
            candidates.append(filtered if values is planes else np.exp(filtered))
    return min(candidates, key=_measure_sign_agreement, default=None)


def _list_domains(planes: np.ndarray) -> list[np.ndarray]:
    return [planes, np.log(planes)] if planes.min() > 0 else [planes]


def _measure_sign_agreement(planes: np.ndarray) -> float:
    return float(np.sign(average_box(planes, 1) - average_box(planes, 8)).prod(axis=0).mean())


def _find_pattern_bins(spectra: np.ndarray) -> np.ndarray | None:
    """Booleans over the two half spectra: the shared peaks, and what leaks from them."""
    shared, different = np.abs(spectra[0] + spectra[1]), np.abs(spectra[0] - spectra[1])
    # What differs between the images is the specimen and the noise, so that sets the level which a peak must exceed.
    level, (rows, columns) = average_box(different, _PEAK_RADIUS), shared.shape
    is_coherent = shared > 2 * different
    is_coherent[np.ix_(range(1 - _MIN_PEAK_FREQUENCY, _MIN_PEAK_FREQUENCY), range(_MIN_PEAK_FREQUENCY))] = False
    y, x = np.nonzero(is_coherent & (shared > _MIN_PEAK_RATIO * np.maximum(level, average_box(shared, _PEAK_RADIUS))))
    # A straight edge gives a ridge, not a peak.
    offsets = np.arange(-_PEAK_RADIUS, _PEAK_RADIUS + 1)[:, None]
    ridges = shared[y, np.abs(x + offsets).clip(max=columns - 1)], shared[(y + offsets) % rows, x]
    is_peak = shared[y, x] > _MIN_PEAK_RATIO * np.median(ridges, axis=1).max(axis=0)
    # So do stripes at any other angle, on both sides of the peak.
    dy, dx = _OBLIQUE_OFFSETS[:, :, None]
    opposite = [shared[(y + sign * dy) % rows, np.abs(x + sign * dx).clip(max=columns - 1)] for sign in (-1, 1)]
    is_peak &= shared[y, x] > _MIN_PEAK_RATIO * np.min(opposite, axis=0).max(axis=0)
    if not is_peak.any():
        return None
    # A period that does not divide the side leaks along the peak's row and column, where its harmonics lie too.
    bins = np.zeros(shared.shape, bool)
    bins[y[is_peak]] = bins[:, x[is_peak]] = True
    return is_coherent & (
        bins & (shared > level) | (shared > _MIN_PEAK_RATIO * level) & (shared > average_box(shared, _PEAK_RADIUS) * 3)
    )
