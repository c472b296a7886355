"""Find torn or folded sections: a large connected area fails to match, where it does between the neighbours."""

import numpy as np
from scipy import ndimage

from drmime.registration.alignment import Alignment
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.verdict import Verdict

Fractions = dict[int, dict[tuple[int, int], float]]
"""For each section, the failed fraction of each of its pairs."""

_WINDOWS_PER_SIDE = 4
_MIN_EXCESS_FRACTION = 0.15
_BASELINE_RADIUS = 4
"""A section is compared with the pairs of the other sections within this index difference."""


def find_damaged_sections(alignments: dict[tuple[int, int], Alignment]) -> set[int]:
    """The indices of the damaged sections, among those that have a reliable pair in `alignments`."""
    matched = {index for pair, alignment in alignments.items() if alignment.verdict == Verdict.OK for index in pair}
    fractions: Fractions = {index: {} for index in matched}
    for pair, alignment in alignments.items():
        if alignment.quality is not None and matched.issuperset(pair):
            fractions[pair[0]][pair] = fractions[pair[1]][pair] = _measure_failure(alignment.quality)
    # A damaged section's pairs also count against its neighbours, so each is judged without those found before it.
    damaged: set[int] = set()
    for index in sorted(matched, key=lambda index: -_measure_excess(index, fractions, set())):
        if _measure_excess(index, fractions, damaged) > _MIN_EXCESS_FRACTION:
            damaged.add(index)
    return damaged


def _measure_excess(index: int, fractions: Fractions, excluded: set[int]) -> float:
    """The median, over the pairs of section `index`, of the failed fraction minus that of nearby pairs."""
    nearby = (fractions.get(other, {}) for other in range(index - _BASELINE_RADIUS, index + _BASELINE_RADIUS + 1))
    values = {pair: value for pairs in nearby for pair, value in pairs.items() if excluded.isdisjoint(pair)}
    others = {pair: value for pair, value in values.items() if index not in pair}
    own = values.keys() - others.keys()
    # One failing pair does not tell which of its two sections is damaged.
    if len(own) < 2 or not others:
        return 0.0
    excesses = []
    for first, second in own:
        # Sections further apart match less well, so the baseline has the same gap where there is one.
        same_gap = [value for pair, value in others.items() if pair[1] - pair[0] == second - first]
        excesses.append(values[first, second] - np.median(same_gap or list(others.values())))
    return float(min(np.median(excesses), sorted(excesses)[-2]))


def _measure_failure(quality: QualityMap) -> float:
    """The fraction of the content around which more cells failed than were verified."""
    labels = quality.labels
    votes = (labels == Quality.FAILED).astype(np.float64) - (labels == Quality.VERIFIED)
    majority = ndimage.uniform_filter(votes, np.maximum(np.array(labels.shape) // _WINDOWS_PER_SIDE, 1)) > 0
    has_content = labels != Quality.NO_CONTENT
    return float((majority & has_content).sum() / max(has_content.sum(), 1))
