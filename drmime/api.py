"""Registering images, from files or arrays to a `Transform`."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from drmime.backends import Backend, select_backend
from drmime.config.loading import Config, load_settings
from drmime.config.settings import Settings
from drmime.errors import DrmimeError
from drmime.geometry.grid import format_size
from drmime.io.opening import ImageLike
from drmime.io.selection import Channel, Plane
from drmime.preprocessing.inputs import AnyPair, Axes, InputPair, VolumePair, check_inferred_axes, open_pair
from drmime.registration.alignment import Alignment
from drmime.registration.pairwise import Progress, align_pairs
from drmime.registration.result import PairArguments, PairResult
from drmime.registration.start import Start
from drmime.transforms.transform import Transform


@dataclass(frozen=True)
class Result(PairResult):
    """The outcome of `register`.

    A notebook displays it as its report. It can be pickled: files are stored as paths, and arrays whole.

    Attributes
    ----------
    transform : Transform
        The map between the two images, in both directions.
    verdict : Verdict
        Equal to "ok" or "unreliable".
    reason : str
        One sentence that explains the verdict.
    seconds : float
        The duration of the registration.
    """

    def _repr_html_(self) -> str:
        from drmime.report.notebook import render_report_frame

        return render_report_frame(self)


def register(
    fixed: ImageLike,
    moving: ImageLike,
    config: Config = "default",
    device: str | Backend = "auto",
    seed: int = 0,
    *,
    model: str | None = None,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    fixed_channel: Channel | None = None,
    moving_channel: Channel | None = None,
    fixed_plane: Plane | None = None,
    moving_plane: Plane | None = None,
    axes: Axes | None = None,
    spacing: ArrayLike | None = None,
    start: Transform | tuple[ArrayLike, ArrayLike] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Align `moving` to `fixed`.

    Parameters
    ----------
    fixed, moving : path or ndarray
        An array has the shape (rows, columns), or up to four channels before or after those; see `axes`. Two images
        with a Z axis are registered as volumes, unless a plane along Z is chosen.
    config : str, path, mapping or Settings
        A preset's name, a YAML file, or the settings that differ from the default.
    device : {"auto", "cpu", "cuda"}
        "auto" registers a single pair on the CPU.
    seed : int
        Seeds the random samples. On the CPU, one seed gives the same bits at any thread count.
    model : str, optional
        The family of transforms, such as "rigid" or "affine+cpab". It overrides the one in `config`.
    fixed_mask, moving_mask : path or ndarray, optional
        (rows, columns) or, for a volume, (slices, rows, columns); non-zero where pixels count.
    fixed_channel, moving_channel : int or str, optional
        The channel to match on, by name or by index from 0.
    fixed_plane, moving_plane : int, str or mapping, optional
        The plane of a stack to match on, such as 3 or "Z=3,T=0". "T=0" alone selects one volume of a time series.
    axes : str or (str, str), optional
        The arrays' dimensions, such as "CYX", "YXC" or "ZYX", for both or for each. An array with over four channels
        needs it or a named channel. It also names the axes that a TIFF leaves unnamed.
    spacing : array_like of shape (dimension,) or (2, dimension), optional
        The size of a pixel in x, y[, z], in any one unit, for both images or for each. It overrides a file's own.
    start : Transform or (array_like, array_like), optional
        An earlier transform, whose best affine fit replaces the search. Or corresponding fixed and moving points, each
        (N, dimension) as x, y[, z] in pixels, which the result then cannot leave by more than their scatter.
    progress : callable, optional
        Called with the name of each stage as it begins.

    Returns
    -------
    Result
        A pair that could not be aligned has the verdict "unreliable".

    Raises
    ------
    DrmimeError
        On bad input or an unusable device.

    Examples
    --------
    >>> import drmime
    >>> from drmime.samples import make_sample
    >>> sample = make_sample()
    >>> result = drmime.register(sample.fixed, sample.moving)
    >>> result.verdict == "ok"
    True
    >>> result.transform.warp(sample.moving).shape
    (512, 512, 3)
    """
    settings, backend = load_settings(config), select_backend(device)
    if model is not None:
        settings = load_settings(msgspec.to_builtins(settings) | {"model": model})
    check_inferred_axes((fixed, moving), axes, (fixed_channel, moving_channel))
    keywords: dict[str, Any] = {
        "fixed": fixed,
        "moving": moving,
        "fixed_mask": fixed_mask,
        "moving_mask": moving_mask,
        "fixed_channel": fixed_channel,
        "moving_channel": moving_channel,
        "fixed_plane": fixed_plane,
        "moving_plane": moving_plane,
        "axes": axes,
        "spacing": spacing,
    }
    pair = open_pair(**keywords)
    arguments = PairArguments.create(keywords, pair)
    result = register_pairs([pair], settings, backend, seed, _convert_start(start, pair), progress)[0]
    pair.fixed.image.check_unchanged()
    pair.moving.image.check_unchanged()
    return replace(result, arguments=arguments)


