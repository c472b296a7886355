"""Affine registration by the classical measures, in SimpleITK and elastix, on the masks of `paper`."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from drmime.config.loading import load_settings
from drmime.preprocessing.statistics import compute_statistics

BINS = 32
SAMPLES = 16_000
"""On each level, before the mask. SimpleITK draws them once; elastix draws its default 2048 anew at each step."""
ITERATIONS = 200
COARSEST_SIDE = 60
RIM = load_settings("paper").pyramid.rim

_SIMPLEITK_METRICS = {
    "MSE": lambda method: method.SetMetricAsMeanSquares(),
    "NCC": lambda method: method.SetMetricAsCorrelation(),
    "MMI": lambda method: method.SetMetricAsMattesMutualInformation(BINS),
    "JHMI": lambda method: method.SetMetricAsJointHistogramMutualInformation(BINS),
}


class MaskedImage(NamedTuple):
    grey: np.ndarray
    mask: np.ndarray
    to_full: np.ndarray
    """3 x 3, from its pixels to the full-size image's."""


def register_affine(measure, pair, size, green=False):
    """The 3 x 3 map from fixed to moving full-size pixels, from an identity start. Raises RuntimeError on failure."""
    step = max(1, max(*pair.fixed.size, *pair.moving.size) / size)
    fixed, moving = (_preprocess_image(side.overview(size), step, green) for side in (pair.fixed, pair.moving))
    levels = max(1, 1 + int(np.log2(max(fixed.grey.shape) / COARSEST_SIDE)))
    transform_point = (
        _register_elastix(fixed, moving, levels)
        if measure == "NMI"
        else _register_simpleitk(fixed, moving, levels, measure)
    )
    origin, x, y = (np.array(transform_point(point)) for point in ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0)))
    matrix = np.vstack([np.column_stack([x - origin, y - origin, origin]), [0, 0, 1]])
    return moving.to_full @ matrix @ np.linalg.inv(fixed.to_full)


def _preprocess_image(region, step, green):
    """drmime's grey or the green, with zero mean and unit variance inside the mask, in pixels `step` apart."""
    statistics = compute_statistics(region, automatic_mask=True, rim=RIM)
    extent = np.multiply(region.pixels.shape[1::-1], region.step)
    size = tuple(np.round(extent / step).astype(int).clip(1).tolist())
    weights = statistics.structure
    if green and len(weights) == 3 and weights[1]:
        weights = np.array([0, 1, 0]) / statistics.samples[:, 1].std()
    grey = region.pixels @ weights.astype(np.float32) - np.float32(statistics.centre @ weights)
    grey = np.array(Image.fromarray(grey.astype(np.float32)).resize(size, Image.Resampling.BOX))
    mask = np.array(Image.fromarray(statistics.mask).resize(size, Image.Resampling.NEAREST))
    # The toolkits blur across a mask's edge, which would bring the black rim back in on the coarse levels.
    nearest_inside = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    to_full = np.diag([*(extent / size), 1])
    to_full[:2, 2] = (extent / size - 1) / 2 + region.origin
    return MaskedImage(grey[tuple(nearest_inside)], mask.astype(np.uint8), to_full)


def _register_simpleitk(fixed, moving, levels, measure):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    affine = sitk.AffineTransform(2)
    affine.SetCenter([(side - 1) / 2 for side in fixed.grey.shape[::-1]])
    for level in reversed(range(levels)):
        _optimize_level(fixed, moving, measure, affine, 2**level)
    return affine.TransformPoint


def _optimize_level(fixed, moving, measure, transform, shrink):
    """Improve `transform` in place on one level, with a first step of one of that level's pixels."""
    method = sitk.ImageRegistrationMethod()
    _SIMPLEITK_METRICS[measure](method)
    method.SetMetricFixedMask(sitk.GetImageFromArray(fixed.mask))
    method.SetMetricMovingMask(sitk.GetImageFromArray(moving.mask))
    method.SetMetricSamplingStrategy(method.RANDOM if fixed.grey.size > SAMPLES * shrink**2 else method.NONE)
    method.SetMetricSamplingPercentage(min(1, SAMPLES * shrink**2 / fixed.grey.size), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([shrink])
    method.SetSmoothingSigmasPerLevel([shrink / 2])
    method.SetOptimizerAsRegularStepGradientDescent(
        shrink, 0.01 * shrink, ITERATIONS, relaxationFactor=0.7, gradientMagnitudeTolerance=1e-12
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(sitk.GetImageFromArray(fixed.grey), sitk.GetImageFromArray(moving.grey))


def _register_elastix(fixed, moving, levels):
    """Its default affine set-up, with the measure that SimpleITK lacks."""
    import itk

    parameters = itk.ParameterObject.New()
    overrides = {
        "Metric": "NormalizedMutualInformation",
        "NumberOfHistogramBins": BINS,
        "MaximumNumberOfIterations": ITERATIONS,
        "AutomaticTransformInitialization": "false",
        "RequiredRatioOfValidSamples": 0.05,
        "WriteResultImage": "false",
    }
    affine = parameters.GetDefaultParameterMap("affine", levels)
    for name, value in overrides.items():
        affine[name] = [str(value)]
    parameters.AddParameterMap(affine)
    images = (itk.image_from_array(side.grey) for side in (fixed, moving))
    method = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters, log_to_console=False)
    method.SetFixedMask(itk.image_from_array(fixed.mask))
    method.SetMovingMask(itk.image_from_array(moving.mask))
    method.SetNumberOfThreads(1)
    method.Update()
    return lambda point: list(method.GetCombinationTransform().TransformPoint(point))
