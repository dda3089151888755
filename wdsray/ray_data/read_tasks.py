"""Divides an epoch among the read tasks of a Dataset, and runs the reader in them."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from wdsray.columns.indexed import ShardSource
from wdsray.common.caching import cached_property
from wdsray.common.seeds import CHUNK
from wdsray.errors import ShardError
from wdsray.index.indexer import scan_shard, sidecar_index
from wdsray.index.shardset import ShardSet
from wdsray.pipeline.planner import Planner
from wdsray.ray_data.exact import mergeable
from wdsray.ray_data.task_log import attempt, task_log
from wdsray.reader.failures import FEWEST, Failures, Policy
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec, SourceSpec
from wdsray.reader.steps import Filter
from wdsray.storage.store import Shard
from wdsray.workers.crashes import read_carefully
from wdsray.workers.housekeeping import keep_freed_memory
from wdsray.workers.ray_core.tasks import RayReadPool, Shared, reader_on_ray, shared
from wdsray.workers.reading import Task

_BLOCK_BYTES, _BLOCK_SAMPLES = 8 << 20, 8192  # As stored.
_MOST_ATTEMPTS = 12
_MOST_UNEVEN = 4  # How far the number of tasks may stray, for the sake of the number of blocks.

Read = Callable[[ReadRequest], Iterator[BatchResult]]
# Makes blocks of some results, which are numbered by their place in the epoch.
Emit = Callable[[dict[int, BatchResult]], Iterable[pa.Table]]


@dataclass(frozen=True)
class RemoteReader:
    """What a Dataset's task needs beside its request. It is small, however large the code is."""

    reader: Shared
    log: Any

    @classmethod
    def of(cls, spec: ReadSpec, readers: Sequence[Readers]) -> RemoteReader:
        log = task_log()
        return cls(shared(reader_on_ray(spec, readers)), log)

    def task(
        self,
        blocks: Callable[[Read], Iterable[pa.Table]],
        count: int | None = None,
        nbytes: int | None = None,
        files: list[str] | None = None,
        limit: int | None = None,
    ) -> ray.data.ReadTask:
        """A task that gives `blocks(read)`. When Ray retries it, `read` looks for a bad sample."""

        def read_shards() -> Iterable[pa.Table]:
            keep_freed_memory()
            with attempt(self.log, _MOST_ATTEMPTS, "in a read task") as number:
                wanted = limit or math.inf
                read = self._read if number == 1 else self._read_carefully
                for block in mergeable(blocks(read)):
                    yield block
                    if (wanted := wanted - len(block)) <= 0:
                        return  # Ray would have one more block made before it stopped.

        # A task for many small samples is large because it lists them, not by mistake.
        warnings.filterwarnings("ignore", "The serialized size of .* named 'read_shards'")
        return ray.data.ReadTask(read_shards, metadata(count, nbytes, files), None, limit)

    def _read(self, request: ReadRequest) -> Iterator[BatchResult]:
        return self.reader.get().results(Task(request))

    def _read_carefully(self, request: ReadRequest) -> Iterator[BatchResult]:
        reader = self.reader.get()
        return read_carefully(RayReadPool(reader.spec, reader.readers, nested=True), request)


def metadata(count: int | None, nbytes: int | None, files: list[str] | None) -> BlockMetadata:
    return BlockMetadata(num_rows=count, size_bytes=nbytes, input_files=files, exec_stats=None)


