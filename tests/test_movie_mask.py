"""The automatic mask of a movie keeps a static field of view, and never the edge of a moving region."""

import numpy as np
import pytest
from skimage import data

import drmime

SHIFTS = np.random.default_rng(0).integers(-6, 7, (12, 2))


def measure_error(frames):
    series, centre = drmime.register_series(frames, "movie"), np.divide(frames.shape[:0:-1], 2)
    found = np.array([series.get_transform(fixed=0, moving=index).to_fixed(centre) for index in range(len(series))])
    return np.linalg.norm(found - centre - (SHIFTS - SHIFTS[0]), axis=1).max()


def crop_frames(image, left, top, side):
    return np.array([image[top + y : top + y + side, left + x : left + x + side] for x, y in SHIFTS])


@pytest.mark.parametrize(("name", "left", "top", "side"), [("camera", 58, 72, 96), ("astronaut", 222, 177, 64)])
def test_a_flat_region_that_moves_is_not_masked(name, left, top, side):
    image = getattr(data, name)()
    assert measure_error(crop_frames(image if image.ndim == 2 else image[..., 1], left, top, side)) < 0.4


@pytest.mark.parametrize("photons", [5, 200])
def test_a_static_aperture_is_masked(photons):
    aperture = np.hypot(*(np.mgrid[:128, :128] - 63.5)) < 56
    frames = crop_frames(data.gravel() / 128, 100, 100, 128) * aperture
    assert measure_error(np.random.default_rng(0).poisson(frames * photons).astype(np.uint16)) < (
        0.5 if photons < 10 else 0.15
    )
