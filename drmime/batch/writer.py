"""The only writer of a batch directory. Workers write to staging, so a killed or stale one corrupts nothing."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from drmime.batch.adoption import adopt_pair
from drmime.batch.records import RECORD, WARPED_POINTS_STEM, BatchConfig, get_warped_points_name
from drmime.batch.resume import get_pair_status
from drmime.batch.sources import Entry, Source
from drmime.batch.work import Failure, Outcome, write_evaluation_files
from drmime.errors import DrmimeError
from drmime.io.atomic import check_output, translate_os_errors, write_bytes
from drmime.io.batch_results import (
    BATCH_FILE_NAMES,
    INDEX,
    LANDMARKS,
    MANIFEST,
    OVERLAP,
    RESULTS,
    SUBMISSION,
    THUMBNAIL,
    TRANSFORM,
    Manifest,
    Row,
    encode_csv,
    encode_results,
)
from drmime.io.opening import inspect_image
from drmime.io.snapshot import get_file_state
from drmime.io.tables import normalize_column_name
from drmime.outputs.directory import OutputDirectory, lock_directory, recover_directory
from drmime.outputs.kinds import check_result_kind
from drmime.outputs.legacy import remove_legacy_staging
from drmime.outputs.ownership import read_ownership
from drmime.outputs.pair import OUTPUT_NAMES

log = logging.getLogger("drmime")

UNFINISHED_REASON = "not finished; run the batch again to resume"
_MIN_SAVE_INTERVAL_SECONDS = 2.0
_RESERVED_BYTES_PER_PAIR = 2048
_SUBMISSION_COLUMNS = ("Warped source landmarks", "Execution time [minutes]")


class BatchResultWriter:
    """Holds every pair's row, and writes the files derived from the rows."""

    def __init__(
        self,
        output: OutputDirectory,
        source: Source,
        config: BatchConfig,
        overwrite: bool,
        format_reason: Callable[[str], str],
    ) -> None:
        """Determine which pairs are finished. No result is written until `start`."""
        self._output, self._directory, self._source, self._config = output, output.path, source, config
        self._entries = {entry.name: entry for entry in source.entries}
        self._format_reason = format_reason
        self._save_at = 0.0
        self._is_index_outdated = False
        for name in self._entries:
            recover_directory(self._directory / name)
            check_result_kind(self._directory / name, "pair")
        self._check_outputs(overwrite)

        self._transform_states = {name: get_file_state(self._directory / name / TRANSFORM) for name in self._entries}
        self._statuses = {
            name: get_pair_status(self._directory / name, entry, config, require_same_version=overwrite)
            for name, entry in self._entries.items()
        }
        outdated = [name for name, status in self._statuses.items() if status.action == "replace"]
        if outdated and not overwrite:
            raise DrmimeError(
                f"{self._directory / outdated[0]}: is finished, but {self._statuses[outdated[0]].reason}; "
                f"use `overwrite=True` to redo {len(outdated)} such pair(s)"
            )
        self.rows = {
            name: self._statuses[name].row or _create_unfinished_row(entry, entry.declared_size)
            for name, entry in self._entries.items()
        }
        for row in self.rows.values():
            self._set_row(row, row.reason)
        self.unverified = {
            name: format_reason(source.strip_root(status.reason))
            for name, status in self._statuses.items()
            if status.action == "keep" and status.reason
        }
        remaining = [entry for name, entry in self._entries.items() if self._statuses[name].row is None]
        # Pairs that were in progress during a crash run last, so that they cannot block the others again.
        self.remaining = sorted(remaining, key=lambda entry: entry.name in output.abandoned_names)
        self.staging = output.create_staging()

    def set_fixed_size(self, entry: Entry, size: tuple[int, ...]) -> None:
        self._set_row(_create_unfinished_row(entry, size), UNFINISHED_REASON)

    def start(self) -> None:
        remove_legacy_staging(self._directory)
        for name, status in self._statuses.items():
            if status.action == "adopt":
                self._adopt_pair(name)
        self._save()
        with translate_os_errors(self._directory, "written"):
            # Freed at the end, so that results.csv can still be written once the disk is full.
            (self.staging / ".reserve").write_bytes(os.urandom(_RESERVED_BYTES_PER_PAIR * (len(self.rows) + 16)))

    def copy_landmarks(self, entry: Entry) -> None:
        """Copy the landmarks first, so that a failed pair can be scored. An earlier result keeps its own."""
        directory = self._directory / entry.name
        with self._output.stage_files() as staging:
            landmarks = write_evaluation_files(staging, entry, dimension=3 if self.rows[entry.name].fixed_depth else 2)
            names = [LANDMARKS, OVERLAP]
            has_changes = any(os.path.exists(parent / name) for parent in (staging, directory) for name in names)
            if has_changes and not os.path.exists(directory / TRANSFORM):
                with lock_directory(directory) as pair_output:
                    pair_output.publish(staging, superseded=names)
        fixed, moving = landmarks.fixed, landmarks.moving
        if fixed and moving and len(fixed) != len(moving) and self._source.kind != "anhir":
            log.warning("%s: %d fixed but %d moving landmarks; they pair by row", entry.name, len(fixed), len(moving))

    def record_outcome(self, outcome: Outcome) -> Row:
        """Publish a finished pair's files, or record the reason for its failure."""
        name = outcome.name
        if isinstance(outcome, Row):
            try:
                self._publish_pair(name)
                self._set_row(outcome, outcome.reason)
                self._is_index_outdated = True
            except DrmimeError as error:
                outcome = Failure(name, str(error))
        if isinstance(outcome, Failure):
            reason = self._source.strip_root(outcome.reason.replace(f"{self.staging}{os.sep}", ""))
            if self._transform_states[name]:
                reason += "; the earlier result is kept in its directory"
            self._set_row(self.rows[name], reason)
        shutil.rmtree(self.staging / name, ignore_errors=True)
        if time.monotonic() > self._save_at:
            with suppress(DrmimeError):  # The save at the end reports it.
                self._save()
        return self.rows[name]

    def close(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self._save()

    def _set_row(self, row: Row, reason: str) -> None:
        columns = self._entries[row.name].columns
        self.rows[row.name] = msgspec.structs.replace(row, reason=self._format_reason(reason), columns=columns)

    def _adopt_pair(self, name: str) -> None:
        entry = self._entries[name]
        try:
            self.rows[name] = adopt_pair(self._directory / name, entry, self._config, self.rows[name])
        except DrmimeError as error:
            reason = self._source.strip_root(str(error))
            self._set_row(msgspec.structs.replace(self.rows[name], verdict="error"), reason)
        else:
            log.info("%s: adopted the result of `drmime register`", name)
        self._is_index_outdated = True

    def _publish_pair(self, name: str) -> None:
        with lock_directory(self._directory / name) as output:
            if get_file_state(output.path / TRANSFORM) not in (None, self._transform_states[name]):
                raise DrmimeError(f"{name}/{TRANSFORM}: was written by another process; run the batch again")
            output.publish(
                self.staging / name,
                superseded=self._list_pair_files(name),
                marker=TRANSFORM,
                sources={},
                preserved=[TRANSFORM] if self._statuses[name].is_manual else [],
            )

    def _save(self) -> None:
        start_time = time.monotonic()
        with self._output.stage_files() as staging:
            write_bytes(staging / MANIFEST, msgspec.json.encode(Manifest(self._source.kind)))
            write_bytes(staging / RESULTS, encode_results(self.rows.values()))
            if self._source.cover:
                write_bytes(staging / SUBMISSION, encode_csv(self._iterate_submission_rows()))
            self._output.publish(staging, superseded=[SUBMISSION, INDEX] if self._is_index_outdated else [SUBMISSION])
        # The interval grows with the table, so that saving takes at most 1% of the time.
        self._save_at = start_time + max(_MIN_SAVE_INTERVAL_SECONDS, 100 * (time.monotonic() - start_time))

    def _iterate_submission_rows(self) -> Iterator[list[str]]:
        cover = self._source.cover
        assert cover
        header = cover.header + [name for name in _SUBMISSION_COLUMNS if not cover.has_column(name)]
        landmarks, minutes = (
            [*map(normalize_column_name, header)].index(normalize_column_name(name)) for name in _SUBMISSION_COLUMNS
        )
        yield header
        for line, entry in zip(cover.rows, self._source.entries, strict=True):
            cells, row = (line.cells + [""] * len(header))[: len(header)], self.rows[entry.name]
            finished = row.verdict != "error"
            cells[landmarks] = (
                f"{entry.name}/{get_warped_points_name(entry)}" if finished and entry.moving_points else ""
            )
            cells[minutes] = f"{(row.seconds or 0) / 60:.6f}" if finished else ""
            yield cells

    def _list_pair_files(self, name: str) -> set[str]:
        """Every name that redoing the pair may write or remove."""
        owned_names = read_ownership(self._directory / name).files
        point_files = {file for file in owned_names if os.path.splitext(file)[0] == WARPED_POINTS_STEM}
        point_files.add(get_warped_points_name(self._entries[name]))
        return {*OUTPUT_NAMES, THUMBNAIL, RECORD, LANDMARKS, OVERLAP, *point_files}

    def _check_outputs(self, overwrite: bool) -> None:
        """Refuse an output that is an input, and without `overwrite` one that exists outside a batch."""
        resuming = MANIFEST in read_ownership(self._directory).files
        with translate_os_errors(self._directory, "read"):
            directories = {entry.name for entry in os.scandir(self._directory) if entry.is_dir()}
            outputs = [self._directory / name for name in BATCH_FILE_NAMES]
            for name in directories & self._entries.keys():
                outputs += [self._directory / name / file for file in self._list_pair_files(name)]
            existing = list(filter(os.path.exists, outputs))
            inputs = self._find_input_paths() if existing else set()
            for path in existing:
                if os.path.realpath(path) in inputs or not resuming:
                    check_output(path, overwrite=overwrite, inputs=[path] * (os.path.realpath(path) in inputs))
        finished = {name for name in directories if os.path.exists(self._directory / name / RECORD)}
        if finished and not finished & self._entries.keys() and not overwrite:
            raise DrmimeError(
                f"{self._directory}: holds a batch of other pairs; use `overwrite=True` or another directory"
            )

    def _find_input_paths(self) -> set[str]:
        """Real paths of every file that the batch reads, companions included."""
        paths = {self._source.path, *(path for entry in self._source.entries for path in entry.files)}
        for path in {path for entry in self._source.entries for path in entry.inputs.files}:
            with suppress(DrmimeError):  # The pair reports it.
                paths.update(inspect_image(path).companions)
        return set(map(os.path.realpath, paths))


def _create_unfinished_row(entry: Entry, size: tuple[int, ...] | None) -> Row:
    width, height, depth = (*(size or ()), None, None, None)[:3]
    return Row(entry.name, "error", UNFINISHED_REASON, None, None, None, *entry.file_names, width, height, depth)
