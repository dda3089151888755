"""Where read tasks run, and with what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsray.common import checks

# The cluster files give GPU nodes this label, so that reading neither launches nor keeps one.
_UNLESS_LABELLED = {"wdsray/reads": "!never"}


@dataclass(frozen=True, kw_only=True)
class Readers:
    """The workers that index, fetch and decode. Pass to `read`.

    With no Ray running they are this machine's processes, to which only `concurrency` and
    `sample_timeout` apply. Asking for `resources` or labels makes them Ray tasks.

    Example:
        >>> readers = wdsray.Readers(label_selector={"role": "reader"}, sample_timeout=60)

    Attributes:
        num_cpus: CPUs for each task.
        memory: Bytes of memory to reserve for each task.
        resources: Custom resources for each task, such as `{"reader": 1}`.
        label_selector: The labels of the nodes to run on, such as `{"role": "reader"}`. Without
            this or `resources`, any node that is not labelled `wdsray/reads=never`.
        concurrency: The most tasks at a time for each loader. By default, as many as find room
            on Ray, or a process for each of the rank's cores, up to 16.
        patience: Seconds to wait while no node has room for a task, before giving up. By default
            1,200 under an autoscaler or while other jobs hold the CPUs, and otherwise 5.
        sample_timeout: Seconds after which a sample that is still being worked on is bad. Its
            worker is ended. A local loader has no limit, so that a debugger can stop it.
    """

    num_cpus: float = 1
    memory: int | None = None
    resources: Mapping[str, float] | None = None
    label_selector: Mapping[str, str] | None = None
    concurrency: int | None = None
    patience: float | None = None
    sample_timeout: float | None = None

    def __post_init__(self) -> None:
        checks.amount("num_cpus", self.num_cpus, zero=True)
        checks.whole_or_none("memory", self.memory)
        checks.amounts("resources", self.resources or {})
        checks.whole_or_none("concurrency", self.concurrency)
        checks.amount("patience", self.patience or 0, zero=True)
        if self.sample_timeout is not None:
            checks.amount("sample_timeout", self.sample_timeout)
        if not isinstance(self.label_selector or {}, Mapping):
            raise TypeError(f"label_selector={self.label_selector!r}: give a dict of node labels")

    def labels(self) -> dict[str, str]:
        """The label selector that applies."""
        return dict(self.label_selector or ({} if self.resources else _UNLESS_LABELLED))

    def options(self) -> dict[str, Any]:
        """The same, as keyword arguments for Ray."""
        given = {
            "memory": self.memory,
            "resources": dict(self.resources or {}),
            "label_selector": self.labels(),
        }
        return {"num_cpus": self.num_cpus, **{key: value for key, value in given.items() if value}}

    def demand(self) -> dict[str, float]:
        """What one task holds while it runs."""
        amounts = {"CPU": self.num_cpus, "memory": self.memory or 0, **(self.resources or {})}
        return {name: amount for name, amount in amounts.items() if amount}


def combined(sources: Sequence[Readers]) -> Readers:
    """What one task needs to read several sources: the most that any of them asks for."""
    if len(chosen := [one for one in sources if one != Readers()]) < 2:
        return chosen[0] if chosen else Readers()
    labels: dict[str, str] = {}
    resources: dict[str, float] = {}
    for one in chosen:
        for name, rule in (one.label_selector or {}).items():
            if labels.setdefault(name, rule) != rule:
                raise ValueError(
                    f"One task would read sources whose readers= ask for the label {name!r} to be "
                    f"both {labels[name]!r} and {rule!r}. Mix their Batches and use loader(), "
                    "which reads each batch on its own source's nodes"
                )
        for name, amount in (one.resources or {}).items():
            resources[name] = max(resources.get(name, 0), amount)

    def given(name: str) -> list[Any]:
        return [value for one in chosen if (value := getattr(one, name)) is not None]

    return Readers(
        num_cpus=max(given("num_cpus")),
        memory=max(given("memory"), default=None),
        resources=resources or None,
        label_selector=labels or None,
        concurrency=min(given("concurrency"), default=None),
        patience=max(given("patience"), default=None),
        sample_timeout=max(given("sample_timeout"), default=None),
    )
