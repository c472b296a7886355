"""Progress on standard error: a live display on a terminal, and periodic lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from .common import print_message

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def show_stage_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that takes the name of each stage as it begins."""
    if not sys.stderr.isatty():
        yield lambda stage: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Starting") as status:
        yield lambda stage: status.update(stage[:1].upper() + stage[1:])


@contextmanager
def show_count_progress() -> Iterator[Callable[..., None]]:
    """Yield a callback that takes the finished count, the total and, optionally, what is counted."""
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description},")
    # A pair may take minutes, so the speed is averaged over far longer than rich's default.
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task("", total=None)

        def update_bar(done_count: int, total: int, unit: str = "pairs") -> None:
            if (bar.tasks[0].total, bar.tasks[0].description) != (total, unit):
                bar.reset(task, completed=done_count, total=total, description=unit)
            bar.update(task, completed=done_count)

        yield update_bar


class _ProgressLogger:
    start_time = log_time = 0.0
    start_count, phase = 0, (0, "")

    def __call__(self, done_count: int, total: int, unit: str = "pairs") -> None:
        now = time.monotonic()
        if (total, unit) != self.phase:
            self.start_time, self.log_time, self.start_count, self.phase = now, now, done_count, (total, unit)
        elif now - self.log_time > _LOG_INTERVAL_SECONDS and self.start_count < done_count < total:
            self.log_time = now
            seconds = (now - self.start_time) * (total - done_count) / (done_count - self.start_count)
            print_message(f"{done_count}/{total} {unit}, {timedelta(seconds=round(seconds))} left")
