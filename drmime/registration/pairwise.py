"""The method for one pair, from top to bottom: preprocess, propose, optimize, score, refine and assess."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.geometry.mapping import Mapping
from drmime.preprocessing.isotropy import IsotropicSource
from drmime.preprocessing.outliers import CleanedSource
from drmime.preprocessing.source import ImageSource
from drmime.preprocessing.static import remove_static_content
from drmime.registration.alignment import Alignment
from drmime.registration.batching import Task, run_tasks
from drmime.registration.confidence import assess_reliability, find_obstacle
from drmime.registration.fitting import fit_transform, prefer_identity
from drmime.registration.pieces import align_pieces
from drmime.registration.precompile import compile_ahead
from drmime.registration.problem import RegistrationProblem
from drmime.registration.refinement import refine_state
from drmime.registration.search import search_poses
from drmime.registration.start import Start, apply_start, check_start_residuals
from drmime.registration.units import convert_alignment
from drmime.registration.verification import verify_locally
from drmime.transforms.verdict import Verdict

Progress = Callable[[str], None]

_MIN_STATIC_COVERAGE = 0.75
"""Where static content was found, a result near the identity must be verified on this fraction of the overlap."""


def align_pairs(
    backend: Backend,
    pairs: Sequence[tuple[ImageSource, ImageSource]],
    settings: Settings,
    seed: int,
    start: Start | None = None,
    progress: Progress = lambda stage: None,
) -> list[Alignment]:
    """Align each (fixed, moving) pair. The pairs share the device, but each gets the result that it would get alone."""
    problems, sources = [], [(IsotropicSource(CleanedSource(f)), IsotropicSource(CleanedSource(m))) for f, m in pairs]
    for pair in sources:
        problem = RegistrationProblem.load(backend, settings, pair, seed)
        problems.append(problem if start is None else apply_start(problem, start, pair))
    if backend.name == "cpu":
        compile_ahead()
    alignments = run_tasks(backend, [_align_pair(problem, progress) for problem in problems])
    return [convert_alignment(alignment, *pair) for alignment, pair in zip(alignments, sources, strict=True)]


def _align_pair(problem: RegistrationProblem, progress: Progress) -> Task[Alignment]:
    regions = remove_static_content(problem.images) if problem.settings.pyramid.mask else None
    if regions and (alignment := (yield from _align_specimen(problem.with_regions(regions), progress))).is_ok:
        return alignment
    alignment = yield from _align_specimen(problem, progress)
    if regions and alignment.is_ok and _may_be_static(problem, alignment):
        return alignment.mark_unreliable("the match may rest on a pattern or an overlay that is fixed to the image")
    return alignment


def _may_be_static(problem: RegistrationProblem, alignment: Alignment) -> bool:
    """Whether the result leaves the image's centre in place, although much of the content does not match there."""
    centre = np.divide(problem.sources[0].size, 2)
    is_unmoved = np.linalg.norm(alignment.mapping.to_moving(centre) - centre) < 2 * problem.finest_step
    return bool(is_unmoved and alignment.evidence["verified_fraction"] < _MIN_STATIC_COVERAGE)


def _align_specimen(problem: RegistrationProblem, progress: Progress) -> Task[Alignment]:
    whole = yield from _align_motion(problem, progress)
    return check_start_residuals(problem, (yield from align_pieces(problem, whole, _align_motion)))


def _align_motion(problem: RegistrationProblem, progress: Progress = lambda stage: None) -> Task[Alignment]:
    """Find one smooth motion."""
    if obstacle := find_obstacle(problem):
        mapping = Mapping(np.eye(3) if problem.start_pose is None else problem.start_pose)
        return Alignment(mapping, Verdict.UNRELIABLE, obstacle, {"confidence": 0.0, "overlap": 0.0})
    progress("Searching")
    search = yield from search_poses(problem)
    progress("Training")
    fit = yield from fit_transform(problem, search)
    progress("Finishing")
    alignment = assess_reliability(problem, search, fit, (yield from verify_locally(problem, fit.best)))
    state = (yield from refine_state(problem, fit.trained)) if alignment.is_ok else fit.trained
    return replace(alignment, mapping=(yield from prefer_identity(problem, state)), history=state.history)
