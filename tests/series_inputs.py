"""Small series with known integer shifts, cut from one scene."""

from functools import cache

import numpy as np
import tifffile
from skimage import data

SIDE = 160
SHIFTS = np.array([(0, 0), (4, -3), (-5, 2), (2, 6), (-3, -4), (6, 1)])
"""(x, y) of each image's content."""
POINTS = np.array([[50.0, 60.0], [110.0, 45.0], [80.0, 115.0]])


@cache
def get_scene():
    return data.immunohistochemistry()


def cut_image(shift, side=SIDE):
    """(side, side, RGB) in which scene point `p` lies at `p + shift`."""
    left, top = 60 - np.asarray(shift)
    return get_scene()[top : top + side, left : left + side]


def make_frames(count=12, side=SIDE):
    """(count, side, side) uint16 frames, and their shifts."""
    shifts = np.resize(SHIFTS, (count, 2))
    frames = np.array([cut_image(shift, side)[..., 1] for shift in shifts], np.uint16) * 10
    return frames + np.random.default_rng(0).integers(0, 10, frames.shape, np.uint16), shifts


def write_movie(path, frames):
    tifffile.imwrite(path, frames, imagej=True, metadata={"axes": "TCYX" if frames.ndim == 4 else "TYX"})
    return path


def write_sections(directory, count=3):
    paths = [directory / f"s{index}.tif" for index in range(count)]
    for path, shift in zip(paths, SHIFTS, strict=False):
        tifffile.imwrite(path, cut_image(shift), photometric="rgb")
    return paths


def write_round(path, pixels, names, colours=None):
    channels = {"Name": names} | ({"Color": colours} if colours else {})
    metadata = {"axes": "CYX", "Channel": channels, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(path, pixels, photometric="minisblack", metadata=metadata)
    return path
