"""Fetch or unpack, check and lay out the FIRE retina set (Hernandez-Matas et al. 2017)."""

from collections import Counter
from pathlib import Path

import click
from common import check_digest, check_pairs, download_file, move_file, output_argument, stage_directory, unpack_archive

from drmime import DrmimeError
from drmime.batch.sources import read_source

URL = "https://projects.ics.forth.gr/cvrl/fire/FIRE.7z"
SUBDIRECTORIES = ("Images", "Ground Truth", "Masks")
OFFICIAL_PAIRS = {"S": 71, "P": 49, "A": 14}


@click.command()
@output_argument
@click.option("--archive", type=click.Path(exists=True, path_type=Path), help="Your own FIRE.7z, or it unpacked.")
@click.option("--url", default=URL, show_default=True, help="Where to download from, without --archive.")
@click.option("--sha256", metavar="HEX", help="Refuse an archive with another digest.")
def main(output_directory: Path, archive: Path | None, url: str, sha256: str | None) -> None:
    """Make OUT a FIRE directory for `drmime batch`."""
    with stage_directory(output_directory) as (directory, scratch):
        if archive is None:
            archive = scratch / "FIRE.7z"
            download_file(url, archive)
        if sha256:
            check_digest(archive, sha256)
        for file in unpack_archive(archive, scratch):
            if file.parent.name in SUBDIRECTORIES and not file.name.startswith("."):
                move_file(file, directory / file.parent.name / file.name)
        if not all((directory / name).exists() for name in SUBDIRECTORIES[:2]):
            raise DrmimeError(f"{archive.name}: is not FIRE, which has the directories Images and Ground Truth")
        source = read_source(directory)
        check_pairs(source)
    counts = Counter(entry.name[0] for entry in source.entries)
    remark = "" if counts == OFFICIAL_PAIRS else f", but the official set has {_format_counts(OFFICIAL_PAIRS)}"
    click.echo(f"Checked {counts.total()} pairs: {_format_counts(counts)}{remark}.", err=True)
    click.echo(output_directory)


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {category}" for category, count in counts.items())


if __name__ == "__main__":
    main()
