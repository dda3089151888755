"""Fetches each remote byte once per cluster, by making the nodes' caches act as one.

A window scatters each run's samples over batches, and so over nodes. Left alone, each of those
nodes would fetch the whole run. Instead a run has a home node, which fetches it into its cache and
hands out members. Homes are found by hashing, so nothing is coordinated, and since they only pass
bytes on, losing one costs time but changes no batch.
"""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from xxhash import xxh3_64_intdigest

from wdsray.common.arrays import by_label
from wdsray.errors import ShardError
from wdsray.reader.resources import Readers
from wdsray.storage.access import Storage
from wdsray.storage.ranges import fetch
from wdsray.storage.store import Shard
from wdsray.workers.ray_core.capacity import matches

# Runs that start in one stretch of a shard share a home. So although every pass cuts the runs
# anew, it finds most of their bytes where the last pass left them.
STRETCH = 32 << 20
_REFRESH_SECONDS = 15  # How often a worker looks at which nodes there are.
_PATIENCE_SECONDS = 60  # A server may have to start, and then to download.
_IDLE_SECONDS = 120  # After this a server ends, so that the autoscaler can take its node.

Members = list[bytes | ShardError]

_servers: dict[str, Any] = {}
_silent: dict[str, float] = {}  # When each node last failed to answer.


def homes(shards: Sequence[str], offsets: np.ndarray, nodes: Sequence[str]) -> np.ndarray:
    """For each offset in the shard of that id, the number of its home among the nodes.

    This is rendezvous hashing: a node that comes or goes moves only its own share.
    """
    stretches = zip(shards, (offsets // STRETCH).tolist(), strict=True)
    keys, repeats = np.unique(_hashes([f"{s}/{n}" for s, n in stretches]), return_inverse=True)
    scores = (keys[:, None] ^ _hashes(nodes)) * np.uint64(0x9E3779B97F4A7C15)
    scores = (scores ^ scores >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return scores.argmax(axis=1)[repeats]


def _has_one_home(storage: Storage, shard: Shard) -> bool:
    """Each node that opened such a shard would unpack it again, or draw on the Hub's quota."""
    return shard.compressed or storage.store(shard.url).has_quota(shard.url)


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.array([xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


@dataclass(frozen=True)
class PeerFetch:
    """`storage.ranges.fetch` for a read task, by way of the other nodes that `readers` allows."""

    readers: Readers

    def __call__(
        self,
        storage: Storage,
        shards: Sequence[Shard],
        which: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        ahead: np.ndarray | None = None,
    ) -> Members:
        # Other members are fetched by themselves, and so once per pass wherever that happens.
        one_home = np.array([_has_one_home(storage, shard) for shard in shards], bool)[which]
        in_run = ahead[:, 1] > ahead[:, 0] if ahead is not None else False
        shared = one_home | (in_run & storage.cache().keeps_ranges)
        if shared.any():
            shared &= np.array([not storage.is_local(shard.url) for shard in shards])[which]
        if not shared.any() or len(nodes := self.nodes()) < 2:
            return fetch(storage, shards, which, offsets, sizes, ahead)

        def arguments(places: np.ndarray) -> tuple[Any, ...]:
            used, numbers = np.unique(which[places], return_inverse=True)
            around = None if ahead is None else ahead[places]
            return [shards[n] for n in used], numbers, offsets[places], sizes[places], around

        starts = np.where(one_home, 0, offsets if ahead is None else ahead[:, 0])
        home = homes([shards[n].id for n in which.tolist()], starts, nodes)
        here, pickled = ray.get_runtime_context().get_node_id(), ray.cloudpickle.dumps(storage)
        direct, asked = ~shared, []
        for number, places in by_label(home):
            places = np.arange(len(home))[places][shared[places]]
            if nodes[number] == here or _is_silent(nodes[number]):
                direct[places] = True
            elif len(places):
                asked.append((places, _Call(nodes[number], pickled, *arguments(places))))

        results = np.empty(len(which), object)
        results[direct] = fetch(storage, *arguments(np.flatnonzero(direct)))
        deadline = time.monotonic() + max(storage.timeout, _PATIENCE_SECONDS)
        for places, call in asked:
            results[places] = call.result(deadline) or fetch(storage, *arguments(places))
        return results.tolist()

    def nodes(self) -> list[str]:
        return [
            node["NodeID"]
            for node in _cluster(time.time() // _REFRESH_SECONDS)
            if node["Alive"]
            and matches(node["Labels"], self.readers.labels())
            and all(
                node["Resources"].get(name, 0) >= n for name, n in self.readers.demand().items()
            )
        ]


@lru_cache(1)
def _cluster(period: float) -> list[dict[str, Any]]:
    """Workers look at the same moments, so that they soon agree on a new node."""
    return ray.nodes()


def _is_silent(node: str) -> bool:
    return time.monotonic() < _silent.get(node, -np.inf) + 2 * _REFRESH_SECONDS


def actor_on(node: str, actor_class: Any, name: str, lifetime: str | None = None) -> Any:
    """The job's actor of this name on a node. None if it died while it was being looked up."""
    with suppress(ValueError):
        return actor_class.options(
            name=f"{name}-{ray.get_runtime_context().get_job_id()}-{node}",
            namespace="wdsray",
            get_if_exists=True,
            lifetime=lifetime,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote()
    return None


def unanswered() -> Future[Any]:
    """What a call to a dead actor gives."""
    future = Future[Any]()
    future.set_exception(RayActorError())
    return future


class _Call:
    """A request to a node's server. Futures hold on to the task's CPU, as `ray.get` would not."""

    def __init__(self, node: str, *arguments: Any) -> None:
        self._node, self._arguments = node, arguments
        self._future = self._send()

    def _send(self) -> Future[Members]:
        # It is detached, to outlive the worker that happens to start it.
        server = _servers.get(self._node) or actor_on(self._node, _Server, "cache", "detached")
        if server is None:
            return unanswered()
        _servers[self._node] = server
        self._reference = server.fetch.remote(*self._arguments)
        return self._reference.future()

    def result(self, deadline: float) -> Members | None:
        """The members, or None if the node is lost, slow or failing."""
        with suppress(RayError, TimeoutError):
            if isinstance(self._future.exception(deadline - time.monotonic()), RayActorError):
                _servers.pop(self._node, None)  # It may only have ended while it was idle.
                self._future = self._send()
            return self._future.result(deadline - time.monotonic())
        _silent[self._node] = time.monotonic()
        return None


@lru_cache(16)
def _storage(pickled: bytes) -> Storage:
    """Once per server, so that a user's file system keeps its connections."""
    return pickle.loads(pickled)


@ray.remote(num_cpus=0, max_concurrency=64)
class _Server:
    """Reads through its node's cache for other nodes."""

    def __init__(self) -> None:
        self._used = time.monotonic()
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._end_when_idle, args=(itself,), daemon=True).start()

    def fetch(self, storage: bytes, *arguments: Any) -> Members:
        self._used = time.monotonic()
        return fetch(_storage(storage), *arguments)

    def _end_when_idle(self, itself: Any) -> None:
        while (idle := time.monotonic() - self._used) < _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS - idle)
        ray.kill(itself)
