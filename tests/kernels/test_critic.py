from typing import Any, NamedTuple

import numpy as np
import pytest
from programs import define_kernel

from drmime.backends.base import Launch
from drmime.kernels import critic
from drmime.kernels.critic import TILE


class CriticArguments(NamedTuple):
    inputs: int
    width: int
    weights: Any
    rows: Any
    """The inputs, then the output gradient."""
    scores: Any
    weights_gradient: Any
    inputs_gradient: Any


@define_kernel
def run_forward_and_backward(group, task, scratch, work):
    layout = critic.make_critic_layout(work.inputs, work.width, group.lanes())
    critic.load_weights(group, scratch, layout, work.weights, 0)
    for i in group.each(2 * TILE):
        for row in range(work.inputs):
            group.store(scratch, layout.input_rows + row * layout.pitch + i, group.load(work.rows, 2 * TILE * row + i))
        group.store(scratch, layout.output_gradient + i, group.load(work.rows, 2 * TILE * work.inputs + i))
    group.sync()
    critic.run_forward(group, scratch, layout, 2 * TILE)
    for i in group.each(2 * TILE):
        group.store(work.scores, i, critic.compute_output(group, scratch, layout, i))
    critic.run_backward(group, scratch, layout, 2 * TILE)
    critic.compute_weight_gradient(group, scratch, layout, work.weights_gradient, 0)
    critic.compute_input_gradient(group, scratch, layout, work.inputs, layout.end)
    group.sync()
    for i in group.each(work.inputs * TILE):
        group.store(work.inputs_gradient, i, group.load(scratch, layout.end + i))


def compute_reference_scores(weights, inputs, width):
    first, second, last, _ = np.split(weights, np.cumsum([width * (len(inputs) + 1), width * (width + 1), width]))
    ones = np.ones((1, inputs.shape[1]))
    hidden = np.maximum(first.reshape(width, -1) @ np.vstack([inputs, ones]), 0)
    return last @ np.maximum(second.reshape(width, -1) @ np.vstack([ones, hidden]), 0)


@pytest.mark.parametrize(("inputs", "width"), [(10, 16), (3, 4), (19, 100)])
def test_scores_and_gradients_agree_with_a_numpy_reference(backend, inputs, width, sized):
    width, random = sized(width, min(width, 8)), np.random.default_rng(0)
    count = critic.count_weights(inputs, width)
    weights = random.normal(0, width**-0.5, count).astype(np.float32)
    rows = random.normal(size=(inputs + 1, 2 * TILE)).astype(np.float32)
    results = (backend.zeros(size, np.float32) for size in (2 * TILE, count, inputs * TILE))
    work = CriticArguments(inputs, width, backend.upload(weights), backend.upload(rows), *results)
    backend.run(
        Launch(
            run_forward_and_backward,
            1,
            critic.make_critic_layout(inputs, width, backend.lanes).end + (inputs + 3) * TILE,
        ),
        work,
    )

    weights, values, output_gradient = weights.astype(float), rows[:-1].astype(float), rows[-1]
    scores = compute_reference_scores(weights, values, width)
    np.testing.assert_allclose(backend.download(work.scores), scores, atol=1e-5)
    indices = random.permutation(count)[:500]
    weight_differences = [
        (compute_reference_scores(weights + 1e-8 * (np.arange(count) == k), values, width) - scores) @ output_gradient
        for k in indices
    ]
    np.testing.assert_allclose(
        backend.download(work.weights_gradient)[indices], np.multiply(weight_differences, 1e8), atol=1e-4
    )
    input_differences = [
        (compute_reference_scores(weights, values + perturbation[:, None], width) - scores) * output_gradient
        for perturbation in 1e-8 * np.eye(inputs)
    ]
    actual = backend.download(work.inputs_gradient).reshape(inputs, TILE)
    np.testing.assert_allclose(actual, np.multiply(input_differences, 1e8)[:, :TILE], atol=1e-5)
