"""`to_ray`: an epoch as an ordinary Ray Dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import ray.data

from wdsray.errors import ShardError, WdsrayError
from wdsray.failures import FEWEST, Failures, Policy
from wdsray.index.build import scan_shard, sidecar_index
from wdsray.index.shardset import ShardSet
from wdsray.plan.rng import derive, hashed
from wdsray.ray_data import cluster
from wdsray.ray_data.datasource import dataset
from wdsray.ray_data.rows import pack, sample_rows, unpack
from wdsray.reader.read import BatchResult, carry_out
from wdsray.reader.request import CHUNK, ReadRequest
from wdsray.readers import Readers
from wdsray.storage.access import Shard

_TASK_BYTES = 64 << 20
_TASK_SAMPLES = 8192
_STRIDE_BYTES = 8 << 20

Blocks = Callable[[Iterable[BatchResult]], Iterator[pa.Table]]


def batch_blocks(outcomes: Iterable[BatchResult]) -> Iterator[pa.Table]:
    """One row for each batch."""
    return (pack([outcome]) for outcome in outcomes if outcome.keys)


def sample_blocks(outcomes: Iterable[BatchResult]) -> Iterator[pa.Table]:
    """One row for each sample."""
    if samples := [sample for outcome in outcomes if outcome.keys for sample in outcome.batch]:
        yield sample_rows(samples)


def outcomes_in(data: ray.data.Dataset | ray.data.DataIterator) -> Iterator[BatchResult]:
    """The batches in the rows that `batch_blocks` made."""
    try:
        for block in data.iter_batches(batch_size=None, batch_format="pyarrow"):
            if len(block) and "batches" not in block.column_names:
                raise WdsrayError("iter_batches() needs a Dataset from Batches.to_ray()")
            yield from unpack(block)
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # Ray wraps what a task raised, more than once.
            if isinstance(cause, WdsrayError) and not hasattr(cause, "cause"):
                raise cause from None
            cause = getattr(cause, "cause", None) or cause.__cause__
        raise


def planned(
    work: ReadRequest | None, policies: Sequence[Policy], readers: Readers, blocks: Blocks
) -> ray.data.Dataset:
    """A Dataset of work that the plan has laid out."""
    cluster.connect()
    reads = []
    if work is not None:
        spread = math.ceil(len(work) / (4 * max(cluster.slots(readers), 1)))
        judged = math.ceil(FEWEST * len(work) / len(work.samples))  # By the failure budget.
        size = min(_batches_in(work, _TASK_BYTES), max(spread, judged))
        parts = (work.part(start, start + size) for start in range(0, len(work), size))
        reads = [partial(_read, part, policies, blocks) for part in parts]
    return dataset(reads, readers, readers.concurrency)


def streamed(
    shards: ShardSet, origins: bytes, policy: Policy, readers: Readers, epoch: int
) -> ray.data.Dataset:
    """A Dataset of the samples as they are stored, with one task for each shard and no index."""
    listed = enumerate(shards.storage.list(shards.urls))
    reads = [partial(_stream, shards, s, origins, policy, derive(epoch, n)) for n, s in listed]
    return dataset(reads, readers, readers.concurrency)


def _batches_in(work: ReadRequest, nbytes: int) -> int:
    """How many of the work's batches hold about that much payload."""
    total = max(work.samples["members"].values.field("size").to_numpy().sum(), 1)
    return math.ceil(len(work) * min(nbytes / total, _TASK_SAMPLES / len(work.samples)))


def _read(work: ReadRequest, policies: Sequence[Policy], blocks: Blocks) -> Iterator[pa.Table]:
    failures, left = Failures(), len(work)
    for outcomes in carry_out(work, _batches_in(work, _STRIDE_BYTES)):
        for outcome in outcomes:
            left -= 1
            outcome.settle(failures, policies, at_end=not left)
        yield from blocks(outcomes)


def _stream(
    shards: ShardSet, shard: Shard, origins: bytes, policy: Policy, entropy: int
) -> Iterator[pa.Table]:
    # The whole shard is scanned before its first sample is given, so that unsorted tars, links
    # and cuts come out as they do with an index.
    failures = Failures()
    # No task sees enough shards to hold them against the budget, so none is skipped in silence.
    loud = replace(policy, on_error="warn") if policy.on_error == "skip" else policy
    try:
        if (index := sidecar_index(shards, shard)) is None:
            with shards.storage.reader(shard, whole=True) as reader:
                index = scan_shard(shards, reader)
    except ShardError as error:
        failures.report(loud, error.at(shard=shard.name))
        return
    for problem in index.problems:
        failures.report(loud, problem.at(shard=shard.name))
    if count := len(index.rows):
        samples, zeros = index.rows, pa.array(np.zeros(count, np.int64))
        for name in ("start", "stop", "shard", "leaf"):
            samples = samples.append_column(name, zeros)
        samples = samples.append_column("seed", pa.array(hashed(entropy, np.arange(count))))
        sizes = np.diff(np.append(np.arange(0, count, CHUNK), count))
        work = ReadRequest(
            origins, [replace(shard, packed=index.facts["packed"])], samples, {}, sizes
        )
        yield from _read(work, [policy], sample_blocks)
