"""MetaImage and NRRD files, compared with what SimpleITK reads from them."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from drmime.errors import DrmimeError
from drmime.io import itk_images
from drmime.io.arrays import to_array
from drmime.io.formats import get_image_stem
from drmime.io.opening import open_image

VOLUME = np.random.default_rng(0).integers(-900, 900, (5, 12, 16)).astype(np.int16)
SUFFIXES = [".mha", ".mhd", ".nrrd", ".nhdr"]


def write_volume(path, *, compressed=False):
    image = sitk.GetImageFromArray(VOLUME)
    image.SetSpacing((0.5, 0.75, 2.0))
    image.SetOrigin((10, -20, 30))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.1, 0.2, 0.3).GetMatrix())
    sitk.WriteImage(image, path, compressed)
    return path


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_volume_has_the_pixels_and_physical_space_of_simpleitk(tmp_path, suffix, compressed):
    path = write_volume(tmp_path / f"a{suffix}", compressed=compressed)
    image, expected = open_image(path), sitk.ReadImage(path)
    assert (image.axes, image.is_medical, image.volume_grid.unit) == ("Z", True, "mm")
    assert set(image.files) == set(tmp_path.iterdir())
    np.testing.assert_array_equal(to_array(image), VOLUME, strict=True)
    assert image.volume_grid.to_physical([3, 7, 2]) == pytest.approx(expected.TransformIndexToPhysicalPoint((3, 7, 2)))


@pytest.mark.parametrize("shape", [(12, 16, 3), (5, 12, 16, 3)])
def test_large_metaimage_is_read_by_region(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(itk_images, "MAX_HELD_BYTES", 0)
    pixels = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), tmp_path / "a.mha")
    image = open_image(tmp_path / "a.mha")
    expected = pixels.reshape(-1, 12, 16, 3)[-1, 3:9, 2:7]
    np.testing.assert_array_equal(image.read((2, 3, 7, 9), image.page_count - 1), expected)
    assert image.metadata.colour == "rgb"


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fraction", [0.03, 0.9])
def test_truncated_file_gives_one_line(tmp_path, capfd, suffix, compressed, fraction):
    path = write_volume(tmp_path / f"a{suffix}", compressed=compressed)
    data_file = open_image(path).files[-1]
    data_file.write_bytes(data_file.read_bytes()[: int(data_file.stat().st_size * fraction)])
    with pytest.raises(DrmimeError, match=rf"^[^\n]*a\{suffix}: [^\n]*(truncated|damaged)[^\n]*$"):
        to_array(open_image(path))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_corrupt_compressed_data_is_refused(tmp_path, fill):
    path = write_volume(tmp_path / "a.mha", compressed=True)
    path.write_bytes(path.read_bytes()[:-900] + fill * 900)
    with pytest.raises(DrmimeError, match="damaged"):
        to_array(open_image(path))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_implausible_header_is_refused(tmp_path, suffix, compressed):
    path = write_volume(tmp_path / f"a{suffix}", compressed=compressed)
    path.write_bytes(path.read_bytes().replace(b"16 12 5", b"90000 90000 900"))
    with pytest.raises(DrmimeError, match="cannot contain the 90000 x 90000"):
        open_image(path)


def test_stem_excludes_a_two_part_suffix():
    names = ["a.b.NII.gz", "a.b.png", "a.b.unknown", "a.ome.tif"]
    assert [get_image_stem(Path(name)) for name in names] == ["a.b", "a.b", "a.b", "a.ome"]
