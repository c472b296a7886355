"""A real GPU's memory, streams and graphs, through the driver.

Each host thread has a stream of its own, and memory comes from the driver's stream-ordered pool, so that neither
allocation nor deallocation synchronizes.
"""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numpy.typing import DTypeLike

from drmime.backends.cuda_arguments import DeviceArray, PackedArguments, pack_arguments
from drmime.backends.cuda_kernels import compile_block_kernel
from drmime.backends.gpu_claims import claim_gpu
from drmime.backends.numba_compat import load_cuda_kernel
from drmime.errors import DrmimeError
from drmime.kernels.lanes import Kernel

_MIN_COMPUTE_CAPABILITY = (7, 5)
_POOL_RELEASE_THRESHOLD_BYTES = 4 << 30
_ITERATIONS_PER_GRAPH = 10
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_LOAD_LOCK = threading.Lock()
"""Opening the device, creating a dispatcher and loading its module are not thread-safe."""
_opened_devices: list["Device"] = []


def _check_status(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if status == _SUCCESS:
        return result[1] if len(result) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DrmimeError('the GPU is out of memory: free some, lower pyramid.size, or use `device="cpu"`')
    raise DrmimeError(f'the GPU failed with {status.name}: use `device="cpu"`')


def _create_stream() -> Any:
    return _check_status(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))


def open_device(threads_per_block: int, *, exclusive: bool = False) -> "Device":
    """The one GPU of this process: that of the current context or the first, or with `exclusive` the least used."""
    with _LOAD_LOCK:
        if not _opened_devices:
            ordinal = claim_gpu([gpu.uuid for gpu in cuda.gpus]) if exclusive else None
            _opened_devices.append(Device(threads_per_block, ordinal))
        return _opened_devices[0]


class PreparedLaunch(NamedTuple):
    function: Any
    blocks: int
    shared_bytes: int
    arguments: PackedArguments


