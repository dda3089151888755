"""What the reader gives: a batch, with an account of its making."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from wdsray.errors import DataError, WdsrayError


@dataclass
class BatchResult:
    """Errors travel as values, so that they reach the user at their own step.

    Attributes:
        batch: The collated samples. It means nothing if `keys` is empty.
        keys: Those of the samples in it.
        planned: For each leaf, how many samples the plan had here.
        errors: The leaf and the error of each sample that is bad.
        warnings: What the user should be told, once for each distinct text.
        filtered: How many samples a `filter` dropped.
        fatal: An error that no policy can skip. No result follows it.
        seed: That of the first sample planned.
        fetched_bytes: The bytes read from storage for it.
        fetch_seconds: How long the reader waited for them.
        step_seconds: The time in each content step, in `collate` and in each `map_batches`.
    """

    batch: Any = None
    keys: list[str] = field(default_factory=list)
    planned: dict[int, int] = field(default_factory=dict)
    errors: list[tuple[int, DataError]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    filtered: int = 0
    fatal: WdsrayError | None = None
    seed: int = 0
    fetched_bytes: int = 0
    fetch_seconds: float = 0
    step_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def decode_seconds(self) -> float:
        return sum(self.step_seconds.values())

    def add_time(self, step: str, seconds: float) -> None:
        self.step_seconds[step] = self.step_seconds.get(step, 0) + seconds

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add_time(step, time.perf_counter() - began)
