"""The report of a series: one self-contained page whose size does not grow with the number of images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from drmime import __version__
from drmime.geometry.mapping import Mapping
from drmime.io.atomic import PathLike
from drmime.preprocessing.source import ImageRegion, ImageSource
from drmime.preprocessing.volume_source import VolumeSource
from drmime.report.display import DisplayImage, encode_data_uri
from drmime.report.figures import decompose_pose
from drmime.report.projections import get_projection_size, project_before_and_after
from drmime.report.rendering import write_page
from drmime.report.views import resample_before_and_after
from drmime.transforms.series import ImageAlignment, Series

MAX_REGULAR_PREVIEWS = 40
MAX_UNRELIABLE_PREVIEWS = 16
MAX_LISTED_IMAGES = 100

_PREVIEW_PIXEL_BUDGET = 40 * 320**2
_MAX_PREVIEW_SIDE = 720
_CHART_WIDTH = 500
"""In samples. A longer series is plotted by the minimum and the maximum of each interval."""
_MIN_CHART_RANGE = 0.1
_POSE_FRACTIONS = {count: np.array(list(product(np.linspace(0.1, 0.9, 7), repeat=count))) for count in (2, 3)}
"""By dimension."""


class ImageSummary(NamedTuple):
    """A row of results.csv. The pose is that of the image's content, relative to the common frame."""

    index: int  # type: ignore[assignment]
    name: str
    verdict: str
    reason: str
    confidence: float
    shift_x: float
    """In the image's pixels: the position of the common frame's centre, relative to the image's centre."""
    shift_y: float
    shift_z: float
    rotation: float
    """In degrees, clockwise; for a volume, about its z axis."""
    scale: float
    mirrored: bool


def summarize_image(series: Series, index: int, alignment: ImageAlignment) -> ImageSummary:
    """The pose is that of an affine fit to the whole map, because a deformation can contain part of the motion."""
    image, size = series.images[index], series.grid.size
    points, centres = _POSE_FRACTIONS[len(size)] * np.subtract(size, 1), (np.array([size, image.grid.size]) - 1) / 2
    design = np.c_[points - centres[0], np.ones(len(points))]
    fitted, planar = np.linalg.lstsq(design, alignment.mapping.to_moving(points) - centres[1])[0].T, np.eye(3)
    planar[:2, :2] = fitted[:2, :2]
    rotation, scale = (
        decompose_pose(Mapping(planar), (1, 1), (1, 1))["rotation"],
        abs(np.linalg.det(fitted[:, :-1])) ** (1 / len(size)),
    )
    # Adding 0.0 turns -0.0 into 0.0.
    x, y, z, rotation, scale = (round(float(value), 4) + 0.0 for value in (*[*fitted[:, -1], 0][:3], rotation, scale))
    verdict, confidence, mirrored = str(alignment.verdict), round(alignment.confidence, 4), alignment.mapping.mirrored
    return ImageSummary(index, image.name, verdict, alignment.reason, confidence, x, y, z, rotation, scale, mirrored)


def tabulate_summaries(series: Series, summaries: Sequence[ImageSummary]) -> list[Sequence[object]]:
    """The header and the rows of results.csv. Only volumes have `shift_z`."""
    names = [name for name in ImageSummary._fields if name != "shift_z" or series.grid.dimension == 3]
    return [names, *([getattr(summary, name) for name in names] for summary in summaries)]


