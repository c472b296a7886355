import numpy as np
import pytest
import tifffile
from commands import drmime

from drmime import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.nifti import write_nifti
from drmime.io.opening import open_image
from drmime.preprocessing.inputs import InputPair, VolumePair, open_pair

VOXELS = np.random.default_rng(0).integers(0, 255, (2, 6, 18, 20), np.uint8)


def read_voxels(source):
    return source.overview(10**6).values


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2}}, (0.5, 0.25, 2)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 1, "PhysicalSizeZ": 300, "PhysicalSizeZUnit": "nm"}}, (1, 1, 0.3)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5}}, None),
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": "um", "spacing": 3}}, (0.5, 0.25, 3)),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "mm"}}, (500, 500, 1000)),
        ({"imagej": True, "metadata": {}}, None),
    ],
)
def test_z_stack_has_its_voxel_size(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[0], **options | {"metadata": options["metadata"] | {"axes": "ZYX"}})
    grid = open_image(tmp_path / "a.tif").volume_grid
    assert (grid and grid.spacing) == (expected and pytest.approx(expected))
    assert grid is None or (grid.size, grid.unit) == ((20, 18, 6), "um")


@pytest.mark.parametrize("axes", ["CZYX", "ZCYX", "ZYXC", "XYZC"])
def test_array_is_a_volume_in_any_axis_order(axes):
    array = VOXELS.transpose(["CZYX".index(axis) for axis in axes])
    pair = open_pair(array, array, axes=axes, moving_channel=1, spacing=[(1, 2, 3), (4, 5, 6)])
    assert (pair.fixed.grid.spacing, pair.moving.grid.spacing) == ((1, 2, 3), (4, 5, 6))
    assert (pair.fixed.channel_labels, pair.moving.channel_labels) == (["0", "1"], ["1"])
    np.testing.assert_array_equal(read_voxels(pair.moving), VOXELS[1])


def test_plane_selects_a_slice_or_a_time_point():
    pair = open_pair(VOXELS, VOXELS, axes="TZYX", fixed_plane="T=1", moving_plane={"T": 0})
    np.testing.assert_array_equal([read_voxels(pair.moving), read_voxels(pair.fixed)], VOXELS)
    assert isinstance(open_pair(VOXELS, VOXELS, axes="TZYX", fixed_plane="T=1,Z=2", moving_plane=(0, 0)), InputPair)
    with pytest.raises(DrmimeError, match='`fixed_plane="T=1"`'):
        open_pair(VOXELS, VOXELS, axes="TZYX")


def test_volume_and_plane_are_refused():
    with pytest.raises(DrmimeError, match=r'^moving: is a stack .* the fixed image is 2-D.*`moving_plane="Z=3"`'):
        open_pair(VOXELS[0, 0], VOXELS[0], axes="ZYX")
    with pytest.raises(DrmimeError, match="must be x, y and z"):
        open_pair(VOXELS[0], VOXELS[0], axes="ZYX", spacing=(1, 1))


def test_unnamed_axis_is_a_volume_only_on_request(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", VOXELS[0])
    with pytest.raises(DrmimeError, match='`axes="ZYX"`'):
        open_pair(path, path)
    pair = open_pair(path, path, axes="ZYX", fixed_mask=path)
    assert isinstance(pair, VolumePair)
    np.testing.assert_array_equal(read_voxels(pair.fixed), np.where(VOXELS[0], VOXELS[0], np.nan))


def test_spacing_keeps_the_handedness_and_info_shows_the_grid(tmp_path):
    grid = ImageGrid((20, 18, 6)).with_physical_space((0.5, 0.5, 2), (1, 2, 3), np.diag([1, -1, 1]), "mm")
    write_nifti(path := tmp_path / "a.nii.gz", grid, [VOXELS[0]], VOXELS.dtype)
    np.testing.assert_array_equal(open_pair(path, path, spacing=(1, 1, 4)).fixed.grid.direction, grid.direction)
    expected = {"size: 20 x 18 x 6 (x, y, z)", "spacing: 0.5, 0.5, 2 mm", "direction of y: 0, -1, 0"}
    assert expected <= set(drmime("info", path).stdout.splitlines())
