"""Align every frame of a movie, and bridge those that cannot be located."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.errors import DrmimeError
from drmime.geometry.mapping import Mapping
from drmime.preprocessing.source import ImageSource
from drmime.registration.movie.aligner import FrameAligner, MovieProblem, build_aligner
from drmime.registration.movie.bridging import FrameResult, bridge_frames
from drmime.registration.movie.fitting import FrameFit
from drmime.registration.movie.frames import FrameReader
from drmime.registration.movie.motion import Motion, MotionModel, change_reference
from drmime.transforms.quality import QualityMap
from drmime.transforms.series import ImageAlignment, move_qualities
from drmime.transforms.verdict import Verdict


def align_movie(
    backend: Backend,
    frames: Sequence[ImageSource],
    settings: Settings,
    seed: int,
    *,
    reference: int | None,
    first: int = 0,
    progress: Callable[[int], None],
) -> Iterator[ImageAlignment]:
    """Align the frames of a movie to their averaged template.

    Parameters
    ----------
    backend
        Runs the kernels. Its thread count does not change the result.
    frames
        Images of one size, in temporal order. Only a bounded number are held decoded.
    settings
        `model` is the family of every frame's map.
    seed
        Of the critic's training.
    reference
        The index of the frame whose mapping is the identity, or None for the least deformed common frame.
    first
        The index of the first frame to yield. It does not change any frame's result.
    progress
        Called with the count of finished frames, including those before `first`.

    Yields
    ------
    ImageAlignment
        In frame order. `mapping.to_moving` maps (x, y) pixels of the common frame to the frame's. A frame that
        cannot be located is `unreliable`, and its motion is interpolated between its neighbours'.

    Raises
    ------
    DrmimeError
        If the frames differ in size, or the `reference` frame cannot be located.
    """
    reader = FrameReader(frames, settings.pyramid)
    model = MotionModel(settings, reader.shape)
    aligner = build_aligner(MovieProblem(backend, settings, reader, model, seed % 2**32))
    if aligner is None:
        reason = "There is no template: fewer than two of the sampled frames show anything."
        alignments: Iterator[ImageAlignment] = (
            ImageAlignment(Mapping(np.eye(3)), Verdict.UNRELIABLE, reason, 0.0) for _ in range(first, len(frames))
        )
    else:
        alignments = _align_frames(aligner, reference, first)
    for count, alignment in enumerate(alignments, first + 1):
        progress(count)
        yield alignment


def _align_frames(aligner: FrameAligner, reference: int | None, first: int) -> Iterator[ImageAlignment]:
    problem, model, to_full = aligner.problem, aligner.problem.model, aligner.problem.reader.to_full
    window, origin = (-0.5, -0.5, *(model.sides * to_full.diagonal()[:2] - 0.5).tolist()), None

    def locate_frames(indices: Sequence[int]) -> list[FrameResult[Motion]]:
        return [_summarize_fit(fit, window) for fit in aligner.align_frames(indices)]

    if reference is not None:
        motion, reason, *_ = locate_frames([reference])[0]
        if motion is None:
            raise DrmimeError(f"frame {reference} cannot be the reference: {reason}")
        origin = model.make_mapping(motion, to_full)
    results = problem.map_batches(locate_frames, range(first, len(problem.reader)))
    bridged = bridge_frames(
        results, lambda i: locate_frames([i])[0], model.average_motions, model.make_motion(np.eye(3))
    )
    for index, (motion, result) in enumerate(bridged, first):
        mapping, quality = model.make_mapping(motion, to_full), result.quality
        if index == reference:
            mapping, quality = Mapping(np.eye(3)), None
        elif origin is not None:
            mapping, quality = change_reference(mapping, origin), quality and move_qualities([quality], origin)
        verdict, reason = (
            Verdict.UNRELIABLE if result.reason else Verdict.OK,
            result.format_reason("its motion is interpolated"),
        )
        yield ImageAlignment(mapping, verdict, reason, result.confidence, quality)


def _summarize_fit(fit: FrameFit | None, window: tuple[float, ...]) -> FrameResult[Motion]:
    if fit is None:
        return FrameResult(None, "it is blank", 0.0)
    evidence = fit.evidence
    quality = QualityMap(window, fit.labels) if evidence.is_located else None
    return FrameResult(fit.motion if evidence.is_plausible else None, evidence.reason, evidence.confidence, quality)
