"""The actor that read tasks talk to. It holds the granted requests, and the log of crashes.

It is apart from the coordinator because Ray counts a task's depth from the last call to the process
that submits it. Calls from tasks would deepen the next tasks without end, and each depth is a
scheduling class that Ray keeps.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from wdsray.ray_data.crashes import Attempts, CrashLog, Place


class _Claim(NamedTuple):
    number: int
    request: bytes
    task: str


@dataclass
class _Queue:
    """One loader's requests, by their numbers.

    Attributes:
        tickets: How many there are. Each grant adds one, and each starts a task.
        waiting: The requests that no task has claimed.
        claims: For each ticket, what its task has claimed. Ray may run that task again.
        withdrawn: Requests below this number are no longer wanted.
    """

    tickets: int = 0
    waiting: dict[int, bytes] = field(default_factory=dict)
    claims: dict[int, _Claim] = field(default_factory=dict)
    withdrawn: int = 0
    closed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Dispatcher:
    """Each call costs about a millisecond at either end, so a healthy request makes only three."""

    def __init__(self) -> None:
        self._queues = defaultdict[str, _Queue](_Queue)
        self._crashes = CrashLog()

    # For the rank.

    async def grant(self, name: str, number: int, request: bytes, taken: set[int]) -> None:
        """`taken` has the requests whose blocks the rank has got since its last grant."""
        queue = self._queues[name]
        self._forget(queue, lambda claimed: claimed in taken)
        if number >= queue.withdrawn:
            queue.waiting[number] = request
            queue.tickets += 1
            queue.changed.set()

    async def withdraw(self, name: str, before: int, close: bool) -> None:
        queue = self._queues[name]
        queue.withdrawn, queue.closed = before, queue.closed or close
        queue.waiting = {n: request for n, request in queue.waiting.items() if n >= before}
        self._forget(queue, lambda claimed: claimed < before)
        queue.changed.set()

    def _forget(self, queue: _Queue, is_done: Callable[[int], bool]) -> None:
        for ticket, claim in list(queue.claims.items()):
            if is_done(claim.number):
                self._crashes.end(queue.claims.pop(ticket).task)

    # For the tasks.

    async def tickets(self, name: str, beyond: int) -> int | None:
        """How many tickets there are, once there are more than `beyond`. None if closed."""
        queue = self._queues[name]
        while queue.tickets <= beyond and not queue.closed:
            queue.changed.clear()
            await queue.changed.wait()
        return None if queue.closed else queue.tickets

    async def claim(self, name: str, ticket: int, task: str) -> tuple[int, bytes, Attempts] | None:
        """The oldest request that waits, and the same one for a retry. The task has then begun."""
        queue = self._queues[name]
        if ticket not in queue.claims and queue.waiting:
            oldest = min(queue.waiting)
            queue.claims[ticket] = _Claim(oldest, queue.waiting.pop(oldest), task)
        if claim := queue.claims.get(ticket):
            return claim.number, claim.request, self._crashes.begin(claim.task)
        return None

    async def begin(self, task: str) -> Attempts:
        return self._crashes.begin(task)

    async def enter(self, task: str, place: Place, timed_out: bool = False) -> None:
        self._crashes.enter(task, place, timed_out)

    async def end(self, task: str) -> None:
        self._crashes.end(task)
