"""The kernels that only volumes use, and the shared training kernels in three dimensions."""

from dataclasses import replace

import numpy as np
import pytest
from programs import pack_features, plane_table
from scipy import ndimage

from drmime.backends import select_backend
from drmime.backends.base import Launch
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Deformation
from drmime.kernels import state
from drmime.kernels.blur import Blur, Lattice, blur_slice, get_blur_scratch_size
from drmime.kernels.critic import count_weights
from drmime.kernels.pairs import count_inputs
from drmime.kernels.sampling import FEATURE_UNIT
from drmime.preprocessing.levels import FeatureAtlas, Level
from drmime.preprocessing.volume_pyramid import (
    DeviceVolume,
    FeatureScales,
    VolumePyramidSpec,
    build_volume_pyramids,
    download_features,
    resample_volume,
)
from drmime.registration.batching import run_tasks
from drmime.registration.model import TransformModel
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import LearningRates, Sampling, Stage
from drmime.registration.state import CriticState, Domain, OptimizationState

POSE = np.array([[0.9, -0.2, 0.1, 7], [0.25, 0.95, 0, 4], [-0.1, 0.05, 1.1, 6], [0, 0, 0, 1]])
UNCHANGED = (-1e9, 1e9, 0, 1)


@pytest.fixture
def threaded(backend, monkeypatch, sized):
    """In the simulator, three threads a block expose a missing barrier."""
    if sized(False, True):
        monkeypatch.setattr(backend.device, "threads_per_block", 3)
    return backend


def make_smooth_noise(seed, shape, sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma, axes=(-3, -2, -1))
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


def test_blur_agrees_with_scipy(threaded):
    blocks, taps = np.zeros((2, 3, 4, 16), np.float32), np.float32([1, 2, 5, 3, 4])
    blocks[..., :14] = np.random.default_rng(0).normal(size=(2, 3, 4, 14))
    lattice, target = Lattice(14, 4, 3, 16), threaded.empty(blocks.size, np.float32)
    work = Blur(lattice, threaded.upload(taps), threaded.upload(blocks), target)
    threaded.run(Launch(blur_slice, 6, get_blur_scratch_size(lattice, len(taps))), work)
    expected = blocks[..., :14]
    for axis in (1, 2, 3):
        expected = ndimage.correlate1d(expected, taps, axis, mode="constant")
    actual = threaded.download(target).reshape(blocks.shape)
    np.testing.assert_allclose(actual, np.pad(expected, [(0, 0)] * 3 + [(0, 2)]), atol=2e-3)


def test_resampling_through_flows_agrees_with_scipy(backend):
    values = make_smooth_noise(0, (14, 16, 22), 2)
    values[7, 8, 10] = np.nan
    corners = np.random.default_rng(0).normal(0, 0.08, (2, 3, 3, 4, 3))
    first, second = (Deformation.from_cells((-1, 0, -2, 12, 6, 5), each, None) for each in corners)
    mapping, target = CompositeTransform([first, second, POSE]), backend.empty(2 * 3 * 5 * 16, np.float32)
    volume = DeviceVolume.upload(backend, values, np.eye(4), (-1, 1.5, 0.5, 2))
    resample_volume(backend, volume, mapping, Lattice(13, 5, 3, 16), target)
    actual, present = backend.download(target).reshape(2, 3, 5, 16)[..., :13]

    points = mapping.to_moving(np.moveaxis(np.indices((3, 5, 13))[::-1], 0, -1))
    expected = ndimage.map_coordinates(values, np.moveaxis(points, -1, 0)[::-1], order=1, cval=np.nan)
    assert 0 < np.isnan(expected).sum() < 20
    np.testing.assert_array_equal(present, np.isfinite(expected))
    np.testing.assert_allclose(actual, np.nan_to_num(2 * (expected.clip(-1, 1.5) - 0.5)), atol=0.01)


def test_features_agree_with_scipy(threaded):
    values, level = make_smooth_noise(0, (5, 6, 11), 1), Level(0, 11, 6, 1.0, (0, 0, 0), 5)
    spec = VolumePyramidSpec(DeviceVolume.upload(threaded, values, np.eye(4), UNCHANGED), [level])
    (built,) = build_volume_pyramids(threaded, [spec], FeatureScales(0.5, 1.0, 0.2))
    weights, *features = download_features(threaded, built.pyramid.atlas, level)

    def blur_volume(volume, sigma):
        blurred, weight = (
            ndimage.gaussian_filter(each, sigma, radius=round(2 * sigma), mode="constant")
            for each in (volume, np.ones_like(volume))
        )
        return blurred / weight

    fine = blur_volume(values, 0.5)
    detail = fine - blur_volume(values, 1.0)
    local, contrast = np.sqrt(blur_volume(detail**2, 1.0)), np.sqrt(np.mean(detail**2))
    edges = 2 * np.linalg.norm(np.gradient(fine), axis=0) / (local + contrast) - 1
    expected = np.clip([detail / (local + 0.2 * contrast), edges, fine], -4, 127 / FEATURE_UNIT)
    actual, interior = (np.array(features) - 128.0) / FEATURE_UNIT, np.s_[1:-1, 1:-1, 1:-1]
    assert weights.min() > 0
    np.testing.assert_allclose(actual[::2], expected[::2], atol=0.02)
    np.testing.assert_allclose(actual[1][interior], expected[1][interior], atol=0.02)


