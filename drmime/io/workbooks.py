"""Excel workbooks, as rows of text."""

import datetime
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike
from drmime.io.image import translate_decoder_errors

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


@dataclass(frozen=True)
class Sheet:
    path: Path
    worksheet: Any

    @property
    def name(self) -> str:
        return self.worksheet.title

    @cached_property
    def rows(self) -> dict[int, list[str]]:
        """The non-empty rows by number, from 1. Every cell of a merged range has the range's value."""
        # `iter_rows` would create every cell up to the last formatted one, which may be in row 1,048,576.
        texts = {position: _format_cell(cell) for position, cell in self.worksheet._cells.items()}
        used_rows = {row for (row, _), text in texts.items() if text.strip()}
        for area in self.worksheet.merged_cells.ranges:
            texts |= dict.fromkeys(area.cells, texts.get((area.min_row, area.min_col), ""))
        positions = sorted(position for position, text in texts.items() if text and position[0] in used_rows)
        return {
            row: [texts.get((row, column), "") for column in range(1, max(group)[1] + 1)]
            for row, group in groupby(positions, key=lambda position: position[0])
        }

    def check_formulas(self) -> None:
        """Raise DrmimeError for a formula without a stored result, which would read as an empty cell."""
        for cell in _load_workbook(self.path, data_only=False)[self.name]._cells.values():
            if cell.data_type == "f":
                result = self.worksheet[cell.coordinate]
                if result.value is None and result.data_type == "n":
                    raise DrmimeError(
                        f"{self.path}: cell {cell.coordinate} has a formula without a stored result; "
                        "open the workbook in a spreadsheet program and save it"
                    )


def iterate_sheets(path: PathLike) -> Iterator[Sheet]:
    """Yield the visible worksheets in order."""
    for worksheet in _load_workbook(Path(path), data_only=True).worksheets:
        if worksheet.sheet_state == "visible":
            yield Sheet(Path(path), worksheet)


def _load_workbook(path: Path, *, data_only: bool) -> Any:
    from openpyxl import load_workbook

    with translate_decoder_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About features that saving would drop.
        return load_workbook(path, data_only=data_only, keep_links=False)


def _format_cell(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool(value):
            return str(value).upper()
        case int(value) if re.fullmatch("0+", cell.number_format):  # An identifier that is displayed as 007.
            return str(value).zfill(len(cell.number_format))
        case float(value):
            return f"{value:.15g}"  # The precision of a spreadsheet.
        case datetime.datetime() as value if value.time() == datetime.time():
            return value.date().isoformat()
        case value:
            return str(value)
