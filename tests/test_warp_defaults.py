"""What warping infers about labels, fill, missing data and axes, and that it never invents a value."""

from dataclasses import replace

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from known_transforms import make_transform, pixel_grid, similarity, texture
from scipy import ndimage
from scipy.spatial import KDTree

import drmime
from drmime import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.image import get_box_slices
from drmime.io.opening import open_image
from drmime.preprocessing.inputs import open_pair
from drmime.resampling import warp
from drmime.resampling.geometry import plan_geometry

SHAPE, SIZE = (140, 170), (170, 140)
SHIFTED = make_transform(SIZE, SIZE, similarity(shift=(6.4, 3.3)))
OUTSIDE = np.s_[-1, -1]
GREY = texture(SHAPE)


def make_cells(area, seed=0):
    """Touching cells of about `area` pixels, numbered from 1 in raster order."""
    centres = np.random.default_rng(seed).random((round(GREY.size / area), 2)) * SIZE
    return 1 + KDTree(centres[np.argsort(centres[:, 1])]).query(pixel_grid(SIZE))[1].astype(np.uint16)


def make_centroids(density, seed=0):
    present = np.random.default_rng(seed).random(SHAPE) < density
    return (present * present.cumsum().reshape(SHAPE)).astype(np.uint16)


def find_outlines(cells):
    return (cells != np.roll(cells, 1, 0)) | (cells != np.roll(cells, 1, 1))


def assign_classes(cells, class_count):
    return np.random.default_rng(0).integers(1, class_count + 1, cells.max() + 1)[cells] * (cells > 0)


ENCODINGS = {
    "touching": lambda cells: cells,
    "separated": lambda cells: cells * ~find_outlines(cells),
    "outlines": lambda cells: cells * find_outlines(cells),
    "negative outlines": lambda cells: np.where(find_outlines(cells), -1, cells.astype(np.int32)),
    "shuffled": lambda cells: np.random.default_rng(0).permutation(70_000)[cells],
    "above 2**53": lambda cells: cells.astype(np.uint64) + 2**60,
    "float": lambda cells: cells.astype(np.float32),
    "normalised": lambda cells: cells / 65535,
    "5 classes": lambda cells: assign_classes(cells, 5).astype(np.uint8),
    "20 spaced classes": lambda cells: 10 * assign_classes(cells, 20).astype(np.uint8),
    "rgb": lambda cells: np.random.default_rng(0).integers(256, size=(cells.max() + 1, 3), dtype=np.uint8)[cells],
}


def assert_copied(labels):
    np.testing.assert_array_equal(SHIFTED.warp(labels), SHIFTED.warp(labels, labels=True))


@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(area=st.sampled_from([2, 4, 8, 20, 60, 400, 4000]), seed=st.integers(0, 99))
def test_cell_masks_get_no_new_value(encoding, area, seed):
    assert_copied(ENCODINGS[encoding](make_cells(area, seed)))


@pytest.mark.parametrize("area", [2, 4, 8, 20, 400])
@pytest.mark.parametrize("class_count", [12, 40, 255])
def test_class_maps_get_no_new_value(area, class_count):
    assert_copied(assign_classes(make_cells(area), class_count).astype(np.uint8))


@pytest.mark.parametrize("density", [0.0001, 0.01, 0.1, 0.25])
def test_centroids_get_no_new_value(density):
    centroids = make_centroids(density)
    for labels in (centroids, assign_classes(centroids, 40), 255 * (centroids > 0).astype(np.uint8)):
        assert_copied(labels)


@pytest.mark.parametrize("mean", [2, 10, 1000])
def test_noisy_images_are_interpolated_and_the_choice_is_logged(mean, caplog):
    noisy = np.random.default_rng(0).poisson(GREY / 125 * mean).astype(np.uint16)
    with caplog.at_level("INFO", "drmime"):
        warped = SHIFTED.warp(noisy)
    assert len(caplog.messages) == 1 and "interpolated linearly" in caplog.text and "fill is 0" in caplog.text
    assert np.array_equal(warped, SHIFTED.warp(noisy, interpolation="linear"))


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("channel_count", [2, 3, 6])
def test_mask_channel_among_intensities_is_copied(axis, channel_count):
    cells = make_cells(20)
    warped = SHIFTED.warp(np.stack([GREY] * (channel_count - 1) + [cells], axis))
    assert np.array_equal(warped.take(-1, axis), SHIFTED.warp(cells, labels=True))
    assert np.array_equal(warped.take(0, axis), SHIFTED.warp(GREY, interpolation="linear"))


