"""Ray Data executions that run beside the user's code: quiet, and possible to cancel."""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ray
import ray.data

NAME = "wdsray"
_STOP_SECONDS = 10
_SPARE_IDS: list[str] = []


class Cancelled(Exception):
    """Raised in a `Background` thread whose execution is no longer wanted."""


class Background(threading.Thread):
    """A running thread. Setting `cancelled` ends its executions, and their tasks, at once."""

    def __init__(self, cancelled: threading.Event, target: Callable[..., None], *args: Any) -> None:
        super().__init__(target=target, args=args, name=NAME, daemon=True)
        self.cancelled = cancelled
        self.start()


def give_way() -> None:
    """Keep this thread from taking the core of the thread that wakes it. Its share stays."""
    with suppress(OSError, AttributeError):  # Only Linux has this.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Canceller:
    """An execution callback: the only way in to an executor that is waiting for its tasks."""

    def __init__(self) -> None:
        self._cancelled = getattr(threading.current_thread(), "cancelled", threading.Event())

    def on_execution_step(self, executor: object) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def __getattr__(self, hook: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


@contextmanager
def running(data: ray.data.Dataset) -> Iterator[None]:
    """Run a dataset inside this, in a `Background` thread. Other datasets stay as they are."""
    _silence_our_threads()
    context = data.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.memory_usage_poll_interval_s = None
    context.issue_detectors_config.detectors = []
    context.custom_execution_callback_classes = [
        *context.custom_execution_callback_classes,
        _Canceller,
    ]
    # Ray keeps a log file and a megabyte of metrics for each id, for as long as the cluster lives.
    # So an execution takes over the id of one that has ended.
    try:
        name = _SPARE_IDS.pop()
    except IndexError:
        name = f"{NAME}_{uuid.uuid4().hex[:12]}"
    data.get_dataset_id = lambda: name
    try:
        yield
    finally:
        _SPARE_IDS.append(name)


def _is_ours() -> bool:
    return NAME in threading.current_thread().name  # An executor's thread has its dataset's name.


@cache
def _silence_our_threads() -> None:
    """Ray Data announces each execution. Its log files keep that, and errors are raised anyway."""
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.addFilter(lambda record: not _is_ours())


def join(threads: Iterable[threading.Thread]) -> None:
    """Wait a while for cancelled threads, unless garbage collection has called from one of them."""
    deadline = time.monotonic() + _STOP_SECONDS
    for thread in () if _is_ours() else threads:
        thread.join(max(deadline - time.monotonic(), 0))
