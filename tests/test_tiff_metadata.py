"""Metadata of TIFF dialects, on generated files."""

import logging

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from click.testing import CliRunner
from drmime_cli.main import main
from known_transforms import make_transform, texture

from drmime import DrmimeError
from drmime.io import image as image_module
from drmime.io.arrays import to_array
from drmime.io.image import OverlappingTilesError
from drmime.io.opening import open_image, open_image_at_plane
from drmime.io.tiff import open_tiff
from drmime.io.writing import write_image

RGB = texture((64, 96, 3))
GREY = RGB[..., 0].copy()
STACK = np.stack([GREY, ~GREY, GREY // 2, GREY // 3])


def make_ome_image(index, attributes, children):
    return (
        f'<Image ID="Image:{index}"><Pixels ID="Pixels:{index}" DimensionOrder="XYCZT" Type="uint8" SizeX="96" '
        f'SizeY="64" SizeT="1" {attributes}>{children}</Pixels></Image>'
    )


@pytest.mark.parametrize("split", ["channels", "images"])
def test_each_file_of_a_data_set_gives_its_own_planes(tmp_path, split):
    paths = [tmp_path / f"round{index}.ome.tif" for index in range(2)]
    channels = [f'<Channel ID="Channel:{index}" Name="stain{index}"/>' for index in range(2)]
    data = [
        f'<TiffData FirstC="{index * (split == "channels")}" FirstZ="{z}" IFD="{z}" PlaneCount="1">'
        f'<UUID FileName="{path.name}">urn:uuid:{index}</UUID></TiffData>'
        for index, path in enumerate(paths)
        for z in range(2)
    ]
    images = make_ome_image(0, 'SizeC="2" SizeZ="2"', "".join(channels + data))
    if split == "images":
        children = [channels[index] + data[2 * index] + data[2 * index + 1] for index in range(2)]
        images = "".join(make_ome_image(index, 'SizeC="1" SizeZ="2"', children[index]) for index in range(2))
    for index, path in enumerate(paths):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}">{images}</OME>'
        tifffile.imwrite(path, STACK[2 * index : 2 * index + 2], description=xml, metadata=None, ome=False)
    for index, path in enumerate(paths):
        image = open_image(path)
        assert (image.axes, image.metadata.channel_names) == ("Z", (f"stain{index}",))
        assert np.array_equal(to_array(image), STACK[2 * index : 2 * index + 2])
        assert image.companions == (paths[1 - index],)


def write_binary_only_data_set(directory, metadata_name):
    """Write two single-channel Z stacks whose OME-XML is in `metadata_name`, and return their paths."""
    paths = [directory / f"round{index}.ome.tif" for index in range(2)]
    children = "".join(f'<Channel ID="Channel:{index}" Name="\u03b1{index}"/>' for index in range(2)) + "".join(
        f'<TiffData FirstC="{index}" FirstZ="{z}" IFD="{z}">'
        f'<UUID FileName="{path.name}">urn:uuid:{index}</UUID></TiffData>'
        for index, path in enumerate(paths)
        for z in range(2)
    )
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:%d">'
    images = make_ome_image(0, 'SizeC="2" SizeZ="2" PhysicalSizeX="0.5"', children)
    (directory / "set.companion.ome").write_text(f"{start % 9}{images}</OME>", "utf-8")
    for index, path in enumerate(paths):
        body = (
            images if path.name == metadata_name else f'<BinaryOnly MetadataFile="{metadata_name}" UUID="urn:uuid:9"/>'
        )
        xml = f"{start % index}{body}</OME>".encode()
        tifffile.imwrite(path, STACK[2 * index : 2 * index + 2], description=xml, metadata=None, ome=False)
    return paths


@pytest.mark.parametrize("metadata_name", ["set.companion.ome", "round0.ome.tif"])
def test_binary_only_file_gets_external_metadata(tmp_path, metadata_name):
    paths = write_binary_only_data_set(tmp_path, metadata_name)
    image = open_image(paths[1])
    assert (image.axes, image.metadata.channel_names, image.grid.pixel_size) == ("Z", ("\u03b11",), (0.5, 0.5))
    assert np.array_equal(to_array(image), STACK[2:])
    assert set(image.companions) == {paths[0], tmp_path / metadata_name}


def test_foreign_or_missing_metadata_file_is_reported(tmp_path, caplog):
    path, companion = write_binary_only_data_set(tmp_path, "set.companion.ome")[1], tmp_path / "set.companion.ome"
    companion.write_bytes(companion.read_bytes().replace(b"uuid:1", b"uuid:7"))
    with pytest.raises(DrmimeError, match="describes a different data set"):
        open_image(path)
    companion.unlink()
    assert np.array_equal(to_array(open_image(path)), STACK[2:])
    assert "'set.companion.ome' is missing" in caplog.text


def test_each_ome_image_has_its_own_metadata(tmp_path, caplog):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path) as tiff:
        for pixels, size, name in ((STACK[:2], 0.5, "CD3"), (STACK[2:], 0.25, "CD8")):
            tiff.write(pixels, metadata={"axes": "CYX", "PhysicalSizeX": size, "Channel": {"Name": ["DAPI", name]}})
    with caplog.at_level(logging.INFO, "drmime"):
        first = open_image(path)
    assert len(caplog.messages) == 1 and "2 images; reading image 0" in caplog.text
    second, plane = open_image_at_plane(path, "moving", "I=1")
    assert (first.grid.pixel_size, first.metadata.channel_names) == ((0.5, 0.5), ("DAPI", "CD3"))
    assert (second.grid.pixel_size, second.metadata.channel_names, plane) == ((0.25, 0.25), ("DAPI", "CD8"), None)
    assert np.array_equal(to_array(second), STACK[2:])
    arguments = ["register", path, path, "--moving-plane", "I=1", "--model", "translation", "-o", tmp_path / "result"]
    CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert open_image(tmp_path / "result" / "warped.tif").metadata.channel_names == ("DAPI", "CD8")


