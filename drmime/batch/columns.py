"""The optional columns of a table of pairs: options of one row, and the user's own columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any, get_args

from drmime.config.settings import Model
from drmime.io.batch_results import RESULT_COLUMNS
from drmime.io.tables import Table, normalize_column_name


@dataclass(frozen=True)
class RowOptions:
    """Each field is a column. None, for an empty cell, selects the batch's option."""

    fixed_start_points: Path | None = None
    moving_start_points: Path | None = None
    model: str | None = None
    fixed_channel: str | None = None
    moving_channel: str | None = None
    fixed_plane: str | None = None
    moving_plane: str | None = None

    @property
    def start_files(self) -> tuple[Path, Path] | None:
        fixed, moving = self.fixed_start_points, self.moving_start_points
        return (fixed, moving) if fixed and moving else None

    @property
    def selection_changes(self) -> dict[str, Any]:
        """The fields of `Selection` that the row overrides."""
        return {name: value for name in SELECTION_COLUMNS if (value := getattr(self, name))}

    def describe_problem(self) -> str:
        if self.model not in (None, *get_args(Model)):
            return f"has {self.model!r} under 'model'; expected one of {', '.join(get_args(Model))}"
        if (self.fixed_start_points or self.moving_start_points) and not self.start_files:
            return "needs both 'fixed_start_points' and 'moving_start_points', or neither"
        return ""


OPTION_COLUMNS = tuple(field.name for field in fields(RowOptions))
SELECTION_COLUMNS = ("fixed_channel", "moving_channel", "fixed_plane", "moving_plane")


def normalize_option_cell(column: str, cell: str) -> str | None:
    if column == "model":
        return "".join(cell.split()).lower() or None
    # pandas writes the integers of a column that has empty cells as 2.0.
    return re.sub(r"\A(\d+)\.0\Z", r"\1", cell) or None


def read_user_columns(table: Table, known_columns: Iterable[str]) -> list[dict[str, str]]:
    """For each row, the cells outside `known_columns`, by a name that is unique in results.csv."""
    known_keys = set(map(normalize_column_name, known_columns))
    names = {
        index: name.strip() or f"column_{index + 1}"
        for index, name in enumerate(table.header)
        if normalize_column_name(name) not in known_keys
        and (name.strip() or any(row.get_cell(index) for row in table.rows))
    }
    result_keys = set(map(normalize_column_name, RESULT_COLUMNS))
    original_names, used_names = set(names.values()), set()
    for index, name in names.items():
        if (is_reserved := normalize_column_name(name) in result_keys) or name in used_names:
            stem = f"table_{name}" if is_reserved else name
            candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            names[index] = next(each for each in candidates if each not in original_names and each not in used_names)
        used_names.add(names[index])
    return [{name: row.get_cell(index) for index, name in names.items()} for row in table.rows]
