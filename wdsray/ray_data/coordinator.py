"""The actor that hosts a process's executions, as Ray Data's own does for `streaming_split`.

The trainer's process then holds nothing of Ray Data: no scheduling under its GIL, no statistics
that grow, and no thread that could outlive `ray.shutdown()`.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import defaultdict
from typing import Any

import ray

from wdsray.errors import WdsrayError

# Tasks that are running when a loader closes may end by themselves, within this time.
_GRACE_SECONDS = 2


class _Outbox:
    """One loader's finished blocks, by the number of their request."""

    def __init__(self) -> None:
        self.blocks: dict[int, ray.ObjectRef] = {}
        self.withdrawn = 0  # Requests below this number are no longer wanted.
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


class Coordinator:
    def __init__(self) -> None:
        self._outboxes = defaultdict[str, _Outbox](_Outbox)
        # Ray warns of blocking calls in an async actor, also of those in Ray Data's own threads.
        logging.getLogger("ray").setLevel(logging.ERROR)

    async def open(self, name: str, reader: Any) -> None:
        from wdsray.ray_data import background, tickets

        outbox, loop = self._outboxes[name], asyncio.get_running_loop()

        def execute() -> None:
            try:
                for block in background.blocks(tickets.dataset(name, reader)):
                    asyncio.run_coroutine_threadsafe(outbox.deliver(block), loop)
                    del block
            except BaseException as error:
                loop.call_soon_threadsafe(outbox.fail, error.with_traceback(None))

        background.ExecutionThread(execute, outbox.cancelled)

    async def take(self, name: str, number: int) -> list[ray.ObjectRef] | BaseException:
        """The request's block, in a list so that Ray does not fetch it. Empty if withdrawn."""
        outbox = self._outboxes[name]
        while number not in outbox.blocks:
            if outbox.error or number < outbox.withdrawn:
                return outbox.error or []
            await outbox.changed.wait()
        return [outbox.blocks.pop(number)]

    async def withdraw(self, name: str, before: int, close: bool) -> None:
        outbox = self._outboxes[name]
        outbox.withdrawn = before
        outbox.blocks = {n: block for n, block in outbox.blocks.items() if n >= before}
        outbox.notify()
        if close:
            outbox.fail(WdsrayError("The loader was closed in mid-loop."))
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, outbox.cancelled.set)
