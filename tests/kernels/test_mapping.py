import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, ndimage

from drmime.geometry.mapping import Deformation, Mapping

BOX = (-0.5, 99.5, 2999.5, 2099.5)
MATRIX = np.array([[0.9, -0.3, 40], [0.25, 1.1, -70], [2e-5, -1e-5, 1]])
quick = settings(max_examples=15, deadline=None, derandomize=True)


def make_deformation(field, columns, rows):
    """From a function of points in cells."""
    corners = np.moveaxis(np.mgrid[: rows + 1, : columns + 1][::-1], 0, -1).astype(float)
    return Deformation.from_cells(BOX, field(corners), field(corners[:-1, :-1] + 0.5))


@quick
@given(st.integers(0, 1000), st.integers(2, 40), st.integers(2, 40), st.floats(0, 0.4))
def test_round_trip_is_within_a_hundredth_of_a_pixel_also_far_outside(seed, columns, rows, slope):
    random = np.random.default_rng(seed)
    waves, phases = random.normal(0, 6, (2, 2)) / max(columns, rows, 8), random.uniform(0, 6, 2)
    size = slope / np.abs(waves).max()
    mapping = Mapping(MATRIX, make_deformation(lambda at: size * np.sin(at @ waves + phases), columns, rows))
    points = random.uniform(-2000, 5000, (3000, 2))
    np.testing.assert_allclose(mapping.to_fixed(mapping.to_moving(points)), points, rtol=0, atol=0.01)
    np.testing.assert_allclose(mapping.to_moving(mapping.to_fixed(points)), points, rtol=0, atol=0.01)
    assert mapping.jacobian(points).min() > 0


def test_an_affine_field_moves_points_by_its_exponential():
    linear, middle = np.array([[0.05, -0.1], [0.08, 0.02]]), np.array([1499.5, 1099.5])
    mapping = Mapping(MATRIX, make_deformation(lambda at: (at - (3, 2)) @ linear.T, 6, 4))
    offsets = np.random.default_rng(0).uniform(-800, 800, (50, 2))
    expected = np.c_[middle + offsets @ linalg.expm(linear).T, np.ones(50)] @ MATRIX.T
    np.testing.assert_allclose(mapping.to_moving(middle + offsets), expected[:, :2] / expected[:, 2:], atol=1e-6)
    np.testing.assert_allclose(mapping.jacobian(middle + offsets), np.exp(np.trace(linear)))


def test_an_affine_3d_field_moves_points_by_its_exponential():
    linear = np.array([[0.05, -0.2, 0.1], [0.15, 0.02, 0.0], [-0.1, 0.1, -0.12]])
    low, cell, cell_counts = np.array([-10, 5, 20]), np.array([4.0, 3.0, 7.0]), np.array([10, 12, 6])
    vertices = np.moveaxis(np.mgrid[:7, :13, :11][::-1], 0, -1)
    corners = ((vertices - cell_counts / 2) * cell) @ linear.T / cell
    deformation = Deformation.from_cells((*low, *(low + cell * cell_counts)), corners, None)
    middle, offsets = low + cell * cell_counts / 2, np.random.default_rng(0).uniform(-10, 10, (2, 25, 3))
    expected = middle + offsets @ linalg.expm(linear).T
    np.testing.assert_allclose(deformation.cell, cell)
    np.testing.assert_allclose(deformation.apply(middle + offsets), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(deformation.apply_inverse(expected), middle + offsets, rtol=0, atol=1e-4)
    determinants = deformation.compute_jacobian_determinants(middle + offsets[0])
    np.testing.assert_allclose(determinants, np.exp(np.trace(linear)), rtol=1e-4)


def test_3d_velocity_outside_the_box_is_that_of_the_nearest_point():
    corners = np.zeros((3, 3, 3, 3))
    corners[:, :, -1, 1] = 0.5
    deformation = Deformation.from_cells((0, 0, 0, 8, 8, 8), corners, None)
    points = np.array([[30.0, -20.0, 50.0], [6.0, 20.0, -5.0], [-9.0, 3.0, 3.0]])
    np.testing.assert_allclose(deformation.apply(points) - points, [[0, 2, 0], [0, 1, 0], [0, 0, 0]], atol=1e-12)


@pytest.mark.parametrize("smoothing", [1, 3])
def test_round_trip_through_four_rough_3d_flows_is_within_a_hundredth_of_a_voxel(smoothing, monkeypatch):
    monkeypatch.setattr("drmime.geometry.mapping._POINTS_PER_BLOCK", 3000)
    random = np.random.default_rng(smoothing)
    fields = ndimage.gaussian_filter(random.normal(size=(4, 17, 19, 21, 3)), smoothing, mode="wrap", axes=(1, 2, 3))
    flows = [
        Deformation.from_cells((0, 0, 0, 50, 45, 40), 3 * field / linalg.norm(field, axis=-1).max(), None)
        for field in fields
    ]
    moved = points = random.uniform(-10, 60, (10000, 3))
    for flow in flows:
        assert flow.compute_jacobian_determinants(points[:500]).min() > 0
        moved = flow.apply(moved)
    assert linalg.norm(moved - points, axis=1).mean() > 3
    for flow in reversed(flows):
        moved = flow.apply_inverse(moved)
    np.testing.assert_allclose(moved, points, rtol=0, atol=0.01)
