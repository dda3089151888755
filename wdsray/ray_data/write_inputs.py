"""A pipeline or a Dataset as the input of a write. The bytes never pass through the driver."""

from __future__ import annotations

import hashlib
import math
import pickle
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data

from wdsray.common import seeds
from wdsray.common.arrays import Ints
from wdsray.errors import WdsrayError, wrap_error
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import Selection
from wdsray.ray_data import background, cluster, datasets, session, settings
from wdsray.ray_data.datasink import encode_rows
from wdsray.ray_data.dispatcher import Dispatcher
from wdsray.ray_data.errors import unwrap
from wdsray.ray_data.paths import paths_in
from wdsray.ray_data.read_tasks import read_task
from wdsray.ray_data.remote import RemoteReader
from wdsray.ray_data.shared import Shared, pickled
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.writer.entries import POSITION, Encoded, with_encoding
from wdsray.writer.inputs import Stretch, WriteInput
from wdsray.writer.output import Output
from wdsray.writer.shards import ShardPlan, store

_PLANNED_SAMPLES = 1 << 18  # At a time.
_TASK_BYTES, _TASK_SAMPLES = 16 << 20, 2048
_WAITING_SHARE = 0.2  # Of the object store.
_LOCAL_WRITERS = 4


def of_pipeline(pipeline: Pipeline, *, undot: bool = False) -> WriteInput:
    """The samples of the first epoch. Those of batches come one batch after another.

    With `undot`, the dots that would end a key become "_".
    """
    planner = Planner(pipeline.each_leaf(partial(with_encoding, undot=undot)))
    spec = pickled(planner.spec)  # Refuses misnamed fields and unpicklable functions now.
    order, readers = planner.order, pipeline.readers
    flat = Selection(order.whole(0).ids) if order.traits.batched else None
    length = order.length(0) if flat is None else len(flat.ids)

    def picks(start: int, stop: int) -> Iterator[tuple[Ints, Selection]]:
        for first in range(start, stop, _PLANNED_SAMPLES):
            positions = np.arange(first, min(first + _PLANNED_SAMPLES, stop))
            yield positions, order.at(0, positions) if flat is None else flat.take(positions)

    def encoded(start: int, stop: int) -> Iterator[ray.data.Dataset]:
        reader = RemoteReader(Shared.put(spec), session.actor(Dispatcher), readers, ())
        for positions, chosen in picks(start, stop):
            request = planner.request_for(chosen, seeds.of_samples(order.entropy, 0, positions))
            request.joined[None, POSITION] = pa.array(positions)
            spread = math.ceil(len(request) / (4 * max(cluster.slots(readers), 1)))
            cuts = request.cuts(_TASK_BYTES, min(spread, _TASK_SAMPLES))
            tasks = [read_task(partial(_read, reader, request.part(*cut))) for cut in cuts]
            yield datasets.read(_Tasks(tasks), readers, ordered=True, blocks=len(tasks))

    plan = hashlib.sha256()
    for _, chosen in picks(0, length):
        plan.update(chosen.ids.astype("<i8").tobytes())
    shards = [shard for leaf in planner.metadata.leaves for shard in leaf.catalog.shards]
    steps = [(b.leaf.shards.rule, b.leaf.recipe.steps) for b in pipeline.branches()]
    identity = [[shard.id for shard in shards], plan.digest(), pipeline.describe(), steps]
    catalogs = [catalog for leaf in planner.metadata.leaves for catalog in leaf.catalogs]
    return WriteInput(
        lambda start, stop: _stream(encoded(start, stop), readers),
        length,
        [*identity, *planner.metadata.provenance],
        [shard.url for catalog in catalogs for shard in catalog.shards],
        partial(_store, readers),
        _most_waiting(),
        planner.policies,
        planner.failures,
        withheld=planner.failures.samples,
    )