def register_pairs(
    pairs: Sequence[AnyPair],
    settings: Settings,
    backend: Backend,
    seed: int,
    start: Start | None = None,
    progress: Progress | None = None,
) -> list[Result]:
    """Register opened pairs together, which keeps a GPU busy. Each gets the result that it would get alone."""
    if not isinstance(seed, int | np.integer):
        raise DrmimeError(f"`seed=` must be an integer, not {seed!r}")
    start_time, progress = time.perf_counter(), progress or (lambda stage: None)
    progress("Reading")
    planar = [(pair.fixed, pair.moving) for pair in pairs if isinstance(pair, InputPair)]
    planar_alignments = iter(align_pairs(backend, planar, settings, int(seed), start, progress) if planar else ())
    alignments = [
        _align_volume_pair(backend, pair, settings, int(seed), start, progress)
        if isinstance(pair, VolumePair)
        else next(planar_alignments)
        for pair in pairs
    ]
    seconds = (time.perf_counter() - start_time) / max(len(pairs), 1)
    return [
        Result(
            create_transform(each, pair, settings, backend.name, seed),
            each.verdict,
            each.reason,
            seconds,
            each,
            pair,
            start,
        )
        for pair, each in zip(pairs, alignments, strict=True)
    ]


def create_transform(alignment: Alignment, pair: AnyPair, settings: Settings, device: str, seed: int) -> Transform:
    return Transform(
        alignment.mapping,
        pair.fixed.grid,
        pair.moving.grid,
        alignment.verdict,
        alignment.reason,
        {name: float(value) for name, value in alignment.evidence.items()},
        msgspec.json.decode(msgspec.json.encode(settings)),
        device,
        int(seed),
        {"fixed": pair.fixed.channel_labels, "moving": pair.moving.channel_labels},
        alignment.quality,
    )


def _align_volume_pair(
    backend: Backend, pair: VolumePair, settings: Settings, seed: int, start: Start | None, progress: Progress
) -> Alignment:
    from drmime.registration.volumes import align_volumes

    for side in (pair.fixed, pair.moving):
        if not side.grid.has_physical_space:
            message = "%s: states no voxel size along x, y and z; `spacing=` gives one."
            logging.getLogger("drmime").info(message, side.name)
    return align_volumes(backend, (pair.fixed, pair.moving), settings, seed, start, progress)


def _convert_start(start: Transform | tuple[ArrayLike, ArrayLike] | None, pair: AnyPair) -> Start | None:
    if start is None:
        return None
    if not isinstance(start, Transform):
        if not isinstance(start, tuple | list | np.ndarray) or len(start) != 2:
            raise DrmimeError("start: expected a Transform, or two lists of x, y: fixed points, then moving")
        return Start(start[0], start[1], binding=True)
    for saved, image in ((start.fixed_size, pair.fixed), (start.moving_size, pair.moving)):
        if tuple(saved) != image.size:
            raise DrmimeError(f"{image.name}: is {format_size(image.size)}, but the start is for {format_size(saved)}")
    coordinates = np.meshgrid(*(np.linspace(0, side - 1, 8) for side in pair.fixed.size))
    points = np.stack(coordinates, -1).reshape(-1, len(coordinates))
    return Start(points, start.to_moving(points), binding=False)
