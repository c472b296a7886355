import numpy as np
import pytest
from scipy import interpolate, ndimage

from drmime.resampling.interpolation import Positions, resample_pixels

DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float16", "float32", "float64"]


def make_random_pixels(dtype, shape):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.random(shape) < 0.5 if dtype.kind == "b" else random.normal(0, 100, shape).astype(dtype)


def make_curved_positions(shape, source):
    """The y and x of each output pixel. They reach a little past the source."""
    spread = (np.moveaxis(np.indices(shape), 0, -1) / shape * 1.3 - 0.15) * source
    return np.moveaxis(spread + np.random.default_rng(1).normal(0, 0.4, spread.shape), -1, 0)


def resample_into_window(backend, pixels, positions, interpolation, fill):
    """The result, as a window of a larger image, and where it comes from inside `pixels`."""
    uploaded, shape = Positions.upload(backend, np.dstack(positions[::-1])), positions.shape[1:]
    around, valid = np.zeros((shape[0] + 2, shape[1] + 2, pixels.shape[2]), pixels.dtype), np.empty((*shape, 1), bool)
    window = np.pad(pixels, ((0, 0), (1, 2), (0, 0)))[:, 1:-2]
    resample_pixels(window, uploaded, around[1:-1, 1:-1], interpolation=interpolation, fill=fill, backend=backend)
    resample_pixels(
        np.ones((*pixels.shape[:2], 1), bool), uploaded, valid, interpolation="nearest", fill=[0], backend=backend
    )
    assert not around[[0, -1]].any() and not around[:, [0, -1]].any()
    return around[1:-1, 1:-1], valid[..., 0]


def interpolate_catmull_rom(plane, positions):
    def weights(count, at):
        samples = np.pad(np.eye(count), ((1, 1), (0, 0)), mode="edge")
        spline = interpolate.CubicHermiteSpline(np.arange(count), samples[1:-1], (samples[2:] - samples[:-2]) / 2)
        return spline(np.clip(at, 0, count - 1))

    return np.einsum("yxi,ij,yxj->yx", weights(len(plane), positions[0]), plane, weights(plane.shape[1], positions[1]))


def assert_matches_scipy(backend, pixels, shape, interpolation):
    positions, fill = make_curved_positions(shape, pixels.shape[:2]), pixels[0, 0]
    warped, valid = resample_into_window(backend, pixels, positions, interpolation, fill)
    assert (warped.dtype, warped.shape) == (pixels.dtype, (*shape, pixels.shape[2]))
    assert (warped[~valid] == fill).all()

    # Rounding may put a position that is halfway between two pixels on either side.
    clear = (np.abs(positions % 1 - 0.5) > 1e-4).all(axis=0)
    inside = ((positions > -0.5) & (positions < np.reshape(pixels.shape[:2], (2, 1, 1)) - 0.5)).all(axis=0)
    np.testing.assert_array_equal(valid[clear], inside[clear])
    if interpolation == "nearest":
        rows, columns = np.rint(positions[:, valid & clear]).astype(int)
        np.testing.assert_array_equal(warped[valid & clear], pixels[rows, columns])
        return
    for actual, plane in zip(np.moveaxis(warped, -1, 0), np.moveaxis(pixels.astype(float), -1, 0), strict=True):
        linear = ndimage.map_coordinates(plane, positions, order=1, mode="nearest")
        expected = linear if interpolation == "linear" else interpolate_catmull_rom(plane, positions)
        if pixels.dtype.kind in "iu":
            expected = np.clip(expected, np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        rounding = 0.5 if pixels.dtype.kind != "f" else np.finfo(pixels.dtype).eps * np.abs(plane).max()
        np.testing.assert_allclose(actual[valid], expected[valid], rtol=0, atol=rounding + 2e-5 * np.ptp(plane))


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_agrees_with_scipy(backend, dtype, interpolation, sized):
    assert_matches_scipy(backend, make_random_pixels(dtype, (13, 11, 3)), sized((21, 301), (4, 17)), interpolation)


@pytest.mark.parametrize(
    ("source", "shape"), [((1, 1, 1), (3, 2)), ((2, 9, 2), (1, 33)), ((7, 1, 4), (9, 1)), ((6, 5, 7), (5, 17))]
)
def test_odd_shapes_agree_with_scipy(backend, source, shape):
    assert_matches_scipy(backend, make_random_pixels("uint8", source), shape, "linear")


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
def test_the_identity_keeps_every_value_and_does_not_spread_nan(backend, interpolation):
    pixels = make_random_pixels("float32", (5, 19, 1))
    pixels[2, 3] = np.nan
    warped, valid = resample_into_window(backend, pixels, np.indices((5, 19)), interpolation, [0])
    assert valid.all()
    np.testing.assert_array_equal(warped, pixels)
