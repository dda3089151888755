"""Where a loader's steps come from: the calling thread, or a pool of workers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from wdsray.errors import warn
from wdsray.loader.futures_queue import FuturesQueue, StepsLost
from wdsray.loader.prefetch import Prefetcher
from wdsray.loader.rank_plan import Delivery, RankPlan
from wdsray.loader.recycler import Recycler
from wdsray.loader.sizing import RequestSizer
from wdsray.loader.tensors import Converter
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.reader.collate import collate, pad
from wdsray.reader.read import read_locally
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.workers.choice import read_pool
from wdsray.workers.crashes import read_carefully
from wdsray.workers.ray_core.session import TrialStarved
from wdsray.workers.read_pool import ReadPool
from wdsray.workers.world import ranks_on_node

_MOST_PLANNED = 64


class Feed(Protocol):
    @property
    def cpus(self) -> float | None:
        """This rank's share of the CPUs for reading. None if it reads in the calling thread."""

    def get(self, position: Position) -> Delivery:
        """The step after `position`, converted. Until `pause`, each call goes on from the last."""

    def pause(self) -> None:
        """Drop what has been prefetched."""

    def close(self) -> None:
        """Also end its workers. It can still be used."""


class LocalFeed:
    """Makes each batch when it is asked for, by default in the calling thread."""

    cpus = None

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        converter: Converter,
        read: Callable[[ReadRequest], Iterator[BatchResult]] | None = None,
    ) -> None:
        self._planner, self._rank_spec, self._converter = planner, rank_spec, converter
        self._read = read or partial(read_locally, planner.spec)
        self._steps: Iterator[Delivery] | None = None

    def get(self, position: Position) -> Delivery:
        self._steps = self._steps or self._walk(position)
        step = next(self._steps)
        if step.result:
            step.result.batch = self._converter.prepare(step.result.batch)
        return step

    def pause(self) -> None:
        self._steps = None

    close = pause

    def _walk(self, position: Position) -> Iterator[Delivery]:
        plan, count = RankPlan(self._planner, self._rank_spec, position, self._read), 1
        while True:
            steps, request = plan.advance(count)
            yield from steps if request is None else map(plan.fill, steps, self._read(request))
            count = min(2 * count, _MOST_PLANNED)


class PoolFeed:
    """Prefetches from Ray tasks or this machine's processes, which start with the first step.

    When a worker dies, the steps that it had are read again one by one, with nothing prefetched.

    Args:
        prefetch_bytes: About the most to hold ahead of the trainer.
        epochs_ahead: How many epochs after the current one may be prefetched.
    """

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        converter: Converter,
        prefetch_bytes: int | None = None,
        epochs_ahead: int = 1,
    ) -> None:
        self._planner, self._rank_spec, self._converter = planner, rank_spec, converter
        self._prefetch_bytes, self._epochs_ahead = prefetch_bytes, epochs_ahead
        self._local = self._careful = LocalFeed(planner, rank_spec, converter)
        self._careful_steps = 0
        self._prefetcher: Prefetcher | None = None
        self._pool: ReadPool | None = None
        self._sizer: RequestSizer
        self._choose_pool()

    @property
    def cpus(self) -> float | None:
        return self._sizer.cpus if self._pool else None

    def get(self, position: Position) -> Delivery:
        while True:
            if self._prefetcher and self._prefetcher.is_inherited:
                self._planner.lock = threading.RLock()  # The parent's thread may have held it.
                self.pause()
            if self._pool and not self._prefetcher and not self._pool.is_usable():
                self._choose_pool()
            if not (pool := self._pool):
                return self._local.get(position)
            if self._careful_steps:
                self._careful_steps -= 1
                return self._careful.get(position)
            try:
                self._prefetcher = self._prefetcher or self._prefetch(pool, position)
                return self._prefetcher.get(pool.check)
            except StepsLost as lost:
                self.pause()
                parts = self._planner, self._rank_spec, self._converter
                self._careful = LocalFeed(*parts, partial(read_carefully, pool))
                self._careful_steps = lost.count
            except TrialStarved as reason:
                warn(str(reason))
                self.close()
                self._pool = None

    def pause(self) -> None:
        prefetcher, self._prefetcher, self._careful_steps = self._prefetcher, None, 0
        if prefetcher:
            prefetcher.stop()
        self._local.pause()

    def close(self) -> None:
        self.pause()
        if self._pool:
            self._pool.close()

    def _choose_pool(self) -> None:
        planner, ranks = self._planner, self._rank_spec.world_size
        self._pool = read_pool(
            planner.spec,
            planner.readers,
            remote=planner.is_remote,
            ranks=ranks,
            ranks_on_node=ranks_on_node(),
        )
        if self._pool:
            self._sizer = RequestSizer(self._pool, self._prefetch_bytes)

    def _prefetch(self, pool: ReadPool, position: Position) -> Prefetcher:
        # Pinning copies every array that it can see, and it sees all in our own batches.
        spec = self._planner.spec
        ours = not spec.batch_maps and all(s.recipe.collate in (collate, pad) for s in spec.sources)
        copy = None if self._converter.pins and ours else Recycler().copy
        pool.start()
        queue = FuturesQueue(
            self._planner, self._rank_spec, position, pool, self._sizer, copy, self._epochs_ahead
        )
        return Prefetcher(queue.steps, self._converter)
