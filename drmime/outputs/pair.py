"""Registers one pair of files into an output directory."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from drmime.backends import select_backend
from drmime.config.loading import Config, load_settings
from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike, write_text
from drmime.io.batch_results import OVERLAP, REPORT, REPORT_PATHS, THUMBNAIL, TRANSFORM
from drmime.io.formats import get_image_stem
from drmime.io.image import Image
from drmime.io.opening import inspect_image
from drmime.io.selection import Channel, Plane
from drmime.io.snapshot import InputSnapshot
from drmime.io.writing import check_image_output
from drmime.outputs.directory import lock_directory
from drmime.outputs.ownership import compute_fingerprint
from drmime.outputs.preloading import preload_pair
from drmime.preprocessing.inputs import AnyPair, VolumePair, open_pair

if TYPE_CHECKING:
    from drmime.api import Result
    from drmime.backends import Backend
    from drmime.transforms.residuals import PointPairs
    from drmime.transforms.transform import Transform

WARPED, VALID, CANVAS = "warped.tif", "valid.tif", "canvas.json"
NIFTI_NAMES = {WARPED: "warped.nii.gz", VALID: "valid.nii.gz"}
"""The names for medical volumes."""
IMAGE_NAMES = (CANVAS, VALID, WARPED, *NIFTI_NAMES.values())
OUTPUT_NAMES = (TRANSFORM, REPORT, REPORT_PATHS, *IMAGE_NAMES)

Start = PathLike | tuple[PathLike, PathLike]
"""A saved transform, or a fixed and a moving point file."""


@dataclass(frozen=True)
class Selection:
    """The masks, channels and planes on which the images of every pair are matched. All channels are warped.

    Parameters
    ----------
    fixed_mask, moving_mask : Path, optional
        An image that is non-zero at the pixels to match.
    fixed_channel, moving_channel : str or int, optional
        A channel name, or an index from 0.
    fixed_plane, moving_plane : str or int, optional
        The plane of a stack, indexed from 0, such as 3 or "Z=3,T=0".
    axes : str, optional
        The axes of files that leave them unnamed, such as "ZYX".
    spacing : tuple of float, optional
        The size of a pixel in x, y[, z] for both images, in any one unit. It overrides the files' own.

    Examples
    --------
    >>> register_batch("pairs.csv", "results", selection=Selection(fixed_channel="DAPI"))
    """

    fixed_mask: Path | None = None
    moving_mask: Path | None = None
    fixed_channel: Channel | None = None
    moving_channel: Channel | None = None
    fixed_plane: Plane | None = None
    moving_plane: Plane | None = None
    axes: str | None = None
    spacing: tuple[float, ...] | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def files(self) -> list[Path]:
        return [mask for mask in (self.fixed_mask, self.moving_mask) if mask]

    def make_absolute(self) -> Self:
        fixed, moving = (Path(mask).absolute() if mask else None for mask in (self.fixed_mask, self.moving_mask))
        return replace(self, fixed_mask=fixed, moving_mask=moving)


@dataclass(frozen=True)
class Inputs:
    fixed: Path
    moving: Path
    selection: Selection = field(default_factory=Selection)

    @property
    def files(self) -> list[Path]:
        return [self.fixed, self.moving, *self.selection.files]

    def find_companions(self) -> list[Path]:
        """Read the headers of the images and masks, and list the other files that they refer to."""
        return [companion for path in self.files for companion in inspect_image(path).companions]

    def find_image_files(self) -> list[Path]:
        """The fixed and moving images' files, companions included."""
        return [*inspect_image(self.fixed).files, *inspect_image(self.moving).files]

    def compute_source_fingerprints(self) -> dict[str, str]:
        """Identify the two images by content, for the ownership record."""
        return _compute_source_fingerprints(inspect_image(self.fixed), inspect_image(self.moving))

    def open_tracked(self, snapshot: InputSnapshot) -> tuple[AnyPair, list[Path]]:
        """Open the pair and add every file that it reads to `snapshot`. Also returns `find_companions()`."""
        snapshot.add_files(self.files)
        pair = self.open()
        images = [pair.fixed.image, pair.moving.image, *map(inspect_image, self.selection.files)]
        companions = [companion for image in images for companion in image.companions]
        snapshot.add_files(companions)
        return pair, companions

    def open(self) -> AnyPair:
        return open_pair(self.fixed, self.moving, **self.selection.keywords)


