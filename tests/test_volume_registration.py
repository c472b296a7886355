"""Registration of generated volumes under known motions."""

from itertools import permutations

import numpy as np
import pytest
from known_volume_motions import make_stack, resample_volume
from scipy import ndimage
from scipy.spatial.transform import Rotation

import drmime
from drmime.backends import select_backend
from drmime.geometry.mapping import make_translation, project_points
from drmime.preprocessing.volume_frames import frame_volumes
from drmime.preprocessing.volume_source import open_volume
from drmime.samples import VOLUME_SPACING, make_volume_sample

RIGID = make_volume_sample((48, 56, 34), wave=0)
POINTS = np.random.default_rng(0).uniform(0.3, 0.7, (100, 3)) * RIGID.fixed.shape[::-1]


def register_volumes(fixed, moving, spacing=VOLUME_SPACING, **options):
    return drmime.register(fixed, moving, axes="ZYX", spacing=spacing, **options)


def measure_error(result, fixed_points, moving_points):
    return np.linalg.norm(result.transform.to_moving(fixed_points) - moving_points, axis=1).mean()


def test_a_rigid_motion_between_modalities_stays_rigid():
    result = register_volumes(RIGID.fixed, RIGID.moving)
    assert result.verdict == "ok" and not result.transform.mapping.deformations
    assert measure_error(result, RIGID.truth.to_fixed(POINTS), POINTS) < 0.1
    linear = np.diag(VOLUME_SPACING) @ result.transform.get_matrix(to="moving")[:3, :3] / VOLUME_SPACING
    np.testing.assert_allclose(linear @ linear.T, np.eye(3), atol=1e-6)


def test_a_deformation_is_recovered_and_inverts():
    sample = make_volume_sample((48, 56, 34), wave=2)
    result, fixed_points = register_volumes(sample.fixed, sample.moving), sample.truth.to_fixed(POINTS)
    assert result.verdict == "ok" and measure_error(result, fixed_points, POINTS) < 0.3
    assert measure_error(register_volumes(sample.fixed, sample.moving, model="affine"), fixed_points, POINTS) > 0.5
    np.testing.assert_allclose(result.transform.to_moving(result.transform.to_fixed(POINTS)), POINTS, atol=0.01)
    assert result.transform.quality.failed_fraction < 0.05


@pytest.mark.parametrize(("order", "flipped"), list(zip(permutations(range(3)), [0, 1, 2] * 2, strict=True))[::2])
def test_flipped_and_permuted_axes_are_found(order, flipped):
    moving, points = np.flip(RIGID.moving, flipped).transpose(order), POINTS[:, ::-1].copy()
    points[:, flipped] = RIGID.moving.shape[flipped] - 1 - points[:, flipped]
    spacing = VOLUME_SPACING, np.array(VOLUME_SPACING[::-1])[list(order)][::-1]
    result = register_volumes(RIGID.fixed, moving, spacing)
    assert result.verdict == "ok"
    assert measure_error(result, RIGID.truth.to_fixed(POINTS), points[:, order][:, ::-1]) < 0.1


def test_a_noisy_anisotropic_stack_is_found_at_any_rotation_about_z():
    stack, centre, matrix = make_stack(0), np.array([47.5, 47.5, 15.5]), np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec([0, 0, 137], degrees=True).as_matrix()
    matrix = make_translation(centre + np.array([4.3, -6.1, 1.4])) @ matrix @ make_translation(-centre)
    fixed, moving = (
        volume.reshape(16, 2, 96, 96).mean(axis=1)
        for volume in (stack.fixed, resample_volume(stack.moving, matrix, stack.moving.shape))
    )
    result = register_volumes(fixed, moving, (0.5, 0.5, 1))
    points = (stack.fixed_points, project_points(matrix, stack.fixed_points))
    assert result.verdict == "ok"
    assert measure_error(result, *((each - [0, 0, 0.5]) / [1, 1, 2] for each in points)) < 0.3


def test_a_slab_of_thick_slices_is_found_in_the_whole():
    slab = RIGID.moving[8:24].reshape(8, 2, *RIGID.moving.shape[1:]).mean(axis=1)
    result = register_volumes(RIGID.fixed, slab, (VOLUME_SPACING, np.multiply(VOLUME_SPACING, [1, 1, 2])))
    assert result.verdict == "ok"
    assert measure_error(result, RIGID.truth.to_fixed(POINTS), (POINTS - [0, 0, 8.5]) / [1, 1, 2]) < 0.3


def test_unrelated_volumes_are_unreliable():
    fixed, moving = (make_stack(seed, (24, 40, 40)).fixed for seed in (1, 2))
    result = register_volumes(fixed, moving, (1, 1, 1))
    assert result.verdict == "unreliable" and result.transform.evidence["confidence"] < 0.5


def test_tubes_leave_the_position_along_them_undetermined():
    section = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(48, 48)), 2)
    tubes = np.repeat(section[None], 40, axis=0)
    result = register_volumes(tubes, np.roll(tubes, 3, axis=2), (1, 1, 1))
    assert result.verdict == "unreliable" and "matches about as well" in result.reason


def test_a_blank_volume_is_unreliable():
    result = register_volumes(RIGID.fixed, np.full_like(RIGID.fixed, 7))
    assert result.verdict == "unreliable" and "moving volume is blank" in result.reason


def test_a_masked_constant_volume_is_blank():
    result = register_volumes(RIGID.fixed, np.where(RIGID.moving > 30, 7.0, np.nan))
    assert result.verdict == "unreliable" and "moving volume is blank" in result.reason


def test_a_much_finer_volume_is_averaged_and_not_decimated():
    sources = open_volume(RIGID.fixed[:8, :8, :8], (4, 4, 4)), open_volume(RIGID.fixed[:32, :32, :32], (1, 1, 1))
    moving = frame_volumes(select_backend("cpu"), sources, 10**6, mask_padding=False)[1]
    expected = RIGID.fixed[:32, :32, :32].reshape(8, 4, 8, 4, 8, 4).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(moving.volume.values, expected.ravel(), atol=1e-3)
    np.testing.assert_allclose(project_points(moving.volume.from_full @ moving.from_stored, np.full(3, 5.5)), 1)


def test_start_points_bind_the_result():
    fixed_points = RIGID.truth.to_fixed(POINTS[:6])
    right = register_volumes(RIGID.fixed, RIGID.moving, start=(fixed_points, POINTS[:6]))
    assert right.verdict == "ok" and measure_error(right, RIGID.truth.to_fixed(POINTS), POINTS) < 0.1
    wrong = register_volumes(RIGID.fixed, RIGID.moving, start=(fixed_points, POINTS[:6] + np.array([12, 0, 0])))
    assert wrong.verdict == "unreliable" and wrong.transform.evidence["start_residual_mean"] < 4


def test_a_translation_model_does_not_rotate():
    result = register_volumes(RIGID.fixed, RIGID.moving[:, ::-1, ::-1], model="translation")
    np.testing.assert_allclose(result.transform.get_matrix(to="moving")[:3, :3], np.eye(3), atol=1e-9)
    assert result.verdict == "unreliable"


def test_perspective_is_refused():
    with pytest.raises(drmime.DrmimeError, match="volumes have no perspective"):
        register_volumes(RIGID.fixed, RIGID.moving, model="homography")
