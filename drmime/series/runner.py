"""`register_series`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from drmime.config.loading import Config, load_settings
from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike
from drmime.io.opening import ImageLike
from drmime.io.selection import Channel, Plane
from drmime.outputs.pair import Outputs
from drmime.series.alignment import Progress, SeriesJob, iterate_alignments
from drmime.series.directory import register_into_directory
from drmime.series.inputs import close_files, list_files, open_series
from drmime.series.resampling import crop_series, widen_series
from drmime.transforms.series import ImageKey, Series, SeriesKind, find_image_index
from drmime.transforms.series_serialization import decode_alignment, encode_alignment


def register_series(
    images: Sequence[ImageLike] | ImageLike,
    kind: SeriesKind = "sections",
    config: Config = "default",
    device: str = "auto",
    seed: int = 0,
    *,
    reference: ImageKey | None = None,
    channel: Channel | Sequence[Channel] | None = None,
    mask: ImageLike | Sequence[ImageLike] | None = None,
    plane: Plane | None = None,
    axes: str | None = None,
    spacing: ArrayLike | None = None,
    output: PathLike | None = None,
    outputs: Outputs | None = None,
    crop: bool = False,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    format_reason: Callable[[str], str] = str,
) -> Series:
    """Align serial sections, imaging rounds or the frames of a movie in one common frame.

    Parameters
    ----------
    images : list, path-like or array
        Paths or arrays in order, one file with a stack, or one array whose first axis is the series:
        (images, rows, columns), with channels optionally before the rows or after the columns.
    kind : {"sections", "rounds", "movie"}
        As for `drmime stack`, `drmime merge` and `drmime stabilize`.
    config, device, seed
        As for `register`.
    reference : int or str, optional
        The index or name of the image to hold still. By default it is the first round; sections and frames get the
        least deformed common frame.
    channel : int, str or list, optional
        The channel to match on, for all inputs or for each. All channels follow it.
    mask : path-like, array or list, optional
        An image that is non-zero where pixels count, for all inputs or for each.
    plane : int or str, optional
        The plane to match on, if each image of the series is itself a stack. All planes follow it. Without it, a
        movie's volumes are aligned in three dimensions.
    axes : str, optional
        The dimensions of each array, such as "TCYX", or "TZYX" for a time series of volumes.
    spacing : array_like of shape (3,), optional
        For a time series of volumes, the size of a voxel along x, y, z. It overrides a file's own.
    output : path-like, optional
        The result directory to write, or to resume. By default nothing is written.
    outputs : Outputs, optional
        The files to write.
    crop : bool
        Restrict the common frame to the area that all images cover.
    overwrite : bool
        Replace an earlier result in `output`.
    jobs : int, optional
        The number of cores. With `scheduler`, the maximum number of pairs submitted at a time.
    scheduler : str, optional
        The address of a dask.distributed scheduler that registers the pairs of sections or rounds.
    progress : callable, optional
        Called as ``progress(done_count, total, unit)``, possibly from another thread.
    format_reason : callable, optional
        Rewrites each reason before it is stored and returned.

    Returns
    -------
    Series
        An image that could not be aligned has the verdict "unreliable".

    Raises
    ------
    DrmimeError
        On bad input or a failed write.

    Examples
    --------
    >>> series = drmime.register_series(["s0.tif", "s1.tif", "s2.tif"], kind="sections")
    >>> last_on_first = series.get_transform(fixed=0, moving=2).warp("s2.tif")
    >>> drmime.register_series("movie.tif", kind="movie", output="stabilized", crop=True)
    """
    outputs = outputs or Outputs()
    if kind not in get_args(SeriesKind):
        raise DrmimeError(f"`kind=` must be 'sections', 'rounds' or 'movie', not {kind!r}")
    if not isinstance(seed, int | np.integer):
        raise DrmimeError(f"`seed=` must be an integer, not {seed!r}")
    if jobs is not None and jobs < 1:
        raise DrmimeError(f"`jobs=` must be at least 1, not {jobs}")
    if crop and outputs.widen:
        raise DrmimeError("give `crop=True` or `widen=True`, not both")
    settings = load_settings(config)
    series_images = open_series(images, kind, channel=channel, mask=mask, plane=plane, axes=axes, spacing=spacing)
    if scheduler and (kind == "movie" or not all(file.absolute_path for file in list_files(series_images))):
        raise DrmimeError("`scheduler=` applies only to sections and rounds that are given as files")
    if reference is None and kind == "rounds":
        reference = 0
    job = SeriesJob(
        kind=kind,
        images=series_images,
        reference=None if reference is None else find_image_index([image.name for image in series_images], reference),
        settings=settings,
        seed=int(seed),
        device=device,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress or (lambda done_count, total, unit: None),
        format_reason=format_reason,
    )
    try:
        if output is not None:
            return register_into_directory(job, Path(output), outputs, crop=crop, overwrite=overwrite)
        backend = job.select_backend()
        with job.snapshot.verify_on_exit():
            # At the precision of the saved format, so that `output` changes no result.
            alignments = [decode_alignment(encode_alignment(found)) for found in iterate_alignments(job, backend)]
    finally:
        close_files()
    series = job.create_series(alignments, backend)
    return crop_series(series) if crop else widen_series(series) if outputs.widen else series
