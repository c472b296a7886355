"""Decides the action for a pair from the contents of its directory."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from drmime import __version__
from drmime.batch.folder import read_landmarks
from drmime.batch.records import (
    BatchConfig,
    Record,
    add_landmark_error,
    compute_base_inputs_digest,
    compute_file_digest,
    compute_files_digest,
    compute_inputs_digest,
    compute_row_files_digest,
    compute_row_options_digest,
    create_row,
    get_warped_points_name,
    read_record,
)
from drmime.batch.sources import Entry
from drmime.errors import DrmimeError
from drmime.io.batch_results import LANDMARKS, OVERLAP, REPORT, TRANSFORM, Row
from drmime.io.opening import inspect_image
from drmime.outputs.ownership import compute_fingerprint, read_ownership
from drmime.outputs.pair import NIFTI_NAMES
from drmime.transforms.transform import Transform, load_transform


@dataclass(frozen=True)
class PairStatus:
    action: Literal["keep", "adopt", "run", "replace"]
    """`adopt` takes over a result of `drmime register`; `replace` needs `overwrite`."""
    row: Row | None = None
    """Of the existing result, for `keep` and `adopt`."""
    reason: str = ""
    """For `replace`, why the result is outdated. For `keep`, why it could not be compared with its inputs."""
    is_manual: bool = False
    """Whether the existing transform was not made by the batch, and so cannot be reproduced by it."""


def get_pair_status(directory: Path, entry: Entry, config: BatchConfig, *, require_same_version: bool) -> PairStatus:
    if not os.path.exists(directory / TRANSFORM):
        return PairStatus("run")
    record = read_record(directory)
    if record and record.transform == compute_file_digest(directory / TRANSFORM) and not record.adopted_images:
        return _get_batch_result_status(directory, entry, config, record, require_same_version)
    try:
        transform = load_transform(directory / TRANSFORM)
    except DrmimeError:
        return PairStatus("run") if record else PairStatus("replace", reason="it was not made by this batch")
    return _get_manual_result_status(directory, entry, config, record, transform)


def list_missing_outputs(directory: Path, entry: Entry, config: BatchConfig) -> list[str]:
    """An image is listed by its TIFF name, and is not missing if it exists as NIfTI."""
    expected = config.outputs.names + [OVERLAP] * bool(entry.label_files)
    expected += [get_warped_points_name(entry)] * bool(entry.moving_points or entry.control_points)
    return [
        name
        for name in expected
        if not any(os.path.exists(directory / each) for each in {name, NIFTI_NAMES.get(name, name)})
    ]


def describe_missing_inputs(entry: Entry) -> str:
    missing = [str(path) for path in entry.files if not os.path.exists(path)]
    return f"{', '.join(missing)}: no such file" if missing else ""


def _get_batch_result_status(
    directory: Path, entry: Entry, config: BatchConfig, record: Record, require_same_version: bool
) -> PairStatus:
    row = msgspec.structs.replace(record.row, name=entry.name)
    if require_same_version:
        has_same_settings = record.settings == config.digest and record.drmime == __version__
    else:
        has_same_settings = record.settings in config.list_equivalent_digests(record.version)
    if not has_same_settings:
        return PairStatus("replace", reason="its settings have changed")
    if problem := entry.problem or describe_missing_inputs(entry):
        return PairStatus("keep", row, problem)
    has_same_inputs = record.inputs == compute_inputs_digest(entry)
    if not has_same_inputs and not _has_edited_file_cells(entry, record):
        return PairStatus("replace", reason="its input files, masks or channels have changed")
    try:
        if record.companions and record.companions != compute_files_digest(entry.inputs.find_companions()):
            return PairStatus("replace", reason="a companion file of its images has changed")
    except DrmimeError as error:
        return PairStatus("keep", row, str(error))
    is_current = has_same_inputs and record.row_options == compute_row_options_digest(entry)
    if not is_current or list_missing_outputs(directory, entry, config):
        return PairStatus("run")
    if row.landmark_error is None:  # Version 0.1.0 did not record it.
        with suppress(DrmimeError):  # `drmime evaluate` reports a damaged file.
            if (landmarks := read_landmarks(directory / LANDMARKS)).get_pairs():
                transform = load_transform(directory / TRANSFORM)
                row = add_landmark_error(row, transform, landmarks.get_pixel_pairs(transform))
    return PairStatus("keep", row)


def _has_edited_file_cells(entry: Entry, record: Record) -> bool:
    """Whether the table's row names other masks or landmarks, for the same images and batch options."""
    has_same_base = (record.base_inputs or record.inputs) == compute_base_inputs_digest(entry)
    return entry.batch_selection is not None and has_same_base and record.row_files != compute_row_files_digest(entry)


def _get_manual_result_status(
    directory: Path, entry: Entry, config: BatchConfig, record: Record | None, transform: Transform
) -> PairStatus:
    """The batch's settings, masks and channels do not apply to such a result; only its two images do.

    An edit of the row's options supersedes it.
    """
    landmarks = None
    with suppress(DrmimeError):  # `drmime evaluate` reports a damaged file.
        landmarks = read_landmarks(directory / LANDMARKS).get_pixel_pairs(transform)
    row = create_row(entry.name, entry.file_names, transform, record.row.seconds if record else None, landmarks)
    ownership = read_ownership(directory)
    if ownership.files.get(TRANSFORM) != compute_fingerprint(directory / TRANSFORM):
        # The other files in the directory still show the previous transform.
        return PairStatus("replace", reason=f"its {TRANSFORM} has been edited or replaced", is_manual=True)
    if problem := entry.problem or describe_missing_inputs(entry):
        return PairStatus("keep", row, problem, is_manual=True)
    is_adopted = record is not None and record.transform == compute_file_digest(directory / TRANSFORM)
    try:
        if record and is_adopted:
            same_images = record.adopted_images == compute_files_digest(entry.inputs.find_image_files())
        elif ownership.sources:
            same_images = ownership.sources == entry.inputs.compute_source_fingerprints()
        elif record:  # Version 0.1.0 did not record the inputs of `register`, but kept the batch's job.json.
            sizes = inspect_image(entry.inputs.fixed).size, inspect_image(entry.inputs.moving).size
            same_inputs = record.inputs == compute_inputs_digest(entry)
            same_images = same_inputs and sizes == (transform.fixed_size, transform.moving_size)
        else:
            return PairStatus("replace", reason="it was not made by this batch", is_manual=True)
    except DrmimeError as error:
        return PairStatus("keep", row, str(error), is_manual=True)
    if not same_images:
        return PairStatus("replace", reason="it was registered separately, from other images", is_manual=True)
    if record and record.row_options != compute_row_options_digest(entry):
        return PairStatus("run", is_manual=True)
    is_current = record is not None and is_adopted and record.inputs == compute_inputs_digest(entry)
    is_complete = set(list_missing_outputs(directory, entry, config)) <= {REPORT}
    return PairStatus("keep" if is_current and is_complete else "adopt", row, is_manual=True)
