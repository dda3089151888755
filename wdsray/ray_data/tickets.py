"""A loader's Dataset: one read task streams tickets, and a map operator makes their batches.

A ticket is only the number of a request. So a retried source repeats itself exactly, and a rank
that jumps can withdraw its requests and go on in the same execution.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from wdsray.ray_data import rows, session, settings
from wdsray.ray_data.remote import RemoteReader, Stage
from wdsray.ray_data.worker import value_of
from wdsray.reader.result import BatchResult


class TicketDatasource(ray.data.Datasource):
    """An endless source, which the rank holds back by granting no more."""

    def __init__(self, name: str, coordinator: Any) -> None:
        super().__init__()
        self._name, self._coordinator = name, coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(self._tickets, unknown)]

    def _tickets(self) -> Iterator[pa.Table]:
        sent = 0
        while granted := ray.get(self._coordinator.granted.remote(self._name, sent)):
            yield from (pa.table({"ticket": [ticket]}) for ticket in range(sent, granted))
            sent = granted


def dataset(name: str, reader: RemoteReader) -> ray.data.Dataset:
    """It has one block, of one row, for each ticket."""
    settings.apply(ray.data.DataContext.get_current(), settings.LOADER)
    tickets = ray.data.read_datasource(
        TicketDatasource(name, reader.coordinator),
        override_num_blocks=1,
        num_cpus=0,
        memory=1,  # Ray would fuse the two operators if they asked for the same.
        label_selector=session.this_node(),
    )
    batches = tickets.map_batches(
        read_batches,
        fn_args=(name, reader),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(reader.readers.concurrency),
        **reader.readers.options(),
    )
    return reader.add_stages(batches, _mapped)


def read_batches(ticket: pa.Table, name: str, reader: RemoteReader) -> pa.Table:
    """As many of the request's batches as fit its allowance, and at least one."""
    packer, number = rows.Packer(), ticket["ticket"][0].as_py()
    for granted in value_of(reader.coordinator.request.remote(name, number)):
        request, allowance = value_of(granted)
        for result in reader.read(request):
            packer.add(result)
            if packer.nbytes > allowance:
                break
    return packer.row()


def _mapped(stage: Stage, block: pa.Table, results: Iterable[BatchResult]) -> list[pa.Table]:
    return [rows.pack(results, earlier_bytes=rows.peak_bytes(block))]
