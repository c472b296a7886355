"""`register` on pairs whose map is known."""

from typing import get_args

import numpy as np
import pytest
import tifffile
from scenes import distance, error, grid, moved, texture
from scipy import ndimage

import drmime
from drmime.api import register_pairs
from drmime.backends import select_backend
from drmime.backends.cpu import compile_repeat_loop, compile_task_loop
from drmime.config.settings import Model
from drmime.kernels.features import pack_intensity_row
from drmime.kernels.mine import sample_tile
from drmime.kernels.modes import rebuild_velocities, update_with_modes
from drmime.kernels.probe import probe_level
from drmime.kernels.trace import trace_rows
from drmime.kernels.warp import warp_row
from drmime.preprocessing.inputs import open_pair
from drmime.registration import precompile
from drmime.samples import make_sample

TEXTURE = texture((240, 300))
SAMPLE = moved(TEXTURE)
POINTS = grid(TEXTURE.shape)


def have_same_bits(one, other):
    mapped = (result.transform.to_moving(POINTS) for result in (one, other))
    return np.array_equal(*mapped) and one.alignment.evidence == other.alignment.evidence


@pytest.mark.parametrize("image", ["immunohistochemistry", "astronaut", "cell", "coins", "gravel", "coffee", "camera"])
def test_an_affine_map_and_a_wave_under_remapped_intensities(image):
    """Folding the intensities doubles soft edges, and `camera` has no texture between them."""
    assert error(make_sample(image)) < (0.45 if image == "camera" else 0.25)


def test_there_and_back_without_a_fold():
    sample = make_sample(TEXTURE, wave=8)
    transform = drmime.register(sample.fixed, sample.moving).transform
    points = np.random.default_rng(0).uniform(-300, 600, (4000, 2))
    assert np.abs(transform.to_fixed(transform.to_moving(points)) - points).max() < 0.01
    assert np.abs(transform.to_moving(transform.to_fixed(points)) - points).max() < 0.01
    swelling = transform.mapping.jacobian(points)
    assert 0 < swelling.min() < 0.95


def test_a_seed_gives_the_same_bits_at_any_thread_count():
    def run(threads, seed=0):
        return drmime.register(SAMPLE.fixed, SAMPLE.moving, device=select_backend("cpu", threads=threads), seed=seed)

    assert have_same_bits(run(1), run(2)) and have_same_bits(run(1), run(7))
    assert not have_same_bits(run(1), run(1, seed=1))


def test_a_pair_gets_the_same_bits_in_any_batch():
    small = moved(texture((90, 70), 1), rotation=170, scale=1.4)
    images = [
        (SAMPLE.fixed, SAMPLE.moving),
        (TEXTURE, np.zeros((50, 50))),
        (small.fixed, small.moving),
        (TEXTURE, texture((200, 200), 2)),
        (TEXTURE, TEXTURE[100:180, 60:150]),
    ]
    together = register_pairs([open_pair(*pair) for pair in images], drmime.Settings(), select_backend("cpu"), 0)
    assert all(have_same_bits(result, drmime.register(*pair)) for result, pair in zip(together, images, strict=True))


@pytest.mark.parametrize("model", [model for model in get_args(Model) if model != "auto"])
def test_a_model_stays_within_itself(model):
    sample = make_sample(TEXTURE, rotation=2, scale=1.02, shift=(0.01, 0.01), wave=2, remap=False)
    transform = drmime.register(sample.fixed, sample.moving, {"model": model}).transform
    matrix, linear = transform.mapping.matrix, model.partition("+")[0]
    square = matrix[:2, :2].T @ matrix[:2, :2]
    actual, expected = {
        "cpab": (matrix, np.eye(3)),
        "translation": (matrix[:2, :2], np.eye(2)),
        "rigid": (square, np.eye(2)),
        "similarity": (square, square[0, 0] * np.eye(2)),
    }.get(linear, (matrix[2, 2], 1))
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert (linear == "homography") == (np.abs(matrix[2, :2]).max() > 1e-15)
    assert (transform.mapping.deformation is not None) == model.endswith("cpab")
    assert sample.error(transform.to_fixed) < (0.5 if model.endswith("cpab") else sample.error(lambda points: points))


@pytest.mark.parametrize("model", ["homography", "auto"])
def test_perspective_is_recovered(model):
    matrix = np.array([[1.02, 0.03, -4], [-0.02, 0.98, 5], [2e-4, -1e-4, 1]])

    def project(points):
        mapped = points @ matrix[:, :2].T + matrix[:, 2]
        return mapped[..., :2] / mapped[..., 2:]

    fixed = ndimage.map_coordinates(TEXTURE, project(np.mgrid[:300, :240].T).transpose(2, 0, 1)[::-1])
    transform = drmime.register(fixed, TEXTURE, {"model": model}).transform
    assert distance(transform.to_moving(POINTS), project(POINTS)) < (0.1 if model == "homography" else 0.2)


