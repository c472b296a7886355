"""Paired t-tests between two methods."""

import math
from dataclasses import dataclass

import numpy as np

from drmime.errors import DrmimeError
from drmime.evaluation.scores import Evaluation, PairScore

MEASURES = ("naed", "mean_px", "median_rtre", "dice")


@dataclass(frozen=True)
class Comparison:
    """A two-sided paired t-test. `t` and `p` are None where the differences do not vary, as for a single pair."""

    first: str
    second: str
    measure: str
    pairs: int
    unpaired: int
    """Pairs that only one of the two has."""
    mean_difference: float
    """First minus second: negative where the first is better, except for Dice."""
    t: float | None
    p: float | None


def compare(first: Evaluation, second: Evaluation, measure: str = "naed") -> Comparison:
    """Compare two methods by a two-sided paired t-test over the pairs that have the same name in both.

    Parameters
    ----------
    first, second : Evaluation
    measure : {"naed", "mean_px", "median_rtre", "dice"}
        The field of `PairScore` to test, or the overlap of labels.

    Returns
    -------
    Comparison
        `mean_difference` is first minus second, in the unit of `measure`.

    Raises
    ------
    DrmimeError
        If there is no common pair, or a common pair has different landmarks.

    Examples
    --------
    >>> compare(evaluate("results"), evaluate("rigid-results"), "mean_px").p
    """
    from scipy.stats import ttest_1samp

    if measure not in MEASURES:
        raise DrmimeError(f"`measure=` cannot be {measure!r}; choose from {', '.join(MEASURES)}")
    first_values, second_values = (get_measure_values(each, measure) for each in (first, second))
    common_names = [name for name in first_values if name in second_values]
    if not common_names:
        raise DrmimeError(f"{first.label} and {second.label} cannot be compared: they have no pair in common")
    second_scores = {score.name: score for score in second.scores}
    for score in first.scores if measure != "dice" else ():
        if score.name in second_scores and not _have_same_landmarks(score, second_scores[score.name]):
            raise DrmimeError(
                f"{first.label} and {second.label} cannot be compared: {score.name} has different landmarks"
            )

    differences = np.array([first_values[name] - second_values[name] for name in common_names])
    count, mean = len(differences), float(differences.mean())
    t = p = None
    if np.ptp(differences) > 0:
        t, p = map(float, ttest_1samp(differences, 0))
    unpaired = len(first_values) + len(second_values) - 2 * count
    return Comparison(first.label, second.label, measure, count, unpaired, mean, t, p)


def get_measure_values(evaluation: Evaluation, measure: str) -> dict[str, float]:
    """Return `measure` by pair name."""
    if measure == "dice":
        return evaluation.dice
    return {score.name: getattr(score, measure) for score in evaluation.scores}


def _have_same_landmarks(first_score: PairScore, second_score: PairScore) -> bool:
    """Compare with a tolerance, because two files may round the same points differently."""
    return first_score.landmarks == second_score.landmarks and math.isclose(
        first_score.before_px, second_score.before_px, abs_tol=0.1
    )
