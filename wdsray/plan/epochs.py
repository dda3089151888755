"""How passes become epochs: laid end to end, or begun afresh in each."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError
from wdsray.plan.empty import why_empty
from wdsray.plan.order import Cursor, DerivedOrder, Order
from wdsray.plan.selection import NOTHING, Selection, gather

# A stream gives up after so many empty passes in a row: the more samples a pass has, the sooner.
_EMPTY_PASSES = 16, 1000
_SEARCHED_SAMPLES = 1 << 20


class Stream:
    """The passes of an order laid end to end, from pass `first` on.

    Where all passes have one length, any position is found by division. Otherwise the passes
    before it are counted, once.
    """

    def __init__(self, order: Order, first: int = 0) -> None:
        self.order, self.first = order, first
        self._starts = [0]

    @property
    def empty(self) -> bool:
        traits = self.order.traits
        return (traits.same_length or traits.endless) and not self.order.length(0, 1)

    @cached_property
    def _patience(self) -> int:
        samples = sum(map(self.order.metadata.count, self.order.leaves))
        return int(np.clip(_SEARCHED_SAMPLES // max(samples, 1), *_EMPTY_PASSES))

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The pass that each position falls in, and its place there."""
        stop = int(positions.max(initial=0)) + 1
        if self.order.traits.same_length or self.order.traits.endless:
            passes, places = np.divmod(positions, max(self.order.length(self.first, stop), 1))
            return passes + self.first, places
        starts = self._starts
        while (left := stop - starts[-1]) > 0:
            length = self.order.length(self.first + len(starts) - 1, left)
            if length >= left:
                break
            starts.append(starts[-1] + length)
            if not length and starts[-self._patience - 1 :].count(starts[-1]) > self._patience:
                reason = why_empty(self.order, self.first + len(starts) - 2)
                raise WdsrayError(f"pass after pass is empty, because {reason}")
        passes = np.searchsorted(starts, positions, side="right") - 1
        return passes + self.first, positions - np.take(starts, passes)

    def locate_counts(self, counts: Ints) -> tuple[Ints, Ints]:
        """Like `locate`, but a count that completes a pass stays in that pass."""
        passes, within = np.full_like(counts, self.first), np.zeros_like(counts)
        if (begun := counts > 0).any() and not self.empty:
            passes[begun], places = self.locate(counts[begun] - 1)
            within[begun] = places + 1
        return passes, within

    def cursor(self, count: int, held: Selection = NOTHING) -> Cursor:
        """Where the order stands after `count` items of the stream."""
        passes, within = self.locate_counts(np.array([count]))
        return Cursor(self.order, int(passes[0]), int(within[0]), held)

    def at(self, positions: Ints) -> Selection:
        return gather(*self.locate(positions), self.order.at)

    def passes(self, counts: Ints) -> Floats:
        passes, within = self.locate_counts(counts)
        made = np.empty((len(counts), len(self.order.sources)))
        for number, places in by_label(passes):
            made[places] = self.order.passes(number, within[places])
        return made


class Restarted(DerivedOrder):
    """An order that begins afresh in each epoch, instead of going on where the last one stopped.

    To count passes, it assumes that every earlier epoch drew as much from each source as the first.
    Where that is not so, the count is an estimate, but no earlier epoch has to be planned.
    """

    @abstractmethod
    def passes_within(self, epoch: int, counts: Ints) -> Floats:
        """The passes that the first `counts` items of an epoch amount to by themselves."""

    def _worth(self, epoch: int) -> Floats:
        return self.passes_within(epoch, np.array([self.length(epoch)]))

    @cached_property
    def _first_worth(self) -> Floats:
        return self._worth(0)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        made = self.passes_within(epoch, counts)
        if not epoch:
            return made
        return (epoch + made / np.maximum(self._worth(epoch), 1e-300)) * self._first_worth
