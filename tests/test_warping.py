import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from known_transforms import make_transform, pixel_grid, similarity, texture
from scipy import ndimage

from drmime import DrmimeError
from drmime.geometry.mapping import Deformation, Mapping
from drmime.resampling import warp

FIXED, MOVING = (150, 110), (170, 140)
ROTATION = similarity(20, 1.05, (8.3, 11.6), (75, 55))
DEFORMED = make_transform(FIXED, MOVING, ROTATION, bend=2)
IMAGE = texture((140, 170))


def map_pixel_grid(transform, size=FIXED):
    return transform.to_moving(pixel_grid(size))


def is_inside(xy, size, margin=0):
    return ((xy >= margin) & (xy <= np.subtract(size, 1 + margin))).all(axis=-1)


@pytest.mark.parametrize(
    "matrix", [ROTATION, [[-1, 0.1, 150], [0, 1, 9], [6e-4, 3e-4, 1]]], ids=["rotation", "homography"]
)
@pytest.mark.parametrize("bend", [0, 0.3, 3])
def test_warp_equals_the_point_map_in_both_directions(matrix, bend):
    transform = make_transform(FIXED, MOVING, matrix, bend)
    for source, size, exact in (
        ("moving", MOVING, map_pixel_grid(transform)),
        ("fixed", FIXED, transform.to_fixed(pixel_grid(MOVING))),
    ):
        actual = transform.warp(pixel_grid(size), source=source)
        assert np.linalg.norm(actual - exact, axis=-1)[is_inside(exact, size, 3)].max() < 0.05


@pytest.mark.parametrize("source", ["moving", "fixed"])
def test_a_horizon_through_the_corner_costs_no_precision(source):
    back, size = np.array([[1, 0.5, -100], [0, 1.5, -100], [0, 1 / 400, 0]]), (600, 600)
    transform = make_transform(size, size, np.linalg.inv(back) if source == "moving" else back)
    with np.errstate(all="ignore"):
        exact = (transform.to_moving if source == "moving" else transform.to_fixed)(pixel_grid(size))
    actual = transform.warp(pixel_grid(size), interpolation="nearest", source=source)
    assert np.abs(actual - exact)[is_inside(exact, size)].max() < 0.55


@pytest.mark.parametrize(
    ("interpolation", "order", "tolerance"), [("nearest", 0, 0), ("linear", 1, 0.01), ("cubic", 3, 0.6)]
)
def test_interpolation_agrees_with_scipy(interpolation, order, tolerance):
    transform, image = make_transform(FIXED, MOVING, ROTATION), texture((140, 170), np.float32, sigma=3)
    xy = map_pixel_grid(transform)
    expected = ndimage.map_coordinates(image, [xy[..., 1], xy[..., 0]], order=order)
    error = np.abs(transform.warp(image, interpolation=interpolation) - expected)
    assert np.quantile(error[is_inside(xy, MOVING, 6)], 0.999) <= tolerance


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">u2", "i2", "u4", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_type_is_kept_and_overshoot_is_clipped(dtype):
    limits = (-1000, 1000) if "f" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    step = np.full((20, 40), limits[0], dtype)
    step[:, 20:] = limits[1]
    warped = make_transform((39, 20), (40, 20), similarity(shift=(0.5, 0))).warp(step, interpolation="cubic")
    assert warped.dtype == np.dtype(dtype).newbyteorder("=")
    middle = (limits[0] + limits[1]) / 2
    assert (warped[:, :19] < middle).all() and (warped[:, 20:] > middle).all()


def test_nan_stays_local_and_bool_stays_bool():
    image = IMAGE.astype(np.float32) + 0.5
    image[60:70, 80:90] = np.nan
    assert 80 < np.isnan(DEFORMED.warp(image)).sum() < 150
    assert np.array_equal(DEFORMED.warp(IMAGE > 120), DEFORMED.warp(IMAGE, labels=True) > 120)


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.float64])
def test_labels_are_never_blended(dtype, caplog):
    values = np.array([0, 3, 16_777_216, 16_777_217], dtype)
    labels = values[np.digitize(texture((140, 170), sigma=6), [90, 130, 170])]
    with caplog.at_level("INFO", "drmime"):
        warped = DEFORMED.warp(labels)
    assert "looks like labels" in caplog.text
    assert np.array_equal(np.unique(warped), values) and np.array_equal(warped, DEFORMED.warp(labels, labels=True))
    assert len(np.unique(DEFORMED.warp(labels, interpolation="linear"))) > 100
    with pytest.raises(DrmimeError, match="cannot be blended"):
        DEFORMED.warp(labels, labels=True, interpolation="cubic")