@pytest.mark.parametrize(
    ("metadata", "options", "expected"),
    [
        ({"unit": "micrometer"}, {}, (0.5, 0.5)),
        ({"unit": "\\u00B5m", "yunit": "Nanometres"}, {}, (0.5, 0.0005)),
        ({"unit": "um"}, {"resolution": (2000, 2000), "resolutionunit": "centimeter"}, (5, 5)),
    ],
)
def test_imagej_length_units(tmp_path, metadata, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", GREY, imagej=True, metadata=metadata, **{"resolution": (2, 2)} | options)
    assert open_image(tmp_path / "a.tif").grid.pixel_size == pytest.approx(expected)


def test_imagej_stack_steps_have_their_own_units(tmp_path):
    metadata = {"axes": "TZYX", "unit": "nm", "zunit": "micron", "spacing": 2, "finterval": 5, "tunit": "min"}
    tifffile.imwrite(tmp_path / "a.tif", STACK.reshape(2, 2, 64, 96), imagej=True, metadata=metadata)
    write_image(open_image(tmp_path / "a.tif"), tmp_path / "b.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        scales, units = tiff.series[0].coord_scales, tiff.series[0].coord_units
    assert (scales["Z"], units["Z"], scales["T"], units["T"]) == (2, "micrometer", 5, "minute")


@pytest.mark.parametrize(("offset", "slope", "dtype"), [(-32768, 1, "int16"), (-3, 0.5, "float32"), (0, 1, "uint16")])
def test_imagej_calibration_is_applied(tmp_path, offset, slope, dtype):
    stored = GREY.astype(np.uint16) * 250
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, metadata={"cf": 0, "c0": offset, "c1": slope})
    pixels = to_array(open_image(tmp_path / "a.tif"))
    assert pixels.dtype == dtype and np.array_equal(pixels, stored * float(slope) + offset)


@pytest.mark.parametrize(
    ("code", "coefficients", "expected"),
    [
        (4, (2, 0.01), (2.0, 2.3236685, 5.4365635, 25.614208)),
        (5, (2, 0.5), (0.0, 7.745967, 20.0, 31.937439)),
        (6, (2, 0.5), (-2000.0, 4.029806, 7.824046, 9.696233)),
        (7, (10, 2, 50, 200), (10.0, 25.688074, 162.0, 192.96556)),
        (8, (20, 2, 1.5, 30), (0.0, 0.0, 99.43662, 2.8553433)),
        (9, (1, 2, -3), (3.1972246, 6.7807436, 10.269458, 12.105919)),
        (10, (10, 2, 50, 200), (0.0, 8.21995, 47.434166, 0.0)),
        (11, (5, 0.01, 3), (8.0, 7.3035398, 4.8393974, 3.3904083)),
        (12, (1, 9, 100, 40), (1.3514955, 1.836632, 9.0, 1.0043902)),
        (13, (5, 0.01, 3), (3.0, 3.69646, 6.1606026, 7.6095915)),
        (21, (), (2.70757, 1.230449, 0.4065402, 0.0)),
    ],
)
def test_nonlinear_calibration_gives_the_values_of_imagej(tmp_path, code, coefficients, expected):
    """`expected` is from `Calibration.getCValue` of ImageJ 1.53t."""
    metadata = {"cf": code} | {f"c{index}": value for index, value in enumerate(coefficients)}
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 15, 100, 255]], np.uint8), imagej=True, metadata=metadata)
    assert open_image(tmp_path / "a.tif").read().ravel() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Jane_Doe.tif", "Cy5.5"] * 2, ("", "Cy5.5")),
        (["Jane.czi - C=0", "C:\\Jane\\a"] * 2, ("", "")),
        (["Jane_z0", "Ki67/MIB1", "Jane_z1", "Ki67/MIB1"], ("", "Ki67/MIB1")),
        (["Jane_Doe_DAPI", "Jane_Doe_CD3_AF488"] * 2, ("DAPI", "CD3_AF488")),
        (["Jane Doe"] * 4, ("", "")),
        (["Jane Doe\nsource = /data/Jane Doe.nd2", "CD3"] * 2, ("", "CD3")),
        (["Alexa 488", "Alexa 594"] * 2, ("Alexa 488", "Alexa 594")),
    ],
)
def test_imagej_file_names_are_not_channel_names(tmp_path, labels, expected):
    metadata = {"axes": "ZCYX", "Labels": labels}
    tifffile.imwrite(tmp_path / "a.tif", STACK.reshape(2, 2, 64, 96), imagej=True, metadata=metadata)
    assert open_image(tmp_path / "a.tif").metadata.channel_names == expected


