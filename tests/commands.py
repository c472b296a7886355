"""Running the command as a user does, on small pairs whose true map is known."""

import csv
import resource
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import tifffile
from click.testing import CliRunner
from drmime_cli.main import main
from skimage import data

from drmime.samples import make_sample

PROGRAM = str(Path(sys.executable).with_name("drmime"))


def drmime(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@cache
def get_sample(seed=0, **changes):
    return make_sample(
        data.astronaut()[:480:2, ::2], seed=seed, rotation=5 + 3 * seed, wave=1.0, remap=False, **changes
    )


def write_points(path, xy):
    path.write_text(",X,Y\n" + "".join(f"{n},{x:.4f},{y:.4f}\n" for n, (x, y) in enumerate(xy, 1)))


def read_xy(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, -2:]


def write_pairs(directory, count):
    """Pairs p0, p1, ... with landmarks, and the table that lists them."""
    directory.mkdir(exist_ok=True)
    lines = ["name,fixed,moving,fixed_points,moving_points"]
    for n in range(count):
        pair = get_sample(n % 4)
        for side, pixels, xy in zip("fm", (pair.fixed, pair.moving), pair.landmarks(4), strict=True):
            tifffile.imwrite(directory / f"{side}{n}.tif", pixels)
            write_points(directory / f"{side}{n}.csv", xy)
        lines.append(f"p{n},f{n}.tif,m{n}.tif,f{n}.csv,m{n}.csv")
    (directory / "pairs.csv").write_text("\n".join(lines))
    return directory / "pairs.csv"


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_verdicts(directory):
    return {row["name"]: row["verdict"] for row in read_rows(directory / "results.csv")}


def read_transforms(directory):
    return {file.parent.name: file.read_bytes() for file in directory.glob("*/transform.json")}


def list_visible_files(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != ".drmime.json")


def read_tree(directory):
    return {str(file.relative_to(directory)): file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@contextmanager
def small_files(size):
    """Writes fail past `size` bytes, as on a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def get_error_line(result):
    """The one line of a command that failed."""
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line
