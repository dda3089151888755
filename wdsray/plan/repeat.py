"""`repeat`: an epoch of several passes, or of endlessly many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.epochs import Stream
from wdsray.plan.order import ENDLESS, Cursor, DerivedOrder, Order
from wdsray.plan.selection import Selection
from wdsray.plan.shuffle import renewed
from wdsray.plan.step import PlanStep


@dataclass(frozen=True)
class RepeatStep(PlanStep):
    n: int | None = None

    method = "repeat"
    keeps_all = repeats = adapts_midway = True

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Repeat(parent, self.n)

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        return ContinuedRepeat(parent, self.n, done)


class Repeat(DerivedOrder):
    """Each epoch is `times` passes of the parent, or endlessly many, each in a new order."""

    def __init__(self, parent: Order, times: int | None) -> None:
        if parent.traits.endless:
            raise ValueError(
                "repeat() follows a step that never ends, so it has no effect: drop it"
            )
        super().__init__(renewed(parent), endless=times is None)
        self._times = times
        self.stream = lru_cache(2)(lambda epoch: Stream(self.parent, self.first_pass(epoch)))

    def first_pass(self, epoch: int) -> int:
        return epoch * (self._times or 1)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if self._times is None:
            return 0 if self.stream(epoch).empty else ENDLESS
        if self.traits.same_length:
            return self._times * self.parent.length(0, enough)
        total = 0
        for number in range(self.first_pass(epoch), self.first_pass(epoch + 1)):
            if total < enough:
                total += self.parent.length(number, enough - total)
        return total

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.stream(epoch).at(positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.stream(epoch).passes(counts)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        return [self.stream(cursor.epoch).cursor(cursor.count, cursor.held)]

    def done(self, cursor: Cursor) -> int:
        return self.upstream(cursor)[0].epoch - self.first_pass(cursor.epoch)


class ContinuedRepeat(Repeat):
    """Its first epoch is shorter by `done` passes."""

    def __init__(self, parent: Order, times: int | None, done: int) -> None:
        super().__init__(parent, times)
        self.traits = replace(self.traits, same_length=False, same_samples=False)
        self._done = min(done, (times or 1) - 1)

    def first_pass(self, epoch: int) -> int:
        return max(super().first_pass(epoch) - self._done, 0)
