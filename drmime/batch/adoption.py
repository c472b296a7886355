"""Adopts a pair that was recomputed with `drmime register` into its batch."""

import logging
from pathlib import Path

import msgspec

from drmime.batch.folder import Landmarks, read_batch, read_landmarks
from drmime.batch.index import publish_index
from drmime.batch.records import (
    WARPED_POINTS_STEM,
    BatchConfig,
    add_landmark_error,
    compute_files_digest,
    create_record,
    create_row,
    write_record,
)
from drmime.batch.resume import list_missing_outputs
from drmime.batch.sources import Entry
from drmime.batch.work import write_evaluation_files
from drmime.errors import DrmimeError
from drmime.io.atomic import write_bytes
from drmime.io.batch_results import INDEX, LANDMARKS, OVERLAP, RESULTS, THUMBNAIL, TRANSFORM, Row, encode_results
from drmime.io.point_tables import PointTable
from drmime.io.points import open_point_file, read_points
from drmime.io.snapshot import InputSnapshot
from drmime.outputs.directory import lock_directory
from drmime.outputs.ownership import read_ownership
from drmime.outputs.pair import IMAGE_NAMES, Inputs, write_warped_images
from drmime.transforms.transform import Transform, load_transform

log = logging.getLogger("drmime")


def adopt_pair(directory: Path, entry: Entry, config: BatchConfig, row: Row) -> Row:
    """Write the batch's files for the transform in `directory`, and any requested image that is missing.

    Returns `row` with the error at the entry's current landmarks.
    """
    with lock_directory(directory) as output, output.stage_files() as staging:
        snapshot, ownership = InputSnapshot(entry.files), read_ownership(directory)
        superseded = {LANDMARKS, OVERLAP, *_list_point_files(directory)}
        if not ownership.sources:  # `register` of version 0.1.0 left the previous transform's thumbnail.
            superseded.add(THUMBNAIL)
        with snapshot.verify_on_exit():
            companions, transform = entry.inputs.find_companions(), load_transform(directory / TRANSFORM)
            snapshot.add_files(companions)
            landmarks = write_evaluation_files(staging, entry, transform)
            row = add_landmark_error(row, transform, landmarks.get_pixel_pairs(transform))
            if set(IMAGE_NAMES).intersection(list_missing_outputs(directory, entry, config)):
                write_warped_images(transform, entry.inputs.open(), staging, config.outputs, "cpu")
                superseded.update(IMAGE_NAMES)
            images_digest = compute_files_digest(entry.inputs.find_image_files())
            record = create_record(entry, companions, config, directory, row)
            write_record(staging, msgspec.structs.replace(record, adopted_images=images_digest))
        output.publish(staging, superseded=superseded, sources=entry.inputs.compute_source_fingerprints())
    return row


def update_parent_batch(directory: Path, inputs: Inputs, transform: Transform) -> None:
    """Update the table, warped points and index of the batch that holds `directory`, without the batch's source."""
    try:
        with lock_directory(directory.parent) as batch_output:
            rows = {row.name: row for row in read_batch(directory.parent).rows}
            if (previous_row := rows.get(directory.name)) is None:
                return
            file_names = previous_row.fixed, previous_row.moving
            if file_names != (inputs.fixed.name, inputs.moving.name):
                raise DrmimeError(f"its pair {directory.name} is {' and '.join(file_names)}")
            landmarks = read_landmarks(directory / LANDMARKS)
            _update_point_files(directory, transform, landmarks)
            pixel_pairs = landmarks.get_pixel_pairs(transform)
            row = create_row(directory.name, file_names, transform, previous_row.seconds, pixel_pairs)
            rows[directory.name] = msgspec.structs.replace(row, columns=previous_row.columns)
            with batch_output.stage_files() as staging:
                write_bytes(staging / RESULTS, encode_results(rows.values()))
                batch_output.publish(staging)
            if (directory.parent / INDEX).exists():
                publish_index(batch_output, rows.values())
    except DrmimeError as error:
        log.warning("The batch in %s is not updated until it is run again: %s", directory.parent, error)
    else:
        log.info("Updated %s in the batch in %s", directory.name, directory.parent)


def _update_point_files(directory: Path, transform: Transform, landmarks: Landmarks) -> None:
    """Rewrite the warped points from landmarks.json, which has only the first coordinate columns of a table.

    A file with outlines or further coordinate columns needs the batch's source, so it is removed until the next run.
    """
    if not landmarks.moving:
        return
    with lock_directory(directory) as output, output.stage_files() as staging:
        names = _list_point_files(directory)
        for name in (name for name in names if (directory / name).exists()):
            point_file = open_point_file(directory / name, axis_count=transform.fixed.dimension)
            points = read_points(directory / name, transform.fixed.dimension)
            is_simple_table = isinstance(point_file, PointTable) and len(point_file.column_sets) == 1
            if is_simple_table and len(points.xy) == len(landmarks.moving):
                points.write(staging / name, transform.to_fixed(landmarks.moving, physical=landmarks.physical))
            else:
                log.warning("%s: is outdated and removed; run the batch again to write it", directory / name)
        output.publish(staging, superseded=names)


def _list_point_files(directory: Path) -> list[str]:
    return [name for name in read_ownership(directory).files if Path(name).stem == WARPED_POINTS_STEM]
