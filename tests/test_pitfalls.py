"""Kinds of input on which registration is known to fail in other tools."""

import numpy as np
import pytest
from scenes import distance, error, grid, moved, texture
from scipy import ndimage
from skimage import data

import drmime
from drmime.samples import make_sample

TEXTURE = texture((300, 300))
TISSUE = data.immunohistochemistry()


def make_disc(shape, radius):
    rows, columns = np.indices(shape) - (np.array(shape)[:, None, None] - 1) / 2
    return np.hypot(rows, columns) < radius


def assert_shifted(fixed, moving, points, shift, tolerance=0.25):
    """Both ways round."""
    for pair, start, end in (((fixed, moving), points, points + shift), ((moving, fixed), points + shift, points)):
        result = drmime.register(*pair)
        assert result.verdict == "ok", result.reason
        assert distance(result.transform.to_moving(start), end) < tolerance


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(("rotation", "scale"), [(0, 1), (45, 0.5), (90, 1), (137, 2), (180, 0.8), (-101, 1.4)])
def test_any_rotation_scale_and_mirror(rotation, scale, mirror):
    sample = make_sample(TISSUE, rotation=rotation, scale=scale, mirror=mirror, wave=0)
    result = drmime.register(sample.fixed, sample.moving)
    assert result.verdict == "ok" and result.transform.mirrored == mirror
    assert sample.error(result.transform.to_fixed) < 0.25 / min(scale, 1)


def test_a_symmetric_image_is_not_mirrored():
    half = texture((240, 120))
    assert error(moved(np.hstack([half, half[:, ::-1]]), rotation=4, scale=1)) < 0.25


def test_an_overlap_of_a_third():
    assert_shifted(TISSUE[:, :306], 255 - TISSUE[:, 204:510], grid((512, 102)) + np.array([204, 0]), [-204, 0])
    assert_shifted(TISSUE[:360, :360], TISSUE[152:, 152:], grid((208, 208)) + 152, [-152, -152])


@pytest.mark.parametrize("side", [256, 128, 80])
def test_a_crop_inside_a_larger_image(side):
    assert_shifted(TISSUE[200 : 200 + side, 40 : 40 + side], TISSUE, grid((side, side)), [40, 200])


def test_different_sizes_and_aspect_ratios():
    fixed, moving = TISSUE[150:350], TISSUE[:, 100:360, 1]
    assert_shifted(fixed, moving, grid((200, 260)) + np.array([100, 0]), [-100, 150])
    assert drmime.register(fixed, moving).transform.warp(moving).shape == (200, 512)


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize(
    "aperture", [make_disc((300, 300), 140), np.pad(np.ones((220, 200), bool), ((40, 40), (50, 50)))]
)
def test_a_border_that_is_static_does_not_bias_the_result(aperture, background):
    """Faint content moves behind a strong edge, as in a round field of view or under padding."""
    scene = (100 + 60 * texture((320, 320))).astype(np.uint8)
    fixed, moving = (np.where(aperture, part, background) for part in (scene[:300, :300], scene[7:307, 12:312]))
    assert_shifted(fixed, moving, grid((300, 300), 0.25), [-12, -7], 0.1)


def test_a_white_slide_against_black_fluorescence():
    outline = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(512, 512)), 30) > 0
    stain = (255 - TISSUE) * ndimage.gaussian_filter(1.0 * (outline & make_disc((512, 512), 220)), 1)[..., None]
    sample = moved(stain[..., 0] / 255, rotation=70)
    assert error(sample, (255 - stain).astype(np.uint8), sample.moving.astype(np.uint16) * 16) < 0.25


