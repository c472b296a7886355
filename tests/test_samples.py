import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from drmime.errors import DrmimeError
from drmime.samples import IMAGES, make_sample, make_volume_sample


def make_gaussian_spot(x, y):
    rows, columns = np.mgrid[:80, :100]
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 99), st.floats(-180, 180), st.floats(0.6, 1.5), st.booleans(), st.floats(0, 3))
def test_spot_centroid_matches_the_true_map(seed, rotation, scale, mirror, wave):
    pose = {"rotation": rotation, "scale": scale, "mirror": mirror, "wave": wave}
    sample = make_sample(make_gaussian_spot(58, 33), seed=seed, remap=False, noise=0, **pose)
    actual = ndimage.center_of_mass(sample.moving)[::-1]
    assert sample.truth.to_moving(np.array([58.0, 33.0])) == pytest.approx(actual, abs=0.15)
    assert sample.error(sample.truth.to_fixed) < 1e-9


def test_rotation_and_mirror_match_numpy():
    image = np.random.default_rng(0).integers(0, 256, (30, 30, 3), dtype=np.uint8)
    identity = {"scale": 1, "shift": (0, 0), "wave": 0, "remap": False, "noise": 0}
    assert np.array_equal(make_sample(image, rotation=90, **identity).moving, np.rot90(image, -1))
    assert np.array_equal(make_sample(image, rotation=0, mirror=True, **identity).moving, image[:, ::-1])


def test_the_remap_is_not_monotonic():
    ramp = np.tile(np.linspace(0, 1, 64), (8, 1))
    row = make_sample(ramp, rotation=0, scale=1, shift=(0, 0), wave=0, noise=0).moving[4].astype(int)
    assert min(row[0], row[-1]) > row.min() + 100


def test_a_seed_gives_one_pair():
    first, repeated, other = (make_sample("coins", seed=seed).moving for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("name", IMAGES)
def test_images_need_no_download(name, monkeypatch):
    monkeypatch.setattr(skimage.data._fetchers, "_image_fetcher", None)
    assert getattr(skimage.data, name)().dtype == np.uint8


def test_invalid_arguments_are_rejected():
    with pytest.raises(DrmimeError, match="choose from"):
        make_sample("kidney")
    with pytest.raises(DrmimeError, match="fold"):
        make_sample("coins", wave=100)


def test_volume_sample_shows_the_fixed_volume_through_its_true_map():
    sample = make_volume_sample((40, 48, 28), wave=1.0, noise=0)
    fixed_xyz, moving_xyz = sample.landmarks(6)
    fixed, moving, unmapped = (
        ndimage.map_coordinates(voxels.astype(float), points.T[::-1])
        for voxels, points in ((sample.fixed, fixed_xyz), (sample.moving, moving_xyz), (sample.moving, fixed_xyz))
    )
    assert np.abs(fixed - moving).mean() < 3 < 20 < np.abs(fixed - unmapped).mean()
