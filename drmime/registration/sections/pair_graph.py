"""The pairwise registrations of a stack as a graph: which pairs to register, and which of them agree."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from drmime.registration.alignment import Alignment
from drmime.registration.sections.damage import find_damaged_sections
from drmime.transforms.verdict import Verdict

Pair = tuple[int, int]
"""The fixed and the moving index, in ascending order."""
Cycle = tuple[int, ...]
"""Section indices, each paired with the next, and the last with the first."""
PairRunner = Callable[[Sequence[tuple[int, int]]], list[Alignment]]
"""Registers (fixed index, moving index) pairs, and returns their results in the same order."""

MAX_GAP = 8
"""The largest index difference of a pair."""
_MAX_UNMATCHED_GAP = 3
"""The same for a section that has no reliable pair."""
_TOLERANCE_FACTOR = 6.0
"""The closure error that a cycle may have, over the lower quartile of all triangles' errors."""
_TOLERANCE_RANGE = 0.004, 0.03
"""As fractions of the image diagonal."""
_NEGLIGIBLE_CLOSURE = 0.0005
"""Over the image diagonal. Below it, a joint solution would lose more of the pairs' detail than it gains."""
_CYCLE_SAMPLES_PER_SIDE = 8
_MIN_CYCLE_SAMPLES = 4


@dataclass(frozen=True)
class Consensus:
    """The reliable pairs that agree with one another."""

    accepted: list[Pair]
    groups: list[list[int]]
    """The connected components of `accepted`, each in ascending order."""
    disputed: set[int]
    """Sections whose accepted pair contradicts a rejected pair that has as much support."""

    @property
    def labels(self) -> dict[int, int]:
        """For each section, the first section of its group."""
        return {index: group[0] for group in self.groups for index in group}


