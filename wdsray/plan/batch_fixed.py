"""`batch`: batches of a fixed size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wdsray.common.arrays import Floats, Ints, ranges
from wdsray.plan.order import ENDLESS, DerivedOrder, Order
from wdsray.plan.selection import NOTHING, Selection
from wdsray.plan.step import BatchStep, PlanStep


@dataclass(frozen=True)
class FixedBatchStep(BatchStep):
    size: int
    drop_last: bool = False

    method = "batch"
    per_pass = False  # A batch may hold the end of one pass and the start of the next.

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Batch(parent, self.size, self.drop_last)


class Batch(DerivedOrder):
    """Consecutive samples, `size` at a time. Only the last batch can be short."""

    def __init__(self, parent: Order, size: int, drop_last: bool = False) -> None:
        same_samples = parent.traits.same_samples and not (drop_last and parent.traits.varies)
        super().__init__(parent, batched=True, window=None, same_samples=same_samples)
        self._size, self._drop_last = size, drop_last

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        samples = self.parent.length(epoch, min(enough * self._size, ENDLESS))
        if samples >= ENDLESS:
            return ENDLESS
        return samples // self._size if self._drop_last else -(-samples // self._size)

    def _samples_in(self, epoch: int, counts: Ints) -> Ints:
        most = int(counts.max(initial=0)) * self._size
        return np.minimum(counts * self._size, self.parent.length(epoch, most))

    def at(self, epoch: int, positions: Ints) -> Selection:
        starts = positions * self._size
        sizes = self._samples_in(epoch, positions + 1) - starts
        return replace(self.parent.at(epoch, ranges(starts, sizes)), sizes=sizes)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.parent.passes(epoch, self._samples_in(epoch, counts))

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        return int(self._samples_in(epoch, np.array([count]))[0]), NOTHING