@dataclass(frozen=True)
class Outputs:
    """The files to write in addition to transform.json.

    Parameters
    ----------
    images : bool
        Write warped.tif or, for medical volumes, warped.nii.gz. False also omits the report and the other images.
    report : bool
        Write report.html and, in a batch, thumbnail.jpg and index.html.
    interpolation : {"nearest", "linear", "cubic"}, optional
        By default it is chosen from the moving image's values.
    widen : bool
        Extend the canvas to contain both images. canvas.json gives its origin in fixed pixels.
    valid_mask : bool
        Write valid.tif, which is 255 where warped.tif has data.
    jpeg : bool
        Compress warped.tif as JPEG, which is lossy.

    Examples
    --------
    >>> register_batch("pairs.csv", "results", outputs=Outputs(report=False, valid_mask=True))
    """

    images: bool = True
    report: bool = True
    interpolation: Literal["nearest", "linear", "cubic"] | None = None
    widen: bool = False
    valid_mask: bool = False
    jpeg: bool = False

    @property
    def includes_report(self) -> bool:
        return self.images and self.report

    @property
    def names(self) -> list[str]:
        images = [WARPED] + [VALID] * self.valid_mask + [CANVAS] * self.widen + [REPORT] * self.report
        return images * self.images + [TRANSFORM]

    def list_names(self, pair: AnyPair) -> list[str]:
        """`names`, with the suffixes that the images of `pair` get."""
        return [get_output_name(name, pair) for name in self.names]

    def check_warped_image(self, pair: AnyPair, output_directory: Path) -> None:
        """Refuse, before matching, a warped image that its format or the disk cannot hold."""
        if not self.images:
            return
        warped = replace(pair.moving.image, grid=pair.fixed.image.grid)
        if isinstance(pair, VolumePair):
            lengths = dict(enumerate(warped.counts)) | {warped.axes.index("Z"): pair.fixed.size[2]}
            warped = replace(warped, counts=tuple(lengths.values()), volume_grid=pair.fixed.grid)
        check_image_output(warped, output_directory / get_output_name(WARPED, pair), jpeg=self.jpeg)


def get_output_name(name: str, pair: AnyPair) -> str:
    """Return the NIfTI counterpart of the output file `name` if one of two volumes is medical, else `name`."""
    is_medical = isinstance(pair, VolumePair) and (pair.fixed.image.is_medical or pair.moving.image.is_medical)
    return NIFTI_NAMES.get(name, name) if is_medical else name


@dataclass(frozen=True)
class ReportContext:
    """What a report needs besides the result."""

    inputs: Inputs
    output_directory: Path
    """The final directory, not the staging one."""
    landmarks: "PointPairs | None" = None


