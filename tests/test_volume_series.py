"""`stabilize` on a time series of volumes with known integer shifts."""

import nibabel
import numpy as np
import pytest
import tifffile
from commands import drmime as run_command
from commands import get_error_line, read_rows
from scipy import ndimage

import drmime
from drmime.io.opening import open_image
from drmime.transforms.series import strip_suffix

SIZE = np.array([48, 44, 24])
SHIFTS = np.array([(0, 0, 0), (3, -2, 1), (0, 0, 0), (-2, 3, -2)])
"""(x, y, z) of each volume's content."""
BLANK, ALIGNED_INDICES = 2, [0, 1, 3]
OPTIONS = "--model", "rigid"


def make_volumes():
    """(time, z, y, x)"""
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(rng.normal(size=SIZE[::-1] + 12), (1.2, 2, 2))
    volumes = np.array([np.roll(scene, shift[::-1], (0, 1, 2))[6:-6, 6:-6, 6:-6] for shift in SHIFTS])
    volumes = 1000 + 150 * volumes / scene.std() + rng.normal(0, 10, volumes.shape)
    volumes[BLANK] = 1000
    return volumes.astype(np.uint16)


def read_shifts(directory):
    return np.array([[float(row[f"shift_{axis}"]) for axis in "xyz"] for row in read_rows(directory / "results.csv")])


@pytest.fixture(scope="module")
def stabilized(tmp_path_factory):
    directory, volumes = tmp_path_factory.mktemp("volumes"), make_volumes()
    metadata = {"axes": "TZCYX", "spacing": 1.0, "unit": "um"}
    pixels = np.stack([volumes, 3000 - volumes], axis=2)
    tifffile.imwrite(directory / "movie.tif", pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    options = *OPTIONS, "--channel", 0, "--reference", 0, "--crop", "--valid-mask"
    result = run_command("stabilize", directory / "movie.tif", *options, "-o", directory / "out")
    assert result.exit_code == 3 and "4 volumes: 3 ok, 1 unreliable." in result.stdout
    return directory / "out"


def test_all_channels_are_aligned_and_cropped_in_three_dimensions(stabilized):
    assert read_shifts(stabilized) == pytest.approx(SHIFTS[[0, 1, 1, 3]], abs=0.2)
    image, series = open_image(stabilized / "aligned.ome.tif"), drmime.load_series(stabilized)
    assert (image.axes, image.volume_grid.spacing, image.volume_grid.size) == ("TZC", (0.5, 0.5, 1), series.grid.size)
    assert series.grid.size == pytest.approx(SIZE - np.ptp(SHIFTS, axis=0) - 1, abs=1)
    pixels = tifffile.imread(image.path).astype(int)
    assert np.abs(pixels.sum(axis=2) - 3000).max() <= 1
    assert np.abs(pixels[ALIGNED_INDICES] - pixels[0]).mean() < 15
    valid = tifffile.imread(stabilized / "valid.tif")
    assert valid.shape == pixels[:, :, 0].shape and valid.all()
    assert "maximum projection" in (stabilized / "report.html").read_text()


def test_points_and_volumes_map_between_time_points(stabilized, tmp_path):
    (tmp_path / "in.csv").write_text("x,y,z\n23,18,13\n")
    options = "--from", 1, "--to", 3, "-o"
    assert (
        run_command("points", stabilized, tmp_path / "in.csv", "--quality", *options, tmp_path / "o.csv").exit_code == 0
    )
    (row,) = read_rows(tmp_path / "o.csv")
    assert [float(row[axis]) for axis in "xyz"] == pytest.approx([18, 23, 10], abs=0.2) and row["aligned"] == "true"
    volumes = make_volumes()
    tifffile.imwrite(tmp_path / "in.tif", volumes[1], imagej=True, metadata={"axes": "ZYX"})
    assert run_command("warp", stabilized, tmp_path / "in.tif", *options, tmp_path / "o.tif").exit_code == 0
    assert np.abs(tifffile.imread(tmp_path / "o.tif") - volumes[3].astype(int))[4:-4, 6:-6, 6:-6].mean() < 15
    assert "one for each image" in get_error_line(
        run_command("warp", stabilized, stabilized.parent / "movie.tif", *options, tmp_path / "all.tif")
    )


def test_nifti_resumes_and_keeps_its_affine_and_scaling(tmp_path):
    affine = np.array([[0, -2, 0, 10], [2, 0, 0, -5], [0, 0, 3, 7], [0, 0, 0, 1.0]])
    image = nibabel.Nifti1Image(make_volumes()[[0, 1]].T, affine)
    image.header.set_slope_inter(0.5, 3)
    nibabel.save(image, tmp_path / "bold.nii.gz")
    counts = []

    def interrupt_once(done_count, total, unit):
        counts.append((done_count, unit))
        if len(counts) == 3:
            raise KeyboardInterrupt

    arguments = tmp_path / "bold.nii.gz", "movie", {"model": "rigid"}
    with pytest.raises(KeyboardInterrupt):
        drmime.register_series(*arguments, output=tmp_path / "out", progress=interrupt_once)
    drmime.register_series(*arguments, output=tmp_path / "out", progress=interrupt_once)
    assert counts[3] == (1, "volumes")
    assert read_shifts(tmp_path / "out") == pytest.approx(SHIFTS[:2] - SHIFTS[1] / 2, abs=0.2)
    aligned = nibabel.load(tmp_path / "out/aligned.nii.gz")
    assert aligned.affine == pytest.approx(affine) and aligned.shape == image.shape
    interior = aligned.get_fdata()[4:-4, 4:-4, 4:-4]
    assert interior.mean() == pytest.approx(503, abs=10) and np.abs(np.diff(interior)).mean() < 7


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".ome.tif", ".ome.zarr"])
def test_series_names_omit_the_whole_suffix(suffix):
    assert strip_suffix(f"bold.1{suffix}") == "bold.1"
