"""CZI, ND2, LIF and stitched slides: generated files, and the real ones in the directory that DRMIME_DATA names."""

import os
import sys
from pathlib import Path

import czifile
import liffile
import nd2
import numpy as np
import openslide
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
import zarr
from format_writers import write_czi, write_lif, write_mrxs, write_nd2

from drmime.errors import DrmimeError
from drmime.io.arrays import to_array
from drmime.io.opening import open_image, open_image_at_plane
from drmime.io.reduction import reduce_pixels

STACK = np.random.default_rng(0).integers(1, 255, (3, 2, 24, 32), np.uint8)
RGB = np.random.default_rng(1).integers(1, 255, (32, 32, 3), np.uint8)
CZI_XML = (
    '<ImageDocument><Metadata><Scaling><Items><Distance Id="X"><Value>2.5e-7</Value></Distance>'
    '<Distance Id="Y"><Value>5e-7</Value></Distance><Distance Id="Z"><Value>2e-6</Value></Distance></Items></Scaling>'
    '<DisplaySetting><Channels><Channel Id="0" Name="dye 0"/><Channel Id="1" Name="dye 1"/></Channels></DisplaySetting>'
    "</Metadata></ImageDocument>"
)
SCENES = [STACK[..., :16].copy(), STACK]


def write_scenes(path):
    if path.suffix == ".lif":
        return write_lif(path, SCENES)
    if path.suffix == ".nd2":
        return write_nd2(path, STACK.transpose(0, 2, 3, 1).astype(np.uint16))
    subblocks = [
        (scene[z, channel], {"X": 100 * index - 40, "C": channel, "Z": z, "S": index}, 1)
        for index, scene in enumerate(SCENES)
        for z, channel in np.ndindex(3, 2)
    ]
    return write_czi(path, subblocks, CZI_XML)


@pytest.mark.parametrize("suffix", [".czi", ".lif"])
def test_largest_scene_is_read_with_its_metadata(tmp_path, caplog, suffix):
    with caplog.at_level("INFO", "drmime"):
        image = open_image(write_scenes(tmp_path / f"a{suffix}"))
    assert "contains 2 images; reading image 1" in caplog.text
    assert (image.axes, image.metadata.channel_names) == ("ZC", ("dye 0", "dye 1"))
    assert image.volume_grid.spacing == pytest.approx((0.25, 0.5, 2)) and image.volume_grid.unit == "um"
    np.testing.assert_array_equal(to_array(image), STACK)
    np.testing.assert_array_equal(image.read((3, 5, 20, 9), page=3)[..., 0], STACK[1, 1, 5:9, 3:20])


@pytest.mark.parametrize(
    ("plane", "expected_index", "expected_plane"),
    [("I=0", 0, None), ("z=2, i=0", 0, "z=2"), ({"I": 0, "Z": 1}, 0, "Z=1"), ("0,2", 0, [2]), (0, 1, 0)],
)
def test_plane_selects_a_scene(tmp_path, plane, expected_index, expected_plane):
    image, inner_plane = open_image_at_plane(write_scenes(tmp_path / "a.lif"), "fixed", plane)
    assert (image.series_index, inner_plane) == (expected_index, expected_plane)
    np.testing.assert_array_equal(to_array(image), SCENES[expected_index])
    with pytest.raises(DrmimeError, match=r"has no image 2: it contains 2 image\(s\) \(0: 16 x 24, 1: 32 x 24\)"):
        open_image_at_plane(image.path, "fixed", "I=2")


def test_nd2_positions_are_scenes(tmp_path):
    image, _ = open_image_at_plane(write_scenes(tmp_path / "a.nd2"), "fixed", 2)
    assert (image.axes, image.metadata.channel_names, image.grid.pixel_size) == ("C", ("dye 0", "dye 1"), (0.5, 0.5))
    np.testing.assert_array_equal(to_array(image), STACK[2])


def test_czi_mosaic_is_composed_in_mosaic_order_with_its_pyramid(tmp_path):
    subblocks = [(RGB[::-1], {"X": 14, "Y": 26, "M": 1}, 1), (RGB, {"X": -10, "Y": 10, "M": 0}, 1)]
    expected, expected_valid = np.full((48, 56, 3), 255, np.uint8), np.zeros((48, 56), bool)
    expected[:32, :32], expected[16:, 24:] = RGB, RGB[::-1]
    expected_valid[:32, :32] = expected_valid[16:, 24:] = True
    reduced = reduce_pixels(expected, 2)
    image = open_image(write_czi(tmp_path / "a.czi", [*subblocks, (reduced, {"X": -10, "Y": 10, "M": 0}, 2)]))
    np.testing.assert_array_equal(image.read((5, 3, 50, 40)), expected[3:40, 5:50])
    np.testing.assert_array_equal(image.levels[0].read_valid(0, (0, 0, 56, 48)), expected_valid)
    np.testing.assert_array_equal(czifile.imread(image.path)[expected_valid], expected[expected_valid])
    np.testing.assert_array_equal(image.levels[1].read(0, (2, 1, 28, 20)), reduced[1:20, 2:])
    assert (image.metadata.colour, image.levels[1].step, image.grid.pyramid) == ("rgb", (2, 2), ((28, 24),))


