"""Host threads, shared by all back ends."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from threading import Event
from typing import Any


def count_available_threads() -> int:
    """The cores that this process may use, unless `NUMBA_NUM_THREADS` gives another number."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    requested = os.environ.get("NUMBA_NUM_THREADS", "")
    return max(1, int(requested)) if requested.isdigit() else cores


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_available_threads(), thread_name_prefix="drmime")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def parallel_map(function: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list[Any]:
    """Apply `function` to `items` on up to `threads` threads, including the caller's, so nesting cannot deadlock."""
    results: list[Any] = [None] * len(items)
    indices, failed = count(), Event()

    def run_worker() -> None:
        try:
            while not failed.is_set() and (index := next(indices)) < len(items):
                results[index] = function(items[index])
        except BaseException:
            failed.set()
            raise

    futures = [_get_pool().submit(run_worker) for _ in range(min(threads, len(items)) - 1)]
    run_worker()
    for future in futures:
        if not future.cancel():
            future.result()
    return results
