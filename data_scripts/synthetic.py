"""Make a set of pairs with known deformations, from images that scikit-image bundles."""

from pathlib import Path

import click
import numpy as np
from common import output_argument, stage_directory
from PIL import Image

from drmime.io.tables import format_rows
from drmime.samples import IMAGES, Sample, make_sample

SCALES = (0.8, 1.25)
MIRROR_INTERVAL = 4


def make_random_sample(index: int, seed: int) -> tuple[str, Sample]:
    """Pair `index` is the same in a set of any size."""
    rng = np.random.default_rng([seed, index])
    image = IMAGES[index % len(IMAGES)]
    return f"{index:03d}_{image}", make_sample(
        image,
        seed=int(rng.integers(2**31)),
        rotation=rng.uniform(-180, 180),
        scale=np.exp(rng.uniform(*np.log(SCALES))),
        mirror=index % MIRROR_INTERVAL == MIRROR_INTERVAL - 1,
        shift=tuple(rng.uniform(-0.08, 0.08, 2)),
        wave=rng.uniform(2, 6),
    )


@click.command()
@output_argument
@click.option("--pairs", type=click.IntRange(1), default=len(IMAGES), show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def main(output_directory: Path, pairs: int, seed: int) -> None:
    """Write OUT/pairs.csv, with images and exact landmarks, for `drmime batch` and `drmime evaluate`."""
    with stage_directory(output_directory) as (directory, _):
        (directory / "images").mkdir()
        (directory / "points").mkdir()
        table = [["name", "fixed", "moving", "fixed_points", "moving_points"]]
        for index in range(pairs):
            name, sample = make_random_sample(index, seed)
            images = [f"images/{name}_{side}.png" for side in ("fixed", "moving")]
            points = [f"points/{name}_{side}.csv" for side in ("fixed", "moving")]
            for file, pixels in zip(images, (sample.fixed, sample.moving), strict=True):
                Image.fromarray(pixels).save(directory / file, compress_level=1)
            for file, xy in zip(points, sample.landmarks(), strict=True):
                rows = [[str(row), f"{x:.4f}", f"{y:.4f}"] for row, (x, y) in enumerate(xy, 1)]
                (directory / file).write_text(format_rows([["", "X", "Y"], *rows], ","))
            table.append([name, *images, *points])
        (directory / "pairs.csv").write_text(format_rows(table, ","))
    click.echo(output_directory / "pairs.csv")


if __name__ == "__main__":
    main()
