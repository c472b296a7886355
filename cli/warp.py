"""`drmime warp`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .common import overwrite_option, print_message
from .saved import is_series, open_transform, output_option, parse_side, transform_argument

if TYPE_CHECKING:
    from drmime.transforms.series import Series


def _parse_numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(part, parameter, context) for part in text.split(",")]


def _check_series_input(image: str, source: str | None, series: "Series") -> None:
    """Refuse an IMAGE that is named after another member than `source`, or that is the series' whole stack."""
    from drmime.errors import DrmimeError
    from drmime.io.opening import inspect_image
    from drmime.transforms.series import find_image_index

    # A member's name is its file name, followed by `:PLANE` if it is in a stack and by `#INDEX` if it is repeated.
    pattern = re.compile(re.escape(os.path.basename(image)) + r"(:\d+)?(#\d+)*")
    members = [index for index, name in enumerate(series.names) if pattern.fullmatch(name)]
    if source is not None:
        source_index: int | None = find_image_index(series.names, source)
    else:  # The common frame has the reference's pixel coordinates, unless its origin was shifted.
        source_index = None if any(series.origin) else series.reference
    if members and source_index not in members:
        stated = "the common frame" if source is None else repr(series.names[find_image_index(series.names, source)])
        raise DrmimeError(
            f"{image}: has the name of image {members[0]} of the series, but --from is {stated}; "
            f"give --from {members[0]}, or rename the file if it is another image"
        )
    if source is not None and series.names == [str(index) for index in range(len(series))]:
        header = inspect_image(Path(image))
        for axis, plane_count in zip(header.axes, header.counts, strict=True):
            if axis not in "CZ"[: series.grid.dimension - 1] and plane_count == len(series):
                raise DrmimeError(
                    f"{image}: has {plane_count} planes along {axis}, one for each image of the series, but --from "
                    f"{source} would apply one image's transform to all; aligned.ome.tif is the aligned stack"
                )


@click.command("warp")
@transform_argument
@click.argument("image")
@output_option
@click.option(
    "--from",
    "source",
    metavar="GRID",
    help="The grid that IMAGE is on: moving or fixed, or a series' NAME or INDEX.  [default: moving; the common frame]",
)
@click.option(
    "--to", "target", metavar="GRID", help="The grid to write on.  [default: the other one; the common frame]"
)
@click.option("--labels", is_flag=True, help="IMAGE is a mask or labels: blend no values.")
@click.option(
    "--interpolation",
    type=click.Choice(["nearest", "linear", "cubic"]),
    help="[default: linear for intensities, else nearest]",
)
@click.option(
    "--fill",
    callback=_parse_numbers,
    metavar="V[,V...]",
    help="The value outside IMAGE.  [default: nodata, brightfield background, CT air, else 0]",
)
@click.option("--plane", metavar="I=N", help="Warp this scene of IMAGE, from 0.  [default: the largest]")
@click.option("--level", type=click.IntRange(0), default=0, metavar="N", help="Warp this level of IMAGE's pyramid.")
@click.option(
    "--scale",
    type=click.FloatRange(0, min_open=True),
    metavar="FACTOR",
    help="IMAGE is the registered image resized by this factor, not a crop.",
)
@click.option("--widen", is_flag=True, help="Widen the canvas to hold both images.")
@click.option("--valid-mask", metavar="FILE", help="Also write a mask: 255 where a pixel comes from IMAGE.")
@click.option("--jpeg", is_flag=True, help="Compress a TIFF as JPEG: smaller, but lossy.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@overwrite_option
def warp_image(
    transform_file: str,
    image: str,
    output: str,
    source: str | None,
    target: str | None,
    valid_mask: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Apply a transform to an image, such as another channel, a mask or another pyramid level.

    TRANSFORM is a transform.json, or the directory of a series.
    The output keeps IMAGE's data type, channels and planes. Its name gives the format: .tif, .ome.tif, .png or .jpg;
    for a volume .tif, .ome.tif, .nii or .nii.gz; for both, .ome.zarr.

    \b
    Examples:
      drmime warp result/transform.json cd8.tif -o cd8_on_fixed.tif
      drmime warp result/transform.json nuclei.tif --labels --from fixed -o nuclei_on_moving.tif
      drmime warp result/transform.json slide.svs --level 2 --widen -o overview.tif
      drmime warp brain/transform.json atlas_labels.nii.gz --labels -o labels_on_fixed.nii.gz
      drmime warp stacked regions.tif --labels --from 3 --to 4 -o regions_on_4.tif
    """
    if valid_mask and os.path.realpath(valid_mask) == os.path.realpath(output):
        raise click.UsageError("--valid-mask and --output must be different files")
    outputs = [output, valid_mask] if valid_mask else [output]
    if not is_series(transform_file):
        options["source"] = parse_side("--from", "moving" if source is None else source)
        options["target"] = None if target is None else parse_side("--to", target)
    check_series = partial(_check_series_input, image, source)
    with open_transform(transform_file, [image], outputs, overwrite, source, target, check_series) as transform:
        canvas = transform.warp_file(image, output, valid_path=valid_mask or None, **options)
        low, high = canvas[: len(canvas) // 2], canvas[len(canvas) // 2 :]
        size = " x ".join(str(end - start) for start, end in zip(low, high, strict=True))
        print_message(f"Wrote {' and '.join(outputs)}, {size}")
        if options["widen"]:
            position = ", ".join(f"{axis}={-start}" for axis, start in zip("xyz", low, strict=False))
            click.echo(f"The target image's first pixel is at {position} in {output}")
