"""A loader's one execution, as its rank sees it."""

from __future__ import annotations

import threading
import uuid
from concurrent import futures
from typing import Any

import pyarrow as pa
import ray
from ray import cloudpickle

from wdsray.errors import WdsrayError
from wdsray.ray_data import session
from wdsray.ray_data.coordinator import Coordinator
from wdsray.ray_data.dispatcher import Dispatcher
from wdsray.ray_data.errors import unwrap
from wdsray.ray_data.remote import RemoteReader, Stage
from wdsray.ray_data.shared import Shared
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers


class Execution:
    """Takes requests, and gives a block for each. Safe between threads.

    Its threads wait on futures and never inside Ray, so the program may shut Ray down at any time.
    """

    def __init__(self, spec: bytes, readers: Readers, stages: tuple[Stage, ...]) -> None:
        self._coordinator, self._dispatcher = map(session.actor, (Coordinator, Dispatcher))
        self._name = uuid.uuid4().hex
        self._session, self._closed = session.current(), False
        self._granted, self._taken, self._lock = 0, set[int](), threading.Lock()
        self.reader = RemoteReader(Shared.put(spec), self._dispatcher, readers, stages)
        self._opened = self._call(self._coordinator.open, self.reader).future()

    @property
    def is_open(self) -> bool:
        return not self._closed and session.current() == self._session

    def grant(self, request: ReadRequest, allowance: float) -> int:
        """Have the request read, and return its number.

        Once the task's batches take more than `allowance` bytes, it leaves the rest unmade.
        """
        pickled = cloudpickle.dumps((request, allowance))
        with self._lock:
            taken, self._taken = self._taken, set()
            self._call(self._dispatcher.grant, self._granted, pickled, taken)
            self._granted += 1
            return self._granted - 1

    def take(self, number: int, stopped: threading.Event) -> pa.Table | None:
        """Wait for a request's block. None if it was withdrawn, or once `stopped` is set."""
        self._wait(self._opened, stopped)
        found = self._wait(self._call(self._coordinator.take, number).future(), stopped)
        if isinstance(found, BaseException):
            raise unwrap(found)
        block = self._wait(found[0].future(), stopped) if found else None
        with self._lock:
            self._taken.add(number)
        return block

    def withdraw(self, *, close: bool = False) -> None:
        """Take back every request so far."""
        if self.is_open:
            for actor in (self._dispatcher, self._coordinator):
                self._call(actor.withdraw, self._granted, close)

    def close(self) -> None:
        self.withdraw(close=True)
        self._closed = True

    def _call(self, method: Any, *args: Any) -> ray.ObjectRef:
        self.check()  # Any call to Ray after its shutdown would start a new one.
        return method.remote(self._name, *args)

    def check(self) -> None:
        if not self.is_open:
            raise WdsrayError("The loader was closed, or Ray shut down, in mid-loop.")

    def _wait(self, future: futures.Future[Any], stopped: threading.Event) -> Any:
        while not futures.wait([future], timeout=0.2).done:
            if stopped.is_set():
                return None
            self.check()
        return future.result()
