"""Keeps a rank's batches coming from one position on, within a budget.

One thread plans, and grants requests while there is room. Another takes their blocks in order,
and makes the batches ready. A batch takes up room until the trainer has it.
"""

from __future__ import annotations

import atexit
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from wdsray.errors import WdsrayError
from wdsray.loader.recycler import Recycler
from wdsray.loader.sizing import RequestSizer
from wdsray.loader.steps import Delivery, RankPlan
from wdsray.loader.tensors import Converter
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.ray_data import rows
from wdsray.ray_data.cluster import Watch
from wdsray.ray_data.execution import Execution
from wdsray.reader.collate import collate, pad
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult

_READY = 2  # Batches that wait in the trainer's own memory, or on its device.
_EXIT_SECONDS = 5


class _Stopped(Exception):
    """Ends a thread of a prefetcher that was stopped."""


class _Pending(NamedTuple):
    """Steps on their way. An epoch's end has no request."""

    steps: list[Delivery]
    request: ReadRequest | None = None
    number: int = 0


class Prefetcher:
    """Gives the steps in order. An error comes at its own place in that order."""

    def __init__(
        self,
        execution: Execution,
        position: Position,
        planner: Planner,
        rank_spec: RankSpec,
        converter: Converter,
        sizer: RequestSizer,
    ) -> None:
        self._execution, self._converter, self._sizer = execution, converter, sizer
        self._plan = RankPlan(planner, rank_spec, position, self._read_now)
        # Pinning copies every array that it can see, and it sees all in our own batches.
        spec = planner.spec
        plain = not spec.batch_maps and all(
            s.recipe.collate in (collate, pad) for s in spec.sources
        )
        self._copy = None if converter.pins and plain else Recycler().copy
        self._horizon = position.epoch
        self._shares: deque[float] = deque()  # Of the budget, for each step not yet given.
        self._used = 0.0
        self._pending: deque[_Pending | BaseException] = deque()
        self._ready: deque[Delivery | BaseException | None] = deque()
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._process = os.getpid()
        self._threads = [
            threading.Thread(None, self._run, "wdsray-prefetch", job, daemon=True)
            for job in ((self._grant, self._pending), (self._stage, self._ready))
        ]
        for thread in self._threads:
            thread.start()
        _PREFETCHERS.add(self)

    def get(self, horizon: int) -> Delivery | None:
        """The next step, or None if batches have proved so large that the rest must be asked anew.

        Raises WdsrayError rather than wait for tasks that can never run.
        """
        reader, watch = self._execution.reader, None
        while True:
            with self._changed:
                self._horizon = horizon
                self._changed.notify_all()
                if self._changed.wait_for(lambda: self._ready, timeout=1):
                    if isinstance(step := self._ready.popleft(), BaseException):
                        raise step
                    self._used -= self._shares.popleft()
                    self._changed.notify_all()
                    return step
            if self._stopped.is_set():
                raise WdsrayError("The loader was closed in mid-loop.")
            self._execution.check()
            watch = watch or Watch(reader.readers, [stage.needs for stage in reader.stages])
            watch.check()

    def stop(self) -> None:
        if os.getpid() != self._process:
            return  # A forked child has no threads to stop, and may have copied a held lock.
        with self._changed:
            self._stopped.set()
            self._ready.clear()
            self._changed.notify_all()
            self._execution.withdraw()

    def join(self) -> None:
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)

    def _run(self, work: Callable[[], None], errors: deque[BaseException]) -> None:
        with suppress(OSError, AttributeError):  # Only Linux has this.
            # Do not take the core of the trainer that wakes this thread. Its share stays.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            work()
        except _Stopped:
            pass
        except BaseException as error:
            with self._changed:
                errors.append(error)
                self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        """The caller holds the lock."""
        self._changed.wait_for(lambda: self._stopped.is_set() or condition())
        if self._stopped.is_set():
            raise _Stopped

    def _grant(self) -> None:
        granted = 0
        while True:
            with self._changed:
                self._wait_for(lambda: self._plan.position.epoch <= self._horizon)
            self._execution.check()
            steps, request = self._plan.advance(self._sizer.batches_to_plan())
            if request is None:
                with self._changed:
                    self._add(_Pending(steps), [0])
            start = 0
            while request is not None and start < len(request):
                start += self._grant_part(steps, request, start, granted)
                granted += 1

    def _grant_part(
        self, steps: list[Delivery], request: ReadRequest, start: int, granted: int
    ) -> int:
        """Wait for room, and return how many batches were granted."""
        while True:
            shares, allowance = self._sizer.grant(request, start, granted)
            most = max(1 - shares.sum(), 0) + 1e-6
            if self._used <= most:
                break
            with self._changed:  # Meanwhile the costs may change, so size the part again.
                self._wait_for(lambda most=most: self._used <= most)  # type: ignore[misc]
        stop = start + len(shares)
        part = request.part(start, stop)
        with self._changed:
            self._wait_for(lambda: True)
            number = self._execution.grant(part, allowance)
            self._add(_Pending(steps[start:stop], part, number), shares.tolist())
        return len(shares)

    def _add(self, pending: _Pending, shares: list[float]) -> None:
        self._pending.append(pending)
        self._shares.extend(shares)
        self._used += sum(shares)
        self._changed.notify_all()

    def _stage(self) -> None:
        while True:
            with self._changed:
                self._wait_for(lambda: self._pending)
                pending = self._pending.popleft()
            if isinstance(pending, BaseException):
                raise pending
            if self._stage_all(pending) < len(pending.steps):
                return self._put(None)

    def _stage_all(self, pending: _Pending) -> int:
        """Returns how many of the steps there were batches for. The block is free afterwards."""
        steps, request, number = pending
        if request is None:
            self._put(steps[0])
            return 1
        block = self._execution.take(number, self._stopped)
        if block is None or not (count := rows.count(block)):
            return 0
        results, seconds = rows.unpack(block, self._copy), 0.0
        for made, (step, result) in enumerate(zip(steps, results, strict=False), 1):
            seconds += result.fetch_seconds + result.decode_seconds
            step = self._plan.fill(step, result)
            if made == count:
                self._sizer.observe(request, count, seconds, block["peak_bytes"][0].as_py())
            if step.result:
                step.result.batch = self._converter.prepare(step.result.batch)
            self._put(step)
        return count

    def _put(self, step: Delivery | None) -> None:
        with self._changed:
            self._wait_for(lambda: len(self._ready) < _READY)
            self._ready.append(step)
            self._changed.notify_all()

    def _read_now(self, request: ReadRequest) -> Iterator[BatchResult]:
        block = self._execution.take(self._execution.grant(request, math.inf), self._stopped)
        if block is None:
            raise _Stopped
        return rows.unpack(block)


_PREFETCHERS = weakref.WeakSet[Prefetcher]()


@atexit.register  # Later than Ray's own handler, so that it runs first.
def _stop_all() -> None:
    """A thread that is inside Ray or Arrow when the interpreter ends would abort the process."""
    for prefetcher in list(_PREFETCHERS):
        prefetcher.stop()
        prefetcher.join()
