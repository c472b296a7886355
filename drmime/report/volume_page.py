"""The report of a pair of volumes: one self-contained page."""

from typing import Any

import numpy as np

from drmime import __version__
from drmime.io.atomic import PathLike, write_bytes
from drmime.preprocessing.inputs import VolumePair
from drmime.report.display import encode_data_uri
from drmime.report.intensities import GREY_LEVELS
from drmime.report.quality import COLOURS
from drmime.report.rendering import write_page
from drmime.report.volume_views import (
    SHEET_COLUMNS,
    View,
    compute_start_matrix,
    create_scene,
    create_sheet,
    create_views,
)
from drmime.transforms.quality import Quality
from drmime.transforms.residuals import PointPairs, compute_residuals
from drmime.transforms.transform import Transform

_FRACTION_SAMPLES_PER_AXIS = 96


def write_volume_page(
    pair: VolumePair,
    transform: Transform,
    path: PathLike,
    *,
    thumbnail: PathLike | None = None,
    landmarks: PointPairs | None = None,
) -> None:
    """See `write_report`. `landmarks` adds their mean residual."""
    fixed, moving = pair.fixed, pair.moving
    start, uses_headers = compute_start_matrix(transform.fixed, transform.moving)
    try:
        views = create_views(fixed, moving, transform, start)
    finally:  # If a changed file made a read fail, the change is the cause to report.
        fixed.image.check_unchanged()
        moving.image.check_unchanged()
    if thumbnail is not None:
        write_bytes(thumbnail, views[0].encode_thumbnail())
    curves = create_scene(create_sheet(views[0].fixed), create_sheet(views[0].after)).intensity_curves
    viewer_data = {
        "size": transform.fixed.size,
        "sheetColumns": SHEET_COLUMNS,
        "curves": [np.interp(range(256), GREY_LEVELS, 255 * curve).astype(int).tolist() for curve in curves],
        "colours": [COLOURS[state] for state in sorted(Quality)],
        "views": list(map(_encode_view, views)),
    }
    write_page(
        "volume.html",
        path,
        version=__version__,
        fixed=fixed,
        moving=moving,
        transform=transform,
        views=views,
        viewer_data=viewer_data,
        uses_headers=uses_headers,
        pose=_describe_pose(transform),
        fractions=_measure_quality_fractions(transform),
        quality_colours=COLOURS,
        residuals=compute_residuals(transform, landmarks) if landmarks and len(landmarks[0]) else None,
    )


def _encode_view(view: View) -> dict[str, Any]:
    layers = {"fixed": view.fixed, "before": view.before, "after": view.after}
    sheets = {name: encode_data_uri(create_sheet(slices), "jpeg") for name, slices in layers.items()}
    if view.quality is not None:
        sheets["quality"] = encode_data_uri(create_sheet(view.quality), "png")
    return {"axes": view.axes, "signs": view.signs, "positions": view.positions, "sheets": sheets}


def _describe_pose(transform: Transform) -> dict[str, float]:
    """The linear part's rotation in degrees and its scale. A reflection is removed along the most reversed axis."""
    linear = transform.mapping.matrix
    if transform.fixed.unit == transform.moving.unit:
        linear = transform.moving.physical_from_pixel @ linear @ transform.fixed.pixel_from_physical
    left, scales, right = np.linalg.svd(linear[:3, :3])
    rotation = left @ right
    if np.linalg.det(rotation) < 0:
        rotation[:, np.diag(rotation).argmin()] *= -1
    angle = np.degrees(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1)))
    return {"rotation": float(angle), "scale": float(np.cbrt(scales.prod()))}


def _measure_quality_fractions(transform: Transform) -> dict[str, float] | None:
    """The fraction of the fixed volume in each state, by lower-case name."""
    if transform.quality is None:
        return None
    centres = (np.arange(_FRACTION_SAMPLES_PER_AXIS) + 0.5) / _FRACTION_SAMPLES_PER_AXIS
    labels = transform.quality.get_lattice_labels([centres * side - 0.5 for side in transform.fixed.size])
    return {state.name.lower(): float(np.mean(labels == state)) for state in Quality}
