from types import SimpleNamespace

import numpy as np
import pytest
from programs import unpack_features
from scipy import ndimage

from drmime.kernels.features import FINE_RADIUS, Features
from drmime.kernels.sampling import FEATURE_UNIT
from drmime.preprocessing.pyramid import DeviceImage, PyramidSpec, build_pyramids
from drmime.preprocessing.source import ImageRegion
from drmime.preprocessing.statistics import compute_statistics


@pytest.fixture
def build(backend, monkeypatch):
    """Builds one image's pyramid, and gives each level's intermediate planes beside its features."""

    def build(pixels, step=1.0, levels=1, mask=None, feature_type="structure"):
        region, works, run = ImageRegion(pixels, mask=mask), [], backend.run
        source = DeviceImage.upload(backend, region, compute_statistics(region, automatic_mask=False))
        with monkeypatch.context() as patch:
            patch.setattr(backend, "run", lambda launch, work: (works.append(work), run(launch, work)))
            atlas = build_pyramids(backend, (feature_type,), [PyramidSpec(source, step, levels)])[0].atlas
        work = next(work for work in works if isinstance(work, Features))
        arrays = {name: backend.download(getattr(work, name)) for name in ("values", "fine", "detail", "words")}
        pyramid = []
        for plane in backend.download(atlas.planes):
            first, rows, pitch, columns = (plane[name] for name in ("first", "rows", "pitch", "columns"))
            parts = {
                name: flat[first:][: rows * pitch].reshape(rows, pitch)[:, :columns] for name, flat in arrays.items()
            }
            weights, features = unpack_features(parts["words"])
            facts = {"statistics": source.statistics, "taps": backend.download(work.taps)}
            pyramid.append(SimpleNamespace(**parts, **facts, weights=weights, features=features))
        return pyramid

    return build


def texture(shape, channels=1):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(*shape, channels)), (2, 2, 0))
    return ((noise - noise.min()) / np.ptp(noise)).astype(np.float32)


def known_mean(values, taps, mode="constant"):
    """A separable filter's mean of what is not NaN."""

    def blur(image):
        return ndimage.correlate(image, np.outer(taps, taps), mode=mode, origin=len(taps) % 2 - 1)

    return blur(np.nan_to_num(values).astype(float)) / np.maximum(blur(np.isfinite(values) * 1.0), 1e-12)


@pytest.mark.parametrize(
    ("dtype", "channels", "halves"),
    [
        ("uint8", 3, 2),
        ("uint8", 5, 5),
        ("uint16", 1, 3),
        ("int16", 3, 4),
        ("int8", 1, 7),
        ("float32", 2, 5),
        ("float64", 1, 2),
    ],
)
def test_shrinking_mixes_channels_and_averages_areas(build, dtype, channels, halves, sized):
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-3, 5)
    pixels = (low + (high - low) * texture(sized((45, 601), (11, 19)), channels)).astype(dtype)
    (level,) = build(pixels, halves / 2, feature_type="structure")
    doubled = ndimage.zoom(
        (pixels - level.statistics.centre) @ level.statistics.structure, 2, order=0, grid_mode=True, mode="nearest"
    )
    rows, columns = level.values.shape
    assert (rows, columns) == tuple(np.array(doubled.shape) // halves)
    expected = doubled[: rows * halves, : columns * halves].reshape(rows, halves, columns, halves).mean(axis=(1, 3))
    np.testing.assert_allclose(level.values, expected, atol=1e-3)


def test_halving_and_smoothing_agree_with_scipy_around_holes(build, sized):
    pixels = texture(sized((93, 531), (17, 93)))
    mask = np.ones(pixels.shape[:2], bool)
    mask[4:12, 20:33], pixels[10, 50], pixels[3, 60] = False, np.nan, np.inf
    finest, halved = build(pixels, levels=2, mask=mask)
    np.testing.assert_array_equal(np.isfinite(finest.values), mask & np.isfinite(pixels[..., 0]))

    shown = np.isfinite(halved.values)
    assert not shown[3:5, 11:15].any()
    assert shown[:, :9].all()
    expected = known_mean(finest.values, [1, 3, 3, 1], "nearest")[:-1:2, :-1:2]
    np.testing.assert_allclose(halved.values[shown], expected[shown], atol=1e-5)

    for level in (finest, halved):
        shown = np.isfinite(level.values)
        fine, wide = (known_mean(level.values, taps) for taps in np.split(level.taps, [2 * FINE_RADIUS + 1]))
        np.testing.assert_allclose(level.fine[shown], fine[shown], atol=1e-5)
        np.testing.assert_allclose(level.detail[shown], (fine - wide)[shown], atol=1e-5)
        np.testing.assert_array_equal(level.weights > 0, shown)


def test_structure_is_local_contrast_and_doubled_edge_angle(build, sized):
    pixels = texture(sized((70, 301), (21, 27)))
    (level,) = build(pixels)
    contrast, cosine, sine = level.features
    assert np.corrcoef(contrast.ravel(), level.detail.ravel())[0, 1] > 0.95

    gy, gx = np.gradient(level.fine.astype(float))
    tensor = ndimage.correlate((gx + 1j * gy) ** 2, np.outer([1, 2, 1], [1, 2, 1]))[2:-2, 2:-2]
    found = (cosine + 1j * sine)[2:-2, 2:-2]
    assert (abs(found) > 0.5).mean() > 0.3
    assert np.abs(np.angle(found / tensor)[abs(found) > 0.5]).max() < 0.1

    # A negative under other lighting has the opposite contrast and the same edges.
    (negative,) = build(50 - 7 * pixels)
    np.testing.assert_allclose(negative.features, [-contrast, cosine, sine], atol=1.01 / FEATURE_UNIT)


def test_intensity_features_are_the_mixed_channels(build, sized):
    pixels = texture(sized((33, 270), (9, 19)), 3)
    (level,) = build(pixels, feature_type="tone")
    expected = np.moveaxis((pixels - level.statistics.centre) @ level.statistics.principal_components.T, -1, 0)
    plain = np.abs(expected) < 3
    np.testing.assert_allclose(level.features[plain], expected[plain], atol=0.51 / FEATURE_UNIT)
    assert np.ptp(level.weights) == 0 < level.weights.min()
