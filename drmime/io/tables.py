"""Tables in delimited text or a workbook, with any letter case, empty rows and title rows above the header."""

import csv
import importlib.util
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike
from drmime.io.text import detect_encoding, open_text
from drmime.io.workbooks import WORKBOOK_SUFFIXES, iterate_sheets

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ",;\t| "
MAX_TITLE_LINES = 100
MAX_CELL_LENGTH = 1 << 26
"""Bounds the memory that an unbalanced quote can consume."""

_CHUNK_LENGTH = 1 << 15
"""In characters. The cells of a larger chunk no longer fit the CPU cache."""


def normalize_column_name(name: str) -> str:
    """Normalize a column name, so that `Fixed points` and `fixed_points` compare equal."""
    return re.sub(r"[\s_-]+|^#", "", name).casefold()


@dataclass(slots=True)
class Row:
    line: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        """Return the stripped cell, or an empty string if the row is too short."""
        return self.cells[index].strip() if index < len(self.cells) else ""


@dataclass(frozen=True)
class RowChunk:
    """Consecutive non-empty rows."""

    line_numbers: list[int]
    rows: list[list[str]]

    def get_column(self, index: int) -> list[str]:
        """Return each row's cell at `index`, or an empty string where the row is too short."""
        try:
            return list(map(itemgetter(index), self.rows))
        except IndexError:
            return [cells[index] if index < len(cells) else "" for cells in self.rows]

    def format_text(self, separator: str) -> str:
        """Equivalent to `format_rows`, and several times faster when no cell needs quotes."""
        text = "\n".join(map(separator.join, self.rows)) + "\n"
        delimiter_count = text.count(separator) + text.count("\n")
        if '"' in text or delimiter_count != sum(map(len, self.rows)):
            return format_rows(self.rows, separator)
        return text


@dataclass(frozen=True)
class TableStream:
    """The layout of a table file. Its rows are parsed again on each pass, in constant memory."""

    path: PathLike
    encoding: str
    separator: str
    title: list[Row]
    """The rows above the header."""
    header: list[str]
    """Empty if the table has none."""

    def read_chunks(self) -> Iterator[RowChunk]:
        """Yield the non-empty rows below the header, in order."""
        skipped_count, column_count = len(self.title) + bool(self.header), len(self.header)
        with open_text(self.path, self.encoding) as file:
            reader = _create_reader(file, self.separator, strict=True)
            chunk, chunk_length, line_number = RowChunk([], []), 0, skipped_count
            try:
                for cells in islice(reader, skipped_count, None):
                    line_number = reader.line_num
                    if not (text := "".join(cells).strip()):
                        continue
                    if len(cells) > column_count > 0 and "".join(cells[column_count:]).strip():
                        problem = "has more cells than the header; quote cells with a separator"
                        raise DrmimeError(f"{self.path}: line {line_number} {problem}")
                    chunk.line_numbers.append(line_number)
                    chunk.rows.append(cells)
                    chunk_length += len(text) + len(cells)
                    if chunk_length >= _CHUNK_LENGTH:
                        yield chunk
                        chunk, chunk_length = RowChunk([], []), 0
            except _load_csv_parser().Error as error:
                raise DrmimeError(f"{self.path}: line {line_number + 1} has unbalanced quotes: {error}") from error
        if chunk.rows:
            yield chunk

    def contains_character(self, character: str) -> bool:
        with open_text(self.path, self.encoding) as file:
            return any(character in block for block in iter(partial(file.read, _CHUNK_LENGTH), ""))


