"""What the registration of one pair returns."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from drmime.geometry.composite import AnyMapping
from drmime.transforms.quality import QualityMap
from drmime.transforms.verdict import Verdict

MIN_CONFIDENCE = 0.5
"""The verdict is `ok` from this probability on."""
_REJECTED_CONFIDENCE = 0.25


@dataclass(frozen=True)
class Alignment:
    mapping: AnyMapping
    verdict: Verdict
    reason: str
    """Given for either verdict."""
    evidence: dict[str, float]
    """The finite figures behind the verdict. `confidence` is the probability that the mapping is right."""
    history: np.ndarray = field(default_factory=lambda: np.zeros((0, 1)))
    """(iterations, levels): the mutual information bound in nats, finest level first; NaN where not sampled."""
    quality: QualityMap | None = None

    @property
    def is_ok(self) -> bool:
        return self.verdict == Verdict.OK

    def mark_unreliable(self, reason: str) -> Self:
        """For direct evidence against the mapping, which overrides the fitted probability."""
        evidence = self.evidence | {"confidence": min(self.evidence["confidence"], _REJECTED_CONFIDENCE)}
        return replace(self, verdict=Verdict.UNRELIABLE, reason=reason, evidence=evidence)
