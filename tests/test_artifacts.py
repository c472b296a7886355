"""Pairs with content that is not the specimen's, with missing parts, or with several motions."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scenes import grid, texture
from scipy import ndimage
from skimage import data

import drmime

SHAPE = (400, 480)
Y, X = np.mgrid[: SHAPE[0], : SHAPE[1]]
SEEDS = range(3)


def move_image(image, degrees, shift, centre=(240, 200)):
    """`image` rotated about `centre` and translated, and the function that maps its points there."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[cosine, -sine], [sine, cosine]])
    source = (np.dstack([X, Y]) - centre - shift) @ rotation + centre
    moved = ndimage.map_coordinates(image, [source[..., 1], source[..., 0]], order=3, mode="nearest")
    return moved, lambda points: (points - centre) @ rotation.T + centre + shift


def make_disc(x, y, radius):
    return np.hypot(X - x, (Y - y) * 1.2) < radius * (1 + 0.08 * np.sin(5 * np.arctan2(Y - y, X - x) + x))


def get_points(mask):
    return np.argwhere(ndimage.binary_erosion(mask, iterations=3) & (X % 8 == 0) & (Y % 8 == 0))[:, ::-1].astype(float)


def make_motion(image, seed):
    random = np.random.default_rng(seed)
    return move_image(image, random.uniform(-4, 4), random.choice([-1, 1], 2) * random.uniform(6, 20, 2))


def add_noise(images, sigma, seed):
    random = np.random.default_rng(seed)
    return [image + random.normal(0, sigma, image.shape) for image in images]


def assert_aligned(images, points, expected, tolerance=1.0, **options):
    result = drmime.register(*images, **options)
    assert result.verdict == "ok", result.reason
    assert np.quantile(np.linalg.norm(result.transform.to_moving(points) - expected, axis=1), 0.95) < tolerance
    return result


def draw_mask(draw):
    canvas = Image.new("1", SHAPE[::-1])
    draw(ImageDraw.Draw(canvas))
    return np.asarray(canvas)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pattern", ["seams", "vignetting", "interference"])