def test_imagej_colour_table_is_written(tmp_path):
    colormap = np.outer([0, 1, 0], np.arange(256) * 257).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", GREY, imagej=True, colormap=colormap)
    make_transform((96, 64), (96, 64)).warp_file(tmp_path / "a.tif", tmp_path / "b.tif")
    with PIL.Image.open(tmp_path / "b.tif") as written:
        assert np.array_equal(written.convert("RGB"), GREY[..., np.newaxis] * [0, 1, 0])


def test_philips_slide_with_absent_tiles(tmp_path):
    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">"{mm}" "{mm}"'
        "</Attribute></DataObject>"
        for mm in (0.00025, 0.0005)
    )
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport"><Array>{levels}</Array></DataObject>'
    options = {"tile": (32, 32), "compression": "zlib", "software": "Philips DP v1.0", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        tiles = iter([RGB[:32, :32], *[None] * 5])
        tiff.write(tiles, shape=RGB.shape, dtype=RGB.dtype, description=xml, **options)
        tiff.write(RGB[::2, ::2], **options)
    image, expected = open_image(tmp_path / "a.tiff"), np.zeros((64, 96), bool)
    expected[:32, :32] = True
    assert image.grid.pixel_size == pytest.approx((0.25, 0.25)) and image.levels[1].read_valid is None
    assert np.array_equal(image.read(), np.where(expected[..., np.newaxis], RGB, 255))
    assert np.array_equal(image.levels[0].read_valid(0, (5, 7, 90, 60)), expected[7:60, 5:90])


def test_ventana_slide_needs_stitching_only_if_tiles_overlap(tmp_path):
    for overlap in (0, 8):
        xmps = b'<iScan ScanRes="0.25"/>', b'<EncodeInfo><TileJointInfo OverlapX="%d"/></EncodeInfo>' % overlap
        with tifffile.TiffWriter(tmp_path / f"{overlap}.bif") as tiff:
            for pixels, description, xmp in zip((RGB[:9], RGB), ("Label_Image", "level=0 mag=40"), xmps, strict=True):
                options = {"software": "ScanOutputManager", "extratags": [(700, "B", len(xmp), xmp, False)]}
                tiff.write(pixels, description=description, metadata=None, **options)
    assert open_image(tmp_path / "0.bif").size == (96, 64)
    with pytest.raises(OverlappingTilesError):
        open_tiff(tmp_path / "8.bif")


@pytest.mark.parametrize(("compression", "mode"), [(33003, "YCbCr"), (33005, "RGB")])
def test_aperio_jpeg_2000_is_read_as_rgb(tmp_path, compression, mode):
    stored = np.asarray(PIL.Image.fromarray(RGB).convert(mode))
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=False)
    options = {"tile": (64, 96), "compression": compression, "photometric": "rgb", "metadata": None}
    tifffile.imwrite(tmp_path / "a.svs", iter([tile]), shape=RGB.shape, dtype=RGB.dtype, **options)
    assert np.abs(open_image(tmp_path / "a.svs").read().astype(int) - RGB).max() <= 3


