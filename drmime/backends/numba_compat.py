"""Every use of Numba's private Python API. `pyproject.toml` bounds the versions that this module supports."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import numba
import numpy as np
from numba.core import caching, cgutils, serialize
from numba.core.typing.templates import AbstractTemplate, infer_global, signature

from drmime.backends.linking import ObjectCode
from drmime.kernels.overloads import enable_overloads

enable_overloads()

get_or_insert_function = cgutils.get_or_insert_function
ARRAY_PARAMETER_COUNT = 7


class ObjectStore(Protocol):
    """Persistent storage for the serialized overloads of one function."""

    def load(self, key: str) -> bytes | None: ...

    def save(self, key: str, payload: bytes) -> None: ...


class _OverloadCache(caching.NullCache):
    """Numba's cache interface on top of an `ObjectStore`."""

    def __init__(self, store: ObjectStore, reduce: Callable[[Any], Any], rebuild: Callable[[Any, Any], Any]) -> None:
        self._store, self._reduce, self._rebuild = store, reduce, rebuild

    def load_overload(self, argument_types: Any, target_context: Any) -> Any:
        # Numba's own cache first imports all its lowering code and SciPy's BLAS, which no kernel calls.
        payload = self._store.load(_make_key(argument_types, target_context.codegen()))
        return None if payload is None else self._rebuild(target_context, serialize.pickle.loads(payload))

    def save_overload(self, argument_types: Any, overload: Any) -> None:
        self._store.save(_make_key(argument_types, overload.codegen), serialize.dumps(self._reduce(overload)))


def _make_key(argument_types: Any, codegen: Any) -> str:
    """The argument types, and the processor model with its features."""
    return f"{argument_types} {codegen.magic_tuple()}"


def compile_cpu_overload(
    function: Callable[..., None], arguments: tuple[Any, ...]
) -> tuple[Callable[..., None], ObjectCode]:
    """Compile `function` for the types of `arguments`. It must allocate nothing, and is never called from C."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
    entry_point = dispatcher.compile(tuple(map(numba.typeof, arguments)))
    (overload,) = dispatcher.overloads.values()
    module = overload.library._final_module
    declared_symbols = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    return entry_point, ObjectCode(
        overload.library._get_compiled_object(),
        overload.fndesc.llvm_cpython_wrapper_name,
        overload.fndesc.env_name,
        [name for name in declared_symbols if not name.startswith("llvm.")],
    )


def attach_cuda_store(dispatcher: Any, store: ObjectStore) -> None:
    """Make a `cuda.jit` dispatcher load its overloads from `store` and save new ones there."""
    from numba.cuda.dispatcher import _Kernel

    dispatcher._cache = _OverloadCache(
        store,
        lambda kernel: kernel._reduce_states(),
        lambda context, state: _Kernel._rebuild(**state),
    )


def import_cuda_array_support() -> None:
    """Import the one module of numba-cuda 0.30 that reads `np.row_stack`, which NumPy 2.5 removed.

    The alias exists only during that import.
    """
    vars(np)["row_stack"] = np.vstack
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


def register_typing(function: Any, infer_result: Callable[..., Any]) -> None:
    """Type calls of `function`: `infer_result(*argument_types)` returns the result type, or None to decline."""

    class Template(AbstractTemplate):
        def generic(self, argument_types: Any, keywords: Any) -> Any:
            result_type = infer_result(*argument_types)
            return None if result_type is None else signature(result_type, *argument_types)

    infer_global(function)(Template)


def insert_instruction(builder: Any, instruction: Any) -> None:
    """Append an instruction for which llvmlite's builder has no method."""
    builder._insert(instruction)


class FlatArrayTyping:
    """Makes Numba type an object as a flat, contiguous array of its `dtype`."""

    dtype: np.dtype

    @property
    def _numba_type_(self) -> Any:
        from numba.cuda import types
        from numba.cuda.np.numpy_support import from_dtype

        return types.Array(from_dtype(self.dtype), 1, "C")


def get_array_parameters(address: int, size: int, item_size: int) -> tuple[int, ...]:
    """The kernel parameters of a flat array: meminfo, parent, item count, item size, data, shape and strides."""
    return 0, 0, size, item_size, address, size, item_size


def load_cuda_kernel(dispatcher: Any, arguments: tuple[Any, ...]) -> int:
    """The driver's `CUkernel` handle for `arguments`. It is compiled or read from the cache, and loaded."""
    overload = dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments)))
    return int(overload._codelibrary.get_cufunc().handle)
