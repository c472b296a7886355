import tracemalloc
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import tifffile
from known_transforms import pixel_grid, texture

from drmime import DrmimeError
from drmime.io.opening import open_image
from drmime.preprocessing.inputs import open_pair

RGB = texture((60, 80, 3))
GREY = RGB[..., 0].copy()


def read_overview(image, **options):
    return open_pair(image, GREY, **options).fixed.overview(128)


def write_channels(path, names):
    """Each channel contains its own index."""
    pixels = np.broadcast_to(np.arange(len(names), dtype=np.uint8)[:, None, None], (len(names), 20, 30))
    tifffile.imwrite(path, pixels, ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}})
    return path


def compute_positions(region):
    return region.origin + (pixel_grid(region.pixels.shape[1::-1]) + 0.5) * region.step - 0.5


def test_arrays_are_not_copied_and_their_layout_does_not_matter():
    for array in (RGB, np.ascontiguousarray(np.moveaxis(RGB, 2, 0))):
        region = read_overview(array)
        assert np.shares_memory(region.pixels, array) and np.array_equal(region.pixels, RGB)
    assert np.array_equal(read_overview(RGB.astype(">u2")).pixels, RGB)


@pytest.mark.parametrize("array", [np.zeros(5), np.zeros((0, 4)), np.zeros((4, 4), complex), np.array([["a"]]), None])
def test_invalid_array_is_refused(array):
    with pytest.raises(DrmimeError, match="fixed: an image has rows and columns"):
        read_overview(array)


@pytest.mark.parametrize("kind", ["array", "tiles", "pyramid"])
def test_regions_have_the_correct_origin_and_step(tmp_path, kind):
    image = grid = pixel_grid((1200, 900))
    if kind != "array":
        image = tmp_path / "a.tif"
        with tifffile.TiffWriter(image) as tiff:
            options = {"tile": (128, 128), "photometric": "minisblack", "planarconfig": "contig"}
            tiff.write(grid, subifds=int(kind == "pyramid"), **options)
            if kind == "pyramid":
                tiff.write(grid.reshape(225, 4, 300, 4, 2).mean(axis=(1, 3)), subfiletype=1, **options)
    source = open_pair(image, GREY).fixed
    full_region = source.overview(100)
    assert 100 <= max(full_region.pixels.shape) <= 400
    np.testing.assert_allclose(full_region.pixels, compute_positions(full_region), atol=1e-3)
    for step in (1, 2.5, 4, 9):
        detail = source.detail((101, 203, 390, 420), step)
        assert step / 2 < max(detail.step) <= step
        np.testing.assert_allclose(detail.pixels[:-1, :-1], compute_positions(detail)[:-1, :-1], atol=1e-3)
        assert (np.abs(compute_positions(detail)[[0, -1], [0, -1]] - [(101, 203), (389, 419)]) <= step).all()


def test_reduced_jpeg_has_its_exact_step(tmp_path):
    PIL.Image.fromarray((pixel_grid((251, 131))[..., 0]).astype(np.uint8)).save(tmp_path / "a.jpg", quality=100)
    region = open_pair(tmp_path / "a.jpg", GREY).fixed.overview(60)
    assert region.step == (4, 4)
    np.testing.assert_allclose(region.pixels[:, :-1, 0], compute_positions(region)[:, :-1, 0], atol=1)


def test_overview_of_a_large_file_takes_little_memory(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(12_000, 12_000), dtype=np.uint8)
    tracemalloc.start()
    region = open_pair(tmp_path / "a.tif", GREY).fixed.overview(1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert region.pixels.shape == (1000, 1000, 1) and peak < 30e6


def test_overviews_are_cached_until_the_file_changes(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY)
    assert read_overview(tmp_path / "a.tif") is read_overview(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "b.tif", ~GREY)
    (tmp_path / "b.tif").replace(tmp_path / "a.tif")
    assert np.array_equal(read_overview(tmp_path / "a.tif").pixels[..., 0], ~GREY)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_palette_is_colour(tmp_path, suffix):
    pillow_image = PIL.Image.fromarray(RGB).quantize(50)
    pillow_image.save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_overview(tmp_path / f"a{suffix}").pixels, np.asarray(pillow_image.convert("RGB")))


