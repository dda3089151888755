"""Where read tasks run, and with what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wdsray.common import checks


@dataclass(frozen=True, kw_only=True)
class Readers:
    """The Ray tasks that index, fetch and decode. Pass to `read`.

    Example:
        >>> readers = wdsray.Readers(label_selector={"role": "reader"}, sample_timeout=60)

    Attributes:
        num_cpus: CPUs for each task.
        memory: Bytes of memory to reserve for each task.
        resources: Custom resources for each task, such as `{"reader": 1}`.
        label_selector: The labels of the nodes to run on, such as `{"role": "reader"}`.
        concurrency: The most tasks at a time for each loader. By default, as many as find room.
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

    def options(self) -> dict[str, Any]:
        """The same, as keyword arguments for Ray."""
        given = {
            "memory": self.memory,
            "resources": dict(self.resources or {}),
            "label_selector": dict(self.label_selector or {}),
        }
        return {"num_cpus": self.num_cpus, **{key: value for key, value in given.items() if value}}

    def demand(self) -> dict[str, float]:
        """What one task holds while it runs."""
        amounts = {"CPU": self.num_cpus, "memory": self.memory or 0, **(self.resources or {})}
        return {name: amount for name, amount in amounts.items() if amount}
