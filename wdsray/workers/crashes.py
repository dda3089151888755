"""Finds the sample that kills its worker, by reading smaller and smaller parts of a request.

A healthy run reports nothing and pays nothing for this. A lost node is unlikely to strike twice at
one sample, so only a second death on a sample by itself makes it bad.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from wdsray.errors import DataError, SampleError, WdsrayError
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.workers.futures import WorkerDied
from wdsray.workers.read_pool import ReadPool
from wdsray.workers.reading import Task

_DEATHS = 2
_FIX = "pass on_error='warn' to read() to skip such samples, or look at it with get(key)"


def read_carefully(pool: ReadPool, request: ReadRequest) -> Iterator[BatchResult]:
    """The request's batches, one task at a time. Nothing else may be running in the pool."""
    for number in range(len(request)):
        yield _batch(pool, request.part(number, number + 1))


def _run(pool: ReadPool, task: Task) -> BatchResult:
    pool.start()
    [result] = pool.result(pool.submit(task, retry=False)).results()
    return result


def _batch(pool: ReadPool, batch: ReadRequest) -> BatchResult:
    with suppress(WorkerDied):
        return _run(pool, Task(batch))
    samples = replace(batch, sizes=np.ones(len(batch.samples), np.int64))
    errors = {row: _error_of(pool, samples.part(row, row + 1)) for row in range(len(samples))}
    for _ in range(_DEATHS):
        with suppress(WorkerDied):
            return _run(pool, Task(batch, bad_rows={row: e for row, e in errors.items() if e}))
    raise WdsrayError(
        f"Workers keep dying, or timing out, on {batch.describe(0)}, though on no sample by "
        "itself. The cause may lie in collate or map_batches.\nFix: run it with "
        "loader(local=True) to see why. If memory ran out, make batches smaller"
    )


def _error_of(pool: ReadPool, sample: ReadRequest) -> DataError | None:
    timeout = pool.readers_of(sample).sample_timeout
    for _ in range(_DEATHS):
        _expect_life(pool, sample)  # It also keeps the worker's start off the clock.
        began = time.monotonic()
        with suppress(WorkerDied):
            _run(pool, Task(sample, trial=True))
            return None
        if timeout and time.monotonic() - began > timeout:
            return SampleError(f"it took longer than sample_timeout={timeout:g} s", _FIX)
    return SampleError("it killed its worker twice: a crash, an exit or no memory", _FIX)


def _expect_life(pool: ReadPool, sample: ReadRequest) -> None:
    """Raise if workers die even when they only fetch the sample."""
    for _ in range(_DEATHS):
        with suppress(WorkerDied):
            _run(pool, Task(sample, bad_rows={0: SampleError("")}, trial=True))
            return
    raise WdsrayError(
        "Workers keep dying outside any sample, as while they load your functions or fetch "
        f"{sample.describe(0, 0)}.\nFix: see their output, or Ray's logs. If memory ran out, make "
        "batches smaller or pass read(readers=wdsray.Readers(memory=...))"
    )
