"""A 3-D transform's file, quality map, points and exports."""

import base64
import json
import zlib
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from commands import drmime, get_error_line, read_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from known_transforms import make_rigid_motion, make_volume_transform

from drmime import DrmimeError, load_transform
from drmime.geometry.grid import ImageGrid
from drmime.io.opening import open_image
from drmime.preprocessing.volume_source import get_volume_grid
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.velocities import decode_velocities, encode_velocities

SIZE = (24, 20, 16)
MOTION = make_rigid_motion((10, -5, 25), SIZE, (1, 2, -1))
GRID = ImageGrid(SIZE).with_physical_space((0.5, 1, 2), (10, 20, 30), np.diag([1, -1, 1]), "mm")
# Only the slices from z = 8 on are verified.
QUALITY = QualityMap((-0.5, -0.5, -0.5, 23.5, 19.5, 15.5), np.array([1, 2], np.uint8).repeat(12).reshape(2, 3, 4))
BENT = replace(make_volume_transform(GRID, None, MOTION, 1.0), quality=QUALITY)
POINTS = np.random.default_rng(0).random((200, 3)) * np.subtract(SIZE, 1)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BENT.save("transform.json")
    return tmp_path


@pytest.mark.parametrize("transform", [BENT, BENT.invert()], ids=["forward", "inverse"])
def test_the_file_reads_back_exactly(tmp_path, transform):
    transform.save(tmp_path / "transform.json")
    loaded = load_transform(tmp_path / "transform.json")
    np.testing.assert_array_equal(loaded.to_moving(POINTS), transform.to_moving(POINTS))
    np.testing.assert_array_equal(loaded.quality.labels, transform.quality.labels)
    assert loaded.fixed == GRID and loaded.quality.window == transform.quality.window
    assert np.abs(loaded.to_fixed(loaded.to_moving(POINTS)) - POINTS).max() < 0.01


@settings(max_examples=40, deadline=None, derandomize=True)
@given(arrays.arrays(np.float64, (2, 3, 4, 3), elements=st.floats(-1e6, 1e6, width=32)))
def test_velocities_keep_15_bits_and_are_rounded_once(corners):
    rounded = decode_velocities(encode_velocities(corners))
    assert np.abs(rounded - corners).max() <= np.abs(corners).max() / 32767
    np.testing.assert_array_equal(decode_velocities(encode_velocities(rounded)), rounded)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("shape", [3, 4, 6], "do not match the shape"),
        ("shape", [1, 4, 15], "Expected `int` >= 2"),
        ("shape", [4000, 4000, 4000], "more than 16,777,216 vertices"),
        ("unit", 1e3, "too steeply"),
        ("unit", 1e308, "not finite"),
        ("data", "AAAA", "cannot be decompressed"),
        ("data", base64.b64encode(zlib.compress(bytes(10**6))).decode(), "do not match the shape"),
        ("box", [0, 0, 9, 9], "box is empty"),
        ("centres", [], "not one grid in 3-D"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_damaged_deformation_is_refused(directory, key, value, message):
    document = json.loads((directory / "transform.json").read_text())
    deformation = document["stages"][0]["deformation"]
    (deformation if key in deformation else deformation["corners"])[key] = value
    (directory / "transform.json").write_text(json.dumps(document))
    with pytest.raises(DrmimeError, match=f"transform.json: is damaged: .*{message}"):
        load_transform("transform.json")


def test_resampling_never_extends_the_verified_region():
    is_verified = POINTS[:, 2] >= 7.5
    np.testing.assert_array_equal(QUALITY.get_labels(POINTS), np.where(is_verified, Quality.VERIFIED, Quality.FAILED))
    for found in BENT.invert().is_verified(BENT.to_moving(POINTS)), (BENT @ BENT.invert()).is_verified(POINTS):
        assert not (found & ~is_verified).any() and found.sum() > is_verified.sum() / 3


@pytest.mark.parametrize(
    ("header", "options", "order"),
    [
        ("x,y,z", [], 1),
        ("", [], 1),
        ("axis-0,axis-1,axis-2", [], -1),
        ("k,j,i", ["--columns", "i,j,k"], -1),
        ("X,Y,Z", ["--physical"], 1),
    ],
)
def test_points(directory, header, options, order):
    convert = GRID.to_physical if "--physical" in options else np.asarray
    np.savetxt("in.csv", convert(POINTS)[:, ::order], delimiter=",", header=header, comments="")
    assert drmime("points", "transform.json", "in.csv", "--from", "fixed", "-o", "out.csv", *options).exit_code == 0
    found = np.loadtxt("out.csv", delimiter=",", skiprows=int(bool(header)))[:, ::order]
    np.testing.assert_allclose(found, convert(BENT.to_moving(POINTS)), atol=1e-5)


def test_points_with_quality(directory):
    (directory / "in.csv").write_text("x,y,z\n5,5,3\n5,5,12\n5,5,99\n")
    drmime("points", "transform.json", "in.csv", "--from", "fixed", "--quality", "-o", "out.csv")
    assert [row["aligned"] for row in read_rows("out.csv")] == ["false", "true", "false"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n", [], "name them x, y and z"),
        (",X,Y\n1,2,3\n", [], "name them x, y and z"),
        ("1,2\n3,4\n", [], "three numeric columns"),
        ("1,2,3,4\n", [], "over three numbers"),
        ("x,y,z\n1,2,3\n", ["--columns", "x,y"], "must name three columns"),
        ('{"type": "Point", "coordinates": [1, 2]}', [], "GeoJSON, which is planar"),
    ],
)
def test_planar_points_are_refused(directory, text, options, message):
    (directory / "in.txt").write_text(text)
    result = drmime("points", "transform.json", "in.txt", "--from", "fixed", "-o", "out.txt", *options)
    assert message in get_error_line(result)


