"""Work that planning hands out: indexing, computed columns and samplers."""

from __future__ import annotations

import math
import os
import pickle
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import islice
from typing import Any, Protocol

import cloudpickle

from wdsray.common.progress import progress
from wdsray.errors import WdsrayError, wrap_error
from wdsray.reader.resources import Readers
from wdsray.workers import processes
from wdsray.workers.choice import uses_ray
from wdsray.workers.futures import WorkerDied, pickled
from wdsray.workers.housekeeping import cancellation_deferred
from wdsray.workers.ray_core import session

_QUICK_SECONDS = 0.1  # Work that takes less is done before a pool would have started.
_MOST_JOBS_PER_TASK = 32
_TASKS_PER_WORKER = 4
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")

Work = Callable[[Any], Any]
Results = Iterator[tuple[int, Any]]  # Each job's number and result, in any order.


class _Pool(Protocol):
    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]: ...


def run(
    label: str,
    work: Work,
    jobs: Sequence[Any],
    *,
    remote: bool,
    readers: Readers,
    local: bool,
) -> Results:
    """Yield each job's number and result as it is done. Long work gets a progress bar."""
    left = dict(enumerate(jobs))
    if not local and uses_ray([readers]):
        yield from _on_ray(label, work, left, readers)
    began = time.monotonic()
    while left and time.monotonic() - began < _QUICK_SECONDS:
        number = next(iter(left))
        yield number, work(left.pop(number))
    if len(left) > 1 and not local and processes.can_start():
        yield from _in_processes(label, work, left, readers, remote)
    if left:
        with progress(label, len(left)) as advance:
            for number, job in left.items():
                yield number, work(job)
                advance(1)


def _in_processes(
    label: str, work: Work, left: dict[int, Any], readers: Readers, remote: bool
) -> Results:
    """With only one core to use, this leaves the jobs to the caller."""
    with processes.size_for_planning() as default:
        if (size := min(readers.concurrency or default, len(left))) == 1:
            return
        pool = processes.ProcessPool(size, pickled(work, cloudpickle.dumps), may_fork=not remote)
        with closing(pool):
            pool.start()
            yield from _in_pool(label, pool, size, 2 * size, left, lambda waited: None)


def _on_ray(label: str, work: Work, left: dict[int, Any], readers: Readers) -> Results:
    """In a Tune trial that has no CPU to spare, this ends early."""
    session.connect()
    from wdsray.workers.ray_core import capacity
    from wdsray.workers.ray_core.tasks import RayPool, shared

    options = {"scheduling_strategy": "SPREAD", "max_retries": 10, **readers.options()}
    pool = RayPool(shared(work), name=f"wdsray {label.lower()}", **options)
    size = readers.concurrency or max(capacity.slots(readers), 1)
    most = readers.concurrency or 2 * size + 8  # A queue also tells an autoscaler to add nodes.
    try:
        yield from _in_pool(label, pool, size, most, left, capacity.Watch([readers]).check)
    except session.TrialStarved:
        return


def _in_pool(
    label: str,
    pool: _Pool,
    size: int,
    most_tasks: int,
    left: dict[int, Any],
    check: Callable[[float], object],
) -> Results:
    """Removes each job from `left` when it is done."""
    numbers, running, waited = iter(list(left)), dict[Future[Any], list[int]](), 0
    count = min(math.ceil(len(left) / (size * _TASKS_PER_WORKER)), _MOST_JOBS_PER_TASK)
    try:
        with progress(label, len(left)) as advance:
            while left:
                while len(running) < most_tasks and (some := list(islice(numbers, count))):
                    running[pool.submit(_each, [left[number] for number in some])] = some
                done, _ = wait(running, 1, FIRST_COMPLETED)
                if waited := 0 if done else waited + 1:
                    check(waited)
                    advance(0)
                for future in done:
                    for number, result in zip(running.pop(future), _value(future), strict=True):
                        del left[number]
                        yield number, result
                        advance(1)
    except WorkerDied:
        raise WdsrayError(
            f"{label} stopped, because a worker crashed, exited or ran out of memory.\nFix: "
            "to see where, make a loader with local=True, which does this work in your process"
        ) from None
    finally:
        for future in running:
            future.cancel()


def _each(work: Work, jobs: Sequence[Any]) -> list[Any] | WdsrayError:
    results = []
    try:
        for job in jobs:
            with cancellation_deferred(threading.Event()):
                results.append(work(job))
    except WdsrayError as error:
        return error  # As a value, it reaches the user without the pool's frames around it.
    return results


def _value(future: Future[Any]) -> Any:
    if isinstance(value := future.result(), WdsrayError):
        raise value
    return value


class Sandbox:
    """Runs a sampler in another process, which has no rank, and global generators of its own."""

    def __init__(self) -> None:
        self._pool = processes.ProcessPool(1, pickle.dumps(None), may_fork=False)
        weakref.finalize(self, self._pool.close)

    def __call__(self, function: Callable[[], Any]) -> Any:
        if session.is_running():
            session.connect()
            from wdsray.workers.ray_core.tasks import RayPool, shared

            # It asks for no CPU, so it never waits for one.
            pool = RayPool(shared(None), num_cpus=0, scheduling_strategy="DEFAULT")
            return _value(pool.submit(_without_rank, function))
        self._pool.start()
        return _value(self._pool.submit(_without_rank, function))


def _without_rank(_: None, function: Callable[[], Any]) -> Any:
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    try:
        return function()
    except Exception as error:
        wrapped = wrap_error(error, "the sampler", skippable=False)
        if re.search(r"process group|RANK|WORLD_SIZE", str(error)):
            wrapped.add_note(
                "Fix: batch_with() runs the sampler in a worker, which has no rank. Let it make "
                "the batches of all ranks, without DistributedSampler; the loader deals them out"
            )
        return wrapped
