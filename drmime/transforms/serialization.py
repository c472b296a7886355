"""The format of transform.json. Once released, a version is read for ever."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from drmime.errors import DrmimeError
from drmime.geometry.composite import AnyMapping, CompositeTransform, DeformationStage, Stage, is_identity
from drmime.geometry.grid import GeoTiffTags, ImageGrid, PhysicalSpace
from drmime.geometry.mapping import Deformation
from drmime.io.atomic import PathLike, write_text
from drmime.io.batch_results import SERIES_MANIFEST, TRANSFORM
from drmime.io.image import MAX_SIDE, validate_lengths, validate_orientation
from drmime.io.text import NotTextError, parse_json, read_text
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.velocities import MAX_VERTICES, PackedVelocities, decode_velocities, encode_velocities
from drmime.transforms.verdict import Verdict

FORMAT = "drmime-transform"
SERIES_FORMAT = "drmime-series"
MAX_BYTES = 64 << 20
MAX_STEPS = 10_000
MAX_QUALITY_CELLS = 1 << 26

_SERIES_ADVICE = "holds a series, not one transform; in Python, open it with `drmime.load_series`"

_Matrix = list[list[float]]
_Velocities = list[list[tuple[float, float]]]
_Count = Annotated[int, Meta(ge=1, le=MAX_QUALITY_CELLS)]


class _DeformationRecord(Struct):
    box: tuple[float, ...]
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)]
    corners: _Velocities | PackedVelocities
    centres: _Velocities | None
    """In 3-D, `corners` is packed and this is None."""


class StageRecord(Struct):
    """`matrix` after `deformation`, or after its inverse."""

    matrix: _Matrix
    inverted: bool
    deformation: _DeformationRecord | None


class GridRecord(Struct, rename={"itk_spacing": "spacing"}):
    size: Annotated[tuple[int, ...], Meta(min_length=2, max_length=3)]
    pixel_size: tuple[float, float] | None = None
    itk_spacing: tuple[float, float] | None = None
    orientation: int = 1
    pyramid: tuple[tuple[int, int], ...] = ()
    geotiff_tags: GeoTiffTags = ()
    itk_applies_orientation: bool | None = None
    physical_space: PhysicalSpace | None = None


class QualityRecord(Struct):
    window: tuple[float, ...]
    shape: Annotated[tuple[_Count, ...], Meta(min_length=2, max_length=3)]
    run_labels: list[Quality]
    run_lengths: list[_Count]


class _Record(Struct, kw_only=True):
    """The keys of every version: the fields of `Transform`, except for `mapping`."""

    verdict: Verdict
    reason: str
    evidence: dict[str, float]
    fixed: GridRecord
    moving: GridRecord
    device: str
    seed: int
    settings: dict[str, Any]
    matched_channels: dict[str, list[str]] = {}
    quality: QualityRecord | UnsetType = UNSET


class _Version1(_Record, kw_only=True):
    matrix: _Matrix
    deformation: _DeformationRecord | None

    @property
    def stages(self) -> list[StageRecord]:
        return [StageRecord(self.matrix, False, self.deformation)]


class _Version2(_Record, kw_only=True):
    stages: Annotated[list[StageRecord], Meta(min_length=1)]


_RECORD_TYPES: dict[int, type[_Version1 | _Version2]] = {1: _Version1, 2: _Version2}


def write_transform_fields(fields: dict[str, Any], path: PathLike) -> None:
    """Write the fields of a `Transform`, and its `mirrored`, in the lowest version that can hold them."""
    _check_replaceable(path)
    mapping, values = fields["mapping"], {name: fields[name] for name in _Record.__struct_fields__}
    values |= {side: GridRecord(**vars(fields[side])) for side in ("fixed", "moving")}
    values["quality"] = UNSET if fields["quality"] is None else encode_quality(fields["quality"])
    stages = encode_stages(CompositeTransform([mapping]))
    version = 1 if len(stages) == 1 and not stages[0].inverted and fields["fixed"].dimension == 2 else 2
    if version == 1:
        values |= {"matrix": stages[0].matrix, "deformation": stages[0].deformation}
    else:
        values["stages"] = stages
    record = msgspec.to_builtins(_RECORD_TYPES[version](**values))
    document = {"format": FORMAT, "version": version, "mirrored": fields["mirrored"], **record}
    # One line per key keeps the metadata readable and the velocities compact.
    lines = (f'"{key}": {json.dumps(value, separators=(",", ":"), allow_nan=False)}' for key, value in document.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    if len(text) > MAX_BYTES or _count_packed_vertices(stages) > MAX_VERTICES:
        limit = f"{MAX_BYTES >> 20} MB" if len(text) > MAX_BYTES else f"{MAX_VERTICES:,} vertices"
        raise DrmimeError(f"{path}: cannot be written: {len(stages)} stages exceed the limit of {limit}")
    write_text(path, text)


def _check_replaceable(path: PathLike) -> None:
    """Raise DrmimeError if `path` is a non-empty file that is neither a .json file nor a transform."""
    if os.path.isfile(path) and os.path.getsize(path) and Path(os.path.realpath(path)).suffix.lower() != ".json":
        try:
            read_document(path, FORMAT, max(_RECORD_TYPES))
        except DrmimeError as error:
            raise DrmimeError(
                f"{path}: exists and is neither a transform nor a .json file, so it is not replaced; give a new path"
            ) from error


def read_document(path: PathLike, format_name: str, max_version: int) -> dict[str, Any]:
    """Read a JSON object whose `format` is `format_name` and whose `version` is from 1 to `max_version`."""
    mismatch = f"{path}: is not a {format_name.removeprefix('drmime-')} that drmime wrote"
    try:
        document = parse_json(read_text(path, MAX_BYTES), path)
    except NotTextError as error:
        raise DrmimeError(f"{mismatch}: it is a binary file, not JSON; check the order of the arguments") from error
    found_format = document.get("format") if isinstance(document, dict) else None
    if found_format != format_name:
        raise DrmimeError(f"{path}: {_SERIES_ADVICE}" if found_format == SERIES_FORMAT else mismatch)
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise DrmimeError(f"{path}: is damaged: it has no valid format version")
    if version > max_version:
        raise DrmimeError(f"{path}: has the newer format version {version}; upgrade drmime to read it")
    return document


def reject_pair_directory(path: PathLike) -> None:
    """Raise DrmimeError, naming the transform file, if `path` is the directory of a pair's result."""
    if os.path.isfile(transform_path := Path(path, TRANSFORM)):
        raise DrmimeError(f"{path}: is the directory of a pair's result; its transform is {transform_path}")


