"""The steps that turn samples into batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wdsray.pipeline.step import BatchStep, PlanStep, call
from wdsray.plan.batch import Batch
from wdsray.plan.batch_by import BatchBy
from wdsray.plan.batch_by_length import BatchByLength
from wdsray.plan.batch_with import BatchWith
from wdsray.plan.groups import Missing
from wdsray.plan.order import Order


@dataclass(frozen=True)
class FixedBatchStep(BatchStep):
    size: int
    drop_last: bool = False
    per_pass = False  # A batch may hold the end of one pass and the start of the next.

    @property
    def text(self) -> str:
        return call("batch", self.size, drop_last=self.drop_last)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Batch(parent, self.size, self.drop_last)


@dataclass(frozen=True)
class BatchByStep(BatchStep):
    columns: tuple[str, ...]
    size: int | None
    drop_last: bool
    missing: Missing

    @property
    def text(self) -> str:
        options = {"size": self.size, "drop_last": self.drop_last, "missing": self.missing}
        return call("batch_by", *self.columns, **options)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchBy(parent, self.columns, self.size, self.drop_last, self.missing)


@dataclass(frozen=True)
class BatchByLengthStep(BatchStep):
    column: str
    budget: float
    max_size: int | None

    @property
    def text(self) -> str:
        return call("batch_by_length", self.column, budget=self.budget, max_size=self.max_size)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchByLength(parent, self.column, self.budget, self.max_size)


@dataclass(frozen=True)
class BatchWithStep(BatchStep):
    sampler: Any
    columns: tuple[str, ...]
    seed: int

    @property
    def text(self) -> str:
        return call("batch_with", columns=self.columns, seed=self.seed)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchWith(parent, self.sampler, self.columns, self.seed)
