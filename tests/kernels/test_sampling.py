from typing import Any, NamedTuple

import numpy as np
import pytest
from programs import define_kernel, pack_features, plane_table, unpack_features
from scipy import ndimage, stats

from drmime.backends.base import Launch
from drmime.kernels.lanes import F, where
from drmime.kernels.points import load_point, store_point
from drmime.kernels.sampling import (
    PATCH,
    are_unmasked,
    draw_sample,
    gather_corners,
    interpolate_feature,
    locate_neighbours,
)
from drmime.kernels.state import OPTIMIZER_RECORD


class Samples(NamedTuple):
    features: Any
    planes: Any
    records: Any
    patches: Any
    rows: Any
    length: int
    candidate_count: int
    origin: tuple


@define_kernel
def interpolate_features(group, task, scratch, work):
    """The rows are the point; then whether it is valid, and each feature's value and derivatives."""
    plane, dimension = work.planes[1], len(work.origin)
    for i in group.each(work.length):
        index, fractions, inside = locate_neighbours(plane, load_point(group, work.rows, i, work.length, work.origin))
        words, row = gather_corners(work.features, plane, index, fractions), dimension * work.length + i
        group.store(work.rows, row, where(inside & are_unmasked(words), F(1), F(0)))
        for shift in range(8, 32, 8):
            value, gradient = interpolate_feature(words, shift, fractions)
            group.store(work.rows, row + work.length, value)
            store_point(group, work.rows, row + 2 * work.length, work.length, gradient)
            row += (dimension + 1) * work.length


@define_kernel
def draw_samples(group, task, scratch, work):
    record, patch = work.records[0], work.patches[0]
    for i in group.each(work.length):
        point = draw_sample(
            work.features, work.planes, record, patch, group.indices(i), work.candidate_count, work.origin
        )
        store_point(group, work.rows, i, work.length, point)


def run_kernel(backend, function, words, rows, candidate_count=1):
    records, patches, identity = np.zeros(1, OPTIMIZER_RECORD), np.zeros(1, PATCH), np.eye(words.ndim + 1).ravel()
    records["matrices"][:, : len(identity)] = patches["to_moving"][:, : len(identity)] = identity
    patches["moving"], patches["fixed_scale"], patches["sides"][:, : words.ndim] = 1, 1, np.array(words.shape[::-1]) - 1
    arrays = *plane_table([words, words]), records, patches, rows.astype(np.float32)
    work = Samples(*map(backend.upload, arrays), rows.shape[1], candidate_count, (F(0),) * words.ndim)
    backend.run(Launch(function, 1), work)
    return backend.download(work.rows).reshape(rows.shape)


@pytest.mark.parametrize("shape", [(11, 17), (14, 11, 17)], ids=str)
def test_features_and_derivatives_agree_with_scipy(backend, shape):
    random, dimension = np.random.default_rng(0), len(shape)
    words = pack_features(random.random(shape) > 0.05, random.normal(size=(3, *shape)))
    weights, features = unpack_features(words)
    points = (random.integers(-1, 18, (dimension, 304)) + random.uniform(0.01, 0.99, (dimension, 304))).astype(F)

    def interpolate_image(image, perturbation=0):
        return ndimage.map_coordinates(image, (points + np.reshape(perturbation, (-1, 1)))[::-1], order=1)

    actual = run_kernel(backend, interpolate_features, words, np.vstack([points, np.zeros((3 * dimension + 4, 304))]))
    valid = interpolate_image(weights.astype(float)) > 1 - 1e-9
    np.testing.assert_array_equal(actual[dimension], valid)
    expected = [
        [
            interpolate_image(image),
            *(
                (interpolate_image(image, perturbation) - interpolate_image(image, -perturbation)) / 2e-3
                for perturbation in 1e-3 * np.eye(dimension)
            ),
        ]
        for image in features
    ]
    np.testing.assert_allclose(actual[dimension + 1 :, valid], np.concatenate(expected)[:, valid], atol=1e-5)


@pytest.mark.parametrize("shape", [(11, 21), (6, 11, 21)], ids=str)
def test_one_candidate_draws_uniformly(backend, sized, shape):
    rows = np.zeros((len(shape), sized(20_000, 800)))
    points = run_kernel(backend, draw_samples, pack_features(9, np.zeros((3, *shape))), rows)
    for coordinates, side in zip(points, shape[::-1], strict=True):
        assert stats.kstest(coordinates / (side - 1), "uniform").pvalue > 1e-4
    np.testing.assert_allclose(np.corrcoef(points), np.eye(len(shape)), atol=sized(0.03, 0.15))


def test_many_candidates_draw_in_proportion_to_the_weights(backend, sized):
    weights = np.repeat([0, 50, 200, 0], [6, 10, 10, 6])
    x, _ = run_kernel(
        backend, draw_samples, pack_features(weights, np.zeros((3, 5, 32))), np.zeros((2, sized(20_000, 304))), 24
    )
    fractions = np.histogram(x, [0, 5.5, 15.5, 25.5, 31])[0] / len(x)
    np.testing.assert_allclose(fractions, [0, 0.2, 0.8, 0], atol=sized(0.02, 0.07))
    assert fractions[0] == fractions[3] == 0
