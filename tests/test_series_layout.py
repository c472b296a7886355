"""How the images of a series are named, and combined into one file."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from drmime import DrmimeError
from drmime.backends import select_backend
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Mapping, make_translation
from drmime.io.arrays import to_array
from drmime.io.opening import open_image
from drmime.series.inputs import make_unique, open_series
from drmime.series.layout import plan_layout
from drmime.series.resampling import AlignedSeries, crop_series
from drmime.transforms.series import ImageAlignment, ImageInfo, Series, find_image_index
from drmime.transforms.series_serialization import decode_alignment, encode_alignment
from drmime.transforms.verdict import Verdict

RGB = np.random.default_rng(0).integers(0, 256, (24, 30, 3), np.uint8)
GREY = RGB[..., 1]


def open_images(sources, kind, **options):
    return open_series(sources, kind, **{"channel": None, "mask": None, "plane": None, "axes": None} | options)


def create_series(matrices, size):
    images = [ImageInfo(str(index), ImageGrid(size), []) for index in range(len(matrices))]
    alignments = [ImageAlignment(Mapping(matrix), Verdict.OK, "", 1) for matrix in matrices]
    return Series("movie", images, alignments, ImageGrid(size), None, {}, "cpu", 0)


def combine_unmoved(sources, kind, **options):
    images = open_images(sources, kind, **options)
    series = create_series([np.eye(3)] * len(images), images[0].size)
    aligned = AlignedSeries(series, images, {}, select_backend("cpu"), lambda index: None)
    return aligned.create_image(plan_layout(images, kind))


def test_grey_and_palette_sections_join_rgb_ones(tmp_path):
    indexed = Image.fromarray(RGB).quantize(16)
    indexed.save(tmp_path / "indexed.png")
    image = combine_unmoved([RGB, GREY, tmp_path / "indexed.png"], "sections")
    assert (image.axes, image.metadata.colour) == ("Z", "rgb")
    assert np.array_equal(to_array(image), [RGB, np.dstack([GREY] * 3), np.asarray(indexed.convert("RGB"))])


def test_sections_with_fewer_channels_are_padded():
    image = combine_unmoved([RGB[..., :2], GREY], "sections")
    assert image.axes == "ZC"
    assert np.array_equal(to_array(image), [[RGB[..., 0], GREY], [GREY, 0 * GREY]])


def test_merged_stains_become_coloured_channels():
    image = combine_unmoved([RGB, RGB[::-1], GREY], "rounds")
    assert image.metadata.channel_names[2:] == (
        "blue (array0)",
        "red (array1)",
        "green (array1)",
        "blue (array1)",
        "array2",
    )
    assert image.metadata.channel_colours[:3] == (-16776961, 16711935, 65535)
    assert np.array_equal(to_array(image), np.moveaxis(np.dstack([RGB, RGB[::-1], GREY]), 2, 0))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("uint8", "uint16", "uint16"), ("int16", "uint16", "int32"), ("uint32", "float32", "float64")],
)
def test_merged_data_type_holds_both_inputs(first, second, expected):
    limits = np.iinfo(first)
    extremes = np.where(GREY > 127, limits.max, limits.min).astype(first)
    pixels = to_array(combine_unmoved([extremes, GREY.astype(second)], "rounds"))
    assert pixels.dtype == expected and np.array_equal(pixels, [extremes, GREY])


def test_types_without_a_lossless_union_are_refused():
    with pytest.raises(DrmimeError, match="holds int64 values"):
        combine_unmoved([GREY.astype(np.int64), GREY.astype(np.float32)], "rounds")


def test_all_planes_follow_the_matched_one():
    volumes = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 24, 30), np.uint8)
    assert open_images(volumes, "movie", axes="CTZYX", plane=2)[1].matched_pages == [6, 18]
    image = combine_unmoved(volumes, "movie", axes="CTZYX", plane=2)
    assert image.axes == "TCZ" and np.array_equal(to_array(image), volumes.swapaxes(0, 1))


def test_movie_in_several_files_is_concatenated(tmp_path, caplog):
    paths = [tmp_path / "t10.tif", tmp_path / "t2.tif"]
    for path in paths:
        tifffile.imwrite(path, np.array([GREY, GREY]), imagej=True, metadata={"axes": "TYX"})
    with caplog.at_level(logging.WARNING, "drmime"):
        assert [image.name for image in open_images(paths, "movie")] == [
            "t10.tif:0",
            "t10.tif:1",
            "t2.tif:0",
            "t2.tif:1",
        ]
    assert "t10.tif comes before t2.tif" in caplog.text


def test_ome_xml_without_tiff_data_names_the_channels(tmp_path):
    xml = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        '<Pixels DimensionOrder="XYZCT" ID="Pixels:0" SizeC="2" SizeT="1" SizeX="30" SizeY="24" SizeZ="1" Type="uint8">'
        '<Channel ID="Channel:0" Name="DAPI"/><Channel ID="Channel:1" Name="FITC"/><MetadataOnly/>'
        "</Pixels></Image></OME>"
    )
    tifffile.imwrite(tmp_path / "round.tif", np.array([GREY, GREY]), description=xml, metadata=None)
    image = open_image(tmp_path / "round.tif")
    assert (image.axes, image.metadata.channel_names) == ("C", ("DAPI", "FITC"))


def test_one_colour_image_is_not_taken_for_a_series():
    with pytest.raises(DrmimeError, match="of one colour image"):
        open_images(RGB, "movie")


@pytest.mark.parametrize(("key", "expected"), [("2.tif", 1), ("some/where/a.ome.tif", 2), ("a", 2), ("0", 0), (1, 1)])
def test_image_is_found_by_name_or_index(key, expected):
    assert find_image_index(["1.tif", "2.tif", "a.ome.tif"], key) == expected


@pytest.mark.parametrize("key", ["1", "x.tif", "x"])
def test_ambiguous_key_is_refused(key):
    with pytest.raises(DrmimeError, match="matches several images"):
        find_image_index(make_unique(["1.tif", "2.tif", "x.tif", "x.tif"]), key)


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.text("a#01", max_size=4), max_size=8))
def test_unique_names_are_distinct_and_keep_their_prefix(names):
    unique = make_unique(names)
    assert len(set(unique)) == len(names) and all(map(str.startswith, unique, names))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(-12, 12), st.floats(-12, 12), st.floats(-3.2, 3.2)), min_size=1, max_size=4))
def test_cropped_frame_lies_inside_every_image(poses):
    centre, matrices = np.array([99.5, 59.5]), []
    for x, y, angle in poses:
        rotation = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
        matrices.append(make_translation(centre + np.array([x, y])) @ rotation @ make_translation(-centre))
    series = crop_series(create_series(matrices, (200, 120)))
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * np.subtract(series.grid.size, 1)
    for index in range(len(series)):
        assert (np.abs(series.get_transform(moving=index).to_moving(corners) - centre) <= centre + 0.5).all()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.floats(-1e6, 1e6))
def test_alignment_is_one_line_that_decodes_exactly(reason, shift):
    alignment = ImageAlignment(Mapping(make_translation((shift, 1))), Verdict.UNRELIABLE, reason, 0.25)
    decoded = decode_alignment(line := encode_alignment(alignment))
    assert line.count(b"\n") == 1 and decoded.mapping.matrix[0, 2] == shift
    assert replace(decoded, mapping=None) == replace(alignment, mapping=None)
