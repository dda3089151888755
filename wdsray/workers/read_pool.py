"""The workers that read for one loader or one write, and this machine's kind of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

import cloudpickle
import numpy as np

from wdsray.common import arrow
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers, combined
from wdsray.reader.spec import ReadSpec
from wdsray.workers import processes
from wdsray.workers.futures import pickled, then
from wdsray.workers.reading import Packed, Reader, Stage, Task, stages_of

# A task costs Ray several milliseconds, and one on remote shards fetches while it decodes. Both pay
# off only in long tasks. Short ones keep few batches in memory.
_LONG_TASK_SECONDS, _SHORT_TASK_SECONDS = 0.9, 0.1
_LONG_AHEAD_SECONDS, _SHORT_AHEAD_SECONDS = 10.0, 0.3
_MOST_BYTES = 2 << 30


class ReadPool(ABC):
    """It refuses functions that cannot be pickled at once, and starts nothing before `start`.

    Attributes:
        readers: Each source's.
        stages: The `map_batches` steps that have workers of their own.
        task_seconds: How long a task should take.
        ahead_seconds: How much of each worker's work to prefetch.
        most_tasks: The most unfinished tasks, if the pool does not limit them itself.
    """

    task_seconds, ahead_seconds = _LONG_TASK_SECONDS, _LONG_AHEAD_SECONDS
    most_tasks: int | None = None

    def __init__(self, spec: ReadSpec, readers: Sequence[Readers]) -> None:
        self.readers, self.stages = tuple(readers), stages_of(spec)

    @abstractmethod
    def cpus(self) -> float:
        """How many of this rank's tasks can run at a time."""

    def budget(self) -> float:
        """The most bytes to prefetch, unless the user says."""
        return _MOST_BYTES

    def is_usable(self) -> bool:
        """False once the Ray that it was made for has been shut down."""
        return True

    @abstractmethod
    def start(self) -> None:
        """Start the workers, or replace those that have died."""

    @abstractmethod
    def submit(self, task: Task, *, retry: bool = True) -> Future[Packed]:
        """The task's batches after every stage. Without `retry`, each death is reported."""

    def check(self, waited: float) -> None:  # noqa: B027
        """Call it each second while waiting. It raises if the tasks will never run."""

    @abstractmethod
    def close(self) -> None:
        """End the workers. The pool can be started again."""

    def result(self, future: Future[Packed]) -> Packed:
        """Wait for a task, but not for ever."""
        waited = 0
        try:
            while not wait([future], timeout=1).done:
                self.check(waited := waited + 1)
            return future.result()
        finally:
            future.cancel()

    def readers_of(self, request: ReadRequest) -> Readers:
        """What a task needs to read these samples."""
        leaves = np.unique(arrow.numbers(request.samples["leaf"])).tolist()
        return combined([self.readers[leaf] for leaf in leaves])


class ProcessReadPool(ReadPool):
    """Reads in this machine's processes. A stage with a class, or a `concurrency`, has its own."""

    def __init__(
        self, spec: ReadSpec, readers: Sequence[Readers], *, remote: bool, ranks_on_node: int = 1
    ) -> None:
        super().__init__(spec, readers)
        reader = Reader(spec, self.readers, (), cloudpickle.Pickler)
        state, size = pickled(reader, cloudpickle.dumps), processes.default_size(ranks_on_node)
        self._size = min(filter(None, (one.concurrency for one in readers)), default=size)
        sizes = [self._size, *(s.needs.concurrency or s.most_tasks or size for s in self.stages)]
        may_fork = not remote or all(source.storage.survives_fork() for source in spec.sources)
        self._pools = [processes.ProcessPool(n, state, may_fork=may_fork) for n in sizes]
        if not remote:
            self.task_seconds, self.ahead_seconds = _SHORT_TASK_SECONDS, _SHORT_AHEAD_SECONDS
        elif not self.stages:
            # A queued task already holds its result's memory, so only a few are queued.
            self.most_tasks = 2 * self._size + 1

    def cpus(self) -> float:
        return self._size

    def start(self) -> None:
        for pool in self._pools:
            pool.start()

    def submit(self, task: Task, *, retry: bool = True) -> Future[Packed]:
        future = self._pools[0].submit(Reader.read, task)
        for pool, stage in zip(self._pools[1:], () if task.trial else self.stages, strict=False):
            future = then(future, partial(_pass_on, pool, stage), future.cancel)
        return future

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


def _pass_on(pool: processes.ProcessPool, stage: Stage, done: Future[Packed]) -> Future[Packed]:
    return pool.submit(Reader.map, stage.numbers, done.result())
