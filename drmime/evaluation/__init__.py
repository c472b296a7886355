"""Score registrations against landmarks, by the protocols of FIRE and ANHIR, and compare methods."""

from drmime.evaluation.comparison import Comparison, compare
from drmime.evaluation.directory import evaluate
from drmime.evaluation.scores import Evaluation, PairScore, score_pair

__all__ = ["Comparison", "Evaluation", "PairScore", "compare", "evaluate", "score_pair"]
