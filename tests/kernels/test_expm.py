import numpy as np
import pytest
from programs import define_kernel, load_input, run_table_kernel, store_outputs
from scipy import linalg

from drmime.kernels.expm import EXPM_SCRATCH_MATRICES, compute_affine_exponential, compute_expm

LINEAR_PARTS = {
    "zero or a translation": [[0, 0], [0, 0]],
    "nearly zero": [[1e-9, -2e-9], [3e-9, 1e-9]],
    "shear": [[0, 1.5], [0, 0]],
    "stretch along one axis": [[0.8, 0], [0, 0]],
    "scale": [[-0.7, 0], [0, -0.7]],
    "repeated eigenvalue": [[0.3, 1], [0, 0.3]],
    "rotation": [[0, -2], [2, 0]],
    "saddle": [[1, 0.5], [0.2, -1]],
    "large": [[3, -8], [6, -1]],
    "strongly shrinking": [[-20, 1], [2, -9]],
}


@define_kernel
def evaluate_expm(group, task, scratch, table):
    """`table.memory` holds the matrices' side, the room for one exponential, and then each case."""
    side, matrices = int(table.memory[0]), table.memory[1:]
    size = side * side
    for case in range(len(matrices) // (2 * size) - EXPM_SCRATCH_MATRICES // 2):
        for entry in group.each_single(2 * size):
            matrices[entry] = matrices[(EXPM_SCRATCH_MATRICES + 2 * case) * size + entry]
        result = compute_expm(group, matrices, side)
        for entry in group.each_single(2 * size):
            table.outputs[entry * table.length + case] = matrices[result + entry]


@define_kernel
def evaluate_closed_form(group, task, scratch, table):
    for i in group.each(table.length):
        store_outputs(
            group, table, i, compute_affine_exponential(load_input(group, table, 0, i), load_input(group, table, 1, i))
        )


def compute_phi(linear):
    """(e^M - I) / M, as the exponential of an affine field holds it."""
    return linalg.expm(np.block([[linear, np.eye(2)], [np.zeros((2, 4))]]))[:2, 2:]


def get_tolerances(backend):
    return [(np.float32, 3e-5), *[(np.float64, 1e-7)] * (backend.name == "cpu")]


@pytest.mark.parametrize("size", [0, 1e-4, 0.05, 0.5, 2])
@pytest.mark.parametrize("side", [3, 4])
def test_exponential_and_derivative_agree_with_scipy(backend, sized, side, size):
    cases = np.random.default_rng(0).normal(size=(sized(20, 2), 2, side, side)) * [[[size]], [[1]]]
    for dtype, tolerance in get_tolerances(backend):
        memory = np.concatenate([[side], np.zeros(EXPM_SCRATCH_MATRICES * side**2), cases.ravel()], dtype=dtype)
        actual = run_table_kernel(backend, evaluate_expm, np.zeros((1, len(cases))), 2 * side**2, dtype, memory)
        actual = actual.T.reshape(cases.shape)
        expected = np.array([linalg.expm_frechet(*case) for case in cases])
        sizes = np.abs(expected).max(axis=(2, 3), keepdims=True)
        np.testing.assert_allclose(actual / sizes, expected / sizes, atol=tolerance)


@pytest.mark.parametrize("name", LINEAR_PARTS)
def test_closed_form_and_derivative_agree_with_scipy(backend, name):
    linear, direction = np.array(LINEAR_PARTS[name], float), np.array([[0.3, -1], [0.6, 0.9]])
    trace, determinant = np.trace(linear), linalg.det(linear)
    d_trace = np.trace(direction)
    d_determinant = trace * d_trace - np.trace(linear @ direction)
    derivative = (compute_phi(linear + 1e-5 * direction) - compute_phi(linear - 1e-5 * direction)) / 2e-5
    for dtype, tolerance in get_tolerances(backend):
        alpha, beta, r, s = run_table_kernel(backend, evaluate_closed_form, [[trace], [determinant]], 4, dtype)[:, 0]
        np.testing.assert_allclose(alpha * np.eye(2) + beta * linear, compute_phi(linear), atol=tolerance)
        d_alpha = -s * determinant * d_trace - r * d_determinant
        d_beta = (r + s * trace) * d_trace - s * d_determinant
        np.testing.assert_allclose(d_alpha * np.eye(2) + d_beta * linear + beta * direction, derivative, atol=tolerance)
