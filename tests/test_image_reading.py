import os
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from known_transforms import texture

from drmime import DrmimeError
from drmime.io import raw
from drmime.io.arrays import to_array
from drmime.io.opening import open_image
from drmime.io.reduction import read_reduced
from drmime.preprocessing.inputs import open_pair

RGB = texture((70, 90, 3))
GREY = RGB[..., 0].copy()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(["uint8", "int16", "uint32", "float32", "float64"]),
    compression=st.sampled_from([None, "zlib", "lzw", "packbits", "zstd"]),
    layout=st.sampled_from([{}, {"tile": (16, 32)}, {"rowsperstrip": 7}]),
    planar=st.booleans(),
    byteorder=st.sampled_from("<>"),
    bigtiff=st.booleans(),
    box=st.tuples(st.integers(0, 44), st.integers(0, 34), st.integers(45, 90), st.integers(35, 70)),
)
def test_any_region_of_any_tiff_layout(tmp_path_factory, dtype, compression, layout, planar, byteorder, bigtiff, box):
    path, pixels = tmp_path_factory.mktemp("tiff") / "a.tif", RGB.astype(dtype)
    options = {"planarconfig": "separate" if planar else "contig", "byteorder": byteorder, "bigtiff": bigtiff, **layout}
    stored = np.moveaxis(pixels, 2, 0) if planar else pixels
    tifffile.imwrite(path, stored, photometric="rgb", compression=compression, **options)
    region = open_image(path).read(box)
    assert region.dtype == dtype
    assert np.array_equal(region, pixels[box[1] : box[3], box[0] : box[2]])


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_large_untiled_image_is_unpacked_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr(raw, "MAX_HELD_BYTES", 1000)
    PIL.Image.fromarray(RGB).save(tmp_path / name, compression="tiff_lzw", strip_size=2000)
    image = open_image(tmp_path / name)
    assert np.array_equal(image.read((5, 3, 60, 69)), RGB[3:69, 5:60])
    (tmp_path / name).unlink()
    assert np.array_equal(image.read(), RGB)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True, "compression": "zlib"}, {}]
)
def test_hyperstack(tmp_path, options):
    stack = np.random.default_rng(0).integers(0, 999, (2, 5, 3, 20, 30), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack", metadata={"axes": "TZCYX"}, **options)
    image = open_image(tmp_path / "a.tif")
    assert (image.axes, image.counts) == ("TZC", (2, 5, 3))
    assert np.array_equal(to_array(image), stack)


@pytest.mark.parametrize("metadata", [{}, {"axes": "YXC"}])
def test_many_channels_saved_last(tmp_path, metadata):
    pixels = texture((40, 50, 6))
    tifffile.imwrite(tmp_path / "a.tif", pixels, metadata=metadata)
    assert np.array_equal(open_pair(tmp_path / "a.tif", GREY).fixed.overview(64).pixels, pixels)


def test_frames_saved_separately_are_a_stack(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for frame in (GREY, ~GREY, GREY // 2):
            tiff.write(frame)
    assert np.array_equal(to_array(open_image(tmp_path / "a.tif")), [GREY, ~GREY, GREY // 2])


@pytest.mark.parametrize(("axes", "layout"), [("CYX", "separate"), ("YXC", "contig")])
def test_four_channels_stored_as_rgba_are_still_channels(tmp_path, axes, layout):
    pixels = texture((40, 50, 4))
    stored = np.moveaxis(pixels, 2, axes.index("C"))
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=layout, metadata={"axes": axes})
    region = open_pair(tmp_path / "a.tif", GREY).fixed.overview(64)
    assert region.mask is None and np.array_equal(region.pixels, pixels)


@pytest.mark.parametrize("sample_count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_keeps_every_bit(tmp_path, sample_count, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (20, 30, sample_count), dtype)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    image = open_image(tmp_path / "a.png")
    assert image.dtype == dtype and np.array_equal(image.read(), pixels)
    assert image.metadata.alpha == {2: 1, 4: 3}.get(sample_count)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_at_every_size(tmp_path, mode, progressive):
    PIL.Image.fromarray(RGB).convert(mode).save(tmp_path / "a.jpg", progressive=progressive)
    image = open_image(tmp_path / "a.jpg")
    with PIL.Image.open(tmp_path / "a.jpg") as expected:
        assert np.abs(to_array(image).astype(int) - np.asarray(expected)).max() <= 1
    assert [level.read(0, level.box).shape[:2] for level in image.levels] == [(70, 90), (35, 45), (18, 23), (9, 12)]


def test_lossless_jpeg_has_one_level(tmp_path):
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(GREY, lossless=True))
    assert np.array_equal(open_pair(tmp_path / "a.jpg", GREY).fixed.overview(20).pixels[..., 0], GREY)


def test_jpeg_size_is_not_that_of_an_embedded_thumbnail(tmp_path):
    PIL.Image.fromarray(RGB).save(tmp_path / "a.jpg", comment=imagecodecs.jpeg8_encode(GREY[:8, :8]))
    assert open_image(tmp_path / "a.jpg").size == (90, 70)


_GLOBAL_STATE_SCRIPT = """
import types, numpy as np, PIL.Image, PIL.ImageFile, PIL.PngImagePlugin
from numpy._core.multiarray import _get_madvise_hugepage, get_handler_name

class ReadOnlyModule(types.ModuleType):
    def __setattr__(self, name, value):
        assert not name.isupper(), name
        super().__setattr__(name, value)

def get_state():
    settings = np.geterr(), np.get_printoptions(), np.getbufsize(), _get_madvise_hugepage(), get_handler_name()
    return settings, np.random.get_state()[1].tolist(), PIL.Image.core.get_block_size(), PIL.Image.core.get_blocks_max()

PIL.Image.MAX_IMAGE_PIXELS = 100
for module in (PIL.Image, PIL.ImageFile, PIL.PngImagePlugin):
    module.__class__ = ReadOnlyModule
expected = get_state()

import drmime
transform = drmime.register("a.jpg", "a.png", {"model": "translation"}).transform
for suffix in (".jpg", ".png", ".tif"):
    transform.warp_file("a.jpg", "out" + suffix)
    transform.warp("out" + suffix)
assert get_state() == expected
"""


def test_process_wide_state_of_numpy_and_pillow_is_never_changed(tmp_path):
    PIL.Image.fromarray(RGB).save(tmp_path / "a.jpg")
    PIL.Image.fromarray(RGB).quantize(200).save(tmp_path / "a.png")
    subprocess.run([sys.executable, "-W", "error", "-c", _GLOBAL_STATE_SCRIPT], cwd=tmp_path, check=True, timeout=300)


def test_jpeg_of_200_megapixels_opens(tmp_path):
    pixels = np.zeros((12_500, 16_000), np.uint8)
    pixels[8000:8800, 4000:4800] = 200
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(pixels))
    region = open_pair(tmp_path / "a.jpg", GREY).fixed.overview(1024)
    assert region.step == (8, 8)
    assert np.array_equal(region.pixels[:1562, :, 0] > 100, pixels[4::8, 4::8] > 100)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (300, 300)}, None),
        ({"resolution": (20_000, 10_000), "resolutionunit": "centimeter"}, (0.5, 1.0)),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, (0.25, 0.25)),
        ({"imagej": True, "resolution": (72, 72), "metadata": {"unit": "inch"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 325, "PhysicalSizeXUnit": "nm"}}, (0.325, 0.325)),
        ({"description": "Aperio Image Library v1\n90x70|MPP = 0.4990", "metadata": None}, (0.499, 0.499)),
    ],
)
def test_print_density_is_not_a_pixel_size(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", GREY, **options)
    assert open_image(tmp_path / "a.tif").grid.pixel_size == (expected and pytest.approx(expected))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mrxs", imagecodecs.jpeg8_encode(RGB), "only a thumbnail"),
        ("a.VSI", b"II*\0", "VSI.*bfconvert"),
        ("a.tif", b"hello", "not a TIFF, PNG or JPEG"),
        ("a.tif", b"", "empty"),
        ("a.tif", None, "No such file"),
    ],
    ids=["mrxs", "vsi", "text", "empty", "missing"],
)
def test_unsupported_format_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DrmimeError, match=f"{name}.*{message}"):
        open_image(tmp_path / name)


