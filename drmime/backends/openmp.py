"""The CPU back end on another library's OpenMP threads.

They busy-wait for milliseconds after each parallel region, which would halve the speed of a separate thread pool.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

from drmime.backends.cpu import CpuBackend

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class OpenMpBackend(CpuBackend):
    def __init__(self, threads: int, library: ctypes.CDLL) -> None:
        super().__init__(threads)
        # GCC's entry point, which LLVM's and Intel's runtimes also have, except on Windows.
        self._parallel = getattr(library, "GOMP_parallel", None)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        if self._parallel is None or self.threads == 1:
            return super().map(function, items)
        results = list(items)
        pending_indices, errors = iter(range(len(results))), []

        def run_worker(_: Any) -> None:
            try:
                for index in pending_indices:
                    results[index] = function(results[index])
            except BaseException as error:  # ctypes would only print it.
                errors.append(error)

        self._parallel(_Callback(run_worker), None, self.threads, 0)
        if errors:
            raise errors[0]
        return results
