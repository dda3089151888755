"""A pool of plain Ray tasks. Ray places them, and runs them again when a node is lost."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import cycle
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from wdsray.errors import WdsrayError
from wdsray.reader.resources import Readers
from wdsray.reader.spec import ReadSpec
from wdsray.workers.futures import WorkerDied, pickled, then
from wdsray.workers.housekeeping import cancellation_deferred, keep_freed_memory
from wdsray.workers.ray_core import capacity, session
from wdsray.workers.ray_core.peers import PeerFetch
from wdsray.workers.read_pool import ReadPool
from wdsray.workers.reading import Packed, Reader, Stage, Task

_RETRIES = 1  # For a lost node. After a second death, the caller looks for a bad sample.
_OBJECT_STORE_SHARE = 0.25


def value_of(ref: ray.ObjectRef) -> Any:
    """`ray.get` for a task. That would free the task's CPU, and Ray would start more workers."""
    return ref.future().result()


@dataclass(frozen=True)
class Shared:
    """A pickle in the object store. Tasks carry only this handle, however large the value is."""

    digest: bytes
    ref: ray.ObjectRef = field(compare=False)

    @classmethod
    def put(cls, data: bytes) -> Shared:
        return cls(hashlib.sha256(data).digest(), ray.put(data))

    def get(self) -> Any:
        """The value. A worker keeps it, so a function that holds a model loads it once."""
        if not (box := _box(self.digest)):
            with cancellation_deferred(threading.Event()):  # Unpickling may import.
                box.append(pickle.loads(value_of(self.ref)))
        return box[0]

    def __deepcopy__(self, _: object) -> Shared:
        return self


@lru_cache(4)
def _box(digest: bytes) -> list[Any]:
    return []


def shared(value: Any) -> Shared:
    return Shared.put(pickled(value, cloudpickle.dumps))


def reader_on_ray(spec: ReadSpec, readers: Sequence[Readers]) -> Reader:
    return Reader(spec, tuple(readers), tuple(map(PeerFetch, readers)), cloudpickle.CloudPickler)


def _call(state: Shared, function: Callable[..., Any], *args: Any) -> Any:
    keep_freed_memory()
    return function(state.get(), *args)


class _Actor:
    """Keeps the state, and so the instance of a `map_batches` class."""

    def call(self, *args: Any) -> Any:
        return _call(*args)


@lru_cache(32)
def _task(options: bytes) -> Any:
    """Ray checks a task's options each time that they are set, which takes longer than the call."""
    return ray.remote(**pickle.loads(options))(_call)


class RayPool:
    """Tasks with the same state and the same options for Ray."""

    def __init__(self, state: Shared, **options: Any) -> None:
        self._state, self._task = state, _task(pickle.dumps(options))

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        ref = self.remote(function, *args)
        return _future(ref, [ref])

    def remote(self, function: Callable[..., Any], *args: Any) -> ray.ObjectRef:
        return self._task.remote(self._state, function, *args)


def _future(last: ray.ObjectRef, tasks: list[ray.ObjectRef]) -> Future[Any]:
    """The future of the `last` call in a chain. Cancelling it cancels `tasks`.

    Waiting on it leaves the program free to shut Ray down.
    """
    connection = session.current()

    def result(done: Future[Any]) -> Any:
        cause = done.exception()
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        tasks.clear()
        if isinstance(cause, RayError):
            raise WorkerDied(f"Ray lost a task: {cause}")
        if cause:
            raise cause
        return done.result()

    def cancel() -> None:
        for ref in list(tasks) if session.current() == connection else ():
            ray.cancel(ref)

    return then(last.future(), result, cancel)


class RayReadPool(ReadPool):
    """Reads in Ray tasks. A `map_batches` class gets actors, which live until `close`."""

    def __init__(
        self, spec: ReadSpec, readers: Sequence[Readers], ranks: int = 1, *, nested: bool = False
    ) -> None:
        """A `nested` pool serves a task that already holds what `readers` asks for."""
        super().__init__(spec, readers)
        self.stages = () if nested else self.stages
        self._pickled = pickled(reader_on_ray(spec, readers), cloudpickle.dumps)
        self._ranks, self._nested = ranks, nested
        limits = [*(one.concurrency for one in readers), *map(_most_tasks, self.stages)]
        self.most_tasks = min(filter(None, limits), default=None)
        self._watch = capacity.Watch(readers, [stage.needs for stage in self.stages])
        self._connection: object = None
        self._actors: dict[range, list[Any]] = {}

    def cpus(self) -> float:
        slots = max(map(capacity.slots, capacity.distinct(self.readers)))
        return self.most_tasks or max(slots, 1) / self._ranks

    def budget(self) -> float:
        store = ray.cluster_resources().get("object_store_memory", 0)
        return min(super().budget(), _OBJECT_STORE_SHARE * store / self._ranks)

    def is_usable(self) -> bool:
        return session.is_running()

    def start(self) -> None:
        session.connect()
        if self._connection == session.current():
            return
        self._connection, self._state = session.current(), Shared.put(self._pickled)
        self._actors = {
            stage.numbers: [
                ray.remote(_Actor).options(max_restarts=-1, **_options(stage.needs)).remote()
                for _ in range(stage.needs.concurrency or 0)
            ]
            for stage in self.stages
        }
        self._turns = {numbers: cycle(actors) for numbers, actors in self._actors.items()}

    def submit(self, task: Task, *, retry: bool = True) -> Future[Packed]:
        self._expect_connection()
        needs, retries = self.readers_of(task.request), _RETRIES if retry else 0
        if self._nested:
            needs = Readers(num_cpus=0, label_selector=session.this_node())
        pool = RayPool(self._state, name="wdsray read", max_retries=retries, **_options(needs))
        last = pool.remote(Reader.read, task)
        tasks = [last]  # An actor waits 30 s for a call that was cancelled, so none of those is.
        for stage in () if task.trial else self.stages:
            call = Reader.map, stage.numbers, last
            if actor := next(self._turns[stage.numbers], None):
                last = actor.call.options(max_task_retries=retries).remote(self._state, *call)
            else:
                pool = RayPool(self._state, max_retries=retries, **_options(stage.needs))
                last = pool.remote(*call)
                tasks.append(last)
        return _future(last, tasks)

    def check(self, waited: float) -> None:
        self._expect_connection()
        if not self._nested:
            self._watch.check(waited)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and connection == session.current():
            for actor in (actor for actors in self._actors.values() for actor in actors):
                ray.kill(actor)
        self._actors, self._turns = {}, {}

    def _expect_connection(self) -> None:
        """Any call to Ray after its shutdown would start a new one."""
        if self._connection is None or self._connection != session.current():
            raise WdsrayError("The loader was closed, or Ray shut down, in mid-loop.")


def _most_tasks(stage: Stage) -> int | None:
    return None if stage.needs.concurrency else stage.most_tasks


def _options(needs: Readers) -> dict[str, Any]:
    """A trainer's or a trial's placement group has no room for its readers, so they stay out."""
    options = {**needs.options(), "scheduling_strategy": "DEFAULT"}
    if gpus := options.get("resources", {}).pop("GPU", None):
        options["num_gpus"] = gpus
    return options
