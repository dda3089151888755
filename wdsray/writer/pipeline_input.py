"""A pipeline's samples as the input of a write. Workers read and encode them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.common import seeds
from wdsray.common.arrays import Ints
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import Selection
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.writer.entries import POSITION, Encoded, with_encoding
from wdsray.writer.inputs import Stretch, WriteInput
from wdsray.writer.write_pool import WritePool

PLANNED_SAMPLES = 1 << 18  # At a time.
TASK_BYTES, _TASK_SAMPLES = 16 << 20, 2048
_TASKS_PER_WORKER = 4

# Encodes the samples of some requests, in order.
Encoder = Callable[[Iterator[ReadRequest]], Stretch]


def of_pipeline(
    pipeline: Pipeline, make_encoder: Callable[[Planner], Encoder], *, undot: bool = False
) -> WriteInput:
    """The samples of the first epoch. Those of batches come one batch after another, uncollated.

    With `undot`, the dots that would end a key become "_".
    """
    planner = Planner(pipeline.each_leaf(partial(with_encoding, undot=undot)))
    encode = make_encoder(planner)  # Refuses misnamed fields and unpicklable functions now.
    order = planner.order
    flat = Selection(order.whole(0).ids) if order.traits.batched else None
    length = order.length(0) if flat is None else len(flat.ids)

    def runs(start: int, stop: int) -> Iterator[Ints]:
        firsts = range(start, stop, PLANNED_SAMPLES)
        return (np.arange(first, min(first + PLANNED_SAMPLES, stop)) for first in firsts)

    def selection(positions: Ints) -> Selection:
        return order.at(0, positions) if flat is None else flat.take(positions)

    def request(positions: Ints) -> ReadRequest:
        own_seeds = seeds.of_samples(order.entropy, 0, positions)
        made = planner.request_for(selection(positions), own_seeds)
        made.joined[None, POSITION] = pa.array(positions)
        return made

    def stretch(start: int, stop: int) -> Stretch:
        return encode(map(request, runs(start, stop)))

    def at(positions: Ints) -> Stretch:
        return encode(iter([request(positions)]))

    plan = hashlib.sha256()
    for chosen in map(selection, runs(0, length)):
        plan.update(chosen.ids.astype("<i8").tobytes())
    return of_plan(pipeline, planner, plan.digest(), stretch, at, length)


def of_plan(
    pipeline: Pipeline,
    planner: Planner,
    plan: Any,
    stretch: Callable[[int, int], Stretch],
    at: Callable[[Ints], Stretch],
    length: int,
) -> WriteInput:
    """An input that the `planner` reads. In the job's digest, `plan` stands for the plan's steps.

    They count only by their effects: which samples come, and the seeds that they get.
    """
    shards = [shard for leaf in planner.metadata.leaves for shard in leaf.catalog.shards]
    contents = [(b.source, b.leaf.shards.rule, b.leaf.recipe.steps) for b in pipeline.branches()]
    columns = [leaf.versions for leaf in planner.metadata.leaves]
    return WriteInput(
        stretch,
        length,
        [[shard.id for shard in shards], plan, planner.order.entropy, contents, columns],
        [shard.url for shard in planner.shards],
        policies=planner.policies,
        failures=planner.failures,
        withheld=planner.failures.samples,
        at=at,
    )


def tasks_of(request: ReadRequest, workers: float) -> Iterator[ReadRequest]:
    """Parts of a request for some workers. Each part is one batch, of all its samples."""
    spread = math.ceil(len(request) / (_TASKS_PER_WORKER * workers))
    for start, stop in request.cuts(TASK_BYTES, min(spread, _TASK_SAMPLES)):
        yield replace(request.part(start, stop), sizes=np.array([stop - start]))


def encoded(task: ReadRequest, result: BatchResult) -> Encoded:
    """The result of one of those parts."""
    if not result.errors:
        return Encoded.of(result)
    written = {one.position for one in result.batch or ()}
    planned = zip(
        task.joined[None, POSITION].to_pylist(), task.samples["key"].to_pylist(), strict=True
    )
    # Of the samples that are missing, those that no error names were dropped by a filter.
    bad = {error.key for _, error in result.errors}
    missing = sorted((key not in bad, at) for at, key in planned if at not in written)
    return Encoded.of(result, [position for _, position in missing[: len(result.errors)]])


def on_this_machine(planner: Planner) -> Encoder:
    pool = WritePool.of(planner)

    def encode(requests: Iterator[ReadRequest]) -> Stretch:
        tasks = (task for request in requests for task in tasks_of(request, pool.window() / 2))
        with closing(pool), closing(pool.read(tasks)) as finished:
            yield from (encoded(task, result) for task, results in finished for result in results)

    return encode
