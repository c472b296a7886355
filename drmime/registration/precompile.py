"""The first run compiles on two cores. Numba compiles one kernel at a time, so a second process takes the largest."""

import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np

from drmime.backends import select_backend
from drmime.backends.base import Backend, Launch
from drmime.backends.cache import get_cache_directory
from drmime.backends.cpu import get_loop_store
from drmime.backends.threads import count_available_threads
from drmime.config.settings import Settings
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Deformation
from drmime.kernels.features import Features, pack_intensity_row
from drmime.kernels.mine import sample_tile
from drmime.kernels.modes import rebuild_velocities, update_with_modes
from drmime.kernels.pyramid import Rows
from drmime.kernels.sampling import PLANE
from drmime.preprocessing.levels import FeatureAtlas, Level
from drmime.registration.batching import run_tasks
from drmime.registration.model import TransformModel
from drmime.registration.optimizer import train_states
from drmime.registration.schedule import Stage, make_main_stage
from drmime.registration.scoring import ProbeSpec, score_states
from drmime.registration.state import Domain, OptimizationState
from drmime.resampling.interpolation import resample_pixels
from drmime.resampling.tracing import Tracer

_SIDE = 32


@cache
def compile_ahead() -> subprocess.Popen[bytes] | None:
    """Only saves time: whatever the other process does not leave in the cache is compiled when it is needed."""
    embedded = not Path(sys.executable).name.lower().startswith("python")
    if (
        embedded
        or count_available_threads() < 2
        or get_loop_store(sample_tile, update_with_modes, rebuild_velocities).has_entries()
    ):
        return None
    search_path = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}"
    same_package = f"{search_path}; from {__name__} import {run_compile_worker.__name__} as run; run()"
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=get_cache_directory()).close()
        other = subprocess.Popen([sys.executable, "-c", same_package], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)
    except OSError:
        return None
    threading.Thread(target=other.wait, daemon=True).start()
    # This process would otherwise have to wait, so it compiles what comes after training.
    _compile_probe()
    _compile_intensities()
    _compile_warp()
    return other


def run_compile_worker() -> None:
    def leave_with_the_first_process() -> None:
        os.read(0, 1)  # Returns when the pipe closes, however that process ends.
        os._exit(0)

    threading.Thread(target=leave_with_the_first_process, daemon=True).start()
    _compile_training()


def _make_blank_state() -> tuple[Backend, OptimizationState, Stage]:
    backend, level = select_backend("cpu", threads=1), Level(0, _SIDE, _SIDE, 1.0)
    planes = np.zeros(1, PLANE)
    planes["columns"] = planes["rows"] = planes["pitch"] = _SIDE
    atlas = FeatureAtlas(backend.zeros(2 * _SIDE**2, np.int32), planes, ("structure",))
    domain = Domain(atlas, [[(level, level)]], level.window)
    return (
        backend,
        OptimizationState(TransformModel.from_settings(Settings()), domain, np.eye(3), 0),
        make_main_stage(Settings()),
    )


def _compile_training() -> None:
    backend, state, stage = _make_blank_state()
    run_tasks(backend, [train_states([state], stage)])


def _compile_probe() -> None:
    backend, state, stage = _make_blank_state()
    run_tasks(backend, [score_states([state], stage, ProbeSpec(1))])


def _compile_intensities() -> None:
    """Few pairs need them, but a later compilation would be a surprise."""
    backend, state, _ = _make_blank_state()
    atlas, floats = state.domain.atlas, backend.zeros(1, np.float32)
    rows = Rows(atlas.planes, atlas.features, 0, 0)
    backend.run(
        Launch(pack_intensity_row, 0), Features(rows, floats, floats, floats, floats, floats, atlas.features, 0, 0)
    )


def _compile_warp() -> None:
    backend, pixels = select_backend("cpu", threads=1), np.zeros((_SIDE, _SIDE, 1), np.uint8)
    mapping = CompositeTransform([Deformation((0, 0, _SIDE, _SIDE), np.zeros((2, 2, 2)), np.zeros((1, 1, 2)), 1)])
    mapping.to_moving(np.zeros((1, 2)))
    positions = Tracer(mapping, (_SIDE, _SIDE), backend).trace((0, 0, _SIDE, _SIDE), np.eye(3))
    resample_pixels(pixels, positions, np.empty_like(pixels), fill=[0], backend=backend)
