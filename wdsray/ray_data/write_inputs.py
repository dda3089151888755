"""A pipeline or a Dataset as the input of a write. The bytes never pass through the driver."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data

from wdsray.errors import WdsrayError, wrap_error
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import datasource, exact
from wdsray.ray_data.datasink import encode_rows
from wdsray.ray_data.paths import paths_in
from wdsray.ray_data.read_tasks import Read, RemoteReader
from wdsray.ray_data.unwrap import unwrap
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.workers.ray_core import capacity, session
from wdsray.writer import pipeline_input
from wdsray.writer.entries import Encoded
from wdsray.writer.inputs import Stretch, WriteInput
from wdsray.writer.output import Output
from wdsray.writer.shards import ShardPlan, store

_WAITING_SHARE = 0.2  # Of the object store.
_LOCAL_WRITERS = 4


def of_pipeline(pipeline: Pipeline, *, undot: bool = False) -> WriteInput:
    """As `writer.pipeline_input.of_pipeline`, read and stored by Ray's tasks."""
    source = pipeline_input.of_pipeline(pipeline, _encoder, undot=undot)
    return replace(source, store=partial(_store, pipeline.readers), most_waiting=_most_waiting())


def _encoder(planner: Planner) -> pipeline_input.Encoder:
    reader, readers = RemoteReader.of(planner.spec, planner.readers), planner.pipeline.readers

    def dataset(request: ReadRequest) -> ray.data.Dataset:
        parts = pipeline_input.tasks_of(request, max(capacity.slots(readers), 1))
        tasks = [reader.task(partial(_read, part)) for part in parts]
        return datasource.read(_Tasks(tasks), readers, ordered=True, blocks=len(tasks), final=True)

    return lambda requests: _stream(map(dataset, requests), readers)


def of_dataset(data: ray.data.Dataset) -> WriteInput:
    """The rows of any Dataset, whose own settings stay as they are."""
    encoded = ray.data.Dataset.copy(data, _deep_copy=True).map_batches(
        _encode, batch_size=None, batch_format="pyarrow"
    )
    encoded.context.execution_options.preserve_order = True
    exact.allow_objects(encoded.context)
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


def _read(request: ReadRequest, read: Read) -> Iterator[pa.Table]:
    return (_row(pipeline_input.encoded(request, result)) for result in read(request))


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
    """The Datasets' rows in order, and None after each block."""
    capacity.Watch([readers]).wait_for_room()
    try:
        for bundle in (bundle for data in encoded for bundle in data.iter_internal_ref_bundles()):
            for block in bundle.block_refs:
                for row, account in enumerate(ray.get(_accounts.remote(block))):
                    yield Encoded(pickle.loads(account), _StoredBytes(block, row))
                yield None
    except Exception as error:
        raise unwrap(error) from None


def _store(readers: Readers, output: Output, shards: Sequence[ShardPlan]) -> None:
    """The tasks take no CPU, which the stream may be holding."""
    local = output.storage.is_local(output.folder)
    labels = session.this_node() if local else readers.label_selector
    count = min(max(capacity.slots(readers), 1), _LOCAL_WRITERS if local else len(shards))
    options = Readers(num_cpus=0, label_selector=labels).options()
    task = ray.remote(store).options(**options, scheduling_strategy="SPREAD", max_retries=10)
    refs = [task.remote(output, shards[n::count]) for n in range(min(count, len(shards)))]
    ray.wait(refs, num_returns=len(refs))  # None may still be writing when an error is raised.
    try:
        ray.get(refs)
    except (WdsrayError, ray.exceptions.RayError) as error:
        raise unwrap(error) from None
