"""In-place transformation of a batch of decoded GeoJSON objects, with one call to the transform."""

from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np

from drmime.geometry.point_map import QUALITY_KEY, PointMap
from drmime.io.point_columns import DECIMALS

# QuPath gives a cell a second outline, `nucleusGeometry`.
CHILD_KEYS = ("features", "geometry", "nucleusGeometry", "geometries")
NESTED_OBJECTS_KEY = "childObjects"
"""The property in which QuPath nests features."""
ELLIPSE_KEY = "isEllipse"
"""QuPath replaces a geometry with this flag by the axis-aligned ellipse in its bounding box."""
OBJECT_KEYS = frozenset((*CHILD_KEYS, "coordinates"))


class QualityError(Exception):
    """Valid GeoJSON to which the quality property cannot be added."""


class GeometryBatch:
    """Methods raise ValueError for a value that is not GeoJSON."""

    def __init__(self, *, adds_quality: bool = False) -> None:
        self._adds_quality = adds_quality
        self._features: list[tuple[dict[str, Any], int, int]] = []
        """Each feature's properties, and the range of the sequences of its own geometries."""
        self._sequences: list[list[Any]] = []
        """Lists of positions."""
        self._is_polyline: list[bool] = []
        self._points: list[tuple[list[Any], list[Any]]] = []
        """Each Point's position, and the one-element sequence that represents it."""
        self._boxes: list[tuple[Any, int, int]] = []
        """Each `bbox`, and the range of the sequences that it bounds."""

    def add_object(self, node: Any, *, is_in_feature: bool = False) -> None:
        """Add a collection, a feature, a geometry, or a list of them."""
        if isinstance(node, list):
            for item in node:
                self.add_object(item, is_in_feature=is_in_feature)
        elif isinstance(node, dict) and not OBJECT_KEYS.isdisjoint(node):
            start = len(self._sequences)
            node.pop(ELLIPSE_KEY, None)
            is_feature = "geometry" in node
            if "coordinates" in node:
                if self._adds_quality and not is_in_feature:
                    raise QualityError("has a geometry outside a feature, which cannot hold the property")
                self.add_coordinates(node["coordinates"], is_polyline=node.get("type") == "LineString")
            for key in CHILD_KEYS:
                if key in node:
                    self.add_object(node[key], is_in_feature=is_in_feature or is_feature)
            if self._adds_quality and is_feature:
                self._add_feature(node, start)
            properties = node.get("properties")
            if isinstance(properties, dict) and isinstance(children := properties.get(NESTED_OBJECTS_KEY), list):
                self.add_object(children)
            if "bbox" in node:
                self._boxes.append((node["bbox"], start, len(self._sequences)))
        elif node is not None:
            raise ValueError(f"expected a feature or a geometry, found {_format_value(node)}")

    def _add_feature(self, feature: dict[str, Any], start: int) -> None:
        properties = feature["properties"] = feature.get("properties") or {}
        if not isinstance(properties, dict):
            raise ValueError(f"expected properties as an object, found {_format_value(properties)}")
        if QUALITY_KEY in properties:
            raise QualityError("already has the property")
        properties[QUALITY_KEY] = False
        self._features.append((properties, start, len(self._sequences)))

    def add_coordinates(self, coordinates: Any, *, is_polyline: bool = True) -> None:
        """`is_polyline` applies to a flat list of positions; lists nested more deeply are always polylines."""
        if not isinstance(coordinates, list):
            raise _create_position_error(coordinates)
        if not coordinates:
            return
        first = coordinates[0]
        if isinstance(first, list) and (not first or isinstance(first[0], list)):
            for part in coordinates:
                self.add_coordinates(part)
            return
        if not isinstance(first, list):
            position, coordinates = coordinates, [coordinates]
            self._points.append((position, coordinates))
        self._sequences.append(coordinates)
        self._is_polyline.append(is_polyline)

    def transform_vertices(self, point_map: PointMap, origin_offset: float) -> np.ndarray:
        """Replace the positions and bounding boxes, and return the (N, 2) output vertices."""
        positions = list(chain.from_iterable(self._sequences))
        if not positions:
            return np.empty((0, 2))
        vertices, has_extra_axes = _parse_positions(positions)
        lengths = [len(sequence) for sequence in self._sequences]
        boundaries = np.cumsum([0, *lengths])
        if point_map.is_verified:
            is_verified = point_map.is_verified(vertices - origin_offset)
            for properties, start, stop in self._features:
                properties[QUALITY_KEY] = start < stop and bool(is_verified[boundaries[start] : boundaries[stop]].all())
        starts_edge = np.repeat(self._is_polyline, lengths)
        starts_edge[boundaries[1:] - 1] = False
        mapped, source_indices = point_map.transform_polylines(vertices - origin_offset, np.flatnonzero(starts_edge))
        mapped = np.round(mapped + origin_offset, DECIMALS) + 0.0

        new_positions = mapped.tolist()
        if has_extra_axes:
            for position, source_index in zip(new_positions, source_indices.tolist(), strict=True):
                position += _interpolate_extra_axes(positions, source_index)
        new_boundaries = np.searchsorted(source_indices, boundaries).tolist()
        for sequence, (start, stop) in zip(self._sequences, pairwise(new_boundaries), strict=True):
            sequence[:] = new_positions[start:stop]
        for position, sequence in self._points:
            position[:] = sequence[0]
        for box, start, stop in self._boxes:
            update_bounding_box(box, mapped[new_boundaries[start] : new_boundaries[stop]])
        return mapped


def update_bounding_box(box: Any, vertices: np.ndarray) -> None:
    if isinstance(box, list) and len(box) >= 4 and len(vertices):
        half = len(box) // 2
        box[:2], box[half : half + 2] = vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()


def _parse_positions(positions: list[Any]) -> tuple[np.ndarray, bool]:
    """Return (N, 2) x and y, and whether any position has more than two elements."""
    if set(map(type, positions)) == {list} and min(lengths := set(map(len, positions))) >= 2:
        has_extra_axes = max(lengths) > 2
        values = list(chain.from_iterable([position[:2] for position in positions] if has_extra_axes else positions))
        if set(map(type, values)) <= {int, float} and np.isfinite(array := np.array(values, np.float64)).all():
            return array.reshape(-1, 2), has_extra_axes
    if len(positions) > 1:
        # Raises for the first invalid position.
        for position in positions:
            _parse_positions([position])
    raise _create_position_error(positions[0])


def _create_position_error(value: Any) -> ValueError:
    return ValueError(f"expected a position [x, y], found {_format_value(value)}")


def _format_value(value: Any) -> str:
    return msgspec.json.encode(value).decode()[:40]


def _interpolate_extra_axes(positions: list[Any], source_index: float) -> list[Any]:
    index, fraction = int(source_index), source_index % 1
    if not fraction:
        return positions[index][2:]
    return [
        start + fraction * (end - start) if start != end and {type(start), type(end)} <= {int, float} else start
        for start, end in zip(positions[index][2:], positions[index + 1][2:], strict=False)
    ]
