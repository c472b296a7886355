"""Everything around the 3-D method, which these tests replace by a known translation."""

import json
import pickle

import nibabel
import numpy as np
import pytest
import tifffile
from commands import drmime, get_error_line, list_visible_files, read_rows, read_tree

from drmime import api, register
from drmime.evaluation import compare, evaluate
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import make_translation
from drmime.io.nifti import write_nifti
from drmime.registration.alignment import Alignment
from drmime.transforms.verdict import Verdict

SHIFT = np.array([2, 1, 1])
FIXED = np.random.default_rng(0).integers(1, 1000, (10, 18, 20), np.int16)
MOVING = np.pad(FIXED, [(1, 1), (1, 0), (2, 0)])
FIXED_GRID = ImageGrid((20, 18, 10)).with_physical_space((1, 1, 3), (-100, 50, 7), np.diag([1, -1, 1]), "mm")
MOVING_GRID = ImageGrid((22, 19, 12)).with_physical_space((1, 1, 3), (-90, 40, 0), unit="mm")
POINTS = np.array([[3, 4, 2], [15, 6, 7], [8, 14, 5], [12, 12, 1]], float)


@pytest.fixture(autouse=True)
def starts(tmp_path, monkeypatch):
    """Writes the inputs into the working directory, and records the start of each registration."""
    starts = []

    def align_by_shift(backend, pair, settings, seed, start, progress):
        starts.append(start)
        return Alignment(CompositeTransform([make_translation(SHIFT)]), Verdict.OK, "known", {"confidence": 1.0})

    monkeypatch.setattr(api, "_align_volume_pair", align_by_shift)
    monkeypatch.chdir(tmp_path)
    write_nifti("fixed.nii.gz", FIXED_GRID, [FIXED], FIXED.dtype)
    write_nifti("moving.nii.gz", MOVING_GRID, [MOVING], MOVING.dtype, (0.5, 0))
    return starts


def write_points(name, points):
    np.savetxt(name, points, delimiter=",", header="x,y,z", comments="")


def write_table(tmp_path, **columns):
    row = {"name": "a", "fixed": "fixed.nii.gz", "moving": "moving.nii.gz"} | columns
    (tmp_path / "pairs.csv").write_text(f"{','.join(row)}\n{','.join(row.values())}\n")


def test_medical_result_is_nifti_and_is_replaced_only_on_request(tmp_path):
    result = drmime("register", "fixed.nii.gz", "moving.nii.gz", "--valid-mask")
    directory = tmp_path / "moving_to_fixed"
    assert "Wrote warped.nii.gz, valid.nii.gz, report.html, transform.json" in result.stdout
    assert list_visible_files(directory) == ["report.html", "transform.json", "valid.nii.gz", "warped.nii.gz"]
    warped = nibabel.load(directory / "warped.nii.gz")
    assert warped.get_data_dtype() == np.int16
    np.testing.assert_array_equal(warped.get_fdata().T, FIXED * 0.5)
    np.testing.assert_array_equal(warped.affine, nibabel.load("fixed.nii.gz").affine)

    before = read_tree(directory)
    assert "already exists" in get_error_line(drmime("register", "fixed.nii.gz", "moving.nii.gz"))
    arguments = "register", "fixed.nii.gz", directory / "warped.nii.gz", "-o", directory, "--overwrite"
    assert "is an input" in get_error_line(drmime(*arguments))
    assert read_tree(directory) == before
    drmime("register", "fixed.nii.gz", "moving.nii.gz", "--overwrite", "--no-images")
    assert list_visible_files(directory) == ["transform.json"]


def test_z_stack_result_is_tiff_with_the_given_start_points(starts):
    tifffile.imwrite("fixed.tif", FIXED)
    tifffile.imwrite("moving.tif", MOVING)
    write_points("f.csv", POINTS)
    write_points("m.csv", POINTS + SHIFT)
    options = "--axes", "ZYX", "--spacing", "1,1,3", "--no-report"
    drmime("register", "fixed.tif", "moving.tif", "-o", "a", "--start-points", "f.csv", "m.csv", *options)
    np.testing.assert_array_equal(tifffile.imread("a/warped.tif"), FIXED)
    np.testing.assert_array_equal(starts[0][:2], (POINTS, POINTS + SHIFT))
    drmime("register", "fixed.tif", "moving.tif", "-o", "b", "--start", "a/transform.json", *options)
    np.testing.assert_allclose(starts[1].moving, starts[1].fixed + SHIFT)


