"""Sizes blocks, tasks and executions from what the batches so far have cost.

None of this changes a batch. It trades Ray's overhead against latency and memory.
"""

from __future__ import annotations

import math
import time

import ray

from wdsray.ray_data import cluster
from wdsray.ray_data.execution import Task
from wdsray.reader.read import BatchResult
from wdsray.reader.request import ReadRequest
from wdsray.readers import Readers

# A task fetches this much work at a time, and no block is shorter: Ray Data collects blocks ten
# times a second, and a task with two uncollected ones stalls.
_STRIDE_SECONDS = 0.2
# Each task and each block costs Ray several milliseconds of CPU, in four processes. So a task
# gives one block, unless that would be too large. A trainer that runs dry can wait this long.
_TASK_SECONDS = 0.9
_BLOCK_BYTES = 128 << 20
_EXECUTION_SECONDS = 10.0
_EXECUTION_SAMPLES = 1 << 18
# Ray gives a contested CPU to the ranks in a fixed order, so one is served only once those before
# it have stopped reading ahead. Where ranks outnumber CPUs, an execution of each fits in this time.
_ROUND_SECONDS = 4.0

_FIRST_BATCHES = 6  # Made before anyone knows how large a batch is.
_PREFETCH_BYTES = 2 << 30
_OBJECT_STORE_SHARE = 0.25
_LOOK_SECONDS = 20  # A thousand ranks must not all keep asking for the list of nodes.
_MEMORY = 32  # Batches; the weight of older ones in the averages fades.


class Pace:
    """The running costs of one loader's batches, and the sizes that follow from them."""

    def __init__(self, readers: Readers, ranks: int, prefetch_bytes: int | None) -> None:
        self._readers, self._ranks = readers, ranks
        store = ray.cluster_resources().get("object_store_memory", 0)
        share = min(_PREFETCH_BYTES, _OBJECT_STORE_SHARE * store / ranks)
        self._budget = prefetch_bytes or share
        self._seconds = self._bytes = self._samples = 0.0
        self._observed = self._planned = 0
        self.slots, self._share, self._looked = 1, 1.0, -math.inf

    @property
    def measured(self) -> bool:
        return self._observed > 0

    @property
    def concurrency(self) -> int:
        """More tasks than CPUs, so that one is always waiting when another ends."""
        return self._readers.concurrency or self.slots + math.ceil(self.slots / 2)

    def look_at_cluster(self) -> None:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self._share = max(cluster.slots(self._readers), 1) / self._ranks
            self.slots = self._readers.concurrency or math.ceil(self._share)
            self._looked = time.monotonic()

    def observe(self, outcome: BatchResult, nbytes: float) -> None:
        weight = 1 / min(self._observed + 1, _MEMORY)
        seconds = outcome.fetch_seconds + outcome.decode_seconds
        self._seconds += weight * (max(seconds, 1e-5) - self._seconds)
        self._bytes += weight * (max(nbytes, 1) - self._bytes)
        self._samples += weight * (max(sum(outcome.planned.values()), 1) - self._samples)
        self._observed += 1  # Last, since other threads divide by the averages once it is above 0.

    def batches(self) -> int:
        """How many batches the next execution makes. Two executions' worth fit the budget."""
        crowded = self._share < 1
        if not self.measured:
            return 2 if crowded else min(2 * self.concurrency, _FIRST_BATCHES)
        seconds = _ROUND_SECONDS * self._share if crowded else _EXECUTION_SECONDS * self.slots
        bounds = (
            self._budget / 2 / self._bytes,
            seconds / self._seconds,
            _EXECUTION_SAMPLES / self._samples,
        )
        return max(int(min(bounds)), 2)

    def tasks(self, work: ReadRequest) -> list[Task]:
        """Small tasks first, so that batches come steadily from the start; then larger ones."""
        if not self.measured:
            return [Task(work.part(n, n + 1), 1, 1) for n in range(len(work))]
        stride = math.ceil(_STRIDE_SECONDS / self._seconds)
        largest = min(math.ceil(_TASK_SECONDS / self._seconds), math.ceil(len(work) / self.slots))
        whole = max(min(int(_BLOCK_BYTES / self._bytes), largest), stride)
        tasks, start = list[Task](), 0
        while left := len(work) - start:
            grown = self._planned // (2 * self.slots)
            size = min(max(grown, stride), largest)
            # No short task at the end: the next execution starts while the last ones run.
            size = math.ceil(left / math.ceil(left / size))
            # A trainer is likeliest to be waiting for the first task, such as at an epoch's start.
            per_block = whole if tasks else stride
            tasks.append(Task(work.part(start, start + size), stride, per_block, self._bytes))
            start += size
            self._planned += size
        return tasks
