"""Align a time series of volumes: each is registered, as a pair, to the average of a few aligned key volumes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product

import numpy as np
from msgspec import structs

from drmime.backends.base import Backend
from drmime.config.settings import Settings
from drmime.errors import DrmimeError
from drmime.geometry.composite import AnyMapping, CompositeTransform
from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Mapping, make_translation, project_points
from drmime.io.arrays import open_array
from drmime.preprocessing.volume_overviews import warp_overview
from drmime.preprocessing.volume_source import VolumeSource, choose_steps, select_volume
from drmime.registration.alignment import Alignment
from drmime.registration.movie.bridging import FrameResult, bridge_frames
from drmime.registration.movie.frames import spread_indices
from drmime.registration.movie.motion import MAX_CELLS
from drmime.registration.start import Start
from drmime.registration.volumes import align_volumes
from drmime.resampling.tracing import make_resize_matrix
from drmime.transforms.series import ImageAlignment
from drmime.transforms.verdict import Verdict

VolumeOpener = Callable[[], VolumeSource]
"""A `VolumeSource` caches what it has read, so each is opened only while it is needed."""

_KEY_COUNT = 8
_SEED_CANDIDATE_COUNT = 3
_VOXELS_PER_PIXEL = 8
"""The template has up to this many times the voxels of a square image whose side is `pyramid.size`."""
_MAX_CONCURRENT_VOXELS = 1 << 22
_IDENTITY = Mapping(np.eye(4))


def align_volume_movie(
    backend: Backend,
    volumes: Sequence[VolumeOpener],
    settings: Settings,
    seed: int,
    *,
    reference: int | None,
    first: int = 0,
    progress: Callable[[int], None],
) -> Iterator[ImageAlignment]:
    """As `align_movie`, for volumes on one grid. Each mapping takes (x, y, z) voxels of the common frame to its own.

    A volume that cannot be located is `unreliable`, and has the linear motion of the nearest one that can.
    """
    problem = _VolumeMovie(backend, volumes, _restrict_settings(settings), seed, volumes[0]().grid)
    template = _build_template(problem, reference)

    def locate_volume(index: int) -> FrameResult[AnyMapping]:
        return FrameResult(_IDENTITY, "", 1.0) if index == reference else template.locate_volume(index)

    def copy_nearest(mappings: list[AnyMapping], weights: list[float]) -> AnyMapping:
        return Mapping(mappings[np.argmax(weights)].matrix)

    results = problem.map_volumes(locate_volume, range(first, len(volumes)))
    for count, (mapping, result) in enumerate(
        bridge_frames(results, locate_volume, copy_nearest, _IDENTITY), first + 1
    ):
        progress(count)
        verdict = Verdict.UNRELIABLE if result.reason else Verdict.OK
        reason = result.format_reason("its motion is that of the nearest aligned volume")
        yield ImageAlignment(mapping, verdict, reason, result.confidence, result.quality)


def _restrict_settings(settings: Settings) -> Settings:
    """Volumes of one series are neither mirrored nor rescaled, and a fine deformation would follow their activity."""
    return structs.replace(
        settings,
        search=structs.replace(settings.search, mirror=False, scale=1.0),
        pyramid=structs.replace(settings.pyramid, finer=False),
        deformation=structs.replace(settings.deformation, cells=min(settings.deformation.cells, MAX_CELLS)),
    )


@dataclass(frozen=True)
class _VolumeMovie:
    backend: Backend
    volumes: Sequence[VolumeOpener]
    settings: Settings
    seed: int
    grid: ImageGrid

    @property
    def voxel_count(self) -> int:
        """The template's maximum."""
        return _VOXELS_PER_PIXEL * self.settings.pyramid.size**2

    @property
    def worker_count(self) -> int:
        return min(max(_MAX_CONCURRENT_VOXELS // math.prod(self.grid.size), 1), self.backend.threads)

    def map_volumes[T](self, function: Callable[[int], T], indices: Sequence[int]) -> Iterator[tuple[int, T]]:
        """Each index with its result, in order."""
        for group in batched(indices, self.worker_count, strict=False):
            yield from zip(group, self.backend.map(function, group), strict=True)

    def register_volume(self, fixed: VolumeSource, index: int, matrix: np.ndarray) -> Alignment:
        """Start from `matrix`, and search only if the result cannot be trusted."""
        backend, sources = self.backend.among(self.worker_count), (fixed, self.volumes[index]())
        if self.settings.model != "cpab":
            corners = np.array(list(product(*((0.0, side - 1.0) for side in fixed.size))))
            start = Start(corners, project_points(matrix, corners), binding=False)
            alignment = align_volumes(backend, sources, self.settings, self.seed, start)
            if alignment.is_ok or not self.settings.search.enabled:
                return alignment
        return align_volumes(backend, sources, self.settings, self.seed)

    def warp_volume(self, index: int, mapping: AnyMapping) -> tuple[np.ndarray, np.ndarray]:
        """A volume in the template's voxels with zeros where it is missing, and where it is present."""
        values = warp_overview(
            self.backend.among(self.worker_count), self.volumes[index]().overview(self.voxel_count), mapping
        )
        return np.nan_to_num(values), ~np.isnan(values)


@dataclass(frozen=True)
class _Template:
    problem: _VolumeMovie
    key_mappings: dict[int, AnyMapping]
    sums: np.ndarray
    counts: np.ndarray
    """(z, y, x), over the aligned key volumes."""

    def locate_volume(self, index: int) -> FrameResult[AnyMapping]:
        """Start from the nearest key volume's motion, so that the result depends on no other volume's."""
        problem, sums, counts = self.problem, self.sums, self.counts
        if index in self.key_mappings:
            if len(self.key_mappings) == 1:
                return FrameResult(self.key_mappings[index], "it matches none of the sampled volumes", 0.0)
            # Its own noise in the template would keep it where it is.
            values, is_present = problem.warp_volume(index, self.key_mappings[index])
            sums, counts = sums - values, counts - is_present
        grid, steps = problem.grid, np.array(choose_steps(problem.grid, problem.voxel_count))
        to_full = make_resize_matrix(steps)
        reduced = ImageGrid(sums.shape[::-1]).with_physical_space(
            grid.spacing * steps, grid.to_physical(to_full[:3, 3]), grid.direction, grid.unit
        )
        mean = open_array(sums / np.where(counts, counts, np.float32(np.nan)), "template", axes="ZYX")
        nearest = self.key_mappings[min(self.key_mappings, key=lambda key: abs(key - index))]
        found = problem.register_volume(
            select_volume(replace(mean, volume_grid=reduced), [0]), index, nearest.matrix @ to_full
        )
        if not found.is_ok:
            return FrameResult(None, found.reason, found.evidence["confidence"])
        quality = found.quality and replace(
            found.quality,
            window=tuple(project_points(to_full, np.reshape(found.quality.window, (2, 3))).ravel().tolist()),
        )
        mapping = CompositeTransform([np.linalg.inv(to_full), found.mapping]).simplify()
        return FrameResult(mapping, "", found.evidence["confidence"], quality)


def _build_template(problem: _VolumeMovie, reference: int | None) -> _Template:
    """Average the key volumes in the frame of `reference`, or else at their mean position."""
    indices, mappings = spread_indices(len(problem.volumes), _KEY_COUNT), dict[int, AnyMapping]()
    by_centrality = sorted(indices, key=lambda index: abs(index - len(problem.volumes) // 2))
    # A blank or foreign volume matches few of the others.
    for seed_index in by_centrality[:_SEED_CANDIDATE_COUNT] if reference is None else [reference]:
        mappings = max(mappings, _locate_key_volumes(problem, seed_index, indices), key=len)
        if 2 * len(mappings) > len(indices):
            break
    if reference is None:
        centre = np.subtract(problem.grid.size, 1) / 2
        offset = centre - np.mean([mapping.to_moving(centre) for mapping in mappings.values()], axis=0)
        mappings = {key: CompositeTransform([make_translation(offset), each]) for key, each in mappings.items()}
    elif len(mappings) == 1:
        raise DrmimeError(f"volume {reference} cannot be the reference: it matches none of the sampled volumes")
    shape = np.floor_divide(problem.grid.size, choose_steps(problem.grid, problem.voxel_count))[::-1]
    sums, counts = np.zeros((2, *shape), np.float32)
    for _, (values, is_present) in problem.map_volumes(
        lambda key: problem.warp_volume(key, mappings[key]), list(mappings)
    ):
        sums += values
        counts += is_present
    return _Template(problem, mappings, sums, counts)


def _locate_key_volumes(problem: _VolumeMovie, seed_index: int, indices: list[int]) -> dict[int, AnyMapping]:
    """The mappings from volume `seed_index` to itself and to those of `indices` that match it."""
    fixed, others = problem.volumes[seed_index](), [index for index in indices if index != seed_index]
    alignments = problem.map_volumes(lambda index: problem.register_volume(fixed, index, np.eye(4)), others)
    return {seed_index: _IDENTITY} | {index: found.mapping for index, found in alignments if found.is_ok}
