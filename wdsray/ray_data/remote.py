"""The reader as Ray's workers run it, and the operators that apply `map_batches`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from wdsray.errors import wrap_error
from wdsray.ray_data import rows
from wdsray.ray_data.crashes import Attempts, Place
from wdsray.ray_data.monitor import TaskMonitor
from wdsray.ray_data.peers import PeerFetch
from wdsray.ray_data.shared import Shared
from wdsray.ray_data.worker import cancellation_deferred, keep_freed_memory
from wdsray.reader.read import map_batch, read
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec

if TYPE_CHECKING:
    import ray.data


@dataclass(frozen=True)
class Stage:
    """An operator after the read tasks.

    Attributes:
        numbers: The batch maps that it applies.
        needs: What each of its workers holds, and for actors how many there are.
        most_tasks: Where it runs on tasks, the most at a time.
    """

    numbers: range
    needs: Readers
    most_tasks: int | None


@dataclass(frozen=True)
class RemoteReader:
    """All that a task needs beside its request. It is small, however large the user's code is."""

    spec: Shared
    dispatcher: Any
    readers: Readers
    stages: tuple[Stage, ...]

    def read(self, request: ReadRequest, attempts: Attempts | None = None) -> Iterator[BatchResult]:
        """The request's batches, after the `map_batches` that need no workers of their own."""
        keep_freed_memory()

        def results(monitor: TaskMonitor) -> Iterator[BatchResult]:
            spec = self.spec.get()
            for result in read(spec, request, monitor, PeerFetch(self.readers)):
                yield map_batch(spec, spec.stages[0], result)

        sizes, describe = request.sizes.tolist(), partial(_describe, request)
        timeout = self.readers.sample_timeout
        monitor = TaskMonitor(self.dispatcher, sizes, describe, timeout, attempts)
        return _monitored(monitor, results)

    def map(self, stage: Stage, block: pa.Table) -> Iterator[BatchResult]:
        """The batches in a block, after the stage."""
        with cancellation_deferred(threading.Event()):  # Unpickling may import.
            batches = list(rows.unpack(block))

        def results(monitor: TaskMonitor) -> Iterator[BatchResult]:
            spec = self.spec.get()
            for number, result in enumerate(batches):
                monitor.enter(number)
                yield map_batch(spec, stage.numbers, result)

        def describe(place: Place) -> str:
            return f"the batch that begins with the keys {batches[place[0] or 0].keys[:1]}"

        return _monitored(TaskMonitor(self.dispatcher, [1] * len(batches), describe), results)

    def add_stages(
        self,
        data: ray.data.Dataset,
        emit: Callable[[Stage, pa.Table, Iterable[BatchResult]], Iterable[pa.Table]],
    ) -> ray.data.Dataset:
        """`emit` turns a stage's input block and its results into output blocks."""
        from ray.data import ActorPoolStrategy, TaskPoolStrategy

        for stage in self.stages:
            resources = stage.needs.resources or {}
            options: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
            options |= {"num_cpus": stage.needs.num_cpus, "num_gpus": resources.get("GPU")}
            if stage.needs.concurrency:
                options["compute"] = ActorPoolStrategy(size=stage.needs.concurrency)
                data = data.map_batches(
                    MapStage, fn_constructor_args=(self, stage, emit), **options
                )
            else:
                options["compute"] = TaskPoolStrategy(stage.most_tasks)
                data = data.map_batches(MapStage(self, stage, emit).__call__, **options)
        return data


@dataclass
class MapStage:
    reader: RemoteReader
    stage: Stage
    emit: Callable[[Stage, pa.Table, Iterable[BatchResult]], Iterable[pa.Table]]

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        if len(block):
            yield from self.emit(self.stage, block, self.reader.map(self.stage, block))


def stages_of(spec: ReadSpec) -> tuple[Stage, ...]:
    stages = []
    for numbers in spec.stages[1:]:
        given = spec.batch_maps[numbers.start].batch_map
        needs = Readers(
            num_cpus=int(not given.is_class) if given.num_cpus is None else given.num_cpus,
            resources={"GPU": given.num_gpus} if given.num_gpus else None,
            concurrency=(given.concurrency or 1) if given.is_class else None,
        )
        stages.append(Stage(numbers, needs, given.concurrency))
    return tuple(stages)


def _monitored(
    monitor: TaskMonitor, make: Callable[[TaskMonitor], Iterator[BatchResult]]
) -> Iterator[BatchResult]:
    """The results up to the first fatal one. An error here becomes such a one."""
    try:
        with monitor:
            results = make(monitor)
            while True:
                with cancellation_deferred(monitor.cancelled):
                    if (result := next(results, None)) is None:
                        return
                    monitor.enter(None)
                yield result
                if result.fatal:
                    return
    except Exception as error:
        yield BatchResult(fatal=wrap_error(error, "a read task", skippable=False))


def _describe(request: ReadRequest, place: Place) -> str:
    batch, row = place
    first = request.place(request.bounds[batch or 0] if row is None else row)
    sample = "shard {shard!r}, key {key!r}".format(**first)
    return sample if row is not None else f"the batch that begins at {sample}"
