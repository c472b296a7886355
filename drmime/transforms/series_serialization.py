"""The format of series.json and transforms.jsonl. Once released, a version is read for ever.

transforms.jsonl has one line for each image. series.json has each line's length and checksum, so that one image's
transform is read without the others.
"""

import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from drmime.errors import DrmimeError
from drmime.geometry.composite import CompositeTransform
from drmime.io.atomic import PathLike, translate_os_errors, write_bytes
from drmime.io.batch_results import SERIES_MANIFEST
from drmime.io.image import MAX_SIDE
from drmime.transforms.serialization import (
    MAX_BYTES,
    SERIES_FORMAT,
    GridRecord,
    QualityRecord,
    StageRecord,
    decode_grid,
    decode_quality,
    decode_stages,
    encode_quality,
    encode_stages,
    read_document,
    reject_pair_directory,
)
from drmime.transforms.series import ImageAlignment, ImageInfo, Series, SeriesKind
from drmime.transforms.verdict import Verdict

MANIFEST, TRANSFORMS = SERIES_MANIFEST, "transforms.jsonl"
FORMAT, VERSION = SERIES_FORMAT, 1

_VELOCITY_UNITS_PER_PIXEL = 1000
"""Velocities are stored as integers. Full precision would make a line five times as long."""

_Index = Annotated[int, Meta(ge=0)]
_Offset = Annotated[int, Meta(ge=-MAX_SIDE, le=MAX_SIDE)]


class _AlignmentRecord(Struct, omit_defaults=True):
    verdict: Verdict
    reason: str
    confidence: float
    stages: Annotated[list[StageRecord], Meta(min_length=1)]
    quality: QualityRecord | None = None


class _ImageRecord(Struct):
    name: str
    grid: _Index
    """An index into `grids`."""
    matched_channels: list[str]
    byte_count: Annotated[int, Meta(ge=1, le=MAX_BYTES)]
    crc32: int


class _Manifest(Struct):
    format: str
    version: int
    kind: SeriesKind
    reference: _Index | None
    common_grid: GridRecord
    origin: tuple[_Offset, ...]
    device: str
    seed: int
    settings: dict[str, Any]
    grids: list[GridRecord]
    images: Annotated[list[_ImageRecord], Meta(min_length=1)]


class LineSpan(NamedTuple):
    offset: int
    byte_count: int
    crc32: int


class AlignmentFile(Sequence[ImageAlignment]):
    """The lines of transforms.jsonl, each read and decoded on access."""

    def __init__(self, path: Path, spans: list[LineSpan]) -> None:
        self.path, self.spans = path, spans
        self._absolute_path = path.absolute()

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> ImageAlignment:  # type: ignore[override]
        span = self.spans[index]
        with translate_os_errors(self.path, "read"), self._absolute_path.open("rb") as file:
            file.seek(span.offset)
            line = file.read(span.byte_count)
        if zlib.crc32(line) != span.crc32:
            raise DrmimeError(f"{self.path}: line {index + 1} is damaged, or was replaced after {MANIFEST} was read")
        try:
            return decode_alignment(line)
        except (ValueError, msgspec.MsgspecError) as error:
            raise DrmimeError(f"{self.path}: line {index + 1} is damaged: {error}") from error


def encode_alignment(alignment: ImageAlignment) -> bytes:
    """Return one line of transforms.jsonl."""
    stages = encode_stages(CompositeTransform([alignment.mapping]))
    _convert_velocities(stages, lambda pixels: np.rint(pixels * _VELOCITY_UNITS_PER_PIXEL).astype(np.int64))
    quality = None if alignment.quality is None else encode_quality(alignment.quality)
    record = _AlignmentRecord(alignment.verdict, alignment.reason, float(alignment.confidence), stages, quality)
    return _encode_json(record)


def decode_alignment(line: bytes) -> ImageAlignment:
    """Raises ValueError or MsgspecError if `line` is invalid."""
    record = msgspec.json.decode(line, type=_AlignmentRecord)
    _convert_velocities(record.stages, lambda units: units / _VELOCITY_UNITS_PER_PIXEL)
    quality = None if record.quality is None else decode_quality(record.quality)
    mapping = decode_stages(record.stages, 3 if len(record.stages[0].matrix) == 4 else 2)
    return ImageAlignment(mapping, record.verdict, record.reason, record.confidence, quality)


def write_manifest(series: Series, spans: Sequence[LineSpan], path: Path) -> None:
    grid_indices = {grid: index for index, grid in enumerate(dict.fromkeys(image.grid for image in series.images))}
    images = [
        _ImageRecord(image.name, grid_indices[image.grid], image.matched_channels, span.byte_count, span.crc32)
        for image, span in zip(series.images, spans, strict=True)
    ]
    manifest = _Manifest(
        format=FORMAT,
        version=VERSION,
        kind=series.kind,
        reference=series.reference,
        common_grid=GridRecord(**vars(series.grid)),
        origin=series.origin,
        device=series.device,
        seed=series.seed,
        settings=series.settings,
        grids=[GridRecord(**vars(grid)) for grid in grid_indices],
        images=images,
    )
    write_bytes(path, _encode_json(manifest))


def load_series(path: PathLike) -> Series:
    """Open a result of `register_series`, `drmime stack`, `drmime merge` or `drmime stabilize`.

    Parameters
    ----------
    path : path-like
        The result directory, or its series.json. An image's transform is read when it is requested.

    Returns
    -------
    Series

    Raises
    ------
    DrmimeError
        If the result is missing, damaged or in a newer format.

    Examples
    --------
    >>> series = drmime.load_series("movie_stabilized")
    >>> first_from_last = series.get_transform(fixed=0, moving=len(series) - 1)
    """
    path = Path(path)
    if path.is_dir():
        if not (path / MANIFEST).exists():
            reject_pair_directory(path)
            raise DrmimeError(f"{path}: is not a finished result of stack, merge or stabilize: it has no {MANIFEST}")
        path /= MANIFEST
    document = read_document(path, FORMAT, VERSION)
    try:
        manifest = msgspec.convert(document, _Manifest)
        common_grid, *grids = map(decode_grid, [manifest.common_grid, *manifest.grids])
        if any(grid.dimension != len(manifest.origin) for grid in (common_grid, *grids)):
            raise ValueError("the grids and the origin differ in dimension")
        if max(image.grid for image in manifest.images) >= len(grids):
            raise ValueError("an image refers to a missing grid")
    except (msgspec.ValidationError, ValueError) as error:
        raise DrmimeError(f"{path}: is damaged: {error}") from error
    offsets = accumulate((image.byte_count for image in manifest.images), initial=0)
    spans = [LineSpan(next(offsets), image.byte_count, image.crc32) for image in manifest.images]
    return Series(
        kind=manifest.kind,
        images=[ImageInfo(image.name, grids[image.grid], image.matched_channels) for image in manifest.images],
        alignments=AlignmentFile(path.with_name(TRANSFORMS), spans),
        grid=common_grid,
        reference=manifest.reference,
        settings=manifest.settings,
        device=manifest.device,
        seed=manifest.seed,
        origin=manifest.origin,
    )


def _convert_velocities(stages: list[StageRecord], convert: Callable[[np.ndarray], np.ndarray]) -> None:
    for deformation in filter(None, (stage.deformation for stage in stages)):
        if isinstance(deformation.corners, list) and deformation.centres is not None:
            deformation.corners = convert(np.array(deformation.corners)).tolist()
            deformation.centres = convert(np.array(deformation.centres)).tolist()


def _encode_json(record: Struct) -> bytes:
    return msgspec.json.encode(record) + b"\n"
