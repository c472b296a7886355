"""Selection of one image in a file that contains several: scenes, stage positions or DICOM series."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.grid import format_size
from drmime.io.image import Image
from drmime.io.selection import Plane


@dataclass(frozen=True)
class Scene:
    size: tuple[int, ...]
    """Width, height and, if it helps to tell scenes apart, the count of planes."""
    open: Callable[[], Image]


def select_scene(
    path: Path,
    scenes: Sequence[Scene],
    plane: Plane | None,
    parameter_name: str,
    *,
    log_selection: bool,
    requires_index: bool,
) -> tuple[Image, Plane | None]:
    """Open the scene at the index of `plane` along I, or else the largest. Also returns the rest of `plane`."""
    if not scenes:
        raise DrmimeError(f"{path}: contains no image")
    default_index = max(range(len(scenes)), key=lambda index: math.prod(scenes[index].size))
    index, inner_plane = _split_named_index(plane)
    if index is None and len(scenes) > 1 and (indices := _parse_unnamed_indices(plane)):
        image = scenes[default_index].open()
        if len(indices) > len(image.axes.replace("C", "")):  # I is the outermost axis.
            index, inner_plane = indices[0], indices[1:] or None
    if index is None:
        index = default_index
        if len(scenes) > 1 and requires_index:
            raise _make_selection_error(path, scenes, "", parameter_name)
        if len(scenes) > 1 and log_selection:
            message = "%s: contains %d images; reading image %d (from 0), of %d x %d pixels."
            logging.getLogger("drmime").info(message, path.name, len(scenes), index, *scenes[index].size[:2])
    if not 0 <= index < len(scenes):
        raise _make_selection_error(path, scenes, f"has no image {index}: it ", parameter_name)
    return replace(scenes[index].open(), series_index=index, resolved_plane=(plane, inner_plane)), inner_plane


def _make_selection_error(path: Path, scenes: Sequence[Scene], problem: str, parameter_name: str) -> DrmimeError:
    listing = ", ".join(f"{index}: {format_size(scene.size)}" for index, scene in enumerate(scenes[:10]))
    return DrmimeError(
        f"{path}: {problem}contains {len(scenes)} image(s) ({listing}{', ...' * (len(scenes) > 10)}); "
        f'choose one, as in `{parameter_name}="I=0"`'
    )


def _split_named_index(plane: Plane | None) -> tuple[int | None, Plane | None]:
    text = ",".join(f"{axis}={index}" for axis, index in plane.items()) if isinstance(plane, Mapping) else plane
    parts = text.split(",") if isinstance(text, str) else []
    for part in parts:
        if match := re.fullmatch(r"\s*I\s*=?\s*(\d+)\s*", part, re.IGNORECASE):
            parts.remove(part)
            return int(match[1]), ",".join(parts) or None
    return None, plane


def _parse_unnamed_indices(plane: Plane | None) -> list[int]:
    try:
        return [int(index) for index in (plane.split(",") if isinstance(plane, str) else np.array(plane).ravel())]
    except (TypeError, ValueError):
        return []
