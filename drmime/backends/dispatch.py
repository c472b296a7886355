"""Calls the CPU overload for the arguments' types: from memory, from the kernel cache, or after compiling it."""

import marshal
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from drmime.backends.cache import KernelStore, lock_compilation
from drmime.backends.linking import ObjectCode, describe_target, link_function

_TYPED_ARRAY_FLAGS = 0x0001 | 0x0002 | 0x0100 | 0x0400
"""NumPy's bits for C-contiguous, Fortran-contiguous, aligned and writeable."""
_SCALAR_TYPES = frozenset({bool, int, float, np.bool, np.int32, np.int64, np.uint32, np.uint64, np.float32, np.float64})

_lock = threading.RLock()


class CpuDispatcher:
    """`function` as compiled code that releases the GIL. It may allocate nothing and must return None."""

    def __init__(self, function: Callable[..., None], store: KernelStore) -> None:
        function.__name__ = function.__qualname__ = store.name
        self.function, self._store = function, store
        self.overloads: dict[object, Callable[..., None]] = {}

    def __call__(self, *arguments: Any) -> None:
        self.select_overload(*arguments)(*arguments)

    def select_overload(self, *arguments: Any) -> Callable[..., None]:
        """The compiled function for arguments of these types. It does not check the types of its own arguments."""
        signature = _describe_type(arguments)
        if signature not in self.overloads:
            with _lock:
                if signature not in self.overloads:
                    self.overloads[signature] = self._load_or_compile(f"{signature} {describe_target()}", arguments)
        return self.overloads[signature]

    def _load_or_compile(self, key: str, arguments: tuple[Any, ...]) -> Callable[..., None]:
        if overload := self._load(key):
            return overload
        # The import precedes the lock, so that it overlaps another process's compilation.
        from drmime.backends import numba_compat, vectors  # noqa: F401

        with lock_compilation(self._store.name):
            if overload := self._load(key):
                return overload
            overload, code = numba_compat.compile_cpu_overload(self.function, arguments)
            self._store.save(key, marshal.dumps(tuple(code)))
        return overload

    def _load(self, key: str) -> Callable[..., None] | None:
        payload = self._store.load(key)
        return None if payload is None else link_function(ObjectCode(*marshal.loads(payload)))


def _describe_type(value: Any) -> object:
    """A key that differs wherever Numba's types do, and whose `repr` is the same in every process."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num & _TYPED_ARRAY_FLAGS
    if isinstance(value, tuple):
        return type(value), *[type(item) if type(item) in _SCALAR_TYPES else _describe_type(item) for item in value]
    return value.dtype if isinstance(value, np.void) else type(value)
