"""The kernels that trace and resample a volume, against the float64 map and SciPy."""

import numpy as np
import pytest
from known_transforms import make_rigid_motion, make_volume_transform, make_voxel_coordinates
from scipy import ndimage

from drmime.geometry.composite import CompositeTransform
from drmime.resampling.volume_tracing import VolumeTracer, download_positions


def trace_block(mapping, low, high, backend):
    lattice = VolumeTracer(CompositeTransform([mapping]), backend).trace(np.array(low), np.array(high), backend)
    return download_positions(lattice, backend)


@pytest.mark.parametrize("inverted", [False, True])
def test_traced_positions_match_the_map(backend, sized, inverted):
    size, (low, high) = (90, 70, 12), sized(((0, 0, 0), (90, 70, 12)), ((21, 33, 5), (26, 36, 7)))
    transform = make_volume_transform(size, None, make_rigid_motion((5, -8, 20), size), 1.5, [(4, 3, 2)])
    mapping = (transform.invert() if inverted else transform).mapping
    points = make_voxel_coordinates(size)[tuple(map(slice, low[::-1], high[::-1]))]
    errors = np.linalg.norm(trace_block(mapping, low, high, backend) - mapping.to_moving(points), axis=-1)
    assert errors.max() < 0.15 and errors.mean() < 0.03


def test_a_position_does_not_depend_on_its_block(backend, sized):
    mapping = make_volume_transform((60, 50, 40), bend=2.0, cell_counts=[(3, 3, 3)]).mapping
    low, high = sized(((0, 0, 0), (60, 50, 40)), ((16, 20, 8), (21, 23, 11)))
    part = trace_block(mapping, np.add(low, (3, 1, 1)), np.subtract(high, 1), backend)
    np.testing.assert_array_equal(part, trace_block(mapping, low, high, backend)[1:-1, 1:-1, 3:-1])


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("linear", 1)])
def test_resampling_matches_scipy(backend, sized, interpolation, order):
    size = sized((37, 12, 9), (5, 4, 3))
    transform = make_volume_transform(size, None, make_rigid_motion((10, 5, -15), size, (0.3, 0.2, 0.1)))
    voxels = np.random.default_rng(0).integers(-3000, 3000, size[::-1], np.int16)
    positions = transform.to_moving(make_voxel_coordinates(size))
    expected = ndimage.map_coordinates(voxels, np.moveaxis(positions, -1, 0)[::-1], float, order, "nearest")
    expected[((positions < -0.5) | (positions > np.subtract(size, 0.5))).any(axis=-1)] = 7
    warped = transform.warp(voxels, interpolation=interpolation, fill=7, device=backend)
    assert warped.dtype == np.int16 and (warped == 7).any()
    np.testing.assert_allclose(warped, expected, atol=0.6)


def test_cubic_reproduces_a_quadratic(backend, sized):
    size, shift = sized((20, 9, 8), (5, 5, 4)), (0.3, 0.6, 0.45)

    def evaluate_quadratic(points):
        return (points**2 @ [1, -2, 3] + points[..., 0] * points[..., 2]).astype(np.float32)

    points = make_voxel_coordinates(size)
    transform = make_volume_transform(size, None, make_rigid_motion((0, 0, 0), size, shift))
    warped = transform.warp(evaluate_quadratic(points), interpolation="cubic", fill=0, device=backend)
    np.testing.assert_allclose(
        warped[1:-2, 1:-2, 1:-2], evaluate_quadratic(points + shift)[1:-2, 1:-2, 1:-2], atol=1e-3
    )