def register_files(
    inputs: Inputs,
    output_directory: Path,
    config: Config = "default",
    device: str = "auto",
    seed: int = 0,
    *,
    outputs: Outputs,
    start: Start | None = None,
    overwrite: bool = False,
    thumbnail: bool = False,
    landmarks: "PointPairs | None" = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> "Result":
    """Register a pair and write its results. If anything fails, `output_directory` stays as it was.

    With `thumbnail`, the report's overlay is also written as the JPEG that a batch's index shows. The report
    draws `landmarks` with their residuals.
    """
    settings = load_settings(config)
    snapshot = InputSnapshot(start if isinstance(start, tuple) else [start] if start else [])
    pair, _ = inputs.open_tracked(snapshot)
    result_names = [*OUTPUT_NAMES, THUMBNAIL] if thumbnail else OUTPUT_NAMES
    with lock_directory(output_directory, "pair") as output, output.stage_files() as staging:
        # Names that this run does not write count too: their files show an earlier result.
        output.check_names(result_names, overwrite=overwrite, inputs=snapshot.paths)
        outputs.check_warped_image(pair, output_directory)
        preloading = preload_pair(
            pair, settings.pyramid.size, for_warp=outputs.images, for_report=outputs.includes_report
        )
        with snapshot.verify_on_exit(), ExitStack() as stack:
            initial_pose = _read_start(start, pair.fixed.grid.dimension) if start else None
            stack.enter_context(preloading)
            backend = select_backend(device)
            images, selection = (pair.fixed.image, pair.moving.image), inputs.selection.keywords

            from drmime.api import register

            result = register(*images, settings, backend, seed, start=initial_pose, progress=progress, **selection)
            progress("writing")
            context = ReportContext(inputs, output_directory, landmarks)
            write_outputs(result, staging, outputs, backend, context, staging / THUMBNAIL if thumbnail else None)
            sources = _compute_source_fingerprints(*images)
        output.publish(staging, superseded=[*result_names, OVERLAP], marker=TRANSFORM, sources=sources)
    return result


def _compute_source_fingerprints(fixed: Image, moving: Image) -> dict[str, str]:
    images = {"fixed": fixed, "moving": moving}
    return {role: _compute_image_fingerprint(image) for role, image in images.items()}


def _compute_image_fingerprint(image: Image) -> str:
    text = " ".join(map(compute_fingerprint, image.files))
    # A directory may have millions of files.
    return hashlib.sha256(text.encode()).hexdigest() if image.files[0].is_dir() else text


def write_outputs(
    result: "Result",
    output_directory: Path,
    outputs: Outputs,
    backend: "Backend",
    context: ReportContext,
    thumbnail: Path | None = None,
) -> None:
    with ThreadPoolExecutor(1) as pool:
        report = (
            pool.submit(_write_report, result, output_directory / REPORT, thumbnail, outputs, context)
            if outputs.includes_report
            else None
        )
        if report and backend.threads == 1:
            report.result()
        if outputs.images:
            write_warped_images(result.transform, result.pair, output_directory, outputs, backend)
        if report:
            report.result()
    result.transform.save(output_directory / TRANSFORM)


def make_default_name(fixed: Path, moving: Path) -> str:
    return f"{get_image_stem(moving)}_to_{get_image_stem(fixed)}"


def write_warped_images(
    transform: "Transform", pair: AnyPair, output_directory: Path, outputs: Outputs, backend: "Backend | str"
) -> None:
    canvas = transform.warp_file(
        pair.moving.image,
        output_directory / get_output_name(WARPED, pair),
        valid_path=output_directory / get_output_name(VALID, pair) if outputs.valid_mask else None,
        jpeg=outputs.jpeg,
        interpolation=outputs.interpolation,
        widen=outputs.widen,
        device=backend,
    )
    if outputs.widen:
        origin = dict(zip(("left", "top", "front"), map(int, canvas[: transform.fixed.dimension]), strict=False))
        write_text(output_directory / CANVAS, json.dumps(origin) + "\n")


def _write_report(
    result: "Result", path: Path, thumbnail: Path | None, outputs: Outputs, context: ReportContext
) -> None:
    from drmime.report.command import RegisterCommand
    from drmime.report.page import write_pair_page

    inputs = context.inputs
    options = inputs.selection.keywords | vars(outputs)
    command = RegisterCommand.create((inputs.fixed, inputs.moving), options, result.transform, context.output_directory)
    write_pair_page(result, path, thumbnail=thumbnail, landmarks=context.landmarks, command=command)


def _read_start(start: Start, dimension: int) -> "Transform | tuple[np.ndarray, np.ndarray]":
    from drmime.transforms.transform import load_transform

    return read_start_points(start, dimension) if isinstance(start, tuple) else load_transform(start)


def read_start_points(start: tuple[PathLike, PathLike], dimension: int) -> tuple[np.ndarray, np.ndarray]:
    from drmime.io.points import read_points

    fixed, moving = (read_points(path, dimension).xy for path in start)
    if len(fixed) != len(moving):
        raise DrmimeError(f"{start[0]}: has {len(fixed)} points, but {start[1]} has {len(moving)}; they pair by row")
    return fixed, moving
