"""A stand-in for NVIDIA's driver library, backed by host memory.

Everything above the driver is real: NVIDIA's bindings, the compiler, the linker, and the back end. The stand-in
refuses what the driver's manual forbids. It cannot run machine code, so it passes each launch's raw arguments to
`Driver.interpret`.
"""

import ctypes
import itertools
import subprocess
import threading
import time
import traceback
from collections import Counter
from ctypes import c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

NAME = "Stand-in GPU"
CONTEXT = 0x1000
_OUT_OF_MEMORY, _UPDATE_FAILURE, _UNKNOWN = 2, 910, 999
_DEFAULT_STREAMS = (0, 1, 2)
_ATTRIBUTES = {16: 4, 75: 9, 76: 0, 115: 1}
"""Multiprocessors, compute capability 9.0, and memory pools."""


class LaunchConfig(NamedTuple):
    blocks: int
    shared_bytes: int


def _write_value(address, value, value_type=c_size_t):
    value_type.from_address(address).value = value


def _to_signed_int(register):
    return c_int(register).value


class Driver:
    """Methods are named as in cuda.h, and get every argument as an unsigned 64-bit integer."""

    def __init__(self, directory, interpret):
        """Build the library in `directory` and load it. This must come before anything imports CUDA."""
        library, source = directory / "libcuda.so.1", Path(__file__).with_name("stand_in_driver.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
        self.interpret = interpret
        self.faults, self.calls = [], Counter()
        self.own_seconds, self.accepts_updates = 0.0, True
        self.capacity, self.allocations = 8 << 30, {}
        self._objects, self._handles = {}, itertools.count(0x10000, 16)
        self._captures, self._thread, self._callbacks = {}, threading.local(), []
        self._look_up = ctypes.CFUNCTYPE(c_void_p, ctypes.c_char_p)(self._make_entry_point)
        c_void_p.in_dll(ctypes.CDLL(library), "look_up").value = ctypes.cast(self._look_up, c_void_p).value

    def _make_entry_point(self, name):
        name = name.decode()
        method = getattr(self, name, None)

        def call(*arguments):
            start_time = time.thread_time()
            self.calls[name] += 1
            try:
                assert method, "the stand-in lacks this function"
                return method(*arguments) or 0
            except Exception:
                self.faults.append(f"{name}: {traceback.format_exc()}")
                return _UNKNOWN
            finally:
                self.own_seconds += time.thread_time() - start_time

        count = method.__code__.co_argcount - 1 if method else 0
        self._callbacks.append(ctypes.CFUNCTYPE(c_int, *[c_size_t] * count)(call))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _create_handle(self, out, resource):
        handle = next(self._handles)
        self._objects[handle] = resource
        _write_value(out, handle)

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _check_stream(self, stream):
        assert self._contexts, "this thread has no context"
        assert stream in _DEFAULT_STREAMS or self._objects[stream] == "stream"
        assert stream not in self._captures, "only launches may be captured"

    def memory(self, address, size):
        """Device bytes, which must lie within one live allocation."""
        for first, block in list(self.allocations.items()):
            if first <= address and address + size <= first + len(block):
                return block[address - first :][:size]
        raise AssertionError(f"{size} bytes at {address:#x} are not allocated")

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self, out):
        _write_value(out, 13000, c_int)

    def cuGetErrorName(self, error, out):
        _write_value(out, ctypes.cast(b"stand-in", c_void_p).value)

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, out):
        _write_value(out, 1, c_int)

    def cuDeviceGet(self, out, ordinal):
        _write_value(out, 0, c_int)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, NAME.encode() + b"\0", len(NAME) + 1)

    def cuDeviceGetUuid(self, out, device):
        ctypes.memset(out, 1, 16)

    def cuDeviceGetAttribute(self, out, attribute, device):
        _write_value(out, _ATTRIBUTES[_to_signed_int(attribute)], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        _write_value(out, CONTEXT)

    def cuDevicePrimaryCtxRelease(self, device):
        pass

    def cuCtxGetCurrent(self, out):
        _write_value(out, CONTEXT * bool(self._contexts))

    def cuCtxSetCurrent(self, context):
        self._contexts[-1:] = [context] * bool(context)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, out):
        context = self._contexts.pop()
        if out:
            _write_value(out, context)

    def cuCtxGetDevice(self, out):
        self._check_stream(0)
        _write_value(out, 0, c_int)

    def cuMemGetInfo(self, free, total):
        self._check_stream(0)
        _write_value(free, self.capacity)
        _write_value(total, self.capacity)

    def cuMemPoolCreate(self, out, properties):
        pinned, handle_types, on_device, ordinal = (c_int * 4).from_address(properties)
        assert (pinned, handle_types, on_device, ordinal) == (1, 0, 1, 0)
        self._create_handle(out, "pool")

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert self._objects[pool] == "pool" and c_size_t.from_address(value).value <= self.capacity

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        self._check_stream(stream)
        assert size and self._objects[pool] == "pool"
        if size + sum(map(len, list(self.allocations.values()))) > self.capacity:
            return _OUT_OF_MEMORY
        block = np.full(size, 255, np.uint8)
        self.allocations[block.ctypes.data] = block
        return _write_value(out, block.ctypes.data)

    def cuMemFreeAsync(self, address, stream):
        self._check_stream(stream)
        self.allocations.pop(address).fill(255)

    def cuMemsetD8Async(self, address, value, size, stream):
        self._check_stream(stream)
        self.memory(address, size).fill(value & 255)

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        self._check_stream(stream)
        ctypes.memmove(self.memory(address, size).ctypes.data, host, size)

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        self._check_stream(stream)
        ctypes.memmove(host, self.memory(address, size).ctypes.data, size)

    def cuStreamCreate(self, out, flags):
        self._check_stream(0)
        self._create_handle(out, "stream")

    def cuStreamSynchronize(self, stream):
        self._check_stream(stream)

    def cuLibraryLoadData(self, out, code):
        assert ctypes.string_at(code, 4) == b"\x7fELF"
        self._create_handle(out, "library")

    def cuLibraryUnload(self, library):
        del self._objects[library]

    def cuLibraryGetKernel(self, out, library, name):
        assert self._objects[library] == "library"
        self._create_handle(out, ctypes.string_at(name).decode())

    def cuKernelGetAttribute(self, out, attribute, kernel, device):
        _write_value(out, 0, c_int)

    def cuLaunchKernel(self, kernel, x, y, z, block_x, block_y, block_z, shared_bytes, stream, parameters, extra):
        x, y, z, *block, shared_bytes = (c_uint(n).value for n in (x, y, z, block_x, block_y, block_z, shared_bytes))
        assert self._contexts and x > 0 and y == z == 1 and block == [256, 1, 1] and shared_bytes <= 48 * 1024
        assert not extra
        addresses = (c_size_t.from_address(parameters + 8 * index).value for index in itertools.count())
        run = self.interpret(self._objects[kernel], LaunchConfig(x, shared_bytes), addresses)
        if stream in self._captures:
            self._captures[stream].append((kernel, run))
        else:
            self._check_stream(stream)
            run()

    def cuStreamBeginCapture(self, stream, mode):
        self._check_stream(stream)
        assert stream not in _DEFAULT_STREAMS
        self._captures[stream] = []

    def cuStreamEndCapture(self, stream, out):
        self._create_handle(out, self._captures.pop(stream))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._create_handle(out, tuple(self._objects[graph]))

    def cuGraphExecUpdate(self, executable, graph, result):
        old_kernels, new_kernels = ([kernel for kernel, _ in self._objects[each]] for each in (executable, graph))
        assert isinstance(self._objects[executable], tuple) and result and old_kernels == new_kernels
        if not self.accepts_updates:
            return _UPDATE_FAILURE
        self._objects[executable] = tuple(self._objects[graph])
        return None

    def cuGraphLaunch(self, executable, stream):
        self._check_stream(stream)
        for _, run in self._objects[executable]:
            run()

    def cuGraphDestroy(self, graph):
        del self._objects[graph]

    cuGraphExecDestroy = cuGraphDestroy
