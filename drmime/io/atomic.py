"""Atomic file output, and validation of output paths before computation starts."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from drmime.errors import DrmimeError
from drmime.io.locks import try_lock

PathLike = str | os.PathLike[str]

_TEMPORARY_NAME = re.compile(r"(\.drmime-[0-9a-f]{16})(\.part|\.lock)?")


@contextmanager
def translate_os_errors(path: PathLike, action: str) -> Iterator[None]:
    """Convert an OSError to a one-line DrmimeError about `path`. `action` is "read" or "written"."""
    try:
        yield
    except OSError as error:
        raise DrmimeError(f"{path}: cannot be {action}: {error.strerror or error}") from error


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds. Creates parent directories.

    The block may create a directory there if `path` is a Zarr store.
    """
    target = _resolve_output_file(path)
    with translate_os_errors(path, "written"):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_files_once(target.parent)
        with _reserve_temporary_path(target.parent) as temporary:
            try:
                yield temporary
                if temporary.is_dir() and target.exists():
                    _replace_with_directory(target, temporary)
                else:
                    temporary.replace(target)
            finally:
                with suppress(OSError):
                    _remove_path(temporary)


def _replace_with_directory(target: Path, temporary: Path) -> None:
    """A rename cannot replace a directory that has files, so `target` is moved aside first."""
    previous = target.replace(temporary.with_suffix(""))
    try:
        temporary.replace(target)
    except BaseException:
        previous.replace(target)
        raise
    _remove_path(previous)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def is_zarr_directory(path: PathLike) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ("zarr.json", ".zgroup", ".zarray"))


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """A lock marks the path as in use. It is a separate file because locks on SMB shares block other handles."""
    while True:
        stem = f".drmime-{os.urandom(8).hex()}"
        with try_lock(directory / f"{stem}.lock") as is_locked:
            if is_locked:  # Otherwise another process's clean-up took the new lock file first.
                yield directory / f"{stem}.part"
                return


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files of killed processes, and the staging directories of version 0.1.0."""
    with suppress(OSError):
        for stem in {match[1] for match in map(_TEMPORARY_NAME.fullmatch, os.listdir(directory)) if match}:
            with suppress(OSError), try_lock(directory / f"{stem}.lock") as is_abandoned:
                if is_abandoned:
                    _remove_path(directory / stem)
                    _remove_path(directory / f"{stem}.part")


# Listing the directory for every write would make writing many files quadratic.
_remove_abandoned_files_once = lru_cache(maxsize=64)(remove_abandoned_files)


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: PathLike, text: str, encoding: str = "utf-8") -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding=encoding, errors="replace", newline="")


def check_output(path: PathLike, *, overwrite: bool = False, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse an output file that is an input, exists (unless `overwrite`) or cannot be written. Creates no file."""
    target = _resolve_output_file(path)
    with translate_os_errors(path, "written"):
        if target.exists():
            if any(source and os.path.exists(source) and _contains_path(target, source) for source in inputs):
                raise DrmimeError(f"{path}: is an input, which is never replaced; choose another output")
            if not overwrite:
                raise DrmimeError(f"{path}: already exists; use `overwrite=True` to replace it")
        tempfile.TemporaryFile(dir=_find_existing_ancestor(target)).close()


def _contains_path(target: Path, path: PathLike) -> bool:
    """Whether `path` is `target` or, if that is a directory, lies in it."""
    ancestors = Path(os.path.realpath(path)).parents if target.is_dir() else ()
    return any(map(target.samefile, (path, *ancestors)))


def check_space(path: PathLike, required_bytes: int) -> None:
    """Raise DrmimeError if the file system of `path` has fewer than `required_bytes` free."""
    with translate_os_errors(path, "written"):
        free_bytes = shutil.disk_usage(_find_existing_ancestor(_resolve_output_file(path))).free
    if required_bytes > free_bytes:
        raise DrmimeError(
            f"{path}: needs up to {math.ceil(required_bytes / 1e6):,} MB, "
            f"but the disk has {free_bytes // 10**6:,} MB free"
        )


def _resolve_output_file(path: PathLike) -> Path:
    """Resolve symbolic links: a rename onto a link or a device, such as /dev/stdout, would replace it."""
    target = Path(os.path.realpath(path))
    if Path(path).suffix.lower() == ".zarr" and is_zarr_directory(target):
        return target
    # A link to a pipe has no real path, so both paths are checked.
    if any(os.path.exists(name) and not os.path.isfile(name) for name in (path, target)):
        raise DrmimeError(f"{path}: is a directory or a device; name a file to write")
    return target


def _find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in path.parents if directory.exists())
