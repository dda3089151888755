"""What `write` takes its samples from: tasks that turn them into tar entries, in order."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.data.block import BlockAccessor

from wdsray.decode.steps import Context, Decode, Map
from wdsray.decode.stored import files
from wdsray.engine import cluster
from wdsray.engine.datasource import dataset
from wdsray.engine.readers import Readers
from wdsray.engine.reading import Outcome, carry_out
from wdsray.engine.work import CHUNK, Work
from wdsray.errors import WdsrayError, blame
from wdsray.failures import Failures, Policy
from wdsray.pipeline.description import Leaf, Pipeline
from wdsray.pipeline.identity import identify
from wdsray.pipeline.planner import Planner
from wdsray.plan.chance import derive, hashed
from wdsray.plan.order import everything
from wdsray.plan.picks import Ints, Picks
from wdsray.shards.tar import writer

_POSITION = "__position__"
_STRETCH = 1 << 18  # Samples planned at a time.
_TASK_BYTES = 16 << 20
_TASK_SAMPLES = 2048


class Entry(NamedTuple):
    """A sample's tar entries, and its place in the source."""

    key: str
    position: int
    data: bytes


@dataclass
class Source:
    """Samples to write.

    Attributes:
        stretch: Gives Datasets of `block`s, for the samples from one position up to another.
        length: The number of positions. None if there are none, and all must be read each time.
        identity: Changes with anything but the options that would change the shards.
        inputs: The files and folders that it may read.
        withheld: Bad samples that were skipped before they got a position.
    """

    stretch: Callable[[int, int], Iterable[ray.data.Dataset]]
    length: int | None
    identity: str
    inputs: Iterable[str] = ()
    readers: Readers = field(default_factory=Readers)
    policies: Sequence[Policy] = ()
    failures: Failures = field(default_factory=Failures)
    withheld: int = 0


def entry(
    sample: Any, position: int, stored_as: Mapping[Any, str], undot: bool = False, **options: Any
) -> Entry:
    if not isinstance(sample, Mapping):
        raise WdsrayError(
            f"write() needs dicts, whose names become the files' extensions, but got a "
            f"{type(sample).__name__}.\nFix: use select() in place of to_tuple(), and return "
            "dicts from map()"
        )
    key = sample.get("__key__")
    key = writer.check_key(writer.without_dots(key) if undot and isinstance(key, str) else key)
    try:
        return Entry(key, position, writer.entries(files(key, sample, stored_as, **options)))
    except Exception as error:
        blamed = blame(error, "encoding")
        raise blamed.at(key=key) if hasattr(blamed, "at") else blamed from None


def block(outcome: Outcome) -> pa.Table:
    """One row: the entries joined, and apart from them an account that has only their sizes."""
    made = outcome.batch or []
    account = replace(outcome, batch=[(key, position, len(data)) for key, position, data in made])
    cells = {"account": cloudpickle.dumps(account), "tar": b"".join(one.data for one in made)}
    return pa.table({name: pa.array([cell], pa.large_binary()) for name, cell in cells.items()})


def attempt(entries: Iterable[Entry]) -> pa.Table:
    """A block of the entries. An error goes as a value, to arrive without Ray's frames."""
    try:
        return block(Outcome(list(entries)))
    except Exception as error:
        return block(Outcome(fatal=blame(error, "reading a sample", skippable=False)))


def cuts(nbytes: Ints, readers: Readers) -> Iterator[tuple[int, int]]:
    """Divide items of these sizes among tasks."""
    spread = -(-len(nbytes) // (4 * max(cluster.slots(readers), 1)))
    weights = np.maximum(nbytes / _TASK_BYTES, 1 / min(spread, _TASK_SAMPLES))
    starts = np.flatnonzero(np.diff(np.floor(np.cumsum(weights) - weights), prepend=-1))
    return pairwise([*starts.tolist(), len(nbytes)])


def of_dataset(data: ray.data.Dataset) -> Source:
    """The rows of any Dataset, whose own settings stay as they are."""
    encoded = ray.data.Dataset.copy(data, _deep_copy=True).map_batches(
        _encode_rows, batch_size=None, batch_format="pyarrow", zero_copy_batch=True
    )
    return Source(lambda *_: [encoded], None, "dataset", _paths_in(data))


def _paths_in(data: ray.data.Dataset) -> Iterator[str]:
    """`input_files` forgets them at the first map, so look through all that the Dataset holds."""
    finder = _PathFinder()
    finder.dump(data)
    yield from (path for path in [*data.input_files(), *finder.paths] if _may_be_path(path))


def _may_be_path(text: Any) -> bool:
    return isinstance(text, str) and 0 < len(text) < 4096 and text.isprintable()


class _PathFinder(cloudpickle.CloudPickler):
    """Notes the paths in what it pickles. A bare word is one only in a Datasource's attributes."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.paths: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, os.PathLike):
            self.paths.append(os.fspath(value))
        elif isinstance(value, str) and ("/" in value or value.endswith(".tar")):
            self.paths.append(value)
        elif isinstance(value, ray.data.Datasource):
            for held in vars(value).values():
                self.paths += held if isinstance(held, list | tuple) else [held]
        return 0 if isinstance(value, ray.ObjectRef) else None  # Pickling one would pin its object.


def _encode_rows(table: pa.Table) -> Iterator[pa.Table]:
    step = max(min(len(table) * _TASK_BYTES // max(table.nbytes, 1), _TASK_SAMPLES), 1)
    for start in range(0, len(table), step):
        rows = BlockAccessor.for_block(table.slice(start, step)).iter_rows(public_row_format=True)
        yield attempt(entry(row, 0, {}) for row in rows)


class _Encode(Map):
    """The last content step. As a step, it has its errors follow `on_error`."""

    def __call__(self, sample: Any, context: Context) -> Entry:
        encode: Any = self.function
        return encode(sample, context.joined[_POSITION], context.stored_as)


def _with_encoding(leaf: Leaf, undot: bool) -> Leaf:
    recipe = leaf.recipe
    verbatim = not any(isinstance(step, Decode | Map) for step in recipe.steps)
    step = _Encode(partial(entry, undot=undot, columns=recipe.joined, verbatim=verbatim))
    return replace(leaf, recipe=replace(recipe, steps=(*recipe.steps, step), collate=None))


def of_pipeline(pipeline: Pipeline, *, undot: bool = False) -> Source:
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
    return Source(stretch, length, identity, urls, readers, policies, failures, failures.samples)


def _read(work: Work) -> Iterator[pa.Table]:
    for [outcome] in carry_out(replace(work, sizes=np.array([len(work.samples)])), 1):
        yield block(outcome)
