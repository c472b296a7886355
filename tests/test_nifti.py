import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from drmime import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io import nifti
from drmime.io.arrays import to_array
from drmime.io.nifti import open_nifti, write_nifti

VOXELS = np.arange(120, dtype=np.int16).reshape(6, 5, 4)


def make_affine(seed, handedness=1):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=seed).as_matrix() * (0.5, 2, 3 * handedness)
    affine[:3, 3] = np.random.default_rng(seed).uniform(-50, 50, 3)
    return affine


def assert_grid_matches_itk(grid, path):
    expected = sitk.ReadImage(path)
    corners = [(0, 0, 0), (3, 0, 0), (0, 4, 0), (0, 0, 5)]
    np.testing.assert_allclose(
        grid.to_physical(corners), list(map(expected.TransformIndexToPhysicalPoint, corners)), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("codes", [(0, 0), (0, 2), (1, 0), (1, 1), (1, 2), (2, 1), (2, 4)])
@pytest.mark.parametrize(("unit", "handedness"), [("mm", 1), ("meter", -1), ("micron", -1), ("unknown", 1)])
def test_grid_matches_itk(tmp_path, codes, unit, handedness):
    image = nibabel.Nifti1Image(VOXELS.T, None)
    image.header.set_qform(make_affine(1, handedness), codes[0])
    image.header.set_sform(make_affine(2, handedness), codes[1])
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path := tmp_path / "a.nii")
    assert_grid_matches_itk(open_nifti(path).volume_grid, path)


def test_sheared_sform_applies_only_without_a_qform(tmp_path):
    sheared = make_affine(3)
    sheared[0, 1] += 0.5
    image = nibabel.Nifti1Image(VOXELS.T, sheared)
    nibabel.save(image, path := tmp_path / "a.nii")
    np.testing.assert_allclose(
        open_nifti(path).volume_grid.physical_from_pixel, np.diag([-1, -1, 1, 1]) @ sheared, atol=1e-5
    )
    image.set_qform(make_affine(3), 1, update_affine=False)
    image.set_sform(sheared, 1)
    nibabel.save(image, path)
    assert_grid_matches_itk(open_nifti(path).volume_grid, path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("max_held_bytes", [0, 1 << 20])
def test_voxels_of_five_dimensions_are_read(tmp_path, monkeypatch, name, image_class, max_held_bytes):
    monkeypatch.setattr(nifti, "MAX_HELD_BYTES", max_held_bytes)
    expected = np.random.default_rng(0).integers(-99, 99, (2, 3, 6, 5, 4), np.int16)
    header = image_class.header_class(endianness=">")
    nibabel.save(image_class(expected.T, np.eye(4), header, dtype=np.int16), tmp_path / name)
    image = open_nifti(tmp_path / name)
    assert (image.axes, image.is_medical, image.dtype) == ("CTZ", True, np.int16)
    np.testing.assert_array_equal(to_array(image), expected)
    np.testing.assert_array_equal(image.read((1, 2, 3, 4), page=7)[..., 0], expected[0, 1, 1, 2:4, 1:3])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_written_file_keeps_grid_type_and_scaling(tmp_path, name):
    direction = Rotation.random(rng=4).as_matrix() * (1, -1, 1)
    grid = ImageGrid((4, 5, 6)).with_physical_space((0.5, 2, 3), (7, -8, 9), direction, "mm")
    write_nifti(tmp_path / name, grid, [VOXELS[:4], VOXELS[4:]], VOXELS.dtype, (0.5, -3))
    assert_grid_matches_itk(grid, tmp_path / name)
    written = nibabel.load(tmp_path / name)
    assert written.get_data_dtype() == np.int16
    np.testing.assert_array_equal(written.get_fdata().T, VOXELS * 0.5 - 3)
    assert open_nifti(tmp_path / name).metadata.scaling == (0.5, -3)


def test_rgb_and_planar_files_round_trip(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (5, 4, 3), np.uint8)
    grid = ImageGrid((4, 5)).with_physical_space((0.5, 2), (1, 2), [[0, 1], [-1, 0]], "mm")
    write_nifti(path := tmp_path / "a.nii", grid, [pixels], pixels.dtype, channel_count=3, is_rgb=True)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), pixels)
    np.testing.assert_array_equal(open_nifti(path).read(), pixels)
    assert open_nifti(path).grid.physical_space == grid.physical_space


def test_incomplete_slabs_leave_no_file(tmp_path):
    with pytest.raises(ValueError, match="-20 values"):
        write_nifti(tmp_path / "a.nii", ImageGrid((4, 5, 6)), [VOXELS[:5]], VOXELS.dtype)
    assert not list(tmp_path.iterdir())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 351), st.integers(0, 255), max_size=12), st.integers(0, 700), st.booleans())
def test_damaged_file_is_read_or_refused_with_its_name(tmp_path_factory, changes, length, is_compressed):
    data = bytearray(nibabel.Nifti1Image(VOXELS.T, make_affine(5)).to_bytes())
    for index, value in changes.items():
        data[index] = value
    path = tmp_path_factory.getbasetemp() / "damaged.nii"
    path.write_bytes((gzip.compress(data) if is_compressed else data)[: length if length < 300 else None])
    try:
        image = open_nifti(path)
        assert image.read(page=image.page_count - 1).shape[:2] == image.size[::-1]
    except DrmimeError as error:
        assert str(error).startswith(str(path))
