"""A mask that is rasterized by region from the polygons of a GeoJSON file, such as QuPath's annotations."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.image import Image, Level, Size, get_box_shape, translate_decoder_errors
from drmime.io.reduction import compute_reduced_size
from drmime.io.text import read_text

_MIN_LEVEL_SIDE = 256
_STRIP_ROWS = 64
_MAX_COORDINATE = 1e12


class _Node(msgspec.Struct):
    """A collection, a feature or a geometry."""

    type: str = ""
    features: list["_Node"] = []
    geometries: list["_Node"] = []
    geometry: "_Node | None" = None
    coordinates: msgspec.Raw = msgspec.Raw(b"[]")


def open_polygon_mask(path: Path, size: Size) -> Image:
    """True at each pixel of an image of `size` whose centre is in a polygon. (0, 0) is the first pixel's corner."""
    read_edges = cache(partial(_read_edges, path))

    def read(factor: int, page: int, box: Box) -> np.ndarray:
        return _rasterize_edges(read_edges(), box, factor)[..., np.newaxis]

    factors = [2**level for level in range(max(1, (max(size) // _MIN_LEVEL_SIDE).bit_length()))]
    levels = tuple(
        Level(compute_reduced_size(size, factor), partial(read, factor), (float(factor), float(factor)))
        for factor in factors
    )
    return Image(path.name, np.dtype(bool), 1, levels, ImageGrid(size), path=path)


def _read_edges(path: Path) -> np.ndarray:
    """(N, 5): x and y of each edge's upper end, of its lower end, and the change of the winding number across it."""
    edges = []
    with translate_decoder_errors(path):
        for rings in _iterate_polygons(msgspec.json.decode(read_text(path), type=_Node | list[_Node])):
            for ring_index, ring in enumerate(rings):
                starts = np.array([position[:2] for position in ring])
                if starts.shape[1:] != (2,) or np.abs(starts).max() > _MAX_COORDINATE:
                    raise DrmimeError(f"{path}: is not valid GeoJSON: a ring is not a list of pixel positions [x, y]")
                ends = np.roll(starts, -1, axis=0)
                # Whatever their stored orientation, an outline counts 1 inside and a hole -1.
                orientation = np.sign(np.sum((starts[:, 0] + ends[:, 0]) * (starts[:, 1] - ends[:, 1]))) or 1
                direction = np.sign(ends[:, 1] - starts[:, 1])
                ordered = np.where(direction[:, np.newaxis] > 0, np.hstack([starts, ends]), np.hstack([ends, starts]))
                winding = direction * orientation * (-1 if ring_index else 1)
                edges.append(np.column_stack([ordered, winding])[direction != 0])
    if not edges:
        raise DrmimeError(f"{path}: has no Polygon or MultiPolygon to use as a mask")
    return np.concatenate(edges)


def _iterate_polygons(node: _Node | list[_Node]) -> Iterator[list[list[list[float]]]]:
    if isinstance(node, list):
        for child in node:
            yield from _iterate_polygons(child)
    elif node.type == "Polygon":
        yield msgspec.json.decode(node.coordinates, type=list[list[list[float]]])
    elif node.type == "MultiPolygon":
        yield from msgspec.json.decode(node.coordinates, type=list[list[list[list[float]]]])
    else:
        yield from _iterate_polygons([*node.features, *node.geometries, *filter(None, [node.geometry])])


def _rasterize_edges(edges: np.ndarray, box: Box, factor: int) -> np.ndarray:
    """Scan conversion by the non-zero winding rule, on the level that is reduced by `factor`."""
    row_count, column_count = get_box_shape(box)
    edges = edges[(edges[:, 3] > box[1] * factor) & (edges[:, 1] < box[3] * factor)]
    # Pixel centres are at the integers, from the box's first pixel.
    x0, y0, x1, y1 = (edges[:, :4] / factor - 0.5 - np.tile(box[:2], 2)).T
    inside = np.empty((row_count, column_count), bool)
    for top in range(0, row_count, _STRIP_ROWS):
        bottom = min(top + _STRIP_ROWS, row_count)
        first_rows, end_rows = (np.ceil(y).clip(top, bottom).astype(int) for y in (y0, y1))
        lengths = end_rows - first_rows
        edge = np.repeat(np.arange(len(edges)), lengths)
        rows = first_rows[edge] + np.arange(len(edge)) - (np.cumsum(lengths) - lengths)[edge]
        crossings = x0[edge] + (rows - y0[edge]) * (x1[edge] - x0[edge]) / (y1[edge] - y0[edge])
        changes = np.zeros((bottom - top, column_count + 1))
        np.add.at(changes, (rows - top, np.ceil(crossings).clip(0, column_count).astype(int)), edges[edge, 4])
        inside[top:bottom] = changes.cumsum(axis=1)[:, :-1] != 0
    return inside
