"""`drmime batch`."""

import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .common import exit_with_verdicts, print_problems
from .options import (
    PATH,
    jobs_option,
    method_options,
    output_options,
    parse_outputs,
    parse_selection,
    parse_settings,
    scheduler_option,
    selection_options,
)
from .progress import show_count_progress
from .translation import translate_message

if TYPE_CHECKING:
    from drmime.batch.runner import BatchResult


@click.command("batch")
@click.argument("source", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="Directory to write, or to resume.")
@click.option("--fixed", type=PATH, metavar="FILE", help="The image to align a directory of images with.")
@click.option("--physical", is_flag=True, help="The table's points are physical coordinates, not pixels.")
@jobs_option
@scheduler_option
@method_options
@selection_options
@output_options
def run_batch(source: Path, output: Path, **options: Any) -> None:
    """Align many pairs; run it again to resume.

    SOURCE is a CSV or .xlsx table with the columns fixed and moving, a directory of images with --fixed, a FIRE
    directory or an ANHIR cover table. Each pair gets a directory in DIR and a row in DIR/results.csv.

    A table may also have name, model, and fixed_ or moving_ followed by points, labels, start_points, mask, channel
    or plane. Editing such an option redoes that pair; other columns are copied to results.csv. With --overwrite, the
    finished pairs whose images or settings have changed are done again.

    \b
    Examples:
      drmime batch pairs.csv -o results
      drmime batch sections/ --fixed sections/he.tif -o results
      drmime batch FIRE/ -o results --no-images --scheduler tcp://127.0.0.1:8786
    """
    from drmime.batch.runner import register_batch

    from .messages import limit_repeated_messages

    start_time = time.perf_counter()
    with limit_repeated_messages(), show_count_progress() as progress:
        result = register_batch(
            source,
            output,
            parse_settings(options),
            selection=parse_selection(options),
            outputs=parse_outputs(options),
            progress=progress,
            format_reason=partial(translate_message, click.get_current_context()),
            **{
                name: options[name]
                for name in ("device", "seed", "fixed", "physical", "jobs", "scheduler", "overwrite")
            },
        )
    _print_summary(result, time.perf_counter() - start_time)
    exit_with_verdicts("error" if row.name in result.unverified else row.verdict for row in result.rows)


def _print_summary(result: "BatchResult", seconds: float) -> None:
    flagged_rows = sorted((row for row in result.rows if row.verdict != "ok"), key=lambda row: row.verdict)
    problems = [f"{name}: kept, but not compared with its inputs: {cause}" for name, cause in result.unverified.items()]
    problems += [f"{row.name}: {row.verdict}: {row.reason}" for row in flagged_rows]
    print_problems(problems)
    counts = Counter(row.verdict for row in result.rows)
    count_labels = [f"{counts['ok']} ok", f"{counts['unreliable']} unreliable", f"{counts['error']} failed"]
    notes = {"mirrored": sum(bool(row.mirrored) for row in result.rows), "kept from an earlier run": result.kept}
    suffix = "".join(f"; {count} {note}" for note, count in notes.items() if count)
    click.echo(f"{len(result.rows)} pair{'s' * (len(result.rows) > 1)}: {', '.join(count_labels)}{suffix}.")
    if result.device:
        click.echo(f"Took {seconds:.1f} s on {result.device}.")
    click.echo(f"Results are in {click.format_filename(result.path / 'results.csv')}")