def test_mrxs_absent_tiles_are_masked_and_white(tmp_path):
    image = open_image(write_mrxs(tmp_path / "a.mrxs", {0: RGB, 3: RGB}, 32))
    expected = np.full((64, 64, 3), 255, np.uint8)
    expected[:32, :32] = expected[32:, 32:] = RGB
    np.testing.assert_array_equal(image.read(), expected)
    np.testing.assert_array_equal(image.levels[0].read_valid(0, (0, 0, 64, 64)), expected[..., 0] < 255)
    assert image.grid.pixel_size == (0.25, 0.25) and tmp_path / "a" / "Data0000.dat" in image.files
    os.truncate(tmp_path / "a" / "Data0000.dat", 100)
    with pytest.raises(DrmimeError, match=r"a\.mrxs: is damaged"):
        open_image(image.path).read()


def test_overlapping_tiles_are_stitched(tmp_path):
    stored = np.block([[RGB[top : top + 16, left : left + 16].T for top in (0, 12)] for left in (0, 12)]).T
    options = {"software": "MedScan", "description": "OverlapsXY=4 4;", "metadata": None, "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", stored, tile=(16, 16), **options)
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").read(), RGB[:28, :28])


@pytest.mark.parametrize("suffix", [".czi", ".lif", ".nd2"])
@pytest.mark.parametrize("fraction", [0.002, 0.5, 0.98])
def test_truncated_file_gives_one_line(tmp_path, caplog, suffix, fraction):
    path = write_scenes(tmp_path / f"a{suffix}")
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(DrmimeError, match=rf"^[^\n]*a\{suffix}: [^\n]*damaged[^\n]*$"):
        open_image(path)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    "write",
    [
        lambda directory: write_lif(directory / "a.lif", [STACK], claimed_width=1_900_000),
        lambda directory: write_nd2(directory / "a.nd2", STACK.astype(np.uint16), claimed_width=1_900_000),
        lambda directory: write_czi(directory / "a.czi", [(RGB, {}, 1), (RGB, {"X": 10**6, "Y": 10**6}, 1)]),
        lambda directory: write_mrxs(directory / "a.mrxs", {0: RGB}, 10**8),
    ],
    ids=["lif", "nd2", "czi", "mrxs"],
)
def test_implausible_header_is_refused(tmp_path, write):
    with pytest.raises(DrmimeError, match="claims"):
        open_image(write(tmp_path))


@pytest.mark.parametrize(
    ("name", "library", "reader"),
    [
        ("a.czi", "czifile", "zeiss"),
        ("a.nd2", "nd2", "nikon"),
        ("a.lif", "liffile", "leica"),
        ("a.mrxs", "openslide", "slides"),
        ("a.dcm", "pydicom", "dicom"),
        ("a.mha", "SimpleITK", "itk_images"),
    ],
)
def test_missing_extra_is_named(tmp_path, monkeypatch, name, library, reader):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"drmime.io.{reader}", raising=False)
    (tmp_path / name).write_bytes(b"header")
    with pytest.raises(
        DrmimeError, match=rf"{name}: .* {library}, which is not installed; install drmime with its extra `formats`"
    ):
        open_image(tmp_path / name)


def read_with_own_library(path):
    """Return the pixels and the pixel width in micrometres."""
    if path.suffix == ".czi":
        with czifile.CziFile(path) as czi:
            return czi.scenes[0].asarray(), czi.scenes[0].mpp[0]
    if path.suffix == ".nd2":
        with nd2.ND2File(path) as file:
            return file.asarray(), file.voxel_size().x
    if path.suffix == ".lif":
        with liffile.LifFile(path) as lif:
            return lif.images[0].asarray(), np.diff(lif.images[0].coords["X"])[0] * 1e6
    if path.suffix == ".zarr":
        return np.squeeze(zarr.open_array(path / "0", mode="r")[:]), 1
    if path.suffix in (".mha", ".nrrd"):
        return sitk.GetArrayFromImage(image := sitk.ReadImage(path)), image.GetSpacing()[0] * 1e3
    if path.parent.name == "dicom":
        spacing = pydicom.dcmread(path, force=True).get("PixelSpacing")
        return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))[0], spacing and spacing[1] * 1e3
    with openslide.OpenSlide(path) as slide:
        rgba = np.asarray(slide.read_region((0, 0), 0, slide.dimensions))
        return np.where(rgba[..., 3:], rgba[..., :3], 255), float(slide.properties["openslide.mpp-x"])


@pytest.mark.skipif("DRMIME_DATA" not in os.environ, reason="DRMIME_DATA names no data directory")
@pytest.mark.parametrize("pattern", ["formats/*/*", "faults/slides/philips_*", "faults/slides/j2k.svs"])
def test_real_files_equal_their_own_library(pattern):
    paths = [path for path in Path(os.environ["DRMIME_DATA"]).glob(pattern) if path.suffix != ".txt"]
    assert paths
    for path in paths:
        image, (expected, pixel_width) = open_image(path), read_with_own_library(path)
        assert np.array_equal(to_array(image), expected), path
        assert (image.grid.pixel_size or [None])[0] == pytest.approx(pixel_width), path
