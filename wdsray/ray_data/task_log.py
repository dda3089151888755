"""The one actor that a Dataset's tasks talk to, for what rows cannot carry.

Ray Data runs a task again for ever when its worker dies, and does not tell the task. So each task
signs in here. And a loader needs each batch's errors and timings even if no row of it arrives.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import ray

from wdsray.errors import WdsrayError
from wdsray.workers.ray_core import session


class TaskLog:
    def __init__(self) -> None:
        self._attempts = Counter[str]()
        self._accounts: dict[str, list[bytes]] = {}

    def begin(self, task: str) -> int:
        self._attempts[task] += 1
        return self._attempts[task]

    def end(self, task: str) -> None:
        self._attempts.pop(task, None)

    def open(self, trip: str) -> None:
        self._accounts[trip] = []

    def post(self, trip: str, accounts: bytes) -> None:
        if trip in self._accounts:
            self._accounts[trip].append(accounts)

    def take(self, trip: str) -> list[bytes]:
        accounts, self._accounts[trip] = self._accounts[trip], []
        return accounts

    def close(self, trip: str) -> None:
        del self._accounts[trip]


def task_log() -> Any:
    """This process's actor, on its node. It ends with the process or its Ray."""
    session.connect()
    return _started(session.current())


@lru_cache(1)
def _started(connection: object) -> Any:
    place = {"label_selector": session.this_node(), "scheduling_strategy": "DEFAULT"}
    return ray.remote(TaskLog).options(num_cpus=0, **place).remote()


@contextmanager
def attempt(log: Any, most: int, where: str) -> Iterator[int]:
    """Around a task's work. It gives the attempt's number, from 1, and raises after `most`."""
    task = ray.get_runtime_context().get_task_id()
    try:
        if (number := log.begin.remote(task).future().result()) > most:
            raise WdsrayError(
                f"Workers keep dying {where}.\nFix: see Ray's logs, or run the batches with "
                "loader(local=True). If memory ran out, make them smaller"
            )
        yield number
    finally:
        log.end.remote(task)
