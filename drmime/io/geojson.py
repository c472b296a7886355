"""Streaming transformation of GeoJSON files. As in QuPath, (0, 0) is the corner of the first pixel."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.point_map import QUALITY_KEY, PointMap
from drmime.io.atomic import PathLike
from drmime.io.geometries import (
    CHILD_KEYS,
    ELLIPSE_KEY,
    NESTED_OBJECTS_KEY,
    OBJECT_KEYS,
    GeometryBatch,
    QualityError,
    update_bounding_box,
)
from drmime.io.json_stream import JsonStream
from drmime.io.point_columns import CORNER_OFFSET
from drmime.io.text import open_text

_BATCH_LENGTH = 1 << 18
"""In input characters."""
_LIST_OF_POLYLINES = re.compile(r"\[\s*\[\s*\[")
_COMMA = msgspec.Raw(",")


@dataclass(frozen=True)
class GeoJsonFile:
    path: PathLike
    encoding: str
    origin_offset: float = CORNER_OFFSET

    def read_points(self) -> np.ndarray:
        """Return every vertex as (N, 2) pixels, with a pixel-centre origin."""
        chunks = [np.empty((0, 2))]

        def record_points(points: np.ndarray) -> np.ndarray:
            chunks.append(points)
            return points

        self.write_transformed(lambda text: None, PointMap(record_points))
        return np.concatenate(chunks)

    def write_transformed(self, write: Callable[[str], object], point_map: PointMap) -> int:
        """Pass the text of the transformed document to `write`, and return its vertex count."""
        vertex_count = 0
        # `write` is called outside the reader's generator, so that its errors are not reported as read errors.
        for text, batch_vertex_count in self._transform_batches(point_map):
            write(text)
            vertex_count += batch_vertex_count
        return vertex_count

    def _transform_batches(self, point_map: PointMap) -> Iterator[tuple[str, int]]:
        with open_text(self.path, self.encoding) as file:
            stream = JsonStream(file)
            try:
                yield from _Rewriter(stream, point_map, self.origin_offset).rewrite_document()
            except json.JSONDecodeError as error:
                problem = f"{error.msg.removesuffix(' at')} at character {stream.get_error_offset(error) + 1}"
                raise DrmimeError(f"{self.path}: is damaged or not JSON: {problem}") from error
            except QualityError as error:
                raise DrmimeError(f"{self.path}: {error} {QUALITY_KEY}, which `quality=True` adds") from error
            except RecursionError as error:
                raise DrmimeError(f"{self.path}: is nested deeper than the recursion limit") from error
            except UnicodeDecodeError:
                raise
            except (ValueError, OverflowError) as error:
                raise DrmimeError(f"{self.path}: is not valid GeoJSON: {error}") from error


_Batches = Iterator[tuple[str, int]]
"""Output text, and the count of vertices in it."""


class _Rewriter:
    """Queues the values that fit the stream's buffer, and descends into those that do not."""

    def __init__(self, stream: JsonStream, point_map: PointMap, origin_offset: float) -> None:
        self._stream, self._point_map, self._origin_offset = stream, point_map, origin_offset
        self._adds_quality = point_map.is_verified is not None
        self._batch = GeometryBatch(adds_quality=self._adds_quality)
        self._batch_offset = 0
        self._queue: list[Any] = []
        """Output in order: values that `_batch` will modify, and punctuation as `msgspec.Raw`."""
        self._extrema: list[np.ndarray] = [np.empty((0, 2))]
        """For each open object, the minimum and the maximum of its vertices so far."""

    def rewrite_document(self) -> _Batches:
        # Newline-delimited GeoJSON has several top-level values.
        while self._stream.peek_character():
            yield from self._rewrite_value()
            self._queue.append(msgspec.Raw("\n"))
        yield self._flush_batch()

    def _rewrite_value(self, *, is_coordinates: bool = False) -> _Batches:
        stream = self._stream
        is_complete, value = stream.decode_buffered_value()
        if not is_complete:
            if stream.matches_pattern(_LIST_OF_POLYLINES) if is_coordinates else stream.peek_character() == "[":
                self._queue.append(msgspec.Raw("["))
                for index in stream.iterate_array():
                    if index:
                        self._queue.append(_COMMA)
                    yield from self._rewrite_value(is_coordinates=is_coordinates)
                self._queue.append(msgspec.Raw("]"))
                return
            if not is_coordinates and stream.peek_character() == "{":
                yield from self._rewrite_object()
                return
            value = stream.decode_value()
        (self._batch.add_coordinates if is_coordinates else self._batch.add_object)(value)
        self._queue.append(value)
        if stream.offset - self._batch_offset >= _BATCH_LENGTH:
            yield self._flush_batch()

    def _rewrite_object(self) -> _Batches:
        """Members that depend on later ones, `bbox` and a flat `coordinates`, move to the end of the object."""
        stream, keys, members = self._stream, set(), {}
        buffered: dict[str, Any] = {}
        yield self._flush_batch()
        self._extrema.append(np.empty((0, 2)))
        self._queue.append(opening := msgspec.Raw("{"))
        for key in stream.iterate_object():
            keys.add(key)
            if self._adds_quality and key not in ("features", "bbox"):
                # The property depends on the geometry, which may follow it, so a feature is not streamed.
                buffered[key] = stream.decode_value()
                continue
            if key in ("bbox", ELLIPSE_KEY) or (
                key == "coordinates" and not stream.matches_pattern(_LIST_OF_POLYLINES)
            ):
                members[key] = stream.decode_value()
                continue
            self._queue_key(key, is_first=bool(self._queue) and self._queue[-1] is opening)
            if key in CHILD_KEYS or key == "coordinates":
                yield from self._rewrite_value(is_coordinates=key == "coordinates")
            elif key == "properties" and stream.peek_character() == "{":
                yield from self._rewrite_properties()
            else:
                members[key] = stream.decode_value()
                self._queue.append(members[key])
        if OBJECT_KEYS.isdisjoint(keys):
            raise ValueError(f"expected a feature or a geometry, found the keys {str(sorted(keys))[:40]}")
        if not OBJECT_KEYS.isdisjoint(buffered):
            self._batch.add_object(buffered)
        for key, value in buffered.items():
            self._queue_key(key, is_first=bool(self._queue) and self._queue[-1] is opening)
            self._queue.append(value)
        if "coordinates" in members:
            self._queue_key("coordinates", is_first=bool(self._queue) and self._queue[-1] is opening)
            self._batch.add_coordinates(members["coordinates"], is_polyline=members.get("type") == "LineString")
            self._queue.append(members["coordinates"])
        yield self._flush_batch()
        extrema = self._extrema.pop()
        self._extend_extrema(extrema)
        if "bbox" in members:
            update_bounding_box(members["bbox"], extrema)
            self._queue_key("bbox", is_first=False)
            self._queue.append(members["bbox"])
        self._queue.append(msgspec.Raw("}"))

    def _rewrite_properties(self) -> _Batches:
        self._queue.append(msgspec.Raw("{"))
        for index, key in enumerate(self._stream.iterate_object()):
            self._queue_key(key, is_first=not index)
            if key == NESTED_OBJECTS_KEY and self._stream.peek_character() == "[":
                yield from self._rewrite_value()
            else:
                self._queue.append(self._stream.decode_value())
        self._queue.append(msgspec.Raw("}"))

    def _queue_key(self, key: str, *, is_first: bool) -> None:
        self._queue.append(msgspec.Raw(f"{'' if is_first else ','}{json.dumps(key)}:"))

    def _extend_extrema(self, vertices: np.ndarray) -> None:
        if len(vertices):
            axes = np.concatenate([self._extrema[-1], vertices]).T
            self._extrema[-1] = np.array([(axis.min(), axis.max()) for axis in axes]).T

    def _flush_batch(self) -> tuple[str, int]:
        vertices = self._batch.transform_vertices(self._point_map, self._origin_offset)
        self._extend_extrema(vertices)
        text = b"".join(map(msgspec.json.encode, self._queue)).decode()
        self._batch, self._batch_offset, self._queue = (
            GeometryBatch(adds_quality=self._adds_quality),
            self._stream.offset,
            [],
        )
        return text, len(vertices)
