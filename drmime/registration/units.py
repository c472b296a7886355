"""Convert between an image's stored pixels and the isotropic coordinates in which it is registered."""

from dataclasses import replace

import numpy as np

from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Mapping, project_points
from drmime.preprocessing.isotropy import IsotropicSource
from drmime.preprocessing.levels import Window
from drmime.registration.alignment import Alignment


def convert_alignment(alignment: Alignment, fixed: IsotropicSource, moving: IsotropicSource) -> Alignment:
    """`alignment`, which is in isotropic coordinates, in the images' stored pixels."""
    mapping, quality, to_stored = alignment.mapping, alignment.quality, np.linalg.inv(fixed.from_stored)

    def convert_window(window: Window) -> Window:
        left, top, right, bottom = project_points(to_stored, np.reshape(window, (2, 2))).ravel().tolist()
        return left, top, right, bottom

    if not isinstance(mapping, Mapping):
        mapping = CompositeTransform([fixed.from_stored, mapping, np.linalg.inv(moving.from_stored)])
    elif max(*fixed.factors, *moving.factors) > 1:
        deformation = mapping.deformation and replace(
            mapping.deformation,
            box=convert_window(mapping.deformation.box),
            corners=mapping.deformation.corners / fixed.factors,
            centres=mapping.deformation.centres / fixed.factors,
        )
        mapping = Mapping(np.linalg.inv(moving.from_stored) @ mapping.matrix @ fixed.from_stored, deformation)
    return replace(
        alignment, mapping=mapping, quality=quality and replace(quality, window=convert_window(quality.window))
    )