def read_transform_fields(path: PathLike) -> dict[str, Any]:
    """Return the validated arguments of `Transform`."""
    if os.path.isfile(Path(path, SERIES_MANIFEST)):
        raise DrmimeError(f"{path}: {_SERIES_ADVICE}")
    reject_pair_directory(path)
    document = read_document(path, FORMAT, max(_RECORD_TYPES))
    try:
        record: _Version1 | _Version2 = msgspec.convert(document, _RECORD_TYPES[document["version"]])
        fixed, moving = decode_grid(record.fixed), decode_grid(record.moving)
        if fixed.dimension != moving.dimension:
            raise ValueError("the images differ in dimension")
        mapping = decode_stages(record.stages, fixed.dimension)
        quality = None if record.quality is UNSET else decode_quality(record.quality)
        if quality is not None and quality.labels.ndim != fixed.dimension:
            raise ValueError("the quality map and the images differ in dimension")
    except (msgspec.ValidationError, ValueError) as error:
        raise DrmimeError(f"{path}: is damaged: {error}") from error
    fields = {name: getattr(record, name) for name in _Record.__struct_fields__}
    return fields | {"mapping": mapping, "fixed": fixed, "moving": moving, "quality": quality}


def encode_stages(mapping: CompositeTransform) -> list[StageRecord]:
    first_matrix, *matrices = mapping.matrices
    records = [] if matrices and is_identity(first_matrix) else [StageRecord(first_matrix.tolist(), False, None)]
    for stage, matrix in zip(mapping.deformations, matrices, strict=True):
        records.append(StageRecord(matrix.tolist(), stage.inverted, _encode_deformation(stage.deformation)))
    return records


def _encode_deformation(deformation: Deformation) -> _DeformationRecord:
    box, steps = tuple(map(float, deformation.box)), int(deformation.steps)
    if deformation.centres is None:
        return _DeformationRecord(box, steps, encode_velocities(deformation.corners), None)
    return _DeformationRecord(box, steps, deformation.corners.tolist(), deformation.centres.tolist())


def _count_packed_vertices(records: list[StageRecord]) -> int:
    fields = (record.deformation.corners for record in records if record.deformation)
    return sum(math.prod(field.shape) for field in fields if isinstance(field, PackedVelocities))