@pytest.mark.parametrize("preset", ["default", "fast", "accurate", "paper"])
def test_presets(preset):
    assert error(moved(TEXTURE, rotation=3, scale=1.02, shift=(0.01, 0)), config=preset) < 0.25


@pytest.mark.parametrize(
    "config",
    [
        {"pyramid": {"size": 32}},
        {"pyramid": {"size": 8192, "levels": 8}},
        {"pyramid": {"levels": 1, "mask": False}},
        {"pyramid": {"features": "tone"}},
        {"pyramid": {"features": "both"}},
        {"search": {"rotation": 20, "mirror": False, "scale": 1}},
        {"search": {"scale": 8, "candidates": 64}},
        {"training": {"iterations": 20, "samples": 512, "width": 8}},
        {"training": {"iterations": 21, "samples": 65_536}},
        {"training": {"width": 60, "sampling": "uniform", "weighting": "equal"}},
        {"training": {"weighting": "in_turn", "finest_correction": True}},
        {"training": {"rate": 0.02}},
        {"deformation": {"cells": 3, "stiffness": 1e6}},
        {"deformation": {"cells": 16, "stiffness": 0}},
        {"deformation": {"cells": 255}},
    ],
    ids=str,
)
def test_settings_at_their_limits(config):
    assert SAMPLE.error(drmime.register(SAMPLE.fixed, SAMPLE.moving, config).transform.to_fixed) < 1


def test_a_narrowed_search_keeps_to_its_limits():
    sample = moved(TEXTURE, rotation=100, mirror=True)
    result = drmime.register(sample.fixed, sample.moving, {"search": {"mirror": False}})
    assert not result.transform.mirrored and result.verdict == "unreliable"


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 7), (8, 8), (17, 16), (1, 400), (400, 9), (12, 3000)], ids=str)
def test_tiny_and_thin_images_get_a_finite_map(shape):
    image = np.random.default_rng(0).random(shape)
    for pair in ((image, TEXTURE), (TEXTURE, image)):
        result = drmime.register(*pair)
        assert result.verdict == "unreliable"
        assert np.isfinite([result.transform.to_moving(POINTS), result.transform.to_fixed(POINTS)]).all()
        assert result.transform.warp(pair[1]).shape == pair[0].shape
    itself = drmime.register(image, image)
    assert itself.verdict == "unreliable" or distance(itself.transform.to_moving(grid(shape)), grid(shape)) < 0.25


@pytest.mark.parametrize("shape", [(48, 48), (40, 600), (900, 64)], ids=str)
def test_small_images_and_strips(shape):
    image = texture((shape[0] + 3, shape[1] + 5))
    result = drmime.register(image[3:, :-5], image[:-3, 5:])
    assert distance(result.transform.to_moving(grid(shape, 0.2)), grid(shape, 0.2) + np.array([-5, 3])) < 0.25


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.astype(np.uint16) + 30_000,
        lambda image: image.astype(np.int16) * 100 - 12_000,
        lambda image: (image.astype(np.int16) - 128).astype(np.int8),
        lambda image: image.astype(">u2") * np.uint16(16),
        lambda image: image.astype(np.int64) << 50,
        lambda image: image.astype(np.uint32) + 4_000_000_000,
        lambda image: image.astype(np.float16),
        lambda image: image * np.float32(1e-20),
        lambda image: image * np.float32(1e30),
        lambda image: image * 1e-60,
        lambda image: image * 1e35,
        lambda image: image * 1e-3 + 1e6,
        lambda image: image > 128,
    ],
)
def test_any_type_and_range_of_values(convert):
    assert error(SAMPLE, fixed=convert(SAMPLE.fixed)) < 0.25


@pytest.mark.parametrize("missing", [np.nan, np.inf, -9999, np.finfo(np.float32).min])
def test_missing_values(missing):
    fixed = SAMPLE.fixed.astype(np.float32)
    fixed[20:60, 30:90] = fixed[np.random.default_rng(0).random(fixed.shape) < 0.002] = missing
    assert error(SAMPLE, fixed=fixed) < 0.25


