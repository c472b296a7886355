"""What every back end offers: memory, and kernel launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from drmime.kernels.lanes import Array, Kernel


class Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    scratch: int = 0
    """Number of float32 scratch elements for each work group."""


class Backend(ABC):
    """Runs kernels on one device. Any number of threads may use it at once."""

    name: str
    description: str
    pairs_at_once: int
    lanes: int
    adds_atomically: bool
    """Whether different work groups may `add` to one array."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @abstractmethod
    def empty(self, count: int, dtype: DTypeLike) -> Array:
        """Allocate an uninitialized flat array of `count` elements."""

    @abstractmethod
    def zeros(self, count: int, dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> Array:
        """Copy `array` to a flat device array. The result may share memory with the original."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Wait for all launches, then return `array` on the host. The result may share memory with it."""

    @abstractmethod
    def run(self, launch: Launch, work: Any) -> None:
        """Run every task of a kernel, in any order."""

    @abstractmethod
    def repeat(self, launches: Sequence[Launch], work: Any, state_count: int, times: int) -> None:
        """Run three kernels in sequence for `times` iterations on each of `state_count` states, in one call.

        Each state has `launch.tasks` consecutive tasks of each kernel.
        """

    def iterate(self, steps: Sequence[tuple[Launch, Any]], times: int) -> None:
        """Run each launch with its work in sequence, for `times` iterations."""
        for _ in range(times):
            for launch, work in steps:
                self.run(launch, work)

    def among(self, workers: int) -> Self:
        """Return a copy whose thread count is divided by the number of concurrent `workers`."""
        backend = copy(self)
        backend.threads = max(1, self.threads // workers)
        return backend

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function`, which should release the GIL, to `items` on this back end's host threads."""
        from drmime.backends.threads import parallel_map

        return parallel_map(function, list(items), self.threads)
