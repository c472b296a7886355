"""A registered series: the transform between any two of its images."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation, project_points
from drmime.io.formats import get_image_stem
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.transform import Transform
from drmime.transforms.verdict import Verdict

SeriesKind = Literal["sections", "rounds", "movie"]
ImageKey = int | str
"""An index from 0, or a name."""

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class ImageAlignment:
    """The result for one image of a series."""

    mapping: AnyMapping
    """`to_moving` maps the common frame, which has the reference image's grid, to this image's pixels."""
    verdict: Verdict
    reason: str
    confidence: float
    quality: QualityMap | None = None
    """In common-frame pixels."""


@dataclass(frozen=True)
class ImageInfo:
    name: str
    grid: ImageGrid
    matched_channels: list[str]


@dataclass(frozen=True, eq=False)
class Series:
    """Registered sections, rounds or frames, each with a map from one common frame.

    The common frame is the pixel grid of aligned.ome.tif. Every transform passes through it, so a cycle of
    transforms returns to its start.

    Attributes
    ----------
    kind
        "sections", "rounds" or "movie".
    names
        One distinct name for each image, in order.
    verdicts
        "ok" or "unreliable" for each image. The first access reads every saved transform.
    grid
        The common frame's size and pixel size.
    reference
        The index of the image that was held still, or None if the common frame is the least deformed one.
    origin
        The common frame's first pixel as (x, y[, z]) before it was cropped or widened; otherwise zeros.
    settings, device, seed
        How the series was registered.

    Examples
    --------
    >>> series = drmime.load_series("sections_stack")
    >>> xy_on_first = series.get_transform(fixed=0, moving="s3.tif").to_fixed([[120.0, 45.5]])
    >>> verdicts = dict(zip(series.names, series.verdicts))
    """

    kind: SeriesKind
    images: Sequence[ImageInfo] = field(repr=False)
    alignments: Sequence[ImageAlignment] = field(repr=False)
    """Relative to the common frame before `origin` is applied. They may be read from a file on access."""
    grid: ImageGrid
    reference: int | None
    settings: dict[str, Any] = field(repr=False)
    device: str
    seed: int
    origin: tuple[int, ...] = (0, 0)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def image_noun(self) -> str:
        """What one image is called: "section", "round", "frame" or "volume"."""
        nouns = {"sections": "section", "rounds": "round", "movie": "volume" if self.grid.dimension == 3 else "frame"}
        return nouns[self.kind]

    @cached_property
    def names(self) -> list[str]:
        return [image.name for image in self.images]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [alignment.verdict for alignment in self.alignments]

    def get_transform(self, fixed: ImageKey | None = None, moving: ImageKey | None = None) -> Transform:
        """Return the transform between two images, or between one image and the common frame.

        Parameters
        ----------
        fixed, moving : int or str, optional
            An index from 0, or a name with or without its suffix. None is the common frame.

        Returns
        -------
        Transform
            Its verdict is that of the less reliable image.

        Raises
        ------
        DrmimeError
            If there is no such image, or its saved transform is damaged.
        """
        if fixed is None and moving is None:
            raise DrmimeError("give `fixed=`, `moving=` or both; the side that is omitted is the common frame")
        if fixed is None:
            return self._get_common_from_image(moving)
        sides = [self._get_common_from_image(key) for key in (fixed, moving) if key is not None]
        is_common_frame = self._find_index(fixed) == self.reference and not any(self.origin)
        if moving is not None and is_common_frame and sides[0].verdict == "ok":
            # Composing would resample the quality map.
            channels = {"fixed": sides[0].matched_channels["moving"], **sides[1].matched_channels}
            return replace(sides[1], matched_channels=channels)
        qualities = [side.quality for side in sides if side.quality]
        if self.kind != "movie" or len(qualities) < len(sides):
            return reduce(operator.matmul, sides[1:], sides[0].invert())
        # Tracing the quality maps through the deformations would take fifty times as long as all the rest.
        first, *others = (replace(side, quality=None) for side in sides)
        return replace(
            reduce(operator.matmul, others, first.invert()), quality=move_qualities(qualities, first.mapping)
        )

    def _find_index(self, key: ImageKey | None) -> int:
        return key if type(key) is int and 0 <= key < len(self) else find_image_index(self.names, key)

    def _get_common_from_image(self, key: ImageKey | None) -> Transform:
        index = self._find_index(key)
        image, alignment = self.images[index], self.alignments[index]
        mapping, quality = alignment.mapping, alignment.quality
        if quality is None and (alignment.verdict != "ok" or index == self.reference):
            label = Quality.VERIFIED if alignment.verdict == "ok" else Quality.FAILED
            window = *(-0.5 for _ in image.grid.size), *(side - 0.5 for side in image.grid.size)
            quality = QualityMap(window, np.full((1,) * image.grid.dimension, label, np.uint8))
        if any(self.origin):
            mapping = CompositeTransform([make_translation(self.origin), mapping]).simplify()
            if quality is not None:
                quality = QualityMap(tuple(np.subtract(quality.window, self.origin * 2).tolist()), quality.labels)
        return Transform(
            mapping,
            self.grid,
            image.grid,
            alignment.verdict,
            f"image {image.name}: {alignment.reason}",
            {"confidence": alignment.confidence},
            self.settings,
            self.device,
            self.seed,
            {"moving": image.matched_channels},
            quality,
        )


def move_qualities(qualities: Sequence[QualityMap], mapping: AnyMapping) -> QualityMap:
    """Return the lowest label of `qualities` in the moving coordinates of `mapping`, with the cells of the finest.

    Only the linear part of `mapping` is applied: a frame's deformation is far smaller than a cell.
    """
    finest, matrix = max(qualities, key=lambda quality: quality.labels.size), mapping.matrix
    corners, shape = np.reshape(finest.window, (2, -1)), finest.labels.shape
    low, high = corners + project_points(matrix, corners.mean(axis=0)) - corners.mean(axis=0)
    centres = low + (np.moveaxis(np.indices(shape)[::-1], 0, -1) + 0.5) * (high - low) / shape[::-1]
    labels = [quality.get_labels(project_points(np.linalg.inv(matrix), centres)) for quality in qualities]
    return QualityMap((*low.tolist(), *high.tolist()), np.min(labels, axis=0))


def find_image_index(names: Sequence[str], key: object) -> int:
    """Return the index that `key` is or names. A string may be an index, a path, or a name without its suffix."""
    candidates: set[int] = set()
    if isinstance(key, int | np.integer):
        if -len(names) <= key < len(names):
            return int(key) % len(names)
    elif isinstance(key, str | PurePath):
        if (name := PurePath(key).name) in names:
            candidates = {names.index(name)}
        else:
            candidates = {
                index for index, other in enumerate(names) if name in (strip_suffix(other), other.split("#")[0])
            }
        if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20 and int(key) < len(names):
            candidates.add(int(key))
    if len(candidates) == 1:
        return candidates.pop()
    listed = [f"{index} {names[index]!r}" for index in sorted(candidates) or range(len(names))]
    choices = ", ".join(listed if len(listed) <= _MAX_LISTED_NAMES else [*listed[:2], "...", listed[-1]])
    if candidates:
        raise DrmimeError(f"{key!r} matches several images of the series: {choices}; give one's full name")
    raise DrmimeError(f"the series has no image {key!r}; its indices and names are {choices}")


def strip_suffix(name: str) -> str:
    """Return a file name without its suffix, which may be a double one such as .ome.tif or .nii.gz."""
    stem = get_image_stem(PurePath(name))
    return stem[:-4] if stem.lower().endswith(".ome") else stem
