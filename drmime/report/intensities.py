"""Intensity curves that minimise the difference between two images, so that only misalignment remains."""

import numpy as np

GREY_LEVELS = np.linspace(0, 255, 52)
"""The grey levels at which a curve is sampled. Its values are in [0, 1]."""

_QUANTILES = np.linspace(0.005, 0.995, 100)
_MIN_RANGE = 48  # In grey levels. Stretching a smaller range would mainly amplify noise.
_MAX_RESIDUAL_VARIANCE = 0.25
_MIN_REVERSAL_RATIO = 0.3


def fit_intensity_curves(
    fixed: np.ndarray, moving: np.ndarray, global_correlation: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit both curves to paired samples. `global_correlation` is a prior for contrast reversal."""
    if min(np.ptp(fixed), np.ptp(moving)) == 0:
        return GREY_LEVELS / 255, GREY_LEVELS / 255
    if (as_moving := _fit_non_monotonic_curve(fixed, moving)) is not None:
        return _normalize_levels(as_moving, moving), _normalize_levels(GREY_LEVELS, moving)
    if (as_fixed := _fit_non_monotonic_curve(moving, fixed)) is not None:
        return _normalize_levels(GREY_LEVELS, fixed), _normalize_levels(as_fixed, fixed)
    # Match the moving histogram to the fixed one.
    target_quantiles = _compute_quantiles(fixed)[
        :: -1 if compute_correlation(fixed, moving) + global_correlation / 2 < 0 else 1
    ]
    return _normalize_levels(GREY_LEVELS, fixed), _normalize_levels(
        _fit_mean_curve(_compute_quantiles(moving), target_quantiles), fixed
    )


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.mean((first - first.mean()) * (second - second.mean())) / (first.std() * second.std() or 1))


def _fit_non_monotonic_curve(predictor: np.ndarray, response: np.ndarray) -> np.ndarray | None:
    """Regress `response` on `predictor`. Return None unless the curve is clearly non-monotonic and fits well.

    Any other regression curve would only suppress the structures in which the two images differ.
    """
    curve = _fit_mean_curve(np.rint(predictor / GREY_LEVELS[1]) * GREY_LEVELS[1], response)
    residual_variance = np.var(response - np.interp(predictor, GREY_LEVELS, curve)) / response.var()
    steps = np.diff(np.interp(_compute_quantiles(predictor)[5::10], GREY_LEVELS, curve))
    increase, decrease = steps.clip(min=0).sum(), -steps.clip(max=0).sum()
    return (
        curve
        if residual_variance < _MAX_RESIDUAL_VARIANCE
        and min(increase, decrease) > _MIN_REVERSAL_RATIO * max(increase, decrease)
        else None
    )


def _fit_mean_curve(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Interpolate through the mean `y` of each distinct `x`."""
    distinct, group = np.unique(x, return_inverse=True)
    return np.interp(GREY_LEVELS, distinct, np.bincount(group, y) / np.bincount(group))


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[(_QUANTILES * values.size).astype(int)]


def _normalize_levels(greys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`greys` on a scale on which `values` run from 0 to 1."""
    low, high = _compute_quantiles(values)[[0, -1]]
    return np.clip(0.5 + (greys - (low + high) / 2) / max(high - low, _MIN_RANGE), 0, 1)
