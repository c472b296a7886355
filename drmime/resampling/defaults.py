"""How each page is sampled: the interpolation and the fill, as requested or inferred from its pixels."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.image import Image, Level
from drmime.io.reduction import convert_pixels
from drmime.io.scaling import apply_scaling, remove_scaling
from drmime.resampling.classification import classify_samples, is_continuous_palette
from drmime.resampling.fill import estimate_fill
from drmime.resampling.interpolation import Interpolation
from drmime.resampling.options import WarpOptions


@dataclass(frozen=True)
class ResamplingOptions:
    interpolation: Interpolation
    fill: np.ndarray
    """One value per sample, in the image's type."""
    label_samples: tuple[int, ...] = ()
    """Samples that are copied with `nearest`, although the others are interpolated."""

    @property
    def has_labels(self) -> bool:
        """Whether some sample must not be blended."""
        return self.interpolation == "nearest" or bool(self.label_samples)


def choose_resampling_options(
    image: Image, level: Level, labels: bool, options: WarpOptions, subset: Collection[int] | None = None
) -> tuple[list[ResamplingOptions], str]:
    """The options for each page, and a one-line summary of what was inferred, which is empty if nothing was.

    The interpolation is chosen once per channel, so that a stack's planes are treated alike. With `subset`, only
    those pages get options, in ascending order.
    """
    requested, fills, palette = (
        options.get("interpolation"),
        _get_requested_fills(image, options),
        image.metadata.palette,
    )
    if requested not in (None, "nearest", "linear", "cubic"):
        raise DrmimeError(f"`interpolation=` must be 'nearest', 'linear' or 'cubic', not {requested!r}")
    blends = requested in ("linear", "cubic")
    if blends and (labels or (palette is not None and not is_continuous_palette(palette))):
        raise DrmimeError(f"{image.label}: labels and palette indices cannot be blended, so {requested} does not apply")
    page_options, label_channels, fill_reasons = {}, list[int](), {}
    for channel, pages in enumerate(_group_pages_by_channel(image)):
        is_given = labels or blends or (requested is not None and fills is not None)
        kinds = [] if is_given else classify_samples(image, level, pages)
        label_samples = tuple(sample for sample, kind in enumerate(kinds) if kind == "labels")
        label_channels += (channel * image.sample_count + sample for sample in label_samples)
        is_labels = labels or (bool(label_samples) and "intensities" not in kinds)
        interpolation = requested or ("nearest" if is_labels else "linear")
        for page in pages if subset is None else set(pages).intersection(subset):
            if fills is not None:
                fill = convert_pixels(fills[channel], image.dtype)
            else:
                fill, reason = _choose_fill(image, level, page, is_labels, label_samples)
                slope, intercept = image.metadata.scaling or (1, 0)
                fill_reasons[reason] = fill * np.float64(slope) + intercept
            page_options[page] = ResamplingOptions(
                interpolation, fill, () if interpolation == "nearest" else label_samples
            )
    ordered = [page_options[page] for page in sorted(page_options)]
    choices = [] if labels or requested else [_describe_interpolation(ordered, label_channels)]
    if fill_reasons and not labels:
        choices.append(_describe_fills(fill_reasons))
    return ordered, f"{image.name}: {'; '.join(choices)}." if choices else ""


def _choose_fill(
    image: Image, level: Level, page: int, is_labels: bool, label_samples: tuple[int, ...]
) -> tuple[np.ndarray, str]:
    """The default fill in the image's type, and its reason."""
    content = image.metadata
    if image.nodata is not None:
        fill, reason = np.full(image.sample_count, image.nodata), "nodata"
    else:
        scaled = apply_scaling(replace(image, levels=(level,))) if content.scaling else image
        scaled_level = scaled.levels[0] if content.scaling else level
        values, reason = (np.zeros(image.sample_count), "") if is_labels else estimate_fill(scaled, scaled_level, page)
        values[list(label_samples)] = 0
        fill = convert_pixels(remove_scaling(image, values), image.dtype)
    if content.alpha is not None:
        fill[slice(None) if content.premultiplied else content.alpha], reason = 0, "transparent"
    return fill, reason


def _describe_interpolation(page_options: list[ResamplingOptions], label_channels: list[int]) -> str:
    if not label_channels:
        return "interpolated linearly as intensities (`interpolation='nearest'` copies values)"
    override = "(`interpolation='linear'` blends them)"
    if all(resampling.interpolation == "nearest" for resampling in page_options):
        return f"looks like labels, so values are copied {override}"
    listed = ", ".join(map(str, label_channels))
    return f"interpolated linearly, but channel {listed} looks like labels, so its values are copied {override}"


def _describe_fills(fill_reasons: dict[str, np.ndarray]) -> str:
    descriptions = []
    for reason, fill in fill_reasons.items():
        values = [f"{value:g}" for value in fill.tolist()]
        descriptions.append(",".join(values if len(set(values)) > 1 else values[:1]) + f", {reason}" * bool(reason))
    return f"the fill is {' or '.join(descriptions)} (`fill=` sets it)"


def _group_pages_by_channel(image: Image) -> list[list[int]]:
    pages = np.arange(image.page_count).reshape(image.counts)
    if "C" in image.axes:
        pages = np.moveaxis(pages, image.axes.index("C"), 0)
    return pages.reshape(image.get_axis_length("C"), -1).tolist()


def _get_requested_fills(image: Image, options: WarpOptions) -> np.ndarray | None:
    """(channels along C, samples), if the user gave a fill."""
    if (fill := options.get("fill")) is None:
        return None
    shape, values = (image.get_axis_length("C"), image.sample_count), np.array(fill, dtype=np.float64).ravel()
    if len(values) not in (1, math.prod(shape)):
        raise DrmimeError(f"{image.label}: has {math.prod(shape)} channel(s), but `fill=` has {len(values)} values")
    if image.metadata.scaling:
        # The nearest stored value is taken, because few values are represented exactly.
        values = remove_scaling(image, values) if image.dtype.kind == "f" else np.rint(remove_scaling(image, values))
    if image.dtype.kind != "f" and not (
        np.isfinite(values).all() and (convert_pixels(values, image.dtype) == values).all()
    ):
        raise DrmimeError(f"{image.label}: holds {image.dtype} values, so `fill=` cannot be {fill}")
    return np.resize(values, shape)
