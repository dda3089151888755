"""What happens to a bad shard or sample: `on_error`, the counts, and the failure budget."""

from __future__ import annotations

import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from wdsray.errors import DataError, ShardError, WdsrayError, printable, warn

if TYPE_CHECKING:
    from wdsray.reader.result import BatchResult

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


class Failures:
    """Applies `on_error`, and counts what one process has skipped. Safe between threads.

    Args:
        remember: Whether to keep each error's `args` in `told`.
        known: Those of errors that the user has been told of already, which are only counted.
    """

    def __init__(self, *, remember: bool = False, known: Collection[object] = ()) -> None:
        self.told: set[object] = set()
        self._remember, self._known = remember, known
        self.samples = self.shards = self.filtered = 0
        self.reasons = Counter[str]()
        self._latest: DataError | None = None
        self._recent: dict[int, _Recent] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def report(self, policy: Policy, error: DataError) -> None:
        """Raise the error, or count it as skipped."""
        on_error = "skip" if error.args in self._known else policy.on_error
        if on_error == "raise" or (callable(on_error) and on_error(error) is False):
            raise error from None
        reason = re.sub(r"\b\d[\d,.]*", "N", printable(error.problem))[:200]
        with self._lock:
            if isinstance(error, ShardError) and error.key is None:
                self.shards += 1
            else:
                self.samples += 1
            known = reason in self.reasons or len(self.reasons) < _MOST_REASONS
            self.reasons[reason if known else "other"] += 1
            if self._remember:
                self.told.add(error.args)
            self._latest, total = error, self.samples + self.shards
        if on_error == "warn" and total <= _MOST_WARNINGS:
            warn(f"skipped {error}")
        elif on_error == "warn" and total % (10 * _MOST_WARNINGS) == _MOST_WARNINGS + 1:
            warn(f"{total:,} skipped so far; the latest is {error}")

    def judge(self, policy: Policy, bad: int, total: int, what: str) -> None:
        """Stop the run if `bad` out of `total` is over the budget."""
        if bad > policy.budget * total:
            common = "; ".join(f"{text} ({count:,})" for text, count in self.reasons.most_common(3))
            raise WdsrayError(
                f"{bad:,} of {total:,} {what} were skipped, which is over the failure budget of "
                f"{policy.budget:.0%}. The commonest reasons: {common}. The latest is "
                f"{self._latest}\nTo go on regardless, pass read(..., failure_budget=1)"
            )

    def settle(self, result: BatchResult, policies: Sequence[Policy], *, at_end: bool) -> None:
        """Raise a batch's errors or count them, and judge each leaf's latest samples."""
        if result.fatal:
            raise result.fatal
        self.filtered += result.filtered
        for message in result.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        for leaf, error in result.errors:
            self.report(policies[leaf], error)
        for leaf in range(len(policies)) if at_end else result.planned:
            recent = self._recent.setdefault(leaf, _Recent())
            recent.add(sum(own == leaf for own, _ in result.errors), result.planned.get(leaf, 0))
            if recent.total >= (FEWEST if at_end else _RECENT):
                self.judge(policies[leaf], recent.bad, recent.total, "recent samples")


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
