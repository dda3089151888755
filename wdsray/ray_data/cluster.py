"""Tells how many read tasks the cluster has room for, and when waiting for them is hopeless."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import ray

from wdsray.errors import WdsrayError, warn
from wdsray.ray_data import session
from wdsray.reader.resources import Readers

# Ray's cluster launcher and KubeRay set one of these on the nodes that they manage.
_AUTOSCALER_VARIABLES = ("RAY_NODE_TYPE_NAME", "RAY_CLOUD_INSTANCE_ID", "RAY_CLUSTER_NAME")
_SHORT_SECONDS, _SUSPICIOUS_SECONDS, _LONG_SECONDS = 5, 60, 1200


class TrialStarved(WdsrayError):
    """Tune's trials hold every CPU. Each could wait for the others for ever."""


def slots(readers: Readers, *, ignore_others: bool = False) -> int:
    """How many tasks fit beside the placement groups, which hold trainers and Tune's trials.

    With `ignore_others`, only the group that this process runs in counts.
    """
    own = ray.get_runtime_context().get_placement_group_id() if ignore_others else None
    held: dict[str, Counter[str]] = {}
    for name, group in ray.util.placement_group_table().items():
        if group["state"] == "CREATED" and (name == own or not ignore_others):
            for number, node_id in group["bundles_to_node_id"].items():
                held.setdefault(node_id, Counter()).update(group["bundles"][number])
    total = 0
    for node in ray.nodes():
        if node["Alive"] and matches(node["Labels"], readers.label_selector or {}):
            has, taken = node["Resources"], held.get(node["NodeID"], Counter())
            fits = [(has.get(name, 0) - taken[name]) / n for name, n in readers.demand().items()]
            total += max(math.floor(min(fits, default=max(has.get("CPU", 1), 1)) + 1e-6), 0)
    return total


def matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    for name, rule in selector.items():
        listed = rule.removeprefix("!")
        values = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
        if (labels.get(name) in [value.strip() for value in values]) == rule.startswith("!"):
            return False
    return True


class Watch:
    """Turns waiting for ever into an error. Call `check` now and then while waiting for tasks.

    Args:
        readers: What a read task needs.
        later: What the workers of later operators need, each with its `concurrency` if they are
            actors, which hold their CPUs even while idle.
    """

    def __init__(self, readers: Readers, later: Sequence[Readers] = ()) -> None:
        self._readers, self._later = readers, later
        self._began = self._fitted = time.monotonic()
        self._warned = False

    def check(self) -> None:
        now, readers = time.monotonic(), self._readers
        if not (problem := self._problem(ignore_others=False)):
            self._fitted = now
            if now - self._began > _SUSPICIOUS_SECONDS and self._actors_hold_everything():
                self._warn("No CPU has been free for a minute, so read tasks may be stuck")
            return
        if readers == Readers() and session.in_tune_trial():
            raise TrialStarved(
                "Tune's trials hold every CPU, so this one reads in its own process. For parallel "
                "reading, leave CPUs free with TuneConfig(max_concurrent_trials=...)"
            )
        scales = any(name in os.environ for name in _AUTOSCALER_VARIABLES)
        others = not self._problem(ignore_others=True)
        default = _LONG_SECONDS if scales or others else _SHORT_SECONDS
        patience = default if readers.patience is None else readers.patience
        if others:
            problem = "Other jobs, trainers or Tune trials hold the CPUs that read tasks need"
        if now - self._fitted >= patience:
            raise WdsrayError(self._message(problem))
        if now - self._fitted >= _SHORT_SECONDS:
            self._warn(f"Waiting up to {patience:,.0f} s. {problem}")

    def _problem(self, ignore_others: bool) -> str | None:
        for needs in self._later:
            if slots(needs, ignore_others=ignore_others) < (needs.concurrency or 1):
                count = needs.concurrency or 1
                return f"There is no room for map_batches() on {count} x {needs.demand()}"
        room = slots(self._readers, ignore_others=ignore_others)
        held = sum(needs.num_cpus * (needs.concurrency or 0) for needs in self._later)
        if not room:
            return "No node of this Ray cluster can ever run a read task"
        if held and self._readers.num_cpus and not self._readers.label_selector:
            free = slots(Readers(num_cpus=0.01), ignore_others=ignore_others) / 100
            if free - held < self._readers.num_cpus:
                return "The actors of map_batches() leave no CPU for a read task"
        return None

    def _actors_hold_everything(self) -> bool:
        return ray.available_resources().get("CPU", 0) < self._readers.num_cpus

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warn(self._message(problem))

    def _message(self, problem: str) -> str:
        labels = self._readers.label_selector
        cpus = ray.cluster_resources().get("CPU", 0)
        return (
            f"{problem}. A read task needs {self._readers.demand()}"
            f"{f' on a node labelled {dict(labels)}' if labels else ''}; the cluster has {cpus:g} "
            "CPUs, less those that trainers hold.\nFix: give the trainers fewer, with "
            "ScalingConfig(resources_per_worker={'CPU': 0.5}); run fewer at once, as with "
            "TuneConfig(max_concurrent_trials=...); start Ray with more, with "
            "ray.init(num_cpus=...); add a node; or change read(readers=wdsray.Readers(...)), "
            "whose `patience` also sets how long to wait"
        )
