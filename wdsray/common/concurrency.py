"""Runs blocking calls side by side. No thread outlives the call that started it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar
from itertools import islice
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


def in_order(function: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """`map` with that many calls in flight. Each result is given as soon as it is next."""
    cancelled = cancellation.get(threading.Event())
    pool = ThreadPoolExecutor(ahead, "wdsray-storage", cancellation.set, (cancelled,))
    futures = (pool.submit(function, item) for item in items)
    try:
        running = deque(islice(futures, ahead))
        while running:
            result = running.popleft().result()
            running.extend(islice(futures, 1))
            yield result
    except KeyboardInterrupt:
        cancelled.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
