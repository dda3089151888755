"""Looks after a Ray worker's process while one of our tasks runs in it."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def value_of(ref: Any) -> Any:
    """`ray.get` for a task. That would free the task's CPU, and Ray would start more workers."""
    return ref.future().result()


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
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, lambda *_: cancelled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if cancelled.is_set():
        raise KeyboardInterrupt
