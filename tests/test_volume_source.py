import warnings

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmime import DrmimeError
from drmime.io.nifti import open_nifti
from drmime.preprocessing import volume_source
from drmime.preprocessing.volume_source import open_volume

VOXELS = np.random.default_rng(0).integers(0, 1000, (9, 14, 17)).astype(np.uint16)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(0, 3)] * 3), st.tuples(*[st.integers(1, 4)] * 3), st.booleans())
def test_region_is_the_mean_of_valid_voxels(origin, step, is_masked):
    mask = np.random.default_rng(1).random(VOXELS.shape) > 0.4 if is_masked else None
    voxels = np.where(VOXELS > 100, VOXELS, np.nan) if is_masked else VOXELS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(volume_source, "_STRIP_VOXELS", 60)
        region = open_volume(voxels, mask=mask).read_region((*origin, 99, 13, 9), step)
    valid = (np.where(mask, voxels, np.nan) if is_masked else voxels)[origin[2] :, origin[1] : 13, origin[0] :]
    blocks = np.lib.stride_tricks.sliding_window_view(valid, step[::-1])[:: step[2], :: step[1], :: step[0]]
    with warnings.catch_warnings(action="ignore"):
        expected = np.nanmean(blocks, axis=(3, 4, 5))
    assert (region.origin, region.step, region.values.dtype) == (origin, step, np.float32)
    np.testing.assert_allclose(region.values, expected, rtol=1e-5)


def test_overview_has_near_cubic_blocks():
    source = open_volume(np.ones((16, 64, 64), np.uint8), spacing=(1, 1, 4))
    assert [source.overview(count).step for count in (10**6, 20_000, 4096, 512, 1)] == [
        (1, 1, 1),
        (2, 2, 1),
        (4, 4, 1),
        (8, 8, 2),
        (33, 33, 9),
    ]


def test_channels_are_selected_or_mixed_with_equal_weight():
    other = np.random.default_rng(2).random(VOXELS.shape)
    channels = np.stack([VOXELS, other])
    np.testing.assert_allclose(open_volume(channels, axes="CZYX", channel=1).overview(10**6).values, other, rtol=1e-6)
    mixture = open_volume(np.moveaxis(channels, 0, -1), axes="ZYXC").overview(10**6).values
    for channel in channels:
        assert np.corrcoef(mixture.ravel(), channel.ravel())[0, 1] == pytest.approx(0.71, abs=0.05)


def test_scaling_applies_to_volume_and_mask(tmp_path):
    mask = np.where(VOXELS > 500, np.where(VOXELS > 900, -0.37, 1.0), 0)
    for name, values in (("volume", VOXELS * 0.3 - 7), ("mask", mask)):
        nibabel.save(nibabel.Nifti1Image(values.T, np.eye(4), dtype=np.int16), tmp_path / f"{name}.nii")
    source = open_volume(open_nifti(tmp_path / "volume.nii"), mask=open_nifti(tmp_path / "mask.nii"))
    np.testing.assert_allclose(source.overview(10**6).values, np.where(mask, VOXELS * 0.3 - 7, np.nan), atol=0.01)


@pytest.mark.parametrize(
    ("mask", "message"), [(np.zeros(VOXELS.shape), "is empty"), (np.ones((14, 17)), "17 x 14 x 1 and 17 x 14 x 9")]
)
def test_unusable_mask_is_refused(mask, message):
    with pytest.raises(DrmimeError, match=message):
        open_volume(VOXELS, mask=mask).overview(100)