STACK = np.stack([GREY] * 5)
WRITERS = {
    "plain.tif": lambda path: tifffile.imwrite(path, RGB),
    "tiled.tif": lambda path: tifffile.imwrite(path, RGB, tile=(16, 16), compression="zlib"),
    "pages.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib", metadata=None),
    "imagej.tif": lambda path: tifffile.imwrite(path, STACK, imagej=True),
    "stack.ome.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib", metadata={"axes": "ZYX"}),
    "a.png": lambda path: PIL.Image.fromarray(RGB).save(path),
    "a.jpg": lambda path: PIL.Image.fromarray(RGB).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_refused_on_opening(tmp_path, name):
    WRITERS[name](tmp_path / name)
    file_bytes = (tmp_path / name).read_bytes()
    for length in np.linspace(1, 0.9 * len(file_bytes), 25, dtype=int):
        (tmp_path / name).write_bytes(file_bytes[:length])
        with pytest.raises(DrmimeError, match=name):
            open_image(tmp_path / name)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(list(WRITERS)), damage=st.dictionaries(st.integers(4, 400), st.integers(0, 255), max_size=3)
)
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_pixels_or_one_line(tmp_path_factory, name, damage):
    path = tmp_path_factory.mktemp("damaged") / name
    WRITERS[name](path)
    data = np.fromfile(path, np.uint8)
    data[list(damage)] = list(damage.values())
    data.tofile(path)
    try:
        image = open_image(path)
        assert image.read().shape == (*image.size[::-1], image.sample_count)
    except DrmimeError as error:
        assert name in str(error) and "\n" not in str(error)


