"""The CPU back end: each thread runs a range of tasks, with one point in each SIMD lane."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from drmime.backends.base import Backend, Launch
from drmime.backends.cache import KernelStore
from drmime.backends.dispatch import CpuDispatcher
from drmime.kernels.lanes import LANES, Array, Kernel, get_core_group

_ALIGNMENT = 64
_CHUNKS_PER_THREAD = 4
_NO_SCRATCH = np.empty(0, np.float32)


def get_loop_store(*kernels: Kernel) -> KernelStore:
    """The cache entry of the compiled loop over `kernels`."""
    return KernelStore("_".join(("cpu", *(kernel.__name__ for kernel in kernels))))


@cache
def compile_task_loop(kernel: Kernel) -> CpuDispatcher:
    def run(first: int, last: int, scratch: Array, work: Any) -> None:
        for task in range(first, last):
            kernel(get_core_group(), task, scratch, work)

    return CpuDispatcher(run, get_loop_store(kernel))


@cache
def compile_repeat_loop(first: Kernel, second: Kernel, third: Kernel) -> CpuDispatcher:
    def run(index: int, times: int, tasks: tuple[int, int, int], scratch: Array, work: Any) -> None:
        for _ in range(times):
            for task in range(index * tasks[0], (index + 1) * tasks[0]):
                first(get_core_group(), task, scratch, work)
            for task in range(index * tasks[1], (index + 1) * tasks[1]):
                second(get_core_group(), task, scratch, work)
            for task in range(index * tasks[2], (index + 1) * tasks[2]):
                third(get_core_group(), task, scratch, work)

    return CpuDispatcher(run, get_loop_store(first, second, third))


class CpuBackend(Backend):
    name = "cpu"
    pairs_at_once = 1
    lanes = LANES
    adds_atomically = False

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.description = f"CPU, {threads} thread{'s' * (threads > 1)}"

    def empty(self, count: int, dtype: DTypeLike) -> Array:
        size = count * np.dtype(dtype).itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size].view(dtype)

    def zeros(self, count: int, dtype: DTypeLike) -> Array:
        array = self.empty(count, dtype)
        array.view(np.uint8).fill(0)
        return array

    def upload(self, array: np.ndarray) -> Array:
        flat = np.require(array, requirements=["C", "A"]).reshape(-1)
        if flat.flags.writeable:
            return flat
        # Numba would compile again for a read-only array. No kernel writes to its input, so clear the flag.
        return np.asarray(_WritableView(flat))

    def download(self, array: Array) -> np.ndarray:
        return array

    def run(self, launch: Launch, work: Any) -> None:
        loop = compile_task_loop(launch.kernel).select_overload(0, 0, _NO_SCRATCH, work)
        chunk_count = 1 if self.threads == 1 else max(1, min(launch.tasks, self.threads * _CHUNKS_PER_THREAD))
        bounds = pairwise(launch.tasks * chunk // chunk_count for chunk in range(chunk_count + 1))
        self.map(lambda span: loop(*span, self.empty(launch.scratch, np.float32), work), bounds)

    def repeat(self, launches: Sequence[Launch], work: Any, state_count: int, times: int) -> None:
        loop = compile_repeat_loop(*(launch.kernel for launch in launches))
        tasks = tuple(launch.tasks for launch in launches)
        scratch = max(launch.scratch for launch in launches)
        self.map(lambda index: loop(index, times, tasks, self.empty(scratch, np.float32), work), range(state_count))


class _WritableView:
    def __init__(self, array: np.ndarray) -> None:
        self.owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}
