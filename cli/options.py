"""The options that the commands which register images share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from drmime.config.settings import Model, Settings

from .common import overwrite_option

if TYPE_CHECKING:
    from drmime.outputs.pair import Outputs, Selection


# The library reports an unreadable file, as bad input (status 1) instead of wrong usage (status 2).
PATH = click.Path(path_type=Path, readable=False)

set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting; repeatable."
)
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Cores to use.  [default: all, memory allowing]"
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster.")


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _make_option_pair(name: str, help_text: str, **attributes: Any) -> list[Callable[[Any], Any]]:
    return [
        click.option(f"--fixed-{name}", help=help_text, **attributes),
        click.option(f"--moving-{name}", help="The same for the moving image.", **attributes),
    ]


def _parse_spacing(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"expected numbers separated by commas, not {text!r}") from None


method_options = combine_options(
    click.option("-c", "--config", default="default", metavar="PRESET|FILE", help="Settings; see `drmime config`."),
    set_option,
    click.option(
        "--model",
        type=click.Choice(get_args(Model), case_sensitive=False),
        metavar="MODEL",
        help="translation, rigid, similarity, affine or homography; any of them followed by +cpab, which adds a "
        "deformation; cpab alone; or auto, which is affine+cpab with perspective where that matches better. "
        "Volumes have no homography or perspective.  "
        f"[default: {Settings().model}]",
    ),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Of the random samples."),
    click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="auto takes the faster."),
)

selection_options = combine_options(
    *_make_option_pair("mask", "An image that is non-zero where fixed pixels count.", type=PATH, metavar="FILE"),
    *_make_option_pair("channel", "The fixed channel to match on: a name, or an index from 0.", metavar="C"),
    *_make_option_pair("plane", "The plane of a fixed stack to match on, from 0: 3, or Z=3,T=0.", metavar="P"),
    click.option("--axes", metavar="AXES", help="Name the axes that a TIFF leaves unnamed, such as ZYX."),
    click.option(
        "--spacing",
        callback=_parse_spacing,
        metavar="X,Y[,Z]",
        help="The pixel or voxel size of both images, in any one unit.",
    ),
)

output_options = combine_options(
    click.option("--no-images", is_flag=True, help="Write neither the warped image nor the report."),
    click.option("--no-report", is_flag=True, help="Write no report."),
    click.option(
        "--interpolation",
        type=click.Choice(["nearest", "linear", "cubic"]),
        help="[default: linear for what is plainly intensities, else nearest]",
    ),
    click.option("--widen", is_flag=True, help="Widen the warped image to hold all images."),
    click.option("--valid-mask", is_flag=True, help="Write valid.tif or .nii.gz: 255 where the output has data."),
    click.option("--jpeg", is_flag=True, help="Compress the warped image as JPEG: smaller, but lossy."),
    overwrite_option,
)


def parse_settings(options: dict[str, Any]) -> Settings:
    from drmime.config.loading import load_settings

    model = [f"model={options['model']}"] if options["model"] else []
    return load_settings(options["config"], [*options["overrides"], *model])


def parse_selection(options: dict[str, Any]) -> "Selection":
    from drmime.outputs.pair import Selection

    return Selection(**{name: options[name] for name in Selection().keywords})


def parse_outputs(options: dict[str, Any]) -> "Outputs":
    from drmime.outputs.pair import Outputs

    warping = {name: options[name] for name in ("interpolation", "widen", "valid_mask", "jpeg")}
    return Outputs(images=not options["no_images"], report=not options["no_report"], **warping)
