"""A rank's steps from a pool: submit tasks while the budget has room, and wait for the oldest.

A batch takes up room from when its task is submitted until it is handed on. Leaving the iterator
cancels every task that is left. One thread runs all of this, and it blocks only in `_wait`.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wdsray.loader.prefetch import Deliveries
from wdsray.loader.rank_plan import Delivery, RankPlan
from wdsray.loader.sizing import RequestSizer
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.workers import processes
from wdsray.workers.futures import WorkerDied
from wdsray.workers.read_pool import ReadPool
from wdsray.workers.reading import Packed, Task

_POLL_SECONDS = 0.1  # How soon a waiting thread sees that it has been stopped.


class StepsLost(Exception):
    """A worker died on the task that had the next `count` steps."""

    def __init__(self, count: int) -> None:
        self.count = count


@dataclass
class _Pending:
    """Steps on their way. An epoch's end has no request, and an error in planning has no steps."""

    steps: list[Delivery]
    request: ReadRequest | None = None
    future: Future[Packed] = field(default_factory=Future)


class FuturesQueue:
    """Call `steps` once.

    Args:
        pool: The workers, which have been started.
        sizer: Sizes the tasks, and learns from their results.
        copy: Copies a large array out of the pool's memory. None leaves read-only views.
        epochs_ahead: How many epochs after the current one may be prefetched.
    """

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        position: Position,
        pool: ReadPool,
        sizer: RequestSizer,
        copy: Callable[[np.ndarray], Any] | None,
        epochs_ahead: int,
    ) -> None:
        self._plan = RankPlan(planner, rank_spec, position, self._read_now)
        self._pool, self._sizer, self._copy = pool, sizer, copy
        self._epochs_ahead, self._horizon = epochs_ahead, position.epoch + epochs_ahead
        self._pending: deque[_Pending] = deque()
        self._unsent: tuple[list[Delivery], ReadRequest, int] | None = None
        self._used = 0.0  # The share of the budget that the pending steps take up.
        self._refill_at = 0.0  # The next task fits once no more than this is used.
        self._submitted = 0

    def steps(self, stopped: threading.Event) -> Deliveries:
        self._stopped = stopped
        try:
            while True:
                self._refill()
                if not self._pending:
                    return
                yield from self._oldest()
        finally:
            self._cancel()

    def _oldest(self) -> Deliveries:
        pending = self._pending[0]
        if pending.steps and pending.request is None:
            self._horizon = pending.steps[0].after.epoch + self._epochs_ahead
            yield self._pending.popleft().steps[0]
            return
        packed = self._wait(pending.future, len(pending.steps), self._refill)
        self._pending.popleft()
        steps, request, count = pending.steps, pending.request, len(packed.pickles)
        results, seconds, peak_bytes = packed.results(self._copy), 0.0, packed.peak_bytes
        del pending, packed  # The pool can reuse its memory as soon as the results are out of it.
        assert request is not None
        for made, step in enumerate(steps[:count], 1):
            with processes.no_fork:
                result = next(results)
            seconds += result.fetch_seconds + result.decode_seconds
            if made == count:
                results = iter(())
                self._sizer.observe(request, count, seconds, peak_bytes)
            self._used -= step.share
            self._horizon = step.after.epoch + self._epochs_ahead
            yield self._plan.fill(replace(step, nbytes=peak_bytes / count), result)
            del result
            if count == len(steps):
                self._refill()
        if count < len(steps):  # The batches have outgrown their tasks, so size them all again.
            self._cancel()
            self._plan.position = steps[count - 1].after

    def _refill(self) -> None:
        if self._pending and self._used > self._refill_at:
            return
        with processes.no_fork:
            try:
                while not self._stopped.is_set() and self._submit_next():
                    pass
            except Exception as error:  # It is raised when its turn comes.
                self._pending.append(failed := _Pending([]))
                failed.future.set_exception(error)
                self._refill_at = -np.inf

    def _submit_next(self) -> bool:
        """Plan or submit a little more, and say whether there may be room for more still."""
        if self._unsent is None:
            if self._plan.position.epoch > self._horizon:
                return False
            least = 0 if self._pending else 1  # Finished batches must not wait for a scan.
            steps, request = self._plan.advance(self._sizer.batches_to_plan(), least)
            if not steps:
                return False
            if request is None:
                self._pending.append(_Pending(steps))
                return True
            self._unsent = steps, request, 0
        if (most := self._pool.most_tasks) and len(self._unfinished()) >= most:
            return False
        steps, request, start = self._unsent
        shares, allowance = self._sizer.next_task(request, start, self._submitted)
        self._refill_at = max(1 - shares.sum(), 0) + 1e-6
        if self._used > self._refill_at:
            return False
        stop = start + len(shares)
        part, own = request.part(start, stop), zip(steps[start:stop], shares.tolist(), strict=True)
        future = self._pool.submit(Task(part, allowance))
        self._pending.append(_Pending([replace(s, share=share) for s, share in own], part, future))
        self._unsent = (steps, request, stop) if stop < len(request) else None
        self._used, self._submitted = self._used + shares.sum(), self._submitted + 1
        self._refill_at = 1.0
        return True

    def _unfinished(self) -> list[Future[Packed]]:
        return [one.future for one in self._pending if one.request and not one.future.done()]

    def _wait(self, future: Future[Packed], steps: int, meanwhile: Callable[[], None]) -> Packed:
        while not future.done():
            # Where tasks are limited, the end of any makes room for another.
            others = self._unfinished() if self._pool.most_tasks else []
            wait([future, *others], _POLL_SECONDS, FIRST_COMPLETED)
            if self._stopped.is_set():
                future.cancel()
                raise CancelledError
            if not future.done():
                meanwhile()
        try:
            return future.result()
        except WorkerDied:
            raise StepsLost(steps) from None

    def _read_now(self, request: ReadRequest) -> Iterator[BatchResult]:
        return self._wait(self._pool.submit(Task(request)), 1, lambda: None).results()

    def _cancel(self) -> None:
        while self._pending:
            self._pending.pop().future.cancel()
        self._unsent, self._used = None, 0.0