def test_a_periodic_pattern_does_not_hold_the_specimen(pattern, seed):
    inside, period, strength = make_disc(240, 200, 140), (67, 80, 53.3)[seed], (0.15, 0.3, 0.5)[seed]
    specimen = 0.3 + inside * texture(SHAPE, seed)
    moved, truth = make_motion(specimen, seed)
    x, y = X % period / period, Y % period / period
    apply_pattern = {
        "seams": lambda image: image * (1 - strength * (x < 0.1)) * (1 - strength * (y < 0.1)),
        "vignetting": lambda image: image * (1 - 2 * strength * ((x - 0.5) ** 2 + (y - 0.4) ** 2)),
        "interference": lambda image: image + strength * np.sin((X + 0.4 * Y) * 40 / period),
    }[pattern]
    assert_aligned(
        add_noise(map(apply_pattern, (specimen, moved)), 0.01, seed), get_points(inside), truth(get_points(inside))
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_burnt_in_text_does_not_hold_sparse_nuclei(seed):
    nuclei = np.zeros(SHAPE)
    nuclei[tuple(np.random.default_rng(seed).integers((50, 30), (350, 450), (20 + 10 * seed, 2)).T)] = 1
    nuclei = ndimage.gaussian_filter(nuclei, 3.5) * (20, 40, 10)[seed]
    moved, truth = make_motion(nuclei, seed)
    images, font = add_noise((nuclei, moved), 0.01, seed), ImageFont.load_default(18 + 5 * seed)
    for index, image in enumerate(images):
        for position, text in (((8, 8), f"t = 00:{index}0:00"), ((8, 360), "Well C7, 40x, 488 nm, 25 um")):
            image[draw_mask(lambda canvas: canvas.text(position, text, 1, font))] = 1  # noqa: B023
    assert_aligned(images, grid(SHAPE, 0.2), truth(grid(SHAPE, 0.2)))


@pytest.mark.parametrize("seed", SEEDS)
def test_pen_marks_do_not_hold_the_tissue(seed):
    inside = make_disc(240, 200, 110)
    tissue = 0.97 - inside * texture(SHAPE, seed) * (0.3, 0.6, 0.9)[seed]
    moved, truth = make_motion(tissue, seed)
    for offset, image in zip((0, 2 * seed), (tissue, moved), strict=True):
        box = 70 + offset, 50, 410, 350 - offset
        image[draw_mask(lambda canvas: canvas.ellipse(box, outline=1, width=10 + 4 * seed))] = 0.1 + 0.1 * seed  # noqa: B023
    assert_aligned(add_noise((tissue, moved), 0.004, seed), get_points(inside), truth(get_points(inside)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("value", [-9999, 3e4, np.nan])
def test_missing_data_and_extreme_values_inside_the_image(value, seed):
    image = 200 * texture(SHAPE, seed)
    moved, truth = make_motion(image, seed)
    blobs = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 2 if value > 0 else 12)
    damaged = blobs > np.quantile(blobs, 0.995 if value > 0 else 0.7)
    moved[damaged] = (value * np.random.default_rng(seed).uniform(0.3, 1, SHAPE))[damaged] if value > 0 else value
    assert_aligned([image, moved], grid(SHAPE), truth(grid(SHAPE)), 0.5)


@pytest.mark.parametrize("seed", SEEDS)
def test_separate_pieces_get_their_own_motions(seed):
    random, fixed, moving, points, expected = np.random.default_rng(seed), 1.0, 1.0, [], []
    for index, centre in enumerate([(105, 110), (365, 115), (240, 295)]):
        inside = make_disc(*centre, 78 - 6 * index)
        piece = inside * (0.2 + 0.6 * texture(SHAPE, 3 * seed + index))
        moved, truth = move_image(piece, random.uniform(-15, 15) * (1 + seed), random.uniform(-20, 20, 2), centre)
        fixed, moving = fixed - piece, moving - moved
        points.append(get_points(inside))
        expected.append(truth(points[-1]))
    points = np.concatenate(points)
    transform = assert_aligned(add_noise((fixed, moving), 0.005, seed), points, np.concatenate(expected)).transform
    assert transform.is_verified(points, side="fixed").mean() > 0.9
    assert transform.mapping.jacobian(grid(SHAPE, 0)).min() > 0
    assert np.abs(transform.to_fixed(transform.to_moving(points)) - points).max() < 0.05


@pytest.mark.parametrize("spacing", [(1, 2), (3, 1)])
def test_a_rotation_between_non_square_pixels_is_rigid(spacing):
    image, (width, height) = texture(SHAPE), spacing
    moved, truth = move_image(image, 30, (5, -8))
    images = [each[height // 2 :: height, width // 2 :: width] for each in (image, moved)]
    points, offset = grid(SHAPE, 0.3), np.floor_divide(spacing, 2)
    assert_aligned(
        images, (points - offset) / spacing, (truth(points) - offset) / spacing, 0.2, model="rigid", spacing=spacing
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_points_in_a_hole_or_a_displaced_flap_are_not_verified(seed):
    image = (texture(SHAPE), data.immunohistochemistry()[:400, :480, 0] / 255, data.gravel()[:400, :480] / 255)[seed]
    hole, flap = make_disc(130, 130, 55), make_disc(340, 270, 65)
    damaged = np.where(hole, image.max(), np.where(flap, np.roll(image, (14, -18), (0, 1)), image))
    moved, truth = make_motion(damaged, seed)
    transform = drmime.register(*add_noise((image, moved), 0.02, seed)).transform
    points = get_points(np.pad(np.ones((340, 420), bool), 30))
    x, y = points.astype(int).T
    is_bad = hole[y, x] | flap[y, x] | (np.linalg.norm(transform.to_moving(points) - truth(points), axis=1) > 2)
    is_verified = transform.is_verified(points, side="fixed")
    assert is_verified[is_bad].mean() < 0.1 and is_verified[~is_bad].mean() > 0.9


@pytest.mark.parametrize("side", [500, 2000])
@pytest.mark.parametrize("name", ["camera", "discs"])
def test_an_image_with_blank_areas_maps_to_itself(name, side):
    discs = np.where(make_disc(100, 110, 60) | make_disc(200, 280, 50), texture(SHAPE), 1)
    image = ndimage.zoom(data.camera() if name == "camera" else discs, side / 500, order=1)
    points = grid(image.shape, 0)
    assert np.abs(drmime.register(image, image.copy()).transform.to_moving(points) - points).max() < 0.1


@pytest.mark.parametrize("zoom", [3, 4.8, 0.25])
def test_a_strong_zoom(zoom):
    scene, factor = texture((640, 640)), max(zoom, 1 / zoom)
    detail = ndimage.affine_transform(scene, np.eye(2) / factor, (200, 260), (640, 640), order=3)
    points = grid(detail.shape)
    pairs = [(detail, points), (scene, points / factor + (260, 200))][:: 1 if zoom < 1 else -1]
    assert_aligned([pairs[0][0], pairs[1][0]], pairs[0][1], pairs[1][1])


def test_an_oblique_view():
    matrix = np.array([[0.45, 0.1, 90], [-0.12, 0.85, 60], [-5e-4, 1e-4, 1]])
    source = np.dstack([X, Y, np.ones(SHAPE)]) @ np.linalg.inv(matrix).T
    image, points = texture(SHAPE), grid(SHAPE, 0.2)
    moving = ndimage.map_coordinates(
        image, [source[..., 1] / source[..., 2], source[..., 0] / source[..., 2]], cval=0.5
    )
    expected = np.column_stack([points, np.ones(len(points))]) @ matrix.T
    assert_aligned([image, moving], points, expected[:, :2] / expected[:, 2:])


def test_a_strip_too_long_to_search_is_refused_for_that_reason():
    strip = texture((64, 12_800))
    result = drmime.register(strip, strip)
    assert result.verdict == "unreliable" and "too elongated (12800 x 64)" in result.reason


def test_the_result_stays_with_exact_start_points_that_the_images_contradict():
    image, points = texture(SHAPE), np.random.default_rng(0).uniform(40, 360, (6, 2))
    result = drmime.register(image, move_image(image, 0, (7, 0))[0], start=(points, points))
    residuals = np.linalg.norm(result.transform.to_moving(points) - points, axis=1)
    assert residuals.max() < 2.5
    assert result.transform.evidence["start_residual_max"] == pytest.approx(residuals.max(), abs=0.5)


def test_rectangular_pieces_are_not_taken_for_a_padded_image():
    fixed, moving, square = np.zeros((300, 300)), np.zeros((300, 300)), grid((90, 90))
    for seed, corner, shift in ((0, 30, (6, -8)), (1, 170, (-12, 14))):
        for image, (x, y) in ((fixed, (corner, corner)), (moving, np.add(corner, shift))):
            image[y : y + 90, x : x + 90] = 0.3 + texture((90, 90), seed)
    points = np.concatenate([square + 30, square + 170])
    assert_aligned([fixed, moving], points, points + np.repeat([(6, -8), (-12, 14)], len(square), axis=0))
