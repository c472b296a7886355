"""A transform in the form that point files are rewritten with."""

from dataclasses import replace

import numpy as np

from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import make_translation, project_points
from drmime.geometry.point_map import PointMap
from drmime.resampling.options import OTHER_SIDE, Side
from drmime.transforms.transform import Transform


def create_point_map(
    transform: Transform, source: Side, *, physical: bool = False, corner_origin: bool = False, quality: bool = False
) -> PointMap:
    """Map points of the image `source` into the other image.

    With `corner_origin`, coordinates are measured from the corner of the first pixel instead of its centre.
    `quality` sets `PointMap.is_verified`.
    """
    to_file = {side: transform.get_coordinate_matrix(side, physical=physical) for side in OTHER_SIDE}
    if corner_origin:
        half_pixel = make_translation(np.full(transform.fixed.dimension, 0.5))
        to_file = {side: matrix @ half_pixel for side, matrix in to_file.items()}
    mapping = CompositeTransform([np.linalg.inv(to_file["fixed"]), transform.mapping, to_file["moving"]])
    point_map = PointMap.from_mapping(mapping, to_fixed=source == "moving")
    pixel_size = np.linalg.norm(to_file[OTHER_SIDE[source]][:-1, :-1], axis=0).min()

    def is_verified(points: np.ndarray) -> np.ndarray:
        return transform.is_verified(project_points(np.linalg.inv(to_file[source]), points), source)

    if quality:
        is_verified(np.empty((0, transform.fixed.dimension)))  # Raises without a quality map, also for an empty file.
    return replace(point_map, output_pixel_size=float(pixel_size), is_verified=is_verified if quality else None)
