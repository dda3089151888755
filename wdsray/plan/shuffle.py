"""`shuffle`: a uniform permutation of each pass, or of each of its windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.common.rng import derive, generator
from wdsray.plan.order import DerivedOrder, Order, PassCounter
from wdsray.plan.selection import Selection, gather
from wdsray.plan.step import PlanStep


@dataclass(frozen=True)
class ShuffleStep(PlanStep):
    seed: int = 0

    method = "shuffle"
    keeps_all = per_pass = adapts_midway = True

    @property
    def draw_seed(self) -> int:
        return self.seed

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Shuffle(parent, self.seed)


class Shuffle(DerivedOrder):
    """Every order of a window's items is equally likely, and each epoch draws its own."""

    def __init__(self, parent: Order, seed: int) -> None:
        super().__init__(parent, varies=True)
        self.entropy = derive(parent.entropy, "shuffle", seed)
        kept = 8 if parent.traits.window else 2
        self._permutation = lru_cache(kept)(self._permute)
        self._counter = lru_cache(kept)(self._count)

    def _permute(self, epoch: int, window: int) -> Ints:
        seen = self.parent.seen(epoch, window)
        positions = np.arange(seen.start, seen.stop)
        generator(self.entropy, epoch, window).shuffle(positions)
        if not (epoch or window) and len(stages := self.parent.opening_stages()):
            return positions[np.argsort(stages.searchsorted(positions, "right"), kind="stable")]
        return positions

    def _count(self, epoch: int, window: int) -> PassCounter:
        return PassCounter(
            self, lambda: self.parent.at(epoch, self._permutation(epoch, window)).ids
        )

    def at(self, epoch: int, positions: Ints) -> Selection:
        span = self.parent.span(epoch)

        def pick(window: int, places: Ints) -> Selection:
            offsets = places - window * span if window else places
            return self.parent.at(epoch, self._permutation(epoch, window)[offsets])

        return gather(positions // span, positions, pick)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        if not self.mixed or self.traits.batched:
            return self.parent.passes(epoch, counts)
        span = self.parent.span(epoch)
        made = np.empty((len(counts), len(self.sources)))
        for window, places in by_label(np.maximum(counts - 1, 0) // span):
            within = self._counter(epoch, window).after(counts[places] - window * span)
            made[places] = self.parent.passes_at(epoch, window * span) + within
        return made

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        stop = self.parent.seen(epoch, (count - 1) // self.parent.span(epoch)).stop
        return stop, self.at(epoch, np.arange(count, stop))


class Reshuffle(Shuffle):
    """Leaves the first pass as it is, and gives every later one a new order."""

    def at(self, epoch: int, positions: Ints) -> Selection:
        return super().at(epoch, positions) if epoch else self.parent.at(epoch, positions)


def renewed(order: Order) -> Order:
    """`order`, made to differ from pass to pass if it does not already."""
    return order if order.traits.varies else order.reshuffled() or Reshuffle(order, seed=0)
