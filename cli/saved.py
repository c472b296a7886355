"""Arguments and checks common to the commands that apply a saved transform."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import click

from .common import exit_with_verdicts, print_message

if TYPE_CHECKING:
    from drmime.resampling.options import Side
    from drmime.transforms.series import Series
    from drmime.transforms.transform import Transform

SIDES = click.Choice(["moving", "fixed"])

transform_argument = click.argument("transform_file", metavar="TRANSFORM")
output_option = click.option("-o", "--output", required=True, metavar="FILE", help="The file to write.")


def is_series(path: str) -> bool:
    """Whether TRANSFORM names a series' directory or its series.json."""
    return os.path.isdir(path) or os.path.basename(path) == "series.json"


@contextmanager
def open_transform(
    path: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    overwrite: bool,
    source: str | None = None,
    target: str | None = None,
    check_series: Callable[["Series"], None] = lambda series: None,
) -> Iterator["Transform"]:
    """Check the outputs and yield the transform; afterwards, exit with the status of its verdict.

    For a series, the transform's moving image is `source` and its fixed image is `target`; `check_series` may raise.
    """
    from drmime.io.atomic import check_output
    from drmime.transforms.series_serialization import MANIFEST, TRANSFORMS, load_series
    from drmime.transforms.transform import load_transform

    if "-" in outputs:
        raise click.UsageError("results cannot go to standard output; name a file to write")
    transform_files = [path]
    if is_series(path):
        directory = path if os.path.isdir(path) else os.path.dirname(path)
        transform_files = [os.path.join(directory, name) for name in (MANIFEST, TRANSFORMS)]
    for output in outputs:
        check_output(output, overwrite=overwrite, inputs=[*transform_files, *inputs])
    if is_series(path):
        series = load_series(path)
        if source is None and target is None:
            raise click.UsageError("Give --from, --to or both; the one that is omitted is the common frame.")
        transform = series.get_transform(fixed=target, moving=source)
        check_series(series)
    else:
        transform = load_transform(path)
    yield transform
    if transform.verdict != "ok":
        print_message(f"Warning: {path} is {transform.verdict}: {transform.reason}")
    exit_with_verdicts([transform.verdict])


def parse_side(option: str, value: str) -> "Side":
    """Validate the value of --from or --to for a pair's transform."""
    if value not in SIDES.choices:
        raise click.BadParameter(f"{value!r} is not one of 'moving', 'fixed'.", param_hint=f"'{option}'")
    return cast("Side", value)
