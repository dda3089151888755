"""Scans each counted shard once per cluster: on its home node, whose cache then serves readers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from wdsray.common.arrays import by_label
from wdsray.errors import ShardError, WdsrayError
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import BackgroundScans, index_once
from wdsray.index.shard_index import ShardIndex
from wdsray.index.shardset import ShardSet
from wdsray.reader.resources import Readers
from wdsray.storage import copies
from wdsray.storage.store import Shard
from wdsray.workers.ray_core.peers import PeerFetch, actor_on, homes, unanswered


@ray.remote(num_cpus=0, max_concurrency=256)
class _Node:
    """One for each node and job. It keeps nothing that its node's cache does not have."""

    def __init__(self) -> None:
        self._background = BackgroundScans()

    def index(self, shardset: ShardSet, shard: Shard) -> bytes | WdsrayError:
        try:
            found = index_once(shardset, IndexFolder(shardset), shard)
        except WdsrayError as error:
            return error  # As a value, it reaches the user without Ray's frames around it.
        return found.to_bytes() if isinstance(found, ShardIndex) else found

    def start(self, shardset: ShardSet, shards: list[Shard]) -> None:
        self._background.start(shardset, shards)

    def done(self, shardset: ShardSet, shards: list[Shard]) -> list[bool]:
        return list(map(IndexFolder(shardset).has_index, shards))

    def held(self, shardset: ShardSet, shards: list[Shard]) -> list[bool]:
        files = [copies.find(shardset.storage.cache(), shard) for shard in shards]
        for file in filter(None, files):
            file.close()
        return [file is not None for file in files]


class HomeScans:
    """Asks the home node of each shard. Where that is lost, the caller does without it."""

    def __init__(self, shardset: ShardSet, readers: Readers) -> None:
        self._shardset, self._nodes = shardset, PeerFetch(readers).nodes
        self._actors: dict[str, Any] = {}

    def has_other_nodes(self) -> bool:
        return any(node != ray.get_runtime_context().get_node_id() for node in self._nodes())

    def index(self, shard: Shard) -> bytes | ShardError | None:
        """The index file, why the shard cannot be read, or None if its home did not answer."""
        for node, _ in self._by_home([shard]):
            found = self._result(node, self._call(node, "index", shard))
            if isinstance(found, WdsrayError) and not isinstance(found, ShardError):
                raise found
            return found
        return None

    def start(self, shards: Sequence[Shard]) -> None:
        for node, places in self._by_home(shards):
            self._call(node, "start", [shards[place] for place in places])

    def ask(self, question: str, shards: Sequence[Shard]) -> list[bool]:
        """For each shard, what that method of its home says: "done" or "held"."""
        answers = np.zeros(len(shards), bool)
        calls = [
            (node, places, self._call(node, question, [shards[place] for place in places]))
            for node, places in self._by_home(shards)
        ]
        for node, places, call in calls:
            answers[places] = self._result(node, call) or False
        return answers.tolist()

    def _by_home(self, shards: Sequence[Shard]) -> list[tuple[str, list[int]]]:
        """Each node that is the home of some shards' first bytes, with their places."""
        if not (nodes := self._nodes()):
            return []
        numbers = homes([shard.id for shard in shards], np.zeros(len(shards), np.int64), nodes)
        return [(nodes[n], np.arange(len(shards))[at].tolist()) for n, at in by_label(numbers)]

    def _call(self, node: str, method: str, argument: Any) -> Future[Any]:
        if (actor := self._actors.get(node) or actor_on(node, _Node, "scans")) is None:
            return unanswered()
        self._actors[node] = actor
        return getattr(actor, method).remote(self._shardset, argument).future()

    def _result(self, node: str, call: Future[Any]) -> Any:
        with suppress(RayError):
            return call.result()
        self._actors.pop(node, None)  # It may only have ended with the rank that started it.
        return None
