"""Cuts a stream of encoded samples into shards, and writes them with a Ray Datasink.

Where a shard ends depends on the sizes of all samples before it, so one process must decide. The
driver does, from keys and sizes alone. Payloads go from task to task through the object store.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import ray
import ray.data

from wdsray.errors import WdsrayError, wrap_error
from wdsray.ray_data import background, cluster
from wdsray.readers import Readers
from wdsray.writer.output import Output, checksum
from wdsray.writer.tar import END


@dataclass
class ShardPlan:
    """One shard, as byte ranges of blocks.

    Attributes:
        start: The position of its first sample in the source.
        stop: The position after its last.
        ranges: A block, a row of it, and the first and last byte wanted from that.
        written: The checksum of the shard that is there already, if its index gives one.
    """

    number: int
    start: int
    stop: int = 0
    samples: int = 0
    nbytes: int = len(END)
    ranges: list[list[Any]] = field(default_factory=list)
    written: str | None = None

    def add(self, position: int, ref: ray.ObjectRef, row: int, offset: int, size: int) -> None:
        if not self.ranges or self.ranges[-1][:2] != [ref, row]:
            self.ranges.append([ref, row, offset, offset])
        self.ranges[-1][3] += size
        self.stop, self.samples, self.nbytes = position + 1, self.samples + 1, self.nbytes + size

    def pieces(self) -> Iterator[Any]:
        for ref, row, start, stop in self.ranges:
            yield ray.get(ref)["tar"][row].as_buffer()[start:stop]
        yield END


class ShardDatasink(ray.data.Datasink):
    """Writes the cuts that the rows name. A task that runs twice writes the same bytes."""

    def __init__(self, output: Output, cuts: list[ShardPlan]) -> None:
        self.output, self.cuts = output, cuts
        self.errors: list[WdsrayError] = []

    def write(self, blocks: Iterable[pa.Table], ctx: Any) -> WdsrayError | None:
        try:
            for cut in (self.cuts[n] for block in blocks for n in block["item"].to_pylist()):
                if cut.written is None:
                    record = {"start": cut.start, "stop": cut.stop, "samples": cut.samples}
                    self.output.put(cut.number, cut.pieces(), record)
                elif cut.written != checksum(cut.pieces()):
                    raise self.output.conflict([cut.number], "with other contents")
        except (WdsrayError, OSError) as error:
            return wrap_error(error, "writing a shard", skippable=False)
        return None

    def on_write_complete(self, write_result: Any) -> None:
        self.errors += filter(None, write_result.write_returns)


def this_node() -> dict[str, str]:
    """The labels of the one node that is sure to see the caller's disk."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def write_cuts(output: Output, cuts: list[ShardPlan], readers: Readers) -> None:
    """Write these shards now. The tasks take no CPU, which the stream may be holding."""
    local = output.storage.is_local(output.folder)
    labels = this_node() if local else readers.label_selector
    sink, slots = ShardDatasink(output, cuts), max(cluster.slots(readers), 1)
    data = ray.data.from_items(list(range(len(cuts))), override_num_blocks=len(cuts))
    data.context.op_resource_reservation_enabled = False
    options = Readers(num_cpus=0, label_selector=labels).options()
    concurrency = min(slots, len(cuts), 4 if local else slots)
    # Ray Data is quiet in our threads.
    with background.running(data), ThreadPoolExecutor(1, background.NAME) as pool:
        pool.submit(
            data.write_datasink, sink, ray_remote_args=options, concurrency=concurrency
        ).result()
    del data  # Its plan has cycles, which would keep the wave's blocks in the object store.
    gc.collect()
    if sink.errors:
        raise sink.errors[0]
