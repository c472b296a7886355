"""The format of a batch's summary files, batch.json and results.csv, and the names of its other files."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Literal

import msgspec

from drmime.errors import DrmimeError

VERSION = 1
MANIFEST = "batch.json"
RESULTS = "results.csv"
INDEX = "index.html"
SUBMISSION = "registration-results.csv"
BATCH_FILE_NAMES = (MANIFEST, RESULTS, INDEX, SUBMISSION)
LANDMARKS = "landmarks.json"
OVERLAP = "overlap.json"
TRANSFORM = "transform.json"
SERIES_MANIFEST = "series.json"
REPORT = "report.html"
REPORT_PATHS = "report-paths.css"
THUMBNAIL = "thumbnail.jpg"

SourceKind = Literal["fire", "anhir", "table", "images"]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
_NEGATIVE_NUMBER = re.compile(r"-\d*[.,]?\d+([eE][+-]?\d+)?", re.ASCII)


class Manifest(msgspec.Struct):
    kind: SourceKind
    version: int = VERSION


class Row(msgspec.Struct, frozen=True):
    """A pair's row of results.csv. Fields that an error left unknown are None."""

    name: str
    """Also the name of the pair's directory."""
    verdict: Literal["ok", "unreliable", "error"]
    reason: str = ""
    mirrored: bool | None = None
    confidence: float | None = None
    seconds: float | None = None
    fixed: str = ""
    """The file's name, without its directory."""
    moving: str = ""
    fixed_width: int | None = None
    fixed_height: int | None = None
    fixed_depth: int | None = None
    """Only for a volume."""
    landmark_error: float | None = None
    """The mean distance between the fixed and the transformed moving landmarks, in fixed pixels."""
    landmark_error_um: float | None = None
    columns: dict[str, str] = {}
    """The cells of the table's other columns, by their names in results.csv."""

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def fixed_size(self) -> tuple[int, ...] | None:
        if not (self.fixed_width and self.fixed_height):
            return None
        return self.fixed_width, self.fixed_height, *filter(None, [self.fixed_depth])


RESULT_COLUMNS = tuple(name for name in Row.__struct_fields__ if name != "columns")


def read_results(directory: Path) -> tuple[SourceKind, list[Row]]:
    """Read the source kind and the rows of a batch directory."""
    file = directory / MANIFEST
    if not file.is_file():
        raise DrmimeError(f"{directory}: not a directory written by `drmime batch` (it has no {MANIFEST})")
    try:
        fields = msgspec.json.decode(file.read_bytes(), type=dict)
        if fields.get("version") != VERSION:
            raise DrmimeError(f"{file}: its format is not version {VERSION}; a newer drmime may read it")
        kind = msgspec.convert(fields, Manifest).kind
        file = directory / RESULTS
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = [_parse_row(cells) for cells in csv.DictReader(lines)]
    except (OSError, ValueError, csv.Error, msgspec.MsgspecError, RecursionError) as error:
        raise DrmimeError(f"{file}: cannot be read ({error}); running the batch again rewrites it") from None
    return kind, rows


def encode_results(rows: Iterable[Row]) -> bytes:
    rows = list(rows)
    names, get_results = list_user_columns(rows), attrgetter(*RESULT_COLUMNS)
    lines = ([*get_results(row), *map(row.columns.get, names)] for row in rows)
    return encode_csv([[*RESULT_COLUMNS, *names], *lines])


def list_user_columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))


def encode_csv(lines: Iterable[Sequence[object]]) -> bytes:
    """Encode a table, escaping text that a spreadsheet would evaluate as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([_escape_cell(value) for value in line] for line in lines)
    return text.getvalue().encode(errors="backslashreplace")


def _escape_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    is_formula = (
        isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER.fullmatch(value)
    )
    return f"'{value}" if is_formula else value


def _parse_row(cells: dict[str, str]) -> Row:
    columns = {key.removeprefix("'"): (cell or "").removeprefix("'") for key, cell in cells.items() if key}
    results = {name: cell for name in RESULT_COLUMNS if (cell := columns.pop(name, ""))}
    row = msgspec.convert({**results, "columns": columns}, Row, strict=False)
    if row.name.startswith(".") or Path(row.name).name != row.name:
        raise ValueError(f"{row.name!r} is not the name of a pair's directory")
    return row
