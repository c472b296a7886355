"""Give each separately moved piece of a specimen its own motion."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmime.geometry.composite import CompositeTransform
from drmime.geometry.piecewise import Piece, join_pieces
from drmime.preprocessing.components import Component, find_components
from drmime.registration.alignment import Alignment
from drmime.registration.batching import Task, gather_tasks
from drmime.registration.problem import RegistrationProblem
from drmime.transforms.quality import Quality, QualityMap

_MIN_WHOLE_CONFIDENCE = 0.95
_MIN_COVERAGE = 0.5
_MIN_RELATIVE_COVERAGE = 0.75
"""A piece is registered alone if less of it is verified than this fraction of the best piece's coverage."""
_MIN_OWN_MOTION = 1.5
"""In pixels of the finest whole level. A piece that ends nearer than this to the whole map keeps that map."""
_QUALITY_SIDE = 128


def align_pieces(
    problem: RegistrationProblem, whole: Alignment, align: Callable[[RegistrationProblem], Task[Alignment]]
) -> Task[Alignment]:
    """`whole`, or a map in which the pieces that it does not fit have the motions that `align` finds for them."""
    may_split = problem.model.flow_steps and problem.settings.search.enabled and problem.start_pose is None
    components = find_components(problem.images[0]) if may_split else []
    if len(components) < 2 or len(find_components(problem.images[1])) < 2:
        return whole
    coverages = np.array([_measure_coverage(whole, component, Quality.VERIFIED) for component in components])
    if whole.is_ok and coverages.max() < _MIN_COVERAGE:
        return whole  # The images share too little for a piece's low coverage to mean that it moved.
    # A whole map that is not near certain may fit only the pieces' outlines.
    is_clear = whole.is_ok and whole.evidence["confidence"] >= _MIN_WHOLE_CONFIDENCE
    suspects = np.flatnonzero((coverages < _MIN_RELATIVE_COVERAGE * coverages.max()) | (not is_clear)).tolist()
    subproblems = [
        replace(problem, images=(components[index].image, problem.images[1]), is_piece=True) for index in suspects
    ]
    own = {}
    for index, alignment in zip(suspects, (yield from gather_tasks(list(map(align, subproblems)))), strict=True):
        points = components[index].points
        distances = np.linalg.norm(alignment.mapping.to_fixed(whole.mapping.to_moving(points)) - points, axis=1)
        if alignment.is_ok and (np.quantile(distances, 0.9) > _MIN_OWN_MOTION * problem.finest_step or not whole.is_ok):
            own[index] = alignment
    others = [component for index, component in enumerate(components) if index not in own]
    result = whole
    if own:
        groups = [(components[index].points, alignment) for index, alignment in own.items()]
        if others and whole.is_ok:
            groups.append((np.concatenate([component.points for component in others]), whole))
        result = _join_alignments(problem, groups, whole)
    if result.is_ok and _has_unmatched_piece(result, others, whole.is_ok):
        return result.mark_unreliable("a separate piece of the specimen does not match under any motion found")
    return result


def _has_unmatched_piece(alignment: Alignment, components: list[Component], were_mapped: bool) -> bool:
    return any(not were_mapped or _measure_coverage(alignment, each, Quality.FAILED) > 0.5 for each in components)


def _measure_coverage(alignment: Alignment, component: Component, label: Quality) -> float:
    return float((alignment.quality.get_labels(component.points) == label).mean()) if alignment.quality else 0.0


def _join_alignments(
    problem: RegistrationProblem, groups: list[tuple[np.ndarray, Alignment]], whole: Alignment
) -> Alignment:
    """One alignment from those of several groups of fixed points. It has the evidence of the least confident."""
    stages = join_pieces([Piece(points, each.mapping) for points, each in groups], problem.finest_step / 2)
    if stages is None:
        return whole.mark_unreliable("pieces of the specimen moved separately, in a way that no smooth map can follow")
    size = np.array(problem.sources[0].size)
    labels = np.zeros((_QUALITY_SIDE, _QUALITY_SIDE), np.uint8)
    for points, alignment in groups:
        if alignment.quality:
            cells = ((points + 0.5) / size * _QUALITY_SIDE).astype(int).clip(0, _QUALITY_SIDE - 1)
            labels[cells[:, 1], cells[:, 0]] = alignment.quality.get_labels(points)
    weakest = min((alignment for _, alignment in groups), key=lambda alignment: alignment.evidence["confidence"])
    return replace(
        weakest,
        mapping=CompositeTransform(stages),
        reason=f"the specimen moved in {len(groups)} separate pieces, and each was matched",
        quality=QualityMap((-0.5, -0.5, size[0] - 0.5, size[1] - 0.5), labels),
    )