def test_only_declared_alpha_is_a_mask(tmp_path):
    pixels = np.dstack([RGB, np.where(GREY > 100, 255, 0).astype(np.uint8)])
    tifffile.imwrite(tmp_path / "alpha.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    tifffile.imwrite(tmp_path / "four.tif", pixels, photometric="minisblack", planarconfig="contig")
    region = read_overview(tmp_path / "alpha.tif", fixed_mask=GREY < 200)
    assert np.array_equal(region.pixels, RGB) and np.array_equal(region.mask, (GREY > 100) & (GREY < 200))
    for image in (tmp_path / "four.tif", pixels):
        assert read_overview(image).mask is None and np.array_equal(read_overview(image).pixels, pixels)


def test_mask_is_resampled_to_regions_and_may_be_small_for_a_slide(tmp_path):
    mask = np.zeros((10, 100), np.uint8)
    mask[:, 40:] = 1
    PIL.Image.fromarray(mask).save(tmp_path / "mask.png")
    source = open_pair(np.zeros((500, 5000), np.uint8), GREY, fixed_mask=tmp_path / "mask.png").fixed
    for region in (source.overview(250), source.detail((1900, 100, 2200, 300), 2)):
        assert np.array_equal(region.mask, compute_positions(region)[..., 0] > 1999.5)


def test_bad_masks_are_refused():
    with pytest.raises(DrmimeError, match="mask is 40 x 30, but fixed is 80 x 60"):
        read_overview(GREY, fixed_mask=np.ones((30, 40)))
    with pytest.raises(DrmimeError, match="fixed mask: is empty"):
        read_overview(GREY, fixed_mask=0 * GREY)


@pytest.mark.parametrize(
    ("fixed", "moving", "choices", "expected"),
    [
        (["CD3", "DAPI", "AF"], ["AF", "CD8", "dapi"], {}, ([1], [2])),
        (["CD3", "DAPI_R1"], ["Hoechst2", "CD8"], {}, ([1], [0])),
        (["CD3", "CD4", "PanCK"], ["PanCK", "CD8", "CD3"], {}, ([0, 2], [2, 0])),
        (["Channel 1", "CD3"], ["Channel 1", "CD8"], {}, ([0, 1], [0, 1])),
        (["CD3", "DAPI"], ["DAPI", "CD3"], {"fixed_channel": "cd3"}, ([0], [1])),
        (["CD3", "DAPI"], ["DAPI", "CD3"], {"fixed_channel": "1", "moving_channel": 1}, ([1], [1])),
    ],
)
def test_channel_choice(tmp_path, fixed, moving, choices, expected):
    pair = open_pair(write_channels(tmp_path / "f.tif", fixed), write_channels(tmp_path / "m.tif", moving), **choices)
    assert tuple(side.overview(32).pixels[0, 0].tolist() for side in (pair.fixed, pair.moving)) == expected


def test_colours_and_imagej_labels_name_channels(tmp_path):
    assert np.array_equal(read_overview(RGB, fixed_channel="Green").pixels[..., 0], RGB[..., 1])
    metadata = {"axes": "CYX", "Labels": ["GFP", "DAPI\nnotes"]}
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY, ~GREY]), imagej=True, metadata=metadata)
    assert np.array_equal(read_overview(tmp_path / "a.tif", fixed_channel="DAPI").pixels[..., 0], ~GREY)


@pytest.mark.parametrize("choice", ["CD4", 2, -1])
def test_unknown_channel_error_lists_the_channels(tmp_path, choice):
    with pytest.raises(DrmimeError, match="its channels are 0 'CD3', 1 'DAPI'"):
        read_overview(write_channels(tmp_path / "a.tif", ["CD3", "DAPI"]), fixed_channel=choice)


