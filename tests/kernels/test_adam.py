import numpy as np
import pytest
from programs import define_kernel, load_input, run_table_kernel, store_outputs

from drmime.kernels.adam import apply_adam_step, correct_bias
from drmime.kernels.lanes import F, broadcast_like, gather


@define_kernel
def maximize_parabola(group, task, scratch, table):
    """Gradient ascent from zero on a parabola of given peak and curvature, with the rates in `table.memory`."""
    for i in group.each(table.length):
        peak, curvature, precision = (
            load_input(group, table, 0, i),
            load_input(group, table, 1, i),
            load_input(group, table, 2, i),
        )
        value = mean = square = broadcast_like(peak, F(0))
        for step in range(len(table.memory)):
            gradient = curvature * (peak - value)
            value, mean, square = apply_adam_step(value, mean, square, gradient, gather(table.memory, step), precision)
        store_outputs(group, table, i, (value,))


def test_steps_follow_the_published_algorithm(backend):
    peak, curvature = np.random.default_rng(0).uniform(0.1, 2, (2, 20))
    first, second = 1 - np.array(apply_adam_step(*np.float32([0, 0, 0, 1, 0, 0]))[1:], float)
    value = mean = square = 0
    for step in range(1, 41):
        gradient = curvature * (peak - value)
        mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient**2
        value += 0.05 * mean / (1 - first**step) / np.sqrt(square / (1 - second**step))
    rates = correct_bias(np.full(40, 0.05)).astype(np.float32)
    actual = run_table_kernel(backend, maximize_parabola, [peak, curvature, np.zeros(20)], 1, memory=rates)[0]
    np.testing.assert_allclose(actual, value, atol=1e-4)


def test_converges_where_the_prior_balances_the_gradient(backend):
    precision, rates = np.array([0.1, 1, 30, 1e6]), correct_bias(np.full(400, 0.03)).astype(np.float32)
    actual = run_table_kernel(backend, maximize_parabola, [np.ones(4), np.full(4, 2), precision], 1, memory=rates)[0]
    assert actual == pytest.approx(2 / (2 + precision), rel=1e-3)
