"""Tells how many read tasks the cluster has room for, and when waiting for them is hopeless."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import ray

from wdsray.errors import WdsrayError, warn
from wdsray.reader.resources import Readers
from wdsray.workers.ray_core import session

_NODE_GROUP = "ray.io/node-group"  # Ray's cluster launcher and KubeRay give their nodes this label.
_NODES_A_SECOND = 8  # A waiting rank reads about the cluster's nodes no faster than this.
_SHORT_SECONDS, _SUSPICIOUS_SECONDS, _LONG_SECONDS = 5, 60, 1200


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
        if node["Alive"] and matches(node["Labels"], readers.labels()):
            has, taken = node["Resources"], held.get(node["NodeID"], Counter())
            fits = [(has.get(name, 0) - taken[name]) / n for name, n in readers.demand().items()]
            total += max(math.floor(min(fits, default=max(has.get("CPU", 1), 1)) + 1e-6), 0)
    return total


def autoscales() -> bool:
    """It asks the nodes, since a driver that a shell starts has none of their variables."""
    return any(_NODE_GROUP in node["Labels"] for node in ray.nodes())


def matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    for name, rule in selector.items():
        listed = rule.removeprefix("!")
        values = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
        if (labels.get(name) in [value.strip() for value in values]) == rule.startswith("!"):
            return False
    return True


def distinct(readers: Sequence[Readers]) -> list[Readers]:
    return [one for place, one in enumerate(readers) if one not in readers[:place]]


class Watch:
    """Turns waiting for ever into an error.

    Args:
        readers: What the read tasks of each source need.
        later: What the workers of later stages need, each with its `concurrency` if they are
            actors, which hold their CPUs even while idle.
    """

    def __init__(self, readers: Sequence[Readers], later: Sequence[Readers] = ()) -> None:
        self._readers, self._later = distinct(readers), later
        self._fitted = 0.0  # When the tasks last had room.
        self._warned = False
        self._has_room, self._next_look = True, -math.inf

    def check(self, waited: float) -> bool:
        """Call it each second of a wait. It returns whether there is room, or gives up."""
        now = time.monotonic()
        if now >= self._next_look:
            self._has_room = self._look(now, waited)
            self._next_look = now + len(ray.nodes()) // _NODES_A_SECOND
        return self._has_room

    def wait_for_room(self) -> None:
        began = time.monotonic()
        while not self.check(time.monotonic() - began):
            time.sleep(1)

    def _look(self, now: float, waited: float) -> bool:
        self._fitted = max(self._fitted, now - waited)
        for readers in self._readers:
            if problem := self._problem(readers, ignore_others=False):
                self._endure(readers, problem, now - self._fitted)
                return False
            free = ray.available_resources() if waited > _SUSPICIOUS_SECONDS else None
            if free is not None and free.get("CPU", 0) < readers.num_cpus:
                self._warn(readers, "No CPU has been free for a minute, so read tasks may be stuck")
        self._fitted = now
        return True

    def _endure(self, readers: Readers, problem: str, seconds: float) -> None:
        if readers == Readers() and session.in_tune_trial():
            raise session.TrialStarved(
                "Tune's trials hold every CPU, so this one reads in its own process. For parallel "
                "reading, leave CPUs free with TuneConfig(max_concurrent_trials=...)"
            )
        others = not self._problem(readers, ignore_others=True)
        default = _LONG_SECONDS if others or autoscales() else _SHORT_SECONDS
        patience = default if readers.patience is None else readers.patience
        if others:
            problem = "Other jobs, trainers or Tune trials hold the CPUs that read tasks need"
        if seconds >= patience:
            raise WdsrayError(_message(readers, problem))
        if seconds >= _SHORT_SECONDS:
            self._warn(readers, f"Waiting up to {patience:,.0f} s. {problem}")

    def _problem(self, readers: Readers, ignore_others: bool) -> str | None:
        for needs in self._later:
            if slots(needs, ignore_others=ignore_others) < (count := needs.concurrency or 1):
                return f"There is no room for map_batches() on {count} x {needs.demand()}"
        if not slots(readers, ignore_others=ignore_others):
            return "No node of this Ray cluster can ever run a read task"
        held = sum(needs.num_cpus * (needs.concurrency or 0) for needs in self._later)
        if held and readers.num_cpus and not readers.label_selector:
            free = slots(Readers(num_cpus=0.01), ignore_others=ignore_others) / 100
            if free - held < readers.num_cpus:
                return "The actors of map_batches() leave no CPU for a read task"
        return None

    def _warn(self, readers: Readers, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warn(_message(readers, problem))


def _message(readers: Readers, problem: str) -> str:
    labels, cpus = readers.labels(), ray.cluster_resources().get("CPU", 0)
    if all(matches(node["Labels"], labels) for node in ray.nodes()):
        labels = {}  # They are not to blame.
    return (
        f"{problem}. A read task needs {readers.demand()}"
        f"{f' on a node labelled {labels}' if labels else ''}; the cluster has {cpus:g} "
        "CPUs, less those that trainers hold.\nFix: give the trainers fewer, with "
        "ScalingConfig(resources_per_worker={'CPU': 0.5}); run fewer at once, as with "
        "TuneConfig(max_concurrent_trials=...); start Ray with more, with "
        "ray.init(num_cpus=...); add a node; or change read(readers=wdsray.Readers(...)), "
        "whose `patience` also sets how long to wait"
    )
