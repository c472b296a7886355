"""`drmime points`."""

import csv
from typing import Literal

import click

from .common import overwrite_option, print_message
from .saved import is_series, open_transform, output_option, parse_side, transform_argument


def _parse_columns(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[list[str]]:
    # Parsed as CSV, so that a quoted name can contain a comma.
    rows = [next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True)) for value in values]
    column_names = [[name.strip() for name in row] for row in rows]
    for value, names in zip(values, column_names, strict=True):
        if len(names) not in (2, 3) or not all(names):
            raise click.BadParameter(f"expected two column names as X,Y, or three as X,Y,Z, got {value!r}")
    return column_names


def _parse_pair_source(source: str | None, target: str | None) -> Literal["fixed", "moving"]:
    if source is None:
        raise click.UsageError("Missing option '--from'. Choose from: moving, fixed")
    if target is not None and parse_side("--to", target) == source:
        raise click.UsageError("--from and --to must be different images")
    return parse_side("--from", source)


@click.command("points")
@transform_argument
@click.argument("file")
@click.option(
    "--from",
    "source",
    metavar="IMAGE",
    help="The image that the points were marked on: moving or fixed, or a series' NAME or INDEX.",
)
@click.option("--to", "target", metavar="IMAGE", help="A series' NAME or INDEX.  [default: the common frame]")
@click.option(
    "--columns",
    "column_names",
    metavar="X,Y[,Z]",
    multiple=True,
    callback=_parse_columns,
    help="The table's coordinate columns; repeatable. Default: all with known names.",
)
@click.option(
    "--origin",
    type=click.Choice(["centre", "corner"]),
    help="The position of (0, 0) in the first pixel. Default: that of the file's format; centre with --physical.",
)
@click.option(
    "--physical", is_flag=True, help="Coordinates are physical, not pixels: micrometres, or millimetres in LPS."
)
@click.option("--quality", is_flag=True, help="Add the column `aligned`: true only where the match was verified.")
@output_option
@overwrite_option
def transform_points(
    transform_file: str,
    file: str,
    source: str | None,
    target: str | None,
    column_names: list[list[str]],
    origin: str | None,
    physical: bool,
    quality: bool,
    output: str,
    overwrite: bool,
) -> None:
    """Transform points or annotations into the other image.

    TRANSFORM is a transform.json, or the directory of a series, where an omitted --from or --to is the common frame.
    FILE is a table with coordinate columns in pixels (x and y, or those of ImageJ, QuPath, napari, scikit-image,
    CellProfiler or MCMICRO), two columns without a header, elastix's .pts or GeoJSON. The output has the same
    format, and everything but the coordinates is copied. A volume's table also has z.

    \b
    Examples:
      drmime points result/transform.json cells.csv --from moving -o cells_on_fixed.csv
      drmime points result/transform.json spots.csv --columns col,row --from moving -o spots_on_fixed.csv
      drmime points result/transform.json regions.geojson --from fixed -o regions_on_moving.geojson
      drmime points brain/transform.json landmarks.csv --physical --from fixed -o landmarks_on_moving.csv
      drmime points merged cells.csv --from round2.tif --quality -o cells_on_merged.csv
    """
    from drmime.io.point_tables import PointTable
    from drmime.io.points import open_point_file, write_transformed_points
    from drmime.transforms.points import create_point_map

    side = "moving" if is_series(transform_file) else _parse_pair_source(source, target)
    with open_transform(transform_file, [file], [output], overwrite, source, target) as transform:
        if quality and transform.quality is None and is_series(transform_file):
            raise click.ClickException(
                f"{transform_file}: has no local verdicts for --quality; results.csv has one for each image"
            )
        # A file's own origin offset is half a pixel, so for physical coordinates the map applies it instead.
        point_map = create_point_map(
            transform, side, physical=physical, corner_origin=physical and origin == "corner", quality=quality
        )
        point_file = open_point_file(file, column_names, "centre" if physical else origin, transform.fixed.dimension)
        point_count = write_transformed_points(point_file, output, point_map)
        print_message(f"Wrote {point_count:,} point{'s' * (point_count != 1)} to {output}")
        if isinstance(point_file, PointTable) and not physical and (description := point_file.describe_columns()):
            print_message(f"Transformed columns: {description}")