def test_plane_of_a_stack(tmp_path):
    stack = np.random.default_rng(0).integers(0, 255, (2, 3, 5, 20, 30), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, ome=True, metadata={"axes": "TCZYX"})
    for plane in ("z=4, T=1", "1,4", (1, 4), {"Z": 4, "t": 1}):
        region = read_overview(tmp_path / "a.tif", fixed_plane=plane)
        assert np.array_equal(region.pixels, np.moveaxis(stack[1, :, 4], 0, 2))
    for plane in (None, 1, "Z=5,T=0", "Z=1,Q=0", "top", (-1, 0)):
        with pytest.raises(DrmimeError, match=r'axes T \(0 to 1\), Z \(0 to 4\).*`fixed_plane="T=1,Z=2"`'):
            read_overview(tmp_path / "a.tif", fixed_plane=plane)
    with pytest.raises(DrmimeError, match="not a stack"):
        read_overview(GREY, fixed_plane=2)


def test_unnamed_axis_follows_the_channel_or_plane_argument(tmp_path):
    stack = np.stack([GREY, ~GREY])
    tifffile.imwrite(tmp_path / "a.tif", stack)
    for choice in ({"fixed_plane": 1}, {"fixed_channel": 1}):
        assert np.array_equal(read_overview(tmp_path / "a.tif", **choice).pixels[..., 0], ~GREY)
    with pytest.raises(DrmimeError, match="is a stack"):
        read_overview(tmp_path / "a.tif")


@pytest.mark.parametrize("mask_kind", ["plane", "stack", "images", "images with metadata"])
def test_plane_selects_one_of_several_images_and_its_mask(tmp_path, mask_kind):
    stacks = np.random.default_rng(0).integers(0, 255, (2, 5, 20, 30), np.uint8)
    masks = (stacks > 99).astype(np.uint8)
    for name, images, pixel_sizes in (
        ("a", stacks, (1, 2)),
        ("images", masks, (1, 1)),
        ("images with metadata", masks, (1, 2)),
    ):
        with tifffile.TiffWriter(tmp_path / name, ome=True) as tiff:
            for pixels, pixel_size in zip(images, pixel_sizes, strict=True):
                tiff.write(pixels, metadata={"axes": "ZYX", "PhysicalSizeX": pixel_size})
    for index in range(2):
        tifffile.imwrite(tmp_path / "plane", masks[index, 3])
        tifffile.imwrite(tmp_path / "stack", masks[index], metadata={"axes": "ZYX"})
        image = open_pair(GREY, tmp_path / "a", moving_plane=f"I={index},Z=3", moving_mask=tmp_path / mask_kind).moving
        assert image.pixel_size == (index + 1, index + 1)
        assert np.array_equal(image.overview(32).pixels[..., 0], stacks[index, 3])
        assert np.array_equal(image.overview(32).mask, masks[index, 3])
        reopened = open_pair(GREY, image.image, moving_plane=f"I={index},Z=3").moving
        assert np.array_equal(reopened.overview(32).pixels[..., 0], stacks[index, 3])


def test_cached_overview_depends_on_companion_files(tmp_path):
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, GREY)

    def read_with_companion():
        return read_overview(replace(open_image(tmp_path / "a.tif"), companions=(tmp_path / "b.tif",)))

    region = read_with_companion()
    assert read_with_companion() is region
    tifffile.imwrite(tmp_path / "b.tif", RGB)
    assert read_with_companion() is not region


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
@pytest.mark.parametrize(("shape", "expected"), [((64, 12_800), 32), ((12_800, 70), 35), ((20, 12_800), 20)])
def test_overview_of_a_narrow_image_keeps_its_shorter_side(tmp_path, name, shape, expected):
    PIL.Image.fromarray(np.zeros(shape, np.uint8)).save(tmp_path / name)
    assert min(read_overview(tmp_path / name).pixels.shape[:2]) == expected
