"""Point tables: named columns, columns without a header, and elastix's .pts. Processed in chunks of rows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.point_map import QUALITY_KEY, PointMap
from drmime.io.atomic import PathLike
from drmime.io.numbers import detect_decimal_mark, is_number, parse_number
from drmime.io.point_columns import (
    DECIMALS,
    ORIGIN_OFFSETS,
    CoordinateColumns,
    find_coordinate_columns,
    format_column_names,
    infer_axis,
    select_coordinate_columns,
    validate_columns,
)
from drmime.io.tables import SEPARATORS, Row, RowChunk, TableStream, find_table, format_rows, read_leading_rows

# The labels of the rows that spreadsheets and ImageJ's Summarize append to a table.
_SUMMARY_LABELS = ("total", "sum", "average", "mean")
_AXIS_PHRASES = {2: ("two", "x and y"), 3: ("three", "x, y and z")}
"""For messages: the count and the names of the axes."""


@dataclass(frozen=True)
class PointTable:
    stream: TableStream
    column_sets: list[CoordinateColumns]
    """All are transformed. The first contains the table's points."""
    decimal_mark: str | None

    def read_points(self) -> np.ndarray:
        """Return (N, axes) pixels, with a pixel-centre origin."""
        columns = self.column_sets[0]
        chunks = [
            self._parse_values(chunk, columns) - _get_origin_offsets(chunk, columns) for chunk in self._read_chunks()
        ]
        return np.concatenate([np.empty((0, len(columns.indices))), *chunks])

    def write_transformed(self, write: Callable[[str], object], point_map: PointMap) -> int:
        """Pass the text of the transformed table to `write`, and return the row count."""
        stream, row_count = self.stream, 0
        header = self._add_quality_header() if point_map.is_verified else stream.header
        write(format_rows([*(row.cells for row in stream.title), *filter(None, [header])], stream.separator))
        for chunk in self._read_chunks():
            if point_map.is_verified:
                self._add_quality_cells(chunk, point_map.is_verified)
            for columns in self.column_sets:
                offsets = _get_origin_offsets(chunk, columns)
                mapped = point_map.transform_points(self._parse_values(chunk, columns) - offsets) + offsets
                for index, values in zip(columns.indices, mapped.T, strict=True):
                    for cells, text in zip(chunk.rows, self._format_values(values), strict=True):
                        cells[index] = text
            write(chunk.format_text(stream.separator))
            row_count += len(chunk.rows)
        return row_count

    def describe_columns(self) -> str:
        """Name the coordinate columns and their origins; empty for a table without a header."""
        header = self.stream.header
        return "; ".join(
            ", ".join(header[index].strip() for index in columns.indices)
            + f" (origin: pixel {'corner' if columns.origin_offset else 'centre'})"
            for columns in (self.column_sets if header else [])
        )

    def _add_quality_header(self) -> list[str]:
        header, path = self.stream.header, self.stream.path
        if QUALITY_KEY in map(str.strip, header):
            raise DrmimeError(f"{path}: already has the column {QUALITY_KEY}, which `quality=True` adds; rename it")
        if not header and _get_declared_count(self.stream.title) is not None:
            raise DrmimeError(f"{path}: is a .pts file, which cannot hold the column that `quality=True` adds")
        return header and [*header, QUALITY_KEY]

    def _add_quality_cells(self, chunk: RowChunk, is_verified: Callable[[np.ndarray], np.ndarray]) -> None:
        flags = [
            is_verified(self._parse_values(chunk, columns) - _get_origin_offsets(chunk, columns))
            for columns in self.column_sets
        ]
        for cells, flag in zip(chunk.rows, np.all(flags, axis=0).tolist(), strict=True):
            # A row can be shorter than the header, or longer by empty cells.
            column_count = len(self.stream.header) or len(cells)
            cells[column_count:] = [""] * (column_count - len(cells)) + ["true" if flag else "false"]

    def _read_chunks(self) -> Iterator[RowChunk]:
        """Yield the chunks, and validate the table as a whole after the last."""
        last_rows: deque[Row] = deque(maxlen=(tail_length := len(_SUMMARY_LABELS)))
        row_count = 0
        for chunk in self.stream.read_chunks():
            if not self.stream.header:
                _validate_headerless_rows(self.stream, chunk, len(self.column_sets[0].indices))
            last_rows.extend(map(Row, chunk.line_numbers[-tail_length:], chunk.rows[-tail_length:]))
            row_count += len(chunk.rows)
            yield chunk
        for row in last_rows:
            self._reject_summary(row)
        if not self.stream.header and (declared := _get_declared_count(self.stream.title)) not in (None, row_count):
            raise DrmimeError(f"{self.stream.path}: declares {declared} points but contains {row_count}")

    def _reject_summary(self, row: Row) -> None:
        if any(cell.strip().casefold() in _SUMMARY_LABELS for cell in row.cells[:2]):
            raise DrmimeError(f"{self.stream.path}: line {row.line} is a summary row, not a point; remove it")

    def _parse_values(self, chunk: RowChunk, columns: CoordinateColumns) -> np.ndarray:
        return np.stack([self._parse_column(chunk, index) for index in columns.indices], axis=1)

    def _parse_column(self, chunk: RowChunk, index: int) -> np.ndarray:
        cells = chunk.get_column(index)
        # Numbers without thousands separators are converted in one call, which is many times faster.
        with suppress(ValueError):
            if self.decimal_mark == "." or "." not in "".join(cells):
                plain = [cell.replace(",", ".") for cell in cells] if self.decimal_mark == "," else cells
                if np.isfinite(values := np.array(plain, dtype=np.float64)).all():
                    return values
        values = np.empty(len(cells))
        for row_index, cell in enumerate(cells):
            try:
                values[row_index] = parse_number(cell.strip(), self.decimal_mark)
            except ValueError as error:
                row = Row(chunk.line_numbers[row_index], chunk.rows[row_index])
                self._reject_summary(row)
                raise DrmimeError(f"{self.stream.path}: line {row.line}: {error}") from error
        return values

    def _format_values(self, values: np.ndarray) -> list[str]:
        # Adding 0.0 converts -0.0 to 0.0.
        text = f"%.{DECIMALS}f " * len(values) % tuple((np.round(values, DECIMALS) + 0.0).tolist())
        return text.replace(".", self.decimal_mark or ".").split()


