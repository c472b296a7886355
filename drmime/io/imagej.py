"""ImageJ's TIFF metadata: units, channel labels, colour tables and value calibration."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from drmime.geometry.box import Box
from drmime.io import ome
from drmime.io.image import Image, Level, PixelMetadata

# ImageJ's units are free text. Inches are omitted: ImageJ states a print density in them.
_MICROMETRES = ome.MICROMETRES | {
    prefix + suffix: ome.MICROMETRES[symbol]
    for prefix, symbol in {"pico": "pm", "nano": "nm", "micro": "µm", "milli": "mm", "centi": "cm", "": "m"}.items()
    for suffix in ("meter", "meters", "metre", "metres")
}
_TIME_UNITS = {
    spelling: symbol
    for symbol, spellings in {
        "ns": "ns nsec nanosecond nanoseconds",
        "µs": "µs \u03bcs us µsec usec microsecond microseconds",
        "ms": "ms msec millisecond milliseconds",
        "s": "s sec secs second seconds",
        "min": "min mins minute minutes",
        "h": "h hr hrs hour hours",
        "d": "d day days",
    }.items()
    for spelling in spellings.split()
}
_FILE_EXTENSION = r"\.[a-z][a-z0-9]{1,6}(?![a-z0-9])"
# A file extension, a path, or the plane position and file name that Bio-Formats writes.
_FILE_LABEL = re.compile(rf"{_FILE_EXTENSION}|\\|^[/~]|^[czt]:\d+/\d+", re.IGNORECASE)
_OPTICAL_DENSITY = 21
_CALIBRATION_FUNCTIONS: dict[int, Callable[..., np.ndarray]] = {
    **dict.fromkeys(range(4), lambda x, *coefficients: np.polynomial.polynomial.polyval(x, coefficients)),
    4: lambda x, a, b, *_: a * np.exp(b * x),
    5: lambda x, a, b, *_: a * x**b,
    6: lambda x, a, b, *_: a * np.where(x > 0, np.log(b * x), -1000),
    7: lambda x, a, b, c, d, *_: d + (a - d) / (1 + (x / c) ** b),
    8: lambda x, a, b, c, d, *_: np.where(x > a, b * (x - a) ** c * np.exp((a - x) / d), 0),
    9: lambda x, a, b, c, *_: a + b * np.log(x - c),
    10: lambda x, a, b, c, d, *_: np.where((x >= a) & (x < d), c * ((a - x) / (x - d)) ** (1 / b), 0),
    11: lambda x, a, b, c, *_: a * np.exp(-b * x) + c,
    12: lambda x, a, b, c, d, *_: a + (b - a) * np.exp(-(((x - c) / d) ** 2) / 2),
    13: lambda x, a, b, c, *_: a * (1 - np.exp(-b * x)) + c,
    _OPTICAL_DENSITY: lambda x, *_: np.log10(255 / np.maximum(x, 0.5)),
}
"""(stored values, c0, ..., c4) -> calibrated values, by the code `cf`. ImageJ ignores a file's other codes."""
_COEFFICIENT_COUNT = 5
_SIGNED_COEFFICIENTS = [-32768, 1, 0, 0, 0]


def _decode_unit(value: object) -> str:
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), str(value)).strip()


def get_unit_length(metadata: dict[str, Any], key: str) -> float | None:
    """Micrometres in the unit named by `key` ("unit", "yunit" or "zunit"), which defaults to "unit"."""
    unit = _decode_unit(metadata.get(key, metadata.get("unit")))
    return _MICROMETRES.get(unit) or _MICROMETRES.get(unit.lower())


def read_channels(
    pixel_metadata: PixelMetadata, metadata: dict[str, Any], channel_count: int, colormap: Any
) -> PixelMetadata:
    """Add the channel names and colours and the Z and T steps. `colormap` is the page's ColorMap tag, or None."""
    # Channels vary fastest. A single entry is not wrapped in a list.
    labels, tables = (
        entries if channel_count > 1 and isinstance(entries := metadata.get(key), list) else []
        for key in ("Labels", "LUTs")
    )
    notes = "\n".join([str(metadata.get("Info", "")), *labels])
    indices = range(min(channel_count, len(labels)))
    names = _remove_common_fields([_get_channel_name(labels[index::channel_count], notes) for index in indices])
    if channel_count == 1 and colormap is not None and pixel_metadata.colour == "minisblack":
        tables = [np.reshape(colormap, (3, -1)) >> 8]
    colours = tuple(ome.pack_colour(*table[:, -1].tolist()) for table in tables[:channel_count])
    steps = {}
    # ImageJ omits a Z step of one unit.
    z_step = metadata.get("spacing", 1 if "zunit" in metadata else None)
    if (unit_length := get_unit_length(metadata, "zunit")) and isinstance(z_step, int | float) and z_step:
        steps["PhysicalSizeZ"] = str(abs(z_step) * unit_length)
    time_unit = _TIME_UNITS.get(_decode_unit(metadata.get("tunit", "sec")).lower())
    if time_unit and isinstance(metadata.get("finterval"), int | float):
        steps |= {"TimeIncrement": str(metadata["finterval"]), "TimeIncrementUnit": time_unit}
    return replace(pixel_metadata, channel_names=names, channel_colours=colours, stack_steps=steps)


