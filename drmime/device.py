"""Choose the device for many pairs. `auto` takes a GPU only if that is faster and it agrees with the CPU."""

import hashlib
import logging
import os
import platform
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from drmime.api import register, register_pairs
from drmime.backends import Backend, count_available_threads, select_backend
from drmime.backends.cache import get_cache_directory
from drmime.backends.selection import open_gpu
from drmime.config.settings import Settings
from drmime.errors import DrmimeError
from drmime.io.atomic import write_bytes
from drmime.preprocessing.inputs import open_pair

_MIN_CALIBRATION_PAIRS = 200
"""For each thread. The first measurement may compile the GPU's kernels, which a smaller batch should not wait for."""
_TIMED_SIDE = 640
_SIDE = 160
_MAX_MAP_DIFFERENCE = 0.1
"""Mean over the image, in pixels. Devices round differently, so their optimizers do not end at the same bits."""
_MAX_PIXEL_DIFFERENCE = 1

_log = logging.getLogger("drmime")


class Timings(msgspec.Struct, frozen=True):
    """Wall-clock seconds on this machine, for a generated pair."""

    cpu_pair: float
    """On one thread."""
    gpu_pair: float
    """In a full group."""
    gpu_start: float
    """To open the GPU and check it, without compilation."""

    def is_gpu_faster(self, pair_count: int, threads: int) -> bool:
        return self.gpu_start + pair_count * self.gpu_pair < -(-pair_count // threads) * self.cpu_pair


def select_batch_backend(
    device: str | Backend, pair_count: int, threads: int | None = None, *, exclusive: bool = False
) -> Backend:
    """The back end on which to register `pair_count` pairs. See `select_backend` for `exclusive`."""
    threads = threads or count_available_threads()
    if device == "auto":
        timings = _load_timings()
        if timings is None and pair_count >= _MIN_CALIBRATION_PAIRS * threads:
            timings = _measure_timings(exclusive)
        if timings and timings.is_gpu_faster(pair_count, threads) and _is_gpu_correct(exclusive):
            return open_gpu(threads, exclusive=exclusive)
    return select_backend(device, threads=threads, exclusive=exclusive)


def _get_timings_path() -> Path:
    """The machines of a cluster may share the cache directory."""
    machine = f"{platform.node()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    return get_cache_directory() / f"timings-{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json"


def _load_timings() -> Timings | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_get_timings_path().read_bytes(), type=Timings)
    return None


def _measure_timings(exclusive: bool) -> Timings | None:
    """Measure both devices and save the result. None if there is no GPU that computes correctly."""
    start_time = time.perf_counter()
    try:
        gpu = open_gpu(1, exclusive=exclusive)
    except DrmimeError:
        return None
    open_seconds = time.perf_counter() - start_time
    _log.info("Timing %s against the CPU. This happens only once.", gpu.description)
    if not _is_gpu_correct(exclusive):
        return None
    cpu, start_time = select_backend("cpu", threads=1), time.perf_counter()
    _find_disagreement(gpu, cpu)  # The first check may have compiled the kernels.
    start_seconds = open_seconds + time.perf_counter() - start_time
    try:
        timings = Timings(_time_pair(cpu), _time_pair(gpu), start_seconds)
    except DrmimeError as error:
        _log.warning("Not using %s: %s", gpu.description, error)
        return None
    with suppress(OSError):  # The kernel cache warns about an unwritable directory.
        write_bytes(_get_timings_path(), msgspec.json.encode(timings))
    return timings


def _time_pair(backend: Backend) -> float:
    """The seconds for each pair of a full group, in the faster of two runs."""
    images, times = _render_pair(_TIMED_SIDE), []
    for _ in range(2):
        start_time = time.perf_counter()
        register_pairs([open_pair(*images) for _ in range(backend.pairs_at_once)], Settings(), backend, 0)
        times.append(time.perf_counter() - start_time)
    return min(times) / backend.pairs_at_once


@cache
def _is_gpu_correct(exclusive: bool) -> bool:
    """Having no GPU is normal and is not reported. Having one that miscomputes is a warning."""
    try:
        gpu = open_gpu(1, exclusive=exclusive)
    except DrmimeError:
        return False
    if problem := _find_disagreement(gpu, select_backend("cpu", threads=1)):
        _log.warning("Not using %s: %s", gpu.description, problem)
    return not problem


def _find_disagreement(tested: Backend, reference: Backend) -> str | None:
    """How `tested` fails, or differs from `reference`, on a whole small registration and a warp; None if it agrees."""
    points, (fixed, moving) = _make_points(_SIDE), _render_pair(_SIDE)
    expected = register(fixed, moving, device=reference)
    try:
        actual = register(fixed, moving, device=tested)
        warped = expected.transform.warp(moving, device=tested)
    except Exception as error:  # The compiler and the driver have no common error class.
        return " ".join(str(error).split())[:200]
    distances = np.linalg.norm(actual.transform.to_moving(points) - expected.transform.to_moving(points), axis=-1)
    if actual.verdict != expected.verdict or not distances.mean() <= _MAX_MAP_DIFFERENCE:
        return "its registration differs from the CPU's"
    if np.abs(warped.astype(int) - expected.transform.warp(moving, device=reference)).max() > _MAX_PIXEL_DIFFERENCE:
        return "its image warp differs from the CPU's"
    return None


def _make_points(side: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.arange(side, dtype=np.float32)] * 2), axis=-1)


def _render_pair(side: int) -> tuple[np.ndarray, np.ndarray]:
    """A rotation, a translation and a wave, so that the search, the matrix and the deformation all take part."""
    points = _make_points(side)
    displaced = points @ [[0.98, 0.17], [-0.17, 0.98]] + (15, -9) + 2.5 * np.sin(points[..., ::-1] / 30)
    return _render_texture(displaced), _render_texture(points)


def _render_texture(points: np.ndarray) -> np.ndarray:
    """A sum of random plane waves at (rows, columns, 2) `points`, as 8-bit intensities."""
    random = np.random.default_rng(0)
    frequencies, phases = random.normal(0, 0.3, (64, 2)), random.uniform(0, 2 * np.pi, 64)
    waves = (
        np.sin((points @ each + phase).astype(np.float32)) for each, phase in zip(frequencies, phases, strict=True)
    )
    return np.clip(128 + 7 * sum(waves), 0, 255).astype(np.uint8)
