import logging
import subprocess
import sys
from importlib import metadata

import pytest

from drmime import DrmimeError, device
from drmime.backends import describe_devices, gpu_claims, select_backend
from drmime.backends.cpu import CpuBackend
from drmime.device import select_batch_backend
from drmime.kernels.warp import warp_row

MANY = 10**6


class CorrectBackend(CpuBackend):
    name = "cuda"

    def __init__(self, threads, exclusive=False):
        super().__init__(threads)


class MiscomputingTraining(CorrectBackend):
    """Computes everything but the velocities of the deformation."""

    def repeat(self, launches, work, state_count, times):
        super().repeat([*launches[:2], launches[2]._replace(tasks=0)], work, state_count, times)


class MiscomputingWarp(CorrectBackend):
    def run(self, launch, work):
        super().run(launch, work)
        if launch.kernel is warp_row:
            work.warped[::7] ^= 8


class Failing(CorrectBackend):
    def run(self, launch, work):
        raise RuntimeError("the compiler\nwas not found")


@pytest.fixture(autouse=True)
def unchecked_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_get_timings_path", lambda: tmp_path / "timings.json")
    device._is_gpu_correct.cache_clear()
    yield
    device._is_gpu_correct.cache_clear()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_an_unknown_device_is_named():
    with pytest.raises(DrmimeError, match="unknown device 'gpu': choose auto, cpu or cuda"):
        select_backend("gpu")


@pytest.mark.parametrize(("gpu_seconds", "expected"), [(0.01, "cuda"), (0.2, "cpu")])
def test_auto_measures_once_and_takes_the_faster_device(monkeypatch, gpu_seconds, expected):
    seconds = {"cpu": 0.3, "cuda": gpu_seconds}
    monkeypatch.setattr(device, "open_gpu", CorrectBackend)
    monkeypatch.setattr(device, "_time_pair", lambda backend: seconds.pop(backend.name))
    assert select_batch_backend("auto", 10, threads=2).name == "cpu" and len(seconds) == 2
    assert [select_batch_backend("auto", MANY, threads=2).name for _ in range(2)] == [expected] * 2
    assert not seconds


@pytest.mark.parametrize(("pair_count", "threads", "expected"), [(10, 2, "cpu"), (30, 2, "cuda"), (MANY, 64, "cpu")])
def test_auto_weighs_the_saved_start_up_time_and_the_thread_count(monkeypatch, pair_count, threads, expected):
    device._get_timings_path().write_text('{"cpu_pair": 0.3, "gpu_pair": 0.01, "gpu_start": 2}')
    monkeypatch.setattr(device, "open_gpu", CorrectBackend)
    monkeypatch.setattr(device, "_find_disagreement", lambda *backends: None)
    assert select_batch_backend("auto", pair_count, threads).name == expected


def test_workers_claim_the_least_used_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(gpu_claims, "_held_locks", [])
    assert [gpu_claims.claim_gpu(["a", "b", "c"]) for _ in range(5)] == [0, 1, 2, 0, 1]
    # A launcher may list the GPUs in another order for each worker.
    assert gpu_claims.claim_gpu(["b", "c", "a"]) == 1
    gpu_claims._held_locks[1].release()
    assert gpu_claims.claim_gpu(["a", "b", "c"]) == 1


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (MiscomputingTraining, "registration differs from the CPU's"),
        (MiscomputingWarp, "warp differs from the CPU's"),
        (Failing, "the compiler was not found"),
    ],
)
def test_auto_logs_why_it_skips_a_faulty_gpu(monkeypatch, caplog, gpu, cause):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    monkeypatch.setattr(device, "open_gpu", gpu)
    assert select_batch_backend("auto", MANY).name == "cpu"
    (warning,) = warnings(caplog)
    assert warning.endswith(cause)


def test_without_the_cuda_package(monkeypatch, caplog):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(DrmimeError, match=r"^cannot use the GPU: .*its extra `cuda`; or run with `device=.cpu.`$"):
        select_backend("cuda")
    assert "GPU: none: numba-cuda is not installed" in describe_devices()[1]
    assert select_batch_backend("auto", MANY).name == "cpu"
    assert not warnings(caplog)


def test_without_a_gpu_only_asking_for_one_is_an_error(monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = run_python(f"""
import drmime.device, drmime.backends as backends
print(drmime.device.select_batch_backend("auto", {MANY}).name)
print(backends.describe_devices()[1])
try:
    backends.select_backend("cuda")
except drmime.DrmimeError as error:
    print(error)
""")
    chosen, described, refusal = outcome.stdout.splitlines()
    assert chosen == "cpu" and not outcome.stderr
    assert described.startswith("GPU: none: ") and "nvidia-smi" in described
    assert refusal.startswith("cannot use the GPU: ") and refusal.endswith('`device="cpu"`')


def test_a_cpu_run_imports_nothing_of_cuda():
    outcome = run_python("""
import sys, numpy, drmime
image = numpy.random.default_rng(0).random((64, 64))
drmime.register(image, image).transform.warp(image)
# The package's own start-up hook is there in any process.
print([name for name in sys.modules if "cuda" in name and name != "_numba_cuda_redirector"])
""")
    assert outcome.stdout == "[]\n"
