"""The actor that hosts a process's executions, as Ray Data's own does for `streaming_split`.

The trainer's process then holds nothing of Ray Data: no scheduling under its GIL, no statistics
that grow, and no thread that could outlive `ray.shutdown()`.
"""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from functools import lru_cache, partial
from typing import Any

import ray

from wdsray.errors import WdsrayError
from wdsray.ray_data import session
from wdsray.ray_data.crashes import Attempts, CrashLog, Place

# Tasks that are running when a loader closes may end by themselves, within this time.
_GRACE_SECONDS = 2


class _Exchange:
    """One loader's requests on their way to the tasks, and its blocks on their way back.

    Requests are numbered from 0 by their tickets. The execution keeps their order.
    """

    def __init__(self) -> None:
        self.requests: dict[int, Any] = {}
        self.blocks: dict[int, ray.ObjectRef] = {}
        self.granted = self.made = self.withdrawn = 0
        self.taken: int | None = None
        self.error: BaseException | None = None
        self.changed = asyncio.Event()
        self.cancelled = threading.Event()

    def notify(self) -> None:
        self.changed.set()
        self.changed.clear()

    def deliver(self, block: ray.ObjectRef) -> None:
        if self.made >= self.withdrawn:
            self.blocks[self.made] = block
        self.made += 1
        self.notify()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.notify()

    def withdraw(self, before: int) -> None:
        self.withdrawn = before
        for held in (self.requests, self.blocks):
            for ticket in [ticket for ticket in held if ticket < before]:
                del held[ticket]
        self.notify()


class Coordinator:
    """References cross its methods inside lists, so that Ray does not fetch what they point to."""

    def __init__(self) -> None:
        self._exchanges = defaultdict[str, _Exchange](_Exchange)
        self._crashes = CrashLog()

    # For the rank.

    async def open(self, name: str, reader: Any) -> None:
        from wdsray.ray_data import background, tickets

        exchange, soon = self._exchanges[name], asyncio.get_running_loop().call_soon_threadsafe

        def execute() -> None:
            try:
                for block in background.blocks(tickets.dataset(name, reader)):
                    soon(exchange.deliver, block)
                    del block
            except BaseException as error:
                soon(exchange.fail, error)

        background.ExecutionThread(execute, exchange.cancelled)

    async def grant(self, name: str, ticket: int, request: list[ray.ObjectRef]) -> None:
        exchange = self._exchanges[name]
        if ticket >= exchange.withdrawn:
            exchange.requests[ticket] = request
        while exchange.granted in exchange.requests or exchange.granted < exchange.withdrawn:
            exchange.granted += 1
        exchange.notify()

    async def take(self, name: str, ticket: int) -> list[ray.ObjectRef] | BaseException:
        exchange = self._exchanges[name]
        # Until now, a lost node could have made Ray run the last one's task again.
        exchange.requests.pop(exchange.taken, None)  # type: ignore[arg-type]
        while ticket not in exchange.blocks:
            if exchange.error or ticket < exchange.withdrawn:
                return exchange.error or []
            await exchange.changed.wait()
        exchange.taken = ticket
        return [exchange.blocks.pop(ticket)]

    async def withdraw(self, name: str, before: int) -> None:
        self._exchanges[name].withdraw(before)

    async def close(self, name: str, before: int) -> None:
        exchange = self._exchanges[name]
        exchange.withdraw(before)
        exchange.fail(WdsrayError("The loader was closed in mid-loop."))
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, exchange.cancelled.set)

    # For the tasks.

    async def granted(self, name: str, beyond: int) -> int | None:
        """How many tickets there are, once there are more than `beyond`. None if closed."""
        exchange = self._exchanges[name]
        while exchange.granted <= beyond and not exchange.error:
            await exchange.changed.wait()
        return None if exchange.error else exchange.granted

    async def request(self, name: str, ticket: int) -> list[ray.ObjectRef]:
        """The list is empty if the request was withdrawn."""
        return self._exchanges[name].requests.get(ticket, [])

    async def begin(self, task: str) -> Attempts:
        return self._crashes.begin(task)

    async def enter(self, task: str, place: Place, timed_out: bool = False) -> None:
        self._crashes.enter(task, place, timed_out)

    async def end(self, task: str) -> None:
        self._crashes.end(task)


def coordinator() -> Any:
    """This process's coordinator, on its node. It ends with the process, or with its Ray."""
    session.connect()
    return _started(session.current())


@lru_cache(1)
def _started(connection: object) -> Any:
    start = partial(ray.remote(Coordinator).options, num_cpus=0, max_concurrency=100_000)
    return start(label_selector=session.this_node(), scheduling_strategy="DEFAULT").remote()
