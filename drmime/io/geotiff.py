"""GeoTIFF's georeferencing tags and GDAL's missing-value tag, read and written."""

from typing import Any

import numpy as np
from tifffile import TiffPage

from drmime.geometry.grid import ImageGrid

_NODATA_TAG = 42113
_TAG_TYPES = {
    33550: "d",  # ModelPixelScale
    33922: "d",  # ModelTiepoint
    34264: "d",  # ModelTransformation
    34735: "H",  # GeoKeyDirectory
    34736: "d",  # GeoDoubleParams
    34737: "s",  # GeoAsciiParams
    50844: "d",  # RPCCoefficient
}


def read_geotiff_tags(page: TiffPage) -> tuple[tuple[int, str | tuple[float, ...]], ...]:
    values = {code: page.tags[code].value for code in _TAG_TYPES if code in page.tags}
    return tuple(
        (code, value if isinstance(value, str) else tuple(np.ravel(value).astype(float).tolist()))
        for code, value in values.items()
    )


def read_nodata(page: TiffPage) -> float | None:
    """Unlike `page.nodata`, distinguishes a missing tag from the value 0."""
    text = str(page.tags.valueof(_NODATA_TAG, "")).strip()
    return float(text.replace(",", ".")) if text else None


def encode_geotiff_tags(grid: ImageGrid) -> list[tuple[Any, ...]]:
    """`grid.geotiff_tags` as tifffile's `extratags`."""
    tags: list[tuple[Any, ...]] = []
    for code, value in grid.geotiff_tags:
        if isinstance(value, str):
            tags.append((code, "s", 0, value.encode(), False))
        else:
            tag_type = _TAG_TYPES.get(code, "d")
            tags.append((code, tag_type, len(value), np.array(value).astype(tag_type).tolist(), False))
    return tags


def encode_nodata(nodata: float | None) -> list[tuple[Any, ...]]:
    """`nodata` as tifffile's `extratags`."""
    return [] if nodata is None else [(_NODATA_TAG, "s", 0, f"{nodata:.17g}", False)]
