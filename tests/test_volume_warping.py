"""Warping volumes: arrays and files, against SciPy, nibabel and the float64 map."""

import tracemalloc
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import tifffile
from commands import drmime, get_error_line
from hypothesis import given, settings
from hypothesis import strategies as st
from known_transforms import make_rigid_motion, make_volume_transform, make_voxel_coordinates, texture

from drmime import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.opening import open_image
from drmime.resampling import volume_source, volume_warp

SIZE = (40, 30, 20)
SHAPE = SIZE[::-1]
SHIFT = make_volume_transform(SIZE, None, make_rigid_motion((0, 0, 0), SIZE, (3, -2, 1)))
BENT = make_volume_transform(SIZE, (36, 34, 22), make_rigid_motion((10, -5, 25), SIZE), 1.0)
OBLIQUE = make_rigid_motion((20, 10, -30), (9, 9, 9), (5, 6, 7)) @ np.diag([-0.9, 1.1, 2.5, 1])
NOISE = np.random.default_rng(0).integers(1, 250, SHAPE, np.uint8)


def shift_voxels(voxels, fill=0):
    """What SHIFT gives for (..., z, y, x) `voxels`."""
    expected = np.full_like(voxels, fill)
    expected[..., :-1, 2:, :-3] = voxels[..., 1:, :-2, 3:]
    return expected


def write_nifti(path, voxels, affine=None, scaling=None):
    image = nibabel.Nifti1Image(voxels.T, np.eye(4) if affine is None else affine, dtype=voxels.dtype)
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(path)
    return open_image(path).volume_grid


def measure_position_errors(transform, **options):
    """Warp the moving coordinates, which a blur does not change away from the faces."""
    warped = transform.warp(make_voxel_coordinates(transform.moving.size), interpolation="linear", **options)
    expected = transform.to_moving(make_voxel_coordinates(transform.fixed.size))
    is_interior = ((expected > 2) & (expected < np.subtract(transform.moving.size, 3))).all(axis=-1)
    return np.linalg.norm(warped - expected, axis=-1)[is_interior]


@pytest.mark.parametrize(
    "transform", [BENT, BENT.invert(), BENT @ BENT.invert()], ids=["forward", "inverse", "composed"]
)
def test_voxels_come_from_their_mapped_positions(transform):
    errors = measure_position_errors(transform)
    assert errors.max() < 0.2 and errors.mean() < 0.03


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 12)] * 3), st.floats(0.05, 0.5), st.integers(0, 100))
def test_the_error_is_bounded_for_any_cell_size(cell_counts, bend, seed):
    assert measure_position_errors(make_volume_transform(SIZE, None, None, bend, [cell_counts], seed)).max() < 0.15


def test_source_fixed_is_the_inverse():
    np.testing.assert_array_equal(BENT.warp(NOISE, source="fixed"), BENT.invert().warp(NOISE))


def test_displacement_field():
    field = BENT.compute_displacement_field()
    assert field.shape == (*SHAPE, 3)
    np.testing.assert_allclose(field[4, 5, 6] + (6, 5, 4), BENT.to_moving([6, 5, 4]), atol=1e-9)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int32", "uint64", "float32", "float64"])
def test_an_integer_shift_copies_every_type(dtype, interpolation):
    voxels = (NOISE > 99) if dtype == "bool" else NOISE.astype(dtype)
    warped = SHIFT.warp(voxels, interpolation=interpolation, fill=1)
    assert warped.dtype == voxels.dtype
    np.testing.assert_array_equal(warped, shift_voxels(voxels, 1))


@pytest.mark.parametrize(
    ("axes", "is_inferred"), [("CZYX", True), ("ZCYX", True), ("ZYXC", True), ("TZCYX", True), ("XYZTC", False)]
)
def test_channels_and_time_points_keep_their_axes(axes, is_inferred):
    voxels = np.random.default_rng(0).integers(1, 999, (2, 5, *SHAPE), np.uint16)[slice(None) if "T" in axes else 0]
    order = ["TCZYX"[-voxels.ndim :].index(axis) for axis in axes]
    warped = SHIFT.warp(voxels.transpose(order), axes=None if is_inferred else axes)
    np.testing.assert_array_equal(warped, shift_voxels(voxels).transpose(order))


