"""The steps that say where an epoch begins and ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wdsray.plan import epochs
from wdsray.plan.order import Order
from wdsray.plan.step import PlanStep, call


@dataclass(frozen=True)
class RepeatStep(PlanStep):
    times: int | None
    keeps_all = repeats = True

    @property
    def text(self) -> str:
        return call("repeat", n=self.times)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return epochs.Repeat(parent, self.times)


@dataclass(frozen=True)
class TakeStep(PlanStep):
    count: int

    @property
    def text(self) -> str:
        return call("take", self.count)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return epochs.take(parent, self.count)


@dataclass(frozen=True)
class WithEpochStep(PlanStep):
    count: int

    @property
    def text(self) -> str:
        return call("with_epoch", self.count)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return epochs.with_epoch(parent, self.count)
