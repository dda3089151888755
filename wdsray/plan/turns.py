"""Whose turn it is in a mix: shares that hold over every stretch, with random access."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.plan.order import ENDLESS
from wdsray.plan.ramp import Ramp
from wdsray.plan.schedule import Shares

_SHORTEST_ROUNDED_CYCLE = 1 << 15
_LONGEST_CYCLE = 1 << 19


def _quotas(weights: tuple[float, ...]) -> list[int]:
    """Whole numbers in the ratio of the weights: exactly if small ones exist, else nearly."""
    shares = np.array(weights) / sum(weights)
    cycles = np.arange(1, _SHORTEST_ROUNDED_CYCLE)
    for share in shares[shares > 0]:
        turns = cycles * share
        cycles = cycles[(np.abs(turns - np.rint(turns)) < 1e-9) & (turns > 0.5)]
    rarest = float(shares[shares > 0].min())
    rounded = min(max(200 / rarest, _SHORTEST_ROUNDED_CYCLE), _LONGEST_CYCLE)
    cycle = float(cycles[0]) if len(cycles) else rounded
    return [max(round(share * cycle), 1) if share else 0 for share in shares]


class Cycle:
    """A repeating series of turns in which no source is ever a whole turn off its share.

    This is Tijdeman's rule for the chairman assignment problem: of the sources that are due,
    take the one whose deadline comes first. A stretch is the difference of two beginnings, so its
    counts are within 2 of the shares.
    """

    def __init__(self, weights: tuple[float, ...]) -> None:
        quotas = _quotas(weights)
        self.length = sum(quotas)
        scale = max(2 * sum(map(bool, quotas)) - 2, 2)  # The slack is 1 / scale of a turn.

        def time(source: int, turns: int, slack: int) -> float:
            return (turns * scale + slack) * self.length / (quotas[source] * scale)

        waiting = sorted((time(source, 0, 1), source) for source, q in enumerate(quotas) if q)
        due: list[tuple[float, int]] = []
        turns: list[list[int]] = [[] for _ in quotas]
        series = []
        for slot in range(self.length):
            while waiting and (waiting[0][0] <= slot + 1 or not due):
                _, source = heapq.heappop(waiting)
                heapq.heappush(due, (time(source, len(turns[source]) + 1, -1), source))
            _, source = heapq.heappop(due)
            series.append(source)
            turns[source].append(slot)
            if len(turns[source]) < quotas[source]:
                heapq.heappush(waiting, (time(source, len(turns[source]), 1), source))
        self._series = np.array(series, np.int64)
        self._turns = [np.array(slots, np.int64) for slots in turns]

    def sources(self, slots: Ints) -> Ints:
        """Whose turn each slot is."""
        return self._series[slots % self.length]

    def taken(self, source: int, slots: Ints) -> Ints:
        """How many turns `source` has in the first `slots`."""
        cycles, rest = np.divmod(slots, self.length)
        return cycles * len(self._turns[source]) + np.searchsorted(self._turns[source], rest)

    def slots_for(self, source: int, turns: int) -> int:
        """How many slots it takes for `source` to have `turns`."""
        cycles, turn = divmod(turns - 1, len(self._turns[source]))
        return cycles * self.length + int(self._turns[source][turn]) + 1


_cycle = lru_cache(128)(Cycle)


@dataclass(frozen=True)
class _Phase:
    """A stretch with the same sources active, and no point of the schedule inside it."""

    start: int
    taken: list[int]
    series: Cycle | Ramp


class Turns:
    """Turns by weight, with each source dropping out at its cap.

    Args:
        shares: The weights.
        sizes: What one turn of each source counts for.
        caps: The most turns of each source, or `ENDLESS`.
        offset: The position in `shares` of the first slot.

    Attributes:
        end: The slot at which no source is left that has a weight, or `ENDLESS`.
    """

    def __init__(self, shares: Shares, sizes: Floats, caps: Sequence[int], offset: int) -> None:
        self._phases: list[_Phase] = []
        sources = range(len(caps))
        start, taken = 0, [0] * len(caps)
        while start < ENDLESS:
            *ends, slots = shares.stretch(offset + start)
            first, last = (np.where(np.less(taken, caps), end, 0.0) for end in ends)
            if not (active := np.flatnonzero(first + last).tolist()):
                break
            if (first == last).all():
                series: Cycle | Ramp = _cycle(tuple((first / sizes).tolist()))
            else:
                series = Ramp(first, last, sizes, slots)
            self._phases.append(_Phase(start, taken, series))
            slots = min(slots, *(series.slots_for(s, caps[s] - taken[s]) for s in active))
            taken = [taken[s] + int(series.taken(s, np.array([slots]))[0]) for s in sources]
            start += slots
        self.end, self._totals = min(start, ENDLESS), taken
        self._starts = np.array([phase.start for phase in self._phases], np.int64)

    def _phase_of(self, slots: Ints) -> Ints:
        return np.searchsorted(self._starts, slots, side="right") - 1

    def sources(self, slots: Ints) -> Ints:
        """Whose turn each slot is."""
        sources = np.empty_like(slots)
        for number, places in by_label(self._phase_of(slots)):
            phase = self._phases[number]
            sources[places] = phase.series.sources(slots[places] - phase.start)
        return sources

    def taken(self, source: int, slots: Ints) -> Ints:
        """How many turns `source` has in the first `slots`."""
        taken = np.zeros_like(slots)
        for number, places in by_label(self._phase_of(slots)) if self._phases else ():
            phase = self._phases[number]
            since = phase.series.taken(source, slots[places] - phase.start)
            taken[places] = phase.taken[source] + since
        return taken

    def slots_for(self, source: int, turns: int) -> int:
        """How many slots it takes for `source` to have `turns`, from 1 up; or ENDLESS."""
        if turns > self._totals[source]:
            return ENDLESS
        phase = next(phase for phase in reversed(self._phases) if phase.taken[source] < turns)
        return phase.start + phase.series.slots_for(source, turns - phase.taken[source])
