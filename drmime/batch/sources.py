"""The pairs that a FIRE directory, an ANHIR cover table, a table of pairs or a directory of images lists."""

import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from drmime.batch.columns import OPTION_COLUMNS, RowOptions, normalize_option_cell, read_user_columns
from drmime.batch.names import make_safe_names
from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike, translate_os_errors
from drmime.io.batch_results import BATCH_FILE_NAMES, SourceKind
from drmime.io.formats import get_image_stem, has_image_suffix
from drmime.io.image import Size
from drmime.io.points import Points, read_points
from drmime.io.tables import Table, normalize_column_name, read_table
from drmime.io.text import read_text
from drmime.outputs.pair import Inputs, Selection, make_default_name

log = logging.getLogger("drmime")

_MASK_COLUMNS = ("fixed_mask", "moving_mask")
_LABEL_COLUMNS = ("fixed_labels", "moving_labels")
_FILE_COLUMNS = ("fixed", "moving", "fixed_points", "moving_points")
_FIRE_IMAGE = re.compile(r"([^.].*)_([12])\.\w+")
_FIRE_POINTS = re.compile(r"control_points_(.+)_1_2\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """One pair of a source. Paths are absolute, since a cluster's workers start elsewhere."""

    name: str
    inputs: Inputs
    fixed_points: Path | None = None
    moving_points: Path | None = None
    control_points: Path | None = None
    """FIRE's file with the landmarks of both images."""
    declared_size: Size | None = None
    """The fixed image's size according to the source, used for scoring if that image is missing."""
    problem: str = ""
    """The reason why the source's row is invalid; empty if it is valid."""
    options: RowOptions = field(default_factory=RowOptions)
    """Its channels and planes are already applied to `inputs`."""
    batch_selection: Selection | None = None
    """The selection without the row's masks, channels and planes. None if the source has no rows."""
    columns: dict[str, str] = field(default_factory=dict)
    """The user's own cells."""
    label_files: tuple[Path, Path] | None = None
    """The fixed and the moving label image."""
    physical: bool = False
    """Whether the landmarks and start points are physical coordinates."""

    @property
    def files(self) -> list[Path]:
        landmark_files = filter(None, (self.fixed_points, self.moving_points, self.control_points))
        return [*self.inputs.files, *landmark_files, *(self.options.start_files or ()), *(self.label_files or ())]

    @property
    def file_names(self) -> tuple[str, str]:
        """The fixed and moving file names, with undecodable bytes replaced."""
        fixed, moving = (path.name.encode(errors="replace").decode() for path in self.inputs.files[:2])
        return fixed, moving

    def read_landmarks(self, side: str, dimension: int = 2) -> Points | None:
        """The "fixed" or "moving" landmarks, if the source has them."""
        if self.control_points:
            return Points(np.hsplit(_read_control_points(self.control_points), 2)[side == "moving"], _format_csv)
        path = self.moving_points if side == "moving" else self.fixed_points
        return read_points(path, dimension) if path else None


@dataclass(frozen=True)
class Source:
    path: Path
    kind: SourceKind
    entries: list[Entry]
    cover: Table | None = None
    """ANHIR's table, a row for each entry."""

    def strip_root(self, message: str) -> str:
        """Make the paths in `message` relative to the source, whose parent directories may identify a patient."""
        root = self.path if self.kind in ("fire", "images") else self.path.parent
        return message.replace(f"{root}{os.sep}", "")


def read_source(
    path: PathLike, fixed: PathLike | None = None, selection: Selection | None = None, physical: bool = False
) -> Source:
    """List the pairs with safe, distinct names. Missing image files are not an error at this stage."""
    path, selection = Path(path).absolute(), (selection or Selection()).make_absolute()
    with translate_os_errors(path, "read"):
        if path.is_dir():
            source = (
                _read_image_directory(path, Path(fixed).absolute(), selection)
                if fixed
                else _read_fire_directory(path, selection)
            )
        elif fixed:
            raise DrmimeError(f"{path}: is not a directory; `fixed=` requires a directory of moving images")
        else:
            table = read_table(path, ("fixed", "moving"), ("Source image", "Target image"))
            source = (
                _read_pair_table(table, selection) if table.has_column("fixed") else _read_anhir_table(table, selection)
            )
    if not source.entries:
        raise DrmimeError(f"{path}: holds no {'images to register' if fixed else 'pairs'}")

    requested = [entry.name for entry in source.entries]
    names = make_safe_names(requested, BATCH_FILE_NAMES)
    if changed := [f"{old!r} is {new!r}" for old, new in zip(requested, names, strict=True) if old != new]:
        log.info("Renamed %d pair(s), to be safe and distinct as directories: %s", len(changed), ", ".join(changed[:3]))
    entries = [replace(entry, name=name, physical=physical) for entry, name in zip(source.entries, names, strict=True)]
    return replace(source, entries=entries)


def _read_image_directory(directory: Path, fixed: Path, selection: Selection) -> Source:
    with translate_os_errors(fixed, "read"):
        fixed.stat()
    excluded_paths = {os.path.realpath(path) for path in (fixed, *selection.files)}
    files = [file for file in sorted(directory.iterdir()) if not file.name.startswith(".")]
    files = [file for file in files if not file.is_dir() or file.suffix.lower() == ".zarr"]
    files = [file for file in files if os.path.realpath(file) not in excluded_paths]
    if ignored_names := [file.name for file in files if not has_image_suffix(file)]:
        log.info("Left out %d file(s) not named as images, such as %s", len(ignored_names), ignored_names[0])
    entries = [Entry(get_image_stem(file), Inputs(fixed, file, selection)) for file in files if has_image_suffix(file)]
    return Source(directory, "images", entries)


def _read_fire_directory(directory: Path, selection: Selection) -> Source:
    children = {normalize_column_name(child.name): child for child in directory.iterdir() if child.is_dir()}
    if "images" not in children and "fire" in children:  # The archive has a top-level directory.
        return _read_fire_directory(children["fire"], selection)
    images = {
        match.groups(): file
        for file, match in _match_files(children.get("images"), _FIRE_IMAGE)
        if has_image_suffix(file)
    }
    points = {match[1]: file for file, match in _match_files(children.get("groundtruth"), _FIRE_POINTS)}
    if not images:
        raise DrmimeError(
            f"{directory}: is not a FIRE directory (with Images/NAME_1.jpg and NAME_2.jpg); "
            "name a table of pairs, or give `fixed=` for a directory of moving images"
        )
    entries = []
    for name in sorted({*points, *(name for name, _ in images)}):
        # A missing file gets its conventional name, so that it is reported as missing.
        fixed, moving = (images.get((name, side), children["images"] / f"{name}_{side}.jpg") for side in "12")
        default_path = children["groundtruth"] / f"control_points_{name}_1_2.txt" if points else None
        entries.append(Entry(name, Inputs(fixed, moving, selection), control_points=points.get(name, default_path)))
    return Source(directory, "fire", entries)


def _read_pair_table(table: Table, selection: Selection) -> Source:
    user_columns = read_user_columns(table, ("name", *_FILE_COLUMNS, *_MASK_COLUMNS, *_LABEL_COLUMNS, *OPTION_COLUMNS))
    parts = _create_entries(table, selection, *_FILE_COLUMNS), table.get_column("name"), _read_row_options(table)
    entries = []
    label_cells = map(table.get_column, _LABEL_COLUMNS)
    for row, columns, entry, name, options, *cells in zip(table.rows, user_columns, *parts, *label_cells, strict=True):
        problem = options.describe_problem()
        fixed_labels, moving_labels = (_resolve_path(Path(table.path).parent, cell) for cell in cells)
        entries.append(
            replace(
                entry,
                name=name or entry.name,
                inputs=replace(entry.inputs, selection=replace(entry.inputs.selection, **options.selection_changes)),
                problem=entry.problem or (problem and f"{table.path}: line {row.line} {problem}"),
                options=options,
                batch_selection=selection,
                columns=columns,
                label_files=(fixed_labels, moving_labels) if fixed_labels and moving_labels else None,
            )
        )
    return Source(Path(table.path), "table", entries)


def _read_row_options(table: Table) -> list[RowOptions]:
    root = Path(table.path).parent

    def parse_cell(column: str, cell: str) -> Any:
        return _resolve_path(root, cell) if column.endswith("_points") else normalize_option_cell(column, cell)

    rows = zip(*map(table.get_column, OPTION_COLUMNS), strict=True)
    return [RowOptions(*map(parse_cell, OPTION_COLUMNS, cells)) for cells in rows]


def _read_anhir_table(table: Table, selection: Selection) -> Source:
    entries = _create_entries(table, selection, "Target image", "Source image", "Target landmarks", "Source landmarks")
    labels = (row.get_cell(0) for row in table.rows) if not table.header[0].strip() else map(str, range(len(entries)))
    columns = zip(entries, labels, table.get_column("status"), table.get_column("Image size [pixels]"), strict=True)
    entries = []
    for entry, label, status, shape in columns:
        withheld = status.casefold() != "training" and not os.path.exists(entry.fixed_points or "")
        sides = [int(side) for side in re.findall(r"\d{1,9}", shape)]
        entries.append(
            replace(
                entry,
                name=f"{label}_{entry.name}",
                fixed_points=None if withheld else entry.fixed_points,
                declared_size=(sides[1], sides[0]) if len(sides) == 2 else None,
            )
        )
    return Source(Path(table.path), "anhir", entries, table)


def _create_entries(table: Table, selection: Selection, *columns: str) -> list[Entry]:
    """An entry for each row; `columns` name the fixed and moving image, then the fixed and moving landmarks."""
    root = Path(table.path).parent
    entries = []
    for row, *cells in zip(table.rows, *map(table.get_column, (*columns, *_MASK_COLUMNS)), strict=True):
        fixed, moving, fixed_points, moving_points, fixed_mask, moving_mask = (
            _resolve_path(root, cell) for cell in cells
        )
        row_selection = replace(
            selection, fixed_mask=fixed_mask or selection.fixed_mask, moving_mask=moving_mask or selection.moving_mask
        )
        if fixed and moving:
            entries.append(
                Entry(
                    make_default_name(fixed, moving), Inputs(fixed, moving, row_selection), fixed_points, moving_points
                )
            )
        else:
            problem = f"{table.path}: line {row.line} has nothing under {columns[bool(fixed)]!r}"
            entries.append(
                Entry(f"line{row.line}", Inputs(Path(), Path()), fixed_points, moving_points, problem=problem)
            )
    return entries


def _resolve_path(root: Path, cell: str) -> Path | None:
    if not cell:
        return None
    path = root / os.path.expanduser(cell)
    return root / cell.replace("\\", "/") if "\\" in cell and not os.path.exists(path) else path  # Typed on Windows.


def _match_files(directory: Path | None, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    files = sorted(directory.iterdir()) if directory else []
    return [(file, match) for file in files if (match := pattern.fullmatch(file.name))]


def _read_control_points(path: Path) -> np.ndarray:
    rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
    try:
        values = np.array(rows, float)
    except ValueError:
        values = np.empty(0)
    if values.shape[1:] != (4,) or not np.isfinite(values).all():
        raise DrmimeError(f"{path}: must hold four numbers on each line, x1 y1 x2 y2, between spaces")
    return values


def _format_csv(xy: np.ndarray) -> str:
    return "x,y\n" + "".join(f"{x},{y}\n" for x, y in xy.tolist())
