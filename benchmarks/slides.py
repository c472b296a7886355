"""Register and warp synthetic slides with the installed command; print memory, time and the error at full size.

    python benchmarks/slides.py DIRECTORY [--case pyramid|tiled] [--side N]

The slides are made once and kept in DIRECTORY, which needs about 6 GB. Their texture is a function of position, so the
moving slide is exact and the error is the registration's alone.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numba
import numpy as np
import tifffile
from harness import DRMIME, run_command

import drmime

CASES = {"pyramid": 30_000, "tiled": 16_384}
TILE = 512
MIN_NOISE_PERIOD = 5.0
LEVEL_FACTOR = 4


@numba.njit(fastmath=True)
def transform_to_fixed(x, y, side):
    """The true transform: a rotation, a scale, a translation, and a wave of a thousandth of the side."""
    u, v = x / side - 0.5, y / side - 0.5
    cos, sin = 1.02 * math.cos(0.12), 1.02 * math.sin(0.12)
    return (
        side * (cos * u - sin * v + 0.51 + 0.001 * np.sin(2 * math.pi * v + 1)),
        side * (sin * u + cos * v + 0.48 + 0.001 * np.sin(2 * math.pi * u + 2)),
    )


@numba.njit(fastmath=True, inline="always")
def interpolate_noise(table, x, y):
    """Smooth interpolation of a periodic table of 1024 x 1024 random values."""
    column, row = math.floor(x), math.floor(y)
    s, t = x - column, y - row
    s, t = s * s * (3 - 2 * s), t * t * (3 - 2 * t)
    left, right, above, below = column & 1023, (column + 1) & 1023, row & 1023, (row + 1) & 1023
    upper = table[above, left] + s * (table[above, right] - table[above, left])
    lower = table[below, left] + s * (table[below, right] - table[below, left])
    return upper + t * (lower - upper)


@numba.njit(parallel=True, fastmath=True)
def draw_tile(table, left, top, step, side, moving):
    """Multi-octave noise, with a different colour map on the moving slide."""
    tile = np.empty((TILE, TILE, 3), np.uint8)
    for row in numba.prange(TILE):
        for column in range(TILE):
            x, y = (left + column + 0.5) * step - 0.5, (top + row + 0.5) * step - 0.5
            if moving:
                x, y = transform_to_fixed(x, y, side)
            value, frequency = 0.0, 1 / (MIN_NOISE_PERIOD * step)
            while frequency * side > 4:
                value += interpolate_noise(table, (x + 7e3) * frequency, (y + 3e3) * frequency)
                frequency *= 1 / LEVEL_FACTOR
            value = 0.5 + value / (2 + 2 * abs(value))
            colour = (1 - value, 0.9 - 0.6 * value**2, 0.3 + value / 2) if moving else (value, value**2, 0.7)
            for channel in range(3):
                tile[row, column, channel] = 255 * colour[channel]
    return tile


def write_slide(path, side, moving, pyramid):
    table = np.random.default_rng(0).uniform(-0.7, 0.7, (1024, 1024)).astype(np.float32)
    steps = [LEVEL_FACTOR**level for level in range(4 if pyramid else 1)]
    with tifffile.TiffWriter(path.with_suffix(".part"), bigtiff=True) as tiff:
        for step in steps:
            size = side // step
            starts = range(0, size, TILE)
            tiles = (draw_tile(table, left, top, step, side, moving) for top in starts for left in starts)
            role = {"subifds": len(steps) - 1} if step == 1 else {"subfiletype": 1}
            options = {"compression": "jpeg", "compressionargs": {"level": 90}, "photometric": "rgb", "metadata": None}
            tiff.write(tiles, shape=(size, size, 3), dtype=np.uint8, tile=(TILE, TILE), **options, **role)
    path.with_suffix(".part").replace(path)


def measure_command(*arguments):
    """Time and peak memory of one command."""
    result = run_command(DRMIME, *arguments, "--overwrite")
    return f"{result.seconds:.1f} s, {result.megabytes:.0f} MB"


def describe_error(transform, side):
    moving = np.random.default_rng(0).uniform(0, side, (10_000, 2))
    fixed = np.stack(transform_to_fixed.py_func(*moving.T, side), axis=1)
    inside = ((fixed >= 0) & (fixed < side)).all(axis=1)
    distances = np.linalg.norm(transform.to_fixed(moving) - fixed, axis=1)[inside]
    return f"mean {distances.mean():.2f} px, largest {distances.max():.2f} px, {transform.verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--case", choices=CASES, help="default: both")
    parser.add_argument("--side", type=int, help="another size, to see how time grows")
    parser.add_argument("--no-warp", action="store_true", help="only register")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for case in [options.case] if options.case else CASES:
        side = options.side or CASES[case]
        fixed, moving, output_directory = (
            options.directory / f"{case}_{side}_{name}" for name in ("fixed.tif", "moving.tif", "out")
        )
        # In another process, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as executor:
            for path in (path for path in (fixed, moving) if not path.exists()):
                executor.submit(write_slide, path, side, path == moving, case == "pyramid").result()
        transform = output_directory / "transform.json"
        lines = {"register": measure_command("register", fixed, moving, "-o", output_directory, "--no-images")}
        if not options.no_warp:
            lines["warp"] = measure_command("warp", transform, moving, "-o", output_directory / "warped.tif")
        lines["error"] = describe_error(drmime.load_transform(transform), side)
        print(*(f"{case} {side} x {side}, {name}: {line}" for name, line in lines.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