def test_colour_table_is_kept_and_only_its_intensities_are_interpolated(tmp_path):
    ramp = np.outer((0, 1, 0), np.arange(256) * 257).astype(np.uint16)
    shuffled = np.random.default_rng(0).permutation(ramp, axis=1)
    classes = assign_classes(make_cells(60), 30).astype(np.uint8)
    for pixels, colormap, expected in ((GREY, ramp, "linear"), (classes, ramp, "nearest"), (GREY, shuffled, "nearest")):
        tifffile.imwrite(tmp_path / "in.tif", pixels, colormap=colormap)
        SHIFTED.warp_file(tmp_path / "in.tif", tmp_path / "out.tif")
        with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
            assert np.array_equal(tiff.pages.first.colormap, colormap)
            assert np.array_equal(tiff.asarray(), SHIFTED.warp(pixels, interpolation=expected, fill=0))
    with pytest.raises(DrmimeError, match="cannot be blended"):
        SHIFTED.warp(tmp_path / "in.tif", interpolation="linear")


def add_border(pixels, value):
    pixels = pixels.copy()
    pixels[:9] = pixels[-9:] = pixels[:, :9] = pixels[:, -9:] = value
    return pixels


COLOUR = texture((*SHAPE, 3))


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (add_border(COLOUR.astype(np.uint16) * 13, 3352), 0),
        (add_border(GREY.astype(np.uint16) * 9 + 460, 460), 0),
        (add_border(GREY + np.float32(460), 460), 0),
        (add_border(GREY.astype(np.int16) - 300, -300), 0),
        (add_border(GREY, 240), 0),
        (add_border(COLOUR, 30), 0),
        (add_border(COLOUR, (20, 250, 250)), 0),
        (add_border(make_cells(60), 7), 0),
        (add_border(COLOUR / 255, 0.9), 0.9),
        (add_border(GREY.astype(np.int16), -2048), -2048),
        (add_border(GREY.astype(np.float32), -1024), -1024),
    ],
)
def test_fill_never_looks_like_signal(pixels, expected):
    assert (SHIFTED.warp(pixels)[OUTSIDE] == expected).all()


@pytest.mark.parametrize(("border", "gain", "expected"), [(3900, 15, 3900), (460, 1, 0), (3000, 200, 0)])
def test_fill_of_a_16_bit_colour_file(tmp_path, border, gain, expected):
    tifffile.imwrite(tmp_path / "in.tif", add_border(COLOUR.astype(np.uint16) * gain, border), photometric="rgb")
    assert (SHIFTED.warp(tmp_path / "in.tif")[OUTSIDE] == expected).all()


MISSING = np.zeros(SHAPE, bool)
MISSING[40:75, 50:99] = MISSING[100, 20] = True


def make_nodata_image(dtype, nodata):
    image = open_image(np.where(MISSING, nodata, GREY + 1.0).astype(dtype))
    return replace(image, metadata=replace(image.metadata, nodata=nodata))


@pytest.mark.parametrize(("dtype", "nodata"), [("f4", -9999), ("f4", np.nan), ("i2", -9999), ("u1", 0), ("i4", 2**30)])
@pytest.mark.parametrize("interpolation", [None, "cubic"])
@pytest.mark.parametrize("scale", [1, 4.5])
def test_nodata_is_never_blended(dtype, nodata, interpolation, scale):
    transform = make_transform(SIZE, SIZE, similarity(5, scale, (6.4, 3.3)))
    image = make_nodata_image(dtype, nodata)
    warped, valid = transform.warp(image, interpolation=interpolation), transform.valid_mask(image)
    missing = np.isnan(warped) | (warped == nodata)
    assert missing[OUTSIDE] and warped[~missing].min() > -5 and warped[~missing].max() < 260
    assert np.array_equal(valid, transform.warp(~MISSING))
    assert np.count_nonzero(missing == valid) <= (0 if scale == 1 else 0.05 * valid.sum())
    far = ndimage.binary_erosion(valid, iterations=4)
    expected = transform.warp(GREY + 1.0, interpolation=interpolation)
    assert np.median(np.abs(warped - expected)[far]) <= 0.5


def make_sparse_image():
    image = open_image(GREY)
    return replace(
        image, levels=(replace(image.levels[0], read_valid=lambda page, box: ~MISSING[get_box_slices(box)]),)
    )