@pytest.mark.parametrize("large_pixels", [0, 10**9])
@pytest.mark.parametrize("nodata", ["-9999", "0"])
def test_geotiff_tags_and_nodata_round_trip(tmp_path, monkeypatch, large_pixels, nodata):
    monkeypatch.setattr(image_module, "LARGE_PIXELS", large_pixels)
    tags = {
        33550: ("d", (30.0, 30.0, 0.0)),
        33922: ("d", (0.0, 0.0, 0.0, 5e5, 4e6, 0.0)),
        34735: ("H", (1, 1, 0, 1, 3072, 0, 1, 32633)),
        34737: ("s", "WGS 84|"),
        42113: ("s", nodata),
    }
    pixels = np.where(texture((40, 600)) > 125, np.float32(nodata), np.float32(7))
    extratags = [(code, tag_type, len(value), value, False) for code, (tag_type, value) in tags.items()]
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=extratags)
    image = open_image(tmp_path / "a.tif")
    assert image.metadata.nodata == float(nodata)
    write_image(image, tmp_path / "b.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        assert [tiff.pages.first.tags.valueof(code) for code in tags] == [value for _, value in tags.values()]
        assert set(np.unique(tiff.series[0].levels[-1].asarray())) == {float(nodata), 7}


def test_a_batch_logs_only_the_image_that_it_reads(tmp_path, caplog):
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as tiff:
        for size in (0.5, 0.25):
            tiff.write(GREY, metadata={"axes": "YX", "PhysicalSizeX": size})
    tifffile.imwrite(tmp_path / "one.tif", GREY)
    caplog.set_level(logging.INFO, "drmime")
    (tmp_path / "pairs.csv").write_text("fixed,moving\none.tif,two.ome.tif\n")
    arguments = ["batch", tmp_path / "pairs.csv", "--moving-plane", "I=1", "--no-images", "-o", tmp_path / "results"]
    for _ in range(2):  # The second run compares the inputs with the first run's record.
        CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert "reading image 1" in caplog.text and "reading image 0" not in caplog.text
