"""Looks after a worker's process while one of our tasks runs in it."""

from __future__ import annotations

import ctypes
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Self

from wdsray.errors import warn
from wdsray.reader.batch import Monitor
from wdsray.reader.request import ReadRequest

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WARNING_SECONDS = 60
_CANCEL_SECONDS = 60  # Long enough for any import.
_TICK_SECONDS = 0.25


@cache
def keep_freed_memory() -> None:
    """By default glibc hands each freed image or batch back, and the next faults it in again."""
    with suppress(OSError, AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


@contextmanager
def cancellation_deferred(cancelled: threading.Event) -> Iterator[None]:
    """If Ray cancels the task inside this, set `cancelled`, and raise only at the end.

    Ray cancels with a KeyboardInterrupt. In the middle of an import or under a lock, that would
    leave the worker broken for every later task, whoever sends it.
    """
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        yield
        return
    handler = signal.signal(signal.SIGINT, lambda *_: cancelled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if cancelled.is_set():
        raise KeyboardInterrupt


class Watchdog(Monitor):
    """Warns of a slow sample, and ends the process when one has taken longer than its timeout.

    Use it as a context manager around the reading. A cancelled task stops at its next sample.

    Args:
        request: What is being read.
        timeouts: For each source, the seconds that a sample may take.
    """

    def __init__(self, request: ReadRequest, timeouts: Sequence[float | None]) -> None:
        self._request, self._timeouts = request, timeouts
        self.cancelled, self._ended = threading.Event(), threading.Event()
        self._place: tuple[int | None, int | None] = None, None

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._watch, name="wdsray-watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if any(self._timeouts):
            self._thread.join()
            faulthandler.cancel_dump_traceback_later()

    def enter(self, batch: int | None, row: int | None = None) -> None:
        self._place = batch, row
        if self.cancelled.is_set():
            raise KeyboardInterrupt
        if not any(self._timeouts):
            return
        if batch is None or (limit := self._limit(batch, row)) == math.inf:
            faulthandler.cancel_dump_traceback_later()
        else:  # C code that never releases the GIL would stop our thread, but not this timer.
            faulthandler.dump_traceback_later(limit + 8 * _TICK_SECONDS, exit=True)

    def _limit(self, batch: int, row: int | None) -> float:
        start, stop = self._request.bounds[batch : batch + 2] if row is None else (row, row + 1)
        leaves = self._request.samples["leaf"][start:stop].to_pylist()
        return sum(self._timeouts[leaf] or math.inf for leaf in leaves)

    def _watch(self) -> None:
        place, since, warned = self._place, time.monotonic(), False
        while not self._ended.wait(_TICK_SECONDS):
            if place is not self._place:
                place, since, warned = self._place, time.monotonic(), False
            waited, (batch, row) = time.monotonic() - since, place
            if self.cancelled.is_set() and waited > _CANCEL_SECONDS:
                os._exit(1)
            if batch is None or waited < _TICK_SECONDS:
                continue
            limit = self._limit(batch, row)
            if not warned and waited > min(_WARNING_SECONDS, limit / 2):
                warned = True
                warn(
                    f"{self._request.describe(batch, row)} has been in the reader for "
                    f"{waited:.0f} s. To give up on such samples, pass "
                    "read(readers=wdsray.Readers(sample_timeout=...))"
                )
            if waited > limit:
                os._exit(1)
