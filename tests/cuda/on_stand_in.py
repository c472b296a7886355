"""The real CUDA back end on a stand-in driver. That replaces CUDA for a process, so test_stand_in.py starts one."""

import gc
import importlib
import inspect
import logging
import pkgutil
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
from interpreter import Interpreter
from known_transforms import make_volume_transform, texture
from numba import types

import drmime
from drmime import device, kernels
from drmime.backends import describe_devices, select_backend
from drmime.backends.base import Launch
from drmime.cpab.space import CPAB
from drmime.device import select_batch_backend
from drmime.kernels.pyramid import halve_row
from drmime.samples import VOLUME_SPACING, make_sample, make_volume_sample

CPU = select_backend("cpu", threads=1)
SAMPLE = make_sample("coins")
SHORT = {"training": {"iterations": 40}}


@pytest.fixture(scope="session")
def interpreter(tmp_path_factory):
    interpreter = Interpreter()
    interpreter.install(tmp_path_factory.mktemp("driver"))
    return interpreter


@pytest.fixture(autouse=True)
def driver(interpreter):
    yield interpreter.driver
    faults, interpreter.driver.faults = interpreter.driver.faults, []
    assert not faults, faults[0]


@pytest.fixture
def gpu(driver):
    return select_backend("cuda")


def run_registration(device, config=SHORT):
    transform = drmime.register(SAMPLE.fixed, SAMPLE.moving, config, device).transform
    return transform.to_moving(SAMPLE.landmarks()[0]), transform.warp(SAMPLE.moving, device=device)


def run_wide_registration(device):
    """Its critic is too wide for shared memory."""
    return run_registration(device, {"pyramid": {"features": "both"}, "training": {"iterations": 20, "width": 32}})


def run_cpab_calls(device, slices=None):
    space, random = CPAB(3, 2, slices=slices), np.random.default_rng(0)
    theta, size = random.normal(0, 0.3, (2, space.dim)).astype(np.float32), (2, 9, 11)[-len(space.cells) :]
    points, images = random.random((200, len(size)), np.float32), random.random((2, 3, *size), np.float32)
    moved, warped = space.transform(points, theta, device=device), space.warp(images, theta, size, device=device)
    return (
        space.velocity(points, theta, device=device),
        moved,
        warped,
        *space.transform_gradient(points, theta, moved, device=device),
        *space.warp_gradient(images, theta, warped, device=device),
    )


def run_3d_cpab_calls(device):
    return run_cpab_calls(device, slices=2)


def stabilize_movie(device):
    frames = np.array([np.roll(SAMPLE.fixed[100:196, 100:196], index, axis=1) for index in range(4)])
    series = drmime.register_series(frames, "movie", device=device)
    return (series.get_transform(fixed=0, moving=3).to_fixed([[40, 50]]),)


def warp_volume(device):
    transform = make_volume_transform((24, 10, 9), bend=1.0, cell_counts=[(2, 1, 1)])
    return (transform.warp(texture((9, 10, 24)), interpolation="cubic", device=device),)


def register_volumes(device):
    """The wave is too large for the linear part alone, so the flows are trained too."""
    sample, config = make_volume_sample((40, 48, 28), wave=2.5), {"training": {"iterations": 40, "samples": 512}}
    result = drmime.register(sample.fixed, sample.moving, config, device, axes="ZYX", spacing=VOLUME_SPACING)
    return (result.transform.to_moving([[20, 25, 15]]),)


WORK = (
    register_volumes,
    warp_volume,
    stabilize_movie,
    run_registration,
    run_wide_registration,
    run_cpab_calls,
    run_3d_cpab_calls,
)


@pytest.mark.parametrize("work", WORK)
def test_arguments_arrive_intact_and_memory_is_returned(gpu, driver, work):
    for found, expected in zip(work(gpu), work(CPU), strict=True):
        np.testing.assert_array_equal(found, expected)
    gc.collect()
    assert not driver.allocations


@pytest.fixture(scope="session")
def launched(interpreter):
    for work in WORK:
        work("cuda")
    return dict(interpreter.dispatchers)


def get_tuple_structure(argument_type):
    """The nesting and lengths of tuples, which select a kernel's dimension."""
    return tuple(map(get_tuple_structure, argument_type)) if isinstance(argument_type, types.BaseTuple) else None


def test_every_kernel_was_launched_with_one_set_of_types_for_each_dimension(launched):
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    functions = {function for module in modules for _, function in inspect.getmembers(module, inspect.isfunction)}
    shapes = {function: list(function.__annotations__.values()) for function in functions}
    entry_points = {f for f, s in shapes.items() if len(s) == 5 and s[0] is kernels.lanes.WorkGroup and s[1] is int}
    assert {kernel for kernel in entry_points if kernel.__name__[0] != "_"} == {kernel for kernel, _ in launched}
    for dispatcher in launched.values():
        structures = {get_tuple_structure(signature[-1]) for signature in dispatcher.overloads}
        assert len(dispatcher.overloads) == len(structures) <= 2


