"""Whose turn it is in a mix: shares that hold over every stretch, with random access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.plan.cycle import Cycle
from wdsray.plan.order import ENDLESS
from wdsray.plan.ramp import Ramp
from wdsray.plan.schedule import Shares

_cycle = lru_cache(128)(Cycle)


@dataclass(frozen=True)
class _Phase:
    """A stretch with the same sources active, and no point of the schedule inside it."""

    start: int
    stop: int
    series: Cycle | Ramp


class Turns:
    """Turns by weight, with each source dropping out at its cap. A slot is a place in the mix.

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
        self._caps = np.array([min(cap, ENDLESS) for cap in caps], np.int64)
        start, taken = 0, [np.zeros_like(self._caps)]
        while start < ENDLESS:
            *ends, slots = shares.stretch(offset + start)
            left = self._caps - taken[-1]
            first, last = (np.where(left > 0, end, 0.0) for end in ends)
            if not (first + last).any():
                break
            if (first == last).all():
                series: Cycle | Ramp = _cycle(tuple((first / sizes).tolist()))
            else:
                series = Ramp(first, last, sizes, slots)
            slots, turns = series.until(left, min(slots, ENDLESS - start))
            self._phases.append(_Phase(start, start + slots, series))
            taken.append(taken[-1] + turns)
            start += slots
        self.end = start
        self._starts = np.array([phase.start for phase in self._phases], np.int64)
        self._before = np.array(taken)  # Each source's turns before each phase, and in all.

    def _phase_of(self, slots: Ints) -> Ints:
        return np.searchsorted(self._starts, slots, side="right") - 1

    def at(self, slots: Ints) -> tuple[Ints, Ints]:
        """Whose turn each slot is, and how many turns that source has had before."""
        sources, taken = np.empty_like(slots), np.empty_like(slots)
        for number, places in by_label(self._phase_of(slots)):
            phase = self._phases[number]
            sources[places], since = phase.series.at(slots[places] - phase.start)
            taken[places] = self._before[number, sources[places]] + since
        return sources, taken

    def taken(self, source: int, slots: Ints) -> Ints:
        """How many turns `source` has in the first `slots`."""
        taken = np.zeros_like(slots)
        for number, places in by_label(self._phase_of(slots)) if self._phases else ():
            phase = self._phases[number]
            since = phase.series.taken(source, slots[places] - phase.start)
            taken[places] = self._before[number, source] + since
        return taken

    def slots_for(self, source: int, turns: int) -> int:
        """How many slots it takes for `source` to have `turns`, from 1 up; or ENDLESS."""
        before = self._before[:, source]
        if turns > before[-1]:
            return ENDLESS
        number = int(np.searchsorted(before, turns)) - 1
        phase = self._phases[number]
        if turns == self._caps[source]:  # That turn ended the phase.
            return phase.stop
        return phase.start + phase.series.slots_for(source, turns - int(before[number]))
