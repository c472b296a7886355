"""Open the back end for a device name."""

import textwrap

from drmime.backends.base import Backend
from drmime.backends.threads import count_available_threads
from drmime.errors import DrmimeError


def select_backend(device: str | Backend = "auto", *, threads: int | None = None, exclusive: bool = False) -> Backend:
    """The back end for `device`. Here "auto" is the CPU: only a batch repays a GPU's start-up (`drmime.device`).

    With `exclusive`, this process prefers a GPU that no other such process on the machine uses.
    """
    if isinstance(device, Backend):
        return device
    if device not in ("auto", "cpu", "cuda"):
        raise DrmimeError(f"unknown device {device!r}: choose auto, cpu or cuda")
    threads = threads or count_available_threads()
    if device == "cuda":
        try:
            return open_gpu(threads, exclusive=exclusive)
        except DrmimeError as error:
            raise DrmimeError(f'cannot use the GPU: {error}; or run with `device="cpu"`') from None
    from drmime.backends.cpu import CpuBackend

    return CpuBackend(threads)


def describe_devices() -> list[str]:
    try:
        gpu = open_gpu(1).description
    except DrmimeError as error:
        gpu = f"none: {error}"
    return [f"threads: {count_available_threads()}", f"GPU: {gpu}"]


def open_gpu(threads: int, *, exclusive: bool = False) -> Backend:
    """The CUDA back end. Raises DrmimeError with the cause if it does not start. See `CudaBackend`."""
    from importlib import metadata

    try:
        metadata.version("numba-cuda")
    except metadata.PackageNotFoundError:
        raise DrmimeError("numba-cuda is not installed; install drmime with its extra `cuda`") from None
    try:
        from drmime.backends.cuda import CudaBackend

        return CudaBackend(threads, exclusive=exclusive)
    except DrmimeError:
        raise
    except Exception as error:  # The driver and its bindings have no common error class.
        cause = textwrap.shorten(str(error).partition(". ")[0], 120)
        raise DrmimeError(f"CUDA did not start ({cause}); check the NVIDIA driver with nvidia-smi") from None
