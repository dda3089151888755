"""This machine's pool: the standard library's `ProcessPoolExecutor`, with workers that end with it.

A worker is forked where that is safe, since it then starts in milliseconds and shares the memory of
torch. Otherwise loky starts a fresh one, which needs no `__main__` guard either. Threads will not
do: a crash in one ends the trainer, and their Python slows the trainer's.
"""

from __future__ import annotations

import fcntl
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from wdsray.workers import world
from wdsray.workers.futures import WorkerDied, then
from wdsray.workers.housekeeping import keep_freed_memory
from wdsray.workers.shared_memory import Layout, SharedFile, Slot

_MOST_WORKERS = 16  # Unless more are asked for. Each takes memory, and time to start.
_NICENESS = 10  # The trainer comes first.
_LARGEST_REUSED = 256 << 20
_FORK_SECONDS = 5
_CORES_LOCK = f"wdsray-cores-{os.getuid()}.lock"

# Our background threads hold this while they work, so that no fork copies a lock that they hold.
no_fork = threading.RLock()
_forking = threading.local()
_pools = weakref.WeakSet["ProcessPool"]()
_ending = weakref.WeakSet[threading.Thread]()  # The threads of executors that were shut down.
_pickled_state = b""  # In a worker.


def can_start() -> bool:
    """Not in a DataLoader's worker, which may have no children."""
    return not multiprocessing.current_process().daemon


def default_size(ranks_on_node: int = 1) -> int:
    """A rank's share of the cores that this process may use."""
    from loky import cpu_count

    return min(max(cpu_count() // ranks_on_node, 1), _MOST_WORKERS)


@contextmanager
def size_for_planning() -> Iterator[int]:
    """All of the node's cores for the first rank that asks, and meanwhile its share for any other.

    Ranks that need the same index wait while one of them builds it, so that one has no rival.
    """
    with ExitStack() as stack:
        sharing = world.ranks_on_node()
        with suppress(OSError):
            file = stack.enter_context(Path(tempfile.gettempdir(), _CORES_LOCK).open("a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Forked workers have a copy of it.
            sharing = 1
        yield default_size(sharing)


class ProcessPool:
    """When one worker dies, every unfinished future fails, and so do later ones until `start`.

    Args:
        size: The number of workers.
        state: A pickle. Each worker loads it once, as the first argument of every call.
        may_fork: False if the workers need what does not survive a fork, as storage clients.
    """

    def __init__(self, size: int, state: bytes, *, may_fork: bool) -> None:
        self._size, self._state, self._may_fork = size, state, may_fork
        self._executor: ProcessPoolExecutor | None = None
        self._spare: deque[SharedFile] = deque()
        self._broken, self._owner = False, os.getpid()
        self._kill: Callable[[], object] = lambda: None
        _pools.add(self)

    def start(self) -> None:
        """Start the workers, unless they are running."""
        if self._executor and not self._broken and self._owner == os.getpid():
            return
        self.close()
        # From another thread, a fork could catch the trainer in the middle of an import or a print.
        on_main = threading.current_thread() is threading.main_thread()
        fork = self._may_fork and on_main and sys.platform == "linux"
        quiet = fork and no_fork.acquire(timeout=_FORK_SECONDS)
        # A worker must not collect the parent's garbage: FFmpeg's objects would wait for threads.
        collects = gc.isenabled()
        gc.disable()
        try:
            context = multiprocessing.get_context("fork") if quiet else _fresh_context()
            executor = ProcessPoolExecutor(self._size, context, _set_up, (self._state, os.getpid()))
            self._executor, self._broken, self._owner = executor, False, os.getpid()
            # Also when a process from multiprocessing ends, which would wait for its children.
            self._kill = Finalize(self, _kill, (executor,), exitpriority=100)
            for _ in range(self._size):
                executor.submit(_load_state)  # It starts its workers only when it has work.
        finally:
            if collects:
                gc.enable()
            if quiet:
                no_fork.release()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call `function(state, *args)` in a worker. Arrays in the result are read-only."""
        try:
            file = self._spare.pop()
        except IndexError:
            file = SharedFile()
        slot, executor = file.put(function, args), self._executor
        try:
            if executor is None:
                raise BrokenProcessPool
            running = executor.submit(_call, slot)
        except RuntimeError as error:  # It is broken, or closed.
            running = Future()
            running.set_exception(BrokenProcessPool(error))

        def result(done: Future[Layout]) -> Any:
            try:
                return file.take(done.result(), self._reuse)
            except BrokenProcessPool:
                self._broken |= executor is self._executor
                raise WorkerDied("A worker process crashed, exited or was killed.") from None

        return then(running, result, file.cancel)

    def close(self) -> None:
        """Kill the workers, whatever they are doing."""
        self._executor, self._spare = None, deque()
        self._kill()

    def _reuse(self, file: SharedFile) -> None:
        if self._executor and file.nbytes <= _LARGEST_REUSED and self._owner == os.getpid():
            self._spare.append(file)


def _kill(executor: ProcessPoolExecutor) -> None:
    for process in list(executor._processes.values()):  # Python 3.14 has kill_workers().
        if process.pid and process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    if manager := executor._executor_manager_thread:
        _ending.add(manager)  # type: ignore[arg-type]
    executor.shutdown(wait=False)


def _fresh_context() -> Any:
    from loky.backend import get_context

    return get_context("loky")


def _set_up(state: bytes, parent: int) -> None:
    global _pickled_state
    _pickled_state = state
    _state.cache_clear()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # Or the collector would copy every page of the parent's objects.
    gc.enable()
    os.nice(_NICENESS)
    keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = "1"  # As in Ray's workers.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads did not come along.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


@cache
def _state() -> Any:
    return pickle.loads(_pickled_state)


def _load_state() -> None:
    """While the caller plans. A state that cannot be loaded fails again in the first call."""
    with suppress(Exception, SystemExit):
        _state()


def _call(slot: Slot) -> Layout:
    try:
        return slot.call(_state())
    except SystemExit:  # The executor would raise it in the parent.
        os._exit(1)


def _before_fork() -> None:
    """The user's own forks, such as a DataLoader's, wait for our threads too."""
    _forking.holds_lock = no_fork.acquire(timeout=_FORK_SECONDS)


def _after_fork() -> None:
    if _forking.holds_lock:
        no_fork.release()


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()
    for thread in list(_ending):
        thread.join(1)  # Or Python's own hook may write to a pipe that the thread is closing.


# This runs before the executor's own hook, which would wait for every task, even one that hangs.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork,
    after_in_child=no_fork._at_fork_reinit,  # type: ignore[attr-defined]
)
