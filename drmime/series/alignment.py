"""Runs the engine of a series: frames in this process, and pairs on threads or on a cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import msgspec

from drmime.api import register_pairs
from drmime.backends import Backend
from drmime.batch.cluster import ClusterExecutor
from drmime.batch.memory import compute_max_concurrent_pairs, estimate_pair_bytes
from drmime.batch.scheduling import ThreadExecutor
from drmime.batch.work import Failure
from drmime.config.settings import Settings
from drmime.device import select_batch_backend
from drmime.errors import DrmimeError
from drmime.io.snapshot import InputSnapshot
from drmime.preprocessing.inputs import InputImage, InputPair
from drmime.registration.alignment import Alignment
from drmime.series.inputs import SeriesImage, list_files
from drmime.transforms.series import ImageAlignment, Series, SeriesKind
from drmime.transforms.transform import Transform, load_transform

log = logging.getLogger("drmime")

Progress = Callable[[int, int, str], None]
"""Takes the finished count, the total, and what is counted, such as "pairs"."""

_NEIGHBOURS_PER_SECTION = 2
"""An estimate, from which `device="auto"` chooses."""


@dataclass(frozen=True)
class SeriesJob:
    kind: SeriesKind
    images: list[SeriesImage]
    reference: int | None
    settings: Settings
    seed: int
    device: str
    jobs: int | None
    scheduler: str | None
    progress: Progress
    format_reason: Callable[[str], str]

    @property
    def reference_image(self) -> SeriesImage:
        """The image whose grid the common frame has."""
        default = len(self.images) // 2 if self.kind == "sections" else 0
        return self.images[default if self.reference is None else self.reference]

    @property
    def snapshot(self) -> InputSnapshot:
        """The state of the input files when their headers were read."""
        return InputSnapshot.merge(file.header.snapshot for file in list_files(self.images))

    def select_backend(self) -> Backend:
        """The device of this process. With a cluster, `device` applies to the workers."""
        pair_count = 1 if self.kind == "movie" else _NEIGHBOURS_PER_SECTION * len(self.images)
        return select_batch_backend("cpu" if self.scheduler else self.device, pair_count, self.jobs)

    def create_series(self, alignments: Sequence[ImageAlignment], backend: Backend) -> Series:
        return Series(
            kind=self.kind,
            images=[image.info for image in self.images],
            alignments=alignments,
            grid=self.reference_image.grid,
            origin=(0,) * self.reference_image.grid.dimension,
            reference=self.reference,
            settings=msgspec.json.decode(msgspec.json.encode(self.settings)),
            device=self.device if self.scheduler else backend.name,
            seed=self.seed,
        )


def iterate_alignments(
    job: SeriesJob, backend: Backend, first: int = 0, checkpoint: Path | None = None
) -> Iterator[ImageAlignment]:
    """Yield the alignments from image `first` on. Each finished pair is saved in, or read from, `checkpoint`."""
    if first < len(job.images):
        for alignment in _run_engine(job, backend, first, checkpoint):
            yield replace(alignment, reason=job.format_reason(alignment.reason))


def _run_engine(job: SeriesJob, backend: Backend, first: int, checkpoint: Path | None) -> Iterator[ImageAlignment]:
    if job.kind == "movie":
        yield from _align_frames(job, backend, first)
        return
    from drmime.registration.sections.groupwise import align_rounds, align_sections

    align_images = align_sections if job.kind == "sections" else align_rounds
    run_pairs = partial(_run_pairs, job, backend, checkpoint)
    yield from align_images(job.images, job.settings, reference=job.reference, run_pairs=run_pairs)[first:]


def _align_frames(job: SeriesJob, backend: Backend, first: int) -> Iterator[ImageAlignment]:
    is_volume, reference = job.images[0].is_volume, job.reference

    def report(done_count: int) -> None:
        job.progress(done_count, len(job.images), "volumes" if is_volume else "frames")

    report(first)
    if is_volume:
        from drmime.registration.movie.volumes import align_volume_movie

        volumes = [image.open_volume for image in job.images]
        return align_volume_movie(
            backend, volumes, job.settings, job.seed, reference=reference, first=first, progress=report
        )
    from drmime.registration.movie import align_movie

    return align_movie(backend, job.images, job.settings, job.seed, reference=reference, first=first, progress=report)


@dataclass(frozen=True)
class _PairTask:
    indices: tuple[int, int]
    fixed: SeriesImage
    moving: SeriesImage

    @property
    def name(self) -> str:
        return f"{self.fixed.name} and {self.moving.name}"


def _run_pairs(
    job: SeriesJob, backend: Backend, checkpoint: Path | None, pairs: Sequence[tuple[int, int]]
) -> list[Alignment]:
    """Implements `PairRunner`. A `Transform` has every attribute of an `Alignment` that the engines read."""
    transforms: dict[tuple[int, int], Transform] = {}
    if checkpoint:
        for indices in pairs:
            with suppress(DrmimeError):
                transforms[indices] = load_transform(_get_pair_path(checkpoint, indices))
    if transforms:
        log.info("Resuming: %d of %d pairs are finished.", len(transforms), len(pairs))
    remaining = [indices for indices in dict.fromkeys(pairs) if indices not in transforms]
    if tasks := [_PairTask(indices, job.images[indices[0]], job.images[indices[1]]) for indices in remaining]:
        job.progress(0, len(tasks), "pairs")
        with closing(_create_executor(job, backend, len(tasks))) as executor:
            outcomes = executor.run_tasks(tasks, partial(_register_pairs, job.settings, job.seed))
            for done_count, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, Failure):
                    raise DrmimeError(f"{outcome.name}: {outcome.reason}")
                indices, transforms[indices] = outcome
                if checkpoint:
                    transforms[indices].save(_get_pair_path(checkpoint, indices))
                job.progress(done_count, len(tasks), "pairs")
    return [cast(Alignment, transforms[indices]) for indices in pairs]


def _get_pair_path(checkpoint: Path, indices: tuple[int, int]) -> Path:
    return checkpoint / f"pair-{indices[0]}-{indices[1]}.json"


def _create_executor(job: SeriesJob, backend: Backend, pair_count: int) -> ThreadExecutor | ClusterExecutor:
    if job.scheduler:
        return ClusterExecutor(job.scheduler, job.device, job.jobs)
    headers = (InputImage(image.header, image.matched_pages, image.channels) for image in job.images)
    required_bytes = max(estimate_pair_bytes(InputPair(header, header)) for header in headers)
    max_concurrent_pairs = pair_count if job.jobs else compute_max_concurrent_pairs(required_bytes)
    return ThreadExecutor(backend.name, job.jobs, pair_count, max_concurrent_pairs)


def _register_pairs(
    settings: Settings, seed: int, tasks: Sequence[_PairTask], backend: Backend
) -> list[tuple[tuple[int, int], Transform]]:
    pairs = [InputPair(task.fixed.open_input(), task.moving.open_input()) for task in tasks]
    results = register_pairs(pairs, settings, backend, seed)
    return [(task.indices, result.transform) for task, result in zip(tasks, results, strict=True)]
