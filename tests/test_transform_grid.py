import numpy as np
import pytest
import SimpleITK as sitk
from scipy.stats import ortho_group

from drmime import DrmimeError
from drmime.geometry.grid import ImageGrid


@pytest.mark.parametrize("dimension", [2, 3])
def test_physical_coordinates_equal_those_of_itk(dimension):
    rng = np.random.default_rng(dimension)
    spacing, origin = rng.uniform(0.2, 3, dimension), rng.normal(0, 50, dimension)
    direction, pixels = ortho_group.rvs(dimension, random_state=rng), rng.uniform(-5, 20, (10, dimension))
    grid = ImageGrid((8,) * dimension).with_physical_space(spacing, origin, direction, "mm")
    image = sitk.Image([8] * dimension, sitk.sitkUInt8)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection(direction.ravel().tolist())
    expected = [image.TransformContinuousIndexToPhysicalPoint(pixel) for pixel in pixels.tolist()]
    np.testing.assert_allclose(grid.to_physical(pixels), expected)
    np.testing.assert_allclose(grid.to_pixels(expected), pixels)
    np.testing.assert_allclose(grid.pixel_size, spacing[:2] * 1000)


def test_pixel_size_gives_micrometres_and_print_density_gives_no_spacing():
    grid = ImageGrid((8, 8), (0.5, 0.25))
    assert (grid.to_physical([4, 4]).tolist(), grid.unit) == ([2, 1], "um")
    assert not ImageGrid((8, 8), None, (0.35, 0.35)).has_physical_space


@pytest.mark.parametrize(
    "arguments", [[(1, 0)], [(1, 1, 1)], [1], [(1, 1), (0, np.nan)], [(1, 1), None, [[1, 1], [1, 1]]]]
)
def test_invalid_physical_space_is_refused(arguments):
    with pytest.raises(DrmimeError, match="must be"):
        ImageGrid((8, 8)).with_physical_space(*arguments)
