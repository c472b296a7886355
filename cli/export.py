"""`drmime export`."""

from typing import Literal

import click

from .common import get_distance_unit, overwrite_option, print_message
from .saved import SIDES, open_transform, output_option, transform_argument

_TIFF_SIDES: dict[str, tuple[Literal["fixed", "moving"], ...]] = {
    "both": ("fixed", "moving"),
    "fixed": ("fixed",),
    "moving": ("moving",),
    "neither": (),
}


@click.command("export")
@transform_argument
@click.option(
    "--to", "export_format", type=click.Choice(["itk", "matrix", "napari"]), required=True, help="The format to write."
)
@output_option
@click.option("--from", "source", type=SIDES, help="The image whose points a matrix takes.  [default: moving]")
@click.option(
    "--tiff",
    "tiff_sides",
    type=click.Choice(list(_TIFF_SIDES)),
    help="Which images are TIFF; itk needs it only for an older transform with an orientation tag.",
)
@overwrite_option
def export_transform(
    transform_file: str,
    export_format: str,
    output: str,
    source: Literal["fixed", "moving"] | None,
    tiff_sides: str | None,
    overwrite: bool,
) -> None:
    """Write a transform for another tool.

    \b
    itk     fixed to moving, in the units that ITK reads from the two files:
            a displacement field (.mha), or an affine transform (.tfm)
    matrix  3 x 3 for (x, y, 1) in pixels, without the deformation: text, .csv, .json or .npy
    napari  the same for (row, column, 1)

    For volumes the matrices are 4 x 4, for (x, y, z, 1) and (slice, row, column, 1).

    \b
    Examples:
      drmime export result/transform.json --to itk -o field.mha
      drmime export result/transform.json --to matrix -o matrix.txt
    """
    if export_format == "itk" and source == "moving":
        raise click.UsageError("an ITK transform always maps fixed to moving; omit --from")
    from drmime.transforms.export import export_itk, export_matrix, measure_omitted_deformation

    with open_transform(transform_file, [], [output], overwrite) as transform:
        if export_format == "itk":
            export_itk(transform, output, tiff_sides=_TIFF_SIDES[tiff_sides] if tiff_sides else None)
        else:
            export_matrix(transform, output, source or "moving", rows_first=export_format == "napari")
            if (error := measure_omitted_deformation(transform)) >= 0.005:
                distance = f"{error:.2f} {get_distance_unit(transform.fixed.dimension)}"
                print_message(f"Warning: a matrix omits the deformation, of up to {distance}; `--to itk` keeps it.")
        print_message(f"Wrote {output}")
