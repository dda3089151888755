"""The reader as a worker runs it, and the form in which its batches travel."""

from __future__ import annotations

import io
import math
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from wdsray.common.arrays import is_tensor, is_unpicklable_tensor
from wdsray.errors import DataError, wrap_error
from wdsray.reader.fetch import Fetch
from wdsray.reader.read import map_batch, read
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec
from wdsray.workers.housekeeping import Watchdog, cancellation_deferred

_LARGE = 32 << 10


@dataclass(frozen=True)
class Task:
    """One call of the reader.

    Attributes:
        request: The batches to make.
        allowance: Once they take more bytes than this, the rest are left unmade.
        bad_rows: Samples not to touch, by their row in the request, with the error of each.
        trial: Run only the content steps and keep nothing, to see whether the worker survives.
    """

    request: ReadRequest
    allowance: float = math.inf
    bad_rows: Mapping[int, DataError] = field(default_factory=dict)
    trial: bool = False


@dataclass(frozen=True)
class Packed:
    """Pickled batches. Their large arrays lie apart, so that they cross shared memory uncopied.

    Attributes:
        pickles: One for each batch.
        arrays: The bytes of the large arrays, in order.
        peak_bytes: The most room that the batches have taken, before or after any `map_batches`.
    """

    pickles: list[bytes]
    arrays: list[np.ndarray]
    peak_bytes: int

    def results(self, copy: Callable[[np.ndarray], Any] | None = np.copy) -> Iterator[BatchResult]:
        """The batches. Without `copy`, their large arrays are read-only views."""
        buffers = map(copy, self.arrays) if copy else iter(self.arrays)
        return (pickle.loads(one, buffers=buffers) for one in self.pickles)


@dataclass(frozen=True)
class Reader:
    """A pool's state: all that a worker needs beside a task.

    Attributes:
        spec: The storage and the user's functions.
        readers: Each source's.
        fetches: How to get the bytes of each source, if not directly.
        pickler: The `CloudPickler` that sent the user's classes, and so can send them back.
    """

    spec: ReadSpec
    readers: tuple[Readers, ...]
    fetches: tuple[Fetch, ...]
    pickler: type[pickle.Pickler]

    def read(self, task: Task) -> Packed:
        """The task's batches, after the `map_batches` that need no workers of their own."""
        return self.pack(self.results(task), task.allowance)

    def map(self, numbers: range, packed: Packed) -> Packed:
        """The batches after the numbered `map_batches`."""
        with cancellation_deferred(threading.Event()):
            mapped = (map_batch(self.spec, numbers, result) for result in packed.results())
            return self.pack(mapped, peak_bytes=packed.peak_bytes)

    def map_one(self, numbers: range, result: BatchResult) -> BatchResult:
        """As `map`, for a batch that travels on by other means."""
        return next(self.pack([map_batch(self.spec, numbers, result)]).results())

    def results(self, task: Task) -> Iterator[BatchResult]:
        """As `read`, one by one. None follows a fatal one."""
        spec, timeouts = self.spec, [readers.sample_timeout for readers in self.readers]
        with Watchdog(task.request, timeouts) as watchdog:
            watchdog.bad_rows, watchdog.collates = task.bad_rows, not task.trial
            results = read(spec, task.request, watchdog, self.fetches)
            for _ in range(len(task.request)):
                with cancellation_deferred(watchdog.cancelled):
                    result = map_batch(spec, () if task.trial else spec.stages[0], next(results))
                    watchdog.enter(None)
                yield result
                if result.fatal:
                    return

    def pack(
        self, results: Iterable[BatchResult], allowance: float = math.inf, peak_bytes: int = 0
    ) -> Packed:
        """As many results as fit the allowance, and at least one."""
        pickles, arrays, nbytes = list[bytes](), list[np.ndarray](), 0
        pickler = _sending_tensors(self.pickler)  # type: ignore[arg-type]

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < _LARGE):
                arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return small

        for result in results:
            before = len(arrays)
            try:
                pickler(file := io.BytesIO(), 5, buffer_callback=is_small).dump(result)
            except Exception as error:
                result = BatchResult(fatal=wrap_error(error, "sending a batch", skippable=False))
                pickle.dump(result, file := io.BytesIO())
            pickles.append(file.getvalue())
            nbytes += len(pickles[-1]) + sum(array.nbytes for array in arrays[before:])
            if nbytes > allowance or result.fatal:
                break
        return Packed(pickles, arrays, max(nbytes, peak_bytes))


@cache
def _sending_tensors(base: Any) -> type[pickle.Pickler]:
    """A GPU's tensor would be unpickled onto the receiver's first GPU, which it may not have."""

    class Pickler(base):
        def reducer_override(self, value: Any) -> Any:
            if is_unpicklable_tensor(value):
                return _tensor_of, (value.numpy(force=True),)
            if is_tensor(value) and value.device.type not in ("cpu", "meta"):
                return value.detach().cpu().__reduce_ex__(5)
            return super().reducer_override(value)

    return Pickler


def _tensor_of(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(np.require(array, requirements="W"))


@dataclass(frozen=True)
class Stage:
    """`map_batches` steps that have workers of their own, after the read tasks.

    Attributes:
        numbers: Those of the steps.
        needs: What each worker holds. Its `concurrency` is the number of actors, if it has any.
        most_tasks: Where it runs on tasks, the most at a time.
    """

    numbers: range
    needs: Readers
    most_tasks: int | None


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
