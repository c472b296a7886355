import errno
import os
import shutil
from types import SimpleNamespace

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from commands import small_files
from known_transforms import make_transform, similarity, texture

from drmime import DrmimeError
from drmime.io import image as image_module
from drmime.io.atomic import atomic_path, check_output

SIZE = (60, 40)
RGB = texture((40, 60, 3))
GREY = RGB[..., 0].copy()
IDENTITY = make_transform(SIZE, SIZE)
PROFILE = imagecodecs.cms_profile("srgb")


@pytest.fixture(params=["ordinary", "large"])
def output_path(request, tmp_path, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(image_module, "LARGE_PIXELS", 0)
    return tmp_path / "out.tif"


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("sample_count", [1, 2, 3, 5])
def test_type_and_channels_are_kept(output_path, dtype, sample_count):
    pixels = (texture((40, 60, sample_count)) // 2 - 60).astype(dtype).squeeze()
    IDENTITY.warp_file(pixels, output_path)
    written = tifffile.imread(output_path)
    assert written.dtype == dtype and np.array_equal(written, pixels)


@pytest.mark.parametrize("axes", ["CYX", "ZYX", "TCZYX", "ZCYX", "ZYXS"])
@pytest.mark.parametrize("dialect", [{"ome": True}, {}])
def test_all_planes_are_warped(tmp_path, output_path, axes, dialect):
    shape = [{"T": 2, "Z": 5, "C": 2, "Y": 40, "X": 60, "S": 3}[axis] for axis in axes]
    stack = np.random.default_rng(0).integers(1, 999, shape, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": axes}, **dialect)
    make_transform((50, 40), SIZE, similarity(shift=(7, 0))).warp_file(tmp_path / "a.tif", output_path)
    with tifffile.TiffFile(output_path) as tiff:
        assert tiff.series[0].axes == axes
        assert np.array_equal(tiff.asarray(), stack.take(range(7, 57), axes.index("X")))


def test_names_come_from_moving_and_the_grid_from_fixed(tmp_path, output_path):
    names = ["DAPI", 'a<b>&"c" &amp; µ']
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "Name": "Jane Doe"}
    tifffile.imwrite(tmp_path / "f.tif", GREY[:30], ome=True, metadata=metadata, extratags=[(274, "H", 1, 6, False)])
    metadata |= {"PhysicalSizeX": 2, "axes": "CYX", "Channel": {"Name": ["DAPI", "NAME"], "Color": [65535, -16776961]}}
    tifffile.imwrite(tmp_path / "m.tif", np.stack([GREY, GREY]), ome=True, metadata=metadata)
    xml = tifffile.tiffcomment(tmp_path / "m.tif").replace("NAME", "a&lt;b>&amp;&quot;c&quot; &amp;amp; µ")
    tifffile.tiffcomment(tmp_path / "m.tif", xml.encode())
    make_transform(tmp_path / "f.tif", SIZE).warp_file(tmp_path / "m.tif", output_path)
    with tifffile.TiffFile(output_path) as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert tiff.pages.first.tags.valueof("Orientation") == 6
    assert [pixels[key] for key in ("SizeX", "SizeY", "PhysicalSizeX", "PhysicalSizeY")] == [60, 30, 0.5, 0.25]
    assert [(channel["Name"], channel["Color"]) for channel in pixels["Channel"]] == [
        (names[0], 65535),
        (names[1], -16776961),
    ]
    assert b"Jane" not in output_path.read_bytes() and tmp_path.name.encode() not in output_path.read_bytes()


def test_imagej_names_colours_and_spacing_are_kept(tmp_path, output_path):
    green = np.zeros((3, 256), np.uint8)
    green[1] = np.arange(256)
    metadata = {"axes": "ZCYX", "Labels": ["GFP", "bell\a"] * 2, "LUTs": [green] * 2, "unit": "um", "spacing": 1.5}
    tifffile.imwrite(tmp_path / "a.tif", np.broadcast_to(GREY, (2, 2, 40, 60)), imagej=True, metadata=metadata)
    IDENTITY.warp_file(tmp_path / "a.tif", output_path)
    pixels = tifffile.xml2dict(tifffile.tiffcomment(output_path))["OME"]["Image"]["Pixels"]
    assert [channel["Name"] for channel in pixels["Channel"]] == ["GFP", "bell\ufffd"]
    assert (pixels["Channel"][0]["Color"], pixels["PhysicalSizeZ"]) == (0x00FF00FF, 1.5)


def test_slide_output_omits_the_label_and_keeps_its_profile(tmp_path, output_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        description = "Aperio Image Library\n60x40|Patient = Jane Doe"
        tiff.write(RGB, tile=(16, 16), description=description, iccprofile=PROFILE, metadata=None)
        tiff.write(RGB[::2, ::2], description=description, metadata=None)
        tiff.write(RGB[:9, :9], description="Aperio Image Library\nlabel 9x9", subfiletype=1, metadata=None)
    IDENTITY.warp_file(tmp_path / "a.svs", output_path)
    with tifffile.TiffFile(output_path) as tiff:
        assert len(tiff.pages) == 1 and tiff.pages.first.iccprofile == PROFILE
    assert b"Jane" not in output_path.read_bytes()


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_pillow_reads_the_same_pixels(tmp_path, mode, suffix):
    pillow_image = PIL.Image.fromarray(GREY if mode == "I;16" else RGB).convert(mode)
    pillow_image.save(tmp_path / "a.png", icc_profile=PROFILE)
    IDENTITY.warp_file(tmp_path / "a.png", tmp_path / f"out{suffix}")
    with PIL.Image.open(tmp_path / f"out{suffix}") as written:
        assert written.mode == mode and written.info["icc_profile"] == PROFILE
        assert np.array_equal(written.convert("RGBA"), pillow_image.convert("RGBA"))


def test_fax_scan_stays_bilevel(tmp_path, output_path):
    PIL.Image.fromarray(GREY > 120).save(tmp_path / "a.tif", compression="group4")
    IDENTITY.warp_file(tmp_path / "a.tif", output_path)
    with PIL.Image.open(output_path) as written:
        assert written.mode == "1" and np.array_equal(written, GREY > 120)


def test_palette_is_not_blended_and_alpha_is_transparent_outside(tmp_path, output_path):
    transform = make_transform(SIZE, SIZE, similarity(10, shift=(9.5, 0)))
    indices = np.random.default_rng(0).choice(np.array([0, 7, 200], np.uint8), (40, 60))
    colormap = np.random.default_rng(0).integers(0, 65535, (3, 256), np.uint16)
    tifffile.imwrite(tmp_path / "palette.tif", indices, colormap=colormap)
    transform.warp_file(tmp_path / "palette.tif", output_path)
    with tifffile.TiffFile(output_path) as tiff:
        assert np.unique(tiff.asarray()).tolist() == [0, 7, 200]
        assert np.array_equal(tiff.pages.first.colormap, colormap)
    PIL.Image.fromarray(RGB).convert("RGBA").save(tmp_path / "alpha.png")
    transform.warp_file(tmp_path / "alpha.png", output_path, valid_path=tmp_path / "valid.tif")
    valid = tifffile.imread(tmp_path / "valid.tif")
    assert 0 < valid.mean() < 255 and np.array_equal(tifffile.imread(output_path)[..., 3], valid)


@pytest.mark.parametrize("labels", [False, True])
def test_large_output_is_a_tiled_pyramid_equal_to_the_warp(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(image_module, "LARGE_PIXELS", 1_000_000)
    stack = np.stack([texture((700, 2300), seed=seed) // 50 * 50 for seed in (0, 1)])
    tifffile.imwrite(tmp_path / "a.tif", stack, tile=(256, 256), compression="zlib", metadata={"axes": "CYX"})
    transform = make_transform((2200, 601), (2300, 700), similarity(2, shift=(20, 10)), bend=3)
    options = {"interpolation": None if labels else "linear"}
    transform.warp_file(tmp_path / "a.tif", tmp_path / "out.tif", labels, **options)
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert tiff.is_ome and tiff.pages.first.is_tiled
        levels = [level.asarray() for level in tiff.series[0].levels]
    assert [level.shape for level in levels] == [(2, 601, 2200), (2, 301, 1100), (2, 151, 550), (2, 76, 275)]
    assert np.array_equal(levels[0], transform.warp(stack, labels, **options))
    if labels:
        assert set(np.unique(levels[-1])) <= set(np.unique(stack))
    else:
        expected = levels[0][:, :600].reshape(2, 150, 4, 550, 4).mean(axis=(2, 4))
        assert np.abs(levels[2][:, :150] - expected).max() <= 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "out.tif"]


def test_jpeg_only_on_request(tmp_path, output_path):
    IDENTITY.warp_file(RGB, output_path, jpeg=True)
    IDENTITY.warp_file(RGB, tmp_path / "out.jpg")
    with tifffile.TiffFile(output_path) as tiff:
        assert tiff.pages.first.compression == tifffile.COMPRESSION.JPEG
    for path in (output_path, tmp_path / "out.jpg"):
        assert 0 < np.abs(imagecodecs.imread(path).astype(int) - RGB).mean() < 6


@pytest.mark.parametrize(
    ("pixels", "name", "options"),
    [
        (GREY.astype(np.uint16), "a.jpg", {}),
        (GREY, "a.jpg", {"labels": True}),
        (GREY.astype(np.float32), "a.png", {}),
        (texture((40, 60, 4)), "a.png", {}),
        (GREY.astype(np.int16), "a.tif", {"jpeg": True}),
        (RGB > 99, "a.tif", {}),
        (GREY, "a.bmp", {}),
    ],
)
def test_format_that_cannot_represent_the_image_is_refused(tmp_path, pixels, name, options):
    with pytest.raises(DrmimeError, match=rf"{name}.*" + ("omit `jpeg=`" if "jpeg" in options else r"\.tif")):
        IDENTITY.warp_file(pixels, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=5_000_000))
    with pytest.raises(DrmimeError, match="needs up to 13 MB, but the disk has 5 MB free"):
        make_transform((2000, 2000), SIZE).warp_file(RGB, tmp_path / "new" / "a.tif")
    assert not list(tmp_path.iterdir())


def test_required_space_is_rounded_up(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=4096))
    with pytest.raises(DrmimeError, match="needs up to 1 MB, but the disk has 0 MB free"):
        IDENTITY.warp_file(RGB, tmp_path / "a.tif")


@pytest.mark.parametrize("dtype", ["uint8", "bool"])
def test_write_failure_in_a_tiff_reports_the_cause(tmp_path, dtype):
    transform, pixels = make_transform((600, 600), SIZE), GREY.astype(dtype)
    transform.warp(pixels)  # Compiling writes files too.
    with small_files(20_000), pytest.raises(DrmimeError, match=os.strerror(errno.EFBIG)):
        transform.warp_file(pixels, tmp_path / "a.tif")


def test_a_link_is_written_through_and_never_replaced(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    IDENTITY.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "a").is_file()

    descriptors = os.pipe()
    (tmp_path / "pipe").symlink_to(f"/dev/fd/{descriptors[1]}")
    for write in (check_output, IDENTITY.save):
        with pytest.raises(DrmimeError, match="pipe: is a directory or a device"):
            write(tmp_path / "pipe")
    for descriptor in descriptors:
        os.close(descriptor)


def test_failed_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "a").write_text("earlier")
    with pytest.raises(DrmimeError, match="a: cannot be written: No space"), atomic_path(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_outputs_are_checked(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    check_output(tmp_path / "a", overwrite=True)
    check_output(tmp_path / "new" / "b")
    assert not (tmp_path / "new").exists()
    for path, options, message in (
        (tmp_path / "a", {}, "already exists"),
        (tmp_path / "a", {"overwrite": True, "inputs": [None, tmp_path / "link"]}, "is an input"),
        (tmp_path / "new" / ".." / "a", {"overwrite": True, "inputs": [tmp_path / "a"]}, "is an input"),
        (tmp_path, {"overwrite": True}, "is a directory"),
        (tmp_path / "a" / "b", {}, "cannot be written"),
    ):
        with pytest.raises(DrmimeError, match=message):
            check_output(path, **options)
