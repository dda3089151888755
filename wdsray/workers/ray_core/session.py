"""This process's connection to Ray. Importing this does not import Ray."""

from __future__ import annotations

import logging
import os
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from wdsray.common.generators import preserved
from wdsray.errors import WdsrayError

_inherited = False  # Whether this process was forked from one that was connected.


class TrialStarved(WdsrayError):
    """Tune's trials hold every CPU. Each could wait for the others for ever."""


def is_running() -> bool:
    """Whether there is a Ray to use: after `ray.init()`, in a job, or on a cluster's node."""
    if _inherited:
        return False
    address = os.environ.get("RAY_ADDRESS")
    return _is_connected() or (address != "local" if address else _node_was_started())


def _is_connected() -> bool:
    return bool(getattr(sys.modules.get("ray"), "is_initialized", bool)())


def _node_was_started() -> bool:
    """`ray start` leaves its cluster's address in a file, which can outlive the cluster."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with suppress(OSError, ValueError):
        host, _, port = Path(folder, "ray", "ray_current_cluster").read_text().rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        return True
    return False


def connect() -> None:
    """Join the Ray that is running. If there is none, the user has asked for one, so start it."""
    if _inherited:
        raise WdsrayError(
            "This process was forked from one that uses Ray, and cannot share its connection.\n"
            "Fix: make a new loader here, or start the process with 'spawn'. A loader is parallel "
            "by itself, so it needs no DataLoader around it"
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
        with preserved():  # Ray draws its ports from Python's global generator.
            ray.init(include_dashboard=False, logging_level=logging.WARNING)


def current() -> tuple[str, str] | None:
    """This node's id and this job's, which tell one connection from the next. None without one."""
    if _inherited or not _is_connected():
        return None
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def this_node() -> dict[str, str]:
    """The labels that select the caller's node."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def in_tune_trial() -> bool:
    if not (tune := sys.modules.get("ray.tune")):
        return False
    with warnings.catch_warnings(action="ignore"):  # Outside a trial, Tune warns and gives None.
        return tune.get_context().get_trial_id() is not None


def _note_fork() -> None:
    global _inherited
    _inherited = _is_connected()


os.register_at_fork(after_in_child=_note_fork)
