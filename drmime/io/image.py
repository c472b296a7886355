"""An opened image: its header fields, and functions that read any region of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.snapshot import InputSnapshot

Size = tuple[int, int]
"""Width and height."""
Colour = Literal["minisblack", "miniswhite", "rgb", "palette", "separated", "ycbcr", "cielab"]
"""The photometric interpretation, with TIFF's names; `separated` is CMYK."""

MAX_SIDE = 2_000_000
MAX_PAGES = 1_000_000
MAX_PRINT_DPI = 1200
MAX_COMPRESSION = 100_000
ALWAYS_PLAUSIBLE_BYTES = 256 << 20
LARGE_PIXELS = 25_000_000
LARGE_BYTES = 256 << 20
BLOCK = (2048, 512)
"""Width and height of the blocks in which images are warped and pyramids are written."""


class OverlappingTilesError(DrmimeError):
    """A TIFF slide whose tiles must be stitched, which tifffile does not do."""


@dataclass(frozen=True)
class Level:
    """One resolution. Its pixel `p` lies at `(p + 0.5) * step - 0.5` in the full-size image."""

    size: Size
    read: Callable[[int, Box], np.ndarray]
    """(page, box in this level's pixels) -> (rows, columns, samples). Thread-safe; the result may be shared."""
    step: tuple[float, float] = (1.0, 1.0)
    read_valid: Callable[[int, Box], np.ndarray] | None = None
    """(page, box) -> (rows, columns) booleans, false where the file stores no pixels. None if it stores all."""

    @property
    def box(self) -> Box:
        return (0, 0, *self.size)


@dataclass(frozen=True)
class PixelMetadata:
    """The interpretation of an image's values, which a warped copy retains."""

    colour: Colour = "minisblack"
    alpha: int | None = None
    """The sample that the file declares as alpha."""
    premultiplied: bool = False
    palette: np.ndarray | None = None
    """(entries, 3) in uint16."""
    icc_profile: bytes | None = None
    channel_names: tuple[str, ...] = ()
    """Along axis C; empty where a channel has none."""
    channel_colours: tuple[int | None, ...] = ()
    """RGBA as OME packs it."""
    stack_steps: dict[str, str] = field(default_factory=dict)
    """OME's attributes for the distance and time between planes."""
    lossy: bool = False
    nodata: float | None = None
    """The value that marks a missing sample (`GDAL_NODATA`)."""
    scaling: tuple[float, float] | None = None
    """Slope and intercept: a stored value `v` represents `slope * v + intercept`. `Image.read` does not apply them."""


@dataclass(frozen=True)
class Image:
    """Pages of (rows, columns, samples), laid out row-major along `axes`.

    Axis C and the samples are the channels. Any other axis makes a stack; Q and I are unnamed axes.
    """

    name: str
    """The file's name without its directory."""
    dtype: np.dtype
    sample_count: int
    levels: tuple[Level, ...]
    """Finest first."""
    grid: ImageGrid
    metadata: PixelMetadata = field(default_factory=PixelMetadata)
    axes: str = ""
    counts: tuple[int, ...] = ()
    path: Path | None = None
    samples_first: bool = False
    """Whether the source array had its samples before its rows."""
    companions: tuple[Path, ...] = ()
    """Files other than `path` from which pixels or metadata are read."""
    series_index: int = 0
    """Which of the images in `path` this is, from 0."""
    resolved_plane: tuple[object, Any] | None = None
    """The `plane` argument that selected this image in its file, and that plane's indices within this image."""
    volume_grid: ImageGrid | None = None
    """The 3-D grid along X, Y and Z, with the physical space that the file states. None if it states no Z spacing."""
    is_medical: bool = False
    """Whether the format is NIfTI, NRRD, MHA or DICOM, whose physical space is LPS in millimetres."""
    snapshot: InputSnapshot = field(default_factory=InputSnapshot, repr=False, compare=False)
    """The state of `files` when they were opened. Construction adds the files that it lacks."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "snapshot", self.snapshot.copy_with_files(self.files))

    def check_unchanged(self) -> None:
        """Raise DrmimeError if one of `files` was modified, replaced or removed since the image was opened."""
        self.snapshot.verify()

    @property
    def nodata(self) -> np.generic | None:
        """`metadata.nodata` in the image's type, or None if no sample can have that value."""
        value = self.metadata.nodata
        if value is None:
            return None
        if self.dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.float64(value).astype(self.dtype)
        low, high = (0, 1) if self.dtype == bool else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return self.dtype.type(int(value)) if low <= value <= high and value == int(value) else None

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that this image reads."""
        return () if self.path is None else (self.path, *self.companions)

    @property
    def size(self) -> Size:
        return self.grid.size

    @property
    def page_count(self) -> int:
        return math.prod(self.counts)

    @property
    def pixel_bytes(self) -> int:
        return self.sample_count * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Bytes of all full-size pages, decoded."""
        return self.page_count * math.prod(self.size) * self.pixel_bytes

    @property
    def label(self) -> str:
        """The path or name that identifies the image in messages."""
        return str(self.path or self.name)

    def get_axis_length(self, axis: str) -> int:
        return self.counts[self.axes.index(axis)] if axis in self.axes else 1

    def read(self, box: Box | None = None, page: int = 0) -> np.ndarray:
        """(rows, columns, samples) of a page at full size, as stored."""
        return self.levels[0].read(page, box or self.levels[0].box)


def select_pages(image: Image, pages: Sequence[int], axes: str, counts: tuple[int, ...]) -> Image:
    """Return the image whose pages, row-major along `axes`, are `pages` of `image`."""

    def remap_pages(read: Callable[[int, Box], np.ndarray]) -> Callable[[int, Box], np.ndarray]:
        return lambda page, box: read(pages[page], box)

    levels = tuple(
        replace(level, read=remap_pages(level.read), read_valid=level.read_valid and remap_pages(level.read_valid))
        for level in image.levels
    )
    return replace(image, levels=levels, axes=axes, counts=counts)


