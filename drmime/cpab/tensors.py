"""Launching kernels on PyTorch tensors. It needs the extra `torch`."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from drmime.backends import select_backend
from drmime.backends.base import Launch
from drmime.backends.openmp import OpenMpBackend
from drmime.errors import ArgumentError


def select_precision(*tensors: Tensor) -> torch.dtype:
    """The dtype in which kernels process `tensors`, which must be real and on one device."""
    first, dtype = tensors[0], torch.float32
    for tensor in tensors:
        if tensor.device != first.device:
            raise ArgumentError(f"the tensors must be on one device, not on {first.device} and {tensor.device}")
        if tensor.is_complex():
            raise ArgumentError("tensors must hold real numbers")
        if tensor.dtype == torch.float64:
            dtype = torch.float64
    if dtype == torch.float64 and first.is_cuda:
        raise ArgumentError("the GPU kernels are float32: convert with .float(), or use the CPU for float64")
    return dtype


class _TensorLauncher:
    """Runs kernels on PyTorch's own memory: with its threads on a CPU, and in its stream on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.adds_atomically = device, device.type == "cuda"
        if device.type == "cuda":
            with torch.cuda.device(device):
                self.gpu = cast(Any, select_backend("cuda"))
            if self.gpu.device.ordinal != device.index:
                raise ArgumentError(f"one process can use one GPU, and this one has cuda:{self.gpu.device.ordinal}")
        elif device.type != "cpu":
            raise ArgumentError(f"tensors must be on the CPU or a CUDA device, not on {device}")

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, device=self.device)

    def run(self, launch: Launch, work: Any) -> None:
        if self.device.type == "cpu":
            _get_cpu_backend(torch.get_num_threads()).run(launch, _expose_tensors(work, Tensor.numpy))
        else:
            with self.gpu.on_stream(torch.cuda.current_stream(self.device).cuda_stream):
                self.gpu.run(launch, _expose_tensors(work, self.gpu.borrow))


get_launcher = cache(_TensorLauncher)


@cache
def _get_cpu_backend(threads: int) -> OpenMpBackend:
    return OpenMpBackend(threads, ctypes.CDLL(torch._C.__file__))


def _expose_tensors(work: Any, convert: Callable[[Tensor], Any]) -> Any:
    """Replace each tensor in nested named tuples by an array that shares its memory."""
    if isinstance(work, Tensor):
        return convert(work.detach())
    return type(work)(*(_expose_tensors(part, convert) for part in work)) if hasattr(work, "_fields") else work