def _get_channel_name(labels: list[str], notes: str) -> str:
    """A label names a channel only if all labelled planes of the channel have it and it is not a file name.

    It is also a file name if `notes`, the image's free text, contain it with a file extension.
    """
    first_lines = {label.partition("\n")[0] for label in labels if label}
    name = first_lines.pop() if len(first_lines) == 1 else ""
    is_file_stem = name and re.search(rf"(?<![\w-]){re.escape(name)}{_FILE_EXTENSION}", notes, re.IGNORECASE)
    return "" if is_file_stem or _FILE_LABEL.search(name) else name


def _remove_common_fields(names: list[str]) -> tuple[str, ...]:
    """Remove the underscore-separated fields that all names contain: those identify the specimen, not a channel."""
    field_sets = [set(name.split("_")) for name in names if name]
    common = set.intersection(*field_sets) if len(field_sets) > 1 else set()
    return tuple("_".join(field for field in name.split("_") if field not in common) for name in names)


def apply_calibration(image: Image, metadata: dict[str, Any]) -> Image:
    """Map stored values to the values that ImageJ displays: int16 for its signed type, otherwise float32."""
    if (
        metadata.get("cf") not in _CALIBRATION_FUNCTIONS
        or image.dtype.name not in ("uint8", "uint16")
        or image.sample_count > 1
    ):
        return image
    code, coefficients = metadata["cf"], [float(metadata.get(f"c{index}", 0)) for index in range(_COEFFICIENT_COUNT)]
    stored = np.arange(256**image.dtype.itemsize, dtype=np.float64)
    if code == _OPTICAL_DENSITY and image.metadata.colour == "miniswhite":
        stored = stored[::-1]
    is_signed = code == 0 and coefficients == _SIGNED_COEFFICIENTS
    with np.errstate(all="ignore"):
        values = _CALIBRATION_FUNCTIONS[code](stored, *coefficients)
        lookup_table = values.astype(np.int16 if is_signed else np.float32)
    if np.array_equal(values, stored):
        return image

    def calibrate_level(level: Level) -> Level:
        def read(page: int, box: Box) -> np.ndarray:
            return lookup_table[level.read(page, box)]

        return replace(level, read=read)

    pixel_metadata = image.metadata
    if pixel_metadata.palette is not None:
        colour = ome.pack_colour(*(pixel_metadata.palette[-1] >> 8).tolist())
        pixel_metadata = replace(pixel_metadata, colour="minisblack", palette=None, channel_colours=(colour,))
    return replace(
        image, dtype=lookup_table.dtype, levels=tuple(map(calibrate_level, image.levels)), metadata=pixel_metadata
    )


def build_description(image: Image) -> str | None:
    """ImageJ's description of a volume whose pages are contiguous, or None unless its axes are in the order T, Z, C.

    ImageJ ignores OME-XML. Its unit is the centimetre, which is that of the resolution tags.
    """
    if image.volume_grid is None or "".join(axis for axis in "TZC" if axis in image.axes) != image.axes:
        return None
    channel_count, depth, frame_count = map(image.get_axis_length, "CZT")
    entries = {"ImageJ": "1.11a", "images": image.page_count, "channels": channel_count, "slices": depth}
    entries |= {"frames": frame_count, "hyperstack": "true", "mode": "grayscale"}
    if (micrometres := image.volume_grid.to_micrometres((1, 1, 1))) is not None:
        entries |= {"unit": "cm", "spacing": np.format_float_positional(micrometres[2] / ome.MICROMETRES["cm"], 15)}
    return "".join(f"{key}={value}\n" for key, value in entries.items())
