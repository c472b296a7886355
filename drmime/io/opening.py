"""Open an array or an image file or directory. Only the header is read."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from drmime.io.array_likes import open_array_like
from drmime.io.atomic import PathLike
from drmime.io.formats import DICOM_DIRECTORY, OPENSLIDE, TIFF, detect_format
from drmime.io.image import Image, OverlappingTilesError, Size, translate_decoder_errors
from drmime.io.scenes import select_scene
from drmime.io.selection import Plane
from drmime.io.snapshot import InputSnapshot

ImageLike = np.ndarray | PathLike | Image


def open_image(source: ImageLike, name: str = "array", size: Size | None = None) -> Image:
    """`name` identifies an array in messages.

    The expected `size` distinguishes an array's rows from its channels, and is the size at which the polygons of a
    GeoJSON file are rasterized.
    """
    return open_image_at_plane(source, name, None, size=size)[0]


def open_image_at_plane(
    source: ImageLike, name: str, plane: Plane | None, parameter_name: str = "plane", size: Size | None = None
) -> tuple[Image, Plane | None]:
    """Like `open_image`, but `plane` also selects among a file's images. Returns the plane within that image."""
    if isinstance(source, Image):
        resolved = source.resolved_plane
        return source, resolved[1] if resolved and resolved[0] == plane else plane
    if not isinstance(source, str | os.PathLike):
        return open_array_like(source, name, size), plane
    if size is not None and _is_geojson(Path(source)):
        return _open_polygon_mask(Path(source), size), plane
    snapshot = InputSnapshot([source])
    image, plane = _open_file(Path(source), plane, parameter_name)
    return replace(image, snapshot=snapshot), plane


def open_scene(path: PathLike, plane: Plane | None, size: Size | None = None) -> Image:
    """Open the scene that `plane` selects, with all its planes. The images of a TIFF are not scenes."""
    with translate_decoder_errors(Path(path)):
        has_scenes = plane is not None and not _is_geojson(Path(path)) and detect_format(Path(path)) is not TIFF
    return open_image_at_plane(path, "", plane if has_scenes else None, size=size)[0]


def inspect_image(path: Path) -> Image:
    """Open a file for its size or its list of files. No image of it is read, so the selection of one is not logged."""
    if _is_geojson(Path(path)):
        return _open_polygon_mask(Path(path), (1, 1))  # Polygons have no size of their own.
    return _open_file(Path(path), None, "plane", is_inspection=True)[0]


def _open_file(
    path: Path, plane: Plane | None, parameter_name: str, *, is_inspection: bool = False
) -> tuple[Image, Plane | None]:
    with translate_decoder_errors(path):
        image_format = detect_format(path)
        read = image_format.load_reader(path)
        if image_format is TIFF:
            try:
                return read(path, plane, parameter_name, log_selection=not is_inspection)
            except OverlappingTilesError:
                read = OPENSLIDE.load_reader(path)
        if isinstance(opened := read(path), Image):
            return opened, plane
        # A study's series are different acquisitions, so none is a safe default.
        requires_index = image_format is DICOM_DIRECTORY and not is_inspection
        return select_scene(
            path, opened, plane, parameter_name, log_selection=not is_inspection, requires_index=requires_index
        )


def _is_geojson(path: Path) -> bool:
    return path.suffix.lower() in (".geojson", ".json")


def _open_polygon_mask(path: Path, size: Size) -> Image:
    from drmime.io.polygon_masks import open_polygon_mask

    return open_polygon_mask(path, size)