def test_missing_pixels_are_masked_in_matching_and_in_the_valid_mask():
    for image in (make_nodata_image("i2", -9999), make_sparse_image()):
        source = open_pair(image, GREY).fixed
        assert np.array_equal(source.overview(256).mask, ~MISSING)
        reduced = source.detail((0, 0, *SIZE), 4)
        assert np.nanmin(reduced.pixels) >= 0 and not reduced.mask[11:18, 13:24].any() and reduced.mask[:9].all()
        assert np.array_equal(SHIFTED.valid_mask(image), SHIFTED.warp(~MISSING))


def test_static_nodata_does_not_attract_the_match():
    fixed = make_nodata_image("f4", -9999)
    moving = open_image(np.where(MISSING, -9999, np.roll(GREY + 1.0, (3, 5), (0, 1))).astype(np.float32))
    result = drmime.register(fixed, replace(moving, metadata=fixed.metadata), {"model": "translation"})
    np.testing.assert_allclose(result.transform.to_moving([(80, 70)]), [(85, 73)], atol=0.1)


def locate_in_model(tags, xy):
    """Model coordinates of a pixel centre, by the GeoTIFF specification."""
    tags = dict(tags)
    raster = np.add(xy, 0 if tags[34735][-1] == 2 else 0.5)
    if 34264 in tags:
        return (np.reshape(tags[34264], (4, 4)) @ (*raster, 0, 1))[:2]
    return tags[33922][3:5] + (raster - tags[33922][:2]) * tags[33550][:2] * (1, -1)


