"""Start points and landmarks with their residuals, and the data of the point editor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drmime.preprocessing.inputs import InputImage
from drmime.report.display import DisplayImage
from drmime.transforms.residuals import PointPairs, compute_residuals
from drmime.transforms.transform import Transform

MAX_DRAWN_POINTS = 300
MAX_LISTED_POINTS = 8

Distance = tuple[float, float | None]
"""In pixels, and in micrometres if the pixel size is known."""


@dataclass(frozen=True)
class Marker:
    number: int
    """The row in the point files, from 1."""
    start: list[float]
    """The fixed point, as fractions of the fixed image's width and height."""
    end: list[float]
    """The transformed moving point, likewise."""
    distance: Distance


@dataclass(frozen=True)
class ResidualFigure:
    count: int
    mean: Distance
    markers: list[Marker]
    """At most `MAX_DRAWN_POINTS`, by falling residual."""


def create_residual_figure(transform: Transform, points: PointPairs | None) -> ResidualFigure | None:
    if points is None or not len(points[0]):
        return None
    residuals = compute_residuals(transform, points)
    pixels = np.where(np.isfinite(residuals.pixels), residuals.pixels, np.inf)
    micrometres = residuals.micrometres
    starts, ends = (
        np.nan_to_num((xy + 0.5) / transform.fixed_size).clip(-1e3, 1e3)
        for xy in (residuals.fixed, residuals.transformed)
    )
    markers = [
        Marker(
            index + 1,
            starts[index].tolist(),
            ends[index].tolist(),
            (pixels[index], None if micrometres is None else micrometres[index]),
        )
        for index in np.argsort(-pixels, kind="stable")[:MAX_DRAWN_POINTS].tolist()
    ]
    return ResidualFigure(len(pixels), (pixels.mean(), None if micrometres is None else micrometres.mean()), markers)


def describe_preview(source: InputImage, preview: DisplayImage) -> dict[str, Any]:
    """What the editor needs to convert between the pixels of `preview` and those of the full-size image."""
    width, height = source.pixel_size or (1.0, 1.0)
    return {
        "size": source.size,
        "step": preview.step.tolist(),
        "origin": preview.origin.tolist(),
        "pixelAspect": height / width,
    }
