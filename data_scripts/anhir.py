"""Unpack, check and lay out the ANHIR histology set (Borovec et al. 2020), from the user's own download."""

import re
import shutil
from pathlib import Path

import click
from common import check_pairs, move_file, output_argument, stage_directory, unpack_archive

from drmime import DrmimeError
from drmime.batch.sources import read_source

COVER = "dataset_*.csv"
PATH_DEPTH = 3
"""The cover table names each file as TISSUE/SCALE/FILE, whatever directories an archive puts above that."""


@click.command()
@output_argument
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(output_directory: Path, files: tuple[Path, ...]) -> None:
    """Put ANHIR's images and landmarks beside its cover table in OUT, for `drmime batch`.

    FILES come from https://anhir.grand-challenge.org, which needs a login: the cover table, unless an archive holds
    it, and the archives or unpacked directories of the images and of the landmarks. The parts of a split zip (.z01,
    .z02, ...) must lie beside its .zip.
    """
    with stage_directory(output_directory) as (directory, scratch):
        tables = [file for file in files if file.suffix.lower() == ".csv"]
        archives = [file for file in files if not re.fullmatch(r"\.(csv|z\d+)", file.suffix.lower())]
        unpacked = [file for archive in archives for file in unpack_archive(archive, scratch)]
        tables = tables or list({file.name: file for file in unpacked if file.match(COVER)}.values())
        if len(tables) != 1:
            raise DrmimeError(f"found {len(tables)} cover tables; give one, such as dataset_medium.csv, among FILES")
        cover = directory / tables[0].name
        shutil.copyfile(tables[0], cover)
        for file in unpacked:
            if file.parent.name.startswith("scale-") and not file.name.startswith("."):
                move_file(file, directory.joinpath(*file.parts[-PATH_DEPTH:]))
        source = read_source(cover)
        check_pairs(source)
    scored_count = sum(entry.fixed_points is not None for entry in source.entries)
    click.echo(f"Checked {len(source.entries)} pairs; {scored_count} have target landmarks.", err=True)
    click.echo(output_directory / cover.name)


if __name__ == "__main__":
    main()
