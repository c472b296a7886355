"""Landmark errors of one pair, and their summary over a set."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from drmime.evaluation import fire

MAX_ALIGNED_ERROR = 0.01
"""A pair is aligned if its mean error is below this fraction of the fixed image's diagonal."""

_MAX_OFFSET = 1e9  # In pixels. Replaces the offset of a landmark that was mapped to infinity.


@dataclass(frozen=True)
class PairScore:
    """Distances are in the fixed frame."""

    name: str
    verdict: str
    landmarks: int
    mean_px: float
    max_px: float
    before_px: float
    """The mean distance with no registration."""
    naed: float
    """The mean distance after scaling each axis of the fixed image to [0, 1]."""
    median_rtre: float
    """The median distance over the fixed image's diagonal."""
    robustness: float
    """The fraction of landmarks that are strictly closer than before registration."""
    aligned: bool
    mean_physical: float | None = None
    """The mean distance in the fixed image's physical unit, for a volume or for physical landmarks."""


def score_pair(
    name: str,
    fixed_xy: np.ndarray,
    moving_xy: np.ndarray,
    transformed_xy: np.ndarray,
    fixed_size: tuple[float, ...],
    *,
    verdict: str = "ok",
) -> PairScore:
    """Score one pair from the landmarks that any method transformed.

    Parameters
    ----------
    name : str
        Identifies the pair in `compare`.
    fixed_xy, moving_xy : ndarray, shape (N, dimension)
        Corresponding landmarks as (x, y[, z]), in pixels of their own images.
    transformed_xy : ndarray, shape (N, dimension)
        `moving_xy` mapped into the fixed image. For a pair that failed, pass `moving_xy`.
    fixed_size : tuple of float
        The fixed image's (width, height[, depth]) in pixels.
    verdict : {"ok", "unreliable", "error"}

    Returns
    -------
    PairScore

    Examples
    --------
    >>> xy = np.array([[10.0, 20.0]])
    >>> score_pair("a", xy, xy + 9, xy + [3, 4], (600, 800)).mean_px
    5.0
    """
    offsets = np.nan_to_num(transformed_xy - fixed_xy, nan=_MAX_OFFSET).clip(-_MAX_OFFSET, _MAX_OFFSET)
    after, before = np.linalg.norm(offsets, axis=1), np.linalg.norm(moving_xy - fixed_xy, axis=1)
    diagonal = np.linalg.norm(fixed_size)
    return PairScore(
        name=name,
        verdict=verdict,
        landmarks=len(after),
        mean_px=float(after.mean()),
        max_px=float(after.max()),
        before_px=float(before.mean()),
        naed=float(np.linalg.norm(offsets / fixed_size, axis=1).mean()),
        median_rtre=float(np.median(after) / diagonal),
        robustness=float((after < before).mean()),
        aligned=bool(after.mean() < MAX_ALIGNED_ERROR * diagonal),
    )


@dataclass(frozen=True)
class Evaluation:
    """The scores of one method on a set of pairs.

    Parameters
    ----------
    label : str
        The method's name in tables and comparisons.
    scores : list of PairScore
        At least one, unless `dice` has an entry.
    is_fire : bool
        Add FIRE's success curves to `summary`.
    without_landmarks : tuple of str
        Names of the pairs that could not be scored. FIRE's curves count them as failures.
    notes : tuple of str
        Descriptions of omitted data and of assumptions.
    dice : dict of str to float
        By pair name, the mean Dice overlap of the labels that both of its label images have.
    verdicts : dict of str to str
        By pair name, for the pairs of `dice`.

    Examples
    --------
    >>> Evaluation("other tool", [score_pair("a", fixed_xy, moving_xy, transformed_xy, (600, 800))]).summary()
    """

    label: str
    scores: list[PairScore]
    is_fire: bool = False
    without_landmarks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    dice: dict[str, float] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)

    def get_column(self, measure: str) -> np.ndarray:
        """One field of `PairScore` for every pair."""
        return np.array([getattr(score, measure) for score in self.scores])

    def summary(self) -> dict[str, Any]:
        """Return every metric in built-in types, as printed by `drmime evaluate --json`."""
        verdicts = self.verdicts | {score.name: score.verdict for score in self.scores}
        metrics = {
            "label": self.label,
            "pairs": len(verdicts),
            "without_landmarks": len(self.without_landmarks),
            "failed": list(verdicts.values()).count("error"),
            "unreliable": list(verdicts.values()).count("unreliable"),
        }
        per_pair = {
            score.name: {key: value for key, value in asdict(score).items() if value is not None}
            for score in self.scores
        }
        if self.scores:
            metrics |= self._summarize_landmarks()
        if self.dice:
            metrics |= {"dice": float(np.mean(list(self.dice.values()))), "min_dice": min(self.dice.values())}
        for name, dice in self.dice.items():
            per_pair.setdefault(name, {"name": name, "verdict": verdicts.get(name)})["dice"] = dice
        return metrics | {"notes": list(self.notes), "per_pair": list(per_pair.values())}

    def _summarize_landmarks(self) -> dict[str, Any]:
        errors, naed, rtre = map(self.get_column, ("mean_px", "naed", "median_rtre"))
        metrics: dict[str, Any] = {
            "aligned": int(self.get_column("aligned").sum()),
            "mean_px": float(errors.mean()),
            "median_px": float(np.median(errors)),
            "max_px": float(errors.max()),
            "naed": float(naed.mean()),
            "naed_sd": float(naed.std(ddof=1)) if len(naed) > 1 else None,
            "mean_median_rtre": float(rtre.mean()),
            "median_median_rtre": float(np.median(rtre)),
            "robustness": float(self.get_column("robustness").mean()),
        }
        if all(score.mean_physical is not None for score in self.scores):
            metrics["mean_physical"] = float(self.get_column("mean_physical").mean())
        if self.is_fire:
            unscored = dict.fromkeys(self.without_landmarks, np.inf)
            metrics |= fire.compute_metrics({score.name: score.mean_px for score in self.scores} | unscored)
        return metrics
