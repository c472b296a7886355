"""Conversion of in-memory points, as arrays or as tables with named columns, to float64 arrays."""

from typing import Any

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.point_columns import (
    CoordinateColumns,
    find_coordinate_columns,
    format_column_names,
    infer_axis,
    validate_columns,
)


def convert_points(points: Any, axis_count: int = 2) -> np.ndarray:
    """Return `points` as (..., axis_count) float64 pixels in the order x, y[, z], with a pixel-centre origin.

    An array keeps its shape. A table (a pandas, polars or Arrow table, a structured array or a mapping) is read by
    column name, with the names and origins of point files.
    """
    try:
        labels = _get_column_labels(points)
        array = np.asarray(points, np.float64) if labels is None else _read_columns(points, labels, axis_count)
    except (TypeError, ValueError) as error:
        raise DrmimeError(f"points: {error}") from error
    if array.size and array.shape[-1:] != (axis_count,):
        raise DrmimeError(f"points must be (N, {axis_count}), with x before y, not {array.shape}")
    return array


def _get_column_labels(points: Any) -> list[Any] | None:
    if names := getattr(getattr(points, "dtype", None), "names", None):
        return list(names)
    if hasattr(points, "keys"):
        return list(points.keys())
    # Arrow's `columns` are the data, so `column_names` has priority.
    for attribute in ("column_names", "columns"):
        if hasattr(points, attribute):
            return list(getattr(points, attribute))
    return None


def _read_columns(table: Any, labels: list[Any], axis_count: int) -> np.ndarray:
    header = [str(label) for label in labels]
    columns = next(iter(find_coordinate_columns(header, axis_count)), None) or _order_columns(header, axis_count)
    validate_columns(header, columns)
    array = np.stack([np.asarray(table[labels[index]], np.float64) for index in columns.indices], axis=-1)
    if columns.area_index is None:
        return array - columns.origin_offset
    has_area = np.asarray(table[labels[columns.area_index]], np.float64) != 0
    return array - columns.origin_offset * has_area[..., np.newaxis]


def _order_columns(header: list[str], axis_count: int) -> CoordinateColumns:
    """Order exactly `axis_count` columns by the axis words in their names or, without any, by position."""
    axes = [infer_axis(name) for name in header]
    if len(header) == axis_count and all(axis in (None, index) for index, axis in enumerate(axes)):
        return CoordinateColumns(tuple(range(axis_count)))
    if len(header) == axis_count and set(axes) == set(range(axis_count)):
        return CoordinateColumns(tuple(map(axes.index, range(axis_count))))
    raise ValueError(f"expected the columns {', '.join('xyz'[:axis_count])}, found {format_column_names(header)}")
