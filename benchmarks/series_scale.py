"""Run `stack`, `merge` and `stabilize` on generated series of growing length; print time and peak memory.

    python benchmarks/series_scale.py [--case sections|rounds|movie] [--counts N N ...] [--side N] [--directory DIR]

Inputs and results are written to a temporary directory in DIR and deleted. Ten rounds need 35 GB to be free.
"""

import argparse
import csv
import resource
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from harness import DRMIME, call_in_subprocess, run_command
from movie import make_cells
from scipy import ndimage
from sections import SIDE, Motion, Waves, render_section

TILE = 512
CHANNEL_COUNT = 4
PIXELS_PER_NUCLEUS = 2500
NUCLEUS_RADIUS = 7
MAX_SHIFT = 40


def write_sections(directory, count, side):
    """One Z stack of oblique fibres, with every section moved and deformed."""
    rng = np.random.default_rng(0)
    slopes = Waves.generate(rng, 1.5, SIDE)
    sections = [render_section(index, Motion.generate(rng, False), slopes, 0)[:side, :side] for index in range(count)]
    tifffile.imwrite(directory / "sections.tif", np.array(sections), imagej=True, metadata={"axes": "ZYX"})
    return [directory / "sections.tif"]


def write_movie(directory, count, side):
    """Cells with jitter and Poisson noise."""
    rng = np.random.default_rng(0)
    scene = 5 * make_cells(rng, side + 16)
    corners = rng.integers(4, 12, (count, 2))
    frames = (rng.poisson(scene[y : y + side, x : x + side]).astype(np.uint16) for x, y in corners)
    options = {"shape": (count, side, side), "dtype": np.uint16, "metadata": {"axes": "TYX"}}
    tifffile.imwrite(directory / "movie.tif", frames, **options)
    return [directory / "movie.tif"]


def draw_tiles(centres, brightness, side):
    """Yield the tiles of one channel: a disc at each of the (N, 2) `centres`, on a black background."""
    offsets = np.argwhere(np.hypot(*np.ogrid[(slice(-NUCLEUS_RADIUS, NUCLEUS_RADIUS + 1),) * 2]) < NUCLEUS_RADIUS)
    for top in range(0, side, TILE):
        strip = np.zeros((TILE + 4 * NUCLEUS_RADIUS, side + 2 * NUCLEUS_RADIUS), np.uint16)
        corners = np.rint(centres).astype(int) - (NUCLEUS_RADIUS, top - NUCLEUS_RADIUS)
        is_inside = ((corners >= 0) & (corners < [side, TILE + 2 * NUCLEUS_RADIUS])).all(axis=1)
        x, y = np.moveaxis(corners[is_inside, np.newaxis] + offsets, -1, 0)
        strip[y, x] = brightness[is_inside, np.newaxis]
        for left in range(0, side, TILE):
            yield strip[2 * NUCLEUS_RADIUS : -2 * NUCLEUS_RADIUS, left : min(left + TILE, side)]


def write_rounds(directory, count, side):
    """Tiled 16-bit files without a pyramid. The same nuclei are moved and deformed in each."""
    rng = np.random.default_rng(0)
    centres = rng.uniform(0, side, (side**2 // PIXELS_PER_NUCLEUS, 2))
    density = ndimage.gaussian_filter(rng.normal(size=(256, 256)), 2)
    centres = centres[density[tuple((centres * 256 / side).astype(int).T)] > -0.1]
    nuclear = rng.integers(1000, 4000, len(centres))
    paths = [directory / f"round{index}.ome.tif" for index in range(count)]
    for index, path in enumerate(paths):
        moved = centres + rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2) + Waves.generate(rng, 4, 2 * side).evaluate(centres)
        channels = [nuclear, *(nuclear * (rng.random((CHANNEL_COUNT - 1, len(centres))) < 0.2))]
        names = ["DAPI", *(f"marker {index}.{marker}" for marker in range(1, CHANNEL_COUNT))]
        tifffile.imwrite(
            path,
            (tile for brightness in channels for tile in draw_tiles(moved, brightness, side)),
            shape=(CHANNEL_COUNT, side, side),
            dtype=np.uint16,
            tile=(TILE, TILE),
            compression="zstd",
            photometric="minisblack",
            metadata={"axes": "CYX", "Channel": {"Name": names}},
        )
    return paths


CASES = {
    "sections": ("stack", write_sections, [25, 500], SIDE),
    "rounds": ("merge", write_rounds, [2, 10], 16_000),
    "movie": ("stabilize", write_movie, [1000, 10_000], 64),
}


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_case(case, count, side, directory):
    command, write_inputs = CASES[case][:2]
    paths = call_in_subprocess(write_inputs, directory, count, side)
    start = get_child_cpu_seconds()
    result = run_command(DRMIME, command, *paths, "-o", directory / "result")
    cpu_seconds = get_child_cpu_seconds() - start
    with open(directory / "result/results.csv", newline="", encoding="utf-8-sig") as lines:
        unreliable_count = sum(row["verdict"] != "ok" for row in csv.DictReader(lines))
    print(
        f"{command}, {count} images of {side} px: {result.seconds:.0f} s, {cpu_seconds:.0f} s of CPU time"
        f" ({cpu_seconds / count:.3g} s an image), {result.megabytes:.0f} MB, {unreliable_count} unreliable;"
        f" report {(directory / 'result/report.html').stat().st_size / 1e6:.1f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=CASES, help="default: all")
    parser.add_argument("--counts", type=int, nargs="+", help="the numbers of images")
    parser.add_argument("--side", type=int, help=f"pixels along a side; at most {SIDE} for sections")
    parser.add_argument("--directory", help="default: the system's temporary directory")
    arguments = parser.parse_args()
    for case in [arguments.case] if arguments.case else CASES:
        counts, side = CASES[case][2:]
        for count in arguments.counts or counts:
            with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                measure_case(case, count, arguments.side or side, Path(directory))


if __name__ == "__main__":
    main()
