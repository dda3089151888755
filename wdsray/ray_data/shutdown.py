"""Stops whatever is reading before Ray shuts down."""

from __future__ import annotations

import atexit
import weakref
from functools import cache, wraps
from typing import Any, Protocol

import ray
import ray.data


class Stoppable(Protocol):
    def stop(self) -> None: ...


_RUNNING: weakref.WeakSet[Stoppable] = weakref.WeakSet()


def stop_with_ray(reader: Stoppable) -> None:
    """Call `reader.stop` before Ray shuts down, if it is still alive then."""
    _hook_shutdown()
    _RUNNING.add(reader)


@cache
def _hook_shutdown() -> None:
    # An executor that outlives `ray.shutdown()` starts a new Ray with its next call, and programs
    # often shut down while a loader is reading into the next epoch. Ray offers no hook for this.
    shutdown = ray.shutdown

    def stop_all() -> None:
        for reader in list(_RUNNING):
            reader.stop()

    @wraps(shutdown)
    def stop_and_shutdown(*args: Any, **kwargs: Any) -> Any:
        stop_all()
        return shutdown(*args, **kwargs)

    ray.shutdown = stop_and_shutdown
    atexit.register(stop_all)  # After Ray's own handler, so that this one runs first.
