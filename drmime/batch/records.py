"""What a finished pair was made from, so that a later run knows whether it is still valid.

Every hashed key is a string literal here: digests stored by earlier versions must keep matching.
"""

import hashlib
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from drmime import __version__
from drmime.batch.sources import Entry
from drmime.config.settings import Settings
from drmime.io.atomic import write_text
from drmime.io.batch_results import TRANSFORM, Row
from drmime.outputs.pair import Outputs
from drmime.transforms.residuals import PointPairs, compute_residuals
from drmime.transforms.transform import Transform

RECORD = "job.json"
WARPED_POINTS_STEM = "warped_points"
RECORD_VERSION = 2
MAX_HASHED_BYTES = 64 << 20

_PREVIOUS_DEFAULTS: dict[int, dict[str, Any]] = {1: {"model": "affine+cpab", "search.scale": 2.0}}
"""By record version, the defaults of its time that have changed since. To change a default, increment
`RECORD_VERSION` and add the previous value for every earlier version."""

_ALWAYS_HASHED_SETTINGS = {
    "model": (),
    "pyramid": ("size", "levels", "features", "mask", "rim", "finer"),
    "search": ("enabled", "rotation", "mirror", "scale", "candidates"),
    "training": ("iterations", "samples", "sampling", "width", "weighting", "rate", "slowing", "finest_correction"),
    "deformation": ("cells", "stiffness"),
}
"""The configuration keys of version 0.1.0. A key added since is hashed only if it differs from its default."""


@dataclass(frozen=True)
class BatchConfig:
    """The options that apply to every pair."""

    settings: Settings
    seed: int
    outputs: Outputs
    output_directory: Path = Path()
    """Absolute, for a cluster's workers. It is not hashed."""

    def get_pair_settings(self, entry: Entry) -> Settings:
        return msgspec.structs.replace(self.settings, model=entry.options.model or self.settings.model)

    @cached_property
    def digest(self) -> str:
        return self._compute_digest({})

    def list_equivalent_digests(self, record_version: int) -> set[str]:
        """The digests that the same command may have stored in a record of `record_version`.

        A setting at its current default may have been omitted, and then had its previous default, or may be explicit.
        """
        defaults = Settings()
        candidates = [
            (key, value)
            for key, value in _PREVIOUS_DEFAULTS.get(record_version, {}).items()
            if attrgetter(key)(self.settings) == attrgetter(key)(defaults)
        ]
        subsets = (subset for count in range(1, len(candidates) + 1) for subset in combinations(candidates, count))
        return {self.digest, *(self._compute_digest(dict(subset)) for subset in subsets)}

    def _compute_digest(self, replacements: dict[str, Any]) -> str:
        """`replacements` has setting values by dotted key."""
        settings = _select_hashed_settings(self.settings)
        for key, value in replacements.items():
            section, _, name = key.rpartition(".")
            (settings.setdefault(section, {}) if section else settings)[name] = value
        output_options = {
            # Omitting a file changes no other file, so these two are constant.
            "images": None,
            "report": None,
            "interpolation": self.outputs.interpolation,
            "widen": self.outputs.widen,
            "valid_mask": self.outputs.valid_mask,
            "jpeg": self.outputs.jpeg,
        }
        return _hash_value([settings, self.seed, output_options])


class Record(msgspec.Struct):
    """The content of job.json."""

    inputs: str
    settings: str
    transform: str
    row: Row
    drmime: str = __version__
    companions: str | None = None
    """Digest of the images' companion files. None in records of version 0.1.0."""
    adopted_images: str | None = None
    """Digest of the two images, if the transform comes from `drmime register` instead of the batch."""
    version: int = 1
    """Identifies the defaults that were in force. Records of drmime 0.1.0 omit it."""
    row_options: str | None = None
    """See `compute_row_options_digest`. `inputs` and `settings` ignore those options."""
    row_files: str | None = None
    """See `compute_row_files_digest`. None in records of version 0.1.0, as is `base_inputs`."""
    base_inputs: str | None = None
    """See `compute_base_inputs_digest`."""


def get_warped_points_name(entry: Entry) -> str:
    return WARPED_POINTS_STEM + (entry.moving_points.suffix if entry.moving_points else ".csv")


def compute_inputs_digest(entry: Entry) -> str:
    """Digest of the listed files' contents and of the batch's selection. It does not depend on their paths."""
    selection = entry.inputs.selection
    batch_selection = entry.batch_selection or selection
    paths = {
        "fixed": entry.inputs.fixed,
        "moving": entry.inputs.moving,
        "fixed_mask": selection.fixed_mask,
        "moving_mask": selection.moving_mask,
        "fixed_points": entry.fixed_points,
        "moving_points": entry.moving_points,
        "both": entry.control_points,
    }
    choices: dict[str, object] = {
        "fixed_channel": batch_selection.fixed_channel,
        "moving_channel": batch_selection.moving_channel,
        "fixed_plane": batch_selection.fixed_plane,
        "moving_plane": batch_selection.moving_plane,
    }
    # Keys that version 0.1.0 lacked are hashed only if they are set.
    optional = {"axes": batch_selection.axes, "spacing": batch_selection.spacing}
    choices |= {key: value for key, value in optional.items() if value is not None}
    return _hash_value({key: path and compute_file_digest(path) for key, path in paths.items()} | choices)


