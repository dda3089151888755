"""The actor that hosts a process's executions, as Ray Data's own does for `streaming_split`.

The trainer's process then holds nothing of Ray Data: no scheduling under its GIL, no statistics
that grow, and no thread that could outlive `ray.shutdown()`.
"""

from __future__ import annotations

import asyncio
import logging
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

    Attributes:
        tickets: How many there are. Each grant adds one, and each starts a task.
        waiting: The requests that no task has claimed, by number.
        claims: For each ticket, the number and the request that its task has claimed.
        blocks: Those that the rank has not taken, by their request's number.
        withdrawn: Requests below this number are no longer wanted.
    """

    def __init__(self) -> None:
        self.tickets = self.withdrawn = 0
        self.waiting: dict[int, list[ray.ObjectRef]] = {}
        self.claims: dict[int, tuple[int, list[ray.ObjectRef]]] = {}
        self.blocks: dict[int, ray.ObjectRef] = {}
        self.taken: int | None = None
        self.error: BaseException | None = None
        self.changed, self.cancelled = asyncio.Event(), threading.Event()

    def notify(self) -> None:
        self.changed.set()
        self.changed.clear()

    async def deliver(self, block: ray.ObjectRef) -> None:
        """Looking at the block also brings it to the rank's node, ahead of the rank."""
        try:
            number = (await block)["request"][0].as_py()
        except Exception as error:
            return self.fail(error)
        if number >= self.withdrawn:
            self.blocks[number] = block
            self.notify()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.notify()

    def withdraw(self, before: int) -> None:
        self.withdrawn = before
        self.waiting = {n: request for n, request in self.waiting.items() if n >= before}
        self.claims = {ticket: claim for ticket, claim in self.claims.items() if claim[0] >= before}
        self.blocks = {n: block for n, block in self.blocks.items() if n >= before}
        self.notify()


class Coordinator:
    """References cross its methods inside lists, so that Ray does not fetch what they point to."""

    def __init__(self) -> None:
        self._exchanges = defaultdict[str, _Exchange](_Exchange)
        self._crashes = CrashLog()
        # Ray warns of blocking calls in an async actor, also of those in Ray Data's own threads.
        logging.getLogger("ray").setLevel(logging.ERROR)

    # For the rank.

    async def open(self, name: str, reader: Any) -> None:
        from wdsray.ray_data import background, tickets

        exchange, loop = self._exchanges[name], asyncio.get_running_loop()

        def execute() -> None:
            try:
                for block in background.blocks(tickets.dataset(name, reader)):
                    asyncio.run_coroutine_threadsafe(exchange.deliver(block), loop)
                    del block
            except BaseException as error:
                loop.call_soon_threadsafe(exchange.fail, error.with_traceback(None))

        background.ExecutionThread(execute, exchange.cancelled)

    async def grant(self, name: str, number: int, request: list[ray.ObjectRef]) -> None:
        exchange = self._exchanges[name]
        if number >= exchange.withdrawn:
            exchange.waiting[number] = request
            exchange.tickets += 1
            exchange.notify()

    async def take(self, name: str, number: int) -> list[ray.ObjectRef] | BaseException:
        exchange = self._exchanges[name]
        # Until now, a lost node could have made Ray run the last one's task again.
        exchange.claims = {t: c for t, c in exchange.claims.items() if c[0] != exchange.taken}
        while number not in exchange.blocks:
            if exchange.error or number < exchange.withdrawn:
                return exchange.error or []
            await exchange.changed.wait()
        exchange.taken = number
        return [exchange.blocks.pop(number)]

    async def withdraw(self, name: str, before: int) -> None:
        self._exchanges[name].withdraw(before)

    async def close(self, name: str, before: int) -> None:
        exchange = self._exchanges[name]
        exchange.withdraw(before)
        exchange.fail(WdsrayError("The loader was closed in mid-loop."))
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, exchange.cancelled.set)

    # For the tasks.

    async def tickets(self, name: str, beyond: int) -> int | None:
        """How many tickets there are, once there are more than `beyond`. None if closed."""
        exchange = self._exchanges[name]
        while exchange.tickets <= beyond and not exchange.error:
            await exchange.changed.wait()
        return None if exchange.error else exchange.tickets

    async def claim(self, name: str, ticket: int) -> tuple[int, list[ray.ObjectRef]]:
        """The oldest request that waits, and the same one for a retry. Or -1 and none."""
        exchange = self._exchanges[name]
        if ticket not in exchange.claims and exchange.waiting:
            oldest = min(exchange.waiting)
            exchange.claims[ticket] = oldest, exchange.waiting.pop(oldest)
        return exchange.claims.get(ticket, (-1, []))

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
