"""Compilation with `@cuda.jit`: a thread block is a work group, and each thread holds scalar values."""

from functools import cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np
from numba import config, cuda, types

from drmime.backends.cache import compile_cached, get_cuda_store
from drmime.backends.numba_compat import attach_cuda_store, import_cuda_array_support
from drmime.kernels.frames import match_block_row
from drmime.kernels.lanes import Array, F, Kernel, Value, WorkGroup, gather, to_int
from drmime.kernels.mine import sample_tile_range
from drmime.kernels.modes import update_with_modes
from drmime.kernels.probe import probe_level
from drmime.kernels.update import update_parameters

SIMULATED = bool(config.ENABLE_CUDASIM)
THREADS = 256
_HIGH_REGISTER_KERNELS = (update_parameters, update_with_modes, sample_tile_range, probe_level, match_block_row)
"""Two blocks per multiprocessor allow 128 registers a thread. These and kernels with global scratch need more."""
SHARED_FLOATS = 48 * 1024 // 4
"""Number of float32 elements in the default shared memory limit of a block."""


class Block(NamedTuple):
    rank: int
    size: int

    def each(self, count: int) -> range:
        return range(self.rank, count, self.size)

    def each_single(self, count: int) -> range:
        return range(self.rank, count, self.size)

    def lanes(self) -> int:
        return 1

    def indices(self, first: int) -> Value:
        return first

    def load(self, array: Array, first: int) -> Value:
        return gather(array, first)

    def load_twice(self, array: Array, first: int) -> Value:
        return gather(array, first >> 1)

    def store(self, array: Array, first: int, value: Value) -> None:
        array[np.uint64(first)] = array.dtype.type(value)

    def add(self, array: Array, index: Value, value: Value) -> None:
        cuda.atomic.add(array, np.uint64(index), array.dtype.type(value))

    def append(self, items: Array, value: Value, selected: Value) -> None:
        if selected:
            items[to_int(cuda.atomic.add(items, 0, F(1))) + 1] = value

    def prefetch(self, array: Array, index: int) -> None:
        """No operation: the GPU hides memory latency by switching warps."""

    def sync(self) -> None:
        if self.size > 1:
            cuda.syncthreads()


def _compile_method(method: Any) -> None:
    from numba.cuda.extending import overload_method

    @wraps(method)
    def select_implementation(group: Any, *arguments: Any) -> Any:
        return method if group.instance_class is Block else None

    overload_method(types.NamedUniTuple, method.__name__, jit_options={"forceinline": True})(select_implementation)


if not SIMULATED:
    import_cuda_array_support()
    for _name in vars(WorkGroup):
        if not _name.startswith("_"):
            _compile_method(getattr(Block, _name))


@cache
def compile_block_kernel(kernel: Kernel, threads: int, shared: bool) -> Any:
    """A dispatcher for `tasks` of `kernel`. Without `shared` scratch, each block has a slice of `global_scratch`."""

    def run(tasks: int, scratch_size: int, global_scratch: Array, work: Any) -> None:
        group = Block(np.int64(cuda.threadIdx.x), np.int64(threads))  # type: ignore[arg-type]
        if shared:
            scratch = cuda.shared.array(0, types.float32)
        else:
            scratch = global_scratch[cuda.blockIdx.x * scratch_size : (cuda.blockIdx.x + 1) * scratch_size]
        task = np.int64(cuda.blockIdx.x)
        while task < tasks:
            kernel(group, task, scratch, work)  # type: ignore[arg-type]
            group.sync()
            task += cuda.gridDim.x

    if SIMULATED:
        return cuda.jit(run)
    blocks = 2 if shared and kernel not in _HIGH_REGISTER_KERNELS else 1
    # There is nothing to link, so link-time optimisation would only compile everything twice.
    jit = partial(cuda.jit, launch_bounds=(threads, blocks), lto=False)
    return compile_cached(jit, attach_cuda_store, run, get_cuda_store(kernel.__name__, shared=shared))
