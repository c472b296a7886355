"""Register two generated cubes of a given side from files, and print the time, the peak memory and the error.

    python benchmarks/large_volumes.py DIRECTORY [--side 1500]

The two files take twice the cube of the side in bytes, and are removed afterwards.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from harness import DRMIME, run_command

import drmime
from drmime.samples import make_volume_sample

PHANTOM_SIDE = 100
SHIFT = (23, -41, 17)


def write_cube(path, phantom, factor, shift):
    """`phantom` with each voxel repeated `factor` times along every axis, and then shifted."""
    side = len(phantom) * factor
    header = nibabel.Nifti1Image(np.broadcast_to(np.uint8(0), (side,) * 3), np.eye(4)).header
    header.set_data_offset(352)
    columns, rows, slices = ((np.arange(side) - offset).clip(0, side - 1) // factor for offset in shift)
    with open(path, "wb") as file:
        header.write_to(file)
        for index in slices:
            file.write(phantom[index][:, columns][rows].tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--side", type=int, default=1500, help=f"a multiple of {PHANTOM_SIDE}")
    options = parser.parse_args()
    phantom = make_volume_sample((PHANTOM_SIDE,) * 3).fixed
    with tempfile.TemporaryDirectory(dir=options.directory) as scratch:
        fixed, moving, output = (Path(scratch, name) for name in ("fixed.nii", "moving.nii", "result"))
        for path, shift in ((fixed, (0, 0, 0)), (moving, SHIFT)):
            write_cube(path, phantom, options.side // PHANTOM_SIDE, shift)
        process = run_command(DRMIME, "register", fixed, moving, "-o", output, "--no-images")
        print(f"{process.seconds:.1f} s, {process.megabytes:.0f} MB")
        points = np.random.default_rng(0).uniform(0.25, 0.75, (1000, 3)) * options.side
        errors = drmime.load_transform(output / "transform.json").to_moving(points) - points - SHIFT
        print(f"mean error {np.linalg.norm(errors, axis=1).mean():.2f} voxels")


if __name__ == "__main__":
    main()
