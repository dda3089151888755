"""The steps that leave samples out of the plan."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from wdsray.plan.order import Order
from wdsray.plan.step import FilterStep, PlanStep, call
from wdsray.plan.subset import Matches, Satisfies, Share, Subset


@dataclass(frozen=True)
class WhereStep(FilterStep):
    columns: tuple[str, ...]
    test: frozenset[Any] | Callable[..., Any]

    @property
    def text(self) -> str:
        if callable(self.test):
            return call("where", *self.columns, "function")
        values = sorted(self.test, key=lambda value: json.dumps(value, default=str))
        return call("where", *self.columns, values)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        if callable(self.test):
            return Subset(parent, Satisfies(self.columns, self.test))
        return Subset(parent, Matches(self.columns[0], self.test))


@dataclass(frozen=True)
class SplitStep(FilterStep):
    share: Share

    @property
    def text(self) -> str:
        share = self.share
        bounds = round(share.low, 9), round(share.high, 9)
        return call("split", *bounds, by=share.columns, seed=share.seed)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.share.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self.share)
