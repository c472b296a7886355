"""The average of the aligned frames. No frame is matched with an average that holds it: its own noise would pin it."""

from collections.abc import Iterable

import numpy as np

FOLD_COUNT = 8
_MIN_COVERAGE = 0.15
"""The fraction of the averaged frames that must cover a pixel of the average."""


class FrameAverage:
    """Sums of aligned frames, in `FOLD_COUNT` folds that can be left out."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._sums, self._counts = np.zeros((2, FOLD_COUNT, *shape), np.float32)
        self.folds: dict[int, int] = {}
        """By the index of each frame that was added."""

    @property
    def fold_count(self) -> int:
        return min(FOLD_COUNT, len(self.folds))

    def add_frame(self, index: int, warped: np.ndarray) -> None:
        fold = self.folds[index] = len(self.folds) % FOLD_COUNT
        present = ~np.isnan(warped)
        np.add(self._sums[fold], warped, out=self._sums[fold], where=present)
        self._counts[fold] += present

    def compute_mean(self, excluded_folds: Iterable[int] = ()) -> np.ndarray:
        folds = sorted(set(range(self.fold_count)).difference(excluded_folds))
        total, counts = (sum(planes[fold] for fold in folds) for planes in (self._sums, self._counts))
        return np.where(counts > _MIN_COVERAGE * np.max(counts), total / np.maximum(counts, 1), np.nan)
