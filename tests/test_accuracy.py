"""Guards on real pairs, with default settings. DRMIME_DATA names the directory of the sets."""

import csv
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tifffile
from known_motions import ALIGNED_ERROR, WRONG_ERROR, read_pairs, register_pair
from scenes import grid
from scipy import ndimage

import drmime
from drmime.backends import count_available_threads

DATA = Path(os.environ.get("DRMIME_DATA", ""))
pytestmark = pytest.mark.skipif("DRMIME_DATA" not in os.environ, reason="needs DRMIME_DATA")


def register_pairs(pairs, seeds=(0,)):
    """Each registration's error as a fraction of the diagonal, and whether it is `ok`."""
    with ThreadPoolExecutor(count_available_threads()) as pool:
        outcomes = list(pool.map(lambda case: register_pair(*case), product(pairs, seeds)))
    return np.array([outcome.error for outcome in outcomes]), np.array([outcome.is_ok for outcome in outcomes])


def compute_distances(pair, seed=0):
    result = drmime.register(pair.fixed, pair.moving, seed=seed)
    assert result.verdict == "ok", pair.name
    return np.linalg.norm(result.transform.to_fixed(pair.moving_points) - pair.fixed_points, axis=1), result.transform


def test_fire():
    errors, is_ok = register_pairs(read_pairs(DATA / "fire"))
    pixels = errors * np.hypot(2912, 2912)
    assert is_ok.all() and pixels.max() < 25
    assert (pixels[:, None] < np.arange(1, 26)).mean() >= 0.955


def test_histology():
    """One seed scores from 0.0044 to 0.0047, and rounding changes which."""
    results = [compute_distances(pair, seed) for pair in read_pairs(DATA / "histology") for seed in range(3)]
    assert (
        np.mean([np.median(distances) / np.hypot(*transform.fixed_size) for distances, transform in results]) < 0.00465
    )


def test_multimodal():
    """Rounding moves a pair or two across each limit: 39 or 40 are aligned, and 6 or 7 of them are unreliable."""
    errors, is_ok = register_pairs(read_pairs(DATA / "multimodal"))
    assert (errors < ALIGNED_ERROR).sum() >= 38
    assert (errors[is_ok] < WRONG_ERROR).all()
    assert (errors[~is_ok] < ALIGNED_ERROR).sum() <= 9


def test_zoom_and_perspective():
    errors, is_ok = register_pairs(read_pairs(DATA / "modalities" / "oxford"))
    assert (errors < ALIGNED_ERROR).sum() >= 5
    assert np.array_equal(is_ok, errors < ALIGNED_ERROR)


def test_artifacts():
    with open(DATA / "artifacts" / "pairs.csv", newline="") as table:
        tolerances = [float(row["tolerance_px"]) for row in csv.DictReader(table)]
    for pair, tolerance in zip(read_pairs(DATA / "artifacts"), tolerances, strict=True):
        assert np.quantile(compute_distances(pair)[0], 0.95) < tolerance, pair.name


def test_terraces_that_fit_one_period_off_are_never_ok():
    errors, is_ok = register_pairs([pair for pair in read_pairs(DATA / "multimodal") if pair.name == "CS4"], range(6))
    assert (errors[is_ok] < WRONG_ERROR).all()


def test_images_of_different_kinds_are_never_ok():
    sets = [read_pairs(DATA / name)[:2] for name in ("fire", "histology", "multimodal")]
    for one, other in ((0, 1), (1, 2)):
        for fixed, moving in zip(sets[one], sets[other], strict=True):
            assert drmime.register(fixed.fixed, moving.moving).verdict == "unreliable"


@pytest.fixture(scope="module")
def encodings():
    """For each encoding of one image, how far its map puts a grid of points from where the plain file's does."""
    plain = DATA / "files" / "shapes_uncompressed.tif"
    rotation = [[0.99, 0.05, 0], [-0.05, 0.99, 0], [0, 0, 1]]
    fixed = ndimage.affine_transform(tifffile.imread(plain), rotation, (-1, 3, 0), order=1, cval=255)
    points, paths = grid(fixed.shape), plain.parent.glob("shapes*")
    mapped = {path.stem: drmime.register(fixed, path).transform.to_moving(points) for path in paths}
    return {name: np.linalg.norm(found - mapped[plain.stem], axis=1) for name, found in mapped.items()}


def test_every_encoding_of_an_image_gives_the_same_map(encodings):
    assert len(encodings) > 1
    for name, apart in encodings.items():
        assert apart.max() < 0.25, name