def open_point_table(
    path: PathLike,
    encoding: str,
    column_names: Sequence[Sequence[str]] = (),
    origin: str | None = None,
    axis_count: int = 2,
) -> PointTable:
    """Find the coordinate columns: each sequence in `column_names`, or by default all with known names."""
    if any(len(names) != axis_count for names in column_names):
        count, axes = _AXIS_PHRASES[axis_count]
        raise DrmimeError(f"{path}: `columns=` must name {count} columns, {axes}, for a {axis_count}-D transform")

    def find_columns(header: list[str]) -> list[CoordinateColumns]:
        if not column_names:
            return find_coordinate_columns(header, axis_count)
        selected = [columns for names in column_names if (columns := select_coordinate_columns(header, names))]
        return selected if len(selected) == len(column_names) else []

    if stream := find_table(path, encoding, lambda cells: bool(find_columns(cells))):
        column_sets = find_columns(stream.header)
        try:
            for columns in column_sets:
                validate_columns(stream.header, columns, match_case=bool(column_names))
        except ValueError as error:
            raise DrmimeError(f"{path}: {error}") from error
    elif column_names:
        expected = format_column_names(list(chain.from_iterable(column_names)))
        found = format_column_names(_find_probable_header(path, encoding)) or "none"
        raise DrmimeError(f"{path}: has no header with the columns {expected} of `columns=`; found {found}")
    else:
        stream = _find_headerless_table(path, encoding, axis_count)
        column_sets = [CoordinateColumns(tuple(range(axis_count)))]
    indices = [index for columns in column_sets for index in columns.indices]
    if len(set(indices)) < len(indices):
        raise DrmimeError(f"{path}: `columns=` names a column twice")
    if origin:
        column_sets = [
            replace(columns, origin_offset=ORIGIN_OFFSETS[origin], area_index=None) for columns in column_sets
        ]
    return PointTable(stream, column_sets, _detect_table_decimal_mark(stream, indices))


def _get_origin_offsets(chunk: RowChunk, columns: CoordinateColumns) -> np.ndarray | float:
    if columns.area_index is None:
        return columns.origin_offset
    is_point = [bool(cell) and not cell.strip("0., ") for cell in chunk.get_column(columns.area_index)]
    return np.where(is_point, 0.0, columns.origin_offset)[:, np.newaxis]


