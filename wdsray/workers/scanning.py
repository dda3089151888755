"""Indexes counted shards one by one: in this process when one is needed, else ahead of that.

A scan leaves the index and the shard's bytes in its node's cache, under a lock. So whoever needs
a shard just scans it too, and finds the work done or waits for it. A background scan that fails or
is killed costs only time. On a cluster each shard is scanned by its home node.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import cloudpickle

from wdsray.common.caching import cached_property
from wdsray.errors import ShardError
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import BackgroundScans, index_once
from wdsray.index.shard_index import ShardIndex
from wdsray.index.shardset import ShardSet
from wdsray.reader.resources import Readers
from wdsray.storage.store import Shard
from wdsray.workers import processes
from wdsray.workers.choice import uses_ray
from wdsray.workers.futures import pickled
from wdsray.workers.ray_core import session

if TYPE_CHECKING:
    from wdsray.workers.ray_core.home_scans import HomeScans


class ShardScanner:
    """The `Scanner` of one read. With `local` it uses no other process, and `ahead` allows one."""

    def __init__(self, shardset: ShardSet, readers: Readers, *, local: bool, ahead: bool) -> None:
        self._shardset = replace(shardset, urls=(), counts=None)  # It travels with each call.
        self._readers, self._local, self._ahead = readers, local, ahead and not local
        self._folder = IndexFolder(shardset)

    def index(self, shard: Shard) -> ShardIndex | ShardError:
        found = homes.index(shard) if (homes := self._homes()) else None
        if not isinstance(found, bytes):
            return found or index_once(self._shardset, self._folder, shard)
        self._folder.save(self._folder.index_name(shard), found)
        return ShardIndex.from_buffer(found)

    def start(self, shards: Sequence[Shard]) -> None:
        if not (shards and self._ahead):
            return
        if homes := self._homes():
            homes.start(shards)
        elif processes.can_start():
            self._process.start()
            self._process.submit(BackgroundScans.start, self._shardset, shards)

    def done(self, shards: Sequence[Shard]) -> list[bool]:
        return self._ask("done", shards)

    def held(self, shards: Sequence[Shard]) -> list[bool]:
        return self._ask("held", shards)

    def _ask(self, question: str, shards: Sequence[Shard]) -> list[bool]:
        homes = self._homes() if shards else None
        return homes.ask(question, shards) if homes else [False] * len(shards)

    def _homes(self) -> HomeScans | None:
        """The cluster's nodes, unless this is the only one that reads."""
        if self._local or not uses_ray([self._readers]):
            return None
        session.connect()
        return self._on_ray if self._on_ray.has_other_nodes() else None

    @cached_property
    def _on_ray(self) -> HomeScans:
        from wdsray.workers.ray_core.home_scans import HomeScans

        return HomeScans(self._shardset, self._readers)

    @cached_property
    def _process(self) -> processes.ProcessPool:
        """Threads in the trainer's own process would slow its Python, and delay its exit."""
        pool = processes.ProcessPool(
            1, pickled(BackgroundScans(), cloudpickle.dumps), may_fork=False
        )
        weakref.finalize(self, pool.close)
        return pool
