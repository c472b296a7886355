"""The `drmime` command, and how its failures reach the user.

Each command is a module here that imports the library inside its function, so that help and usage errors are instant.
"""

import gc
import os
import signal
from contextlib import suppress
from functools import partial
from typing import Any

import click

from drmime import DrmimeError, __version__

from .batch import run_batch
from .common import EXIT_INTERRUPTED, print_message
from .config import print_config
from .demo import run_demo
from .evaluate import evaluate_batches
from .export import export_transform
from .info import print_info
from .points import transform_points
from .register import register_images
from .series import merge_rounds, stabilize_movie, stack_sections
from .warp import warp_image


def _handle_hangup(signal_number: int, frame: object) -> None:
    # The terminal and the shell each send one, and the second must not interrupt the clean-up.
    signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


class CommandGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the process's entry point."""
        # A job scheduler's SIGTERM then triggers the same clean-up as Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            signal.signal(signal.SIGHUP, _handle_hangup)
        # Importing Numba and compiling allocate millions of objects, which the collector would traverse repeatedly.
        gc.set_threshold(100_000)
        try:
            return self.main(*args, **kwargs)
        except SystemExit as exit_request:
            if exit_request.code == EXIT_INTERRUPTED:
                os._exit(EXIT_INTERRUPTED)  # A normal exit would join the cancelled worker threads.
            raise
        finally:
            gc.freeze()  # Skips the final collection of Numba's objects at exit.

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except KeyboardInterrupt:
            with suppress(OSError):  # After a hangup there is no terminal.
                print_message("Stopped.")
            ctx.exit(EXIT_INTERRUPTED)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="drmime")
def main() -> None:
    """Align two images, two volumes or a series of the same subject, also across stains and modalities.

    \b
    Examples:
      drmime demo
      drmime register fixed.tif moving.tif
      drmime register fixed.nii.gz moving.nii.gz
      drmime batch pairs.csv -o results
      drmime stack section*.tif
      drmime merge round*.ome.tif
      drmime stabilize movie.tif

    Exit status: 0 aligned, 3 unreliable, 1 error, 2 wrong usage.
    """
    # The matrices given to BLAS are tiny: its threads would only slow start-up and compete with the kernels.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _run_command(callback: Any, **options: Any) -> None:
    """Run a command's callback with the library's log and errors translated into the command's options."""
    from .messages import configure_logging
    from .translation import translate_message

    context = click.get_current_context()
    configure_logging(context)
    try:
        callback(**options)
    except DrmimeError as error:
        raise click.ClickException(" ".join(translate_message(context, str(error)).splitlines())) from None


for _command in (
    register_images,
    run_batch,
    stack_sections,
    merge_rounds,
    stabilize_movie,
    transform_points,
    warp_image,
    export_transform,
    evaluate_batches,
    run_demo,
    print_config,
    print_info,
):
    _command.callback = partial(_run_command, _command.callback)
    main.add_command(_command)
