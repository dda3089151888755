"""What `write` takes its samples from: tasks that turn them into tar entries, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor

from wdsray.failures import Failures, Policy
from wdsray.plan.picks import Ints
from wdsray.ray_data import cluster
from wdsray.ray_data.datasink import this_node
from wdsray.ray_data.datasource import dataset
from wdsray.ray_data.inputs import paths_in
from wdsray.readers import Readers
from wdsray.writer.entries import attempt, entry

_TASK_BYTES = 16 << 20
_TASK_SAMPLES = 2048


@dataclass
class WriteInput:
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


def cuts(nbytes: Ints, readers: Readers) -> Iterator[tuple[int, int]]:
    """Divide items of these sizes among tasks."""
    spread = -(-len(nbytes) // (4 * max(cluster.slots(readers), 1)))
    weights = np.maximum(nbytes / _TASK_BYTES, 1 / min(spread, _TASK_SAMPLES))
    starts = np.flatnonzero(np.diff(np.floor(np.cumsum(weights) - weights), prepend=-1))
    return pairwise([*starts.tolist(), len(nbytes)])


def of_dataset(data: ray.data.Dataset) -> WriteInput:
    """The rows of any Dataset, whose own settings stay as they are."""
    encoded = ray.data.Dataset.copy(data, _deep_copy=True).map_batches(
        _encode_rows, batch_size=None, batch_format="pyarrow", zero_copy_batch=True
    )
    return WriteInput(lambda *_: [encoded], None, "dataset", paths_in(data))


def _encode_rows(table: pa.Table) -> Iterator[pa.Table]:
    step = max(min(len(table) * _TASK_BYTES // max(table.nbytes, 1), _TASK_SAMPLES), 1)
    for start in range(0, len(table), step):
        rows = BlockAccessor.for_block(table.slice(start, step)).iter_rows(public_row_format=True)
        yield attempt(entry(row, 0, {}) for row in rows)


def of_files(
    items: Sequence[Any], nbytes: Ints, load: Callable[[Any], Any], identity: str
) -> WriteInput:
    """The samples that `load` reads from this node's disk, one for each item, byte for byte."""
    cluster.connect()
    readers = Readers(num_cpus=0, label_selector=this_node(), concurrency=4)

    def stretch(start: int, stop: int) -> Iterator[ray.data.Dataset]:
        bounds = [(start + low, start + high) for low, high in cuts(nbytes[start:stop], readers)]
        reads = [partial(_encode_files, load, items[low:high], low) for low, high in bounds]
        yield dataset(reads, readers, readers.concurrency)

    return WriteInput(stretch, len(items), identity, readers=readers)


def _encode_files(
    load: Callable[[Any], Any], items: Sequence[Any], start: int
) -> Iterator[pa.Table]:
    yield attempt(entry(load(item), at, {}, verbatim=True) for at, item in enumerate(items, start))
