"""The demos' inputs as files."""

import filecmp
from collections.abc import Callable, Iterable
from pathlib import Path

import tifffile

from drmime.geometry.grid import ImageGrid
from drmime.io.atomic import translate_os_errors
from drmime.io.nifti import write_nifti
from drmime.outputs.directory import lock_directory
from drmime.outputs.kinds import ResultKind
from drmime.outputs.pair import OUTPUT_NAMES, Inputs
from drmime.samples import VOLUME_SPACING, Sample, make_sample, make_volume_sample


def write_demo_inputs[T](
    directory: Path, kind: ResultKind, output_names: Iterable[str], write_files: Callable[[Path], T], overwrite: bool
) -> tuple[list[Path], T]:
    """Publish the files that `write_files` stages, unless they or `output_names` would replace something.

    An identical existing file is left untouched, so that an interrupted demo resumes. Returns the files' sorted
    paths and the result of `write_files`.
    """
    with lock_directory(directory, kind) as output, output.stage_files() as staging:
        output.check_names(output_names, overwrite=overwrite)
        with translate_os_errors(directory, "written"):
            result = write_files(staging)
            names = sorted(path.name for path in staging.iterdir())
            identical_names = filecmp.cmpfiles(staging, directory, names, shallow=False)[0]
            for name in identical_names:
                (staging / name).unlink()
        output.check_names([name for name in names if name not in identical_names], overwrite=overwrite)
        output.publish(staging)
    return [directory / name for name in names], result


def write_demo_pair(directory: Path, overwrite: bool, *, is_volume: bool = False) -> tuple[Inputs, Sample]:
    """Write fixed.tif and moving.tif, or fixed.nii.gz and moving.nii.gz."""
    write_files = _write_volumes if is_volume else _write_pair
    paths, sample = write_demo_inputs(directory, "pair", OUTPUT_NAMES, write_files, overwrite)
    return Inputs(paths[0], paths[1]), sample


def _write_pair(directory: Path) -> Sample:
    sample = make_sample()
    for name, pixels in (("fixed.tif", sample.fixed), ("moving.tif", sample.moving)):
        tifffile.imwrite(directory / name, pixels, photometric="rgb")
    return sample


def _write_volumes(directory: Path) -> Sample:
    sample = make_volume_sample()
    grid = ImageGrid(sample.fixed.shape[::-1]).with_physical_space(VOLUME_SPACING, unit="mm")
    for name, voxels in (("fixed.nii.gz", sample.fixed), ("moving.nii.gz", sample.moving)):
        write_nifti(directory / name, grid, [voxels], voxels.dtype)
    return sample