@dataclass(frozen=True)
class Table:
    """A table in memory."""

    path: PathLike
    header: list[str]
    rows: list[Row]
    """In order, without the empty ones."""

    def has_column(self, name: str) -> bool:
        return normalize_column_name(name) in map(normalize_column_name, self.header)

    def get_column_index(self, name: str) -> int:
        keys = [normalize_column_name(cell) for cell in self.header]
        if keys.count(normalize_column_name(name)) != 1:
            raise DrmimeError(f"{self.path}: needs exactly one column named {name!r}")
        return keys.index(normalize_column_name(name))

    def get_column(self, name: str) -> list[str]:
        """Return each row's stripped cell; empty where the row or the table lacks the column."""
        index = self.get_column_index(name) if self.has_column(name) else None
        return ["" if index is None else row.get_cell(index) for row in self.rows]


def read_table(path: PathLike, *headers: Sequence[str]) -> Table:
    """Read a table whose header contains all the names of one of `headers`; `Table.has_column` identifies which."""
    expected_keys = [set(map(normalize_column_name, names)) for names in headers]

    def is_header(cells: list[str]) -> bool:
        return any(map(set(map(normalize_column_name, cells)).issuperset, expected_keys))

    is_workbook = Path(path).suffix.lower() in WORKBOOK_SUFFIXES
    table = (_read_workbook_table if is_workbook else _read_text_table)(path, is_header)
    if table is None:
        expected = ", or ".join(" and ".join(map(repr, names)) for names in headers)
        raise DrmimeError(f"{path}: has no header row with the columns {expected}")
    return table


def _read_text_table(path: PathLike, is_header: Callable[[list[str]], bool]) -> Table | None:
    if (stream := find_table(path, detect_encoding(path), is_header)) is None:
        return None
    rows = [row for chunk in stream.read_chunks() for row in map(Row, chunk.line_numbers, chunk.rows)]
    return Table(path, stream.header, rows)


def _read_workbook_table(path: PathLike, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Read the first sheet that has the header."""
    table = None
    for sheet in iterate_sheets(path):
        rows = [Row(number, cells) for number, cells in sheet.rows.items()]
        index = next((index for index, row in enumerate(rows[:MAX_TITLE_LINES]) if is_header(row.cells)), None)
        if index is not None and table:
            logging.getLogger("drmime").warning("%s: only the first table is read, not sheet %r", path, sheet.name)
        elif index is not None:
            sheet.check_formulas()
            header, column_count = rows[index].cells, max(len(row.cells) for row in rows[index:])
            table = Table(path, header + [""] * (column_count - len(header)), rows[index + 1 :])
    return table


def find_table(path: PathLike, encoding: str, is_header: Callable[[list[str]], bool]) -> TableStream | None:
    """Find the first separator, and with it the first row, whose cells satisfy `is_header`."""
    for separator in SEPARATORS:
        title: list[Row] = []
        for row in read_leading_rows(path, encoding, separator):
            # In "Name,Centroid X px,Centroid Y px" the spaces are within names.
            splits_names = separator == " " and not set("".join(row.cells)).isdisjoint(SEPARATORS[:-1])
            if not splits_names and is_header(row.cells):
                return TableStream(path, encoding, separator, title, row.cells)
            title.append(row)
    return None


def read_leading_rows(path: PathLike, encoding: str, separator: str) -> Iterator[Row]:
    """Yield the rows at which a table may start, as far as `separator` can split them."""
    with open_text(path, encoding) as file:
        reader = _create_reader(islice(file, MAX_TITLE_LINES), separator, strict=False)
        try:
            yield from (Row(reader.line_num, cells) for cells in reader)
        except _load_csv_parser().Error:
            return


def format_rows(rows: Iterable[Sequence[str]], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _create_reader(lines: Iterable[str], separator: str, *, strict: bool) -> "Reader":
    if separator == " ":
        # Leading and trailing spaces, and the space after a comment marker, are not separators.
        lines = (line.strip().replace("# ", "#", line.startswith("# ")) for line in lines)
    return _load_csv_parser().reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


@cache
def _load_csv_parser() -> ModuleType:
    """Create a private instance of `_csv`: `field_size_limit` is module state, and the application owns `csv`'s."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL_LENGTH)
    return module
