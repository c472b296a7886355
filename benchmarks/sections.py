"""Score `drmime.register_series` on generated sections and rounds whose true motions are known.

    python benchmarks/sections.py [--case oblique|arbitrary|damaged|rounds] [--count N] [--side N] [--seed N]

The specimen is a bundle of fibres that cross the sections obliquely, so corresponding structures do not lie above
one another. The error is the distance from a point's true position in the middle section.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from slides import transform_to_fixed, write_slide

import drmime

SIDE = 384
FIBRE_RADII = 1.5, 3.0, 6.0
FIBRE_LENGTH = 12
"""In sections."""
COMMON_SLOPE = np.array([1.2, -0.8])
"""In pixels per section."""


class Waves(NamedTuple):
    """A smooth random displacement field."""

    wave_vectors: np.ndarray
    phases: np.ndarray
    amplitudes: np.ndarray

    @classmethod
    def generate(cls, rng, amplitude, wavelength):
        return cls(
            rng.normal(0, 2 * np.pi / wavelength, (2, 4)), rng.uniform(0, 7, 4), rng.normal(0, amplitude / 2, (4, 2))
        )

    def evaluate(self, points):
        return np.sin(points @ self.wave_vectors + self.phases) @ self.amplitudes


class Motion(NamedTuple):
    """From the specimen's coordinates, whose origin is on its axis, to a section's pixels."""

    linear: np.ndarray
    offset: np.ndarray
    distortion: Waves

    @classmethod
    def generate(cls, rng, is_arbitrary):
        max_degrees, max_shift, mirror = (180, 50, rng.choice([-1, 1])) if is_arbitrary else (6, 10, 1)
        angle = np.radians(rng.uniform(-max_degrees, max_degrees))
        linear = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * [mirror, 1]
        return cls(linear, SIDE / 2 + rng.uniform(-max_shift, max_shift, 2), Waves.generate(rng, 4, 2 * SIDE))

    def to_pixels(self, points):
        return (points + self.distortion.evaluate(points)) @ self.linear + self.offset


def render_section(index, motion, slopes, seed):
    """The cross-sections of the fibres that begin in the `FIBRE_LENGTH` sections up to `index`."""
    image = np.zeros((SIDE, SIDE))
    for size_class, radius in enumerate(FIBRE_RADII):
        density = np.zeros_like(image)
        for age in range(FIBRE_LENGTH):
            rng = np.random.default_rng([seed, size_class, index + FIBRE_LENGTH - age])
            starts = rng.uniform(-SIDE, SIDE, (int(SIDE**2 / radius**2 / FIBRE_LENGTH / 2), 2))
            directions = COMMON_SLOPE + slopes.evaluate(starts) + rng.normal(0, 0.3, starts.shape)
            x, y = motion.to_pixels(starts + age * directions).T
            density += np.histogram2d(y, x, SIDE, [(-0.5, SIDE - 0.5)] * 2)[0]
        layer = ndimage.gaussian_filter(density, radius)
        image += (layer - layer.mean()) / layer.std()
    noise = np.random.default_rng([seed, index]).normal(0, 5, image.shape)
    return np.clip(120 + 22 * image + noise, 0, 255).astype(np.uint8)


def damage_sections(sections, rng):
    """Make one section blank, one foreign and one torn. Returns their indices."""
    blank, foreign, torn = (len(sections) * tenths // 10 for tenths in (2, 4, 8))
    sections[blank] = 120
    sections[foreign] = render_section(
        0, Motion.generate(rng, False), Waves.generate(rng, 0, SIDE), rng.integers(2**31)
    )
    sections[torn, :, 3 * SIDE // 5 :] = np.roll(sections[torn, :, 3 * SIDE // 5 :], SIDE // 5, axis=0)
    return [blank, foreign, torn]


def score_sections(case, count, seed):
    rng = np.random.default_rng(seed)
    slopes = Waves.generate(rng, 1.5, SIDE)
    motions = [Motion.generate(rng, case == "arbitrary") for _ in range(count)]
    sections = np.array([render_section(index, motion, slopes, seed) for index, motion in enumerate(motions)])
    damaged = damage_sections(sections, rng) if case == "damaged" else []
    start = time.process_time()
    series = drmime.register_series(sections, kind="sections", device="cpu")
    seconds = time.process_time() - start

    points = np.dstack(np.meshgrid(*[np.linspace(-0.3, 0.3, 9) * SIDE] * 2)).reshape(-1, 2)
    truth, middle = np.array([motion.to_pixels(points) for motion in motions]), count // 2
    intact = [index for index in range(count) if index not in damaged]
    mapped = np.array([series.get_transform(fixed=middle, moving=index).to_fixed(truth[index]) for index in intact])
    errors = np.linalg.norm(mapped - truth[middle], axis=-1).mean(axis=1)
    unregistered = np.linalg.norm(truth[intact] - truth[middle], axis=-1).mean()
    slope = np.linalg.norm(COMMON_SLOPE + slopes.evaluate(points), axis=1).mean()
    straightened = slope * np.abs(np.subtract(intact, middle)).mean()
    flagged = [index for index, alignment in enumerate(series.alignments) if alignment.verdict != "ok"]
    print(
        f"{case}: {errors.mean():.1f} px, worst section {errors.max():.1f} px; unregistered {unregistered:.1f} px;"
        f" with straightened fibres {straightened:.1f} px; flagged {flagged} of {damaged}; {seconds:.0f} s of CPU time"
    )


def score_rounds(side):
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"round{index}.tif") for index in range(2)]
        for is_moving, path in enumerate(paths):
            write_slide(path, side, bool(is_moving), True)
        transform = drmime.register_series(paths, kind="rounds", device="cpu").get_transform(fixed=0, moving=1)
    points = np.random.default_rng(0).uniform(0.1 * side, 0.9 * side, (2000, 2))
    expected = np.array([transform_to_fixed(x, y, side) for x, y in points])
    errors = np.linalg.norm(transform.to_fixed(points) - expected, axis=1)
    print(f"rounds of {side} px: {errors.mean():.3f} px, largest {errors.max():.3f} px")


if __name__ == "__main__":
    cases = "oblique", "arbitrary", "damaged", "rounds"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=cases, help="default: all")
    parser.add_argument("--count", type=int, default=30, help="sections in a stack")
    parser.add_argument("--side", type=int, default=4096, help="pixels along a side of a round")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for case in [arguments.case] if arguments.case else cases:
        if case == "rounds":
            score_rounds(arguments.side)
        else:
            score_sections(case, arguments.count, arguments.seed)
