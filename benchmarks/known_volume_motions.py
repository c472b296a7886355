"""Pairs of volumes whose map is known: real ones reduced, generated stacks, altered copies and unrelated pairings."""

import csv
from itertools import permutations

import numpy as np
from known_motions import Outcome, Pair
from scipy import ndimage
from scipy.spatial.transform import Rotation

import drmime
from drmime.backends import select_backend
from drmime.geometry.mapping import make_translation, project_points
from drmime.preprocessing.volume_source import open_volume
from drmime.samples import VOLUME_SPACING, make_volume_sample

SIDE = 96
"""Real volumes are resampled to cubic voxels, about this many along the longest side."""
ALTERED_PER_SET = 8
LANDMARK_COUNT = 200


def resample_volume(values, matrix, shape, order=1):
    """`values` under `matrix`, which takes their (x, y, z) indices to those of the result."""
    reverse = np.eye(4)[[2, 1, 0, 3]]
    return ndimage.affine_transform(values, reverse @ np.linalg.inv(matrix) @ reverse, output_shape=shape, order=order)


def read_volume(path, voxel_size=None):
    """The volume in cubic voxels, the matrix from its stored voxels to those, its grid and the voxel size."""
    source = open_volume(path)
    sides = np.multiply(source.size, source.grid.spacing)
    voxel_size = voxel_size or sides.max() / SIDE
    scales = np.divide(source.grid.spacing, voxel_size)
    values = ndimage.gaussian_filter(source.overview(np.prod(source.size)).values, 0.4 / scales[::-1])
    matrix = make_translation(scales / 2 - 0.5) @ np.diag([*scales, 1])
    return resample_volume(values, matrix, (sides[::-1] / voxel_size).astype(int)), matrix, source.grid, voxel_size


def read_label_centres(paths):
    """The centres of the labels that both volumes have, in voxels."""
    volumes = [open_volume(path).overview(10**9).values.astype(int) for path in paths]
    shared = np.intersect1d(*(np.flatnonzero(np.bincount(labels.ravel()) > 100) for labels in volumes))[1:]
    return [np.array(ndimage.center_of_mass(labels > 0, labels, shared))[:, ::-1] for labels in volumes]


def read_pairs(directory):
    """A pairs.csv with physical landmarks, or with label volumes."""
    with open(directory / "pairs.csv", newline="") as table:
        rows = list(csv.DictReader(table))
    pairs = []
    for row in rows:
        fixed, fixed_matrix, fixed_grid, voxel_size = read_volume(directory / row["fixed"])
        moving, moving_matrix, moving_grid, _ = read_volume(directory / row["moving"], voxel_size)
        if "fixed_labels" in row:
            points = read_label_centres([directory / row[f"{side}_labels"] for side in ("fixed", "moving")])
        else:
            points = [
                grid.to_pixels(np.loadtxt(directory / row[f"{side}_points"], delimiter=",", skiprows=1)[:, 1:])
                for side, grid in (("fixed", fixed_grid), ("moving", moving_grid))
            ]
        points = map(project_points, (fixed_matrix, moving_matrix), points)
        pairs.append(Pair(row["name"], directory.name, fixed, moving, *points))
    return pairs


def make_stack(seed, shape=(32, SIDE, SIDE)):
    """Two noisy views of scattered nuclei."""
    random, nuclei = np.random.default_rng(seed), np.zeros(shape, np.float32)
    nuclei.flat[random.integers(0, nuclei.size, random.integers(30, 600))] = 1
    nuclei = ndimage.gaussian_filter(nuclei, random.uniform(1.2, 2.5))
    fixed, moving = (random.poisson(30 * nuclei / nuclei.max() + 2).astype(np.float32) for _ in range(2))
    points = random.uniform(0.2, 0.8, (LANDMARK_COUNT, 3)) * shape[::-1]
    return Pair(f"stack {seed}", "stacks", fixed, moving, points, points)


