from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from programs import pack_features, plane_table
from scipy import ndimage

from drmime.backends import select_backend
from drmime.config.loading import load_settings
from drmime.kernels import state
from drmime.kernels.adam import apply_adam_step
from drmime.kernels.critic import count_weights
from drmime.kernels.pairs import count_inputs
from drmime.preprocessing.levels import FeatureAtlas, Level
from drmime.registration.batching import run_tasks
from drmime.registration.model import TransformModel
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import LearningRates, Sampling, make_main_stage, plan_levels
from drmime.registration.state import CriticState, Domain, FieldState, OptimizationState, StartPoints

POSE = np.array([[0.9, -0.2, 22], [0.25, 0.95, 12], [1e-4, -2e-4, 1]])


def make_smooth_noise(seed, shape, sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma, mode="wrap", axes=(-2, -1))
    return (noise - noise.mean()) / noise.std()


def make_single_level_state(backend, fixed, moving, pose, oriented=False):
    """A projective and deformable state on two images' (3, rows, columns) features."""
    features, planes = plane_table([pack_features(1, image) for image in (fixed, moving)])
    first, second = (Level(index, *image.shape[:0:-1], 1.0) for index, image in enumerate((fixed, moving)))
    atlas = FeatureAtlas(backend.upload(features), backend.upload(planes), ("structure" if oriented else "tone",))
    domain = Domain(atlas, [[(first, second)]], (1, 1, first.columns - 2, first.rows - 2))
    return OptimizationState(TransformModel(8, flow_steps=2, cells=5), domain, pose, 5)


def run_training(backend, states, stage):
    return run_tasks(backend, [train_states(states, stage)])[0]


def make_small_state(backend):
    """The moving image covers the fixed one with a margin, so that every sample stays usable."""
    return make_single_level_state(
        backend, make_smooth_noise(0, (3, 40, 56), 4), make_smooth_noise(1, (3, 84, 92), 8), POSE, oriented=True
    )


def make_stage(iterations, tile_count, critic_tile_count, width=16):
    sampling = Sampling(tile_count, 1, critic_tile_count=critic_tile_count)
    return replace(
        make_main_stage(load_settings()), iterations=iterations, sampling=sampling, critic_width=width, warm_up=0
    )


class Iteration:
    """One iteration at given parameters, a state for each row of them, with its loss and its gradients."""

    def __init__(self, backend, monkeypatch, stage, critics, coefficients, amplitudes):
        states = [
            replace(make_small_state(backend), critic=CriticState(weights), flow=FieldState(field, None, None, None))
            for weights, field in zip(np.float32(critics), amplitudes, strict=True)
        ]
        states = [replace(each, domain=states[0].domain) for each in states]
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(backend, "repeat", self.intercept)
            run_training(backend, states, stage)

        # An update at rates of zero, from partial sums of zero, only builds the matrix and the field.
        records = backend.download(self.work.states)
        records["coefficients"][:, :8] = coefficients
        rates, partial_sums = (
            np.zeros(len(self.work.rates), state.RATES),
            backend.zeros(len(self.work.partial_sums), np.float32),
        )
        work = self.work._replace(
            states=backend.upload(records), rates=backend.upload(rates), partial_sums=partial_sums
        )
        backend.repeat((self.launches[0]._replace(tasks=0), *self.launches[1:]), work, len(states), 1)
        averages = backend.download(work.states).copy()
        backend.repeat(self.launches, work, len(states), 1)

        partial_sums = (
            backend.download(work.partial_sums).reshape(len(states), stage.sampling.tile_count, -1).astype(float)
        )
        scores = partial_sums[..., state.TRUE_SCORE] / averages["usable"][:, :1]
        exponentials = partial_sums[..., state.SHUFFLED_EXPONENTIAL] / averages["partition"][:, :1]
        self.critic_gain = (scores - exponentials)[:, : stage.sampling.critic_tile_count].sum(axis=1)
        self.transform_gain = scores @ plan_levels(stage, 1)[1]["weight"]

        # Adam's mean starts at zero, so one step leaves a fixed fraction of the gradient in it.
        fraction, modes = apply_adam_step(*np.float32([0, 0, 0, 1, 0, 0]))[1], work.fields.modes
        self.at_critic = backend.download(work.critics.moments)[: critics.shape[1]] / fraction
        self.at_coefficients = backend.download(work.states)["moments"][0, :8] / fraction
        planes = backend.download(work.fields.amplitudes).reshape(-1, modes, modes)
        self.at_amplitudes = planes[[1, 4], : amplitudes.shape[-1], : amplitudes.shape[-1]] / fraction

    def intercept(self, launches, work, state_count, times):
        self.launches, self.work = launches, work
        raise InterruptedError


