"""`drmime register`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .common import exit_with_verdicts, get_distance_unit
from .options import (
    PATH,
    method_options,
    output_options,
    parse_outputs,
    parse_selection,
    parse_settings,
    selection_options,
)
from .progress import show_stage_progress
from .translation import translate_message

if TYPE_CHECKING:
    from drmime.api import Result
    from drmime.outputs.pair import Inputs, Start


@click.command("register")
@click.argument("fixed", type=PATH)
@click.argument("moving", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Directory to write.  [default: MOVING_to_FIXED]")
@method_options
@selection_options
@click.option("--start", type=PATH, metavar="FILE", help="Start from a saved transform instead of searching.")
@click.option(
    "--start-points",
    type=(PATH, PATH),
    metavar="FIXED_FILE MOVING_FILE",
    help="Start from a few landmarks, paired by row.",
)
@output_options
def register_images(
    fixed: Path,
    moving: Path,
    output: Path | None,
    start: Path | None,
    start_points: tuple[Path, Path] | None,
    **options: Any,
) -> None:
    """Align the MOVING image with the FIXED one.

    Two volumes are aligned in 3-D, unless a plane is chosen. Writes warped.tif (warped.nii.gz for medical volumes),
    transform.json and report.html. Exits with 3 if the alignment is not to be trusted.

    \b
    Examples:
      drmime register fixed.tif moving.tif
      drmime register round1.ome.tif round2.ome.tif --fixed-channel DAPI --model rigid
      drmime register t1.nii.gz t2.nii.gz
      drmime register he.svs ihc.svs --start-points he.csv ihc.csv -o second_try
    """
    if start and start_points:
        raise click.UsageError("Give --start or --start-points, not both.")
    from drmime.outputs.pair import Inputs, make_default_name

    inputs = Inputs(fixed, moving, parse_selection(options))
    result = register_and_summarize(
        inputs, output or Path(make_default_name(fixed, moving)), options, start or start_points
    )
    exit_with_verdicts([result.verdict])


def register_and_summarize(
    inputs: "Inputs", output_directory: Path, options: dict[str, Any], start: "Start | None" = None
) -> "Result":
    """Register with progress, and print the summary."""
    from drmime.batch.folder import find_pair_landmarks
    from drmime.io.batch_results import MANIFEST, REPORT
    from drmime.outputs.pair import register_files

    start_time, outputs = time.perf_counter(), parse_outputs(options)
    resolved_directory = Path(os.path.abspath(output_directory))
    is_in_batch = os.path.isfile(resolved_directory.parent / MANIFEST)
    with show_stage_progress() as progress:
        result = register_files(
            inputs,
            output_directory,
            parse_settings(options),
            options["device"],
            options["seed"],
            outputs=outputs,
            start=start,
            overwrite=options["overwrite"],
            thumbnail=is_in_batch,
            landmarks=find_pair_landmarks(resolved_directory, (inputs.fixed.name, inputs.moving.name)),
            progress=progress,
        )
    if is_in_batch:
        from drmime.batch.adoption import update_parent_batch

        update_parent_batch(resolved_directory, inputs, result.transform)
    click.echo(f"{result.verdict}: {translate_message(click.get_current_context(), result.reason)}")
    if (quality := result.transform.quality) and quality.has_failed_area:
        report_advice = f"{REPORT} shows where, and " if outputs.includes_report else ""
        click.echo(
            f"The match failed locally in {quality.failed_fraction:.0%} of the area that could be compared; "
            f"{report_advice}`drmime points --quality` marks the points there."
        )
    if result.transform.mirrored:
        click.echo("The moving image is mirrored.")
    if "start_residual_max" in (evidence := result.transform.evidence):
        mean, maximum = evidence["start_residual_mean"], evidence["start_residual_max"]
        unit = get_distance_unit(result.transform.fixed.dimension)
        residuals = f"mean {mean:.1f} {unit}, maximum {maximum:.1f} {unit}"
        click.echo(f"Residuals at the start points, in the fixed image: {residuals}.")
    channels = (f"{role} {', '.join(labels)}" for role, labels in result.transform.matched_channels.items())
    click.echo(f"Matched on channels: {'; '.join(channels)}.")
    click.echo(f"Took {time.perf_counter() - start_time:.1f} s on device {result.transform.device}.")
    click.echo(f"Wrote {', '.join(outputs.list_names(result.pair))} in {click.format_filename(output_directory)}")
    return result
