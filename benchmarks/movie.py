"""Stabilize a generated movie whose motion is known, and print the error and the CPU time.

    python benchmarks/movie.py [--image FILE] [--photons 2 0.02] [--frames 300] [--side 512] [--seed 0]

The movie has drift, jitter, rotation, a smooth deformation, bleaching, cells that light up and Poisson noise. Its scene
is a field of cells, or the image FILE. The error is the mean distance of a scene point from its own mean position
after stabilization.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from drmime.backends import select_backend
from drmime.config.settings import Settings
from drmime.preprocessing.source import ImageRegion
from drmime.registration.movie import align_movie

CONTROL_POINT_COUNT = 4
PIXELS_PER_CELL = 150


@dataclass(frozen=True)
class ArraySource:
    """A (rows, columns) or (rows, columns, channels) array as an `ImageSource`."""

    pixels: np.ndarray
    pixel_size = None

    @property
    def size(self):
        return self.pixels.shape[1::-1]

    def overview(self, side):
        return ImageRegion(np.atleast_3d(self.pixels))


def make_cells(random, side, density=1.0):
    """Spots of several sizes on a black background, with a mean of 1."""
    scene = np.zeros((side, side))
    for sigma in (1.5, 2.5, 4):
        spots = np.zeros_like(scene)
        count = max(1, int(density * side**2 / PIXELS_PER_CELL / sigma))
        spots[tuple(random.integers(side, size=(2, count)))] = random.uniform(0.3, 1, count) * sigma**2
        scene += ndimage.gaussian_filter(spots, sigma)
    return scene / scene.mean()


@dataclass(frozen=True)
class FrameMotion:
    """The map from a frame's pixels to the scene's, relative to the scene's centre."""

    side: int
    shift: np.ndarray
    degrees: float
    control_offsets: np.ndarray
    """(2, n, n) displacements in pixels, which a polynomial interpolates over the frame."""

    def to_scene(self, points):
        angle, centred = np.radians(self.degrees), points - (self.side - 1) / 2
        to_coefficients = np.linalg.inv(np.vander(np.linspace(-0.5, 0.5, CONTROL_POINT_COUNT)))
        x, y = (np.vander(axis / self.side, CONTROL_POINT_COUNT) @ to_coefficients for axis in centred.T)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        return centred @ rotation + self.shift + ((y @ self.control_offsets) * x).sum(axis=2).T

    def render_frame(self, scene):
        pixels = np.indices((self.side, self.side))[::-1].reshape(2, -1).T
        points = self.to_scene(pixels) + (np.array(scene.shape[::-1]) - 1) / 2
        return ndimage.map_coordinates(scene, points.T[::-1], order=1, mode="mirror").reshape(self.side, self.side)


def make_motions(random, frame_count, side, *, degrees=0.2, deformation=1.0):
    shifts = random.normal(0, 0.4, (frame_count, 2)).cumsum(axis=0) + random.normal(0, 2, (frame_count, 2))
    shape = 2, CONTROL_POINT_COUNT, CONTROL_POINT_COUNT
    return [
        FrameMotion(side, shift, random.normal(0, degrees), random.normal(0, deformation, shape)) for shift in shifts
    ]


def render_movie(random, scene, motions, photons):
    """Frames of counts. `photons` is the first frame's mean, or that of each frame; the last is bleached by 40%."""
    active_cells = [np.minimum(make_cells(random, len(scene), density=0.1) / 5, 2) for _ in range(3)]
    brightness = photons * np.geomspace(1, 0.6, len(motions))
    frames = []
    for motion, mean in zip(motions, brightness, strict=True):
        lit = (0.2 + 0.8 * scene) * (1 + random.exponential(0.5) * active_cells[random.integers(3)])
        frames.append(random.poisson(mean * motion.render_frame(lit)).astype(np.uint16))
    return frames


def measure_errors(alignments, motions):
    """For each frame, the mean distance of the scene points that it shows at a lattice of common-frame points from
    their mean over the frames, in pixels."""
    along = np.linspace(0.15, 0.85, 9) * motions[0].side
    lattice = np.dstack(np.meshgrid(along, along)).reshape(-1, 2)
    shown = np.array([m.to_scene(a.mapping.to_moving(lattice)) for a, m in zip(alignments, motions, strict=True)])
    return np.linalg.norm(shown - shown.mean(axis=0), axis=2).mean(axis=1)


def read_scene(path, side):
    """The centre of an image, with dark features made bright if its background is bright."""
    image = np.asarray(Image.open(path).convert("L"), float)
    image = ndimage.gaussian_filter(image.max() - image if np.median(image) > 128 else image, 1)
    side = min(side, *image.shape)
    top, left = ((length - side) // 2 for length in image.shape)
    scene = np.maximum(image[top : top + side, left : left + side] - np.percentile(image, 10), 0)
    return scene / scene.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image")
    parser.add_argument("--photons", type=float, nargs="+", default=[2, 0.02])
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random, backend, scene_side = np.random.default_rng(arguments.seed), select_backend("cpu"), arguments.side + 128
    scene = read_scene(arguments.image, scene_side) if arguments.image else make_cells(random, scene_side)
    motions = make_motions(random, arguments.frames, arguments.side)
    print("photons  mean px  worst frame px  unreliable  CPU ms a frame")
    for photons in arguments.photons:
        frames = [ArraySource(frame) for frame in render_movie(random, scene, motions, photons)]
        start = time.process_time()
        alignments = list(align_movie(backend, frames, Settings(), 0, reference=None, progress=lambda count: None))
        milliseconds = 1000 * (time.process_time() - start) / len(frames)
        errors, unreliable_count = measure_errors(alignments, motions), sum(a.verdict != "ok" for a in alignments)
        print(f"{photons:7g}  {errors.mean():7.3f}  {errors.max():14.3f}  {unreliable_count:10}  {milliseconds:14.0f}")


if __name__ == "__main__":
    main()