def test_result_is_pickled_and_displayed():
    for result in (register(FIXED, MOVING, axes="ZYX", spacing=(1, 1, 3)), register("fixed.nii.gz", "moving.nii.gz")):
        copy = pickle.loads(pickle.dumps(result))
        np.testing.assert_array_equal(copy.transform.warp(MOVING), FIXED)
        assert copy._repr_html_().startswith("<iframe")


@pytest.mark.parametrize(("batch_options", "evaluate_options"), [((), ()), (["--physical"], ()), ((), ["--physical"])])
def test_landmarks_are_scored_in_voxels_and_millimetres(tmp_path, batch_options, evaluate_options):
    is_physical, fixed, moving = batch_options or evaluate_options, POINTS, POINTS + SHIFT + (0, 0, 1)
    write_points("f.csv", FIXED_GRID.to_physical(fixed) if is_physical else fixed)
    write_points("m.csv", MOVING_GRID.to_physical(moving) if is_physical else moving)
    write_table(tmp_path, fixed_points="f.csv", moving_points="m.csv")
    assert drmime("batch", "pairs.csv", "-o", "out", "--no-images", *batch_options).exit_code == 0
    summary = json.loads(drmime("evaluate", "out", "--json", *evaluate_options).stdout)
    assert (summary["mean_px"], summary["mean_physical"], summary["notes"]) == (pytest.approx(1), pytest.approx(3), [])
    if evaluate_options:
        assert "use --physical" in drmime("evaluate", "out").stdout
        return
    (row,) = read_rows("out/results.csv")
    assert (row["fixed_depth"], row["landmark_error"], row["landmark_error_um"]) == ("10", "1.0", "3000.0")
    warped, expected = np.loadtxt("out/a/warped_points.csv", delimiter=",", skiprows=1), POINTS + np.array([0, 0, 1])
    np.testing.assert_allclose(warped, FIXED_GRID.to_physical(expected) if is_physical else expected)


def test_labels_are_scored_and_the_batch_resumes(tmp_path, starts):
    fixed, moving = np.zeros(FIXED.shape, np.uint8), np.zeros(MOVING.shape, np.uint8)
    fixed[:4], fixed[4:8], fixed[9] = 1, 2, 3
    moving[1:5], moving[5:7] = 1, 2
    write_nifti("fl.nii", FIXED_GRID, [fixed], fixed.dtype)
    write_nifti("ml.nii", MOVING_GRID, [moving], moving.dtype)
    write_table(tmp_path, fixed_labels="fl.nii", moving_labels="ml.nii")
    for _ in range(2):
        assert drmime("batch", "pairs.csv", "-o", "out").exit_code == 0
    assert len(starts) == 1
    assert (tmp_path / "out/a/warped.nii.gz").exists()
    assert evaluate("out").summary()["dice"] == pytest.approx((1 + 2 / 3) / 2)
    assert "0.833" in drmime("evaluate", "out", "--pairs").stdout

    # A separate registration outdates the overlap, and the next run computes it without registering again.
    drmime("register", "fixed.nii.gz", "moving.nii.gz", "-o", "out/a", "--overwrite", "--seed", "1")
    assert not (tmp_path / "out/a/overlap.json").exists()
    drmime("batch", "pairs.csv", "-o", "out")
    assert (len(starts), evaluate("out").dice) == (2, {"a": pytest.approx(5 / 6)})

    write_table(tmp_path, fixed_labels="ml.nii", moving_labels="ml.nii")
    assert "different sizes 22 x 19 x 12 and 20 x 18 x 10" in drmime("batch", "pairs.csv", "-o", "failed").output
    assert evaluate("failed").summary()["failed"] == 1
    assert compare(evaluate("out"), evaluate("failed"), "dice").mean_difference == pytest.approx(5 / 6)
    assert drmime("evaluate", "out", "failed").exit_code == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--jpeg"], "omit --jpeg"),
        (["--spacing", "1,1"], "--spacing must be x, y and z for volumes, not"),
        (["--fixed-mask", "mask.geojson"], "a mask only for a 2-D image"),
        (["--start-points", "points.csv", "points.csv"], "no known coordinate columns for a volume"),
    ],
)
def test_2d_options_are_rejected_for_volumes(tmp_path, monkeypatch, options, expected):
    monkeypatch.chdir(tmp_path)
    nibabel.save(nibabel.Nifti1Image(np.ones((20, 20, 20), np.uint8), np.eye(4)), "volume.nii")
    (tmp_path / "mask.geojson").write_text('{"type": "Polygon", "coordinates": [[[1, 1], [9, 1], [9, 9], [1, 1]]]}')
    (tmp_path / "points.csv").write_text("x,y\n1,2\n5,9\n8,3\n")
    assert expected in get_error_line(drmime("register", "volume.nii", "volume.nii", *options))
