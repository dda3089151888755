"""This process's connection to Ray. Importing this does not import Ray."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from wdsray import forks, loopback
from wdsray.errors import WdsrayError

_starting: Future[None] | None = None


def is_running() -> bool:
    """Whether there is a Ray to use without starting one."""
    if forks.starting_ray:
        return False
    ray = sys.modules.get("ray")
    found = "RAY_ADDRESS" in os.environ or bool(ray and ray.is_initialized())
    return found and not forks.inherited_ray


def connect() -> None:
    """Join the Ray that is running, or start one on this machine."""
    if forks.inherited_ray:
        raise WdsrayError(
            "This process was forked from one that uses Ray, and cannot share its connection.\n"
            "Fix: use batches.loader(local=True) here, or start the process with 'spawn'. A loader "
            "is parallel by itself, so it needs no DataLoader around it"
        )
    if _starting:
        _starting.result()
    import ray
    import ray.util.client

    remote = os.environ.get("RAY_ADDRESS", "").startswith("ray://") and not ray.is_initialized()
    if remote or ray.util.client.ray.is_connected():
        raise WdsrayError(
            "wdsray does not work through Ray Client (ray://), as Ray Data does not.\nFix: run the "
            "program on the cluster, with `ray job submit`; or use batches.loader(local=True)"
        )
    if not ray.is_initialized():
        with loopback.starting() as options:
            ray.init(include_dashboard=False, logging_level=logging.WARNING, **options)


def can_start_in_background() -> bool:
    """Whether Ray is ours to start. A program that has imported it might start it meanwhile."""
    if forks.starting_ray:
        return not forks.inherited_ray
    return "ray" not in sys.modules and not is_running() and not loopback.is_confined()


def start_in_background() -> None:
    """Start a local Ray, for `connect` to wait for."""
    global _starting
    if _starting or not can_start_in_background():
        return
    _starting = starting = Future[None]()
    forks.starting_ray = True
    starting.add_done_callback(lambda _: setattr(forks, "starting_ray", False))

    def start() -> None:
        try:
            import ray

            # At the level of warnings, Ray would say that this thread can set no signal handler.
            ray.init(include_dashboard=False, logging_level=logging.ERROR)
            starting.set_result(None)
        except BaseException as error:
            starting.set_exception(error)
        threading.Event().wait()  # Linux ends Ray's processes with the thread that started them.

    threading.Thread(target=start, name="wdsray-start", daemon=True).start()
    # The program must not end while Ray is half started.
    threading.Thread(target=starting.exception, name="wdsray-start-wait", daemon=False).start()


def current() -> tuple[str, str] | None:
    """This node's id and this job's, which tell one connection from the next. None without one."""
    ray = sys.modules.get("ray")
    if forks.inherited_ray or not ray or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def this_node() -> dict[str, str]:
    """The labels that select the caller's node."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def actor(kind: type) -> Any:
    """This process's actor of that class, on its node. It ends with the process or its Ray."""
    connect()
    return _started(kind, current())


@lru_cache(2)
def _started(kind: type, connection: object) -> Any:
    import ray

    place = {"label_selector": this_node(), "scheduling_strategy": "DEFAULT"}
    return ray.remote(kind).options(num_cpus=0, max_concurrency=100_000, **place).remote()


def in_tune_trial() -> bool:
    if not (tune := sys.modules.get("ray.tune")):
        return False
    with warnings.catch_warnings(action="ignore"):  # Outside a trial, Tune warns and gives None.
        return tune.get_context().get_trial_id() is not None
