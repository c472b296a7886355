"""Schedules pairs on the local cores or GPU, within the memory limit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from drmime.backends import Backend, count_available_threads, select_backend
from drmime.batch.records import BatchConfig, compute_inputs_digest
from drmime.batch.sources import Entry
from drmime.batch.work import Outcome, run_group
from drmime.device import select_batch_backend

# While the GPU works on one thread's group, the others decode the next and write the last.
GPU_WORKER_COUNT = 3


class ThreadExecutor:
    """Runs pairs on threads of this process; kernels and decoders release the GIL."""

    def __init__(self, device: str, core_count: int | None, pair_count: int, max_concurrent_pairs: int) -> None:
        """`max_concurrent_pairs` is how many of the pairs fit in memory together."""
        core_count = core_count or count_available_threads()
        max_concurrent_pairs = min(max_concurrent_pairs, pair_count)
        self._backend = select_batch_backend(device, pair_count, core_count)
        if self._backend.name == "cpu":
            self._worker_count, self._group_size = min(core_count, max_concurrent_pairs), 1
            self.description = f"{self._backend.description}, {self._worker_count} at a time"
            # Spare cores are divided among the running pairs.
            self._backend = select_backend("cpu", threads=core_count // self._worker_count)
        else:
            self._worker_count = min(GPU_WORKER_COUNT, max_concurrent_pairs)
            self._group_size = min(self._backend.pairs_at_once, max_concurrent_pairs // self._worker_count)
            self.description = f"{self._backend.description}, {self._group_size} at a time"
        self._pool = ThreadPoolExecutor(self._worker_count, thread_name_prefix="drmime-batch")

    def run_entries(self, entries: Sequence[Entry], config: BatchConfig, staging: Path) -> Iterator[Outcome]:
        def prefetch_files(group: Sequence[Entry]) -> None:
            for entry in group:
                compute_inputs_digest(entry)  # Reads the files ahead, so that no worker waits for the disk.

        return self.run_tasks(
            entries, lambda group, backend: run_group(group, config, staging, backend), prefetch_files
        )

    def run_tasks[Task, Output](
        self,
        tasks: Sequence[Task],
        run: Callable[[Sequence[Task], Backend], list[Output]],
        before_submit: Callable[[Sequence[Task]], None] = lambda group: None,
    ) -> Iterator[Output]:
        """Call `run(group, backend)` for groups of the pairs' tasks, and yield the outputs in completion order."""

        def submit_group(group: Sequence[Task]) -> Future[list[Output]]:
            before_submit(group)
            return self._pool.submit(run, group, self._backend)

        groups = batched(tasks, self._group_size)
        for _, future in iterate_completed(groups, submit_group, lambda: 2 * self._worker_count):
            yield from future.result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def iterate_completed[Item](
    items: Iterable[Item], submit: Callable[[Item], Any], limit: Callable[[], int]
) -> Iterator[tuple[Item, Any]]:
    """Yield (item, future) in completion order, with at most `limit()` pending futures."""
    pending_items, submitted_count = deque(items), 0
    finished: SimpleQueue[tuple[Item, Any]] = SimpleQueue()
    while pending_items or submitted_count:
        for _ in range(min(len(pending_items), limit() - submitted_count)):
            item = pending_items.popleft()
            submit(item).add_done_callback(lambda future, item=item: finished.put((item, future)))
            submitted_count += 1
        with suppress(Empty):
            yield finished.get(timeout=1)  # The limit rises when a cluster gains workers.
            submitted_count -= 1
