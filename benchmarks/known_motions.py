"""Real pairs with landmarks, altered copies whose truth follows from them, and pairings of unrelated images."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import drmime
from drmime.backends import select_backend

ALIGNED_ERROR, WRONG_ERROR = 0.01, 0.02
"""Mean landmark errors, as fractions of the fixed image's diagonal."""
HEAD_SCAN_NAMES = ("brainweb", "ct_mr", "PET", "SPECT", "T1", "T2", "PD")
"""Parts of the names of sets and pairs that show a head."""


class Pair(NamedTuple):
    name: str
    kind: str
    """The name of the set that it comes from."""
    fixed: Path | np.ndarray
    moving: Path | np.ndarray
    fixed_points: np.ndarray | None = None
    moving_points: np.ndarray | None = None
    """None for unrelated images, under which every map is wrong."""


class Outcome(NamedTuple):
    name: str
    kind: str
    is_ok: bool
    error: float
    """The mean landmark error as a fraction of the diagonal; 1 for unrelated images."""
    evidence: dict[str, float]


def read_pairs(directory):
    def read_points(name):
        return np.loadtxt(directory / name, delimiter=",", skiprows=1)[:, 1:]

    with open(directory / "pairs.csv", newline="") as table:
        return [
            Pair(
                row["name"],
                directory.name,
                directory / row["fixed"],
                directory / row["moving"],
                read_points(row["fixed_points"]),
                read_points(row["moving_points"]),
            )
            for row in csv.DictReader(table)
        ]


def register_pair(pair, seed=0):
    result, error = drmime.register(pair.fixed, pair.moving, device=select_backend("cpu", threads=1), seed=seed), 1.0
    if pair.fixed_points is not None:
        distances = np.linalg.norm(result.transform.to_fixed(pair.moving_points) - pair.fixed_points, axis=1)
        error = float(distances.mean() / np.hypot(*result.transform.fixed_size))
    return Outcome(pair.name, pair.kind, result.verdict == "ok", error, result.transform.evidence)


def resize_image(path, points, factor):
    image = Image.open(path)
    size = np.round(np.multiply(image.size, factor)).astype(int)
    return image.resize(tuple(size), Image.Resampling.BICUBIC), (points + 0.5) * size / image.size - 0.5


def transform_image(image, points, linear, crop=False):
    """`image` and its `points` under a 2 x 2 matrix, on a black canvas of its own size or of one that holds it."""
    size = np.array(image.size)
    canvas = size if crop else np.ceil(np.abs(linear) @ size).astype(int)
    inverse = np.linalg.inv(linear)
    coefficients = np.column_stack([inverse, size / 2 - inverse @ canvas / 2]).ravel().tolist()
    image = image.transform(tuple(canvas), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    return np.asarray(image), (points + 0.5 - size / 2) @ linear.T + canvas / 2 - 0.5


def rotate_pair(pair, random):
    """The moving image at any rotation, perhaps mirrored, at 0.5 to 2 times the size."""
    angle, factor, sign = random.uniform(0, 2 * np.pi), 2 ** random.uniform(-1, 1), random.choice([1, -1])
    linear = np.array([[sign * np.cos(angle), -np.sin(angle)], [sign * np.sin(angle), np.cos(angle)]])
    moving, points = transform_image(*resize_image(pair.moving, pair.moving_points, factor), linear)
    return pair._replace(name=f"{pair.name} rotated", moving=moving, moving_points=points)


def stretch_pair(pair, random):
    """The moving image 8 to 20% longer along any axis, and as much shorter across it."""
    angle, strain = random.uniform(0, 2 * np.pi), random.uniform(0.08, 0.2)
    linear = np.eye(2) + strain * np.array([[np.cos(angle), np.sin(angle)], [np.sin(angle), -np.cos(angle)]])
    moving, points = transform_image(Image.open(pair.moving), pair.moving_points, linear, crop=True)
    return pair._replace(name=f"{pair.name} stretched", moving=moving, moving_points=points)


def shrink_pair(pair, random):
    """Both images reduced until the fixed one has 64 to 160 pixels along its longer side."""
    factor = random.uniform(64, 160) / max(Image.open(pair.fixed).size)
    if pair.fixed_points is None:
        fixed, moving = (np.asarray(resize_image(path, np.zeros(2), factor)[0]) for path in (pair.fixed, pair.moving))
        return pair._replace(name=f"{pair.name} small", fixed=fixed, moving=moving)
    fixed, fixed_points = resize_image(pair.fixed, pair.fixed_points, factor)
    moving, moving_points = resize_image(pair.moving, pair.moving_points, factor)
    return Pair(f"{pair.name} small", pair.kind, np.asarray(fixed), np.asarray(moving), fixed_points, moving_points)


def pair_unrelated(sets, count, random):
    """Pairings of images from different specimens, two thirds of them within a set, where images look most alike.

    Pairs that share a file show one specimen. So do all scans of heads, as far as a verdict goes.
    """
    pairs, specimens = [pair for group in sets for pair in group], []
    for pair in pairs:
        keys = {pair.fixed, pair.moving}
        if any(word in f"{pair.kind} {pair.name}" for word in HEAD_SCAN_NAMES):
            keys.add("head")
        specimens = [s for s in specimens if not s & keys] + [keys.union(*(s for s in specimens if s & keys))]
    pairings = {}
    while len(pairings) < count:
        group = sets[random.integers(len(sets))]
        one = group[random.integers(len(group))]
        group = group if random.random() < 2 / 3 else pairs
        other = group[random.integers(len(group))]
        if not any({one.fixed, other.moving} <= specimen for specimen in specimens):
            pairings[one.fixed, other.moving] = Pair(f"{one.name} with {other.name}", one.kind, one.fixed, other.moving)
    return list(pairings.values())


def is_same_specimen(pair):
    """Whether the two names in a pairing start with one numbered specimen, as `Lung1_dapi with Lung1_ki67` do."""
    return bool(re.match(r"([A-Za-z]+\d+_).* with \1", pair.name))
