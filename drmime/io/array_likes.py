"""Arrays of other libraries: xarray's names are used, and Dask and Zarr arrays are read by region."""

from dataclasses import replace
from typing import Any

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.arrays import open_array
from drmime.io.cache import BoundedCache
from drmime.io.chunked import CACHE_BYTES, make_chunked_level
from drmime.io.image import Image, Size

_AXIS_LETTERS = {
    **dict.fromkeys(("x", "col", "column", "columns"), "X"),
    **dict.fromkeys(("y", "row", "rows"), "Y"),
    **dict.fromkeys(("z", "depth", "plane", "slice"), "Z"),
    **dict.fromkeys(("t", "time", "frame"), "T"),
}


def open_array_like(source: Any, name: str = "array", size: Size | None = None, axes: str | None = None) -> Image:
    """Like `open_array`. `axes` overrides the names of an xarray's dimensions."""
    axes = get_named_axes(source, name) if axes is None else axes
    if not getattr(source, "chunks", None):
        image = open_array(np.asarray(source), name, size, axes)
    else:
        # A placeholder without memory gives the layout.
        image = open_array(np.broadcast_to(np.zeros((), source.dtype), source.shape), name, size, axes)
        if axes is None:
            letters = image.axes + ("SYX" if image.samples_first else "YXS"[: len(source.shape)])
        else:
            letters = axes.removesuffix("C") + "S" * axes.endswith("C")
        image = replace(image, levels=(make_chunked_level(source, letters, BoundedCache(CACHE_BYTES)),))
    if not (names := _get_channel_names(source, axes)):
        return image
    if image.metadata.colour == "rgb" and "".join(channel[:1] for channel in names).lower() == "rgb":
        return image
    return replace(image, metadata=replace(image.metadata, colour="minisblack", channel_names=names))


def get_named_axes(source: Any, name: str = "array") -> str | None:
    """The axes that an xarray's dimensions name; None unless rows and columns are among them.

    A dimension that names neither space nor time has the channels.
    """
    dimensions = getattr(source, "dims", ())
    axes = "".join(_AXIS_LETTERS.get(str(dimension).lower(), "C") for dimension in dimensions)
    if "X" not in axes or "Y" not in axes:
        return None
    if len(set(axes)) < len(axes):
        raise DrmimeError(f"{name}: its dimensions {dimensions} are ambiguous; give `axes=`, with Y, X, C, Z and T")
    return axes


def _get_channel_names(source: Any, axes: str | None) -> tuple[str, ...]:
    if axes is None or "C" not in axes or not hasattr(source, "coords"):
        return ()
    labels = source[source.dims[axes.index("C")]].values.tolist()
    return tuple(labels) if all(isinstance(label, str) for label in labels) else ()
