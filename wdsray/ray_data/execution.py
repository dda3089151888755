"""One short Ray Data execution, which makes a stretch of one rank's batches."""

from __future__ import annotations

import gc
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import ray

from wdsray.ray_data import background
from wdsray.ray_data.datasource import dataset
from wdsray.ray_data.rows import columns_for, pack, unpack
from wdsray.reader.read import BatchResult, carry_out
from wdsray.reader.request import ReadRequest
from wdsray.readers import Readers

_MOST_GARBAGE = 32 << 20
_EXECUTION_BYTES = 1 << 18  # About what one holds beside its tasks.
_garbage = 0


@dataclass(frozen=True)
class Task:
    """A read task.

    Attributes:
        work: The batches to make.
        stride: How many to fetch at a time.
        per_block: How many to hand over at a time.
        batch_bytes: The size to expect of one, if that is known.
    """

    work: ReadRequest
    stride: int
    per_block: int
    batch_bytes: float = 0

    @property
    def blocks(self) -> int:
        return math.ceil(len(self.work) / self.per_block)


def _blocks(task: Task, columns: int) -> Iterator[pa.Table]:
    made = chain.from_iterable(carry_out(task.work, task.stride))
    groups = iter(lambda: list(islice(made, task.per_block)), [])
    return map(partial(pack, columns=columns), groups)


def execute(
    tasks: Sequence[Task], readers: Readers, concurrency: int
) -> Iterator[tuple[ray.ObjectRef, int]]:
    """Yield each block and its size in bytes, in order. Run it in a `Background` thread."""
    columns = max(columns_for(task.per_block, task.batch_bytes) for task in tasks)
    data = dataset([partial(_blocks, task, columns) for task in tasks], readers, concurrency)
    context = data.context
    context.target_max_block_size = 1  # RankSteps each block over at once.
    # Ray Data's budget starts every execution at one task for a second, gives a rank no CPU when
    # ranks outnumber them, and submits a task only after a CPU has gone idle. Without it the
    # tasks queue in Ray's scheduler; the size of the execution bounds their memory.
    context.op_resource_reservation_enabled = False
    context.downstream_capacity_backpressure_ratio = None
    # If a block is freed before its task has ended, Ray keeps the task's arguments for good.
    recent = deque[ray.ObjectRef](maxlen=max(task.blocks for task in tasks))
    with background.running(data):
        for bundle in data.iter_internal_ref_bundles():
            recent.extend(bundle.block_refs)
            for ref in bundle.block_refs:
                yield ref, bundle.size_bytes() // len(bundle.block_refs)
    _sweep(_EXECUTION_BYTES + sum(task.work.samples.nbytes for task in tasks))


def _sweep(nbytes: int) -> None:
    """Free the tasks of ended executions, once they are worth a pause.

    Ray's operators hold them in cycles, here and in the object store. Python seldom looks for old
    cycles in a process as large as a trainer's, and some trainers tell it never to.
    """
    global _garbage
    _garbage += nbytes
    if _garbage > _MOST_GARBAGE:
        _garbage = 0
        gc.collect()


def outcomes(work: ReadRequest, readers: Readers) -> list[BatchResult]:
    """Make a few batches, now."""
    refs = [ref for ref, _ in execute([Task(work, len(work), len(work))], readers, 1)]
    return [outcome for block in ray.get(refs) for outcome in unpack(block)]