class PairGraph:
    """The results of `run_pairs` for images with the given (width, height) `sizes`."""

    def __init__(self, sizes: Sequence[tuple[int, int]], run_pairs: PairRunner) -> None:
        self.sizes, self._run_pairs = sizes, run_pairs
        self.alignments: dict[Pair, Alignment] = {}
        self.damaged: set[int] = set()
        self._get_closure = cache(self._measure_closure)

    def register_neighbours(self, reference: int | None) -> Consensus:
        """Register sections one and two apart, then further apart across each break and at each dispute.

        A damaged section is left out, unless it is the `reference` or the only connection between two groups.
        """
        self._register([*self._list_pairs(1), *self._list_pairs(2)])
        self.damaged = find_damaged_sections(self.alignments)
        excluded = self.damaged - {reference}
        consensus = self._find_consensus(excluded)
        for gap in range(3, MAX_GAP + 1):
            labels = consensus.labels
            unmatched = {group[0] for group in consensus.groups if len(group) == 1 and gap > _MAX_UNMATCHED_GAP}
            if pairs := [
                pair
                for pair in self._list_pairs(gap)
                if unmatched.isdisjoint(pair)
                and excluded.isdisjoint(pair)
                and (labels[pair[0]] != labels[pair[1]] or not consensus.disputed.isdisjoint(pair))
            ]:
                self._register(pairs)
                consensus = self._find_consensus(excluded)
        labels = consensus.labels
        neighbours = list_neighbours(self._list_reliable_pairs(set()))
        if connecting := {i for i in excluded if len({labels[j] for j in neighbours[i] if j not in excluded}) > 1}:
            return self._find_consensus(excluded - connecting)
        return consensus

    def register_triangles(self) -> list[Pair]:
        """Given the pairs of image 0 with all others, add pairs among those where the given ones are inconsistent.

        The two images with the least support are tried first. If their triangle with image 0 closes, nothing more is
        registered. Returns the added pairs that are reliable and contradict no given one, or none in that case.
        """
        by_support = sorted(self.alignments, key=lambda pair: self.alignments[pair].evidence["support"])
        probe = _sort_pair((by_support[0][1], by_support[1][1]))
        self._register([probe])
        if self.alignments[probe].verdict == Verdict.OK and self._get_closure((0, *probe)) <= _NEGLIGIBLE_CLOSURE:
            return []
        self._register([pair for gap in (1, 2) for pair in self._list_pairs(gap) if pair not in self.alignments])
        reliable = self._list_reliable_pairs(set())
        tolerance = self._estimate_tolerance(reliable)
        return [pair for pair in reliable if pair[0] and self._get_closure((0, *pair)) <= tolerance]

    def _find_consensus(self, excluded: set[int]) -> Consensus:
        """Accept pairs in order of the consistent cycles through them, unless they contradict those accepted."""
        reliable = self._list_reliable_pairs(excluded)
        neighbours, votes = list_neighbours(reliable), dict.fromkeys(reliable, 0)
        tolerance = self._estimate_tolerance(reliable)
        for pair in reliable:
            for length in (3, 4):
                cycles = _generate_cycles(neighbours, pair, length)
                votes[pair] = votes[pair] or sum(self._get_closure(cycle) <= tolerance for cycle in cycles)

        accepted, disputed, components = [], set(), DisjointSet(range(len(self.sizes)))
        confirmed = {index for pair in reliable if votes[pair] for index in pair}
        neighbours = list_neighbours([])
        # In index order within each class, so that the path between a pair's sections is short.
        for pair in sorted(reliable, key=lambda pair: (not votes[pair], self._rank_unconfirmed(pair, votes), pair)):
            if not components.merge(*pair):
                path = _find_path(neighbours, *pair)
                if self._get_closure(_normalize_cycle(path)) > tolerance * max(1, len(path) / 4):
                    rivals = [link for link in map(_sort_pair, pairwise(path)) if not votes[link]]
                    for link in [pair] if votes[pair] else rivals:
                        disputed |= set(link) - confirmed or set(link)
                    continue
            accepted.append(pair)
            neighbours[pair[0]].append(pair[1])
            neighbours[pair[1]].append(pair[0])
        return Consensus(accepted, sorted(map(sorted, components.subsets())), disputed)

    def find_plausible_pairs(self, index: int) -> list[Pair]:
        """The pairs of section `index` that are reliable, or that close a triangle."""
        pairs = [pair for pair in self._list_pairs_near(index) if pair in self.alignments]
        neighbours = list_neighbours(pairs)
        return [
            pair
            for pair in pairs
            if index in pair
            and (
                self.alignments[pair].verdict == Verdict.OK
                or any(
                    self._get_closure(cycle) <= _TOLERANCE_RANGE[1] for cycle in _generate_cycles(neighbours, pair, 3)
                )
            )
        ]

    def get_confidence(self, pair: Pair) -> float:
        return self.alignments[pair].evidence["confidence"]

    def map_points(self, source: int, target: int, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) pixels of section `source` to section `target`, by their pair."""
        mapping = self.alignments[_sort_pair((source, target))].mapping
        return mapping.to_moving(points) if source < target else mapping.to_fixed(points)

    def _list_reliable_pairs(self, excluded: set[int]) -> list[Pair]:
        return [
            pair for pair, found in self.alignments.items() if found.verdict == Verdict.OK and excluded.isdisjoint(pair)
        ]

    def _rank_unconfirmed(self, pair: Pair, votes: dict[Pair, int]) -> float:
        return 0.0 if votes[pair] else -self.get_confidence(pair)

    def _list_pairs(self, gap: int) -> list[Pair]:
        return [(index, index + gap) for index in range(len(self.sizes) - gap)]

    def _list_pairs_near(self, index: int) -> list[Pair]:
        end = index + MAX_GAP + 1
        return [(first, second) for first in range(index - MAX_GAP, end) for second in range(first + 1, end)]

    def _register(self, pairs: list[Pair]) -> None:
        if pairs:
            self.alignments.update(zip(pairs, self._run_pairs(pairs), strict=True))

    def _estimate_tolerance(self, pairs: list[Pair]) -> float:
        neighbours = list_neighbours(pairs)
        errors = [self._get_closure(cycle) for pair in pairs for cycle in _generate_cycles(neighbours, pair, 3)]
        return float(np.clip(_TOLERANCE_FACTOR * np.quantile(errors or [1.0], 0.25), *_TOLERANCE_RANGE))

    def _measure_closure(self, cycle: Cycle) -> float:
        """The median distance of points from their start after the cycle, over the diagonal, where all overlap."""
        size = self.sizes[cycle[0]]
        fractions = (np.arange(_CYCLE_SAMPLES_PER_SIDE) + 0.5) / _CYCLE_SAMPLES_PER_SIDE
        points = start = np.dstack(np.meshgrid(fractions, fractions)).reshape(-1, 2) * size
        inside = np.ones(len(start), bool)
        for source, target in pairwise((*cycle, cycle[0])):
            inside &= is_inside_image(points, self.sizes[source])
            points = self.map_points(source, target, points)
        errors = np.linalg.norm(points - start, axis=1) / np.hypot(*size)
        return float(np.median(errors[inside] if inside.sum() >= _MIN_CYCLE_SAMPLES else errors))


def is_inside_image(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all(axis=-1)


def list_neighbours(pairs: Iterable[Pair]) -> dict[int, list[int]]:
    neighbours = defaultdict(list)
    for first, second in pairs:
        neighbours[first].append(second)
        neighbours[second].append(first)
    return neighbours


def _sort_pair(pair: tuple[int, int]) -> Pair:
    return min(pair), max(pair)


def _normalize_cycle(path: Sequence[int]) -> Cycle:
    """The same tuple for every start and direction of a cycle."""
    start = path.index(min(path))
    rest = *path[start + 1 :], *path[:start]
    return path[start], *min(rest, rest[::-1])


def _generate_cycles(neighbours: dict[int, list[int]], path: tuple[int, ...], length: int) -> Iterator[Cycle]:
    """The cycles of `length` sections that begin with `path`."""
    if len(path) < length:
        for index in neighbours[path[-1]]:
            if index not in path:
                yield from _generate_cycles(neighbours, (*path, index), length)
    elif path[0] in neighbours[path[-1]]:
        yield _normalize_cycle(path)


def _find_path(neighbours: dict[int, list[int]], source: int, target: int) -> list[int]:
    """A shortest path between two connected sections. The search stops at `target`, so its cost is local."""
    paths, queue = {source: [source]}, [source]
    for current in queue:
        for index in neighbours[current]:
            if index not in paths:
                paths[index] = [*paths[current], index]
                queue.append(index)
        if target in paths:
            break
    return paths[target]
