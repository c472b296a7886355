"""A frame's verdict, from how its local contrast agrees with the template's, block by block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drmime.transforms.quality import Quality

_MIN_SIGNIFICANCE = 5.0
"""Of the part of the match that the best other translation does not reach."""
_MIN_GAIN = 0.4
_MIN_TYPICAL_GAIN = 0.7
_MIN_OVERLAP = 0.1
_MAX_AMBIGUITY = 0.9
_MAX_FAILED_FRACTION = 0.25
_MAX_UNCERTAINTY = 1.0
_REGIONS_PER_SIDE = 4
_FAILED_GAIN = 0.5
"""A region fails if its gain is significantly below this fraction of the upper quartile of all regions' gains."""
_MAX_CELLS_PER_SIDE = 8
_MIN_CELL_SIDE = 3
"""Of the quality map, in blocks."""
_MIN_CELL_SIGNIFICANCE = 2.5


class Evidence(NamedTuple):
    significance: float
    """The gain on the level that was fitted last, in its standard errors."""
    gain: float
    """The agreement with the template over that of a typical frame, on the level where it is highest."""
    overlap: float
    """The fraction of the template's content that the frame covers."""
    ambiguity: float
    failed_fraction: float
    """Of the covered content."""
    uncertainty: float
    """The posterior's root mean square error where there is content, in pixels of the plane."""

    def _compute_margins(self) -> dict[str, float]:
        """For each reason to distrust a frame, a ratio that is below 1 where it applies. The first four
        decide `is_located`."""
        lead = max(1 - self.ambiguity, 0)
        return {
            "it matches the template no better than chance": self.significance * lead / _MIN_SIGNIFICANCE,
            "it shows little of the template's content": (max(self.gain, 0) / _MIN_GAIN) ** 2,
            "it hardly overlaps the template": self.overlap / _MIN_OVERLAP,
            "another translation matches about as well": lead / (1 - _MAX_AMBIGUITY),
            "only part of it matches the template": _MAX_FAILED_FRACTION / max(self.failed_fraction, 1e-9),
            "it is too noisy to locate within a pixel": _MAX_UNCERTAINTY / max(self.uncertainty, 1e-9),
        }

    @property
    def is_located(self) -> bool:
        """Whether the frame certainly shows the template, so that it may be averaged into the next."""
        return all(margin >= 1 for margin in list(self._compute_margins().values())[:4])

    @property
    def is_plausible(self) -> bool:
        """Whether the frame's own motion is a better estimate than its neighbours'. That of a very dim frame is,
        even if it is not located, when its gain is higher than chance gives a foreign frame."""
        is_typical = self.gain >= _MIN_TYPICAL_GAIN and self.significance >= _MIN_SIGNIFICANCE
        return self.is_located or (is_typical and self.ambiguity <= _MAX_AMBIGUITY and self.overlap >= _MIN_OVERLAP)

    @property
    def reason(self) -> str:
        """Empty for a frame that can be trusted."""
        return next((reason for reason, margin in self._compute_margins().items() if not margin >= 1), "")

    @property
    def confidence(self) -> float:
        """0.5 at the nearest limit."""
        margin = max(0.0, min(self._compute_margins().values()))
        return margin**2 / (1 + margin**2)


def _estimate_gains(products: np.ndarray, expected: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each frame and each label in `regions`: the least-squares slope of its blocks' `products` on a typical
    frame's, the slope's jackknife standard error, and the sum of `expected`."""
    labels = (np.arange(len(products))[:, None] * (regions.max() + 1) + regions.ravel()).ravel()
    products, expected, shape = products.ravel(), expected.ravel(), (len(products), -1)
    totals = np.maximum(np.bincount(labels, expected**2), 1e-9)
    gains, leverages = np.bincount(labels, products * expected) / totals, expected**2 / totals[labels]
    residuals = (products - gains[labels] * expected) / np.maximum(1 - leverages, 1e-3)
    errors = np.maximum(np.sqrt(np.bincount(labels, leverages * residuals**2) / totals), 1e-9)
    return gains.reshape(shape), errors.reshape(shape), np.bincount(labels, expected).reshape(shape)


def _label_regions(shape: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """Divide (rows, columns) blocks into `counts` regions along each axis."""
    rows, columns = (np.arange(length) * count // length for length, count in zip(shape, counts, strict=True))
    return rows[:, None] * counts[1] + columns


def estimate_gains(products: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gain of each whole frame and its standard error, from (frames, rows, columns) blocks."""
    gains, errors, _ = _estimate_gains(products, expected, np.zeros(products.shape[1:], int))
    return gains[:, 0], errors[:, 0]


def judge_regions(products: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the regions that match far less than their frame's better regions, from (frames, rows, columns) blocks.

    Returns each frame's fraction of content in those, and (frames, rows, columns) `Quality` labels of finer regions.
    """
    frames, shape = np.arange(len(products))[:, None], np.array(products.shape[1:])
    regions = _label_regions(shape.tolist(), np.minimum(shape, _REGIONS_PER_SIDE).tolist())
    gains, errors, weights = _estimate_gains(products, expected, regions)
    order = gains.argsort(axis=1)
    cumulative = weights[frames, order].cumsum(axis=1)
    quartiles = (cumulative >= 0.75 * cumulative[:, -1:]).argmax(axis=1, keepdims=True)
    limits, totals = _FAILED_GAIN * gains[frames, order[frames, quartiles]], cumulative[:, -1]
    fractions = np.where(totals > 0, (weights * (gains + errors < limits)).sum(axis=1) / totals.clip(1e-30), 1.0)

    counts = np.clip(shape // _MIN_CELL_SIDE, 1, _MAX_CELLS_PER_SIDE).tolist()
    gains, errors, weights = _estimate_gains(products, expected, _label_regions(shape.tolist(), counts))
    is_verified = gains > np.maximum(limits, _MIN_CELL_SIGNIFICANCE * errors)
    labels = np.where(is_verified, Quality.VERIFIED, Quality.FAILED * ((gains + errors < limits) & (weights > 0)))
    return fractions, labels.astype(np.uint8).reshape(-1, *counts)
