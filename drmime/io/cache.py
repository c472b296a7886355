"""A thread-safe least-recently-used cache, bounded in bytes."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import attrgetter

from cachetools import LRUCache


class BoundedCache[T]:
    """Values are computed outside the lock, so that threads decode concurrently."""

    def __init__(self, max_bytes: int, get_byte_count: Callable[[T], int] = attrgetter("nbytes")) -> None:
        self._values: LRUCache[Hashable, T] = LRUCache(max_bytes, get_byte_count)
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        if (value := self.find(key)) is None:
            value = compute()
            with self._lock, suppress(ValueError):  # A value over `max_bytes` is not cached.
                self._values[key] = value
        return value
