"""The steps that leave samples out of the plan."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsray.errors import examples
from wdsray.pipeline.join import Join
from wdsray.pipeline.step import FilterStep, PlanStep, call
from wdsray.plan.groups import Missing
from wdsray.plan.order import Order
from wdsray.plan.subset import HasRow, Matches, Share, Subset


@dataclass(frozen=True)
class WhereStep(FilterStep):
    column: str
    test: frozenset[Any] | Callable[[np.ndarray], Any]

    @property
    def text(self) -> str:
        if callable(self.test):
            return call("where", self.column, "function")
        values = sorted(self.test, key=lambda value: json.dumps(value, default=str))
        return call("where", self.column, values)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, Matches(self.column, self.test))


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


@dataclass(frozen=True)
class JoinStep(FilterStep):
    """Deals with the samples that have no row in the table."""

    join: Join
    missing: Missing

    @property
    def text(self) -> str:
        return call("join", table=self.join.digest, missing=self.missing)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        join, keys = self.join, examples(self.join.keys[:4].to_pylist(), 3)
        return Subset(parent, HasRow(join.name, join.row_column, keys, self.missing))