def test_labels_are_copied_and_intensities_interpolated():
    labels = (
        np.random.default_rng(0).choice([0, 10, 200], (4, 5, 8)).astype(np.uint8).repeat(5, 0).repeat(6, 1).repeat(5, 2)
    )
    warped = BENT.invert().warp(np.stack([labels, NOISE]))
    assert set(np.unique(warped[0])) == {0, 10, 200}
    np.testing.assert_array_equal(warped[1], BENT.invert().warp(NOISE, interpolation="linear"))
    np.testing.assert_array_equal(BENT.invert().warp(np.stack([labels, NOISE], axis=-1)), np.moveaxis(warped, 0, -1))


def test_downsampling_does_not_alias():
    stripes = np.broadcast_to(np.arange(40, dtype=np.float32)[:, None, None] % 2, (40, 8, 8))
    transform = make_volume_transform((8, 8, 10), (8, 8, 40), np.diag([1, 1, 4, 1]))
    np.testing.assert_allclose(transform.warp(stripes, interpolation="linear"), 0.5, atol=0.01)


def test_widen_and_valid_mask():
    widened = SHIFT.warp(NOISE, widen=True)
    assert widened.shape == (21, 32, 43)
    np.testing.assert_array_equal(widened[:-1, 2:, :-3], NOISE)
    np.testing.assert_array_equal(SHIFT.valid_mask(NOISE), shift_voxels(NOISE) > 0)


def test_a_rescaled_volume_gives_a_rescaled_output():
    doubled = NOISE.repeat(2, axis=1).repeat(2, axis=2)
    np.testing.assert_array_equal(SHIFT.warp(doubled, scale=2)[:, ::2, ::2], shift_voxels(NOISE))


@pytest.mark.parametrize(
    ("voxels", "message"),
    [(NOISE[1:], "may be a crop"), (NOISE.T, 'axes="XYZ"'), (NOISE[0], "does not determine the axes")],
)
def test_another_size_is_refused(voxels, message):
    with pytest.raises(DrmimeError, match=message):
        SHIFT.warp(voxels)


