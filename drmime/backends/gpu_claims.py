"""Distribute the worker processes of one machine over its GPUs."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

_held_locks: list[Any] = []
"""The operating system releases them when the process ends."""


def claim_gpu(uuids: Sequence[str]) -> int:
    """The index of the first of the visible GPUs that has the fewest claims. The claim lasts for the process."""
    if len(uuids) < 2:
        return 0
    from filelock import FileLock, Timeout

    user = os.getuid() if hasattr(os, "getuid") else ""  # Windows has a temporary directory for each user.
    for slot in count():
        share, index = divmod(slot, len(uuids))
        path = Path(tempfile.gettempdir(), f"drmime{user}-{uuids[index]}-{share}.lock")
        lock = FileLock(path, blocking=False, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            break
    _held_locks.append(lock)
    return index
