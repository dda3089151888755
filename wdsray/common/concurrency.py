"""Runs blocking calls side by side. No thread outlives the call that started it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

THREADS = 16  # Requests in flight for one call.

# A worker thread stops retrying once its caller sets this event.
cancellation = ContextVar[threading.Event]("cancellation")


def concurrently(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map` on threads. The first error, or Ctrl-C, cancels the other calls and is raised."""
    if len(items) < 2:
        return list(map(function, items))
    cancelled = cancellation.get(threading.Event())
    pool = ThreadPoolExecutor(THREADS, "wdsray-storage", cancellation.set, (cancelled,))
    try:
        futures = [pool.submit(function, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    except BaseException:
        cancelled.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