class PreviewCollector:
    """Keeps small JPEGs of evenly spaced images and of the first unreliable ones, and their means."""

    def __init__(self, series: Series) -> None:
        self.previews: dict[int, list[str]] = {}
        """By image index, the data URIs before and after alignment."""
        self._series, self._unreliable_count = series, 0
        self._regular_indices = set(np.linspace(0, len(series) - 1, MAX_REGULAR_PREVIEWS).round().astype(int).tolist())
        side = min(math.sqrt(_PREVIEW_PIXEL_BUDGET / len(self._regular_indices)), _MAX_PREVIEW_SIDE)
        size = series.grid.size if series.grid.dimension == 2 else get_projection_size(series.grid)
        width, height = (max(1, round(length * min(1, side / max(size)))) for length in size)
        blank = Image.new("L", (width, height))
        self.size = blank.size
        self._target = DisplayImage(blank, blank, np.divide(size, blank.size), np.zeros(2))
        self._sums = np.zeros((2, height, width, 1), np.float32)

    def add_image(self, index: int, source: ImageSource | VolumeSource, alignment: ImageAlignment) -> None:
        if index not in self._regular_indices:
            if alignment.verdict == "ok" or self._unreliable_count == MAX_UNRELIABLE_PREVIEWS:
                return
            self._unreliable_count += 1
        if isinstance(source, VolumeSource):
            images = project_before_and_after(source, alignment.mapping, self.size)
        else:
            side, size = self._series.settings["pyramid"]["size"], self._series.grid.size
            *views, _ = resample_before_and_after(self._target, size, source, alignment.mapping.to_moving, side)
            images = [view.image for view in views]
        self.previews[index] = [encode_data_uri(image, "jpeg") for image in images]
        self._sums[..., 0] += [np.asarray(image.convert("L")) for image in images]

    def encode_means(self) -> list[str]:
        """The data URIs of the previews' means before and after alignment, with one intensity window."""
        both = DisplayImage.from_region(ImageRegion(np.concatenate(list(self._sums))), 1).image
        width, height = self.size
        return [encode_data_uri(both.crop((0, top, width, top + height)), "jpeg") for top in (0, height)]


@dataclass(frozen=True)
class _Chart:
    title: str
    low: float
    high: float
    paths: dict[str, str]
    """By legend label, SVG path data with x and y from 0 to 100."""


def write_series_report(
    series: Series, summaries: Sequence[ImageSummary], collector: PreviewCollector, path: PathLike
) -> None:
    columns = dict(zip(ImageSummary._fields, zip(*summaries, strict=True), strict=True))
    unreliable = [summary for summary in summaries if summary.verdict != "ok"]
    positions = np.array([summary.index for summary in unreliable]) / (len(series) - 1)
    write_page(
        "series.html",
        path,
        version=__version__,
        series=series,
        noun=series.image_noun,
        unreliable_count=len(unreliable),
        listed=summaries if len(summaries) <= MAX_REGULAR_PREVIEWS else unreliable[:MAX_LISTED_IMAGES],
        marks=(np.unique(np.round(positions * _CHART_WIDTH)) * 100 / _CHART_WIDTH).tolist(),
        previews=[summaries[index]._asdict() | {"images": images} for index, images in collector.previews.items()],
        preview_indices=set(collector.previews),
        aspect=collector.size[0] / collector.size[1],
        means=collector.encode_means(),
        charts=[
            _create_chart(
                "Shift (pixels)", {axis: columns[f"shift_{axis}"] for axis in "xyz"[: series.grid.dimension]}
            ),
            _create_chart("Rotation (degrees)", {"rotation": columns["rotation"]}),
        ],
    )


def _create_chart(title: str, curves: dict[str, Sequence[float]]) -> _Chart:
    values = np.array(list(curves.values()))
    low, high = min(values.min(), -_MIN_CHART_RANGE), max(values.max(), _MIN_CHART_RANGE)
    paths = {}
    for label, curve in zip(curves, values, strict=True):
        intervals = np.array_split(np.arange(len(curve)), min(len(curve), _CHART_WIDTH))
        extremes = [part[[curve[part].argmin(), curve[part].argmax()]] for part in intervals]
        paths[label] = "M" + "L".join(
            f"{100 * index / (len(curve) - 1):.2f},{100 * (high - curve[index]) / (high - low):.2f}"
            for index in np.unique(extremes)
        )
    return _Chart(title, float(low), float(high), paths)
