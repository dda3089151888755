"""A loader's Dataset: one read task streams tickets, and a map operator makes their batches.

A ticket only starts a task, which then claims the oldest request that waits. Ray promises no order
among queued tasks, and this way the batch that the rank needs next is always made first.
A retried source repeats itself exactly, and a rank that jumps goes on in the same execution.
"""

from __future__ import annotations

import pickle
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

_BLANK = -1  # The ticket, and the request, of a block without batches.


class TicketDatasource(ray.data.Datasource):
    """An endless source, which the rank holds back by granting no more."""

    def __init__(self, name: str, dispatcher: Any) -> None:
        super().__init__()
        self._name, self._dispatcher = name, dispatcher

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(self._tickets, unknown)]

    def _tickets(self) -> Iterator[pa.Table]:
        yield pa.table({"ticket": [_BLANK]})  # Ray Data holds on to an execution's first block.
        sent = 0
        while granted := ray.get(self._dispatcher.tickets.remote(self._name, sent)):
            yield from (pa.table({"ticket": [ticket]}) for ticket in range(sent, granted))
            sent = granted


def dataset(name: str, reader: RemoteReader) -> ray.data.Dataset:
    """It has a block of one row for each ticket, in any order.

    Beside its batches, a row has the number of its `request`, and in `peak_bytes` the most room
    that they took after any operator.
    """
    settings.apply(ray.data.DataContext.get_current(), settings.LOADER)
    tickets = ray.data.read_datasource(
        TicketDatasource(name, reader.dispatcher),
        override_num_blocks=1,
        num_cpus=0,
        # Ray would fuse the two operators if they asked for the same, and had pools of one size.
        compute=ray.data.TaskPoolStrategy((reader.readers.concurrency or 0) + 1),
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
    packer, task = rows.Packer(), ray.get_runtime_context().get_task_id()
    number = ticket["ticket"][0].as_py()
    if number == _BLANK or not (
        claim := value_of(reader.dispatcher.claim.remote(name, number, task))
    ):
        return packer.row(request=_BLANK, peak_bytes=0)
    number, pickled, attempts = claim
    request, allowance = pickle.loads(pickled)
    for result in reader.read(request, attempts):
        packer.add(result)
        if packer.nbytes > allowance:
            break
    return packer.row(request=number, peak_bytes=packer.nbytes)


def _mapped(stage: Stage, block: pa.Table, results: Iterable[BatchResult]) -> list[pa.Table]:
    packer, number = rows.Packer(results), block["request"][0].as_py()
    peak_bytes = max(packer.nbytes, block["peak_bytes"][0].as_py())
    return [packer.row(request=number, peak_bytes=peak_bytes)]