def _detect_table_decimal_mark(stream: TableStream, indices: list[int]) -> str | None:
    # In a comma-separated file, only a quoted cell can contain a comma.
    if stream.separator != ";" and not stream.contains_character('"' if stream.separator == "," else ","):
        return "."
    cell_chunks = ([cell for index in indices for cell in chunk.get_column(index)] for chunk in stream.read_chunks())
    return detect_decimal_mark(cell_chunks, stream.separator)


def _find_headerless_table(path: PathLike, encoding: str, axis_count: int) -> TableStream:
    """Find `axis_count` numeric columns, possibly below title rows or elastix's `point` or `index` line and count."""
    candidates, (count, axes) = [], _AXIS_PHRASES[axis_count]
    # The comma has the lowest priority, since beside another separator it is a decimal mark.
    for separator in (*SEPARATORS[1:], SEPARATORS[0]):
        title: list[Row] = []
        for row in read_leading_rows(path, encoding, separator):
            if len(row.cells) >= axis_count and all(map(is_number, row.cells[:axis_count])):
                candidates.append((TableStream(path, encoding, separator, title, []), row))
                break
            title.append(row)
    if not candidates:
        if len(header := _find_probable_header(path, encoding)) >= 2:
            raise _create_columns_error(path, header, axis_count)
        formats = ".pts or GeoJSON" if axis_count == 2 else "or .pts"
        raise DrmimeError(f"{path}: contains no points; expected columns {axes}, {count} numeric columns, {formats}")
    stream, first_row = min(candidates, key=lambda candidate: len(candidate[0].title))
    preceding_row = next((row for row in reversed(stream.title) if "".join(row.cells).strip()), None)
    if (
        preceding_row
        and _get_declared_count(stream.title) is None
        and not _is_title(preceding_row.cells, first_row.cells)
    ):
        if len(cells := _strip_cells(preceding_row.cells)) >= 2 and not any(map(is_number, cells)):
            raise _create_columns_error(path, cells, axis_count)
        raise DrmimeError(f"{path}: line {preceding_row.line} is neither a point nor a header with the columns {axes}")
    return stream


def _find_probable_header(path: PathLike, encoding: str) -> list[str]:
    """Return the first of the widest leading rows, for an error message."""
    for separators in (SEPARATORS[:-1], " "):
        rows = (row.cells for separator in separators for row in read_leading_rows(path, encoding, separator))
        if len(cells := max((cells for cells in rows if not any(map(is_number, cells))), key=len, default=[])) >= 2:
            return _strip_cells(cells)
    return []


def _create_columns_error(path: PathLike, header: list[str], axis_count: int) -> DrmimeError:
    example = ",".join("XYZ"[:axis_count])
    qualifier = " for a volume" if axis_count == 3 else ""
    return DrmimeError(
        f"{path}: has no known coordinate columns{qualifier} among {format_column_names(header)}; "
        f'name them {_AXIS_PHRASES[axis_count][1]}, or select them with `columns="{example}"` (in pixels)'
    )


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _is_title(cells: list[str], first_point_cells: list[str]) -> bool:
    """Return False if the row above headerless columns may be a header in another order, or a mistyped point."""
    nonempty_cells = _strip_cells(cells)
    if nonempty_cells[0].startswith("#"):
        return not (
            len(nonempty_cells) >= 2
            and (is_number(nonempty_cells[1]) or [*map(infer_axis, nonempty_cells[:2])] == [1, 0])
        )
    has_header_width = len(nonempty_cells) == 2 or (len(nonempty_cells) > 2 and len(cells) == len(first_point_cells))
    return not (has_header_width or is_number(nonempty_cells[0]) or nonempty_cells[0].casefold() in ("x", "y"))


def _get_declared_count(title: list[Row]) -> int | None:
    """Return the point count of an elastix .pts file, or None if `title` is not its preamble."""
    lines = [line for row in title if (line := "".join(row.cells).strip().casefold())]
    if lines and lines[-1].isdecimal() and len(lines[-1]) < 20 and lines[:-1] in ([], ["point"], ["index"]):
        return int(lines[-1])
    return None


def _validate_headerless_rows(stream: TableStream, chunk: RowChunk, axis_count: int) -> None:
    count, axes = _AXIS_PHRASES[axis_count]
    for line_number, cells in zip(chunk.line_numbers, chunk.rows, strict=True):
        if len(cells) > axis_count and any(map(is_number, cells[axis_count:])):
            raise DrmimeError(f"{stream.path}: line {line_number} has over {count} numbers; add a header with {axes}")
