"""`drmime info`."""

import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from drmime import __version__

from .options import PATH

_LIBRARIES = ("numba", "numpy", "tifffile", "imagecodecs", "pillow", "nibabel", "numba-cuda", "distributed", "torch")


@click.command("info")
@click.argument("files", nargs=-1, type=PATH, metavar="[FILE]...")
def print_info(files: tuple[Path, ...]) -> None:
    """Show versions, threads, and the GPU or why there is none; or the axes and the grid of each image FILE."""
    if files:
        click.echo("\n\n".join("\n".join(_describe_image(path)) for path in files))
        return
    from importlib import metadata

    from drmime.backends import describe_devices

    click.echo(f"drmime: {__version__}\npython: {platform.python_version()} on {platform.platform()}")
    for name in _LIBRARIES:
        versions = (distribution.version for distribution in metadata.distributions(name=name))
        click.echo(f"{name}: {next(versions, 'not installed')}")
    click.echo("\n".join(describe_devices()))


def _describe_image(path: Path) -> Iterator[str]:
    from drmime.geometry.grid import format_size
    from drmime.io.opening import open_image
    from drmime.io.selection import get_channel_names
    from drmime.preprocessing.volume_source import get_volume_grid

    image = open_image(path)
    grid = get_volume_grid(image) if image.get_axis_length("Z") > 1 else image.grid
    yield f"file: {click.format_filename(path)}"
    yield f"size: {format_size(grid.size)} ({', '.join('xyz'[: grid.dimension])})"
    yield f"axes: {image.axes}YX ({format_size((*image.counts, *image.size[::-1]))})"
    yield f"type: {image.dtype}"
    if scaling := image.metadata.scaling:
        yield f"scaling: slope {scaling[0]:g}, intercept {scaling[1]:g}"
    yield f"channels: {', '.join(name or str(index) for index, name in enumerate(get_channel_names(image)))}"
    yield f"spacing: {_format_numbers(grid.spacing)} {grid.unit}" if grid.has_physical_space else "spacing: not stated"
    if image.is_medical:
        yield f"origin: {_format_numbers(grid.origin)} mm, LPS"
        for axis, direction in zip("xyz", grid.direction.T, strict=False):
            yield f"direction of {axis}: {_format_numbers(direction.round(6))}"


def _format_numbers(values: Iterable[float]) -> str:
    return ", ".join(f"{value:zg}" for value in values)
