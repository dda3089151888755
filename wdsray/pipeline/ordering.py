"""The steps that reorder samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wdsray.pipeline.step import PlanStep, call, draw_seed
from wdsray.plan.groups import Missing
from wdsray.plan.order import Order
from wdsray.plan.resample import Resample
from wdsray.plan.shuffle import Shuffle
from wdsray.plan.window import window


@dataclass(frozen=True)
class ShuffleStep(PlanStep):
    seed: int
    keeps_all = per_pass = True

    @property
    def text(self) -> str:
        return call("shuffle", seed=self.seed)

    @property
    def draw_seed(self) -> int:
        return self.seed

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Shuffle(parent, self.seed)


@dataclass(frozen=True)
class WindowStep(PlanStep):
    samples: int
    run: int | None
    keeps_all = per_pass = True

    @property
    def text(self) -> str:
        return call("window", self.samples, run=self.run)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return window(parent, self.samples, self.run, drawn_by=draw_seed(later))


@dataclass(frozen=True)
class ResampleStep(PlanStep):
    seed: int
    balance: tuple[str, ...]
    missing: Missing
    keeps_all = True

    @property
    def text(self) -> str:
        missing = self.missing if self.balance else None
        return call("resample", seed=self.seed, balance=self.balance, missing=missing)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.balance

    @property
    def draw_seed(self) -> int:
        return self.seed

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Resample(parent, self.seed, self.balance, self.missing)
