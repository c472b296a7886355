"""JPEG and PNG, which are decoded whole. JPEG also decodes at a half, a quarter and an eighth of its size."""

import io
import logging
import mmap
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io import raw
from drmime.io.image import (
    Colour,
    Image,
    Level,
    PixelMetadata,
    Size,
    check_header_size,
    get_box_slices,
    infer_pixel_size,
    translate_decoder_errors,
    validate_lengths,
    validate_orientation,
)
from drmime.io.reduction import compute_reduced_size

# libpng warns about chunks that do not affect the pixels.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

# The formats' own bounds on compression: one bit for a block of 8 x 8, and deflate's 1032 to 1.
_MAX_JPEG_PIXELS_PER_BYTE = 1024
_MAX_PNG_BITS_PER_BYTE = 1032 * 8
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
"""A marker that has a payload, and the payload's length."""
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS_FRAME_MARKERS = (0xC3, 0xC7, 0xCB, 0xCF)
_SCAN_MARKER = 0xDA
_JPEG_COLOURS: dict[int, Colour] = {1: "minisblack", 3: "rgb", 4: "separated"}
_MILLIMETRES_PER_JFIF_UNIT = {1: 25.4, 2: 10.0}
_PNG_TYPES: dict[int, tuple[Colour, int]] = {
    0: ("minisblack", 1),
    2: ("rgb", 3),
    3: ("palette", 1),
    4: ("minisblack", 2),
    6: ("rgb", 4),
}


def open_jpeg(path: Path) -> Image:
    with _map_file(path) as data:
        header, size, frame_marker, scan_offset = _read_jpeg_header(path, data)
        has_end = data.rfind(b"\xff\xd9", scan_offset) >= 0
        check_header_size(
            path, size, is_plausible=has_end and size[0] * size[1] <= len(data) * _MAX_JPEG_PIXELS_PER_BYTE
        )
    sample_count, orientation = len(header.getbands()), header.getexif().get(ExifTags.Base.Orientation)
    unit, density = _MILLIMETRES_PER_JFIF_UNIT.get(header.info.get("jfif_unit", 0)), header.info.get("jfif_density")
    spacing = (unit / density[0], unit / density[1]) if unit and density and all(density) else None
    levels = tuple(
        _make_lazy_level(path, partial(_decode_jpeg, path, sample_count, factor), size, factor)
        for factor in ((1,) if frame_marker in _LOSSLESS_FRAME_MARKERS else (1, 2, 4, 8))
        if factor <= min(size)
    )
    grid = ImageGrid(size, infer_pixel_size(spacing), spacing, validate_orientation(orientation))
    metadata = PixelMetadata(_JPEG_COLOURS[sample_count], icc_profile=header.info.get("icc_profile"), lossy=True)
    return Image(path.name, np.dtype(np.uint8), sample_count, levels, grid, metadata, path=path)


