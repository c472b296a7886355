"""Nikon ND2, through nd2. Each stage position is a scene."""

import math
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
from nd2 import ND2File

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.io.cache import BoundedCache
from drmime.io.image import (
    Image,
    Level,
    check_header_shape,
    fits_compressed,
    get_box_slices,
    translate_decoder_errors,
)
from drmime.io.microscopy import create_image
from drmime.io.ome import pack_colour
from drmime.io.scenes import Scene


def list_scenes(path: Path) -> list[Scene]:
    file = open(path, "rb")  # noqa: SIM115
    try:
        nd2_file = ND2File(file)
    except BaseException:
        file.close()
        raise
    weakref.finalize(nd2_file, file.close)
    try:
        sizes, attributes = nd2_file.sizes, nd2_file.attributes
    except ValueError as error:
        raise DrmimeError(f"{path}: is truncated or damaged: its index of chunks or its metadata is invalid") from error
    size = sizes.get("X", 1), sizes.get("Y", 1)
    loops = {axis: count for axis, count in sizes.items() if axis not in "CYXS"}
    # An interrupted acquisition has fewer frames than its loops state.
    frame_count = min(attributes.sequenceCount, math.prod(loops.values()))
    decoded_bytes = frame_count * math.prod(size) * attributes.componentCount * nd2_file.dtype.itemsize
    is_compressed = nd2_file.is_legacy or attributes.compressionType in ("lossless", "lossy")
    file_size = path.stat().st_size
    is_plausible = fits_compressed(decoded_bytes, file_size) if is_compressed else decoded_bytes <= file_size
    check_header_shape(path, size, [*loops.values(), attributes.componentCount], is_plausible=is_plausible)
    return [Scene(size, partial(_open_position, path, nd2_file, loops, index)) for index in range(loops.get("P", 1))]


def _open_position(path: Path, nd2_file: ND2File, loops: dict[str, int], position: int) -> Image:
    sizes, lock = nd2_file.sizes, threading.Lock()
    width, height, channel_count, sample_count = (sizes.get(axis, 1) for axis in "XYCS")
    frame_indices = np.arange(math.prod(loops.values())).reshape(list(loops.values()))
    frame_indices = frame_indices[tuple(position if axis == "P" else slice(None) for axis in loops)].ravel()
    # An uncompressed frame is a view of the mapped file, and a compressed one is decoded whole.
    frames = BoundedCache[np.ndarray](2, lambda frame: 1)

    def read(page: int, box: Box) -> np.ndarray:
        index = int(frame_indices[page // channel_count])
        if index >= nd2_file.attributes.sequenceCount:
            raise DrmimeError(f"{path}: has no frame {index}; the acquisition was interrupted")
        with lock, translate_decoder_errors(path):
            frame = frames.get_or_compute(index, partial(nd2_file.read_frame, index))
        pixels = frame.reshape(channel_count, height, width, sample_count)[page % channel_count]
        return pixels[get_box_slices(box)][..., ::-1].copy()  # Colour is stored as blue, green, red.

    stack = [*((axis, count) for axis, count in loops.items() if axis != "P"), ("C", channel_count)]
    channels = [] if nd2_file.is_legacy else nd2_file.metadata.channels or []
    steps = {}
    if channels:
        volume = channels[0].volume
        calibration = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
        steps = {axis: step for axis, step, is_calibrated in calibration if is_calibrated}
    names = [channel.channel.name for channel in channels]
    colours = [pack_colour(*channel.channel.color[:3]) for channel in channels]
    return create_image(
        path, nd2_file.dtype, sample_count, [Level((width, height), read)], stack, steps, names, colours
    )
