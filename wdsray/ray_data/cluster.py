"""Starts Ray if need be, and tells how many read tasks the cluster has room for."""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Mapping

import ray

from wdsray import loopback
from wdsray.errors import WdsrayError
from wdsray.readers import Readers

# Ray's cluster launcher and KubeRay set one of these on the nodes that they manage.
_AUTOSCALER_VARIABLES = ("RAY_NODE_TYPE_NAME", "RAY_CLOUD_INSTANCE_ID", "RAY_CLUSTER_NAME")
_SUSPICIOUS_SECONDS = 60


def connect() -> None:
    """Join the Ray that is running, or start one on this machine."""
    if not ray.is_initialized():
        with loopback.starting() as options:
            ray.init(include_dashboard=False, logging_level=logging.WARNING, **options)


def slots(readers: Readers) -> int:
    """How many read tasks fit beside the placement groups, which hold Ray Train's workers."""
    held: dict[str, Counter[str]] = {}
    for group in ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for number, node_id in group["bundles_to_node_id"].items():
                held.setdefault(node_id, Counter()).update(group["bundles"][number])
    total = 0
    for node in ray.nodes():
        if node["Alive"] and _matches(node["Labels"], readers.label_selector or {}):
            has, taken = node["Resources"], held.get(node["NodeID"], Counter())
            fits = [(has.get(name, 0) - taken[name]) / n for name, n in readers.demand().items()]
            total += max(math.floor(min(fits, default=max(has.get("CPU", 1), 1)) + 1e-6), 0)
    return total


def _matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    for name, rule in selector.items():
        listed = rule.removeprefix("!")
        values = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
        if (labels.get(name) in [value.strip() for value in values]) == rule.startswith("!"):
            return False
    return True


class Watch:
    """Turns waiting for ever into an error. Call `check` now and then while waiting for tasks."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._began = self._fitted = time.monotonic()
        self._warned = False
        self._scales = any(name in os.environ for name in _AUTOSCALER_VARIABLES)
        default = 1200 if self._scales else 5
        self._patience = default if readers.patience is None else readers.patience

    def check(self) -> None:
        now = time.monotonic()
        if slots(self._readers):
            self._fitted = now
            if now - self._began > _SUSPICIOUS_SECONDS and self._actors_hold_everything():
                self._warn("no CPU has been free for a minute, so read tasks may be stuck")
        elif now - self._fitted >= self._patience:
            raise WdsrayError(self._message("No node of this Ray cluster can ever run a read task"))
        elif self._scales:
            self._warn(f"waiting up to {self._patience:,.0f} s for a node that can run read tasks")

    def _actors_hold_everything(self) -> bool:
        return ray.available_resources().get("CPU", 0) < self._readers.num_cpus

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(self._message(problem), stacklevel=3)

    def _message(self, problem: str) -> str:
        labels = self._readers.label_selector
        cpus = ray.cluster_resources().get("CPU", 0)
        return (
            f"{problem}. A task needs {self._readers.demand()}"
            f"{f' on a node labelled {dict(labels)}' if labels else ''}; the cluster has {cpus:g} "
            "CPUs, less those that trainers hold.\nFix: give the trainers fewer, with "
            "ScalingConfig(resources_per_worker={'CPU': 0.5}); start Ray with more, with "
            "ray.init(num_cpus=...); add a node; or change read(readers=wdsray.Readers(...)), "
            "whose `patience` also sets how long to wait for a node"
        )