@pytest.mark.parametrize("slab_bytes", [0, 200_000])
def test_blocks_and_bricks_give_the_same_voxels(tmp_path, monkeypatch, slab_bytes):
    size = (70, 45, 40)
    voxels = texture((40, 2, 45, 70), np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", voxels, imagej=True, metadata={"axes": "ZCYX"}, compression="zlib")
    transform = make_volume_transform(size, None, make_rigid_motion((50, 40, 10), size), 1.0)
    expected = transform.warp(voxels, interpolation="cubic")
    limits = {"MAX_HELD_BYTES": 0, "MAX_SLAB_BYTES": slab_bytes, "MAX_SOURCE_BYTES": 150_000, "_BLOCK": (48, 32, 16)}
    for name, value in limits.items():
        monkeypatch.setattr(volume_warp, name, value)
    monkeypatch.setattr(volume_source, "_MAX_BAND_BYTES", 0)
    np.testing.assert_array_equal(transform.warp(tmp_path / "in.tif", interpolation="cubic"), expected)


def test_a_rotated_file_is_read_once_in_bounded_memory(tmp_path, monkeypatch):
    size = (128, 128, 384)
    tifffile.imwrite(tmp_path / "in.tif", np.ones(size[::-1], np.float32), metadata={"axes": "ZYX"})
    image, voxel_counts = open_image(tmp_path / "in.tif"), []

    def read_counted(page, box):
        voxel_counts.append((box[2] - box[0]) * (box[3] - box[1]))
        return image.read(box, page)

    for name, value in {"MAX_HELD_BYTES": 0, "MAX_SLAB_BYTES": 4 << 20, "_BLOCK": (64, 64, 32)}.items():
        monkeypatch.setattr(volume_warp, name, value)
    monkeypatch.setattr(volume_warp, "_MAX_CONCURRENT_BLOCKS", 1)
    SHIFT.warp(NOISE)  # Loads the kernels.
    transform = make_volume_transform(size, None, make_rigid_motion((60, 50, 0), size))
    counted = replace(image, levels=(replace(image.levels[0], read=read_counted),))
    tracemalloc.start()
    try:
        transform.warp_file(counted, tmp_path / "out.tif", interpolation="linear", fill=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(voxel_counts) == 128 * 128 * 384 and peak_bytes < image.nbytes


def test_nifti_keeps_type_scaling_and_time_points_and_takes_the_fixed_affine(tmp_path):
    stored = np.stack([NOISE, NOISE[::-1]]).astype(np.int16)
    moving = write_nifti(tmp_path / "moving.nii.gz", stored, scaling=(0.5, 100))
    fixed = write_nifti(tmp_path / "fixed.nii", NOISE, OBLIQUE)
    transform = replace(SHIFT, fixed=fixed, moving=moving)
    transform.save(tmp_path / "transform.json")
    arguments = "warp", tmp_path / "transform.json", tmp_path / "moving.nii.gz", "-o"
    assert "40 x 30 x 20" in drmime(*arguments, tmp_path / "out.nii.gz").stderr
    output, expected = nibabel.load(tmp_path / "out.nii.gz"), shift_voxels(stored * 0.5 + 100)
    assert output.get_data_dtype() == np.int16 and (output.dataobj.slope, output.dataobj.inter) == (0.5, 100)
    np.testing.assert_allclose(output.affine, OBLIQUE, atol=1e-5)
    np.testing.assert_array_equal(output.get_fdata().T, expected)
    drmime(*arguments, tmp_path / "filled.nii", "--fill", "-20")
    assert nibabel.load(tmp_path / "filled.nii").get_fdata().min() == -20
    # Neither a TIFF nor an array can state a scaling.
    drmime(*arguments, tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), expected)
    np.testing.assert_array_equal(transform.warp(tmp_path / "moving.nii.gz"), expected)


def test_a_medical_volume_on_another_grid_is_located_by_its_header(tmp_path):
    moving = write_nifti(tmp_path / "moving.nii", NOISE, OBLIQUE)
    transform = replace(SHIFT, fixed=write_nifti(tmp_path / "fixed.nii", NOISE), moving=moving)
    image = nibabel.load(tmp_path / "moving.nii")
    image.slicer[::-1].to_filename(tmp_path / "flipped.nii")
    image.slicer[:, :, 5:].to_filename(tmp_path / "cropped.nii")
    np.testing.assert_array_equal(transform.warp(tmp_path / "flipped.nii", labels=True), shift_voxels(NOISE))
    np.testing.assert_array_equal(transform.warp(tmp_path / "cropped.nii", labels=True)[4:], shift_voxels(NOISE)[4:])
    with pytest.raises(DrmimeError, match="it is on the fixed image's grid"):
        transform.warp(tmp_path / "fixed.nii")
    write_nifti(tmp_path / "headerless.nii", NOISE, np.diag([2, 2, 2, 1]))
    with pytest.raises(DrmimeError, match="give `scale=1`"):
        transform.warp(tmp_path / "headerless.nii")
    np.testing.assert_array_equal(transform.warp(tmp_path / "headerless.nii", scale=1), shift_voxels(NOISE))


def test_a_z_stack_takes_the_fixed_voxel_size(tmp_path):
    voxels = np.stack([NOISE, NOISE[::-1]], axis=1)
    metadata = {"axes": "ZCYX", "PhysicalSizeZ": 9, "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(tmp_path / "in.ome.tif", voxels, metadata=metadata)
    transform = replace(SHIFT, fixed=ImageGrid(SIZE).with_physical_space((0.25, 0.5, 2), unit="um"))
    for name in ("out.tif", "out.nii"):
        transform.warp_file(tmp_path / "in.ome.tif", tmp_path / name)
    expected = shift_voxels(voxels.swapaxes(0, 1))
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.25, 0.5, 2]
        assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "GFP"]
        imagej = tiff.imagej_metadata
        assert [imagej[key] for key in ("channels", "slices", "spacing", "unit")] == [2, 20, 2e-4, "cm"]
        assert tiff.series[0].axes == "ZCYX"
        np.testing.assert_array_equal(tiff.asarray().swapaxes(0, 1), expected)
    output = nibabel.load(tmp_path / "out.nii")
    np.testing.assert_allclose(output.header.get_zooms()[:3], (0.00025, 0.0005, 0.002))
    np.testing.assert_array_equal(output.get_fdata()[:, :, :, 0].T, expected)


def test_a_plane_and_a_png_output_are_refused(tmp_path):
    SHIFT.save(tmp_path / "transform.json")
    tifffile.imwrite(tmp_path / "plane.tif", NOISE[0])
    tifffile.imwrite(tmp_path / "stack.tif", NOISE)
    arguments = "warp", tmp_path / "transform.json"
    assert "has no Z axis" in get_error_line(drmime(*arguments, tmp_path / "plane.tif", "-o", tmp_path / "out.tif"))
    assert "PNG cannot hold" in get_error_line(drmime(*arguments, tmp_path / "stack.tif", "-o", tmp_path / "out.png"))