def decode_stages(records: list[StageRecord], dimension: int) -> AnyMapping:
    if _count_packed_vertices(records) > MAX_VERTICES:
        raise ValueError(f"the deformations have more than {MAX_VERTICES:,} vertices")
    stages: list[Stage] = []
    for record in records:
        if record.deformation is not None:
            stages.append(DeformationStage(_decode_deformation(record.deformation, dimension), record.inverted))
        if [len(row) for row in record.matrix] != [dimension + 1] * (dimension + 1):
            raise ValueError(f"the matrix is not {dimension + 1} x {dimension + 1}")
        if dimension == 3 and any(record.matrix[3][:3]):
            raise ValueError("a volume's matrix is not affine")
        stages.append(np.array(record.matrix))
    with np.errstate(all="ignore"):
        mapping = CompositeTransform(stages)
        for matrix in (*mapping.matrices, *mapping.cumulative_matrices):
            if not (np.isfinite(matrix).all() and 0 < abs(np.linalg.det(matrix)) < np.inf):
                raise ValueError("the matrix has no inverse")
    return mapping.simplify()


def decode_grid(record: GridRecord) -> ImageGrid:
    sizes_valid = all(0 < side <= MAX_SIDE for size in (record.size, *record.pyramid) for side in size)
    lengths_valid = all(validate_lengths(*pair) for pair in (record.pixel_size, record.itk_spacing) if pair)
    if not (sizes_valid and lengths_valid and validate_orientation(record.orientation) == record.orientation):
        raise ValueError("an image's size, pixel size or orientation is impossible")
    return ImageGrid(**msgspec.structs.asdict(record))


def _decode_deformation(record: _DeformationRecord, dimension: int) -> Deformation:
    """Kernels index these arrays without bounds checks, so their shapes are checked here."""
    if dimension == 3 and isinstance(record.corners, PackedVelocities) and record.centres is None:
        corners, centres = decode_velocities(record.corners), None
    elif dimension == 2 and isinstance(record.corners, list) and _is_planar_grid(record.corners, record.centres or []):
        corners, centres = np.array(record.corners), np.array(record.centres)
    else:
        raise ValueError(f"the deformation's corners and centres are not one grid in {dimension}-D")
    is_finite = np.isfinite(corners).all() and (centres is None or np.isfinite(centres).all())
    if not (_is_valid_window(record.box, dimension) and is_finite):
        raise ValueError("the deformation's box is empty or a velocity is not finite")
    deformation = Deformation(record.box, corners, centres, record.steps)
    # Each step extrapolates one simplex's affine field, so a steeper field grows exponentially.
    with np.errstate(over="ignore", invalid="ignore"):
        if centres is None:
            in_cells = corners / deformation.cell
            slope = np.max([np.abs(np.diff(in_cells, axis=axis)).max() for axis in range(3)])
        else:
            neighbours = np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, :-1], corners[1:, 1:]])
            slope = np.abs((neighbours - centres) / deformation.cell).max()
    if not slope <= record.steps:
        raise ValueError(f"the deformation's velocities change too steeply to integrate in {record.steps} steps")
    return deformation


def _is_planar_grid(corners: _Velocities, centres: _Velocities) -> bool:
    rows, columns = len(centres), max(map(len, centres), default=0)
    return columns > 0 and [len(row) for row in centres + corners] == [columns] * rows + [columns + 1] * (rows + 1)


def _is_valid_window(edges: tuple[float, ...], dimension: int) -> bool:
    """Whether `edges` are the lower and then the upper edges of a finite box that is not empty."""
    sides = [high - low for low, high in zip(edges, edges[dimension:], strict=False)]
    return len(edges) == 2 * dimension and all(0 < side < math.inf for side in sides)


def encode_quality(quality: QualityMap) -> QualityRecord:
    labels = quality.labels.ravel().astype(np.int8)
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    lengths = np.diff(starts, append=len(labels))
    return QualityRecord(
        tuple(map(float, quality.window)), quality.labels.shape, labels[starts].tolist(), lengths.tolist()
    )


def decode_quality(record: QualityRecord) -> QualityMap:
    is_complete = sum(record.run_lengths) == math.prod(record.shape) <= MAX_QUALITY_CELLS
    if not (is_complete and len(record.run_labels) == len(record.run_lengths)):
        raise ValueError("the quality map's runs do not match its shape")
    if not _is_valid_window(record.window, len(record.shape)):
        raise ValueError("the quality map's window is empty")
    labels = np.array(record.run_labels, np.uint8).repeat(record.run_lengths)
    return QualityMap(record.window, labels.reshape(record.shape))