def test_intensities_are_not_classified_as_labels():
    spots = np.zeros((140, 170))
    spots[20::30, 20::30] = 5000
    dim = np.random.default_rng(0).poisson(2, (140, 170))
    smooth = texture((140, 170), sigma=40) // 8
    for image in (IMAGE, ndimage.gaussian_filter(spots, 2).astype(np.uint16), dim, smooth):
        assert np.array_equal(DEFORMED.warp(image), DEFORMED.warp(image, interpolation="linear"))


def test_channel_layout_is_kept_and_changes_nothing():
    colour = texture((140, 170, 5))
    warped = DEFORMED.warp(colour, fill=0)
    assert np.array_equal(DEFORMED.warp(np.moveaxis(colour, 2, 0), fill=0), np.moveaxis(warped, 2, 0))
    assert np.array_equal(DEFORMED.warp(colour[..., 3:4], fill=0), warped[..., 3:4])
    assert np.array_equal(DEFORMED.warp(np.stack([colour, ~colour]), fill=0)[0], warped)


def add_border(pixels, value):
    return np.pad(pixels[10:-10, 10:-10], [(10, 10)] * 2 + [(0, 0)] * (pixels.ndim - 2), constant_values=value)


@pytest.mark.parametrize(
    ("image", "low", "high"),
    [
        (add_border(texture((140, 170, 3)), 243), 243, 243),
        (add_border(IMAGE, 0), 0, 0),
        (add_border(IMAGE.astype(np.int16), -1000), -1000, -1000),
        (texture((140, 170, 3)) // 2 + 125, 200, 255),
        (IMAGE.astype(np.uint16) * 9 + 100, 0, 0),
    ],
    ids=["white slide", "black", "air", "all tissue", "all signal"],
)
def test_default_fill_depends_on_the_image(image, low, high):
    outside = DEFORMED.warp(image)[~DEFORMED.valid_mask(image)]
    assert outside.size and low <= outside.min() and outside.max() <= high


def test_fill_can_be_given_and_the_valid_mask_marks_it():
    valid, xy = DEFORMED.valid_mask(IMAGE), map_pixel_grid(DEFORMED)
    assert valid[is_inside(xy, MOVING, -0.4)].all() and not valid[~is_inside(xy, MOVING, -0.6)].any()
    assert np.array_equal(DEFORMED.warp(IMAGE, fill=255) == 255, ~valid)
    for fill in (-1, np.nan, [1, 2]):
        with pytest.raises(DrmimeError, match="fill"):
            DEFORMED.warp(IMAGE, fill=fill)


def test_small_cells_are_traced_consistently_across_blocks(monkeypatch):
    rng, size = np.random.default_rng(0), (1100, 700)
    bend = Deformation((0, 0, *size), rng.normal(0, 1, (13, 20, 2)) ** 3 / 3, np.zeros((12, 19, 2)), 32)
    transform = replace(make_transform(size, size), mapping=Mapping(np.eye(3), bend))
    exact, whole = map_pixel_grid(transform, size), transform.warp(pixel_grid(size))
    assert np.linalg.norm(whole - exact, axis=-1)[is_inside(exact, size)].max() < 0.05
    monkeypatch.setattr(warp, "BLOCK", (192, 128))
    assert np.quantile(np.abs(transform.warp(pixel_grid(size)) - whole), 0.999) < 1e-3


@pytest.mark.parametrize("shrink", [1.9, 3, 7.3, 20])
def test_downsampling_does_not_alias_or_shift(shrink):
    size = (int(480 / shrink),) * 2
    transform = make_transform(size, (480, 480), similarity(0, shrink, (shrink / 2, shrink / 2)))
    stripes = 128 + 100 * np.cos(pixel_grid((480, 480))[..., 0] * 2 * np.pi / max(shrink * 0.95, 2))
    assert transform.warp(stripes, interpolation="linear")[3:-3, 3:-3].std() < 5
    actual = transform.warp(pixel_grid((480, 480)))
    np.testing.assert_allclose(actual[3:-3, 3:-3], map_pixel_grid(transform, size)[3:-3, 3:-3], atol=0.05)


@pytest.mark.parametrize("scale", [1.05, 4.5])
@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_blocks_agree_at_their_boundaries(monkeypatch, scale, interpolation):
    image = texture((700, 800), np.float32)
    transform = make_transform((330, 270), (800, 700), similarity(33, scale, (230, 210), (165, 135)), bend=2)
    whole = transform.warp(image, interpolation=interpolation)
    monkeypatch.setattr(warp, "BLOCK", (128, 64))
    monkeypatch.setattr(warp, "MAX_SOURCE_BYTES", 20_000)
    apart = np.abs(transform.warp(image, interpolation=interpolation) - whole)
    # Rounding may decide whether a node is traced or interpolated, which moves it by a hundredth of a pixel.
    assert np.quantile(apart, 0.999) < 0.02 and apart.max() < 0.2


@pytest.mark.parametrize(
    "matrix",
    [
        similarity(45, 60, (6000, 0)),
        similarity(0, 1e-4),
        similarity(shift=(1e12, 0)),
        [[50, 0, 0], [0, 50, 0], [-0.01, 0, 1]],
    ],
    ids=["shrunk", "blown up", "far away", "horizon"],
)
@pytest.mark.parametrize("labels", [False, True])
def test_memory_does_not_depend_on_the_transform(tmp_path, monkeypatch, matrix, labels):
    monkeypatch.setattr(warp, "MAX_SOURCE_BYTES", 4 << 20)
    tifffile.imwrite(tmp_path / "a.tif", shape=(8000, 8000), dtype=np.uint8)
    transform = make_transform(FIXED, (8000, 8000), matrix)
    DEFORMED.warp(IMAGE)
    tracemalloc.start()
    warped = transform.warp(tmp_path / "a.tif", labels, interpolation=None if labels else "linear")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert warped.shape == (110, 150) and peak < 30e6


def reduce_grid(grid, factor):
    return grid.reshape(len(grid) // factor, factor, -1, factor, 2).mean(axis=(1, 3))


def write_grids(path, *grids, **options):
    with tifffile.TiffWriter(path) as tiff:
        options |= {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
        tiff.write(grids[0], subifds=len(grids) - 1, **options)
        for grid in grids[1:]:
            tiff.write(grid, subfiletype=1, **options)
    return path


def test_other_levels_need_a_pyramid_or_pixel_size(tmp_path):
    full, half = pixel_grid(MOVING), reduce_grid(pixel_grid(MOVING), 2)
    pyramid = write_grids(tmp_path / "pyramid.tif", full, half, resolution=(4e4, 4e4), resolutionunit="centimeter")
    calibrated = write_grids(tmp_path / "half.tif", half, resolution=(2e4, 2e4), resolutionunit="centimeter")
    plain = write_grids(tmp_path / "plain.tif", full, resolution=(4e4, 4e4), resolutionunit="centimeter")
    exact = DEFORMED.to_moving(pixel_grid((75, 55)) * 2 + 0.5)
    for actual in (
        DEFORMED.warp(half, scale=0.5),
        DEFORMED.warp(half, scale=2),
        DEFORMED.warp(pyramid, level=1),
        make_transform(FIXED, pyramid, ROTATION, bend=2).warp(half),
        make_transform(FIXED, plain, ROTATION, bend=2).warp(calibrated),
    ):
        assert np.abs(actual - exact)[is_inside(exact, MOVING, 3)].max() < 0.1


def test_transform_of_a_small_level_applies_to_the_full_size(tmp_path):
    full = pixel_grid((340, 280))
    actual = DEFORMED.warp(write_grids(tmp_path / "pyramid.tif", full, reduce_grid(full, 2)))
    exact = DEFORMED.to_moving(pixel_grid((300, 220)) / 2 - 0.25) * 2 + 0.5
    assert np.abs(actual - exact)[is_inside(exact, (340, 280), 3)].max() < 0.05


def test_another_size_may_be_a_crop():
    with pytest.raises(DrmimeError, match=r"85 x 70, but the moving image was 170 x 140.*crop.*`scale=0\.5"):
        DEFORMED.warp(IMAGE[:70, :85])
    with pytest.raises(DrmimeError, match="does not match `scale="):
        DEFORMED.warp(IMAGE[:70, :100], scale=0.5)
    with pytest.raises(DrmimeError, match="has no level 1"):
        DEFORMED.warp(IMAGE, level=1)
    with pytest.raises(TypeError, match="unknown option 'order'"):
        DEFORMED.warp(IMAGE, order=3)


def test_widened_canvas_holds_both_images(tmp_path):
    transform = make_transform(FIXED, MOVING, similarity(shift=(30, -12)))
    assert transform.warp_file(IMAGE, tmp_path / "a.tif", widen=True, fill=0) == (-30, 0, 150, 152)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), np.pad(IMAGE, ((12, 0), (0, 10))))
    fixed = IMAGE[:110, :150]
    padded = transform.warp(fixed, source="fixed", target="fixed", widen=True, fill=0)
    assert np.array_equal(padded, np.pad(fixed, ((0, 42), (30, 0))))
    with pytest.raises(DrmimeError, match=r"canvas.*too large"):
        make_transform(FIXED, MOVING, similarity(0, 1e-3)).warp(IMAGE, widen=True)
