"""A pipeline's first epoch as the source of a write."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from wdsray.pipeline.description import Pipeline, ShardSource
from wdsray.pipeline.planner import Planner
from wdsray.plan.order import everything
from wdsray.plan.picks import Ints, Picks
from wdsray.plan.rng import derive, hashed
from wdsray.ray_data.datasource import dataset
from wdsray.reader.read import carry_out
from wdsray.reader.request import CHUNK, ReadRequest
from wdsray.transforms.steps import Context, Decode, Map
from wdsray.writer.entries import Entry, block, entry
from wdsray.writer.identity import identify
from wdsray.writer.sources import WriteInput, cuts

_POSITION = "__position__"
_STRETCH = 1 << 18  # Samples planned at a time.


class _Encode(Map):
    """The last content step. As a step, it has its errors follow `on_error`."""

    def __call__(self, sample: Any, context: Context) -> Entry:
        encode: Any = self.function
        return encode(sample, context.joined[_POSITION], context.stored_as)


def _with_encoding(leaf: ShardSource, undot: bool) -> ShardSource:
    recipe = leaf.recipe
    verbatim = not any(isinstance(step, Decode | Map) for step in recipe.steps)
    step = _Encode(partial(entry, undot=undot, columns=recipe.joined, verbatim=verbatim))
    return replace(leaf, recipe=replace(recipe, steps=(*recipe.steps, step), collate=None))


def of_pipeline(pipeline: Pipeline, *, undot: bool = False) -> WriteInput:
    """The samples of the first epoch. Those of batches come one batch after another.

    With `undot`, the dots that would end a key become "_".
    """
    planner = Planner(pipeline.each_leaf(partial(_with_encoding, undot=undot)))
    order, readers = planner.order, planner.readers
    flat = Picks(everything(order, 0).ids) if order.traits.batched else None
    length = order.length(0) if flat is None else len(flat.ids)

    def picks(start: int, stop: int) -> Iterator[tuple[Ints, Picks]]:
        for first in range(start, stop, _STRETCH):
            positions = np.arange(first, min(first + _STRETCH, stop))
            yield positions, order.at(0, positions) if flat is None else flat.take(positions)

    def stretch(start: int, stop: int) -> Iterator[ray.data.Dataset]:
        for positions, chosen in picks(start, stop):
            # These are the seeds that iterating gives, whatever the cut.
            seeds = hashed(hashed(derive(order.entropy, 0), positions // CHUNK), positions % CHUNK)
            work = planner.work_for(chosen, np.ones_like(positions), seeds)
            work.joined[None, _POSITION] = pa.array(positions)
            members = work.samples["members"]
            sizes = members.values.field("size").to_numpy()
            nbytes = np.add.reduceat(sizes, members.offsets.to_numpy()[:-1])
            reads = [partial(_read, work.part(*cut)) for cut in cuts(nbytes, readers)]
            yield dataset(reads, readers, readers.concurrency)

    plan = hashlib.sha256()
    for _, chosen in picks(0, length):
        plan.update(chosen.ids.astype("<i8").tobytes())
    shards = [shard for leaf in planner.facts.leaves for shard in leaf.catalog.shards]
    steps = [(b.leaf.shards.rule, b.leaf.recipe.steps) for b in pipeline.branches()]
    identity = identify([[s.id for s in shards], plan.digest(), pipeline.describe(), steps])
    urls = [shard.url for shard in shards]
    _ = planner.origins  # Refuses misnamed fields and unpicklable functions before any change.
    policies, failures = planner.policies, planner.failures
    return WriteInput(
        stretch, length, identity, urls, readers, policies, failures, failures.samples
    )


def _read(work: ReadRequest) -> Iterator[pa.Table]:
    for [outcome] in carry_out(replace(work, sizes=np.array([len(work.samples)])), 1):
        yield block(outcome)
