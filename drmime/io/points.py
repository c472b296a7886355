"""Point files: tables, napari's CSV, elastix's .pts and GeoJSON. Everything but the coordinates is copied."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.point_map import PointMap
from drmime.io.atomic import PathLike, atomic_path, write_text
from drmime.io.geojson import GeoJsonFile
from drmime.io.point_columns import DECIMALS, ORIGIN_OFFSETS
from drmime.io.point_tables import PointTable, open_point_table
from drmime.io.text import detect_encoding, open_text

PointFile = PointTable | GeoJsonFile

_JSON_START = re.compile(r'(?P<comment>(?:\s*+(?:(?:#|//)[^\n]*+|/\*(?s:.*?)\*/))*+)\s*(\{\s*["}]|\[\s*[\[\]{])')
_PREFIX_LENGTH = 1 << 16


def open_point_file(
    path: PathLike, column_names: Sequence[Sequence[str]] = (), origin: str | None = None, axis_count: int = 2
) -> PointFile:
    """Detect the format of `path` from its content.

    Each sequence in `column_names` names a table's x, y[, z] columns. `origin`, "centre" or "corner", is the position
    of (0, 0) in the first pixel. By default both follow from the format and the header.
    """
    encoding = detect_encoding(path)
    with open_text(path, encoding) as file:
        is_json = _JSON_START.match(file.read(_PREFIX_LENGTH))
    if not is_json:
        return open_point_table(path, encoding, column_names, origin, axis_count)
    if axis_count != 2:
        raise DrmimeError(f"{path}: is GeoJSON, which is planar; give a volume's points as a table with x, y and z")
    if is_json["comment"]:
        raise DrmimeError(f"{path}: is GeoJSON that starts with a comment, which JSON does not allow; remove it")
    if column_names:
        raise DrmimeError(f"{path}: is GeoJSON, but `columns=` applies only to tables")
    return GeoJsonFile(path, encoding, ORIGIN_OFFSETS[origin or "corner"])


def write_transformed_points(point_file: PointFile, output_path: PathLike, point_map: PointMap) -> int:
    """Stream `point_file` through `point_map` into `output_path`, and return the count of points written."""

    def transform_points(points: np.ndarray) -> np.ndarray:
        return _require_finite(point_map.transform_points(points), output_path)

    with (
        np.errstate(all="ignore"),
        atomic_path(output_path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8", newline="") as file,
    ):
        return point_file.write_transformed(file.write, replace(point_map, transform_points=transform_points))


@dataclass(frozen=True)
class Points:
    """Landmarks in memory."""

    xy: np.ndarray
    """(N, axes) pixels, with the origin at the centre of the first pixel."""
    render: Callable[[np.ndarray], str]
    """Returns the file's text with `xy` replaced by the argument."""

    def write(self, path: PathLike, xy: np.ndarray) -> None:
        """Write the same file with the coordinates `xy`."""
        write_text(path, self.render(np.round(_require_finite(xy, path), DECIMALS)))


def read_points(path: PathLike, axis_count: int = 2) -> Points:
    point_file = open_point_file(path, axis_count=axis_count)
    return Points(point_file.read_points(), partial(_format_with_points, point_file))


def _format_with_points(point_file: PointFile, xy: np.ndarray) -> str:
    def take_points(points: np.ndarray) -> np.ndarray:
        nonlocal xy
        taken, xy = xy[: len(points)], xy[len(points) :]
        return taken

    if isinstance(point_file, PointTable):
        point_file = replace(point_file, column_sets=point_file.column_sets[:1])
    parts: list[str] = []
    point_file.write_transformed(parts.append, PointMap(take_points))
    return "".join(parts)


def _require_finite(points: np.ndarray, output_path: PathLike) -> np.ndarray:
    # Rounding multiplies by 10 ** DECIMALS, which must not overflow either.
    if not (np.abs(points) < np.finfo(np.float64).max / 10**DECIMALS).all():
        raise DrmimeError(f"{output_path}: cannot be written: the transform maps a point to infinity")
    return points
