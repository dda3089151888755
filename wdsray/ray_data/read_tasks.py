"""Divides an epoch among the read tasks of a Dataset."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from wdsray.common.seeds import CHUNK
from wdsray.errors import ShardError
from wdsray.index.indexer import scan_shard, sidecar_index
from wdsray.index.shardset import ShardSet
from wdsray.pipeline.pipeline import ShardSource
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import session
from wdsray.ray_data.dispatcher import Dispatcher
from wdsray.ray_data.remote import RemoteReader, stages_of
from wdsray.ray_data.shared import Shared, pickled
from wdsray.reader.failures import FEWEST, Failures, Policy
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec, SourceSpec
from wdsray.reader.steps import Filter
from wdsray.storage.access import Shard

_BLOCK_BYTES, _BLOCK_SAMPLES = 8 << 20, 8192  # As stored.

Emit = Callable[[Iterable[BatchResult]], Iterable[pa.Table]]


@dataclass(frozen=True)
class ReadJob:
    """What all the tasks of one Dataset do with their requests. `on_error` applies in them."""

    reader: RemoteReader
    policies: Shared
    emit: Emit
    limit: int | None

    def blocks(self, request: ReadRequest) -> Iterator[pa.Table]:
        if self.limit:  # Most likely the first block is all that is wanted.
            first = next(request.cuts(_BLOCK_BYTES, self.limit))[1]
            yield from replace(self, limit=None).blocks(request.part(0, first))
            if first == len(request):
                return
            request = request.part(first, len(request))
        failures, policies, results = Failures(), self.policies.get(), self.reader.read(request)
        for start, stop in request.cuts(_BLOCK_BYTES, _BLOCK_SAMPLES):
            kept = []
            for number, result in zip(range(start, stop), results, strict=False):
                failures.settle(result, policies, at_end=number == len(request) - 1)
                kept += [result] if result.keys else []
            yield from self.emit(kept)

    def blocks_of_shards(self, shardset: ShardSet, shards: list[Shard]) -> Iterator[pa.Table]:
        # A whole shard is scanned before its first sample is given, so that unsorted tars, links
        # and cuts come out as they do with an index.
        [policy], failures = self.policies.get(), Failures()
        # No task sees enough shards to hold them against the budget, so none is skipped in silence.
        loud = replace(policy, on_error="warn") if policy.on_error == "skip" else policy
        for shard in shards:
            try:
                if (index := sidecar_index(shardset, shard)) is None:
                    with shardset.storage.reader(shard, whole=True) as reader:
                        index = scan_shard(shardset, reader)
            except ShardError as error:
                failures.report(loud, error.at(shard=shard.name))
                continue
            for problem in index.problems:
                failures.report(loud, problem.at(shard=shard.name))
            if count := len(index.rows):
                samples, zeros = index.rows, pa.array(np.zeros(count, np.int64))
                for name in ("start", "stop", "shard", "leaf", "seed"):
                    samples = samples.append_column(name, zeros)
                shard = replace(shard, compressed=index.facts["packed"])
                yield from self.blocks(ReadRequest([shard], samples, {}, self.chunks(count)))

    def chunks(self, count: int) -> np.ndarray:
        """The sizes of the lists that samples without a batch step are read in."""
        size = min(self.limit or CHUNK, CHUNK)
        return np.diff(np.append(np.arange(0, count, size), count))


class Epoch(ABC):
    """What a Datasource reads. Ray asks it for tasks several times, and pickles it."""

    nbytes: int

    def __init__(self, spec: ReadSpec, policies: Sequence[Policy], readers: Readers) -> None:
        self._spec, self._policies, self._readers = spec, policies, readers
        self._shared: dict[tuple[str, ...] | None, Shared] = {}

    def job(
        self, emit: Emit, columns: tuple[str, ...] | None = None, limit: int | None = None
    ) -> ReadJob:
        actor, spec = session.actor(Dispatcher), self._spec
        if columns not in self._shared:
            used = None if columns is None else frozenset(columns)
            sources = tuple(replace(s, recipe=replace(s.recipe, used=used)) for s in spec.sources)
            self._shared[columns] = Shared.put(pickled(replace(spec, sources=sources)))
        reader = RemoteReader(self._shared[columns], actor, self._readers, stages_of(spec))
        return ReadJob(reader, self._shared_policies, emit, limit)

    @cached_property
    def _shared_policies(self) -> Shared:
        return Shared.put(pickled(self._policies))

    @abstractmethod
    def tasks(self, job: ReadJob, parallelism: int, counted: bool) -> list[ray.data.ReadTask]:
        """With `counted`, a sample is a row."""


class Planned(Epoch):
    """An epoch as the plan lays it out."""

    def __init__(self, planner: Planner, epoch: int) -> None:
        super().__init__(planner.spec, planner.policies, planner.pipeline.readers)
        count, self._batched = planner.order.length(epoch), planner.order.traits.batched
        self._request = planner.request(epoch, np.arange(count)) if count else None
        self.nbytes = int(self._request.nbytes.sum()) if self._request else 0

    def tasks(self, job: ReadJob, parallelism: int, counted: bool) -> list[ray.data.ReadTask]:
        if not (request := self._request):
            return [read_task(lambda: [pa.table({})], 0, 0, [])]
        strict = all(policy.on_error == "raise" for policy in self._policies)
        steps = [step for source in self._spec.sources for step in source.recipe.steps]
        counted &= strict and not any(isinstance(step, Filter) for step in steps)
        # The failure budget is judged in each task, which takes some samples.
        most = len(request) if strict else min(len(request), len(request.samples) // FEWEST)
        tasks, first = [], 1 if self._batched else FEWEST
        for start, stop in _parts(len(request), min(parallelism, most), first):
            part = request.part(start, stop)
            count, names = len(part.samples), [shard.name for shard in part.shards]
            part = part if self._batched else replace(part, sizes=job.chunks(count))
            blocks, nbytes = partial(job.blocks, part), int(part.nbytes.sum())
            tasks.append(read_task(blocks, count if counted else None, nbytes, names, job.limit))
        return tasks


class Streamed(Epoch):
    """The samples as they are stored. A task holds one shard at a time."""

    def __init__(self, leaf: ShardSource) -> None:
        spec = ReadSpec((SourceSpec(leaf.shards.storage, leaf.recipe, None),))
        super().__init__(spec, [leaf.policy], leaf.readers)
        self._shardset, self._shards = leaf.shards, leaf.shards.storage.list(leaf.shards.urls)
        self.nbytes = sum(shard.size for shard in self._shards)

    def tasks(self, job: ReadJob, parallelism: int, counted: bool) -> list[ray.data.ReadTask]:
        tasks = []
        for start, stop in _parts(len(self._shards), parallelism, 1):
            shards = self._shards[start:stop]
            blocks = partial(job.blocks_of_shards, self._shardset, shards)
            nbytes, names = sum(shard.size for shard in shards), [shard.name for shard in shards]
            tasks.append(read_task(blocks, None, nbytes or None, names, job.limit))
        return tasks


def read_task(
    blocks: Callable[[], Iterable[pa.Table]],
    count: int | None = None,
    nbytes: int | None = None,
    files: list[str] | None = None,
    limit: int | None = None,
) -> ray.data.ReadTask:
    def read_shards() -> Iterable[pa.Table]:  # Ray looks up a `__name__`, which a `partial` lacks.
        wanted = limit or math.inf
        for block in blocks():
            yield block
            if (wanted := wanted - len(block)) <= 0:
                return  # Ray would have one more block made before it stopped.

    # A task for many small samples is large because it lists them, not by mistake.
    warnings.filterwarnings("ignore", "The serialized size of .* named 'read_shards'")
    metadata = BlockMetadata(num_rows=count, size_bytes=nbytes, input_files=files, exec_stats=None)
    return ray.data.ReadTask(read_shards, metadata, per_task_row_limit=limit)


def _parts(count: int, parts: int, first: int) -> Iterable[tuple[int, int]]:
    """Even parts after a small `first`, which is often all that a `take` or a `limit` waits for."""
    if parts < 2:
        return [(0, count)]
    rest = np.linspace(min(first, max(count // parts, 1)), count, parts).astype(int)
    return pairwise(np.unique([0, *rest]).tolist())