@dataclass(frozen=True)
class ReadJob:
    """What all the tasks of one Dataset do with their requests. `on_error` applies in them."""

    policies: Shared
    emit: Emit
    limit: int | None

    def blocks(self, request: ReadRequest, first: int, read: Read) -> Iterator[pa.Table]:
        """`first` is the number of the request's first batch."""
        if self.limit:  # Most likely the first block is all that is wanted.
            count = next(request.cuts(_BLOCK_BYTES, self.limit))[1]
            yield from replace(self, limit=None).blocks(request.part(0, count), first, read)
            if count == len(request):
                return
            request, first = request.part(count, len(request)), first + count
        failures, policies, results = Failures(), self.policies.get(), read(request)
        for start, stop in request.cuts(_BLOCK_BYTES, _BLOCK_SAMPLES):
            kept: dict[int, BatchResult] = {}
            for number, result in zip(range(start, stop), results, strict=False):
                failures.settle(result, policies, at_end=number == len(request) - 1)
                kept |= {first + number: result} if result.keys else {}
            yield from self.emit(kept) if kept else ()

    def blocks_of_shards(
        self, shardset: ShardSet, shards: list[Shard], share: tuple[int, int], read: Read
    ) -> Iterator[pa.Table]:
        """With a `share` of (i, n), it reads only part i of n of each shard."""
        # A whole shard is scanned before its first sample is given, so that unsorted tars, links
        # and cuts come out as they do with an index.
        [policy], failures, (part, parts) = self.policies.get(), Failures(), share
        # No task sees enough shards to hold them against the budget, so none is skipped in silence.
        loud = replace(policy, on_error="warn") if policy.on_error == "skip" else policy
        for shard in shards:
            try:
                if (index := sidecar_index(shardset, shard)) is None:
                    with shardset.storage.reader(shard, whole=True) as reader:
                        index = scan_shard(shardset, shard, reader)
                problems, samples = index.problems, index.rows
            except ShardError as error:
                problems, samples = (error,), []
            for problem in () if part else problems:
                failures.report(loud, problem.at(shard=shard.name))
            start, stop = (n * len(samples) // parts for n in (part, part + 1))
            if count := stop - start:
                assert index is not None
                samples, zeros = samples.take(np.arange(start, stop)), np.zeros(count, np.int64)
                for name in ("start", "stop", "shard", "leaf", "seed"):
                    samples = samples.append_column(name, pa.array(zeros))
                shard = replace(shard, compressed=index.facts["packed"])
                yield from self.blocks(
                    ReadRequest([shard], samples, {}, self.chunks(count)), 0, read
                )

    def chunks(self, count: int) -> np.ndarray:
        """The sizes of the lists that samples without a batch step are read in."""
        size = min(self.limit or CHUNK, CHUNK)
        return np.diff(np.append(np.arange(0, count, size), count))


class Epoch(ABC):
    """What a Datasource reads. Ray asks it for tasks several times, and pickles it."""

    nbytes: int

    def __init__(
        self, spec: ReadSpec, policies: Sequence[Policy], readers: Sequence[Readers]
    ) -> None:
        self._spec, self._policies, self._readers = spec, policies, readers
        self._by_columns: dict[tuple[str, ...] | None, Shared] = {}

    def tasks(
        self,
        parallelism: int,
        emit: Emit,
        columns: tuple[str, ...] | None = None,
        limit: int | None = None,
    ) -> list[ray.data.ReadTask]:
        """With `columns`, only the fields that they need are fetched."""
        log, spec = task_log(), self._spec
        if columns not in self._by_columns:
            used = None if columns is None else frozenset(columns)
            sources = tuple(replace(s, recipe=replace(s.recipe, used=used)) for s in spec.sources)
            reader = reader_on_ray(replace(spec, sources=sources), self._readers)
            self._by_columns[columns] = shared(reader)
        job = ReadJob(self._shared_policies, emit, limit)
        return self._tasks(RemoteReader(self._by_columns[columns], log), job, parallelism)

    @cached_property
    def _shared_policies(self) -> Shared:
        return shared(self._policies)

    @abstractmethod
    def _tasks(
        self, reader: RemoteReader, job: ReadJob, parallelism: int
    ) -> list[ray.data.ReadTask]: ...


class Planned(Epoch):
    """An epoch as the plan lays it out."""

    def __init__(self, planner: Planner, epoch: int) -> None:
        super().__init__(planner.spec, planner.policies, planner.readers)
        count, self._batched = planner.order.length(epoch), planner.order.traits.batched
        self._request = planner.request(epoch, np.arange(count)) if count else None
        self.nbytes = int(self._request.nbytes.sum()) if self._request else 0

    def _tasks(
        self, reader: RemoteReader, job: ReadJob, parallelism: int
    ) -> list[ray.data.ReadTask]:
        if not (request := self._request):
            return [ray.data.ReadTask(lambda: [pa.table({})], metadata(0, 0, []))]
        strict = all(policy.on_error == "raise" for policy in self._policies)
        steps = [step for source in self._spec.sources for step in source.recipe.steps]
        counted = strict and not self._batched and not any(isinstance(s, Filter) for s in steps)
        # The failure budget is judged in each task, which takes some samples.
        most = len(request) if strict else min(len(request), len(request.samples) // FEWEST)
        count = _task_count(parallelism, max(most, 1), may_exceed=False)
        tasks = []
        for start, stop in _parts(len(request), count, 1 if self._batched else FEWEST):
            part = request.part(start, stop)
            rows, names = len(part.samples), [shard.name for shard in part.shards]
            part = part if self._batched else replace(part, sizes=job.chunks(rows))
            blocks, nbytes = partial(job.blocks, part, start), int(part.nbytes.sum())
            tasks.append(reader.task(blocks, rows if counted else None, nbytes, names, job.limit))
        return tasks


class Streamed(Epoch):
    """The samples as they are stored. A task holds one shard at a time."""

    def __init__(self, leaf: ShardSource) -> None:
        spec = ReadSpec((SourceSpec(leaf.shards.storage, leaf.recipe, None),))
        super().__init__(spec, [leaf.policy], [leaf.readers])
        self._shardset, self._shards = leaf.shards, leaf.shards.storage.list(leaf.shards.urls)
        self.nbytes = sum(shard.size for shard in self._shards)

    def _tasks(
        self, reader: RemoteReader, job: ReadJob, parallelism: int
    ) -> list[ray.data.ReadTask]:
        count, tasks = _task_count(parallelism, len(self._shards), may_exceed=True), []
        groups = list(_parts(len(self._shards), min(count, len(self._shards)), 1))
        for number, (start, stop) in enumerate(groups):
            shards, parts = self._shards[start:stop], len(range(number, count, len(groups)))
            nbytes, names = sum(shard.size for shard in shards), [shard.name for shard in shards]
            for part in range(parts):
                blocks = partial(job.blocks_of_shards, self._shardset, shards, (part, parts))
                tasks.append(reader.task(blocks, None, nbytes // parts or None, names, job.limit))
        return tasks


def _task_count(blocks: int, most: int, *, may_exceed: bool) -> int:
    """The number of tasks from which Ray makes `blocks` blocks, as near to `most` as may be.

    Ray cuts the output of each of too few tasks into equally many blocks, so it must be a divisor.
    """
    if blocks <= most:
        return blocks
    near = range(math.ceil(most / _MOST_UNEVEN), most * (_MOST_UNEVEN if may_exceed else 1) + 1)
    divisors = (count for count in near if blocks % count == 0)
    return min(divisors, key=lambda count: abs(math.log(count / most)), default=most)


def _parts(count: int, parts: int, first: int) -> Iterable[tuple[int, int]]:
    """Even parts after a small `first`, which is often all that a `take` or a `limit` waits for."""
    if parts < 2:
        return [(0, count)]
    first = min(first, max(count // parts, 1))
    return pairwise([0, *(first + n * (count - first) // (parts - 1) for n in range(parts))])
