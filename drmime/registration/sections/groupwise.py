"""Align serial sections or imaging rounds into one common frame, from registrations of pairs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drmime.config.settings import Settings
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.mapping import Mapping
from drmime.preprocessing.source import ImageSource
from drmime.registration.alignment import Alignment
from drmime.registration.sections.common_frame import CommonFrame
from drmime.registration.sections.joint_solver import JointSolver
from drmime.registration.sections.pair_graph import Consensus, Pair, PairGraph, PairRunner, list_neighbours
from drmime.transforms.quality import QualityMap
from drmime.transforms.series import ImageAlignment
from drmime.transforms.verdict import Verdict

_MAX_ROUND_GAP = 3
"""A round that does not match the reference is tried against the aligned rounds within this index difference."""
_REFERENCE = ImageAlignment(Mapping(np.eye(3)), Verdict.OK, "This is the reference image.", 1.0)


def align_sections(
    sources: Sequence[ImageSource], settings: Settings, *, reference: int | None, run_pairs: PairRunner
) -> list[ImageAlignment]:
    """Solve serial sections jointly into one frame; see docs/method-sections.md.

    Parameters
    ----------
    sources
        The sections in cutting order. Only their sizes and pixel sizes are read.
    settings
        `model` is the family of the mappings, and `deformation.cells` sets their resolution.
    reference
        The index of the section whose mapping is the identity, or None for the least deformed frame on the grid of
        section `len(sources) // 2`.
    run_pairs
        Registers (fixed index, moving index) pairs. It is called several times, and never with the same pair.

    Returns
    -------
    list of ImageAlignment
        For each section, the mapping from (x, y) pixels of the common frame to its own.
    """
    if len(sources) == 1:
        return [_REFERENCE]
    grid_index = len(sources) // 2 if reference is None else reference
    frame, graph = CommonFrame(sources[grid_index]), PairGraph([source.size for source in sources], run_pairs)
    consensus = graph.register_neighbours(reference)
    # The largest group defines the frame. The others are aligned within themselves, and centred.
    groups = sorted(consensus.groups, key=lambda group: (-len(group), grid_index not in group))
    neighbours = list_neighbours(consensus.accepted)
    solved: dict[int, AnyMapping] = {}
    for group in groups:
        if pairs := [(first, second) for first in group for second in neighbours[first] if first < second]:
            anchor = min(group, key=lambda index: abs(index - grid_index))
            is_reference = anchor == reference
            solver = JointSolver(
                sources, graph, pairs, settings, frame, anchor=anchor, is_reference=is_reference, keeps_anatomy=True
            )
            solved |= solver.solve()
    mappings = [
        solved.get(index) or _place_unsolved_section(index, source, graph, frame, solved)
        for index, source in enumerate(sources)
    ]
    if reference is not None:
        mappings[reference] = _REFERENCE.mapping

    results, main_group = [], set(groups[0])
    for index in range(len(sources)):
        pairs = [(min(index, other), max(index, other)) for other in sorted(neighbours[index])]
        fault = _describe_fault(index, pairs, main_group, consensus, graph.damaged)
        if fault:
            results.append(ImageAlignment(mappings[index], Verdict.UNRELIABLE, fault, 0.0))
            continue
        best = max(pairs, key=graph.get_confidence)
        reason = f"It matches section{'s' * (len(pairs) > 1)} {', '.join(map(str, sorted(neighbours[index])))}."
        quality = _project_quality(graph.alignments[best], mappings[best[0]], frame)
        results.append(ImageAlignment(mappings[index], Verdict.OK, reason, graph.get_confidence(best), quality))
    return results


def align_rounds(
    sources: Sequence[ImageSource], settings: Settings, *, reference: int | None, run_pairs: PairRunner
) -> list[ImageAlignment]:
    """Match each round to the reference, or through a nearby aligned round where that fails.

    Where those matches are inconsistent, as between stains of different sections, they are solved jointly.

    Parameters
    ----------
    sources
        The rounds in imaging order.
    settings
        As for `align_sections`.
    reference
        The index of the round whose pixels are the common frame; None for the first.
    run_pairs
        Registers (fixed index, moving index) pairs. It is called several times, and never with the same pair.

    Returns
    -------
    list of ImageAlignment
        For each round, the mapping from (x, y) pixels of the reference to its own, and where that was verified.
    """
    reference = reference or 0
    others = [index for index in range(len(sources)) if index != reference]
    direct = dict(zip(others, run_pairs([(reference, index) for index in others]), strict=True))
    results = {reference: _REFERENCE} | {index: _convert_pair(found) for index, found in direct.items()}
    reliable = {index: found for index, found in direct.items() if found.verdict == Verdict.OK}
    for index, mapping in _solve_rounds(sources, settings, reference, reliable, run_pairs).items():
        results[index] = replace(results[index], mapping=mapping)
    aligned = set(reliable)
    while pairs := [
        (fixed, moving)
        for fixed in sorted(aligned)
        for moving in range(fixed - _MAX_ROUND_GAP, fixed + _MAX_ROUND_GAP + 1)
        if moving in results and results[moving].verdict != Verdict.OK
    ]:
        aligned = set()
        for (fixed, moving), found in zip(pairs, run_pairs(pairs), strict=True):
            if found.verdict == Verdict.OK:
                result = _chain_rounds(results[fixed], _convert_pair(found), fixed)
                if moving not in aligned or result.confidence > results[moving].confidence:
                    results[moving] = result
                aligned.add(moving)
    return [results[index] for index in range(len(sources))]


def _convert_pair(pair: Alignment) -> ImageAlignment:
    return ImageAlignment(pair.mapping, pair.verdict, pair.reason, pair.evidence["confidence"], pair.quality)


def _solve_rounds(
    sources: Sequence[ImageSource],
    settings: Settings,
    reference: int,
    direct: dict[int, Alignment],
    run_pairs: PairRunner,
) -> dict[int, Mapping]:
    """Joint mappings for the rounds that have the `direct` pairs with `reference`; none if those are consistent."""
    if len(direct) < 2:
        return {}
    order = [reference, *direct]
    ordered = [sources[index] for index in order]
    graph = PairGraph(
        [source.size for source in ordered], lambda pairs: run_pairs([(order[i], order[j]) for i, j in pairs])
    )
    graph.alignments |= {(0, row): found for row, found in enumerate(direct.values(), 1)}
    pairs, frame = list(graph.alignments), CommonFrame(ordered[0])
    if not (added := graph.register_triangles()):
        return {}
    solver = JointSolver(
        ordered, graph, pairs + added, settings, frame, anchor=0, is_reference=True, keeps_anatomy=False
    )
    return {order[row]: mapping for row, mapping in solver.solve().items() if row}


def _chain_rounds(first: ImageAlignment, second: ImageAlignment, intermediate: int) -> ImageAlignment:
    """The alignment from the reference to round `intermediate` by `first`, and from there by `second`."""
    quality = first.quality and second.quality and first.quality.intersect(second.quality, first.mapping)
    reason = f"It does not match the reference, but it matches round {intermediate}, which is aligned."
    mapping = CompositeTransform([first.mapping, second.mapping]).simplify()
    return ImageAlignment(mapping, Verdict.OK, reason, min(first.confidence, second.confidence), quality)


def _place_unsolved_section(
    index: int, source: ImageSource, graph: PairGraph, frame: CommonFrame, solved: dict[int, AnyMapping]
) -> AnyMapping:
    """Through the most confident plausible pair with a `solved` section; centred if there is none."""
    pairs = [pair for pair in graph.find_plausible_pairs(index) if not solved.keys().isdisjoint(pair)]
    if not pairs:
        return Mapping(frame.make_placement(source) @ np.linalg.inv(frame.to_pixels))
    fixed, moving = pair = max(pairs, key=graph.get_confidence)
    mapping = CompositeTransform([graph.alignments[pair].mapping])
    return (solved[fixed] @ mapping if moving == index else solved[moving] @ mapping.invert()).simplify()


def _describe_fault(
    index: int, pairs: list[Pair], main_group: set[int], consensus: Consensus, damaged: set[int]
) -> str | None:
    if index in damaged:
        return "A large part of it fails to match where its neighbours match each other, as at a tear or a fold."
    if not pairs:
        return "It matches none of its neighbours, and may be torn, blank or from another specimen."
    if index not in main_group:
        return "It matches its neighbours, but no reliable pair connects them to the largest part of the stack."
    if index in consensus.disputed:
        return "Its matches with its neighbours contradict each other, and no majority decides between them."
    return None


def _project_quality(pair: Alignment, fixed_mapping: AnyMapping, frame: CommonFrame) -> QualityMap | None:
    """The quality map of `pair` in the common frame, which `fixed_mapping` maps to the pair's fixed image."""
    to_frame = CompositeTransform([fixed_mapping]).invert()
    return pair.quality and pair.quality.project_to_moving(to_frame, frame.source.size)