def write_volume(name, kind):
    voxels, suffix = np.zeros(SIZE[::-1], np.uint8), ".nii.gz" if kind in ("oblique", "left_handed") else ".tif"
    if suffix == ".nii.gz":
        spacing = np.diag([0.8 if kind == "oblique" else -0.8, 1.2, 3, 1])
        nibabel.Nifti1Image(voxels.T, make_rigid_motion((30, -10, 50), SIZE) @ spacing).to_filename(name + suffix)
    elif kind == "imagej":
        metadata = {"axes": "ZYX", "spacing": 2, "unit": "um"}
        tifffile.imwrite(name + suffix, voxels, imagej=True, resolution=(4, 2), metadata=metadata)
    else:
        metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}
        metadata = metadata if kind == "ome" else {"axes": "ZYX"}
        options = {"resolution": (2e4, 4e4), "resolutionunit": "centimeter", "ome": kind == "ome"}
        tifffile.imwrite(name + suffix, voxels, metadata=metadata, **options)
    return sitk.ReadImage(name + suffix), get_volume_grid(open_image(name + suffix))


@pytest.mark.parametrize("output", ["field.mha", "affine.tfm"])
@pytest.mark.parametrize(
    "kinds", [("oblique", "left_handed"), ("left_handed", "ome"), ("ome", "imagej"), ("plain", "oblique")]
)
def test_simpleitk_reproduces_the_map(directory, kinds, output):
    (fixed, fixed_grid), (moving, moving_grid) = map(write_volume, ("fixed", "moving"), kinds)
    transform = make_volume_transform(fixed_grid, moving_grid, MOTION, 0.25 * (output == "field.mha"))
    transform.save("transform.json")
    assert drmime("export", "transform.json", "--to", "itk", "-o", output).exit_code == 0
    if output == "field.mha":
        exported = sitk.DisplacementFieldTransform(sitk.ReadImage(output, sitk.sitkVectorFloat64))
    else:
        exported = sitk.ReadTransform(output)
    physical = (exported.TransformPoint(fixed.TransformContinuousIndexToPhysicalPoint(p)) for p in POINTS.tolist())
    found = np.array([moving.TransformPhysicalPointToContinuousIndex(point) for point in physical])
    assert np.linalg.norm(found - transform.to_moving(POINTS), axis=1).max() < 0.1


def test_matrix_exports(directory):
    for export_format, order in ("matrix", [0, 1, 2, 3]), ("napari", [2, 1, 0, 3]):
        result = drmime("export", "transform.json", "--to", export_format, "--from", "fixed", "-o", export_format)
        assert "omits the deformation" in result.stderr
        assert " voxels;" in result.stderr
        np.testing.assert_allclose(np.loadtxt(export_format), MOTION[np.ix_(order, order)], atol=1e-12)
    assert "(slice, row, column, 1)" in (directory / "napari").read_text()
