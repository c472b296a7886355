"""The 2-D registration methods that drmime is compared with: SIFT, elastix, and SIFT followed by elastix.

    python benchmarks/peers.py {sift,elastix} FIXED MOVING OUTPUT.tif

The command writes the warped moving image, for timing a whole process: at full size for SIFT, and in grey at the
working size for elastix. A parameter that is not set here has its library's default.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

WORKING_SIZE = 1024
"""The longest side of both images after downscaling, in pixels."""
MAX_KEYPOINTS = 5000
MAX_DISTANCE_RATIO = 0.8
"""Between the best and the second-best descriptor match."""
INLIER_THRESHOLD = 5.0
"""In pixels at the working size."""
MAX_BACKGROUND_INTENSITY = 10
MASK_EROSION_SIZE = 15


class Registration(NamedTuple):
    to_moving: Callable[[np.ndarray], np.ndarray]
    """Transforms (N, 2) full-size (x, y) points from the fixed to the moving image."""
    warp_moving: Callable[[], np.ndarray] | None = None


def read_image(path):
    """Decode to 8-bit BGR. Landmarks refer to the stored pixels, so the EXIF orientation is ignored."""
    image = cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise OSError(f"{path}: OpenCV cannot read it")
    return image


def register_sift(fixed, moving):
    """Fit a homography to SIFT matches by MAGSAC. It is the identity if there are too few matches."""
    (fixed_grey, moving_grey), scale = _downscale_to_grey(fixed, moving)
    detector = cv2.SIFT_create(nfeatures=MAX_KEYPOINTS)
    fixed_keypoints, fixed_descriptors = detector.detectAndCompute(_equalize_contrast(fixed_grey), None)
    moving_keypoints, moving_descriptors = detector.detectAndCompute(_equalize_contrast(moving_grey), None)
    matches, homography = [], None
    if min(len(fixed_keypoints), len(moving_keypoints)) > 4:
        matches = [
            (fixed_keypoints[best.queryIdx].pt, moving_keypoints[best.trainIdx].pt)
            for best, second in cv2.BFMatcher().knnMatch(fixed_descriptors, moving_descriptors, k=2)
            if best.distance < MAX_DISTANCE_RATIO * second.distance
        ]
    if len(matches) >= 4:
        fixed_xy, moving_xy = _rescale_points(np.swapaxes(matches, 0, 1), 1 / scale)
        homography = cv2.findHomography(fixed_xy, moving_xy, cv2.USAC_MAGSAC, INLIER_THRESHOLD / scale)[0]
    if homography is None:
        homography = np.eye(3)
    return Registration(
        lambda xy: cv2.perspectiveTransform(np.array([xy], float), homography)[0],
        lambda: cv2.warpPerspective(
            moving, homography, fixed.shape[1::-1], flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        ),
    )


def register_elastix(fixed, moving):
    """Run elastix's default translation, affine and B-spline stages, from aligned image centres."""
    images, scale = _downscale_to_grey(fixed, moving)
    stages = ["translation", "affine", "bspline"]
    return _run_elastix(images, scale, stages, level_count=4, knot_spacing=64.0, align_centres=True)


def register_sift_elastix(fixed, moving):
    """Refine SIFT's homography by elastix's B-spline stage, on equalized images and within their common foreground."""
    linear = register_sift(fixed, moving)
    images, scale = _downscale_to_grey(fixed, linear.warp_moving())
    foreground = (np.minimum(*images) > MAX_BACKGROUND_INTENSITY).astype(np.uint8)
    mask = cv2.erode(foreground, cv2.getStructuringElement(cv2.MORPH_RECT, (MASK_EROSION_SIZE, MASK_EROSION_SIZE)))
    equalized = map(_equalize_contrast, images)
    deformation = _run_elastix(equalized, scale, ["bspline"], level_count=3, knot_spacing=192.0, mask=mask)
    return Registration(lambda xy: linear.to_moving(deformation.to_moving(xy)))


PEERS = {"sift": register_sift, "elastix": register_elastix, "sift_elastix": register_sift_elastix}
"""Each takes two BGR images, and raises RuntimeError if its optimizer aborts."""


def _downscale_to_grey(*images):
    """Return the grey images and their common scale factor."""
    scale = min(1.0, WORKING_SIZE / max(side for image in images for side in image.shape[:2]))
    resized = (cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for image in images)
    return [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in resized], scale


def _equalize_contrast(grey):
    return cv2.createCLAHE(clipLimit=3.0, tileGridSize=(8, 8)).apply(grey)


def _rescale_points(xy, scale):
    """Scale about the image's outer corner, which is at -0.5."""
    return scale * np.asarray(xy, float) + (scale - 1) / 2


def _run_elastix(images, scale, stages, *, level_count, knot_spacing, align_centres=False, mask=None):
    import itk

    parameters = itk.ParameterObject.New()
    for stage in stages:
        parameters.AddParameterMap(parameters.GetDefaultParameterMap(stage, level_count, knot_spacing))
    if align_centres:
        parameters.SetParameter("AutomaticTransformInitialization", "true")
    fixed, moving = (itk.image_from_array(image.astype(np.float32)) for image in images)
    method = itk.ElastixRegistrationMethod.New(fixed, moving, parameter_object=parameters, log_to_console=False)
    if mask is not None:
        method.SetFixedMask(itk.image_from_array(mask))
    method.Update()

    def transform_points(xy):
        transform = method.GetCombinationTransform()
        transformed = [tuple(transform.TransformPoint(point)) for point in _rescale_points(xy, scale).tolist()]
        return _rescale_points(transformed, 1 / scale)

    return Registration(transform_points, lambda: itk.array_from_image(method.GetOutput()))


def main():
    import tifffile

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["sift", "elastix"])
    for name in ("fixed", "moving", "output"):
        parser.add_argument(name, metavar=name.upper())
    options = parser.parse_args()
    try:
        warped = PEERS[options.peer](read_image(options.fixed), read_image(options.moving)).warp_moving()
        tifffile.imwrite(options.output, cv2.cvtColor(warped, cv2.COLOR_BGR2RGB) if warped.ndim == 3 else warped)
    except OSError as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
