"""`drmime stack`, `drmime merge` and `drmime stabilize`."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from .common import exit_with_verdicts, print_problems
from .options import (
    PATH,
    combine_options,
    jobs_option,
    method_options,
    output_options,
    parse_outputs,
    parse_settings,
    scheduler_option,
)
from .progress import show_count_progress
from .translation import translate_message

if TYPE_CHECKING:
    from drmime.transforms.series import Series, SeriesKind

SERIES_KINDS: dict[str, "SeriesKind"] = {"stack": "sections", "merge": "rounds", "stabilize": "movie"}

_OUTPUT_SUFFIXES = {"stack": "stacked", "merge": "merged", "stabilize": "stabilized"}
_OPTIONAL_KEYWORDS = ("reference", "channel", "mask", "plane", "crop", "jobs", "scheduler")


def _make_series_options(command: str, default_reference: str) -> Any:
    output_help = f"Directory to write, or to resume.  [default: FIRST_{_OUTPUT_SUFFIXES[command]}]"
    return combine_options(
        click.option("-o", "--output", type=PATH, metavar="DIR", help=output_help),
        click.option(
            "--reference", metavar="NAME|INDEX", help=f"The image to hold still.  [default: {default_reference}]"
        ),
        click.option(
            "--channel",
            multiple=True,
            metavar="C",
            help="The channel to match on: a name, or an index from 0. Give it once, or once for each file.",
        ),
        click.option(
            "--mask",
            type=PATH,
            multiple=True,
            metavar="FILE",
            help="An image that is non-zero where pixels count. Give it once, or once for each file.",
        ),
        click.option("--plane", metavar="P", help="The plane to match on, if each image is a stack: 3, or Z=3."),
        click.option("--crop", is_flag=True, help="Crop to the area that all images cover."),
        jobs_option,
        method_options,
        output_options,
    )


@click.command("stack")
@click.argument("images", metavar="IMAGE...|STACK", type=PATH, nargs=-1, required=True)
@_make_series_options("stack", "none; the least deformed frame")
@scheduler_option
def stack_sections(images: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Align serial sections, given in order, into one Z stack.

    Writes aligned.ome.tif, results.csv, report.html and series.json. Exits with 3 if a section is not to be trusted.
    Run it again to resume.

    \b
    Examples:
      drmime stack sections/*.svs -o stacked
      drmime stack serial_em.tif --model rigid --reference 10
    """
    _run_series_command("stack", images, output, options)


@click.command("merge")
@click.argument("images", metavar="IMAGE...", type=PATH, nargs=-1, required=True)
@_make_series_options("merge", "the first")
@scheduler_option
def merge_rounds(images: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Align imaging rounds or stains into one image with all their channels.

    Rounds are matched on their nuclear channel, or on the channels that they share. Writes aligned.ome.tif,
    results.csv, report.html and series.json. Exits with 3 if a round is not to be trusted. Run it again to resume.

    \b
    Examples:
      drmime merge round1.ome.tif round2.ome.tif round3.ome.tif -o merged
      drmime merge cycle*.ome.tif --channel 0 --reference 2
    """
    _run_series_command("merge", images, output, options)


@click.command("stabilize")
@click.argument("images", metavar="MOVIE", type=PATH, nargs=-1, required=True)
@_make_series_options("stabilize", "none; the mean position")
def stabilize_movie(images: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Remove drift, jitter and deformation from a time series.

    MOVIE is one file, or several in order; its frames may be volumes. All channels follow the matched one. Writes
    aligned.ome.tif, results.csv, report.html and series.json. Exits with 3 if a frame is not to be trusted. Run it
    again to resume.

    \b
    Examples:
      drmime stabilize calcium.tif
      drmime stabilize bold.nii.gz --model rigid
      drmime stabilize cells.ome.tif --channel mCherry --model translation --crop -o stabilized
    """
    _run_series_command("stabilize", images, output, options)


def _run_series_command(command: str, images: Sequence[Path], output: Path | None, options: dict[str, Any]) -> NoReturn:
    if options["crop"] and options["widen"]:
        raise click.UsageError("Give --crop or --widen, not both.")
    from drmime.transforms.series import strip_suffix

    output = output or Path(f"{strip_suffix(images[0].name)}_{_OUTPUT_SUFFIXES[command]}")
    _, verdict = register_series_and_summarize(command, images, output, options)
    exit_with_verdicts([verdict])


def register_series_and_summarize(
    command: str, images: Sequence[Path], output_directory: Path, options: dict[str, Any]
) -> tuple["Series", str]:
    """Register with progress, and print the summary. Also returns the worst verdict."""
    from drmime.series.directory import list_output_names
    from drmime.series.runner import register_series

    from .messages import limit_repeated_messages

    start_time, outputs = time.perf_counter(), parse_outputs(options)
    with limit_repeated_messages(), show_count_progress() as progress:
        series = register_series(
            images,
            SERIES_KINDS[command],
            parse_settings(options),
            options["device"],
            options["seed"],
            output=output_directory,
            outputs=outputs,
            overwrite=options["overwrite"],
            progress=progress,
            format_reason=partial(translate_message, click.get_current_context()),
            **{name: options[name] for name in _OPTIONAL_KEYWORDS if options.get(name)},
        )
    noun, alignments = f"{series.image_noun}s", zip(series.names, series.alignments, strict=True)
    problems = [
        f"{name}: {alignment.verdict}: {alignment.reason}"
        for name, alignment in alignments
        if alignment.verdict != "ok"
    ]
    print_problems(problems)
    click.echo(f"{len(series)} {noun}: {len(series) - len(problems)} ok, {len(problems)} unreliable.")
    channels = dict.fromkeys(", ".join(image.matched_channels) for image in series.images)
    click.echo(f"Matched on channels: {'; '.join(channels)}.")
    click.echo(f"Took {time.perf_counter() - start_time:.1f} s on device {series.device}.")
    click.echo(
        f"Wrote {', '.join(list_output_names(outputs, series.grid))} in {click.format_filename(output_directory)}"
    )
    return series, "unreliable" if problems else "ok"