def compute_base_inputs_digest(entry: Entry) -> str:
    """`compute_inputs_digest` without the row's masks and landmarks."""
    inputs = replace(entry.inputs, selection=entry.batch_selection or entry.inputs.selection)
    return compute_inputs_digest(replace(entry, inputs=inputs, fixed_points=None, moving_points=None))


def compute_row_files_digest(entry: Entry) -> str:
    """Digest of the masks' and landmarks' file names. It changes with their cells, but not when the data moves."""
    selection = entry.inputs.selection
    paths = selection.fixed_mask, selection.moving_mask, entry.fixed_points, entry.moving_points
    return _hash_value([path and os.fsencode(path.name) for path in paths])


def compute_row_options_digest(entry: Entry) -> str | None:
    """Digest of the row's model, channels, planes, start points, labels and kind of coordinates. None for none."""
    labels = dict(zip(("fixed_labels", "moving_labels"), entry.label_files or (), strict=False))
    values = {
        name: value for name, value in (vars(entry.options) | {"physical": entry.physical} | labels).items() if value
    }
    digests = {name: compute_file_digest(value) for name, value in values.items() if isinstance(value, Path)}
    return _hash_value(values | digests) if values else None


def compute_files_digest(paths: list[Path]) -> str:
    return _hash_value([compute_file_digest(path) for path in paths])


def compute_file_digest(path: Path) -> str:
    try:
        status = path.stat()
        if status.st_size > MAX_HASHED_BYTES:  # Hashing a whole slide would take longer than registering it.
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return _hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if path.is_file() else "no file"
    except OSError:
        return "no file"


def create_record(entry: Entry, companions: list[Path], config: BatchConfig, directory: Path, row: Row) -> Record:
    """The record of the transform in `directory`. The caller verifies that the inputs did not change meanwhile."""
    transform_digest = compute_file_digest(directory / TRANSFORM)
    return Record(
        compute_inputs_digest(entry),
        config.digest,
        transform_digest,
        msgspec.structs.replace(row, columns={}),
        companions=compute_files_digest(companions),
        version=RECORD_VERSION,
        row_options=compute_row_options_digest(entry),
        row_files=compute_row_files_digest(entry),
        base_inputs=compute_base_inputs_digest(entry),
    )


def write_record(directory: Path, record: Record) -> None:
    write_text(directory / RECORD, msgspec.json.encode(record).decode())


def read_record(directory: Path) -> Record | None:
    try:
        return msgspec.json.decode((directory / RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError, RecursionError):
        return None


def create_row(
    name: str, file_names: tuple[str, str], transform: Transform, seconds: float | None, landmarks: PointPairs | None
) -> Row:
    confidence = transform.evidence.get("confidence")
    row = Row(
        name,
        transform.verdict.value,
        transform.reason,
        transform.mirrored,
        confidence and round(confidence, 4),
        seconds and round(seconds, 3),
        *file_names,
        *transform.fixed_size,
    )
    return add_landmark_error(row, transform, landmarks)


def add_landmark_error(row: Row, transform: Transform, landmarks: PointPairs | None) -> Row:
    if landmarks is None:
        return msgspec.structs.replace(row, landmark_error=None, landmark_error_um=None)
    residuals = compute_residuals(transform, landmarks)
    means = (math.nan if each is None else float(each.mean()) for each in (residuals.pixels, residuals.micrometres))
    pixels, micrometres = (round(mean, 3) if math.isfinite(mean) else None for mean in means)
    return msgspec.structs.replace(row, landmark_error=pixels, landmark_error_um=micrometres)


def _select_hashed_settings(settings: Settings) -> dict[str, Any]:
    defaults, selected = msgspec.to_builtins(Settings()), {}
    for section, values in msgspec.to_builtins(settings).items():
        if section in _ALWAYS_HASHED_SETTINGS and isinstance(values, dict):
            always_hashed = _ALWAYS_HASHED_SETTINGS[section]
            selected[section] = {
                key: value for key, value in values.items() if key in always_hashed or value != defaults[section][key]
            }
        elif section in _ALWAYS_HASHED_SETTINGS or values != defaults[section]:
            selected[section] = values
    return selected


def _hash_value(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


@lru_cache(maxsize=256)
def _hash_file(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
