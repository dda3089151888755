"""What happens to a bad shard or sample: `on_error`, the counts, and the failure budget."""

from __future__ import annotations

import re
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from wdsray.errors import DataError, ShardError, WdsrayError, printable

OnError = Literal["raise", "warn", "skip"] | Callable[[DataError], object]

# The budget applies to this many of the latest samples; a whole epoch is judged from fewer.
_RECENT = 1000
FEWEST = 50

_MOST_WARNINGS = 100
_MOST_REASONS = 50


@dataclass(frozen=True)
class Policy:
    """The arguments `on_error` and `failure_budget` of `read`."""

    on_error: OnError
    budget: float

    def apply(self, error: DataError) -> None:
        """Raise the error, unless it is to be skipped."""
        if self.on_error == "raise" or (callable(self.on_error) and self.on_error(error) is False):
            raise error from None


class Failures:
    """Counts what one process has skipped. Safe between threads."""

    def __init__(self) -> None:
        self.samples = self.shards = 0
        self.reasons = Counter[str]()
        self._latest: DataError | None = None
        self._recent: dict[int, _Recent] = {}
        self._lock = threading.Lock()

    def report(self, policy: Policy, error: DataError) -> None:
        """Raise the error, or count it as skipped."""
        policy.apply(error)
        reason = re.sub(r"\b\d[\d,.]*", "N", printable(error.problem))[:200]
        with self._lock:
            if isinstance(error, ShardError) and error.key is None:
                self.shards += 1
            else:
                self.samples += 1
            known = reason in self.reasons or len(self.reasons) < _MOST_REASONS
            self.reasons[reason if known else "other"] += 1
            self._latest, total = error, self.samples + self.shards
        if policy.on_error == "warn" and total <= _MOST_WARNINGS:
            warnings.warn(f"skipped {error}", stacklevel=2)
        elif policy.on_error == "warn" and total % (10 * _MOST_WARNINGS) == _MOST_WARNINGS + 1:
            warnings.warn(f"{total:,} skipped so far; the latest is {error}", stacklevel=2)

    def judge(self, policy: Policy, bad: int, total: int, what: str) -> None:
        """Stop the run if `bad` out of `total` is over the budget."""
        if bad > policy.budget * total:
            common = "; ".join(f"{text} ({count:,})" for text, count in self.reasons.most_common(3))
            raise WdsrayError(
                f"{bad:,} of {total:,} {what} were skipped, which is over the failure budget of "
                f"{policy.budget:.0%}. The commonest reasons: {common}. The latest is "
                f"{self._latest}\nTo go on regardless, pass read(..., failure_budget=1)"
            )

    def watch(self, leaf: int, policy: Policy, bad: int, total: int, *, at_end: bool) -> None:
        """Add a batch to a leaf's latest samples, and judge those once there are enough."""
        recent = self._recent.setdefault(leaf, _Recent())
        recent.add(bad, total)
        if recent.total >= (FEWEST if at_end else _RECENT):
            self.judge(policy, recent.bad, recent.total, "recent samples")


class _Recent:
    def __init__(self) -> None:
        self.bad = self.total = 0
        self._batches: deque[tuple[int, int]] = deque()

    def add(self, bad: int, total: int) -> None:
        if total:
            self._batches.append((bad, total))
            self.bad, self.total = self.bad + bad, self.total + total
        while self._batches and self.total - self._batches[0][1] >= _RECENT:
            bad, total = self._batches.popleft()
            self.bad, self.total = self.bad - bad, self.total - total
