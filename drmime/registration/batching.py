"""Run the registrations of many pairs as coroutines, and merge their device work into batches.

The method is written for one pair. Wherever it needs the device it yields `Call`s, and calls of the same function
with the same shared arguments, from any pair, become one launch. No result depends on what else is in its batch.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

from drmime.backends.base import Backend


class Batch(NamedTuple):
    """`function(backend, *arguments, items)` returns one result for each item."""

    function: Callable[..., Sequence[Any]]
    arguments: tuple[Hashable, ...]
    cost: int = 0
    """Cheap batches run first, so that more pairs reach an expensive one together."""


class Call(NamedTuple):
    batch: Batch
    item: Any


type Task[T] = Generator[list[Call], list[Any], T]
"""A coroutine that yields calls, receives their results in the same order, and returns a `T`."""


def run_tasks[T](backend: Backend, tasks: Sequence[Task[T]]) -> list[T]:
    """Run `tasks` to completion and return their values."""
    values: dict[int, T] = {}
    results: dict[int, dict[int, Any]] = {}
    call_counts: dict[int, int] = {}
    queues: dict[Batch, list[tuple[int, int, Any]]] = defaultdict(list)

    def resume_task(index: int, received: Any) -> None:
        try:
            while not (calls := tasks[index].send(received)):
                received = []
        except StopIteration as stop:
            values[index] = stop.value
            return
        results[index], call_counts[index] = {}, len(calls)
        for position, call in enumerate(calls):
            queues[call.batch].append((index, position, call.item))

    for index in range(len(tasks)):
        resume_task(index, None)
    while queues:
        batch = min(queues, key=lambda batch: batch.cost)
        queue = queues.pop(batch)
        outputs = batch.function(backend, *batch.arguments, [item for _, _, item in queue])
        for (index, position, _), output in zip(queue, outputs, strict=True):
            results[index][position] = output
            if len(results[index]) == call_counts[index]:
                resume_task(index, [output for _, output in sorted(results.pop(index).items())])
    return [values[index] for index in range(len(tasks))]


def gather_tasks[T](tasks: Sequence[Task[T]]) -> Task[list[T]]:
    """Run `tasks` concurrently within another task."""
    values: dict[int, T] = {}
    received: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while received:
        waiting = {}
        for index, results in received.items():
            try:
                waiting[index] = tasks[index].send(results)
            except StopIteration as stop:
                values[index] = stop.value
        outputs = iter((yield [call for calls in waiting.values() for call in calls]))
        received = {index: [next(outputs) for _ in calls] for index, calls in waiting.items()}
    return [values[index] for index in range(len(tasks))]
