"""Device arrays, and kernel arguments packed for the driver without Numba's dispatcher."""

import struct
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from drmime.backends.numba_compat import ARRAY_PARAMETER_COUNT, FlatArrayTyping, get_array_parameters

_SLOT_BYTES = 8


class DeviceArray(FlatArrayTyping):
    """A flat array in device memory. `release()` is called when it is deleted, and `owner` lives until then."""

    def __init__(
        self, address: int, size: int, dtype: np.dtype, release: Callable[[], Any] | None = None, owner: Any = None
    ) -> None:
        self.address, self.size, self.dtype = address, size, dtype
        self._release, self._owner = release, owner

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "DeviceArray":
        """A contiguous view, which keeps this array alive."""
        first, last, step = part.indices(self.size)
        if step != 1:
            raise ValueError(f"a device array's slice must have a step of 1, not {step}")
        return DeviceArray(self.address + first * self.dtype.itemsize, max(0, last - first), self.dtype, owner=self)

    def __del__(self) -> None:
        if self._release:
            self._release()


class PackedArguments(NamedTuple):
    type_key: tuple[Hashable, ...]
    """Equal for arguments that have the same Numba types."""
    address: int
    """Of the array of pointers to each parameter, which is `kernelParams` of `cuLaunchKernel`."""
    owners: tuple[Any, ...]
    """The host buffer and the device arrays, which must outlive the launch call."""


def pack_arguments(arguments: tuple[Any, ...]) -> PackedArguments:
    """Flatten nested tuples of scalars and device arrays into kernel parameters."""
    values: list[Any] = []
    kinds: list[Any] = []
    _flatten_arguments(arguments, values, kinds)
    layout, offsets = _make_layout(type_key := tuple(kinds))
    buffer = np.empty(2 * len(values), np.int64)
    address = buffer.ctypes.data
    np.add(offsets, address, out=buffer[: len(values)])
    layout.pack_into(buffer.data, _SLOT_BYTES * len(values), *values)
    return PackedArguments(type_key, address, (buffer, arguments))


def _flatten_arguments(arguments: tuple[Any, ...], values: list[Any], kinds: list[Any]) -> None:
    for argument in arguments:
        if (kind := type(argument)) is DeviceArray:
            values += get_array_parameters(argument.address, argument.size, argument.dtype.itemsize)
            kinds.append((kind, argument.dtype))
        elif isinstance(argument, tuple):
            kinds.append((kind, len(argument)))
            _flatten_arguments(argument, values, kinds)
        else:
            values.append(argument)
            kinds.append((kind, None))


@cache
def _make_layout(type_key: tuple[Any, ...]) -> tuple[struct.Struct, np.ndarray]:
    """The format that gives each parameter one slot, and the slots' offsets in a buffer that starts with pointers."""
    slots = []
    for kind, _ in type_key:
        if kind is DeviceArray:
            slots += ["q"] * ARRAY_PARAMETER_COUNT
        elif not issubclass(kind, tuple):
            dtype = np.dtype(kind)
            if dtype.kind not in "biuf":
                raise TypeError(f"a kernel argument must be a number, a tuple or a device array, not {kind.__name__}")
            slots.append(dtype.char + "x" * (_SLOT_BYTES - dtype.itemsize))
    return struct.Struct("".join(slots)), _SLOT_BYTES * np.arange(len(slots), 2 * len(slots))
