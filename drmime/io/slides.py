"""Slides whose tiles must be stitched, through OpenSlide: MRXS, Ventana and Trestle with overlaps, DICOM slides."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.io.cache import BoundedCache
from drmime.io.image import (
    Image,
    Level,
    assemble_blocks,
    check_header_size,
    get_box_shape,
    translate_decoder_errors,
)
from drmime.io.microscopy import create_image

_BLOCK_SIZE = (512, 512)
_CACHE_BYTES = 64 << 20


def open_mirax(path: Path) -> Image:
    data_directory = path.with_suffix("")
    if not (data_directory / "Slidedat.ini").is_file():
        raise DrmimeError(f"{path}: is only a thumbnail; its data directory, with Slidedat.ini, is missing")
    return replace(open_slide(path), companions=tuple(sorted(filter(Path.is_file, data_directory.iterdir()))))


def open_slide(path: Path) -> Image:
    slide = openslide.OpenSlide(path)
    if min(slide.dimensions) < 1:
        raise DrmimeError(f"{path}: has overlapping tiles whose positions are incomplete, so they cannot be stitched")
    check_header_size(path, slide.dimensions, is_plausible=True)
    cache = BoundedCache[np.ndarray](_CACHE_BYTES)
    background = np.frombuffer(bytes.fromhex(slide.properties.get("openslide.background-color", "FFFFFF")), np.uint8)

    def decode_block(level: int, box: Box) -> np.ndarray:
        step = slide.level_downsamples[level]
        with translate_decoder_errors(path):
            region = slide.read_region((round(box[0] * step), round(box[1] * step)), level, get_box_shape(box)[::-1])
        pixels = np.array(region)
        pixels[pixels[..., 3] == 0, :3] = background
        return pixels

    def read_rgba(level: int, box: Box) -> np.ndarray:
        def read_block(block: Box) -> np.ndarray:
            return cache.get_or_compute((level, block), partial(decode_block, level, block))

        return assemble_blocks(box, slide.level_dimensions[level], _BLOCK_SIZE, np.empty(4, np.uint8), read_block)

    def create_level(level: int) -> Level:
        return Level(
            slide.level_dimensions[level],
            lambda page, box: np.ascontiguousarray(read_rgba(level, box)[..., :3]),
            (slide.level_downsamples[level],) * 2,
            lambda page, box: read_rgba(level, box)[..., 3] > 0,
        )

    steps = {axis: float(slide.properties.get(f"openslide.mpp-{axis.lower()}", 0)) for axis in "XY"}
    image = create_image(path, np.dtype(np.uint8), 3, list(map(create_level, range(slide.level_count))), (), steps)
    profile = slide.color_profile
    return replace(image, metadata=replace(image.metadata, icc_profile=profile.tobytes() if profile else None))