@pytest.mark.parametrize("raster_type", [1, 2])
@pytest.mark.parametrize(
    "placement",
    [
        ((33550, (30, 20, 0)), (33922, (2, 3, 0, 5e5, 4e6, 0))),
        ((34264, (30, 4, 0, 5e5, 3, -20, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1)),),
    ],
)
@pytest.mark.parametrize("step", [1, 2])
def test_georeferencing_follows_the_output_grid(placement, raster_type, step):
    tags = (*placement, (34735, (1, 1, 0, 1, 1025, 0, 1, raster_type)), (34737, "WGS 84|"))
    transform, image = replace(SHIFTED, fixed=ImageGrid(SIZE, geotiff_tags=tags)), open_image(GREY[::step, ::step])
    geometry = plan_geometry(
        transform.mapping, {"fixed": transform.fixed, "moving": transform.moving}, image, {"widen": True, "scale": step}
    )
    fixed_xy = (np.add((11, 7), geometry.canvas[:2]) + 0.5) * step - 0.5
    assert max(geometry.canvas[:2]) < 0 and geometry.grid.geotiff_tags[-2:] == tags[-2:]
    np.testing.assert_allclose(
        locate_in_model(geometry.grid.geotiff_tags, (11, 7)), locate_in_model(tags, fixed_xy), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("kind", ["palette", "palette with partial alpha", "grey", "16-bit grey", "rgb"])
def test_png_transparency_is_a_mask_and_is_kept(tmp_path, kind):
    pixels = np.where(MISSING, 251, GREY).astype(np.uint16 if "16" in kind else np.uint8)
    image, transparency = PIL.Image.fromarray(np.dstack([pixels] * 3) if kind == "rgb" else pixels), 251
    if "palette" in kind:
        image.putpalette(np.random.default_rng(0).bytes(768))
    if kind in ("rgb", "palette with partial alpha"):
        transparency = (251,) * 3 if kind == "rgb" else bytes([128] + [255] * 250 + [0])
    image.save(tmp_path / "in.png", transparency=transparency)
    assert np.array_equal(open_pair(tmp_path / "in.png", GREY).fixed.overview(256).mask, ~MISSING)
    SHIFTED.warp_file(tmp_path / "in.png", tmp_path / "out.png")
    alpha = imagecodecs.png_decode((tmp_path / "out.png").read_bytes())[..., -1]
    opaque = SHIFTED.warp(~MISSING)
    assert (alpha[ndimage.binary_erosion(opaque)] > 0).all() and not alpha[ndimage.binary_erosion(~opaque)].any()
    with pytest.raises(DrmimeError, match=r"lossless \.tif"):
        SHIFTED.warp_file(tmp_path / "in.png", tmp_path / "out.jpg")


def test_palette_with_partial_alpha_keeps_its_colours(tmp_path):
    image = PIL.Image.fromarray(GREY % 3)
    image.putpalette([10, 20, 30, 40, 50, 60, 70, 80, 90])
    image.save(tmp_path / "in.png", transparency=bytes([0, 128]))
    expected = np.array([(10, 20, 30, 0), (40, 50, 60, 128), (70, 80, 90, 255)])[GREY % 3]
    assert np.array_equal(open_image(tmp_path / "in.png").read(), expected)


def test_unsupported_images_are_refused_with_the_cause(tmp_path):
    frames = [PIL.Image.fromarray(pixels) for pixels in (GREY, ~GREY)]
    frames[0].save(tmp_path / "animated.png", save_all=True, append_images=frames[1:])
    with pytest.raises(DrmimeError, match="animated PNG of 2 frames"):
        open_image(tmp_path / "animated.png")
    (tmp_path / "deep.jpg").write_bytes(imagecodecs.jpeg8_encode(GREY.astype(np.uint16) * 16, bitspersample=12))
    with pytest.raises(DrmimeError, match="is a 12-bit JPEG"):
        open_image(tmp_path / "deep.jpg")


@pytest.mark.parametrize("shape", [(27, 128, 128), (100, 128, 128), (128, 128, 5), (64, 64, 64), (200, 64, 64)])
def test_many_channels_need_axes(shape):
    with pytest.raises(DrmimeError, match=r'fixed: .* are ambiguous; give `axes="CYX"`'):
        drmime.register(np.zeros(shape), np.zeros(shape))


def test_axes_or_a_channel_determine_the_array_layout():
    stack = np.random.default_rng(0).integers(256, size=(100, 128, 120), dtype=np.uint8)
    channels_last = np.moveaxis(stack, 0, 2)
    for array, options, expected in (
        (stack, {"axes": "CYX"}, channels_last),
        (channels_last, {"axes": ("YXC", None)}, channels_last),
        (stack, {"fixed_channel": 3}, channels_last[..., 3:4]),
        (stack.T, {"axes": "XYZ", "fixed_plane": 3}, channels_last[..., 3:4]),
    ):
        assert np.array_equal(open_pair(array, GREY, **options).fixed.overview(128).pixels, expected)
    with pytest.raises(DrmimeError, match=r'is a stack .* `fixed_plane="Z=50"'):
        drmime.register(stack, GREY, axes="ZYX")
    for axes in ("YX", "CCX", "QYX", "TZYX", 3):
        with pytest.raises(DrmimeError, match="axes"):
            drmime.register(stack, stack, axes=axes)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(order=st.permutations(range(4)), channel_count=st.sampled_from([1, 2]))
def test_warp_keeps_the_layout_that_axes_name(order, channel_count):
    planes = np.moveaxis(texture((*SHAPE, 2, channel_count)), (0, 1), (2, 3))
    expected = np.array([[SHIFTED.warp(plane) for plane in channels] for channels in planes])
    warped = SHIFTED.warp(planes.transpose(order), axes="".join("ZCYX"[index] for index in order))
    assert np.array_equal(warped, expected.transpose(order))


def test_warp_of_a_cube_needs_axes():
    with pytest.raises(DrmimeError, match="ambiguous"):
        make_transform((20, 20), (20, 20)).warp(np.zeros((20, 20, 20)))


@pytest.fixture
def image_with_companion(tmp_path):
    for name in ("in.tif", "companion.tif"):
        tifffile.imwrite(tmp_path / name, GREY)
    return replace(open_image(tmp_path / "in.tif"), companions=(tmp_path / "companion.tif",))


def test_companion_is_never_replaced(tmp_path, image_with_companion):
    companion = tmp_path / "companion.tif"
    for path, valid_path in ((companion, None), (tmp_path / "out.tif", companion)):
        with pytest.raises(DrmimeError, match="is an input"):
            SHIFTED.warp_file(image_with_companion, path, valid_path=valid_path)
    assert np.array_equal(tifffile.imread(companion), GREY)


@pytest.mark.parametrize("name", ["in.tif", "companion.tif"])
def test_input_replaced_during_a_warp_is_an_error(tmp_path, monkeypatch, image_with_companion, name):
    resample = warp.resample_around_nodata

    def replace_then_resample(*arguments, **options):
        tifffile.imwrite(tmp_path / "new.tif", ~GREY)
        (tmp_path / "new.tif").replace(tmp_path / name)
        resample(*arguments, **options)

    monkeypatch.setattr(warp, "resample_around_nodata", replace_then_resample)
    (tmp_path / "out.tif").write_bytes(b"earlier")
    with pytest.raises(DrmimeError, match=f"{name}: was modified or replaced while"):
        SHIFTED.warp_file(image_with_companion, tmp_path / "out.tif")
    assert (tmp_path / "out.tif").read_bytes() == b"earlier"
    with pytest.raises(DrmimeError, match=f"{name}: was modified or replaced while"):
        SHIFTED.warp(image_with_companion)