@pytest.mark.parametrize("capability", [(7, 5), (9, 0, "a")], ids=str)
def test_kernels_use_no_float64_and_keep_to_registers(launched, capability, tmp_path):
    ptxas = next(path for path in metadata.files("nvidia-cuda-nvcc") if path.name == "ptxas").locate()

    def find_faults(entry):
        kernel, shared, index, overload = entry
        ptx, path = overload.inspect_asm(capability), tmp_path / f"{kernel.__name__}_{shared}_{index}.ptx"
        path.write_text(ptx)
        command = [ptxas, "-v", "-arch=sm_" + "".join(map(str, capability)), path, "-o", path.with_suffix(".cubin")]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert ".maxntid 256" in ptx and "bytes spill stores" in report
        found = re.findall(r"\b[1-9]\d* bytes (?:stack frame|spill \w+)", report) + re.findall(r"\S+\.f64", ptx)[:1]
        return [f"{path.stem}: {fault}" for fault in found]

    entries = [
        (*key, *item) for key, dispatcher in launched.items() for item in enumerate(dispatcher.overloads.values())
    ]
    with ThreadPoolExecutor(2) as pool:
        found = [fault for found in pool.map(find_faults, entries) for fault in found]
    assert not found, "\n".join(found)


def test_compiled_kernels_are_kept_on_disk(launched):
    from drmime.backends.cuda_kernels import THREADS, compile_block_kernel

    for (kernel, shared), first in launched.items():
        again = compile_block_kernel.__wrapped__(kernel, THREADS, shared)
        for signature in first.overloads:
            again.compile(signature)
        assert again.stats.cache_hits and not again.stats.cache_misses


@pytest.mark.parametrize(("model", "launches"), [("affine+cpab", 3), ("affine", 2)])
def test_more_iterations_add_only_graph_launches(gpu, interpreter, driver, monkeypatch, model, launches):
    # These add stages that depend on the result, and that the history leaves out.
    monkeypatch.setattr("drmime.registration.fitting._MAX_NOISE_AMPLITUDE", 0)
    monkeypatch.setattr("drmime.registration.fitting._perturb_leader", lambda *_: [])

    def counts(iterations):
        gc.collect()
        driver.calls.clear()
        interpreter.runs.clear()
        config = {"model": model, "training": {"iterations": iterations}, "pyramid": {"finer": False}}
        result = drmime.register(SAMPLE.fixed, SAMPLE.moving, config, gpu)
        gc.collect()
        return len(result.alignment.history), interpreter.runs.total(), driver.calls.copy()

    _, short, long = counts(40), counts(40), counts(100)
    assert long[1] - short[1] == launches * (long[0] - short[0]) > 0
    assert long[2] - short[2] == {"cuGraphLaunch": (long[0] - short[0]) // 10}


def test_threads_share_the_device(gpu):
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(run_registration, [gpu, gpu]):
            np.testing.assert_array_equal(found[0], run_registration(CPU)[0])


def test_an_array_may_be_freed_while_a_graph_is_recorded(gpu, driver, monkeypatch):
    arrays, interpret = [gpu.zeros(4, np.float32)], driver.interpret

    def free_during_capture(*arguments):
        if driver.calls["cuStreamBeginCapture"]:
            arrays.clear()
        return interpret(*arguments)

    driver.calls.clear()
    monkeypatch.setattr(driver, "interpret", free_during_capture)
    run_registration(gpu)
    assert not arrays


@pytest.mark.parametrize("accepts_updates", [True, False])
def test_a_graph_is_instantiated_again_only_if_its_update_fails(gpu, driver, monkeypatch, accepts_updates):
    expected = run_registration(gpu)[0]
    driver.calls.clear()
    monkeypatch.setattr(driver, "accepts_updates", accepts_updates)
    np.testing.assert_array_equal(run_registration(gpu)[0], expected)
    update_count = driver.calls["cuGraphExecUpdate"]
    assert update_count == driver.calls["cuStreamEndCapture"] > 0
    assert driver.calls["cuGraphInstantiateWithFlags"] == (0 if accepts_updates else update_count)


def test_a_host_array_is_no_kernel_argument(gpu):
    with pytest.raises(TypeError, match="not ndarray"):
        gpu.run(Launch(halve_row, 1), (np.zeros(1),))


def test_empty_work(gpu):
    assert gpu.download(gpu.zeros(0, np.int32)).shape == gpu.download(gpu.upload(np.zeros((0, 2)))).shape == (0,)
    gpu.run(Launch(halve_row, 0), None)


def test_borrowed_arrays_on_another_librarys_default_stream(gpu):
    with gpu.on_stream(0):
        owner = gpu.upload(np.arange(6, dtype=np.float32))
        facts = {"shape": (2, 3), "typestr": "<f4", "strides": None, "data": (owner.address, False)}
        assert gpu.download(gpu.borrow(SimpleNamespace(__cuda_array_interface__=facts))).tolist() == list(range(6))
        np.testing.assert_array_equal(run_cpab_calls(gpu)[1], run_cpab_calls(CPU)[1])


def test_out_of_memory_is_one_line_and_the_device_recovers(gpu, driver, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(drmime.DrmimeError, match=r"^the GPU is out of memory.*cpu.`$"):
        patch.setattr(driver, "capacity", 1 << 20)
        run_registration(gpu)
    np.testing.assert_array_equal(run_registration(gpu)[0], run_registration(CPU)[0])


def test_a_correct_gpu_is_named_and_chosen_for_a_large_batch(caplog, monkeypatch, tmp_path):
    time_pair = device._time_pair
    monkeypatch.setattr(device, "_get_timings_path", lambda: tmp_path / "timings.json")
    monkeypatch.setattr(device, "_TIMED_SIDE", 96)
    monkeypatch.setattr(device, "_time_pair", lambda backend: time_pair(backend) if backend.name == "cpu" else 0.0)
    assert f"GPU: {stand_in.NAME}" in describe_devices()
    assert select_batch_backend("auto", 1).name == "cpu"
    assert select_batch_backend("auto", 10**6, threads=1, exclusive=True).description == stand_in.NAME
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
