"""Detects input files that change between being read and the result being written."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike

FileState = tuple[int, int, int, int] | None
"""Inode, size, modification time and change time; None if the file cannot be accessed."""


def get_file_state(path: PathLike) -> FileState:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):  # Its files are recorded separately, and a result may be written into it.
        return status.st_ino, 0, 0, 0
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class InputSnapshot:
    """The state of input files. Create it before opening them; call `verify` after the last read."""

    def __init__(self, paths: Iterable[PathLike] = ()) -> None:
        self._states: dict[str, tuple[str, FileState]] = {}
        self.add_files(paths)

    @classmethod
    def merge(cls, snapshots: Iterable["InputSnapshot"]) -> "InputSnapshot":
        """Combine `snapshots`. A file that is in several keeps its first state."""
        merged = cls()
        for snapshot in snapshots:
            for path, entry in snapshot._states.items():
                merged._states.setdefault(path, entry)
        return merged

    @property
    def paths(self) -> list[str]:
        """Absolute paths of the files."""
        return list(self._states)

    @property
    def states(self) -> tuple[tuple[str, FileState], ...]:
        """Each file's absolute path and recorded state; usable as a cache key."""
        return tuple((path, state) for path, (_, state) in self._states.items())

    def copy_with_files(self, paths: Iterable[PathLike]) -> "InputSnapshot":
        """Return a copy that also records `paths`."""
        snapshot = InputSnapshot()
        snapshot._states.update(self._states)
        snapshot.add_files(paths)
        return snapshot

    def add_files(self, paths: Iterable[PathLike]) -> None:
        """Record further files, such as an opened image's companions. A known file keeps its first state."""
        for path in paths:
            if (absolute_path := os.path.join(os.getcwd(), path)) not in self._states:
                self._states[absolute_path] = os.fspath(path), get_file_state(path)

    def verify(self) -> None:
        """Raise DrmimeError if a file was modified, replaced or removed since it was recorded."""
        for absolute_path, (label, expected_state) in self._states.items():
            if (state := get_file_state(absolute_path)) != expected_state:
                change = "modified or replaced" if state else "removed"
                raise DrmimeError(f"{label}: was {change} while it was in use; the result is discarded")

    @contextmanager
    def verify_on_exit(self) -> Iterator[None]:
        """Verify after the block, also if it raises: a changed input is then the cause to report."""
        try:
            yield
        except Exception:
            self.verify()
            raise
        self.verify()
