"""Measure the host's CPU time in the CUDA path, which no GPU can hide. It needs no GPU and no outside data.

    python benchmarks/cuda_host.py [--json] [--side N] [--repeats N] [--profile single|batch]

Each fraction is that time over the CPU back end's one-thread time for the same decoded pairs. The CUDA back end runs
on the stand-in driver of tests/cuda, and the time inside the stand-in is subtracted. A first pass executes the kernels
and records every download. The timed passes get those downloads back and execute nothing, as a GPU's kernels would not
evict the host's caches either. A real driver's own time is not included: the counts of calls and bytes show its work.
"""

import argparse
import cProfile
import ctypes
import gc
import json
import pstats
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from generated_pairs import make_pairs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cuda"))
import stand_in
from interpreter import Interpreter

import drmime
from drmime.api import register_pairs
from drmime.backends import select_backend
from drmime.preprocessing.inputs import open_pair

_DISTINCT_PAIR_COUNT = 4
_COUNTED_CALLS = {
    "synchronizations": "cuStreamSynchronize",
    "allocations": "cuMemAllocFromPoolAsync",
    "uploads": "cuMemcpyHtoDAsync",
    "kernel_launch_calls": "cuLaunchKernel",
    "graph_launches": "cuGraphLaunch",
    "graph_updates": "cuGraphExecUpdate",
    "graph_instantiations": "cuGraphInstantiateWithFlags",
}


class ReplayingDriver(stand_in.Driver):
    """Records the downloads. While `replayed` iterates over them, it has no memory and runs no kernel."""

    def __init__(self, directory, interpret):
        self.downloads, self.replayed, self.uploaded_bytes = [], None, 0
        super().__init__(directory, lambda *launch: (lambda: None) if self.replayed else interpret(*launch))

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        if not self.replayed:
            return super().cuMemAllocFromPoolAsync(out, size, pool, stream)
        ctypes.c_size_t.from_address(out).value = 1
        return None

    def cuMemFreeAsync(self, address, stream):
        if address != 1:
            super().cuMemFreeAsync(address, stream)

    def cuMemsetD8Async(self, address, value, size, stream):
        if not self.replayed:
            super().cuMemsetD8Async(address, value, size, stream)

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        self.uploaded_bytes += size
        if not self.replayed:
            super().cuMemcpyHtoDAsync(address, host, size, stream)

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        if self.replayed:
            content = next(self.replayed)
            assert len(content) == size
            ctypes.memmove(host, content, size)
        else:
            super().cuMemcpyDtoHAsync(host, address, size, stream)
            self.downloads.append(ctypes.string_at(host, size))


def register_singly(pairs, backend):
    return [drmime.register(*pair, device=backend) for pair in pairs]


def register_together(pairs, backend):
    return register_pairs([open_pair(*pair) for pair in pairs], drmime.load_settings(), backend, 0)


def time_pairs(register, pairs, backend, driver):
    """Return the process's CPU seconds per pair outside the stand-in, and each pair's map of one point."""
    gc.collect()
    start_time = time.process_time() - driver.own_seconds
    results = register(pairs, backend)
    seconds = time.process_time() - driver.own_seconds - start_time
    if driver.faults or any(result.verdict != "ok" for result in results):
        raise SystemExit(driver.faults[0] if driver.faults else "a pair was not aligned")
    return seconds / len(pairs), np.array([result.transform.to_moving([[100.0, 100.0]]) for result in results])


def measure_host(register, pairs, driver, options, expected, *, is_profiled):
    backend, driver.downloads, driver.replayed = select_backend("cuda", threads=1), [], None
    executed_seconds, _ = time_pairs(register, pairs, backend, driver)
    times = []
    for _ in range(options.repeats):
        driver.replayed, driver.uploaded_bytes = iter(driver.downloads), 0
        driver.calls.clear()
        seconds, points = time_pairs(register, pairs, backend, driver)
        np.testing.assert_array_equal(points, np.resize(expected, points.shape))
        times.append(seconds)
    figures = {"host_ms": 1e3 * statistics.median(times), "host_ms_while_executing": 1e3 * executed_seconds}
    figures |= {name: driver.calls[call] / len(pairs) for name, call in _COUNTED_CALLS.items()}
    figures["uploaded_mb"] = driver.uploaded_bytes / 1e6 / len(pairs)
    if is_profiled:
        driver.replayed = iter(driver.downloads)
        with cProfile.Profile(time.thread_time) as profile:
            register(pairs, backend)
        pstats.Stats(profile, stream=sys.stderr).strip_dirs().sort_stats("cumulative").print_stats(100)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", type=int, default=3000, help="of each image, in pixels")
    parser.add_argument("--repeats", type=int, default=5, help="of the timed passes")
    parser.add_argument("--profile", choices=("single", "batch"), help="print a profile of that case to stderr")
    options = parser.parse_args()
    interpreter = Interpreter()
    with tempfile.TemporaryDirectory() as directory:
        interpreter.install(Path(directory), ReplayingDriver)
    driver, cpu, gpu = interpreter.driver, select_backend("cpu", threads=1), select_backend("cuda", threads=1)
    group = make_pairs(options.side, gpu.pairs_at_once)
    distinct = group[:_DISTINCT_PAIR_COUNT]
    register_singly(distinct, gpu)  # Loads or compiles the kernels of both back ends.
    cpu_runs = [time_pairs(register_singly, distinct, cpu, driver) for _ in range(3)]
    figures = {"side": options.side, "cpu_ms": 1e3 * statistics.median(seconds for seconds, _ in cpu_runs)}
    for name, register, pairs in (("batch", register_together, group), ("single", register_singly, distinct)):
        host = measure_host(register, pairs, driver, options, cpu_runs[0][1], is_profiled=name == options.profile)
        figures[f"{name}_host_fraction"] = host["host_ms"] / figures["cpu_ms"]
        figures |= {f"{name}_{key}": value for key, value in host.items()}
    if options.json:
        print(json.dumps(figures))
    else:
        print("Per pair:", *(f"{name:34} {value:.4g}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
