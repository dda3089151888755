"""Brings the blocks of a write's input to the driver, as references and accounts only."""

from __future__ import annotations

import pickle
import queue
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayTaskError

from wdsray.errors import WdsrayError
from wdsray.ray_data import background, cluster
from wdsray.reader.read import BatchResult
from wdsray.readers import Readers


@ray.remote(num_cpus=0, max_retries=10)
def _accounts(block: pa.Table) -> list[bytes]:
    return block["account"].to_pylist() if len(block) else []


def stream(
    datasets: Iterable[ray.data.Dataset], readers: Readers
) -> Iterator[tuple[ray.ObjectRef, list[BatchResult]] | None]:
    """Each block with its rows' accounts, in order, and None for each second without one."""
    ahead, stopped = queue.Queue[Any](8), threading.Event()

    def offer(item: Any) -> bool:
        while not stopped.is_set():
            with suppress(queue.Full):
                ahead.put(item, timeout=0.1)
                return True
        return False

    def pump() -> None:
        try:
            for data in datasets:
                data.context.execution_options.preserve_order = True
                with background.running(data):
                    for bundle in data.iter_internal_ref_bundles():
                        if not all(offer((r, _accounts.remote(r))) for r in bundle.block_refs):
                            return  # Dropping the iterator ends the execution.
            offer(None)
        except BaseException as error:
            offer(error)

    watch = cluster.Watch(readers)
    thread = background.Background(stopped, pump)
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
                raise _plain(item) from None
            yield item[0], list(map(pickle.loads, ray.get(item[1])))
            watch = cluster.Watch(readers)
    finally:
        stopped.set()
        background.join([thread])


def _plain(error: BaseException) -> BaseException:
    """What the user's code raised, on top, and Ray's account of it as a note."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, RayTaskError):
        cause = cause.__cause__
    if cause is None:
        return error
    task: Any = cause
    if isinstance(task.cause, WdsrayError):
        return task.cause.with_traceback(None)
    text = re.sub(r".*ray::.*\n", "", str(task))  # The line that names Ray's task and process.
    last = text.partition("\nThe above exception")[0].strip().splitlines()
    problem = next((line for line in reversed(last) if line[:1].isalpha()), repr(task.cause))
    plain = WdsrayError(f"The Dataset raised {problem}")
    plain.add_note("\n".join(["It was raised here:", *last[-12:]]))
    return plain