def of_dataset(data: ray.data.Dataset) -> WriteInput:
    """The rows of any Dataset, whose own settings stay as they are."""
    encoded = ray.data.Dataset.copy(data, _deep_copy=True).map_batches(
        _encode, batch_size=None, batch_format="pyarrow"
    )
    settings.apply(encoded.context, settings.ORDERED)
    stretch, on_ray = lambda *_: _stream([encoded], Readers()), partial(_store, Readers())
    return WriteInput(stretch, None, "dataset", paths_in(data), on_ray, _most_waiting())


def _most_waiting() -> float:
    session.connect()
    return ray.cluster_resources().get("object_store_memory", 0) * _WAITING_SHARE


class _Tasks(ray.data.Datasource):
    def __init__(self, tasks: list[ray.data.ReadTask]) -> None:
        super().__init__()
        self._tasks = tasks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        return self._tasks


def _read(reader: RemoteReader, request: ReadRequest) -> Iterator[pa.Table]:
    results = reader.read(replace(request, sizes=np.array([len(request)])))
    return (_row(Encoded.of(result)) for result in results)


def _encode(table: pa.Table) -> Iterator[pa.Table]:
    try:
        yield from map(_row, encode_rows(table))
    except Exception as error:  # As a value, it arrives at its place and without Ray's frames.
        fatal = wrap_error(error, "reading a sample", skippable=False)
        yield _row(Encoded.of(BatchResult(fatal=fatal)))


def _row(encoded: Encoded) -> pa.Table:
    cells = {"account": pickle.dumps(encoded.account), "tar": encoded.data}
    return pa.table({name: pa.array([cell], pa.large_binary()) for name, cell in cells.items()})


@dataclass(frozen=True)
class _StoredBytes:
    """A row's `tar`, which only the task that writes it fetches."""

    block: ray.ObjectRef
    row: int

    def __getitem__(self, part: slice) -> pa.Buffer:
        return ray.get(self.block)["tar"][self.row].as_buffer()[part]


@ray.remote(num_cpus=0, max_retries=10)
def _accounts(block: pa.Table) -> list[bytes]:
    return block["account"].to_pylist() if len(block) else []


def _stream(encoded: Iterable[ray.data.Dataset], readers: Readers) -> Stretch:
    """The Datasets' rows in order, and None for each second without one."""
    ahead, stopped = queue.Queue[Any](8), threading.Event()

    def offer(item: Any) -> bool:
        while not stopped.is_set():
            with suppress(queue.Full):
                ahead.put(item, timeout=0.1)
                return True
        return False

    def pump() -> None:
        try:
            for data in encoded:
                if not all(offer((b, _accounts.remote(b))) for b in background.blocks(data)):
                    return  # Dropping the iterator ends the execution.
            offer(None)
        except BaseException as error:
            offer(error)

    watch, thread = cluster.Watch(readers), background.ExecutionThread(pump, stopped)
    try:
        while True:
            try:
                item = ahead.get(timeout=1)
            except queue.Empty:
                watch.check()
                yield None
                continue
            if item is None:
                return
            if isinstance(item, BaseException):
                raise unwrap(item) from None
            block, accounts = item
            for row, account in enumerate(ray.get(accounts)):
                yield Encoded(pickle.loads(account), _StoredBytes(block, row))
            yield None
            watch = cluster.Watch(readers)
    finally:
        stopped.set()
        thread.join(10)


def _store(readers: Readers, output: Output, shards: Sequence[ShardPlan]) -> None:
    """The tasks take no CPU, which the stream may be holding."""
    local = output.storage.is_local(output.folder)
    labels = session.this_node() if local else readers.label_selector
    count = min(max(cluster.slots(readers), 1), _LOCAL_WRITERS if local else len(shards))
    options = Readers(num_cpus=0, label_selector=labels).options()
    task = ray.remote(store).options(**options, scheduling_strategy="SPREAD", max_retries=10)
    refs = [task.remote(output, shards[n::count]) for n in range(min(count, len(shards)))]
    ray.wait(refs, num_returns=len(refs))  # None may still be writing when an error is raised.
    try:
        ray.get(refs)
    except (WdsrayError, ray.exceptions.RayError) as error:
        raise unwrap(error) from None
