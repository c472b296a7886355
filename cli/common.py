"""Shared by all commands: messages, exit statuses and `--overwrite`."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import click

EXIT_ERROR = 1
EXIT_UNRELIABLE = 3
EXIT_INTERRUPTED = 130

_MAX_LISTED_PROBLEMS = 10

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an earlier result.")


def print_message(message: str) -> None:
    """Print a message. Standard output is kept for results."""
    click.echo(message, err=True)


def print_problems(problems: Sequence[str]) -> None:
    """Print the first few of `problems`, and count the rest."""
    for problem in problems[:_MAX_LISTED_PROBLEMS]:
        print_message(problem)
    if len(problems) > _MAX_LISTED_PROBLEMS:
        print_message(f"... and {len(problems) - _MAX_LISTED_PROBLEMS} more")


def get_distance_unit(dimension: int) -> str:
    """Return the unit of distances on a grid with `dimension` axes."""
    return "voxels" if dimension == 3 else "px"


def exit_with_verdicts(verdicts: Iterable[str]) -> NoReturn:
    """End the command with the status of the worst verdict."""
    distinct_verdicts = set(verdicts)
    raise click.exceptions.Exit(
        EXIT_ERROR if "error" in distinct_verdicts else EXIT_UNRELIABLE if "unreliable" in distinct_verdicts else 0
    )