@pytest.mark.parametrize("name", ["critic", "coefficients", "amplitudes"])
def test_an_iterations_gradients_agree_with_finite_differences(backend, monkeypatch, name, sized):
    tiles, width, directions = sized((24, 16, 8), (1, 8, 2))
    stage = make_stage(2, tiles, -(-tiles // 2), width)
    random = np.random.default_rng(0)
    start = {
        # The field's gradient is summed in integers, so it needs a critic as steep as a trained one.
        "critic": random.normal(0, 1.5 if name == "amplitudes" else 0.25, count_weights(count_inputs(1), width)),
        "coefficients": random.normal(0, 0.04, 8),
        # Small, since the stepped flow jumps at triangle edges by the square of this.
        "amplitudes": random.normal(0, 0.002, (2, 5, 5)),
    }
    changes = random.normal(
        0, {"critic": 5e-5, "coefficients": 1e-4, "amplitudes": 3e-5}[name], (directions, *start[name].shape)
    )
    values = {key: np.stack([value] * (1 + 2 * directions)) for key, value in start.items()}
    values[name][1:] += np.concatenate([changes, -changes])

    iteration = Iteration(backend, monkeypatch, stage, *values.values())
    gain = iteration.critic_gain if name == "critic" else iteration.transform_gain
    differences = (gain[1 : 1 + directions] - gain[1 + directions :]) / 2
    predicted = changes.reshape(directions, -1) @ getattr(iteration, f"at_{name}").ravel()
    np.testing.assert_allclose(predicted, differences, atol=0.03 * np.abs(differences).max())


@pytest.mark.parametrize("correlation", [0, 0.5, -0.8, 0.93])
def test_bound_reaches_the_mutual_information_of_correlated_gaussians(backend, correlation, sized):
    if sized(False, True):
        pytest.skip("too slow for the simulator")
    fixed, moving = np.zeros((2, 3, 500, 500))
    fixed[0], noise = make_smooth_noise(0, (2, 500, 500), 1.5)
    moving[0] = correlation * fixed[0] + np.sqrt(1 - correlation**2) * noise
    start = replace(make_single_level_state(backend, fixed, moving, np.eye(3)), model=TransformModel(0))
    bound = run_training(backend, [start], make_stage(600, 16, 16))[0].information[0]
    assert bound == pytest.approx(-0.5 * np.log(1 - correlation**2), abs=0.03)


def test_a_state_trains_identically_alone_in_a_batch_and_on_any_back_end(backend):
    stage, cpu, start = make_stage(3, 2, 1, width=4), select_backend("cpu", threads=1), make_small_state(backend)
    (alone,) = run_training(cpu, [make_small_state(cpu)], stage)
    other, together = run_training(backend, [replace(start, seed=6), start], stage)
    assert np.abs(other.critic.weights - alone.critic.weights).max() > 0.1
    for name in ("pose", "critic.weights", "flow.amplitudes", "history"):
        actual, expected = map(attrgetter(name), (together, alone))
        tolerance = 0 if backend.name == "cpu" else 0.01 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def test_start_points_pull_the_map_to_within_their_tolerance(backend, sized):
    start = replace(make_small_state(backend), model=TransformModel(2))
    fixed = np.array([[10.0, 10], [45, 12], [30, 30]])
    points = StartPoints(fixed, start.mapping.to_moving(fixed + np.array([3, -2])), 0.5)
    stage = replace(make_stage(sized(200, 12), 1, 1, width=4), rates=LearningRates((0.03, sized(1e-4, 2e-3))))
    (trained,) = run_training(backend, [replace(start, start_points=points)], stage)
    assert np.linalg.norm(trained.mapping.to_fixed(points.moving) - fixed, axis=1).max() < sized(0.5, 1)
