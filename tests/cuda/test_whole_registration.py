"""Every kernel within a registration, on the simulator or a real GPU, against the CPU."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from conftest import CUDA, SIMULATED
from numpy.lib.recfunctions import repack_fields
from scipy import ndimage

import drmime
from drmime.backends.cpu import CpuBackend
from drmime.registration import fitting, problem, proposals, schedule, search, trials
from drmime.registration.scoring import ProbeSpec
from drmime.samples import make_sample

pytestmark = pytest.mark.parametrize("backend", [CUDA], indirect=True)

SMALL = {
    "model": "rigid+cpab",
    "search": {"scale": 1, "candidates": 6},
    "training": {"width": 8, "rate": 0.02},
    "deformation": {"cells": 5},
}


def small_sample():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(32, 32)), 2.5)
    image = np.clip(0.5 + 0.2 * texture / texture.std(), 0, 1)
    return make_sample(image, rotation=95, scale=1, shift=(0.05, -0.03), wave=0, remap=False)


def shorten(monkeypatch):
    """The simulator is thousands of times slower than a CPU, so both get a coarser search and fewer steps."""

    def make_stage(stage, iterations, warm_up, tile_count, critic_tile_count):
        sampling = replace(stage.sampling, tile_count=tile_count, critic_tile_count=critic_tile_count)
        return replace(stage, iterations=iterations, warm_up=warm_up, sampling=sampling)

    objective = search.STRUCTURE._replace(
        make_stage=lambda main: make_stage(schedule.make_trial_stage(main), 4, 1, 1, 1),
        rounds=(trials.Round(partial(proposals.propose_correlation_peaks, side=16)),),
    )
    monkeypatch.setattr(search, "STRUCTURE", objective)
    monkeypatch.setattr(search, "DECIDED_MARGIN", 0)
    monkeypatch.setattr(search, "_MAX_RETRIALS", 1)
    monkeypatch.setattr(trials, "_TRIAL_PROBE", ProbeSpec(1))
    monkeypatch.setattr(fitting, "ProbeSpec", lambda *arguments, **options: ProbeSpec(3, **options))
    monkeypatch.setattr(fitting, "_perturb_leader", lambda *arguments: [])
    monkeypatch.setattr(
        problem, "make_main_stage", lambda settings: make_stage(schedule.make_main_stage(settings), 30, 3, 3, 2)
    )


def test_a_known_motion_is_recovered_as_on_the_cpu(backend, monkeypatch):
    sample, config = (small_sample(), SMALL) if SIMULATED else (make_sample(), "default")
    if SIMULATED:
        shorten(monkeypatch)
    found, expected = (drmime.register(sample.fixed, sample.moving, config, device) for device in (backend, "cpu"))
    points = sample.landmarks()[1]
    assert sample.error(found.transform.to_fixed) < 0.25
    assert np.abs(found.transform.to_fixed(points) - expected.transform.to_fixed(points)).mean() < 0.1
    assert found.verdict == expected.verdict


class Recorder(CpuBackend):
    """Keeps each kernel's last launch, with its memory as it was just before."""

    def __init__(self):
        super().__init__(1)
        self.launches = {}

    def run(self, launch, work):
        self.launches[launch.kernel] = [launch._replace(tasks=min(launch.tasks, 3))], deepcopy(work)
        super().run(launch, work)

    def repeat(self, launches, work, state_count, times):
        super().repeat(launches, work, state_count, times - 1)
        self.launches[launches[0].kernel] = launches, deepcopy(work)
        super().repeat(launches, work, state_count, 1)


def memory(work):
    return b"".join(map(memory, work)) if isinstance(work, tuple) else repack_fields(np.asarray(work)).tobytes()


@pytest.mark.skipif(not SIMULATED, reason="needs the simulator")
def test_blocks_of_several_threads_give_the_same_bits(backend, monkeypatch):
    """Three threads divide no size evenly, and scratch is poisoned, so a missing barrier or an unset read shows."""
    from drmime.backends import cuda

    shorten(monkeypatch)
    monkeypatch.setattr(cuda, "SHARED_FLOATS", 0)
    sample, recorder = small_sample(), Recorder()
    drmime.register(sample.fixed, sample.moving, SMALL, recorder).transform.warp(sample.moving, device=recorder)
    assert {"correlate_orientations", "sample_tile", "probe_level", "trace_rows", "warp_row"} < {
        p.__name__ for p in recorder.launches
    }
    for kernel, (launches, before) in recorder.launches.items():
        outcomes = set()
        for threads in (1, 3):
            monkeypatch.setattr(backend.device, "threads_per_block", threads)
            work = deepcopy(before)
            for launch in launches:
                backend.run(launch, work)
            outcomes.add(memory(work))
        assert len(outcomes) == 1, kernel.__name__