def make_phantom(seed):
    sample = make_volume_sample((56, 64, 40), seed=seed, remap=bool(seed % 2))
    matrix = np.diag([*np.divide(VOLUME_SPACING, min(VOLUME_SPACING)), 1])
    shape = (np.diag(matrix)[2::-1] * sample.fixed.shape).astype(int)
    points = np.random.default_rng(seed).uniform(0.3, 0.7, (LANDMARK_COUNT, 3)) * sample.fixed.shape[::-1]
    fixed, moving = (resample_volume(np.float32(each), matrix, shape) for each in (sample.fixed, sample.moving))
    landmarks = (project_points(matrix, each) for each in (sample.truth.to_fixed(points), points))
    return Pair(f"phantom {seed}", "phantoms", fixed, moving, *landmarks)


def alter_pair(pair, index, random):
    """The moving volume rotated, cropped along one axis and with added noise, each by a random amount."""
    size, matrix = np.array(pair.moving.shape[::-1]), np.eye(4)
    if size[2] < size[0] / 2:
        matrix[:3, :3] = Rotation.from_rotvec([0, 0, random.uniform(0, 2 * np.pi)]).as_matrix()
    else:
        matrix[:3, :3] = Rotation.from_rotvec(random.normal(0, random.choice([0.1, 1.5]), 3)).as_matrix()
    new_size = (size * np.where(np.arange(3) == random.integers(3), random.uniform(0.25, 1), 1)).astype(int)
    matrix[:3, 3] = new_size / 2 + random.normal(0, 0.05, 3) * size - matrix[:3, :3] @ size / 2
    moving, points = resample_volume(pair.moving, matrix, new_size[::-1]), project_points(matrix, pair.moving_points)
    moving += random.normal(0, random.choice([0, 0.3, 1.5]) * moving.std(), moving.shape).astype(np.float32)
    distances = np.abs(points / new_size - 0.5).max(axis=1)
    inside = distances <= max(0.5, np.sort(distances)[3])
    return Pair(
        f"{pair.name} altered {index}", pair.kind, pair.fixed, moving, pair.fixed_points[inside], points[inside]
    )


def shrink_pair(pair, random):
    """Both volumes at a third to a half of their size."""
    factor = random.uniform(1 / 3, 1 / 2)
    matrix = make_translation([factor / 2 - 0.5] * 3) @ np.diag([factor, factor, factor, 1])
    volumes = (
        resample_volume(
            ndimage.gaussian_filter(each, 0.4 / factor), matrix, np.multiply(each.shape, factor).astype(int) + 1
        )
        for each in (pair.fixed, pair.moving)
    )
    points = (
        None if each is None else project_points(matrix, each) for each in (pair.fixed_points, pair.moving_points)
    )
    return Pair(f"{pair.name} small", pair.kind, *volumes, *points)


def list_cases(directories, unrelated_count):
    random = np.random.default_rng(0)
    sets = [*map(read_pairs, directories), [*map(make_stack, range(6))], [*map(make_phantom, range(4))]]
    cases = [pair for group in sets for pair in group]
    # Two heads may be `ok`, and so may two phantoms, which have one outline.
    pairings = [
        (one, other)
        for one, other in permutations(cases, 2)
        if one.kind == other.kind == "stacks"
        or not (one.kind == other.kind or ("brain" in one.kind and "brain" in other.kind))
    ]
    for index in random.permutation(len(pairings))[:unrelated_count]:
        one, other = pairings[index]
        cases.append(Pair(f"{one.name} with {other.name}", one.kind, one.fixed, other.moving))
    cases += [alter_pair(group[i % len(group)], i, random) for group in sets for i in range(ALTERED_PER_SET)]
    return cases + [shrink_pair(pair, random) for pair in cases[::2]]


def register_pair(pair):
    result, error = drmime.register(pair.fixed, pair.moving, device=select_backend("cpu", threads=1), axes="ZYX"), 1.0
    if pair.fixed_points is not None:
        distances = np.linalg.norm(result.transform.to_fixed(pair.moving_points) - pair.fixed_points, axis=1)
        error = float(distances.mean() / np.linalg.norm(pair.fixed.shape))
    return Outcome(pair.name, pair.kind, result.verdict == "ok", error, result.transform.evidence)
