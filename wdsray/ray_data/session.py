"""This process's connection to Ray. Importing this does not import Ray."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from functools import lru_cache
from typing import Any

from wdsray import forks, loopback
from wdsray.common.generators import preserved
from wdsray.errors import WdsrayError


def is_running() -> bool:
    """Whether there is a Ray to use without starting one."""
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
    import ray
    import ray.util.client

    remote = os.environ.get("RAY_ADDRESS", "").startswith("ray://") and not ray.is_initialized()
    if remote or ray.util.client.ray.is_connected():
        raise WdsrayError(
            "wdsray does not work through Ray Client (ray://), as Ray Data does not.\nFix: run the "
            "program on the cluster, with `ray job submit`; or use batches.loader(local=True)"
        )
    if not ray.is_initialized():
        # For a Ray that starts here. By default, used blocks would stay in memory for a second.
        os.environ.setdefault("RAY_free_objects_period_milliseconds", "0")
        # Ray draws its ports from Python's global generator.
        with preserved(), loopback.starting() as options:
            ray.init(include_dashboard=False, logging_level=logging.WARNING, **options)


def can_wait() -> bool:
    """Whether starting Ray may be put off. A program that has imported it may expect it to run."""
    return "ray" not in sys.modules and not is_running()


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
