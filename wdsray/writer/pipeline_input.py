"""A pipeline as the input of a write. Workers read and encode its samples."""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from wdsray.common import seeds
from wdsray.common.arrays import Ints
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import Selection
from wdsray.reader.read import read_locally
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.workers import processes
from wdsray.workers.crashes import read_carefully
from wdsray.workers.futures import WorkerDied
from wdsray.workers.read_pool import ProcessReadPool, ReadPool
from wdsray.workers.reading import Packed, Task
from wdsray.writer.entries import POSITION, Encoded, with_encoding
from wdsray.writer.inputs import Stretch, WriteInput

_PLANNED_SAMPLES = 1 << 18  # At a time.
_TASK_BYTES, _TASK_SAMPLES = 16 << 20, 2048
_TASKS_PER_WORKER = 4

# Encodes the samples of some requests, in order.
Encoder = Callable[[Iterator[ReadRequest]], Stretch]


def of_pipeline(
    pipeline: Pipeline, make_encoder: Callable[[Planner], Encoder], *, undot: bool = False
) -> WriteInput:
    """The samples of the first epoch. Those of batches come one batch after another.

    With `undot`, the dots that would end a key become "_".
    """
    planner = Planner(pipeline.each_leaf(partial(with_encoding, undot=undot)))
    encode = make_encoder(planner)  # Refuses misnamed fields and unpicklable functions now.
    order = planner.order
    flat = Selection(order.whole(0).ids) if order.traits.batched else None
    length = order.length(0) if flat is None else len(flat.ids)

    def runs(start: int, stop: int) -> Iterator[Ints]:
        firsts = range(start, stop, _PLANNED_SAMPLES)
        return (np.arange(first, min(first + _PLANNED_SAMPLES, stop)) for first in firsts)

    def selection(positions: Ints) -> Selection:
        return order.at(0, positions) if flat is None else flat.take(positions)

    def request(positions: Ints) -> ReadRequest:
        own_seeds = seeds.of_samples(order.entropy, 0, positions)
        made = planner.request_for(selection(positions), own_seeds)
        made.joined[None, POSITION] = pa.array(positions)
        return made

    plan = hashlib.sha256()
    for chosen in map(selection, runs(0, length)):
        plan.update(chosen.ids.astype("<i8").tobytes())
    shards = [shard for leaf in planner.metadata.leaves for shard in leaf.catalog.shards]
    # The plan's steps count only by their effects: which samples come, and the seeds they get.
    contents = [(b.source, b.leaf.shards.rule, b.leaf.recipe.steps) for b in pipeline.branches()]
    columns = [leaf.versions for leaf in planner.metadata.leaves]
    identity = [[shard.id for shard in shards], plan.digest(), order.entropy, contents, columns]
    return WriteInput(
        lambda start, stop: encode(map(request, runs(start, stop))),
        length,
        identity,
        [shard.url for shard in planner.shards],
        policies=planner.policies,
        failures=planner.failures,
        withheld=planner.failures.samples,
        at=lambda positions: encode(iter([request(positions)])),
    )


def tasks_of(request: ReadRequest, workers: float) -> Iterator[ReadRequest]:
    """Parts of a request for some workers. Each part is one batch, of all its samples."""
    spread = math.ceil(len(request) / (_TASKS_PER_WORKER * workers))
    for start, stop in request.cuts(_TASK_BYTES, min(spread, _TASK_SAMPLES)):
        yield replace(request.part(start, stop), sizes=np.array([stop - start]))


def on_this_machine(planner: Planner) -> Encoder:
    pool = ProcessReadPool(planner.spec, planner.readers, remote=planner.is_remote)

    def encode(requests: Iterator[ReadRequest]) -> Stretch:
        parts = (part for request in requests for part in tasks_of(request, pool.cpus()))
        if not processes.can_start():
            yield from (Encoded.of(r) for part in parts for r in read_locally(planner.spec, part))
            return
        with closing(pool):
            yield from map(Encoded.of, _in_order(pool, parts))

    return encode


def _in_order(pool: ReadPool, parts: Iterator[ReadRequest]) -> Iterator[BatchResult]:
    waiting, running = deque[ReadRequest](), deque[tuple[ReadRequest, Future[Packed]]]()
    most = 2 * math.ceil(pool.cpus())
    while True:
        waiting += islice(parts, most - len(waiting) - len(running))
        if waiting and not running:
            pool.start()
        running += [(part, pool.submit(Task(part))) for part in waiting]
        waiting.clear()
        if not running:
            return
        part, future = running.popleft()
        try:
            results = pool.result(future).results()
        except WorkerDied:  # The later tasks went down with it.
            results = read_carefully(pool, part)
            waiting += (later for later, _ in running)
            running.clear()
        yield from results
