"""Plain Ray tasks, for indexing and for running samplers."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from wdsray.common.progress import progress
from wdsray.errors import WdsrayError, wrap_error
from wdsray.ray_data import session
from wdsray.ray_data.worker import cancellation_deferred, keep_freed_memory
from wdsray.reader.resources import Readers

_MOST_JOBS_PER_TASK = 32
_TASKS_PER_SLOT = 4


def _each(function: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any] | WdsrayError:
    keep_freed_memory()
    results = []
    try:
        for job in jobs:
            with cancellation_deferred(threading.Event()):
                results.append(function(job))
    except WdsrayError as error:
        return error  # As a value, it reaches the user without Ray's frames around it.
    return results


def run_here(
    label: str, function: Callable[[Any], Any], jobs: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    """Like `distribute`, in the calling process."""
    with progress(label, len(jobs)) as advance:
        for number, job in enumerate(jobs):
            yield number, function(job)
            advance(1)


def distribute(
    readers: Readers, label: str, function: Callable[[Any], Any], jobs: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    """Yield (number, `function(job)`) for each job as it is done, under a progress bar."""
    session.connect()
    import ray

    from wdsray.ray_data import cluster

    slots = readers.concurrency or max(cluster.slots(readers), 1)
    size = min(math.ceil(len(jobs) / (slots * _TASKS_PER_SLOT)), _MOST_JOBS_PER_TASK)
    options = {
        "scheduling_strategy": "SPREAD",
        "max_retries": 10,
        "name": f"wdsray {label.lower()}",
    }
    task = ray.remote(_each).options(**readers.options(), **options)
    starts, running = iter(range(0, len(jobs), size)), dict[Any, int]()
    most = readers.concurrency or 2 * slots + 8  # A queue also tells an autoscaler to add nodes.
    watch = cluster.Watch(readers)
    try:
        with progress(label, len(jobs)) as advance:
            while True:
                for start in islice(starts, most - len(running)):
                    running[task.remote(function, jobs[start : start + size])] = start
                if not running:
                    return
                done, _ = ray.wait(list(running), timeout=1)
                if not done:
                    watch.check()
                for ref in done:
                    results = _raised(ray.get(ref))
                    yield from enumerate(results, running.pop(ref))
                    advance(len(results))
                    watch = cluster.Watch(readers)
    except cluster.TrialStarved:
        for start in [*running.values(), *starts]:
            yield from enumerate(map(function, jobs[start : start + size]), start)
    finally:
        for ref in running:
            ray.cancel(ref)


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        wrapped = wrap_error(error, "the sampler", skippable=False)
        if re.search(r"process group|RANK|WORLD_SIZE", str(error)):
            wrapped.add_note(
                "Fix: batch_with() runs the sampler in a Ray task, which has no rank. Let it make "
                "the batches of all ranks, without DistributedSampler; the loader deals them out"
            )
        return wrapped


def elsewhere(function: Callable[[], Any]) -> Any:
    """Call `function` in another process. It asks for no CPU, so it never waits for one."""
    session.connect()
    import ray

    task = ray.remote(_guarded).options(num_cpus=0, scheduling_strategy="DEFAULT")
    return _raised(ray.get(task.remote(function)))


def _raised(result: Any) -> Any:
    if isinstance(result, WdsrayError):
        raise result
    return result
