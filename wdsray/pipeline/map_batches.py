"""`map_batches` as a step. It changes no order, but its place says whose batches it gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wdsray.plan.order import Order
from wdsray.plan.step import PlanStep
from wdsray.reader.spec import BatchMap


@dataclass(frozen=True)
class MapBatchesStep(PlanStep):
    batch_map: BatchMap

    @property
    def text(self) -> str:
        return "map_batches()"

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return parent
