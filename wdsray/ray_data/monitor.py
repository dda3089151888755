"""Watches the reader inside a Ray task, for samples that crash, hang or are no longer wanted."""

from __future__ import annotations

import faulthandler
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import ray

from wdsray.errors import SampleError, WdsrayError, warn
from wdsray.ray_data.crashes import NOWHERE, Attempts, Place
from wdsray.ray_data.worker import value_of
from wdsray.reader.batch import Monitor

_WARNING_SECONDS = 60
_CANCEL_SECONDS = 60  # Long enough for any import.
_FEW_SAMPLES = 512  # A report takes about a millisecond, so a retry traces these few one by one.
_TICK_SECONDS = 0.5


class TaskMonitor(Monitor):
    """Use it as a context manager around all of a task's work.

    Args:
        dispatcher: The actor that keeps the `CrashLog`.
        sizes: The size of each batch.
        describe: Names a place for the user.
        timeout: The seconds that a sample may take.
        attempts: The task's, if the dispatcher has begun it already, and will end it.
    """

    def __init__(
        self,
        dispatcher: Any,
        sizes: list[int],
        describe: Callable[[Place], str],
        timeout: float | None = None,
        attempts: Attempts | None = None,
    ) -> None:
        self._dispatcher, self._sizes, self._describe = dispatcher, sizes, describe
        self._timeout, self._task = timeout, ray.get_runtime_context().get_task_id()
        self.cancelled, self._ended = threading.Event(), threading.Event()
        self._place = self._reported = NOWHERE
        self._ends_itself = attempts is None
        self._attempts = attempts or value_of(dispatcher.begin.remote(self._task))
        self._retried = bool(self._attempts.deaths)
        few = sum(sizes) <= _FEW_SAMPLES
        self._traced = range(len(sizes)) if few else self._attempts.suspect_batches
        self.fuse = not self._retried
        self.bad_rows = {row: self._bad(slow) for row, slow in self._attempts.bad_rows.items()}

    def __enter__(self) -> Self:
        if self._attempts.is_hopeless(None):
            raise WdsrayError(
                "A read task's worker keeps dying outside any sample, as while it loads your "
                "functions or fetches.\nFix: see Ray's logs. If memory ran out, make batches "
                "smaller or pass read(readers=wdsray.Readers(memory=...))"
            )
        threading.Thread(target=self._watch, name="wdsray-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._ends_itself:
            self._dispatcher.end.remote(self._task)

    def enter(self, batch: int | None, row: int | None = None) -> None:
        self._place = batch, row
        if self.cancelled.is_set():
            raise KeyboardInterrupt
        if self._retried:
            self._report(batch, row if batch in self._traced else None)

    def _report(self, batch: int | None, row: int | None) -> None:
        if batch is not None and self._attempts.is_hopeless(batch):
            raise WdsrayError(
                f"Workers keep dying, or timing out, on {self._describe((batch, None))}, in "
                "collate or map_batches.\nFix: run it with loader(local=True) to see why. If "
                "memory ran out, make batches smaller"
            )
        if (batch, row) != self._reported:
            self._reported = batch, row
            value_of(self._dispatcher.enter.remote(self._task, self._reported))

    def _bad(self, timed_out: bool) -> SampleError:
        fix = "pass on_error='warn' to read() to skip such samples, or look at it with get(key)"
        if timed_out:
            return SampleError(f"it took longer than sample_timeout={self._timeout:g} s", fix)
        late = ", or took longer than sample_timeout" if self._timeout else ""
        return SampleError(f"it killed its worker twice: a crash, an exit or no memory{late}", fix)

    def _watch(self) -> None:
        place, since, warned = self._place, time.monotonic(), False
        while not self._ended.wait(_TICK_SECONDS):
            if place is not self._place:
                place, since, warned = self._place, time.monotonic(), False
            waited, (batch, row) = time.monotonic() - since, place
            if self.cancelled.is_set() and waited > _CANCEL_SECONDS:
                os._exit(1)
            if batch is None:
                self._arm(None)
                continue
            limit = self._timeout and self._timeout * (self._sizes[batch] if row is None else 1)
            self._arm(limit)
            if not warned and waited > min(_WARNING_SECONDS, (limit or math.inf) / 2):
                warned = True
                warn(
                    f"{self._describe(place)} has been in the reader for {waited:.0f} s. To give "
                    "up on such samples, pass read(readers=wdsray.Readers(sample_timeout=...))"
                )
            if limit and waited > limit:
                value_of(self._dispatcher.enter.remote(self._task, place, timed_out=True))
                os._exit(1)
        self._arm(None)

    def _arm(self, limit: float | None) -> None:
        """C code that never releases the GIL stops the watchdog too, but not this timer."""
        if limit:
            faulthandler.dump_traceback_later(limit + 4 * _TICK_SECONDS, exit=True)
        elif self._timeout:
            faulthandler.cancel_dump_traceback_later()