def open_png(path: Path) -> Image:
    with _map_file(path) as data, open(path, "rb") as file:
        header = PngImageFile(file)
        size, bit_depth, (colour, sample_count) = header.size, data[24], _PNG_TYPES[data[25]]
        has_end = data.rfind(b"IEND", file.tell()) >= 0
        fits_file = size[0] * size[1] * sample_count * bit_depth <= len(data) * _MAX_PNG_BITS_PER_BYTE
        check_header_size(path, size, is_plausible=has_end and fits_file)
        spacing = _read_png_spacing(data[: file.tell()])
    if (frame_count := getattr(header, "n_frames", 1)) > 1:
        raise DrmimeError(
            f"{path}: is an animated PNG of {frame_count} frames, which is not read; save it as a TIFF stack"
        )
    exif = PIL.Image.Exif()
    exif.load(header.info.get("exif", b""))
    dpi = header.info.get("dpi")
    pixel_size = infer_pixel_size((25.4 / dpi[0], 25.4 / dpi[1]) if dpi and all(dpi) else None)
    grid = ImageGrid(size, pixel_size, spacing, validate_orientation(exif.get(ExifTags.Base.Orientation)))
    palette, has_palette_alpha = None, False
    if colour == "palette":
        if header.palette is None:
            raise DrmimeError(f"{path}: is damaged: its palette is missing")
        flat = np.frombuffer(bytes(header.palette.palette), np.uint8)
        band_count = len(header.palette.mode)
        entries = flat[: min(len(flat) // band_count, 256) * band_count].reshape(-1, band_count)
        palette = np.pad(entries[:, :3], ((0, 256 - len(entries)), (0, 0))).astype(np.uint16) * 257
        has_palette_alpha = bool((entries[:, 3:] < 255).any())
    decode = partial(_decode_png, path, sample_count, packed=header.mode in ("1", "P"))
    nodata, transparency = None, header.info.get("transparency")
    if isinstance(transparency, int):
        nodata = float(bool(transparency) if header.mode == "1" else transparency)
    elif colour == "rgb" and transparency is not None:
        sample_count, decode = 4, partial(_decode_png, path, 4, packed=False)
    elif has_palette_alpha:
        # Partial or repeated transparency has no equivalent in a TIFF palette.
        colour, sample_count, palette, decode = "rgb", 4, None, partial(_decode_png, path, 4, packed=False)
    alpha = sample_count - 1 if sample_count in (2, 4) else None
    metadata = PixelMetadata(colour, alpha, palette=palette, icc_profile=header.info.get("icc_profile"), nodata=nodata)
    dtype = np.dtype(bool if header.mode == "1" else np.uint16 if bit_depth == 16 else np.uint8)
    return Image(path.name, dtype, sample_count, (_make_lazy_level(path, decode, size),), grid, metadata, path=path)


def _read_jpeg_header(path: Path, data: mmap.mmap) -> tuple[JpegImageFile, Size, int, int]:
    """Return Pillow's metadata, the image size, the frame's marker and the offset of the first scan.

    Pillow's pixel limit is process-wide state, so Pillow parses a copy of the header that declares 1 x 1 pixels.
    `check_header_size` validates the real size.
    """
    offset, frame = 0, None
    while segment := _JPEG_SEGMENT.search(data, offset):
        marker, offset = segment[1][0], segment.start(2) + max(2, int.from_bytes(segment[2]))
        if marker in _FRAME_MARKERS:
            frame = marker, segment.end()
        elif marker == _SCAN_MARKER and frame:
            break
    else:
        raise DrmimeError(f"{path}: is truncated or damaged: its JPEG header is incomplete")
    header, (frame_marker, frame_offset) = bytearray(data[:offset]), frame
    bit_depth, height, width = struct.unpack_from(">BHH", header, frame_offset)
    if bit_depth != 8:
        raise DrmimeError(f"{path}: is a {bit_depth}-bit JPEG; only 8-bit JPEG is read, so convert it to TIFF")
    struct.pack_into(">HH", header, frame_offset + 1, 1, 1)
    return JpegImageFile(io.BytesIO(header)), (width, height), frame_marker, offset


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _read_png_spacing(header: bytes) -> tuple[float, float] | None:
    """The sCAL chunk, in which ITK stores a PNG's spacing; Pillow skips it."""
    start = header.find(b"sCAL")
    if start < 4:
        return None
    body = header[start + 4 :][: int.from_bytes(header[start - 4 : start])]
    match = re.fullmatch(rb".([\d.eE+-]+)\0([\d.eE+-]+)", body, re.DOTALL)
    return validate_lengths(float(match[1]), float(match[2])) if match else None


def _make_lazy_level(path: Path, decode: Callable[[], np.ndarray], full_size: Size, factor: int = 1) -> Level:
    lock = threading.Lock()
    decoded: list[raw.Raster] = []

    def store_pixels(pixels: np.ndarray) -> raw.Raster:
        return (
            raw.store_in_scratch_file([pixels], path)
            if pixels.nbytes > raw.MAX_HELD_BYTES
            else lambda box: pixels[get_box_slices(box)]
        )

    def read(page: int, box: Box) -> np.ndarray:
        with lock, translate_decoder_errors(path):
            if not decoded:
                decoded.append(store_pixels(np.atleast_3d(decode())))
        return decoded[0](box)

    return Level(compute_reduced_size(full_size, factor), read, (float(factor), float(factor)))


def _decode_jpeg(path: Path, sample_count: int, factor: int) -> np.ndarray:
    from imagecodecs import jpeg8_decode

    pixels = jpeg8_decode(path.read_bytes(), scale=factor, outcolorspace="CMYK" if sample_count == 4 else None)
    # CMYK is stored inverted, by Adobe's convention.
    return np.invert(pixels, out=pixels) if sample_count == 4 else pixels


def _decode_png(path: Path, sample_count: int, *, packed: bool) -> np.ndarray:
    if packed:
        with open(path, "rb") as file, PngImageFile(file) as pillow_image:
            return np.asarray(pillow_image).astype(bool if pillow_image.mode == "1" else np.uint8)
    # Pillow would truncate 16-bit colour to 8 bits.
    from imagecodecs import png_decode

    return np.atleast_3d(png_decode(path.read_bytes()))[..., :sample_count]