@pytest.mark.parametrize("role", ["fixed", "moving"])
@pytest.mark.parametrize(("columns", "shift"), [(slice(0, 130), (6, 0)), (slice(170, 300), (0, -9))])
def test_a_mask_chooses_between_two_motions(role, columns, shift):
    moving = np.hstack([np.roll(TEXTURE, 6, axis=1)[:, :150], np.roll(TEXTURE, -9, axis=0)[:, 150:]])
    mask = np.zeros(TEXTURE.shape, bool)
    mask[:, columns] = True
    transform = drmime.register(TEXTURE, moving, {"model": "rigid"}, **{f"{role}_mask": mask}).transform
    assert distance(transform.to_moving(POINTS), POINTS + shift) < 0.1


def test_a_start_picks_one_of_two_equal_optima():
    part = TEXTURE[:120, :130]
    moving, corners = np.hstack([part, part]), np.array([[10, 10], [110, 20], [60, 100]])
    for offset in ([0, 0], [130, 0]):
        clicked = corners + offset + np.random.default_rng(0).normal(0, 1.5, (3, 2))
        first = drmime.register(part, moving, start=(corners, clicked)).transform
        again = drmime.register(part, moving, start=first).transform
        assert all(distance(found.to_moving(corners), corners + offset) < 0.25 for found in (first, again))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_start_reaches_beyond_the_search(count):
    sample = moved(TEXTURE, rotation=140, scale=1.3, mirror=count > 2)
    points = np.array([[100, 80], [200, 160], [190, 70], *np.random.default_rng(0).uniform(80, 160, (5, 2))])[:count]
    start = points, sample.truth.to_moving(points).round()
    assert error(sample, start=start, config={"search": {"rotation": 0, "mirror": False, "scale": 1}}) < 0.25


@pytest.mark.parametrize(
    "start",
    [
        ([[0, 0]], [[1, 1]]),
        ([[0, 0], [0, 0]], [[1, 1], [5, 5]]),
        ([[0, 0], [9, 9]], [[1, 1]]),
        ([[0, 0], [9, np.nan]], [[1, 1], [5, 5]]),
        ([[0, 0], [9]], [[1, 1], [5, 5]]),
        ([[0, 0], [9, 9]], [[1, 1], [1e200, -1e200]]),
        np.eye(3),
        "transform.json",
    ],
)
def test_a_start_that_fixes_no_pose_is_refused(start):
    with pytest.raises(drmime.DrmimeError, match=r"^start"):
        drmime.register(TEXTURE, TEXTURE, start=start)


@pytest.mark.parametrize("moving_xy", [[[1e7, 0], [1e7 + 100, 0]], [[0, 0], [1e6, 0]], [[0, 0], [1e-3, 0]]], ids=str)
def test_an_implausible_start_is_unreliable(moving_xy):
    assert drmime.register(TEXTURE, TEXTURE, start=([[0, 0], [100, 0]], moving_xy)).verdict == "unreliable"


@pytest.mark.parametrize("swapped", [False, True])
def test_pixel_sizes_reach_beyond_the_scale_range(tmp_path, swapped):
    scene = texture((900, 900))
    images = [(scene[300:700, 200:600], 0.5), (scene.reshape(180, 5, 180, 5).mean(axis=(1, 3)), 2.5)]
    paths = [tmp_path / "fine.ome.tif", tmp_path / "coarse.ome.tif"]
    for path, (image, size) in zip(paths, images, strict=True):
        tifffile.imwrite(path, image.astype(np.float32), metadata={"PhysicalSizeX": size, "PhysicalSizeY": size})
    result = drmime.register(*paths[:: -1 if swapped else 1])
    to_coarse, points = result.transform.to_fixed if swapped else result.transform.to_moving, grid((400, 400))
    assert result.verdict == "ok"
    assert distance(to_coarse(points), (points + np.array([200.5, 300.5])) / 5 - 0.5) < 0.1


def test_the_first_run_compiles_ahead_just_what_a_registration_and_a_warp_use():
    """Other argument types would be compiled twice."""
    compile_task_loop.cache_clear()  # Earlier tests may have loaded the kernels for volumes.
    precompile._compile_training()
    precompile._compile_probe()
    precompile._compile_intensities()
    precompile._compile_warp()
    sample = make_sample("coins")
    drmime.register(sample.fixed, sample.moving, {"pyramid": {"features": "both"}}, "cpu").transform.warp(sample.moving)
    loops = (
        compile_repeat_loop(sample_tile, update_with_modes, rebuild_velocities),
        *map(compile_task_loop, (probe_level, pack_intensity_row, trace_rows, warp_row)),
    )
    assert [len(loop.overloads) for loop in loops] == [1] * 5
