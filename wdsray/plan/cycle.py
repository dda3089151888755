"""Turns in a mix while its weights stay as they are."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wdsray.common.arrays import Floats, Ints, ranges

_SHORTEST_ROUNDED_CYCLE = 1 << 15
_LONGEST_CYCLE = 1 << 19


def _quotas(weights: tuple[float, ...]) -> Ints:
    """Whole numbers in the ratio of the weights: exactly if small ones exist, else nearly."""
    shares = np.array(weights) / sum(weights)
    distinct = np.unique(shares[shares > 0])
    cycles = np.arange(1, _SHORTEST_ROUNDED_CYCLE)
    for share in distinct:
        turns = cycles * share
        if not len(cycles := cycles[(np.abs(turns - np.rint(turns)) < 1e-9) & (turns > 0.5)]):
            break
    rounded = min(max(200 / float(distinct[0]), _SHORTEST_ROUNDED_CYCLE), _LONGEST_CYCLE)
    cycle = float(cycles[0]) if len(cycles) else rounded
    return np.maximum(np.rint(shares * cycle), shares > 0).astype(np.int64)


class _Table(NamedTuple):
    """The first slots of a cycle.

    Attributes:
        sources: Whose turn each slot is.
        taken: How many turns that source has had before.
        by_source: `source * length + slot` for each slot, sorted.
    """

    sources: NDArray[np.int32]
    taken: NDArray[np.int32]
    by_source: Ints


class Cycle:
    """A repeating series of turns in which no source is ever a whole turn off its share.

    This is Tijdeman's rule for the chairman assignment problem. Each turn has a time at which it
    is released and a deadline, and each slot goes to the released turn with the earliest deadline.
    No deadline is ever missed. A stretch is the difference of two beginnings, so its counts are
    within 2 of the shares.

    A mix has a new cycle each time a source drops out, and a cycle can have half a million slots.
    So the rule is run only for slots that are read, and `until` jumps to where a source runs out.
    """

    def __init__(self, weights: tuple[float, ...]) -> None:
        self._quotas = _quotas(weights)  # Each source's turns in one cycle.
        self._active = np.flatnonzero(self._quotas)
        self._length = int(self._quotas.sum())
        self._scale = max(2 * len(self._active) - 2, 2)  # The slack is 1 / scale of a turn.
        self._table = _Table(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int64))

    def at(self, slots: Ints) -> tuple[Ints, Ints]:
        """Whose turn each slot is, and how many turns that source has had before."""
        cycles, rest = np.divmod(slots, self._length)
        table = self._first(int(rest.max(initial=0)) + 1)
        sources = table.sources[rest].astype(np.int64)
        return sources, cycles * self._quotas[sources] + table.taken[rest]

    def taken(self, source: int, slots: Ints) -> Ints:
        """How many turns `source` has in the first `slots`."""
        cycles, rest = np.divmod(slots, self._length)
        by_source, zero = self._first(int(rest.max(initial=0))).by_source, source * self._length
        within = np.searchsorted(by_source, zero + rest) - np.searchsorted(by_source, zero)
        return cycles * self._quotas[source] + within

    def slots_for(self, source: int, turns: int) -> int:
        """How many slots it takes for `source` to have `turns`."""
        cycles, turn = divmod(turns - 1, quota := int(self._quotas[source]))
        by_source = self._first((turn + 1) * self._length // quota + 1).by_source
        found = by_source[np.searchsorted(by_source, source * self._length) + turn]
        return cycles * self._length + int(found) % self._length + 1

    def until(self, caps: Ints, most: int) -> tuple[int, Ints]:
        """The slots until a source has had its cap, but at most `most`; and each one's turns."""
        active = self._active
        cycles = min(int(((caps[active] - 1) // self._quotas[active]).min()), most // self._length)
        start, earlier = cycles * self._length, cycles * self._quotas
        left = np.minimum(caps - earlier, self._quotas + 1)
        # No source can have its last turn before that is released.
        slot = min(int(self._first_slots(active, left[active] - 1).min()), most - start)
        taken = self._taken_in(slot)
        for source in islice(self._series(slot, taken), min(most - start, self._length) - slot):
            slot += 1
            taken[source] += 1
            if taken[source] == left[source]:
                break
        return start + slot, earlier + taken

    def _time(self, sources: Ints, turns: Ints, slack: int) -> Floats:
        """With slack 1, when turn number `turns` is released; with -1, when `turns` are due."""
        return (turns * self._scale + slack) * self._length / (self._quotas[sources] * self._scale)

    def _first_slots(self, sources: Ints, turns: Ints) -> Ints:
        """The first slot that each of these turns may take."""
        return np.ceil(self._time(sources, turns, 1)).astype(np.int64) - 1

    def _series(self, slot: int, taken: Ints) -> Iterator[int]:
        """The rule itself: whose turn each slot is from `slot` on, given the turns before it."""
        scale, length = self._scale, self._length
        quotas, counts = self._quotas.tolist(), taken.tolist()
        unfinished = np.flatnonzero(taken < self._quotas)
        releases = self._time(unfinished, taken[unfinished], 1)
        waiting = list(zip(releases.tolist(), unfinished.tolist(), strict=True))
        heapq.heapify(waiting)

        def time(source: int, turns: int, slack: int) -> float:  # As `_time`, and quick for one.
            return (turns * scale + slack) * length / (quotas[source] * scale)

        released: list[tuple[float, int]] = []
        for end in range(slot + 1, length + 1):
            while waiting and (waiting[0][0] <= end or not released):
                _, source = heapq.heappop(waiting)
                heapq.heappush(released, (time(source, counts[source] + 1, -1), source))
            _, source = heapq.heappop(released)
            yield source
            counts[source] += 1
            if counts[source] < quotas[source]:
                heapq.heappush(waiting, (time(source, counts[source], 1), source))

    def _taken_in(self, slots: int) -> Ints:
        """Each source's turns in the first `slots`, without running the rule up to there.

        Every turn whose deadline has passed is taken. Beyond those, a source has at most one turn
        that is released. The slots that are left have gone to the most urgent of these, but only
        to turns that were released in time for them.
        """
        active, scale, length = self._active, self._scale, self._length
        quotas, taken = self._quotas[active], np.zeros_like(self._quotas)
        taken[active] = due = (slots * quotas * scale + length - 1) // (length * scale)
        if not (spare := slots - int(due.sum())):
            return taken
        firsts = self._first_slots(active, due)
        pending = np.flatnonzero(firsts < slots)
        pending = pending[np.argsort(-firsts[pending])]  # The last to be released comes first.
        since = int(firsts[pending[-1]])

        # room[n]: the most pending turns that fit, among those released at slot since + n or later.
        recent = np.maximum(due - since * quotas // length, 0)
        released = self._first_slots(np.repeat(active, recent), ranges(due - recent, recent))
        per_slot = np.bincount(released[released >= since] - since, minlength=slots - since)
        room = np.minimum.accumulate(np.cumsum(1 - per_slot[::-1])[::-1]).clip(max=spare)

        sources, limits = active[pending], room[firsts[pending] - since]
        deadlines = self._time(sources, due[pending] + 1, -1)
        chosen: list[tuple[float, int]] = []  # Negated, so that the least urgent is on top.
        turns = zip((-deadlines).tolist(), (-sources).tolist(), strict=True)
        for turn, limit in zip(turns, limits.tolist(), strict=True):
            (heapq.heappush if len(chosen) < limit else heapq.heappushpop)(chosen, turn)
        taken[[-source for _, source in chosen]] += 1
        return taken

    def _first(self, slots: int) -> _Table:
        """A table of at least so many slots, or of the whole cycle. It grows by doubling."""
        known = (table := self._table).sources
        if len(known) >= min(slots, self._length):
            return table
        series = self._series(len(known), np.bincount(known, minlength=len(self._quotas)))
        more = np.fromiter(islice(series, max(slots - len(known), len(known))), np.int64)
        sources = np.concatenate([known, more])
        order, counts = np.argsort(sources, kind="stable"), np.bincount(sources)
        taken = np.empty(len(sources), np.int32)
        taken[order] = ranges(np.zeros_like(counts), counts)
        by_source = sources[order] * self._length + order
        self._table = table = _Table(sources.astype(np.int32), taken, by_source)
        return table
