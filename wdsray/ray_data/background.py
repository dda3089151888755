"""Runs a Dataset in a thread of its own: quietly, and so that it can be cancelled."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter

import ray
import ray.data

from wdsray.ray_data import settings

_NAME = "wdsray"


class Cancelled(Exception):
    """Ends an execution that is no longer wanted."""


class ExecutionThread(threading.Thread):
    """A running thread. Setting `cancelled` ends the execution of the `blocks` that it reads."""

    def __init__(self, target: Callable[[], None], cancelled: threading.Event) -> None:
        super().__init__(target=target, name=_NAME, daemon=True)
        self.cancelled = cancelled
        self.start()


def blocks(data: ray.data.Dataset) -> Iterator[ray.ObjectRef]:
    """Each block. Call it in an `ExecutionThread`."""
    _silence_our_threads()
    callbacks = [*getattr(data.context, settings.CALLBACKS), _Canceller]
    settings.apply(data.context, {**settings.BACKGROUND, settings.CALLBACKS: callbacks})
    data.set_name(_NAME)
    for refs in map(attrgetter("block_refs"), data.iter_internal_ref_bundles()):
        while refs:  # Hold on to no block while waiting for the next.
            yield refs.pop(0)


class _Canceller:
    """An execution callback: the only way in to an executor that is waiting for its tasks."""

    def __init__(self) -> None:
        self._cancelled = getattr(threading.current_thread(), "cancelled", threading.Event())

    def on_execution_step(self, executor: object) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def __getattr__(self, hook: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


@cache
def _silence_our_threads() -> None:
    """Ray Data announces each execution. Its log files keep that, and errors are raised anyway."""
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # An executor's thread is named after its Dataset.
            handler.addFilter(lambda record: _NAME not in (record.threadName or ""))
