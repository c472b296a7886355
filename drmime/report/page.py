"""A pair's report: one self-contained page."""

from pathlib import Path

from drmime import __version__
from drmime.io.atomic import PathLike, atomic_path
from drmime.io.batch_results import REPORT_PATHS
from drmime.io.point_arrays import convert_points
from drmime.preprocessing.inputs import VolumePair
from drmime.registration.result import PairResult
from drmime.report import figures, points, views
from drmime.report.command import RegisterCommand
from drmime.report.quality import COLOURS, create_quality_figure
from drmime.report.rendering import write_page
from drmime.transforms.residuals import PointPairs


def write_report(result: PairResult, path: PathLike, *, thumbnail: PathLike | None = None) -> None:
    """Write or replace the report of a registration, as one self-contained HTML page.

    Parameters
    ----------
    result : Result
        The return value of `drmime.register`. Its images are read again for the full-size details.
    path : path-like
        The page to write.
    thumbnail : path-like, optional
        Also write a JPEG of the overlay, at most 256 pixels on a side.

    Raises
    ------
    DrmimeError
        If an image file has changed since the registration, or an output cannot be written.

    Examples
    --------
    >>> write_report(drmime.register("fixed.tif", "moving.tif"), "report.html")
    """
    write_pair_page(result, path, thumbnail=thumbnail)


def write_pair_page(
    result: PairResult,
    path: PathLike,
    *,
    thumbnail: PathLike | None = None,
    landmarks: PointPairs | None = None,
    command: RegisterCommand | None = None,
) -> None:
    """See `write_report`. Without `command`, the point editor gives the `start=` argument of `register` instead."""
    if isinstance(result.pair, VolumePair):
        from drmime.report.volume_page import write_volume_page

        write_volume_page(result.pair, result.transform, path, thumbnail=thumbnail, landmarks=landmarks)
        return
    fixed, moving, transform = result.pair.fixed, result.pair.moving, result.transform
    mapping, side = transform.mapping, transform.settings["pyramid"]["size"]
    quality = create_quality_figure(transform.quality, fixed.size) if transform.quality else None
    failure_xy = quality.failure_xy if quality and transform.quality and transform.quality.has_failed_area else None
    try:
        before, after, moving_preview = views.create_overview_scenes(fixed, moving, mapping.to_moving, side)
        details = views.create_details(fixed, moving, mapping.to_moving, after, failure_xy)
    finally:  # If a changed file made a read fail, the change is the cause to report.
        fixed.image.check_unchanged()
        moving.image.check_unchanged()
    if thumbnail is not None:
        with atomic_path(thumbnail) as temporary:
            temporary.write_bytes(after.encode_thumbnail())
    start_points = None
    if result.start and result.start.binding:
        start_points = convert_points(result.start.fixed), convert_points(result.start.moving)
    if command and command.has_directory_names:
        command.write_paths(Path(path).with_name(REPORT_PATHS))
    editor_data = {
        "previews": [points.describe_preview(fixed, after.fixed), points.describe_preview(moving, moving_preview)],
        "points": [xy.tolist() for xy in start_points] if start_points else [[], []],
        "command": command and command.get_page_data(),
        "pathsFile": REPORT_PATHS,
    }
    write_page(
        "report.html",
        path,
        version=__version__,
        fixed=fixed,
        moving=moving,
        transform=transform,
        pose=figures.decompose_pose(mapping, fixed.size, moving.size),
        before=before,
        after=after,
        details=details,
        quality=quality,
        has_failed_area=failure_xy is not None,
        start_residuals=points.create_residual_figure(transform, start_points),
        landmark_residuals=points.create_residual_figure(transform, landmarks),
        max_listed_points=points.MAX_LISTED_POINTS,
        moving_preview=moving_preview,
        editor_data=editor_data,
        command=command,
        quality_colours=COLOURS,
        has_several_channels=any(
            side.image.sample_count * side.image.get_axis_length("C") > 1 for side in (fixed, moving)
        ),
        deformation=figures.create_deformation_figure(mapping, fixed.size, transform.fixed.pixel_size),
        chart=figures.create_convergence_chart(result.alignment.history),
        figures=figures,
    )