class Device:
    def __init__(self, threads_per_block: int, ordinal: int | None) -> None:
        self._context = cuda.current_context(ordinal)
        device = self._context.device
        self.name = device.name.decode() if isinstance(device.name, bytes) else device.name
        self.ordinal = device.id
        if device.compute_capability < _MIN_COMPUTE_CAPABILITY:
            raise DrmimeError(
                f"{self.name} is older than compute capability {'.'.join(map(str, _MIN_COMPUTE_CAPABILITY))}"
            )
        self.memory = self._context.get_memory_info().free
        self.threads_per_block, self.max_blocks = threads_per_block, 64 * device.MULTIPROCESSOR_COUNT
        self._thread_state = threading.local()
        self._functions: dict[Hashable, Any] = {}
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = (
            driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
            device.id,
        )
        self._pool = _check_status(driver.cuMemPoolCreate(properties))
        attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _check_status(
            driver.cuMemPoolSetAttribute(
                self._pool, attribute, driver.cuuint64_t(min(_POOL_RELEASE_THRESHOLD_BYTES, self.memory // 4))
            )
        )

    @property
    def stream(self) -> Any:
        """This thread's `CUstream`."""
        state = self._thread_state
        if not hasattr(state, "stream"):
            cuda.current_context(self.ordinal)
            state.stream, state.capture_stream, state.executables = _create_stream(), _create_stream(), {}
        return state.stream

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        previous, self._thread_state.stream = self.stream, driver.CUstream(handle)
        try:
            yield
        finally:
            self._thread_state.stream = previous

    def empty(self, count: int, dtype: DTypeLike) -> DeviceArray:
        count, dtype, stream = int(count), np.dtype(dtype), self.stream
        if not count:
            return DeviceArray(0, 0, dtype)
        address = _check_status(driver.cuMemAllocFromPoolAsync(count * dtype.itemsize, self._pool, stream))
        return DeviceArray(int(address), count, dtype, partial(driver.cuMemFreeAsync, address, stream))

    def borrow(self, owner: Any) -> DeviceArray:
        interface = owner.__cuda_array_interface__
        if interface.get("strides") is not None:
            raise ValueError("a borrowed array must be contiguous")
        return DeviceArray(
            interface["data"][0], math.prod(interface["shape"]), np.dtype(interface["typestr"]), owner=owner
        )

    def zeros(self, count: int, dtype: DTypeLike) -> DeviceArray:
        array = self.empty(count, dtype)
        if count:
            _check_status(driver.cuMemsetD8Async(array.address, 0, array.nbytes, self.stream))
        return array

    def upload(self, host: np.ndarray) -> DeviceArray:
        host = np.ascontiguousarray(host)
        array = self.empty(host.size, host.dtype)
        if host.size:
            # The driver stages pageable memory before it returns, so `host` may be freed.
            _check_status(driver.cuMemcpyHtoDAsync(array.address, host.ctypes.data, host.nbytes, self.stream))
        return array

    def download(self, array: DeviceArray) -> np.ndarray:
        host, stream = np.empty(array.size, array.dtype), self.stream
        if host.size:
            _check_status(driver.cuMemcpyDtoHAsync(host.ctypes.data, array.address, host.nbytes, stream))
        _check_status(driver.cuStreamSynchronize(stream))
        return host

    def prepare_launch(
        self, kernel: Kernel, shared: bool, blocks: int, shared_bytes: int, arguments: tuple[Any, ...]
    ) -> PreparedLaunch:
        """Pack `arguments`. Numba takes part only in the first launch of a kernel with each set of types."""
        packed = pack_arguments(arguments)
        key = kernel, shared, packed.type_key
        if (function := self._functions.get(key)) is None:
            with _LOAD_LOCK:
                cuda.current_context(self.ordinal)
                dispatcher = compile_block_kernel(kernel, self.threads_per_block, shared)
                # `cuLaunchKernel` takes a `CUkernel` that is cast to `CUfunction`.
                function = self._functions[key] = driver.CUfunction(load_cuda_kernel(dispatcher, arguments))
        return PreparedLaunch(function, int(blocks), int(shared_bytes), packed)

    def run(self, launch: PreparedLaunch) -> None:
        self._launch_kernel(launch, self.stream)

    def replay(self, launches: Sequence[PreparedLaunch], times: int) -> None:
        """Run `launches` in sequence for `times` iterations, as a graph of several iterations."""
        stream, copies = self.stream, math.gcd(times, _ITERATIONS_PER_GRAPH)
        graph = self._capture_graph(copies * list(launches))
        try:
            executable = self._get_executable(graph, (copies, *(int(launch.function) for launch in launches)))
        finally:
            _check_status(driver.cuGraphDestroy(graph))
        for _ in range(times // copies):
            _check_status(driver.cuGraphLaunch(executable, stream))

    def _launch_kernel(self, launch: PreparedLaunch, stream: Any) -> None:
        function, blocks, shared_bytes, arguments = launch
        _check_status(
            driver.cuLaunchKernel(
                function, blocks, 1, 1, self.threads_per_block, 1, 1, shared_bytes, stream, arguments.address, 0
            )
        )

    def _capture_graph(self, launches: Sequence[PreparedLaunch]) -> Any:
        # Garbage collection frees arrays on the thread's main stream, which would invalidate a capture there.
        stream = self._thread_state.capture_stream
        _check_status(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for launch in launches:
                self._launch_kernel(launch, stream)
        finally:
            capture = driver.cuStreamEndCapture(stream)
        return _check_status(capture)

    def _get_executable(self, graph: Any, key: Hashable) -> Any:
        """This thread's executable for the kernels in `key`, with the parameters of `graph`.

        An update is cheaper than an instantiation, and does not affect the launches that are already enqueued.
        """
        executables = self._thread_state.executables
        if key in executables:
            result = driver.cuGraphExecUpdate(executables[key], graph)
            if result[0] != driver.CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
                _check_status(result)
                return executables[key]
            _check_status(driver.cuGraphExecDestroy(executables.pop(key)))
        executables[key] = _check_status(driver.cuGraphInstantiate(graph, 0))
        return executables[key]
