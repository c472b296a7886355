"""The Dice overlap of a pair's label images, which its directory stores as overlap.json."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from drmime.errors import DrmimeError
from drmime.io.atomic import write_bytes
from drmime.io.batch_results import OVERLAP
from drmime.io.image import BLOCK, Image, iterate_blocks
from drmime.io.opening import open_image
from drmime.io.scaling import apply_scaling
from drmime.preprocessing.volume_source import get_volume_grid
from drmime.resampling.volume_geometry import name_depth_axis
from drmime.transforms.transform import Transform


class Overlap(msgspec.Struct):
    dice: dict[int, float]
    """By label, for the non-zero labels that both images have. Empty until the pair is registered."""


def write_overlap(directory: Path, label_files: tuple[Path, Path], transform: Transform | None) -> None:
    """Without a `transform`, only record that the pair has labels, so that a failed pair can be scored."""
    dice = compute_dice(label_files, transform, directory) if transform else {}
    write_bytes(directory / OVERLAP, msgspec.json.encode(Overlap(dice)))


def read_overlap(path: Path) -> Overlap | None:
    if not path.exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=Overlap)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise DrmimeError(f"{path}: cannot be read: {error}") from None


def compute_dice(label_files: tuple[Path, Path], transform: Transform, scratch_directory: Path) -> dict[int, float]:
    """Compare the fixed labels with the warped moving ones, in bounded memory."""
    fixed, moving = (_open_labels(path, transform.fixed.dimension) for path in label_files)
    grid = get_volume_grid(fixed) if transform.fixed.dimension == 3 else fixed.grid
    if mismatch := grid.describe_mismatch(transform.fixed):
        raise DrmimeError(f"{fixed.label}: the labels and the fixed image have different {mismatch}")
    totals: Counter[int] = Counter()
    intersections: Counter[int] = Counter()
    fixed_labels: set[int] = set()
    with tempfile.TemporaryDirectory(dir=scratch_directory) as temporary:
        warped_path = Path(temporary, "labels.tif")
        transform.warp_file(moving, warped_path, labels=True, fill=0, device="cpu")
        blocks = zip(_iterate_labels(fixed), _iterate_labels(open_image(warped_path)), strict=True)
        for fixed_block, warped_block in blocks:
            fixed_counts = _count_labels(fixed_block)
            fixed_labels.update(fixed_counts)
            totals.update(fixed_counts)
            totals.update(_count_labels(warped_block))
            intersections.update(_count_labels(fixed_block[fixed_block == warped_block]))
    moving_labels = {label for block in _iterate_labels(moving) for label in _count_labels(block)}
    if not (common_labels := fixed_labels & moving_labels):
        raise DrmimeError(f"{fixed.label}: has no non-zero label in common with {moving.name}")
    return {label: 2 * intersections[label] / totals[label] for label in sorted(common_labels)}


def _open_labels(path: Path, dimension: int) -> Image:
    image = name_depth_axis(open_image(path)) if dimension == 3 else open_image(path)
    if image.sample_count * image.page_count != (image.get_axis_length("Z") if dimension == 3 else 1):
        raise DrmimeError(f"{path}: has channels or planes; a label image has one integer for each pixel")
    return image


def _iterate_labels(image: Image) -> Iterator[np.ndarray]:
    image = apply_scaling(image)
    for page in range(image.page_count):
        for box in iterate_blocks(image.levels[0].box, *BLOCK):
            values = image.read(box, page)
            yield np.rint(np.nan_to_num(values)).astype(np.int64) if values.dtype.kind == "f" else values


def _count_labels(values: np.ndarray) -> dict[int, int]:
    labels, counts = np.unique(values[values != 0], return_counts=True)
    return dict(zip(map(int, labels.tolist()), counts.tolist(), strict=True))