def make_small_state(backend, **model):
    """The moving volume covers the fixed one with a margin, so that every sample stays usable."""
    volumes = make_smooth_noise(0, (3, 10, 12, 14), 2), make_smooth_noise(1, (3, 22, 24, 26), 4)
    features, planes = plane_table([pack_features(1, volume) for volume in volumes])
    levels = tuple(Level(index, *v.shape[:1:-1], 1.0, (0, 0, 0), v.shape[1]) for index, v in enumerate(volumes))
    atlas = FeatureAtlas(backend.upload(features), backend.upload(planes), ("invariant",))
    boxes = np.array([[[1, 1, 1], [6, 10, 8]], [[6, 1, 1], [12, 10, 8]]], float)
    domain = Domain(atlas, [[levels]], (1, 1, 1, 12, 10, 8), boxes)
    return OptimizationState(TransformModel(12, flow_steps=2, cells=3, dimension=3, **model), domain, POSE, 5)


def make_stage(iterations, tile_count):
    rates = LearningRates((1e-3, 1e-3), field=(0.02, 0.02), first_stiffening=1.0)
    return Stage(iterations, Sampling(tile_count, 1, "equal", 1), rates, critic_width=8, warm_up=0)


def intercept_steps(backend, monkeypatch, start, stage):
    steps = []

    def stop_training(intercepted, times):
        steps.extend(intercepted)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(backend, "iterate", stop_training)
        run_tasks(backend, [train_states([start], stage)])
    return steps


def test_gradients_agree_with_finite_differences(backend, monkeypatch, sized):
    random, tile_count = np.random.default_rng(0), sized(80, 2)
    # The field's gradient is summed in integers, so it needs a critic as steep as a trained one.
    critic = CriticState(random.normal(0, 1.2, count_weights(count_inputs(1), 8)).astype(np.float32))
    start = replace(make_small_state(backend), critic=critic)
    launch, work = intercept_steps(backend, monkeypatch, start, make_stage(1, tile_count))[0]
    records = backend.download(work.states)

    def evaluate(matrix, velocities):
        records["matrices"][0, :12] = matrix
        gradients = backend.zeros(len(work.fields.gradients), np.int32)
        fields = work.fields._replace(velocities=backend.upload(np.float32(velocities)), gradients=gradients)
        backend.run(launch, work._replace(states=backend.upload(records), fields=fields))
        sums = backend.download(work.partial_sums).reshape(tile_count, -1).sum(axis=0, dtype=float)
        at_velocities = backend.download(gradients).reshape(fields.copy_count, -1).sum(axis=0) * state.GRADIENT_UNIT
        return sums[state.TRUE_SCORE] / records["usable"][0, 0], sums[:12], at_velocities

    # The velocities are small, since the stepped flow jumps at the tetrahedra's faces by their square.
    parameters = [
        np.eye(4)[:3].ravel() + random.normal(0, 0.03, 12),
        random.normal(0, 0.01, len(work.fields.velocities)),
    ]
    for index, gradient in enumerate(evaluate(*parameters)[1:]):
        change = np.sign(gradient) * random.uniform(0, 2e-4, gradient.shape)
        after, before = (
            evaluate(*(value + sign * change if k == index else value for k, value in enumerate(parameters)))[0]
            for sign in (1, -1)
        )
        assert change @ gradient == pytest.approx((after - before) / 2, rel=0.04)


def test_the_membrane_pulls_each_vertex_to_its_neighbours(backend, monkeypatch):
    launch, update = intercept_steps(backend, monkeypatch, make_small_state(backend), make_stage(1, 2))[2]
    columns, rows, slices, pitch = update.blur.lattice
    velocities = np.random.default_rng(0).normal(size=(3, slices, rows, pitch)).astype(np.float32)
    backend.run(launch, update._replace(fields=update.fields._replace(velocities=backend.upload(velocities))))
    actual = backend.download(update.blur.source).reshape(velocities.shape) / update.membrane_weight
    expected = ndimage.laplace(velocities[..., :columns], mode="nearest", axes=(1, 2, 3))
    np.testing.assert_allclose(actual, np.pad(expected, [(0, 0)] * 3 + [(0, pitch - columns)]), atol=1e-4)


def test_training_is_the_same_at_any_thread_count_and_on_any_back_end(backend, sized):
    stage, tested = (
        make_stage(sized(4, 2), sized(100, 2)),
        backend if backend.name == "cuda" else select_backend("cpu", threads=3),
    )
    actual, expected = (
        run_tasks(device, [train_states([make_small_state(device)], stage)])[0][0]
        for device in (tested, select_backend("cpu", threads=1))
    )
    assert np.abs(expected.flow.deformation.corners).max() > 0.01
    for found, reference in (
        (actual.pose, expected.pose),
        (actual.flow.deformation.corners, expected.flow.deformation.corners),
    ):
        np.testing.assert_allclose(found, reference, rtol=0, atol=0 if backend.name == "cpu" else 0.03)
