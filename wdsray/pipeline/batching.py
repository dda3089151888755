"""The steps that turn samples into batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from wdsray.pipeline.step import BatchStep, PlanStep, call
from wdsray.plan.batch import Batch
from wdsray.plan.batch_by import BatchBy, Grouping
from wdsray.plan.batch_by_length import BatchByLength
from wdsray.plan.batch_packed import PackSplit, PackWhole, Shape
from wdsray.plan.batch_with import BatchWith
from wdsray.plan.order import Order
from wdsray.plan.sampler import Sampler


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
    grouping: Grouping

    @property
    def text(self) -> str:
        options = asdict(self.grouping)
        return call("batch_by", *options.pop("columns"), **options)

    @property
    def reads(self) -> tuple[str, ...]:
        quota = self.grouping.quota
        return (*self.grouping.columns, *([quota.column] if quota else []))

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchBy(parent, self.grouping)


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
class BatchPackedStep(BatchStep):
    column: str
    length: int
    rows: int
    split: bool = False

    @property
    def text(self) -> str:
        options = {"length": self.length, "rows": self.rows, "split": self.split}
        return call("batch_packed", self.column, **options)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        shape = Shape(self.column, self.length, self.rows)
        return PackSplit(parent, shape) if self.split else PackWhole(parent, shape)


@dataclass(frozen=True)
class BatchWithStep(BatchStep):
    sampler: Sampler
    columns: tuple[str, ...]
    seed: int

    @property
    def text(self) -> str:
        keys = None if self.sampler.keys is None else len(self.sampler.keys)
        return call("batch_with", columns=self.columns, seed=self.seed, keys=keys)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchWith(parent, self.sampler, self.columns, self.seed)
