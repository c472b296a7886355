"""Declares device functions to Numba, which is imported only when a kernel must be compiled."""

import threading
from collections.abc import Callable
from typing import Any

_INLINE_OPTIONS = {"forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_pending: list[tuple[Callable[..., Any], Callable[..., Any]]] = []
_is_enabled = threading.Event()
_lock = threading.Lock()


def declare_overload(function: Callable[..., Any], select_implementation: Callable[..., Any]) -> None:
    """In compiled code, a call of `function` runs `select_implementation(*argument_types)`."""
    _pending.append((function, select_implementation))
    if _is_enabled.is_set():
        enable_overloads()


def enable_overloads() -> None:
    """Register every overload with Numba, those that are declared later too."""
    from numba.extending import overload

    _is_enabled.set()
    with _lock:
        while _pending:
            function, select_implementation = _pending.pop()
            overload(function, jit_options=_INLINE_OPTIONS, strict=False)(select_implementation)
