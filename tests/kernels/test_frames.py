"""A frame's block sums, against a NumPy evaluation of the same critic on the same features."""

import numpy as np
import pytest
from scipy import ndimage

from drmime.backends import select_backend
from drmime.config.settings import Settings
from drmime.geometry.mapping import make_translation
from drmime.kernels.critic import count_weights
from drmime.kernels.sampling import FEATURE_UNIT
from drmime.preprocessing.levels import FeatureAtlas, Pyramid
from drmime.preprocessing.pyramid import build_plane_pyramids
from drmime.registration.movie.motion import MotionModel, stack_motions
from drmime.registration.movie.objective import Critic, FrameBatch
from drmime.registration.state import CriticState

ROWS, COLUMNS, WIDTH = 17, 33, 8


def read_features(pyramid, points):
    plane = pyramid.atlas.planes[0]
    words = pyramid.atlas.features[: ROWS * plane["pitch"]].reshape(ROWS, -1)[:, :COLUMNS]
    features = [((words >> shift & 255) - 128) / FEATURE_UNIT for shift in (8, 16, 24)]
    return np.array([ndimage.map_coordinates(f, points.T[::-1], order=1, cval=np.nan) for f in features])


def compute_scores(weights, template, frame):
    first, second, last = np.split(weights, np.cumsum([WIDTH * 11, WIDTH * (WIDTH + 1), WIDTH]))[:3]
    ones = np.ones((1, frame.shape[1]))
    hidden = np.maximum(first.reshape(WIDTH, -1) @ np.vstack([frame, frame * template, template, -ones, ones]), 0)
    return last @ np.maximum(second.reshape(WIDTH, -1) @ np.vstack([ones, hidden]), 0)


@pytest.mark.parametrize("stride", [1, 2])
def test_block_sums(backend, monkeypatch, stride):
    random = np.random.default_rng(0)
    planes = random.normal(size=(2, ROWS, COLUMNS)).astype(np.float32)
    template, frame = (build_plane_pyramids(select_backend("cpu"), [plane], 1)[0] for plane in planes)
    weights = random.normal(0, 0.4, count_weights(10, WIDTH)).astype(np.float32)
    model = MotionModel(Settings(), (ROWS, COLUMNS))
    motion = model.make_motion(make_translation((2.3, -1.2)))
    motion.parameters[model.linear_count :][:4] = 0.05, -0.08, 0.04, 0.03

    uploaded = (
        Pyramid(
            FeatureAtlas(backend.upload(p.atlas.features), backend.upload(p.atlas.planes), ("structure",)), p.levels
        )
        for p in (template, frame)
    )
    monkeypatch.setattr(FrameBatch, "get_stride", lambda *_: stride)
    critic = Critic(CriticState(weights), backend.upload(weights), WIDTH)
    batch = FrameBatch(backend, model, critic, *([pyramid] * 2 for pyramid in uploaded))
    both = batch.evaluate_blocks(stack_motions([model.make_motion(np.eye(3)), motion]), 0, dense=True)
    sums = both._make(part[1] for part in both)

    points = np.indices((ROWS - 1, COLUMNS - 1))[::-1].reshape(2, -1).T + 0.5
    moving = read_features(frame, model.make_mapping(motion).to_moving(points))

    def score_points(offset):
        return compute_scores(weights, read_features(template, points + offset), moving)

    def sum_blocks(values):
        side = 8 * stride
        return np.nansum(values.reshape((ROWS - 1) // side, side, -1, side), axis=(1, 3))

    x, y = ((score_points(-step) - score_points(step)) / 2e-6 for step in 1e-6 * np.eye(2))
    np.testing.assert_array_equal(sums.counts, sum_blocks(np.isfinite(x)))
    np.testing.assert_allclose(sums.scores, sum_blocks(score_points(0)), atol=0.05)
    np.testing.assert_allclose(sums.products, sum_blocks(moving[0] * read_features(template, points)[0]), atol=0.02)
    np.testing.assert_allclose(sums.gradients, [sum_blocks(x), sum_blocks(y)], atol=0.1)
    np.testing.assert_allclose(
        sums.gradient_products, [sum_blocks(v) for v in (x * x, x * y, y * y)], rtol=0.02, atol=0.1
    )
