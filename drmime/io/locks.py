"""Lock files that the operating system releases when their process ends.

Every write takes one, so this avoids the import time of `filelock`.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the exclusive lock `path` was acquired, without blocking. The file is removed on release."""
    descriptor = _acquire_lock(path)
    if descriptor is None:
        yield False
        return
    try:
        yield True
    finally:
        if sys.platform == "win32":  # Windows cannot remove an open file.
            os.close(descriptor)
        with suppress(OSError):
            path.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _acquire_lock(path: Path) -> int | None:
    """Return the locked file descriptor, or None if another holder has the lock."""
    while True:
        try:
            descriptor, created = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            descriptor, created = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666), False
        try:
            _lock_descriptor(descriptor)
        except OSError as error:
            # On a file system without locks, the process that created the file is the holder.
            if not (created and error.errno in _UNSUPPORTED_ERRNOS):
                os.close(descriptor)
                return None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # The previous holder removed the file between open and lock.


def _lock_descriptor(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
