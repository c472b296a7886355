"""`drmime demo`."""

from pathlib import Path
from typing import Any, NoReturn

import click

from .common import exit_with_verdicts, get_distance_unit
from .options import PATH, method_options, output_options, parse_settings
from .register import register_and_summarize
from .series import SERIES_KINDS, register_series_and_summarize


@click.command("demo")
@click.argument("command", type=click.Choice(["register", "volumes", *SERIES_KINDS]), default="register")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="DIR",
    help="Directory to write.  [default: drmime-demo for register, else drmime-demo-volumes and so on]",
)
@method_options
@output_options
def run_demo(command: str, output: Path | None, **options: Any) -> None:
    """Run a command on sample images whose true maps are known.

    The images are made from a stained section in scikit-image: a rotated, deformed and recoloured pair for register
    (the default), sections for stack, rounds for merge, or a noisy movie for stabilize. volumes registers a generated
    pair of NIfTI volumes. The images are written beside the results, so that the other commands can be tried on them.

    \b
    Examples:
      drmime demo -o demo
      drmime demo volumes -o volume-demo
      drmime demo stabilize -o movie-demo
    """
    from drmime.outputs.demo import write_demo_pair

    parse_settings(options)  # Validate the settings before anything is written.
    if output is None:
        output = Path("drmime-demo" if command == "register" else f"drmime-demo-{command}")
    if command in SERIES_KINDS:
        _run_series_demo(command, output, options)
    inputs, sample = write_demo_pair(output, options["overwrite"], is_volume=command == "volumes")
    result = register_and_summarize(inputs, output, options)
    error, unit = sample.error(result.transform.to_fixed), get_distance_unit(result.transform.fixed.dimension)
    click.echo(f"The map found is {error:.2f} {unit} from the true one, on average.")
    exit_with_verdicts([result.verdict])


def _run_series_demo(command: str, output: Path, options: dict[str, Any]) -> NoReturn:
    from drmime.series.demo import measure_error, write_demo_series

    paths, true_maps = write_demo_series(SERIES_KINDS[command], output, options["overwrite"])
    series, verdict = register_series_and_summarize(command, paths, output, options)
    click.echo(f"The maps found are {measure_error(series, true_maps):.2f} px from the true ones, on average.")
    exit_with_verdicts([verdict])
