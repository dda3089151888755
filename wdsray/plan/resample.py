"""`resample`: endless draws with replacement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from wdsray.common.arrays import Floats, Ints
from wdsray.common.arrow import to_floats, to_python
from wdsray.common.rng import below, derive, fractions
from wdsray.errors import WdsrayError, examples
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
    weights: str | None = None

    method = "resample"
    keeps_all = with_replacement = adapts_midway = True

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.balance, self.weights) if self.weights else self.balance

    @property
    def draw_seed(self) -> int:
        return self.seed

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        arguments = parent, self.seed, self.balance, self.missing or "error"
        return WeightedResample(*arguments, self.weights) if self.weights else Resample(*arguments)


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

    def _from_pass(self, entropy: int, number: int, places: Ints, counters: Ints) -> Selection:
        """The draws that stand at some places of a pass."""
        windows = places // self.parent.span(number)
        return gather(windows, counters, partial(self._draw, entropy, number))

    def at(self, epoch: int, positions: Ints) -> Selection:
        if not len(positions):
            return NOTHING
        entropy, traits = derive(self.entropy, epoch), self.parent.traits
        if traits.same_samples and not traits.window:
            return self._from_pass(entropy, 0, np.zeros_like(positions), positions)
        numbers, places = self._stream(epoch).locate(positions)

        def from_pass(number: int, asked: Ints) -> Selection:
            return self._from_pass(entropy, number, places[asked], positions[asked])

        return gather(numbers, np.arange(len(positions)), from_pass)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        # For a mix this is each source's expected share; the exact one needs every draw so far.
        return self._stream(epoch).passes(counts)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        return [self._stream(cursor.epoch).cursor(cursor.count)]


class WeightedResample(Resample):
    """Each draw is in proportion to a column, whose sums are taken over the whole pass.

    A pass has as many draws as samples. Windows take their turns, and each gets its weight's share
    of those draws. The turns begin at a random point, so that no draw's chances depend on windows.
    """

    def __init__(
        self, parent: Order, seed: int, balance: tuple[str, ...], missing: Missing, column: str
    ) -> None:
        super().__init__(parent, seed, balance, missing)
        self._column = column
        self._running_sums = lru_cache(2)(self._sum_up)

    def _weights(self, ids: Ints) -> Floats:
        """With 0 for the samples that were reported and are left out."""
        column, values = self._column, self.metadata.values(self._column, ids)
        values = values.cast(pa.int8()) if pa.types.is_boolean(values.type) else values
        if (weights := to_floats(values)) is None:
            raise WdsrayError(
                f"resample(weights={column!r}) needs numbers, but the column holds "
                f"{examples(to_python(values.drop_null()[:6]))}"
            )
        usable = np.isfinite(weights) & (weights >= 0)
        if (bad := ~usable & ~self.metadata.unreadable(column, ids)).any():
            problem = "its weight in resample() is missing, negative or infinite"
            fix = "give it a weight from 0 up, or leave it out with where()"
            self.metadata.reject(ids[bad], column, problem, fix)
        return np.where(usable, weights, 0)

    def _sum_up(self, number: int) -> Floats:
        ids = self.parent.whole(number).ids
        groups = np.zeros_like(ids)
        if self._balance:
            groups = group_codes(self.metadata, self._balance, ids, self._missing)
        weights, grouped = np.zeros(len(ids)), groups >= 0
        weights[grouped] = self._weights(ids[grouped])
        if not (drawn := weights > 0).any():
            raise WdsrayError(
                f"resample(weights={self._column!r}): none of the {len(ids):,} samples has a "
                "weight above 0, so there is nothing to draw"
            )
        weights /= weights.max()  # So that no sum overflows.
        groups = groups[drawn]
        weights[drawn] /= np.bincount(groups, weights[drawn])[groups]
        return np.cumsum(weights)

    def _from_pass(self, entropy: int, number: int, places: Ints, counters: Ints) -> Selection:
        sums, span = self._running_sums(number), self.parent.span(number)

        def between(low: Floats | float, high: Floats, shares: Floats) -> Ints:
            """The samples at which the sum passes those points. None has the weight 0."""
            points = np.minimum(low + (high - low) * shares, np.nextafter(high, 0))
            return sums.searchsorted(points, side="right")

        progress = (places + fractions(derive(entropy, "window"), counters)) / len(sums)
        beginning = fractions(derive(entropy, "beginning"), np.array([number]))
        starts = between(0, sums[-1], (beginning + progress) % 1) // span * span
        low, high = np.where(starts, sums[starts - 1], 0), sums.take(starts + span - 1, mode="clip")
        return self.parent.at(number, between(low, high, fractions(entropy, counters)))
