"""The worker task: read a group of pairs, register them together, and write each to the staging directory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from drmime.api import Result, register_pairs
from drmime.backends import Backend
from drmime.batch.folder import Landmarks, convert_to_pixels
from drmime.batch.overlap import write_overlap
from drmime.batch.records import BatchConfig, create_record, create_row, get_warped_points_name, write_record
from drmime.batch.sources import Entry
from drmime.errors import DrmimeError
from drmime.io.atomic import write_bytes
from drmime.io.batch_results import LANDMARKS, THUMBNAIL, Row
from drmime.io.points import open_point_file, write_transformed_points
from drmime.io.snapshot import InputSnapshot
from drmime.outputs.pair import ReportContext, read_start_points, write_outputs
from drmime.preprocessing.inputs import AnyPair
from drmime.registration.start import Start
from drmime.transforms.points import create_point_map
from drmime.transforms.transform import Transform


@dataclass(frozen=True)
class Failure:
    name: str
    reason: str


Outcome = Row | Failure


@dataclass
class _Task:
    """The state of one pair. Once `outcome` is set, the remaining steps skip it."""

    entry: Entry
    seconds: float = 0.0
    outcome: Outcome | None = None
    snapshot: InputSnapshot = field(default_factory=InputSnapshot)
    companions: list[Path] = field(default_factory=list)
    pair: AnyPair | None = None
    start: Start | None = None
    result: Result | None = None


def run_group(entries: Sequence[Entry], config: BatchConfig, staging: Path, backend: Backend) -> list[Outcome]:
    """Process `entries`. An exception fails only the pair that caused it."""

    def read_pair(task: _Task) -> None:
        # After a crash, this directory tells the next run that the pair was in progress.
        (staging / task.entry.name).mkdir(exist_ok=True)
        task.snapshot.add_files(task.entry.files)
        task.pair, task.companions = task.entry.inputs.open_tracked(task.snapshot)
        if start_files := task.entry.options.start_files:
            grids = task.pair.fixed.grid, task.pair.moving.grid
            points = read_start_points(start_files, grids[0].dimension)
            task.start = Start(*(convert_to_pixels(points, *grids) if task.entry.physical else points), binding=True)
        config.outputs.check_warped_image(task.pair, staging / task.entry.name)
        for side in (task.pair.fixed, task.pair.moving):
            side.preload(config.settings.pyramid.size)

    def register_group(*group: _Task) -> None:
        pairs = [task.pair for task in group if task.pair]
        results = register_pairs(pairs, config.get_pair_settings(group[0].entry), backend, config.seed, group[0].start)
        for task, result in zip(group, results, strict=True):
            task.result = result

    def write_pair(task: _Task) -> None:
        assert task.result
        start_time, directory, transform = time.perf_counter(), staging / task.entry.name, task.result.transform
        with task.snapshot.verify_on_exit():
            landmarks = write_evaluation_files(directory, task.entry, transform).get_pixel_pairs(transform)
            context = ReportContext(task.entry.inputs, config.output_directory / task.entry.name, landmarks)
            write_outputs(task.result, directory, config.outputs, backend, context, directory / THUMBNAIL)
            seconds = task.seconds + time.perf_counter() - start_time
            row = create_row(task.entry.name, task.entry.file_names, transform, seconds, landmarks)
            write_record(directory, create_record(task.entry, task.companions, config, directory, row))
        task.outcome, task.pair, task.result = row, None, None

    tasks = [_Task(entry) for entry in entries]
    backend.map(partial(_run_step, read_pair), tasks)
    for group in _group_by_method(tasks):
        _run_step(register_group, *group)
    backend.map(partial(_run_step, write_pair), tasks)
    return [task.outcome for task in tasks if task.outcome]


def write_evaluation_files(
    directory: Path, entry: Entry, transform: Transform | None = None, dimension: int = 2
) -> Landmarks:
    """Write the entry's landmarks, and with a `transform` also the warped moving ones and the overlap of its labels.

    `dimension` is that of the landmarks if there is no `transform`.
    """
    dimension = transform.fixed.dimension if transform else dimension
    fixed, moving = (entry.read_landmarks(side, dimension) for side in ("fixed", "moving"))
    landmarks = Landmarks(fixed.xy.tolist() if fixed else None, moving.xy.tolist() if moving else None, entry.physical)
    if landmarks.fixed or landmarks.moving:
        write_bytes(directory / LANDMARKS, msgspec.json.encode(landmarks))
    if entry.label_files:
        write_overlap(directory, entry.label_files, transform)
    if entry.moving_points and transform:
        point_file = open_point_file(entry.moving_points, axis_count=dimension)
        point_map = create_point_map(transform, "moving", physical=entry.physical)
        write_transformed_points(point_file, directory / get_warped_points_name(entry), point_map)
    elif moving and transform:  # FIRE's control points have no moving-side file whose format could be copied.
        moving.write(directory / get_warped_points_name(entry), transform.to_fixed(moving.xy, physical=entry.physical))
    return landmarks


def describe_error(error: BaseException) -> str:
    """Format `error` as one line for results.csv."""
    if isinstance(error, MemoryError):
        return "out of memory; lower `jobs=`"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).splitlines())
    return text if isinstance(error, DrmimeError) else f"unexpected {type(error).__name__}: {text}"


def _group_by_method(tasks: list[_Task]) -> list[list[_Task]]:
    """Pairs that are registered together share their model and start."""
    groups: dict[object, list[_Task]] = {}
    for task in tasks:
        groups.setdefault((task.entry.options.model, task.entry.options.start_files), []).append(task)
    return list(groups.values())


def _run_step(step: Callable[..., Any], *tasks: _Task) -> None:
    """Run `step` on the unfinished tasks. If it fails for a group, retry each task separately."""
    group = [task for task in tasks if task.outcome is None]
    if not group:
        return
    start_time = time.perf_counter()
    try:
        step(*group)
    except Exception as error:
        if len(group) == 1:
            group[0].outcome = Failure(group[0].entry.name, describe_error(error))
    else:
        for task in group:
            task.seconds += (time.perf_counter() - start_time) / len(group)
        return
    for task in group:
        _run_step(step, task)
