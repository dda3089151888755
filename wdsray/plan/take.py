"""`take` and `with_epoch`: epochs of a given number of items.

Each stands in for the other in one case, so they share this module.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.epochs import Restarted, Stream
from wdsray.plan.order import ENDLESS, Cursor, DerivedOrder, Order
from wdsray.plan.selection import NOTHING, Selection
from wdsray.plan.step import PlanStep


@dataclass(frozen=True)
class TakeStep(PlanStep):
    count: int

    method = "take"
    fixed_subset = adapts_midway = True

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        if parent.traits.endless:
            return WithEpochStep(self.count).order(parent, later)
        return Take(parent, self.count)

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        kind = ContinuedWithEpoch if parent.traits.endless else ContinuedTake
        return kind(parent, self.count, done)


@dataclass(frozen=True)
class WithEpochStep(PlanStep):
    count: int

    method = "with_epoch"
    adapts_midway = True

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        # Fresh independent draws are as good as the next ones, and need no scan to be found.
        fresh = parent.traits.independent and parent.traits.scans
        return Take(parent, self.count) if fresh else WithEpoch(parent, self.count)

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        return ContinuedWithEpoch(parent, self.count, done)


class Take(Restarted):
    """The first `count` items of each of the parent's epochs."""

    def __init__(self, parent: Order, count: int) -> None:
        super().__init__(
            parent,
            endless=False,
            independent=False,
            same_samples=not parent.traits.varies,
            same_length=parent.traits.same_length or parent.traits.endless,
        )
        self._count = count

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return min(self._count, self.parent.length(epoch, min(enough, self._count)))

    def passes_within(self, epoch: int, counts: Ints) -> Floats:
        return self.parent.passes(epoch, counts) - self.parent.passes_at(epoch, 0)

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        return count, NOTHING

    def done(self, cursor: Cursor) -> int:
        return cursor.count - len(cursor.held.ids)


class ContinuedTake(Take):
    """Its first epoch is shorter by `done` items."""

    def __init__(self, parent: Order, count: int, done: int) -> None:
        super().__init__(parent, count)
        self.traits = replace(self.traits, same_length=False, same_samples=False)
        self._left = max(count - done, 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if epoch:
            return super().length(epoch, enough)
        return min(self._left, self.parent.length(0, min(enough, self._left)))

    def passes(self, epoch: int, counts: Ints) -> Floats:
        """Counts the epochs before the change too, as if each had drawn as much as one does now."""
        parent = self.parent
        second = parent.passes_at(1, 0)
        offered = parent.passes_at(1, parent.length(1)) - second
        start = parent.passes_at(epoch, 0) if epoch else second - offered
        taken = self._worth(1) / np.where(offered > 0, offered, 1)
        return np.maximum(start, 0) * taken + parent.passes(epoch, counts) - np.maximum(start, 0)


class WithEpoch(DerivedOrder):
    """Epochs of `count` items, each going on in the parent's stream where the last stopped."""

    def __init__(self, parent: Order, count: int) -> None:
        super().__init__(
            parent,
            endless=False,
            independent=False,
            varies=True,
            same_samples=False,
            same_length=True,
        )
        self._count, self.stream = count, Stream(parent)

    def start(self, epoch: int) -> int:
        """Where in the stream an epoch begins."""
        return epoch * self._count

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return 0 if self.stream.empty else self.start(epoch + 1) - self.start(epoch)

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.stream.at(positions + self.start(epoch))

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.stream.passes(counts + self.start(epoch))

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        return [self.stream.cursor(self.start(cursor.epoch) + cursor.count, cursor.held)]

    def done(self, cursor: Cursor) -> int:
        return cursor.count - len(cursor.held.ids)


class ContinuedWithEpoch(WithEpoch):
    """Its first epoch is shorter by `done` items."""

    def __init__(self, parent: Order, count: int, done: int) -> None:
        super().__init__(parent, count)
        self.traits = replace(self.traits, same_length=False, same_samples=False)
        self._done = min(done, count)

    def start(self, epoch: int) -> int:
        return super().start(epoch) - self._done if epoch else 0

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return super().length(epoch) if self.parent.length(1, 1) else 0
