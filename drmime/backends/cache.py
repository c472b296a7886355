"""The on-disk cache of compiled kernels. A damaged or unwritable cache costs a compilation and nothing else."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs

from drmime import kernels

_LOCK_TIMEOUT_SECONDS = 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger("drmime")


@cache
def get_cache_directory() -> Path:
    """A directory named by a hash of the compiler's version and of all source that is compiled into kernels."""
    digest = hashlib.sha256(sys.version.encode())
    for name in ("numba", "llvmlite"):
        # Importing Numba, or searching the installed distributions, is slower than loading the kernels.
        spec = find_spec(name)
        assert spec and spec.origin
        digest.update(Path(spec.origin).with_name("_version.py").read_bytes())
    for package in (Path(kernels.__file__).parent, Path(__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.relative_to(package.parent).as_posix().encode() + source.read_bytes())
    root = os.environ.get("DRMIME_CACHE_DIR") or platformdirs.user_cache_path("drmime", appauthor=False)
    return Path(root, digest.hexdigest()[:16])


class KernelStore:
    """The compiled overloads of one kernel: a file for each key, which starts with a checksum of key and payload."""

    def __init__(self, name: str) -> None:
        self.name = name

    def has_entries(self) -> bool:
        return any(get_cache_directory().glob(f"{self.name}-*.kernel"))

    def load(self, key: str) -> bytes | None:
        """The payload saved under `key`, or None if it is absent, unreadable or damaged."""
        with suppress(OSError):
            content = self._get_path(key).read_bytes()
            if content[:_CHECKSUM_BYTES] == _compute_checksum(key, payload := content[_CHECKSUM_BYTES:]):
                return payload
        _log_compilation()
        return None

    def save(self, key: str, payload: bytes) -> None:
        """Write in place: a reader rejects a partial file by its checksum."""
        path = self._get_path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(_compute_checksum(key, payload) + payload)
        except OSError as error:
            _warn_unwritable(error.strerror)

    def _get_path(self, key: str) -> Path:
        return get_cache_directory() / f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.kernel"


def get_cuda_store(kernel_name: str, *, shared: bool) -> KernelStore:
    """The cache entry of a CUDA kernel, with its scratch in `shared` or in global memory."""
    from importlib.metadata import version

    compiler = version("numba-cuda").replace(".", "_")
    return KernelStore(f"cuda_{compiler}_{kernel_name}_{'shared' if shared else 'global'}")


def compile_cached(
    jit: Callable[..., Any], attach_store: Callable[[Any, KernelStore], None], function: Any, store: KernelStore
) -> Any:
    """Apply the Numba decorator `jit` to `function`, and keep its compiled overloads in `store`."""
    function.__name__ = function.__qualname__ = store.name
    dispatcher = jit(function)
    attach_store(dispatcher, store)
    if not store.has_entries():
        _log_compilation()
        dispatcher.compile = partial(_compile_with_lock, store.name, dispatcher.compile)
    return dispatcher


def _compile_with_lock(name: str, compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
    with lock_compilation(name):
        return compile_or_load(signature)


@contextmanager
def lock_compilation(name: str) -> Iterator[None]:
    """A process that waits for the lock then finds the kernel in the cache."""
    from filelock import FileLock

    with ExitStack() as stack:
        # The lock only saves time, so a timeout (which is an OSError) or an unwritable directory is no failure.
        with suppress(OSError):
            stack.enter_context(FileLock(get_cache_directory() / f"{name}.lock", timeout=_LOCK_TIMEOUT_SECONDS))
        yield


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@cache
def _log_compilation() -> None:
    _log.info("Compiling kernels for this machine. It takes some seconds, and only happens once.")


@cache
def _warn_unwritable(cause: str | None) -> None:
    _log.warning("%s: %s, so every run compiles again; set DRMIME_CACHE_DIR", get_cache_directory().parent, cause)
