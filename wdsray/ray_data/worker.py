"""Gets a Ray worker process ready for one of our tasks."""

from __future__ import annotations

import ctypes
import logging
import signal
from contextlib import suppress
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_worker() -> None:
    _keep_freed_memory()
    _release_logging()
    _allow_cancelling()


@cache
def _keep_freed_memory() -> None:
    """By default glibc hands each freed image or batch back, and the next faults it in again."""
    with suppress(OSError, AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _release_logging() -> None:
    """Give up `logging`'s lock, if an earlier task in this thread was cancelled while holding it.

    Ray cancels with a KeyboardInterrupt, which can fall between the lock and its `try`. The lock is
    reentrant, so this thread goes on; but a fetching thread that logs would wait for ever.
    """
    with suppress(RuntimeError, AttributeError):  # Raised once this thread does not hold it.
        while True:
            logging._lock.release()  # type: ignore[attr-defined]


def _allow_cancelling() -> None:
    """A script's `command &` ignores SIGINT, and so does its Ray, which then cancels no task."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        with suppress(ValueError):  # Not the main thread.
            signal.signal(signal.SIGINT, signal.default_int_handler)
