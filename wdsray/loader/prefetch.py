"""Makes a rank's next steps in a thread beside the trainer's.

The thread stays only a few steps ahead, and an error reaches the trainer at its own step. The
trainer blocks only in `get`, and the thread only in the steps' iterator or while it is ahead.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress

from wdsray.errors import WdsrayError
from wdsray.loader.rank_plan import Delivery
from wdsray.loader.tensors import Converter

_READY = 2  # Batches that wait in the trainer's own memory, or on its device.
_SMALL_READY, _SMALL_BYTES = 16, 4 << 20  # More may wait while they take no more than this.
_EXIT_SECONDS = 5

Deliveries = Generator[Delivery, None, None]


class Prefetcher:
    """Converts the steps of an iterator ahead of time.

    Args:
        steps: Makes the iterator, which should end soon after the event that it is given is set.
        converter: Turns each batch into what the trainer asked for.
    """

    def __init__(
        self, steps: Callable[[threading.Event], Deliveries], converter: Converter
    ) -> None:
        self._ready: deque[Delivery | BaseException] = deque()
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._process = os.getpid()
        arguments = steps(self._stopped), converter
        self._thread = threading.Thread(None, self._run, "wdsray-prefetch", arguments, daemon=True)
        self._thread.start()
        _PREFETCHERS.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread and maybe a held lock."""
        return os.getpid() != self._process

    def get(self, check: Callable[[float], object]) -> Delivery:
        """The next step. `check` is told each second how long the wait has been, and may raise."""
        waited = 0
        while not self._stopped.is_set():
            with self._changed:
                if self._changed.wait_for(lambda: self._ready, timeout=1):
                    if isinstance(step := self._ready.popleft(), BaseException):
                        raise step
                    if self._is_low():
                        self._changed.notify_all()
                    return step
            check(waited := waited + 1)
        raise WdsrayError("The loader was closed in mid-loop.")

    def stop(self) -> None:
        if not self.is_inherited:
            with self._changed:
                self._stopped.set()
                self._ready.clear()
                self._changed.notify_all()

    def join(self) -> None:
        self._thread.join(_EXIT_SECONDS)

    def _run(self, steps: Deliveries, converter: Converter) -> None:
        with suppress(OSError, AttributeError):  # Only Linux has this.
            # Do not take the core of the trainer that wakes this thread. Its share stays.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            with closing(steps):
                while self._wait_for_room() and (step := next(steps, None)):
                    if step.result:
                        step.result.batch = converter.prepare(step.result.batch)
                    self._put(step)
                    del step
        except BaseException as error:
            self._put(error)

    def _wait_for_room(self) -> bool:
        """Small batches are made in bursts, since each change of threads costs both of them."""
        with self._changed:
            ready = [step for step in self._ready if isinstance(step, Delivery)]
            if len(ready) >= _SMALL_READY or sum(step.nbytes for step in ready) > _SMALL_BYTES:
                self._changed.wait_for(lambda: self._stopped.is_set() or self._is_low())
        return not self._stopped.is_set()

    def _is_low(self) -> bool:
        shares = (step.share for step in self._ready if isinstance(step, Delivery))
        return len(self._ready) < _READY and sum(shares) < 1

    def _put(self, step: Delivery | BaseException) -> None:
        with self._changed:
            if not self._stopped.is_set():
                self._ready.append(step)
                self._changed.notify_all()


_PREFETCHERS = weakref.WeakSet[Prefetcher]()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside Ray or Arrow when the interpreter ends would abort the process."""
    for prefetcher in list(_PREFETCHERS):
        prefetcher.stop()
        prefetcher.join()
