"""Commands on directories, scenes and polygon masks."""

import json
import subprocess
import sys

import numpy as np
import tifffile
from commands import drmime, get_error_line, get_sample, read_transforms, read_tree, read_verdicts
from format_writers import write_czi
from pydicom import Dataset, FileMetaDataset, uid

from drmime.io.arrays import open_array, to_array
from drmime.io.opening import open_image
from drmime.io.writing import write_image
from drmime.series.inputs import open_series

PATIENT = "JaneDoe"
SCENES = np.random.default_rng(0).integers(1, 255, (2, 3, 240, 256), np.uint8)


def write_dicom_directory(directory, pixels):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, "RGB", 8)
    dataset.update({"SOPClassUID": uid.SecondaryCaptureImageStorage, "PatientName": PATIENT, "PatientID": PATIENT})
    directory.mkdir(exist_ok=True)
    dataset.save_as(directory / PATIENT, enforce_file_format=True)


def write_scenes(path):
    return write_czi(path, [(SCENES[s, t], {"T": t, "S": s, "X": 300 * s}, 1) for s, t in np.ndindex(2, 3)])


def test_batch_of_directories_resumes_and_warps_a_scene(tmp_path):
    sample, output = get_sample(), tmp_path / "out"
    write_dicom_directory(tmp_path / "series", sample.fixed)
    write_image(open_array(sample.moving), tmp_path / "m.ome.zarr")
    polygon = {"type": "Polygon", "coordinates": [[[5, 5], [250, 5], [250, 230], [5, 230], [5, 5]]]}
    (tmp_path / "mask.geojson").write_text(json.dumps(polygon))
    (tmp_path / "pairs.csv").write_text("name,fixed,moving,fixed_mask\np,series,m.ome.zarr,mask.geojson")
    arguments = "batch", tmp_path / "pairs.csv", "-o", output, "--model", "affine"
    assert drmime(*arguments).exit_code == 0 and read_verdicts(output)["p"] != "error"
    files = read_tree(output / "p")
    assert "report.html" in files and not any(PATIENT.encode() in content for content in files.values() if content)

    state = (output / "p" / "transform.json").stat()
    assert drmime(*arguments).exit_code == 0 and (output / "p" / "transform.json").stat().st_ino == state.st_ino
    transforms = read_transforms(output)
    write_image(open_array(np.roll(sample.moving, 3, axis=1)), tmp_path / "m.ome.zarr")
    assert "has changed; use --overwrite" in get_error_line(drmime(*arguments))
    assert drmime(*arguments, "--overwrite").exit_code == 0 and read_transforms(output) != transforms

    tifffile.imwrite(tmp_path / "scene.tif", SCENES[1], imagej=True, metadata={"axes": "TYX"})
    warp = "warp", output / "p" / "transform.json"
    drmime(*warp, tmp_path / "scene.tif", "-o", tmp_path / "expected.tif")
    drmime(*warp, write_scenes(tmp_path / "a.czi"), "--plane", "I=1", "-o", tmp_path / "a.zarr")
    np.testing.assert_array_equal(to_array(open_image(tmp_path / "a.zarr")), tifffile.imread(tmp_path / "expected.tif"))
    assert "is an input" in get_error_line(drmime(*warp, tmp_path / "a.zarr", "-o", tmp_path / "a.zarr", "--overwrite"))
    assert "no scene" in drmime(*warp, tmp_path / "a.czi", "--plane", "T=1", "-o", tmp_path / "b.tif").stderr


def test_series_reads_the_selected_scene(tmp_path):
    frames = open_series(write_scenes(tmp_path / "a.czi"), "movie", channel=None, mask=None, plane="I=1", axes=None)
    pixels = [frame.file.open().read(page=frame.pages[0])[..., 0] for frame in frames]
    np.testing.assert_array_equal(pixels, SCENES[1])


def test_opening_a_tiff_imports_no_other_reader(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", SCENES[0, 0])
    code = "import sys; from drmime.io import opening, writing; opening.open_image(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.tif"], text=True).split()
    libraries = {"czifile", "dask", "liffile", "nd2", "nibabel", "openslide", "pydicom", "SimpleITK", "xarray", "zarr"}
    assert "tifffile" in modules and libraries.isdisjoint(modules)
