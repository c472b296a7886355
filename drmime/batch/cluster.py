"""Running a batch on a dask.distributed cluster that shares this machine's files."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from drmime import __version__
from drmime.backends import Backend
from drmime.batch.records import BatchConfig
from drmime.batch.scheduling import iterate_completed
from drmime.batch.sources import Entry
from drmime.batch.work import Failure, Outcome, describe_error, run_group
from drmime.device import select_batch_backend
from drmime.errors import DrmimeError

log = logging.getLogger("drmime")

CONNECT_TIMEOUT_SECONDS = 10


class NamedTask(Protocol):
    @property
    def name(self) -> str: ...


class ClusterExecutor:
    """Submits one task per pair, so that each worker thread runs one pair at a time."""

    def __init__(self, address: str, device: str, jobs: int | None) -> None:
        try:
            from distributed import Client, comm
        except ImportError:
            raise DrmimeError('`scheduler=` needs dask.distributed: pip install ".[cluster]" in the clone') from None
        try:
            comm.get_address_host(address)  # A client given a malformed address hangs when it is closed.
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise DrmimeError(f"{address}: cannot reach a Dask scheduler: {error}") from error
        self._address, self._device, self._jobs = address, device, jobs
        self._is_idle = False
        self.description = f"the cluster at {address}, device {device}"

    def run_entries(self, entries: Sequence[Entry], config: BatchConfig, staging: Path) -> Iterator[Outcome]:
        return self.run_tasks(entries, partial(_run_entries, config, staging))

    def run_tasks[Task: NamedTask, Output](
        self, tasks: Sequence[Task], run: Callable[[Sequence[Task], Backend], list[Output]]
    ) -> Iterator[Output | Failure]:
        """Call `run([task], backend)` on a worker for each pair's task, and yield the outputs in completion order."""
        from distributed import KilledWorker

        def submit_task(task: Task) -> Any:
            return self._client.submit(_run_task, run, task, self._device, len(tasks), __version__, pure=False)

        try:
            killed_tasks = []
            for task, future in iterate_completed(tasks, submit_task, self._get_max_pending):
                if isinstance(future.exception(), KilledWorker):
                    killed_tasks.append(task)
                else:
                    yield _get_outcome(task, future)
            # Dask fails every task that a dead worker held. Run one at a time, only the faulty pair fails again.
            for task, future in iterate_completed(killed_tasks, submit_task, lambda: 1):
                if isinstance(future.exception(), KilledWorker):
                    yield Failure(task.name, "every worker that took this pair died; it may need more memory")
                else:
                    yield _get_outcome(task, future)
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise DrmimeError(f"{self._address}: lost the scheduler; run it again to resume") from error

    def close(self) -> None:
        self._client.close()

    def _get_max_pending(self) -> int:
        threads = sum(self._client.nthreads().values())
        if not threads and not self._is_idle:
            log.info("The cluster has no workers; waiting for one")
        self._is_idle = not threads
        return self._jobs or 2 * threads


def _get_outcome(task: NamedTask, future: Any) -> Any:
    error = future.exception()
    return Failure(task.name, f"on a worker: {describe_error(error)}") if error else future.result()


def _run_task(run: Callable[..., list[Any]], task: NamedTask, device: str, pair_count: int, version: str) -> Any:
    if version != __version__:
        raise DrmimeError(f"drmime is version {__version__} there, not {version}")
    return run([task], _get_backend(device, pair_count))[0]


def _run_entries(config: BatchConfig, staging: Path, entries: Sequence[Entry], backend: Backend) -> list[Outcome]:
    if not staging.is_dir():
        raise DrmimeError("the output directory is not there; workers must see the same files under the same paths")
    return run_group(entries, config, staging, backend)


@cache
def _get_backend(device: str, pairs: int) -> Backend:
    return select_batch_backend(device, pairs, threads=1, exclusive=True)
