"""Leica LIF, through liffile. Each image of the project is a scene."""

import weakref
from functools import cache, partial
from pathlib import Path

import numpy as np
from liffile import LifFile, LifImage

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.io.arrays import make_array_level
from drmime.io.image import Image, Level, check_header_shape, translate_decoder_errors
from drmime.io.microscopy import create_image
from drmime.io.scenes import Scene

_WAVELENGTH_AXES = ("\u03bb", "\u039b")


def list_scenes(path: Path) -> list[Scene]:
    lif = LifFile(path)
    weakref.finalize(lif, lif.filehandle.close)
    images = [image for image in lif.images if isinstance(image, LifImage)]
    block_ids = {memory.get("MemoryBlockID") for image in images for memory in image.xml_element.iterfind("Memory")}
    ends = [block.offset + block.size for block in lif.memory_blocks.values()]
    if not block_ids <= lif.memory_blocks.keys() or max(ends, default=0) > lif.filesize:
        raise DrmimeError(f"{path}: is truncated or damaged: some of its pixels are missing")
    return [
        Scene((image.sizes.get("X", 1), image.sizes.get("Y", 1)), partial(_open_scene, path, image)) for image in images
    ]


def _open_scene(path: Path, scene: LifImage) -> Image:
    sizes = scene.sizes
    if "X" not in sizes or "Y" not in sizes:
        raise DrmimeError(f"{path}: has the axes {', '.join(sizes)}, without rows (Y) and columns (X)")
    size, stack = (sizes["X"], sizes["Y"]), {axis: n for axis, n in sizes.items() if axis not in ("Y", "X", "S")}
    check_header_shape(path, size, list(stack.values()), is_plausible=scene.nbytes <= scene.memory_block.size)

    @cache
    def map_pixels() -> Level:
        with translate_decoder_errors(path):
            pixels = np.asarray(scene.asarray(out="memmap"))
        pixels = pixels.transpose([scene.dims.index(axis) for axis in (*stack, "Y", "X", "S") if axis in sizes])
        return make_array_level(pixels if "S" in sizes else pixels[..., np.newaxis])

    def read(page: int, box: Box) -> np.ndarray:
        return map_pixels().read(page, box).copy()

    coordinates, axes = scene.coords, list(stack)
    steps = {
        axis: abs(float(coordinates[axis][-1] - coordinates[axis][0])) / (sizes[axis] - 1) * (1 if axis == "T" else 1e6)
        for axis in "XYZT"
        if axis in coordinates
    }
    names = [str(name) for name in coordinates.get("C", ())]
    # The planes of a wavelength sweep are its channels.
    if "C" not in axes and (sweep_axis := next((axis for axis in axes if axis in _WAVELENGTH_AXES), None)):
        axes[axes.index(sweep_axis)] = "C"
        names = [f"{wavelength * 1e9:g} nm" for wavelength in coordinates.get(sweep_axis, ())]
    named_stack = list(zip(axes, stack.values(), strict=True))
    return create_image(path, scene.dtype, sizes.get("S", 1), [Level(size, read)], named_stack, steps, names)
