"""The CUDA back end: launches, and the simulator's substitutes for device memory and graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from drmime.backends.base import Backend, Launch
from drmime.backends.cuda_kernels import SHARED_FLOATS, SIMULATED, THREADS, compile_block_kernel
from drmime.kernels.lanes import Array, Kernel

_MAX_GLOBAL_SCRATCH = 64 << 20
"""Floats of scratch, over all blocks, for kernels whose scratch does not fit in shared memory."""


class SimulatedDevice:
    """The interface of `cuda_device.Device` for Numba's simulator. Uninitialized floats are NaN, to expose reads."""

    name = "CUDA simulator"
    memory = 1 << 30
    threads_per_block = 1
    max_blocks = 2
    _lock = threading.Lock()
    """The simulator keeps the running kernel in global state."""

    def empty(self, count: int, dtype: DTypeLike) -> Array:
        return np.full(count * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)

    def zeros(self, count: int, dtype: DTypeLike) -> Array:
        return np.zeros(count, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return array.flatten()

    def download(self, array: Array) -> np.ndarray:
        return array.copy()

    def prepare_launch(
        self, kernel: Kernel, shared: bool, blocks: int, shared_bytes: int, arguments: tuple[Any, ...]
    ) -> Callable[[], None]:
        dispatcher = compile_block_kernel(kernel, self.threads_per_block, shared)
        return partial(dispatcher[blocks, self.threads_per_block, 0, shared_bytes], *arguments)

    def run(self, launch: Callable[[], None]) -> None:
        with self._lock:
            launch()

    def replay(self, launches: Sequence[Callable[[], None]], times: int) -> None:
        for launch in times * list(launches):
            self.run(launch)


class CudaBackend(Backend):
    name = "cuda"
    lanes = 1
    adds_atomically = True

    def __init__(self, threads: int, *, exclusive: bool = False) -> None:
        """With `exclusive`, prefer a GPU that no other such process uses. The first call decides for the process."""
        super().__init__(threads)
        if SIMULATED:
            self.device: Any = SimulatedDevice()
        else:
            from drmime.backends.cuda_device import open_device

            self.device = open_device(THREADS, exclusive=exclusive)
        self.description = self.device.name
        self.pairs_at_once = max(1, min(16, self.device.memory >> 29))

    def empty(self, count: int, dtype: DTypeLike) -> Array:
        return self.device.empty(count, dtype)

    def zeros(self, count: int, dtype: DTypeLike) -> Array:
        return self.device.zeros(count, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return self.device.upload(array)

    def download(self, array: Array) -> np.ndarray:
        return self.device.download(array)

    def borrow(self, owner: Any) -> Array:
        """Return a flat, zero-copy view of another library's contiguous device array."""
        return self.device.borrow(owner)

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """Order this thread's work within another library's stream."""
        with self.device.on_stream(handle):
            yield

    def run(self, launch: Launch, work: Any) -> None:
        if launch.tasks:
            self.device.run(self._prepare_launch(launch, work))

    def repeat(self, launches: Sequence[Launch], work: Any, state_count: int, times: int) -> None:
        self.iterate([(launch._replace(tasks=state_count * launch.tasks), work) for launch in launches], times)

    def iterate(self, steps: Sequence[tuple[Launch, Any]], times: int) -> None:
        launches = [self._prepare_launch(launch, work) for launch, work in steps if launch.tasks]
        if launches and times:
            self.device.replay(launches, times)

    def _prepare_launch(self, launch: Launch, work: Any) -> Any:
        kernel, tasks, scratch = launch
        shared = scratch <= SHARED_FLOATS
        blocks = min(tasks, self.device.max_blocks, tasks if shared else max(1, _MAX_GLOBAL_SCRATCH // scratch))
        global_scratch = self.empty(0 if shared else blocks * scratch, np.float32)
        return self.device.prepare_launch(
            kernel, shared, blocks, 4 * scratch * shared, (tasks, scratch, global_scratch, work)
        )
