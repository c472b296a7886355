"""Runs a batch from its source to its output directory."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from drmime.batch.cluster import ClusterExecutor
from drmime.batch.folder import BatchDirectory
from drmime.batch.index import publish_index
from drmime.batch.memory import compute_max_concurrent_pairs, estimate_pair_bytes
from drmime.batch.records import BatchConfig
from drmime.batch.resume import describe_missing_inputs
from drmime.batch.scheduling import ThreadExecutor
from drmime.batch.sources import Entry, Source, read_source
from drmime.batch.work import Failure, describe_error
from drmime.batch.writer import BatchResultWriter
from drmime.config.loading import Config, load_settings
from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike
from drmime.io.opening import inspect_image
from drmime.io.selection import selects_volume
from drmime.outputs.directory import lock_directory
from drmime.outputs.pair import Outputs, Selection
from drmime.preprocessing.volume_source import get_volume_grid

log = logging.getLogger("drmime")

_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class BatchResult(BatchDirectory):
    kept: int
    """The number of pairs that an earlier run finished."""
    device: str
    """A description of the device or cluster; empty if no pair ran."""
    unverified: dict[str, str] = field(default_factory=dict)
    """For each kept pair whose inputs are missing or unreadable, the cause."""


def register_batch(
    source: PathLike,
    output: PathLike,
    config: Config = "default",
    device: str = "auto",
    seed: int = 0,
    *,
    fixed: PathLike | None = None,
    selection: Selection | None = None,
    outputs: Outputs | None = None,
    physical: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
    format_reason: Callable[[str], str] = str,
) -> BatchResult:
    """Register every pair of `source` that is not yet finished in the directory `output`.

    Parameters
    ----------
    source : path-like
        A table of pairs (text or .xlsx), a FIRE directory, an ANHIR cover table, or a directory of images to align
        with `fixed`. A row's model, masks, channels and planes override the arguments.
    output : path-like
        The directory to write or to resume.
    config : str, path-like, mapping or Settings
        See `load_settings`.
    device : {"auto", "cpu", "cuda"}
    seed : int
        The seed of every pair's random samples.
    fixed : path-like, optional
        The fixed image, if `source` is a directory of moving images.
    selection : Selection, optional
        The masks, channels and planes to match on.
    outputs : Outputs, optional
        The files to write for each pair.
    physical : bool
        The landmarks and start points are physical coordinates (LPS for medical formats) instead of pixels.
    jobs : int, optional
        The number of cores; by default all that the available memory allows. With `scheduler`, the maximum number
        of pairs submitted at a time.
    scheduler : str, optional
        The address of a dask.distributed scheduler.
    overwrite : bool
        Recompute finished pairs whose inputs or settings have changed, instead of raising an error. A pair whose
        row has edited options is recomputed without it.
    progress : callable, optional
        Called as ``progress(done_count, total)``, counting only the pairs that this call registers.
    format_reason : callable, optional
        Rewrites each reason before it is stored in results.csv and returned.

    Returns
    -------
    BatchResult
        `rows` has one row for each pair, in source order. A pair that fails has the verdict "error".

    Raises
    ------
    DrmimeError
        Only for a fault that affects all pairs, such as an unreadable source.

    Examples
    --------
    >>> batch = register_batch("pairs.csv", "results", outputs=Outputs(images=False))
    >>> [row.verdict for row in batch.rows]
    """
    if jobs is not None and jobs < 1:
        raise DrmimeError(f"`jobs=` must be at least 1, not {jobs}")
    directory = Path(output)
    batch_config = BatchConfig(load_settings(config), seed, outputs or Outputs(), directory.absolute())
    pair_source = read_source(source, fixed, selection, physical)
    with lock_directory(directory, "batch") as output_directory, ExitStack() as stack:
        writer = BatchResultWriter(output_directory, pair_source, batch_config, overwrite, format_reason)
        failures, required_bytes = _validate_entries(writer, pair_source)
        executor: ThreadExecutor | ClusterExecutor | None = None
        if pair_count := len(writer.remaining) - len(failures):
            max_concurrent_pairs = pair_count if jobs else compute_max_concurrent_pairs(required_bytes)
            executor = (
                ClusterExecutor(scheduler, device, jobs)
                if scheduler
                else ThreadExecutor(device, jobs, pair_count, max_concurrent_pairs)
            )
            stack.enter_context(closing(executor))

        writer.start()
        try:
            ready = list(_iterate_runnable_entries(writer, failures))
            if executor and ready:
                log.info("Registering %d of %d pairs on %s", len(ready), len(writer.rows), executor.description)
                _run_entries(ready, executor, writer, batch_config, progress or (lambda done_count, total: None))
        finally:
            stack.close()
            writer.close()
        if batch_config.outputs.includes_report:
            publish_index(output_directory, writer.rows.values())
    kept = len(writer.rows) - len(writer.remaining)
    description = executor.description if executor else ""
    return BatchResult(directory, pair_source.kind, list(writer.rows.values()), kept, description, writer.unverified)


def _validate_entries(writer: BatchResultWriter, source: Source) -> tuple[dict[str, str], int]:
    """Read the headers. Return the failure reasons by pair name, and the largest memory estimate in bytes."""
    failures, required_bytes = {}, 0
    missing: dict[str, None] = {}
    for entry in writer.remaining:
        missing_paths = [source.strip_root(str(file)) for file in entry.files if not os.path.exists(file)]
        missing |= dict.fromkeys(missing_paths)
        try:
            if entry.problem or missing_paths:
                raise DrmimeError(entry.problem or describe_missing_inputs(entry))
            pair = entry.inputs.open()
            writer.set_fixed_size(entry, pair.fixed.size)
            required_bytes = max(required_bytes, estimate_pair_bytes(pair))
        except Exception as error:
            failures[entry.name] = describe_error(error)
            with suppress(DrmimeError):
                image = inspect_image(entry.inputs.fixed)
                is_volume = selects_volume(image, entry.inputs.selection.fixed_plane)
                writer.set_fixed_size(entry, get_volume_grid(image).size if is_volume else image.size)
    if missing:
        lines = list(missing)[:_MAX_LISTED_FILES] + ["... results.csv names the rest"] * (
            len(missing) > _MAX_LISTED_FILES
        )
        log.warning("%d file(s) are missing, and their pairs fail:\n  %s", len(missing), "\n  ".join(lines))
    return failures, required_bytes


def _iterate_runnable_entries(writer: BatchResultWriter, failures: dict[str, str]) -> Iterator[Entry]:
    """Yield the pairs that can run, and record the others as failed."""
    for entry in writer.remaining:
        try:
            writer.copy_landmarks(entry)
        except DrmimeError as error:
            failures.setdefault(entry.name, str(error))
        if entry.name in failures:
            writer.record_outcome(Failure(entry.name, failures[entry.name]))
        else:
            yield entry


def _run_entries(
    entries: list[Entry],
    executor: ThreadExecutor | ClusterExecutor,
    writer: BatchResultWriter,
    config: BatchConfig,
    progress: Callable[[int, int], None],
) -> None:
    progress(0, len(entries))
    for done_count, outcome in enumerate(executor.run_entries(entries, config, writer.staging), 1):
        writer.record_outcome(outcome)
        progress(done_count, len(entries))