def iterate_blocks(box: Box, width: int, height: int) -> Iterator[Box]:
    """Split `box` into blocks, row by row."""
    left, top, right, bottom = box
    for y in range(top, bottom, height):
        for x in range(left, right, width):
            yield x, y, min(x + width, right), min(y + height, bottom)


def get_box_slices(box: Box, within: Box = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """Index of `box` in an array that covers the box `within`."""
    return slice(box[1] - within[1], box[3] - within[1]), slice(box[0] - within[0], box[2] - within[0])


def get_box_shape(box: Box) -> tuple[int, int]:
    """Rows and columns."""
    return box[3] - box[1], box[2] - box[0]


def expand_to_blocks(box: Box, block_size: Size, size: Size) -> Box:
    """The blocks of an image of `size` that intersect `box`."""
    left, top = (start // side * side for start, side in zip(box[:2], block_size, strict=True))
    right, bottom = (
        min(-(-end // side) * side, limit) for end, side, limit in zip(box[2:], block_size, size, strict=True)
    )
    return left, top, right, bottom


def assemble_blocks(
    box: Box, size: Size, block_size: Size, pixel: np.ndarray, read_block: Callable[[Box], np.ndarray]
) -> np.ndarray:
    """`box` of an image of `size` that is stored in blocks, with the samples and type of `pixel`.

    `read_block` returns a block's pixels, optionally with padding.
    """
    blocks = list(iterate_blocks(expand_to_blocks(box, block_size, size), *block_size))
    if len(blocks) == 1:
        return read_block(blocks[0])[get_box_slices(box, blocks[0])]
    pixels = np.empty((*get_box_shape(box), len(pixel)), pixel.dtype)
    for block_box in blocks:
        intersection = (
            max(block_box[0], box[0]),
            max(block_box[1], box[1]),
            min(block_box[2], box[2]),
            min(block_box[3], box[3]),
        )
        pixels[get_box_slices(intersection, box)] = read_block(block_box)[get_box_slices(intersection, block_box)]
    return pixels


def is_large(size: Size, pixel_bytes: int = 1) -> bool:
    """Whether a page is written as a tiled pyramid."""
    return math.prod(size) > min(LARGE_PIXELS, LARGE_BYTES // pixel_bytes)


def compute_level_step(full_size: Size, reduced_size: Size) -> tuple[float, float]:
    """Return the integer factor that gives `reduced_size` after rounding, or else the ratio of the sizes."""
    if max(reduced_size) > max(full_size):
        x, y = compute_level_step(reduced_size, full_size)
        return 1 / x, 1 / y
    for factor in (
        2 ** round(math.log2(max(full_size) / max(reduced_size))),
        round(max(full_size) / max(reduced_size)),
    ):
        if all(
            abs(side / factor - reduced_side) < 1 for side, reduced_side in zip(full_size, reduced_size, strict=True)
        ):
            return float(factor), float(factor)
    return full_size[0] / reduced_size[0], full_size[1] / reduced_size[1]


def validate_lengths(x: float, y: float) -> tuple[float, float] | None:
    """Return (x, y), or None unless both are positive and finite."""
    return (float(x), float(y)) if 0 < x < math.inf and 0 < y < math.inf else None


def validate_orientation(tag: object) -> int:
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def infer_pixel_size(spacing: tuple[float, float] | None) -> tuple[float, float] | None:
    """Micrometres for a spacing in millimetres, unless it is as coarse as a print density."""
    if spacing is None or 25.4 / max(spacing) < MAX_PRINT_DPI + 1:
        return None
    return spacing[0] * 1e3, spacing[1] * 1e3


def fits_compressed(decoded_bytes: int, stored_bytes: int) -> bool:
    """Whether `stored_bytes` of compressed or sparse data can plausibly decode to `decoded_bytes`."""
    return decoded_bytes <= max(ALWAYS_PLAUSIBLE_BYTES, MAX_COMPRESSION * stored_bytes)


def check_header_size(path: Path, size: Size, *, is_plausible: bool) -> None:
    """Validate the size that a header declares, before memory is allocated for it."""
    if not 0 < min(size) <= max(size) <= MAX_SIDE:
        raise DrmimeError(f"{path}: claims {size[0]} x {size[1]} pixels; a side must be from 1 to {MAX_SIDE:,}")
    if not is_plausible:
        raise DrmimeError(
            f"{path}: is truncated or damaged: it cannot contain the {size[0]} x {size[1]} pixels it claims"
        )


def check_header_shape(path: Path, size: Size, counts: Sequence[int], *, is_plausible: bool = True) -> None:
    """Like `check_header_size`, and also validate the `counts` of planes along the other axes."""
    if not 0 < math.prod(counts) <= MAX_PAGES or min(counts, default=1) < 1:
        raise DrmimeError(f"{path}: claims {math.prod(counts):,} planes; the count must be from 1 to {MAX_PAGES:,}")
    check_header_size(path, size, is_plausible=is_plausible)


@contextmanager
def translate_decoder_errors(path: Path) -> Iterator[None]:
    """Convert any exception that a decoder raises for `path` to a one-line DrmimeError."""
    try:
        yield
    except DrmimeError:
        raise
    except MemoryError as error:
        raise DrmimeError(f"{path}: does not fit in memory; a tiled TIFF of it would be read by region") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DrmimeError(f"{path}: cannot be read: {error.strerror}") from error
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DrmimeError(f"{path}: is damaged or cannot be decoded: {cause}") from error