@pytest.mark.parametrize("hot_pixel_count", [0, 150])
@pytest.mark.parametrize(("nucleus_count", "background"), [(12, 100), (40, 100), (7, 0)])
def test_a_few_bright_nuclei_on_a_dark_background(nucleus_count, background, hot_pixel_count):
    random = np.random.default_rng(0)
    centres = random.uniform(70, 330, (nucleus_count, 2))
    truth = moved(np.zeros((400, 400)), rotation=25, scale=1).truth
    hot_indices = tuple(random.integers(400, size=(2, hot_pixel_count)))

    def render_image(spots):
        squares = ((np.mgrid[:400, :400].T[:, :, None] - spots) ** 2).sum(axis=-1)
        image = random.poisson(background + 1500 * np.exp(-squares / 32).sum(axis=-1)).astype(np.uint16)
        image[hot_indices] = 65_535  # Sensor defects are static.
        return image

    result = drmime.register(render_image(centres), render_image(truth.to_moving(centres)))
    assert distance(result.transform.to_moving(centres), truth.to_moving(centres)) < 0.25
    assert result.verdict == "ok", result.reason


def test_isolated_pixels_are_used_without_other_structure():
    dots = np.random.default_rng(0).random((220, 220)) < 0.005
    assert_shifted(200.0 * dots[:200, :200], 200.0 * dots[6:206, 9:209], grid((200, 200)), [-9, -6])


@pytest.mark.parametrize(("channel_count", "signal_channel"), [(2, 1), (3, 2), (4, 0), (12, 7)])
@pytest.mark.parametrize("noise", [0, 4000])
def test_one_signal_channel_among_noisy_or_empty_ones(channel_count, signal_channel, noise):
    sample, random = moved(TEXTURE), np.random.default_rng(0)
    fixed, moving = random.integers(noise + 1, size=(2, 300, 300, channel_count), dtype=np.uint16)
    fixed[..., signal_channel], moving[..., signal_channel] = sample.fixed, sample.moving
    assert error(sample, fixed, moving, axes="YXC") < 0.25
    assert error(sample, fixed, moving, fixed_channel=signal_channel, moving_channel=signal_channel) < 0.25


@pytest.mark.parametrize("image", ["immunohistochemistry", "camera", "coins"])
@pytest.mark.parametrize("motion", [{"rotation": 0, "shift": (0, 0)}, {"rotation": 33}], ids=["aligned", "rigid"])
def test_deformation_does_not_increase_the_error(image, motion):
    sample = moved(image, scale=1, **motion)
    assert error(sample) < error(sample, config={"model": "rigid"}) + 0.1


def test_channels_first_or_last():
    sample = moved(TISSUE[:256, :256])
    first = (np.moveaxis(image, 2, 0) for image in (sample.fixed, sample.moving))
    assert error(sample, *first) == error(sample)


UNRELATED = {
    "textures": lambda: (TEXTURE, texture((300, 300), 1)),
    "photographs": lambda: (data.camera(), data.astronaut()),
    "apart": lambda: (TISSUE[:, :250], TISSUE[:, 262:]),
    "noise": lambda: np.random.default_rng(0).random((2, 200, 200)),
    "same aperture": lambda: [texture((300, 300), seed) * make_disc((300, 300), 140) for seed in (1, 2)],
    "same padding": lambda: [np.pad(texture((200, 200), seed), 40) for seed in (1, 2)],
    "same shading": lambda: [0.1 * texture((300, 300), seed) + np.hanning(300) for seed in (1, 2)],
    "blank": lambda: (TEXTURE, np.zeros((300, 300), np.uint8)),
    "constant": lambda: np.full((2, 300, 300, 3), 0.7),
    "all missing": lambda: (np.full((300, 300), np.nan), TEXTURE),
    "one spot": lambda: [np.pad(np.ones((1, 1)), 100)] * 2,
    "ramps": lambda: [np.tile(np.arange(200.0), (200, 1))] * 2,
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_pair_without_a_unique_alignment_is_never_ok(kind):
    result = drmime.register(*UNRELATED[kind]())
    assert result.verdict == "unreliable" and result.reason
    assert np.isfinite([*result.alignment.evidence.values(), *result.transform.mapping.matrix.ravel()]).all()