def _write_oversized_tiff(path, side, **options):
    tifffile.imwrite(path, GREY, metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in {"ImageWidth", "ImageLength", "RowsPerStrip"} & {tag.name for tag in tiff.pages.first.tags}:
            tiff.pages.first.tags[tag].overwrite(side, dtype="I")


def _write_oversized_png(path):
    data = bytearray(imagecodecs.png_encode(GREY))
    data[16:24] = struct.pack(">II", 90_000, 90_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def _write_oversized_jpeg(path):
    data = bytearray(imagecodecs.jpeg8_encode(GREY))
    frame_offset = data.index(b"\xff\xc0")
    data[frame_offset + 5 : frame_offset + 9] = struct.pack(">HH", 65_000, 65_000)
    path.write_bytes(data)


def _write_oversized_ome(path):
    tifffile.imwrite(path, GREY, ome=True)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="1"', 'SizeZ="2000000000"').encode())


@pytest.mark.parametrize(
    "write",
    [
        lambda path: _write_oversized_tiff(path, 2**31),
        lambda path: _write_oversized_tiff(path, 10_000),
        lambda path: _write_oversized_tiff(path, 200_000, compression="zlib"),
        lambda path: _write_oversized_tiff(path, 200_000, compression="zlib", tile=(16, 16)),
        _write_oversized_png,
        _write_oversized_jpeg,
        _write_oversized_ome,
    ],
)
def test_oversized_header_is_refused_without_allocating(tmp_path, write):
    write(tmp_path / "image")
    tracemalloc.start()
    with pytest.raises(DrmimeError, match="claims"):
        open_image(tmp_path / "image")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@settings(max_examples=40, deadline=None, derandomize=True)
@given(rows=st.integers(1, 30), columns=st.integers(1, 30), factor=st.integers(1, 9), missing=st.booleans())
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_reduction_is_the_mean_of_each_box(rows, columns, factor, missing):
    pixels = np.random.default_rng(0).random((rows, columns, 2))
    pixels[pixels < 0.3 * missing] = np.nan
    expected = [
        [np.nanmean(pixels[y : y + factor, x : x + factor], axis=(0, 1)) for x in range(0, columns, factor)]
        for y in range(0, rows, factor)
    ]
    np.testing.assert_allclose(
        read_reduced(open_image(pixels, size=(columns, rows)).read, (0, 0, columns, rows), factor), expected
    )


@pytest.mark.skipif("DRMIME_DATA" not in os.environ, reason="needs DRMIME_DATA")
def test_real_files_read_as_tifffile_reads_them():
    paths = [path for path in Path(os.environ["DRMIME_DATA"], "files").iterdir() if path.suffix[:4] in (".tif", ".svs")]
    assert paths
    for path in paths:
        with tifffile.TiffFile(path) as tiff:
            expected = np.moveaxis(tiff.asarray(), 0, 2) if tiff.series[0].axes == "SYX" else tiff.asarray()
        assert np.array_equal(to_array(open_image(path)), expected), path.name
