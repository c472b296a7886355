"""The verdict and the deformation follow the evidence, also where the settings exclude the true map."""

import numpy as np
import pytest
from scenes import grid, texture
from scipy import ndimage
from skimage import data

import drmime
from drmime.samples import make_sample


@pytest.fixture(scope="module")
def make_nearly_symmetric():
    camera = data.camera().astype(np.float32)
    return (camera + camera[:, ::-1]) / 2 + 0.175 * (camera - camera[:, ::-1])


def test_a_symmetric_twin_does_not_make_the_right_pose_unreliable(make_nearly_symmetric):
    result = drmime.register(make_nearly_symmetric, make_nearly_symmetric)
    assert (result.verdict, result.transform.mirrored) == ("ok", False)


def test_a_better_pose_that_is_ruled_out_is_named(make_nearly_symmetric):
    result = drmime.register(make_nearly_symmetric, make_nearly_symmetric[:, ::-1], {"search": {"mirror": False}})
    assert (result.verdict, result.transform.mirrored) == ("unreliable", False)
    assert "mirrored" in result.reason


def test_a_rigid_map_of_a_scaled_pair_is_not_ok():
    sample = make_sample("camera", scale=1.1, wave=0, remap=False)
    result = drmime.register(sample.fixed, sample.moving, {"model": "rigid"})
    assert result.verdict == "unreliable"
    assert "times the size" in result.reason


@pytest.mark.parametrize("angle", [0, 35, 120])
@pytest.mark.parametrize(("length", "verdict"), [(15, "ok"), (1000, "unreliable")])
def test_fibres_are_ok_only_if_they_fix_the_shift_along_them(angle, length, verdict):
    fibres = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(600, 600)), (2, length))
    fibres = ndimage.rotate(fibres / fibres.std(), angle, reshape=False)
    fixed, moving = fibres[100:480, 100:480], fibres[120:500, 110:490]
    result = drmime.register(fixed, moving)
    assert result.verdict == verdict
    if verdict == "ok":
        np.testing.assert_allclose(result.transform.to_fixed([[150, 150]]), [[160, 170]], atol=0.5)


def test_the_noise_between_sparse_nuclei_bends_nothing():
    random = np.random.default_rng(0)
    spots = np.zeros((512, 512))
    spots[tuple(random.integers(20, 492, (2, 40)))] = 3e5
    spots = ndimage.gaussian_filter(spots, 4)
    fixed, moving = (random.poisson(image + 100) for image in (spots, np.roll(spots, (-5, 9), (0, 1))))
    points = grid(spots.shape)
    assert np.abs(drmime.register(fixed, moving).transform.to_moving(points) - points - (9, -5)).max() < 0.1


def test_few_cells_continue_on_finer_levels():
    sample = make_sample(texture((900, 900)), remap=False, noise=0)
    coarse, fine = (
        drmime.register(sample.fixed, sample.moving, {"deformation": {"cells": 15}, "pyramid": pyramid})
        for pyramid in ({"size": 130, "finer": False}, {"size": 130})
    )
    assert sample.error(fine.transform.to_fixed) < min(0.25, 0.7 * sample.error(coarse.transform.to_fixed))


def test_a_strip_too_thin_to_search_stays_within_its_model():
    strip = texture((9, 3000))
    matrix = drmime.register(strip, strip, {"model": "translation"}).transform.mapping.matrix
    np.testing.assert_allclose(matrix[:2, :2], np.eye(2), atol=1e-9)


def test_a_start_needs_a_linear_part():
    image = texture((64, 64))
    with pytest.raises(drmime.DrmimeError, match="no linear part"):
        drmime.register(image, image, {"model": "cpab"}, start=([[1, 2]], [[3, 4]]))


def test_stripes_are_unreliable_on_other_features_too():
    stripes = np.tile(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(210, 1)), 2), (1, 200))
    assert drmime.register(stripes[:200], stripes[6:206], {"pyramid": {"features": "both"}}).verdict == "unreliable"
