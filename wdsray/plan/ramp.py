"""Turns in a mix while its weights move in a straight line."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.order import ENDLESS

_STAIRS = 4096


class Ramp:
    """A series of `length` turns, with the methods of a `Cycle`.

    The ramp is cut into stairs. The sources are halved again and again, and at each cut the two
    halves share a stair's turns as evenly as whole numbers allow. So any turn is found by
    arithmetic, and each halving puts a source at most one turn off its share.

    Args:
        first: The weights at the start.
        last: The weights at the end.
        sizes: What one turn of each source counts for.
        length: The number of turns.
    """

    def __init__(self, first: Floats, last: Floats, sizes: Floats, length: int) -> None:
        stairs = min(length, _STAIRS)
        self._edges = np.arange(stairs + 1) * length // stairs
        middles = ((self._edges[:-1] + self._edges[1:]) / (2 * length))[:, None]
        weights = (first * (1 - middles) + last * middles) / sizes
        turns = _share_out(np.diff(self._edges), weights)
        self._before = np.cumsum(turns, axis=0) - turns  # A source's turns in earlier stairs.
        self._below = np.pad(np.cumsum(turns, axis=1), ((0, 0), (1, 0)))  # Of earlier sources.
        self._length, self._count, self._active = length, len(first), first + last > 0

    def _locate(self, slots: Ints) -> tuple[Ints, Ints]:
        stairs = np.searchsorted(self._edges[:-1], slots, side="right") - 1
        return stairs, slots - self._edges[stairs]

    def _lower_half(self, stairs: Ints, turns: Ints, low: Ints | int, high: Ints | int) -> Ints:
        """How many of the first `turns` of sources `low` to `high` go to their lower half."""
        base = self._below[stairs, low]
        half, whole = self._below[stairs, (low + high) // 2], self._below[stairs, high]
        return (turns * (half - base) + (whole - base) // 2) // np.maximum(whole - base, 1)

    def at(self, slots: Ints) -> tuple[Ints, Ints]:
        """Whose turn each slot is, and how many turns that source has had before."""
        stairs, turns = self._locate(slots)
        low, high = np.zeros_like(slots), np.full_like(slots, self._count)
        while (high - low > 1).any():
            earlier = self._lower_half(stairs, turns, low, high)
            lower = self._lower_half(stairs, turns + 1, low, high) > earlier
            middle, turns = (low + high) // 2, np.where(lower, earlier, turns - earlier)
            low, high = np.where(lower, low, middle), np.where(lower, middle, high)
        return low, self._before[stairs, low] + turns

    def taken(self, source: int | Ints, slots: Ints) -> Ints:
        """How many turns `source` has in the first `slots`. Either may be several."""
        stairs, turns = self._locate(np.minimum(slots, self._length))
        low, high = np.zeros_like(source), np.full_like(source, self._count)
        while (high - low > 1).any():
            earlier, middle = self._lower_half(stairs, turns, low, high), (low + high) // 2
            lower = source < middle
            turns = np.where(lower, earlier, turns - earlier)
            low, high = np.where(lower, low, middle), np.where(lower, middle, high)
        return self._before[stairs, source] + turns

    def until(self, caps: Ints, most: int) -> tuple[int, Ints]:
        """The slots until a source has had its cap, but at most `most`; and each one's turns."""

        def taken(slots: int) -> Ints:
            return self.taken(np.arange(self._count), np.array([slots]))

        slots = bisect_left(range(most), True, key=lambda n: any((taken(n) >= caps) & self._active))
        return slots, taken(slots)

    def slots_for(self, source: int, turns: int) -> int:
        """How many slots it takes for `source` to have `turns`; ENDLESS if the ramp ends first."""

        def taken(slots: int) -> int:
            return int(self.taken(source, np.array([slots]))[0])

        if taken(self._length) < turns:
            return ENDLESS
        return bisect_left(range(self._length), turns, key=taken)


def _share_out(turns: Ints, weights: Floats) -> Ints:
    """Each stair's turns (rows) for each source (columns). Rounding carries to the next stair."""
    if weights.shape[1] == 1:
        return turns[:, None]
    halves = np.split(weights, [weights.shape[1] // 2], axis=1)
    # Running sums add in one order on every machine.
    lower, upper = (np.cumsum(half, axis=1)[:, -1] for half in halves)
    due = np.cumsum(turns * (lower / np.maximum(lower + upper, 1e-300)))
    given: Ints = np.clip(np.diff(np.floor(due + 0.5).astype(np.int64), prepend=0), 0, turns)
    return np.hstack([_share_out(given, halves[0]), _share_out(turns - given, halves[1])])
