"""Runs a write's requests in a pool, and gives their results in order.

The workers start with the first request and live until `close`, so a `map_batches` class is
constructed once in each.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

from wdsray.pipeline.planner import Planner
from wdsray.reader.read import read_locally
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec
from wdsray.workers.choice import read_pool
from wdsray.workers.crashes import read_carefully
from wdsray.workers.futures import WorkerDied
from wdsray.workers.read_pool import ReadPool
from wdsray.workers.reading import Packed, Task

Finished = Generator[tuple[ReadRequest, Iterator[BatchResult]], None, None]


@dataclass(frozen=True)
class WritePool:
    """Without a `pool`, as in a DataLoader's worker, the calling thread does the work."""

    spec: ReadSpec
    pool: ReadPool | None

    @classmethod
    def of(cls, planner: Planner) -> WritePool:
        """Refuses misnamed fields and unpicklable functions now."""
        spec, remote = planner.spec, planner.is_remote
        return cls(spec, read_pool(spec, planner.readers, remote=remote, ranks=1, ranks_on_node=1))

    def window(self) -> int:
        """How many tasks are under way at a time: enough that no worker waits for one."""
        if (pool := self.pool) is None:
            return 1
        actors = sum(stage.needs.concurrency or 0 for stage in pool.stages)
        return pool.most_tasks or 2 * (math.ceil(pool.cpus()) + actors)

    def read(self, requests: Iterator[ReadRequest]) -> Finished:
        """Each request with its results, which must be used up before the next is asked for."""
        if (pool := self.pool) is None:
            yield from ((request, read_locally(self.spec, request)) for request in requests)
            return
        waiting, running = deque[ReadRequest](), deque[tuple[ReadRequest, Future[Packed]]]()
        window = self.window()

        def cancel() -> None:
            while running:
                request, future = running.pop()
                future.cancel()
                waiting.appendleft(request)

        try:
            while True:
                waiting += islice(requests, window - len(waiting) - len(running))
                if waiting and not running:
                    pool.start()
                running += [(request, pool.submit(Task(request))) for request in waiting]
                waiting.clear()
                if not running:
                    return
                request, future = running.popleft()
                try:
                    results = pool.result(future).results()
                except WorkerDied:  # The later tasks may have gone down with it.
                    cancel()
                    results = read_carefully(pool, request)
                yield request, results
        finally:
            cancel()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
