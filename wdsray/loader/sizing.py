"""Sizes requests, and the prefetching, from the index and from what batches have cost so far.

None of this changes a batch. It trades the workers' overhead against latency and memory.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from wdsray.common import arrow
from wdsray.common.arrays import Floats
from wdsray.reader.request import ReadRequest
from wdsray.workers.read_pool import ReadPool

_FIRST_SECONDS = 0.1  # A trainer that runs dry waits as long as a task takes, so those start short.
_BLOCK_BYTES = 64 << 20  # Well under what a worker keeps of its freed memory.
# Ray gives a contested CPU to the ranks in a fixed order, so one is served only once those before
# it have stopped prefetching. Where ranks outnumber CPUs, all their prefetching fits in this time.
_ROUND_SECONDS = 4.0
_BYTES_A_SECOND = 200e6  # Batches that are made faster count as this slow, or they would pile up.
_FIRST_REQUESTS = 4  # Submitted before anyone knows how large a batch becomes.
_PLANNED_SAMPLES = 1 << 17
_LOOK_SECONDS = 20  # A thousand ranks must not all keep asking for the list of nodes.
_MEMORY = 32  # Batches; the weight of older ones in the averages fades.


class TaskSize(NamedTuple):
    """How many batches to ask for.

    Attributes:
        shares: For each of them, the share of the prefetching that it is expected to take up.
        allowance: The bytes above which the expectation has proved wrong.
    """

    shares: Floats
    allowance: float


class _Cost(NamedTuple):
    """Of an average batch."""

    samples: float
    stored_bytes: float
    seconds: float
    nbytes: float


class RequestSizer:
    """What one loader's batches have cost, and so how many to put in each task."""

    def __init__(self, pool: ReadPool, prefetch_bytes: int | None) -> None:
        self._pool, self._budget = pool, prefetch_bytes or pool.budget()
        self._readers_differ = any(one != pool.readers[0] for one in pool.readers)
        # Until a batch is measured, only one request at a time is sure to keep a budget.
        self._first = 1 if prefetch_bytes else _FIRST_REQUESTS
        self._cost: _Cost | None = None
        self._observed = 0
        self.cpus, self._looked = 1.0, -math.inf

    def observe(self, request: ReadRequest, batches: int, seconds: float, nbytes: int) -> None:
        """Note what the first `batches` of a request have cost."""
        totals = request.bounds[batches], request.nbytes[:batches].sum(), seconds, nbytes
        cost = np.maximum(np.array(totals) / batches, 1e-5)
        # The first batch of all pays for imports, so the next one replaces it.
        weight = min(batches / max(min(self._observed + batches - 1, _MEMORY), 1), 1)
        self._observed += batches
        self._cost = _Cost(*(weight * cost + (1 - weight) * np.array(self._cost or cost)))

    def batches_to_plan(self) -> int:
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self.cpus, self._looked = self._pool.cpus(), time.monotonic()
        if not (cost := self._cost):
            return _FIRST_REQUESTS
        return math.ceil(min(self._seconds_ahead / cost.seconds, _PLANNED_SAMPLES / cost.samples))

    def next_task(self, request: ReadRequest, start: int, submitted: int) -> TaskSize:
        """The next task's part of a request, after `submitted` others since the last jump."""
        stored, slots = request.nbytes[start:], math.ceil(self.cpus)
        if not (cost := self._cost):
            share = max(stored[0] / self._budget, 1 / min(slots + 1, self._first))
            return TaskSize(np.array([share]), math.inf)
        scale = np.maximum(request.sizes[start:] / cost.samples, stored / cost.stored_bytes)
        nbytes = scale * cost.nbytes
        seconds = np.maximum(scale * cost.seconds, nbytes / _BYTES_A_SECOND)
        longest = min(
            _FIRST_SECONDS * (1 + submitted / slots),
            self._pool.task_seconds,
            self._seconds_ahead / 2,
        )
        largest = min(_BLOCK_BYTES, self._budget / (2 * slots + 1))
        # Even parts, so that no task is a stub, and enough of them for every CPU.
        parts = np.cumsum(np.maximum(seconds / longest, nbytes / largest))
        count = max(int(np.searchsorted(parts, parts[-1] / math.ceil(parts[-1]) + 1e-9)), 1)
        count = min(count, math.ceil(len(request) / slots))
        if self._readers_differ:
            count = self._with_the_same_readers(request, start, count)
        # However slow a batch is, every CPU may have one, and one more may wait.
        time_shares = np.minimum(seconds[:count] / self._seconds_ahead, 1 / (slots + 1))
        shares = np.maximum(nbytes[:count] / self._budget, time_shares)
        return TaskSize(shares, 2 * self._budget * shares.sum())

    def _with_the_same_readers(self, request: ReadRequest, start: int, count: int) -> int:
        """How many of these batches in a row can be read by one kind of task."""
        leaves = arrow.numbers(request.samples["leaf"])[request.bounds[start : start + count]]
        readers = [self._pool.readers[leaf] for leaf in leaves.tolist()]
        return next((n for n, one in enumerate(readers) if one != readers[0]), count)

    @property
    def _seconds_ahead(self) -> float:
        """The work that may be prefetched."""
        return self.cpus * (self._pool.ahead_seconds if self.cpus >= 1 else _ROUND_SECONDS)
