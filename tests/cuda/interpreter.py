"""Executes launches for the stand-in driver: decodes the raw arguments, and runs the CPU build of the kernel."""

import ctypes
from collections import Counter

import numpy as np
import stand_in
from numba import types
from numba.np.numpy_support import as_dtype

from drmime.backends.cpu import compile_task_loop


class Interpreter:
    def __init__(self):
        self.driver = None
        self.dispatchers = {}
        """For each kernel and scratch memory space, Numba's dispatcher."""
        self.runs = Counter()

    def install(self, directory, driver_class=stand_in.Driver):
        """Load the stand-in driver, which is built in `directory`. This must come before anything imports CUDA."""
        self.driver = driver_class(directory, self)
        from drmime.backends import cuda_device

        cuda_device.compile_block_kernel = self._record_dispatchers(cuda_device.compile_block_kernel)

    def _record_dispatchers(self, compile_kernel):
        def compile_and_record(kernel, threads, shared):
            self.dispatchers[kernel, shared] = compile_kernel(kernel, threads, shared)
            return self.dispatchers[kernel, shared]

        return compile_and_record

    def __call__(self, name, config, addresses):
        kernel, shared, overload = next(
            (*key, overload)
            for key, dispatcher in list(self.dispatchers.items())
            for overload in list(dispatcher.overloads.values())
            if overload.entry_name == name
        )
        spans = []
        tasks, scratch, global_scratch, work = (
            self._read_argument(argument_type, addresses, spans) for argument_type in overload.argument_types
        )
        assert config.shared_bytes >= 4 * scratch if shared else len(global_scratch) >= config.blocks * scratch

        def run():
            for span in spans:
                self.driver.memory(*span)
            self.runs[kernel.__name__] += 1
            # The CPU's rows of scratch are padded for its vectors.
            compile_task_loop(kernel)(0, tasks, np.full(2 * scratch, np.nan, np.float32), work)

        return run

    def _read_argument(self, argument_type, addresses, spans):
        if isinstance(argument_type, types.BaseNamedTuple):
            return argument_type.instance_class(
                *(self._read_argument(part, addresses, spans) for part in argument_type)
            )
        if isinstance(argument_type, types.BaseTuple):
            return tuple(self._read_argument(part, addresses, spans) for part in argument_type)
        if not isinstance(argument_type, types.Array):
            dtype = as_dtype(argument_type)
            return np.frombuffer(ctypes.string_at(next(addresses), dtype.itemsize), dtype)[0]
        _, _, count, size, data, length, stride = (
            ctypes.c_ssize_t.from_address(next(addresses)).value for _ in range(7)
        )
        dtype = as_dtype(argument_type.dtype)
        assert count == length and size == stride == dtype.itemsize
        if not count:
            return np.empty(0, dtype)
        spans.append((data, count * size))
        return self.driver.memory(data, count * size).view(dtype)
