"""The method for one pair of volumes, from top to bottom: frame, search, fit, assess, deform and verify."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Mapping, project_points
from drmime.preprocessing.volume_source import VolumeSource
from drmime.registration.alignment import Alignment
from drmime.registration.batching import Task, run_tasks
from drmime.registration.confidence import assess_reliability
from drmime.registration.start import Start, apply_start, check_start_residuals
from drmime.registration.trials import TrialContext, run_search
from drmime.registration.verification import verify_locally
from drmime.registration.volumes.deformation import add_finer_flows, score_mapping
from drmime.registration.volumes.fitting import fit_first_flow, fit_linear_part
from drmime.registration.volumes.problem import VolumeProblem
from drmime.registration.volumes.proposals import INVARIANT
from drmime.transforms.verdict import Verdict

_MIN_SIDE = 3
"""In voxels of the finest level."""


def align_volumes(
    backend: Backend,
    sources: tuple[VolumeSource, VolumeSource],
    settings: Settings,
    seed: int,
    start: Start | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Alignment:
    """Align a (fixed, moving) pair. The result's mapping takes fixed voxel indices to moving ones."""
    problem = VolumeProblem.load(backend, settings, sources, seed)
    fixed, moving = problem.images
    if start is not None:
        problem = apply_start(problem, start, problem.images)
    (alignment,) = run_tasks(backend, [_align_pair(problem, progress)])
    alignment, quality = check_start_residuals(problem, alignment), alignment.quality
    if quality is not None:
        corners = project_points(np.linalg.inv(fixed.from_stored), np.reshape(quality.window, (2, 3)))
        quality = replace(quality, window=tuple(corners.ravel().tolist()))
    mapping = CompositeTransform([fixed.from_stored, alignment.mapping, np.linalg.inv(moving.from_stored)])
    return replace(alignment, mapping=mapping, quality=quality)


def _align_pair(problem: VolumeProblem, progress: Callable[[str], None]) -> Task[Alignment]:
    if obstacle := _find_obstacle(problem):
        mapping = Mapping(problem.physical_pose if problem.start_pose is None else problem.start_pose)
        return Alignment(mapping, Verdict.UNRELIABLE, obstacle, {"confidence": 0.0, "overlap": 0.0})
    progress("Searching")
    search = yield from run_search(INVARIANT, TrialContext(problem, problem.pyramids))
    progress("Training")
    fit = yield from fit_linear_part(problem, search)
    best = yield from fit_first_flow(problem, fit.best)
    verification = yield from verify_locally(problem, best)
    # The verdict is on the linear part, since a fine deformation makes any two volumes alike.
    alignment = assess_reliability(problem, search, fit, verification)
    evidence = {name: value for name, value in alignment.evidence.items() if name != "deformation"}
    alignment = replace(alignment, mapping=best.state.mapping, evidence=evidence, history=best.state.history)
    if not (alignment.is_ok and best.state.flow):
        return alignment
    progress("Finishing")
    composite = yield from add_finer_flows(problem, best)
    if isinstance(composite, CompositeTransform):
        verification = yield from verify_locally(
            problem, (yield from score_mapping(problem, best.state.domain.window, composite))
        )
    evidence = evidence | {"verified_fraction": verification.verified_fraction}
    return replace(alignment, mapping=composite, evidence=evidence, quality=verification.quality)


def _find_obstacle(problem: VolumeProblem) -> str | None:
    for role, image in zip(("fixed", "moving"), problem.images, strict=True):
        if image.statistics.blank:
            return f"the {role} volume is blank: there is nothing to match"
        if min(image.sides) < _MIN_SIDE:
            sides = " x ".join(f"{side:.2g}" for side in image.sides)
            advice = "check both voxel sizes and their units, or register one plane"
            return f"the {role} volume spans only {sides} voxels at the resolution that both share: {advice}"
    return None
