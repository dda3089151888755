"""`resample`: endless draws with replacement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.common.rng import below, derive
from wdsray.errors import WdsrayError
from wdsray.plan.epochs import Stream
from wdsray.plan.groups import Missing, group_codes, members
from wdsray.plan.order import ENDLESS, Cursor, DerivedOrder, Order, positions_of
from wdsray.plan.selection import NOTHING, Selection, gather
from wdsray.plan.step import PlanStep


@dataclass(frozen=True)
class ResampleStep(PlanStep):
    seed: int = 0
    balance: tuple[str, ...] = ()
    missing: Missing | None = None  # Only with `balance`.

    method = "resample"
    keeps_all = with_replacement = adapts_midway = True

    @property
    def reads(self) -> tuple[str, ...]:
        return self.balance

    @property
    def draw_seed(self) -> int:
        return self.seed

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Resample(parent, self.seed, self.balance, self.missing or "error")


class Resample(DerivedOrder):
    """Each draw is uniform over the current window: over its samples, or first over its groups.

    A window is drawn from as many times as it has samples, and then the next takes its place.
    """

    def __init__(
        self, parent: Order, seed: int, balance: tuple[str, ...], missing: Missing
    ) -> None:
        if parent.traits.endless:
            raise ValueError(
                "resample() follows a step that never ends, so there is no whole to draw from: "
                "resample first, or put take(n) before it"
            )
        super().__init__(parent, endless=True, varies=True, independent=True, same_samples=False)
        self.entropy = derive(parent.entropy, "resample", seed)
        self._balance, self._missing = balance, missing
        self._stream = lru_cache(2)(lambda epoch: Stream(parent, epoch))
        self._groups = lru_cache(8 if parent.traits.window else 2)(self._group)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return 0 if self._stream(epoch).empty else ENDLESS

    def _group(self, number: int, window: int) -> tuple[Ints, Ints, Ints]:
        ids = self.parent.at(number, positions_of(self.parent.seen(number, window))).ids
        groups = members(group_codes(self.metadata, self._balance, ids, self._missing))
        if not len(groups[1]):
            raise WdsrayError(f"resample(balance=): no sample has a value for {self._balance}")
        return groups

    def _draw(self, entropy: int, number: int, window: int, counters: Ints) -> Selection:
        seen = self.parent.seen(number, window)
        if self._balance:
            places, starts, sizes = self._groups(number, window)
            group = below(len(sizes), derive(entropy, "group"), counters)
            drawn = places[starts[group] + below(sizes[group], entropy, counters)]
        else:
            drawn = below(len(seen), entropy, counters)
        return self.parent.at(number, seen.start + drawn)

    def at(self, epoch: int, positions: Ints) -> Selection:
        if not len(positions):
            return NOTHING
        entropy, traits = derive(self.entropy, epoch), self.parent.traits
        if traits.same_samples and not traits.window:
            return self._draw(entropy, 0, 0, positions)
        numbers, places = self._stream(epoch).locate(positions)

        def from_pass(number: int, asked: Ints) -> Selection:
            windows = places[asked] // self.parent.span(number)
            return gather(windows, positions[asked], lambda w, c: self._draw(entropy, number, w, c))

        return gather(numbers, np.arange(len(positions)), from_pass)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        # For a mix this is each source's expected share; the exact one needs every draw so far.
        return self._stream(epoch).passes(counts)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        return [self._stream(cursor.epoch).cursor(cursor.count)]
