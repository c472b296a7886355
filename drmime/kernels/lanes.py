"""The primitives that kernels are written in.

A kernel value is one number on a GPU thread and a vector of numbers on a CPU core. Operators and the functions
here mean the same on both, so the maths is written once. This module defines them for one number; the CPU back
end adds their vector forms.

Numba widens `float32 * 0.5` and `float32 * int` to float64, so constants are written `F(0.5)` and integers pass
through `to_float`. Vector integers have 32 bits, and their `>>` is a logical shift.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

import numpy as np

from drmime.kernels.overloads import declare_overload

Value = Any
"""One number, or one for each lane."""
Array = Any
"""A flat array in the memory of the device that runs the kernel."""
Record = Any
"""One element of a structured array."""

F = np.float32
LANES = 16
"""Rows that kernels iterate with `WorkGroup.each` are padded to a multiple of this."""


class WorkGroup(Protocol):
    """The members that execute one task together: the lanes of a CPU core, or the threads of a GPU block."""

    def each(self, count: int) -> range:
        """The indices below `count` that this member processes, with a stride of one vector."""

    def each_single(self, count: int) -> range:
        """The indices below `count` that this member processes as scalars."""

    def lanes(self) -> int:
        """The number of lanes in a value."""

    def indices(self, first: int) -> Value:
        """`first`, `first + 1` and so on, one for each lane."""

    def load(self, array: Array, first: int) -> Value:
        """Consecutive elements, one for each lane."""

    def load_twice(self, array: Array, first: int) -> Value:
        """Like `load` from an array in which each element of `array` is repeated twice."""

    def store(self, array: Array, first: int, value: Value) -> None:
        """Write consecutive elements."""

    def add(self, array: Array, index: Value, value: Value) -> None:
        """Add to elements that other members may add to as well."""

    def append(self, items: Array, value: Value, selected: Value) -> None:
        """Append the `selected` lanes, in any order, to the float list `items`, whose element 0 is its length."""

    def prefetch(self, array: Array, index: int) -> None:
        """Hint that one element will be read soon."""

    def sync(self) -> None:
        """A barrier: every member of the work group must reach it."""


Kernel = Callable[[WorkGroup, int, Array, Any], None]
"""What a back end launches: `kernel(group, task, scratch, work)`, with float32 `scratch` private to `group`."""


def get_core_group() -> WorkGroup:
    """The work group that a compiled CPU loop passes to a kernel."""
    raise NotImplementedError("get_core_group exists only in code that is compiled for the CPU")


def device_function[F: Callable[..., Any]](function: F) -> F:
    """Make a function callable from compiled CPU code, CUDA kernels and plain Python."""
    declare_overload(function, lambda *arguments, **keywords: function)
    return function


def _define_scalar[F: Callable[..., Any]](function: F, compiled: Callable[..., Any] | None = None) -> F:
    """Compile `function` for scalars only, leaving vectors to the CPU back end."""

    @wraps(function)
    def select_implementation(*arguments: Any) -> Any:
        from numba import types

        is_scalar = all(isinstance(argument, types.Number | types.Boolean | types.Array) for argument in arguments)
        return (compiled or function) if is_scalar else None

    declare_overload(function, select_implementation)
    return function


def pad_count(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


@_define_scalar
def where(condition: Value, selected: Value, otherwise: Value) -> Value:
    return selected if condition else otherwise


@_define_scalar
def any_lane(condition: Value) -> bool:
    return condition


@_define_scalar
def sum_lanes(value: Value) -> Value:
    """The sum over the lanes."""
    return value


@_define_scalar
def to_float(value: Value) -> Value:
    return np.float32(value)


@_define_scalar
def to_int(value: Value) -> Value:
    """Round towards zero. The value must be finite and fit in 32 bits."""
    return np.int64(np.int32(value))


@_define_scalar
def broadcast_like(value: Value, constant: Value) -> Value:
    """`constant` with the type and lanes of `value`."""
    return type(value)(constant)


@_define_scalar
def gather(array: Array, index: Value) -> Value:
    return array[np.uint64(index)]


@_define_scalar
def gather_bytes(array: Array, index: Value) -> Value:
    """Four bytes from `index` on as one little-endian integer, at any alignment."""
    offset = np.uint64(index)
    low = np.int64(array[offset]) | np.int64(array[offset + np.uint64(1)]) << 8
    return low | np.int64(array[offset + np.uint64(2)]) << 16 | np.int64(array[offset + np.uint64(3)]) << 24


@_define_scalar
def gather_eight_bytes(array: Array, index: Value) -> tuple[Value, Value]:
    """Two words as `gather_bytes` gives them. A CPU fetches both almost as quickly as one."""
    return gather_bytes(array, index), gather_bytes(array, index + 4)


@_define_scalar
def store_bytes(array: Array, first: int, word: Value, width: int) -> None:
    """Write the low `width` bytes, 1 to 4, of each lane one after another."""
    for byte in range(width):
        array[np.uint64(first + byte)] = word >> 8 * byte & 255


@_define_scalar
def float_from_bits(word: Value) -> Value:
    return np.uint32(word & 0xFFFFFFFF).view(np.float32)


@_define_scalar
def bits_of_float(value: Value) -> Value:
    return np.int64(np.float32(value).view(np.uint32))


def sqrt(value: Value) -> Value:
    return np.sqrt(value)


_define_scalar(sqrt, lambda value: math.sqrt(value))


@device_function
def minimum(a: Value, b: Value) -> Value:
    """`b` where `a` is NaN."""
    return where(a < b, a, b)


@device_function
def maximum(a: Value, b: Value) -> Value:
    """`b` where `a` is NaN."""
    return where(a > b, a, b)


@device_function
def clamp(value: Value, low: Value, high: Value) -> Value:
    """`low` for NaN, so the result is always safe to index with."""
    return minimum(maximum(value, low), high)


@device_function
def exp(value: Value) -> Value:
    """The exponential to about five digits, saturating beyond 30 either way."""
    x = clamp(value, F(-30), F(30)) * F(1 / 32)
    series = F(1 / 24) + x * (F(1 / 120) + x * (F(1 / 720) + x * F(1 / 5040)))
    power = F(1) + x * (F(1) + x * (F(1 / 2) + x * (F(1 / 6) + x * series)))
    for _ in range(5):
        power = power * power
    return power


@device_function
def divmod_index(index: int, count: int) -> tuple[int, int]:
    """`divmod` of small natural numbers, in the 32 bits that a GPU divides quickly."""
    quotient = np.int64(np.uint32(index) // np.uint32(count))
    return quotient, index - quotient * count  # type: ignore[return-value]
