"""The column names under which programs store coordinates, and the pixel origin that each name implies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from drmime.io.tables import normalize_column_name

DECIMALS = 6
"""Of written coordinates."""
CORNER_OFFSET = 0.5
"""The coordinate of the first pixel's centre when the origin is that pixel's corner."""
ORIGIN_OFFSETS = {"centre": 0.0, "corner": CORNER_OFFSET}

# Templates of column keys with their origin offsets, in order of priority. `{}` is the axis letter.
_LETTER_TEMPLATES = {
    "{}": 0.0,
    "{}px": 0.0,
    "{}centroid": 0.0,  # MCMICRO
    "centroid{}": 0.0,
    "centroid{}px": CORNER_OFFSET,  # QuPath
    "{}m": CORNER_OFFSET,  # ImageJ's centre of mass
    "locationcenter{}": 0.0,  # CellProfiler
    "areashapecenter{}": 0.0,
}
# napari and scikit-image number the axes in array order, so x has the highest number.
_NUMBERED_PREFIXES = ("axis", "centroid", "centroidweighted", "weightedcentroid")
_IMAGEJ_SPECIFIC_COLUMNS = frozenset(("XM", "BX", "Perim.", "Circ.", "Feret", "IntDen", "RawIntDen", "%Area", "XStart"))
_IMAGEJ_GENERIC_COLUMNS = frozenset(("Area", "Mean", "StdDev", "Mode", "Min", "Median", "Major", "Skew", "Kurt"))
_PHYSICAL_UNIT = re.compile(r"[\s_(\[]([\u00b5\u03bcunmc]m|microns?)[)\]]?\s*$", re.IGNORECASE)
_AXIS_WORDS = {"x": 0, "col": 0, "cols": 0, "column": 0, "y": 1, "row": 1, "rows": 1, "z": 2}
_MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class CoordinateColumns:
    """The columns that contain one point per row."""

    indices: tuple[int, ...]
    """Of x, y and, for three axes, z."""
    origin_offset: float = 0.0
    """The value that denotes the centre of the first pixel."""
    area_index: int | None = None
    """ImageJ's `Area` column. A row in which it is 0 is a point selection, whose origin offset is 0."""


def find_coordinate_columns(header: Sequence[str], axis_count: int = 2) -> list[CoordinateColumns]:
    """Return every known set of coordinate columns in `header`, in order of priority."""
    indices = {_normalize_name(name): index for index, name in enumerate(header)}
    candidates = [
        ([key.format(axis) for axis in "xyz"[:axis_count]], offset) for key, offset in _LETTER_TEMPLATES.items()
    ]
    for prefix in _NUMBERED_PREFIXES:
        keys = [key for axis in range(9, -1, -1) if (key := f"{prefix}{axis}") in indices]
        candidates.append((keys[:axis_count], 0.0))
    return [
        _apply_imagej_origin(CoordinateColumns(tuple(indices[key] for key in keys), offset), header)
        for keys, offset in candidates
        if len(keys) == axis_count and all(key in indices for key in keys)
    ]


def select_coordinate_columns(header: Sequence[str], names: Sequence[str]) -> CoordinateColumns | None:
    """Return the columns `names`, with their known origin if they have one, or None if `header` lacks any."""
    # An exact match has priority, which distinguishes `x` from `X`.
    stripped, keys = [name.strip() for name in header], list(map(normalize_column_name, header))
    if not all(normalize_column_name(name) in keys for name in names):
        return None
    indices = tuple(
        stripped.index(name) if name in stripped else keys.index(normalize_column_name(name)) for name in names
    )
    for known in find_coordinate_columns(header, len(names)):
        if set(known.indices) == set(indices):
            return CoordinateColumns(indices, known.origin_offset, known.area_index)
    return CoordinateColumns(indices)


def validate_columns(header: Sequence[str], columns: CoordinateColumns, *, match_case: bool = False) -> None:
    """Raise ValueError if one of `columns` has a duplicate name or a physical unit."""
    keys = [name.strip() if match_case else _normalize_name(name) for name in header]
    for index in columns.indices:
        if keys.count(keys[index]) > 1:
            raise ValueError(f"needs exactly one column named {keys[index]!r}")
        if unit := _PHYSICAL_UNIT.search(header[index]):
            raise ValueError(f"column {header[index]!r} is in {unit[1]}; convert the coordinates to pixels")


def infer_axis(name: str) -> int | None:
    """Return 0, 1 or 2 if the words of `name`, such as `pos_y` or `Row`, denote exactly one of x, y and z."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    axes = {_AXIS_WORDS[word.lower()] for word in words if word.lower() in _AXIS_WORDS}
    return axes.pop() if len(axes) == 1 else None


def format_column_names(header: Sequence[str]) -> str:
    """List `header` for an error message. Of a long header, the names that denote an axis come first."""
    names = [name.strip() for name in header if name.strip()]
    if len(names) > _MAX_LISTED_COLUMNS:
        names.sort(key=lambda name: infer_axis(name) is None)
    listing = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED_COLUMNS])
    return listing + (f" and {len(names) - _MAX_LISTED_COLUMNS:,} more" if len(names) > _MAX_LISTED_COLUMNS else "")


def _normalize_name(name: str) -> str:
    return re.sub(r"[(\[](?:px|pixels?)[)\]]$", "px", normalize_column_name(name))


def _apply_imagej_origin(columns: CoordinateColumns, header: Sequence[str]) -> CoordinateColumns:
    """`X` and `Y` beside ImageJ's measurements are centroids, which have a corner origin."""
    names = [name.strip() for name in header]
    if [names[index] for index in columns.indices[:2]] != ["X", "Y"]:
        return columns
    has_row_numbers = not names[0]
    if _IMAGEJ_SPECIFIC_COLUMNS.intersection(names) or (
        has_row_numbers and _IMAGEJ_GENERIC_COLUMNS.intersection(names)
    ):
        return CoordinateColumns(columns.indices, CORNER_OFFSET, names.index("Area") if "Area" in names else None)
    return columns
