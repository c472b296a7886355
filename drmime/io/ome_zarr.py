"""OME-Zarr 0.4 and 0.5, through zarr. The fields of a plate and the series of a converted file are scenes."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.io.cache import BoundedCache
from drmime.io.chunked import CACHE_BYTES, make_chunked_level
from drmime.io.image import (
    Image,
    Level,
    check_header_shape,
    compute_level_step,
    fits_compressed,
    translate_decoder_errors,
)
from drmime.io.microscopy import create_image, parse_hex_colour
from drmime.io.scenes import Scene

_MICROMETRES = {
    **{"picometer": 1e-6, "angstrom": 1e-4, "nanometer": 1e-3, "micrometer": 1.0},
    **{"millimeter": 1e3, "centimeter": 1e4, "meter": 1e6},
}
_SECONDS = {"microsecond": 1e-6, "millisecond": 1e-3, "second": 1.0, "minute": 60.0, "hour": 3600.0}
_RGB_NAMES = (["red", "green", "blue"], ["r", "g", "b"])
_MAX_CHUNK_BYTES = 1 << 31


def list_scenes(path: Path) -> list[Scene]:
    root = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    groups = _find_image_groups(root) if isinstance(root, zarr.Group) else []
    if not groups:
        raise DrmimeError(f"{path}: is Zarr without OME-Zarr 'multiscales' metadata; name the image's group")
    scenes = []
    for group in groups:
        multiscale = _get_metadata(group)["multiscales"][0]
        if not all(isinstance(axis, dict) for axis in multiscale.get("axes") or [None]):
            raise DrmimeError(f"{path}: is not OME-Zarr 0.4 or 0.5, the versions that are read")
        shape = _open_array(path, group, multiscale["datasets"][0]).shape
        scenes.append(Scene(shape[:-3:-1], partial(_open_scene, path, group, multiscale)))
    return scenes


def _get_metadata(group: zarr.Group) -> Any:
    """Version 0.5 nests the metadata under `ome`."""
    return group.attrs.get("ome", group.attrs)


def _find_image_groups(group: zarr.Group) -> list[zarr.Group]:
    metadata = _get_metadata(group)
    if "multiscales" in metadata:
        return [group]
    if "plate" in metadata:
        names = [well["path"] for well in metadata["plate"]["wells"]]
    elif "well" in metadata:
        names = [field["path"] for field in metadata["well"]["images"]]
    else:
        names = sorted(filter(str.isdecimal, group.group_keys()), key=int)
    return [
        image for name in names if isinstance(child := group[name], zarr.Group) for image in _find_image_groups(child)
    ]


def _open_array(path: Path, group: zarr.Group, dataset: dict[str, Any]) -> zarr.Array:
    if not isinstance(array := group.get(dataset["path"]), zarr.Array):
        raise DrmimeError(f"{path}: is incomplete or damaged: its level {dataset['path']!r} is missing")
    return array


def _open_scene(path: Path, group: zarr.Group, multiscale: dict[str, Any]) -> Image:
    arrays = [_open_array(path, group, dataset) for dataset in multiscale["datasets"]]
    base, axes = arrays[0], list(map(_get_axis_letter, multiscale["axes"]))
    if len(axes) != base.ndim or axes.count("X") != 1 or axes.count("Y") != 1:
        raise DrmimeError(f"{path}: its axes {''.join(axes)} do not describe rows and columns of shape {base.shape}")
    channels = _get_metadata(group).get("omero", {}).get("channels", [])
    names = [str(channel.get("label") or "") for channel in channels]
    if [name.lower() for name in names] in _RGB_NAMES and dict(zip(axes, base.shape, strict=True)).get("C") == 3:
        axes[axes.index("C")] = "S"

    def get_stack(array: zarr.Array) -> list[tuple[str, int]]:
        return [(axis, count) for axis, count in zip(axes, array.shape, strict=True) if axis not in "YXS"]

    files = _list_files(path)
    size, stack = (base.shape[axes.index("X")], base.shape[axes.index("Y")]), get_stack(base)
    is_plausible = fits_compressed(base.nbytes, sum(file.stat().st_size for file in files)) and all(
        math.prod(array.chunks) * array.dtype.itemsize <= _MAX_CHUNK_BYTES for array in arrays
    )
    check_header_shape(path, size, [count for _, count in stack], is_plausible=is_plausible)
    cache = BoundedCache[np.ndarray](CACHE_BYTES)

    def create_level(array: zarr.Array) -> Level:
        level = make_chunked_level(array, axes, cache)

        def read(page: int, box: Box) -> np.ndarray:
            with translate_decoder_errors(path):
                return level.read(page, box)

        return Level(level.size, read, compute_level_step(size, level.size))

    # A level that is also reduced along Z does not have the image's pages.
    levels = [create_level(array) for array in arrays if get_stack(array) == stack]
    scale, translation = _compose_transformations(multiscale, len(axes))
    units = [(_MICROMETRES | _SECONDS).get(axis.get("unit", "").removesuffix("s"), 0) for axis in multiscale["axes"]]
    steps, offsets = (dict(zip(axes, (values * units).tolist(), strict=True)) for values in (scale, translation))
    colours = [parse_hex_colour(channel.get("color")) for channel in channels]
    image = create_image(path, base.dtype, 3 if "S" in axes else 1, levels, stack, steps, names, colours)
    if grid := image.volume_grid:
        grid = grid.with_physical_space(grid.spacing, [offsets[axis] for axis in "XYZ"], unit="um")
    return replace(image, companions=files, volume_grid=grid)


def _get_axis_letter(axis: dict[str, str]) -> str:
    name = axis["name"].upper()
    return {"time": "T", "channel": "C"}.get(axis.get("type", ""), name if name in tuple("TCZYX") else "Q")


def _compose_transformations(multiscale: dict[str, Any], dimension_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the translation of the full-size level."""
    scale, translation = np.ones(dimension_count), np.zeros(dimension_count)
    for owner in (multiscale["datasets"][0], multiscale):
        for transformation in owner.get("coordinateTransformations") or ():
            factor = transformation.get("scale", 1)
            scale, translation = scale * factor, translation * factor + transformation.get("translation", 0)
    return scale, translation


def _list_files(root: Path) -> tuple[Path, ...]:
    """Every file of the store except those of label images, which are added to it later and opened separately."""
    files = []
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if name != "labels")
        files += [Path(directory, name) for name in sorted(names)]
    return tuple(files)
