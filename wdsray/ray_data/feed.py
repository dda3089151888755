"""Keeps one rank's batches coming: overlapping executions, read ahead within a budget.

A Ray Dataset stores all its tasks up front, so a long or endless stream is a series of short
executions. Each starts while the last tasks of the one before are running, across epochs too.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import pyarrow as pa
import ray

from wdsray.errors import WdsrayError
from wdsray.loader.recycler import Recycler
from wdsray.ray_data import background, cluster, rows
from wdsray.ray_data.execution import execute
from wdsray.ray_data.pace import Pace
from wdsray.ray_data.shutdown import stop_with_ray
from wdsray.reader.read import BatchResult
from wdsray.reader.request import ReadRequest
from wdsray.readers import Readers

Tag = TypeVar("Tag")
Item = TypeVar("Item", covariant=True)

_READY = 2  # Batches that wait in the trainer's own memory, or on its device.


class Course(Protocol[Tag, Item]):
    """What to read, and what to do with it. `plan` and `finish` run in the feed's threads."""

    copies: bool  # Whether `finish` copies the batch's arrays, so that the feed need not.

    def may_plan(self) -> bool:
        """Whether there is more to read for now."""

    def plan(self, batches: int) -> tuple[Sequence[Tag], ReadRequest | None]:
        """A tag for each of about the next `batches`, and their work; or one tag and no work."""

    def finish(self, tag: Tag, outcome: BatchResult) -> Item:
        """Make a batch ready for the consumer."""


@dataclass
class _Execution:
    tags: deque[Any] = field(default_factory=deque)
    blocks: deque[tuple[ray.ObjectRef | None, int]] = field(default_factory=deque)
    error: BaseException | None = None
    ending: bool = False
    done: bool = False


class Feed(Generic[Item]):
    """Gives the course's items in order. An error comes at its own place in that order."""

    def __init__(
        self, course: Course[Any, Item], readers: Readers, ranks: int, prefetch_bytes: int | None
    ) -> None:
        cluster.connect()
        self._course, self._readers = course, readers
        self._pace = Pace(readers, ranks, prefetch_bytes)
        self._copy = None if course.copies else Recycler().copy
        self._changed = threading.Condition()
        self._executions: deque[_Execution] = deque()
        self._ready: deque[Item | BaseException] = deque()
        self._threads: list[threading.Thread] = []
        self._cancelled = threading.Event()
        stop_with_ray(self)
        with self._changed:
            self._spawn(self._stage)
            self._advance()

    def get(self) -> Item:
        """The next item. Raises WdsrayError rather than wait for tasks that can never run."""
        watch = None
        while True:
            with self._changed:
                self._advance()
                if self._changed.wait_for(lambda: self._ready or self.stopped, timeout=1):
                    if self.stopped:
                        raise WdsrayError("The loader was closed, or Ray shut down, in mid-loop.")
                    item = self._ready.popleft()
                    self._changed.notify_all()
                    break
            watch = watch or cluster.Watch(self._readers)
            watch.check()
        if isinstance(item, BaseException):
            raise item
        return item

    def stop(self) -> None:
        """Cancel the tasks and end the threads."""
        with self._changed:
            self._cancelled.set()
            self._ready.clear()
            self._executions.clear()
            self._changed.notify_all()
        background.join(self._threads)

    @property
    def stopped(self) -> bool:
        return self._cancelled.is_set()

    def _spawn(self, target: Callable[..., None], *args: Any) -> None:
        alive = [thread for thread in self._threads if thread.is_alive()]
        self._threads = [*alive, background.Background(self._cancelled, target, *args)]

    def _advance(self) -> None:
        """Start the next execution if it is time. The caller holds the lock."""
        executions, pace = self._executions, self._pace
        if self.stopped or (executions and not (executions[-1].ending and pace.measured)):
            return
        if sum(len(e.tags) for e in executions) <= pace.batches() and self._course.may_plan():
            executions.append(_Execution())
            self._spawn(self._run, executions[-1])

    def _run(self, execution: _Execution) -> None:
        try:
            self._pace.look_at_cluster()
            tags, work = self._course.plan(self._pace.batches())
            with self._changed:
                execution.tags.extend(tags)
                if work is None:
                    execution.blocks.append((None, 0))
            if work is not None and not self.stopped:
                self._collect(execution, work)
        except BaseException as error:
            execution.error = None if self.stopped else error
        with self._changed:
            execution.ending, execution.done = execution.error is None, True
            self._advance()
            self._changed.notify_all()

    def _collect(self, execution: _Execution, work: ReadRequest) -> None:
        tasks, slots = self._pace.tasks(work), self._pace.slots
        left = sum(task.blocks for task in tasks)
        # The next execution starts once this one's last tasks all have a CPU, since Ray may serve
        # all of its tasks before one that is still queued. It waits for their end where it would
        # otherwise pass a concurrency that the user has set.
        last = 0 if self._readers.concurrency else sum(task.blocks for task in tasks[-slots:])
        for block in execute(tasks, self._readers, self._pace.concurrency):
            with self._changed:
                execution.blocks.append(block)
                left -= 1
                execution.ending = left <= last
                self._advance()
                self._changed.notify_all()

    def _stage(self) -> None:
        """Fetch blocks from the object store and finish their batches, off the trainer's thread."""
        background.give_way()
        try:
            while self._stage_block():
                pass
        except BaseException as error:
            self._put(error)

    def _stage_block(self) -> bool:
        """Its references end with this call, which lets Ray free the block."""
        if not (found := self._next_block()):
            return False
        execution, ref, nbytes = found
        for outcome in [BatchResult()] if ref is None else self._unpacked(ray.get(ref), nbytes):
            if outcome.fatal:
                raise outcome.fatal
            with self._changed:
                if self.stopped:
                    break
                tag = execution.tags.popleft()
                self._advance()
            self._put(self._course.finish(tag, outcome))
        return True

    def _unpacked(self, block: pa.Table, nbytes: int) -> Iterator[BatchResult]:
        each = nbytes / rows.count(block)
        for outcome in rows.unpack(block, self._copy):
            self._pace.observe(outcome, each)
            yield outcome

    def _next_block(self) -> tuple[_Execution, ray.ObjectRef | None, int] | None:
        with self._changed:
            while not self.stopped:
                first = self._executions[0] if self._executions else None
                if first and first.blocks:
                    return first, *first.blocks.popleft()
                if first and first.done:
                    if first.error:
                        raise first.error
                    self._executions.popleft()
                    self._advance()
                else:
                    self._changed.wait()
        return None

    def _put(self, item: Item | BaseException) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < _READY or self.stopped)
            if not self.stopped:
                self._ready.append(item)
                self._changed.notify_all()
