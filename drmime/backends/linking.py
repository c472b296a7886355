"""Links a CPU kernel's object code into this process.

Importing Numba takes longer than a registration, so this needs only llvmlite and two of Numba's private C extensions.
"""

import builtins
import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import machinery, util
from types import ModuleType
from typing import Any, NamedTuple

from llvmlite import binding as llvm

_TARGET_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT", "NUMBA_BOUNDSCHECK")


class ObjectCode(NamedTuple):
    """One overload of a function, with the wrapper that unboxes its Python arguments."""

    content: bytes
    wrapper_symbol: str
    environment_symbol: str
    undefined_symbols: list[str]


@cache
def describe_target() -> str:
    """The processor model with its features, and the environment variables that change code generation."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform.
        features = ""
    variables = [os.environ.get(name) for name in _TARGET_VARIABLES]
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {features} {variables}"


def link_function(code: ObjectCode) -> Callable[..., Any] | None:
    """The function in `code`, or None if it needs a symbol that only Numba's compiler defines."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Symbol names are unique only within the process that compiled them, so each object has its own engine.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for name in code.undefined_symbols:
        if address := _get_runtime_symbols().get(name):
            llvm.add_symbol(name, address)
        elif not llvm.address_of_symbol(name):
            return None
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.content))
    engine.finalize_object()
    dynfunc = _load_extension("numba._dynfunc")
    environment = dynfunc.Environment({})
    ctypes.c_void_p.from_address(engine.get_global_value_address(code.environment_symbol)).value = id(environment)
    address = engine.get_function_address(code.wrapper_symbol)
    function: Callable[..., Any] = dynfunc.make_function(
        sys.modules[__name__], "kernel", "", address, environment, (engine, code)
    )
    return function


@cache
def _get_runtime_symbols() -> dict[str, int]:
    """The addresses that Numba's compiler would give to LLVM."""
    helpers = _load_extension("numba._helperlib").c_helpers | _load_extension("numba._dynfunc").c_helpers
    exceptions = [
        value for value in vars(builtins).values() if type(value) is type and issubclass(value, BaseException)
    ]
    return (
        {f"numba_{name}": address for name, address in helpers.items()}
        | {f"PyExc_{exception.__name__}": id(exception) for exception in exceptions}
        | {"_Py_NoneStruct": id(None)}
    )


@cache
def _load_extension(name: str) -> ModuleType:
    """Load a C extension without importing its package."""
    if module := sys.modules.get(name):
        return module
    package = util.find_spec(name.partition(".")[0])
    spec = package and machinery.PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if package and package.name not in sys.modules:
        sys.modules.pop(name, None)  # A later import of the package must bind the extension as its attribute.
    return module
