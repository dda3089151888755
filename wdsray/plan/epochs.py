"""`repeat`, `take` and `with_epoch`: where an epoch begins and ends."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property, lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.errors import WdsrayError
from wdsray.plan.order import ENDLESS, DerivedOrder, Order
from wdsray.plan.selection import Selection, gather
from wdsray.plan.shuffle import renewed

_MOST_EMPTY_PASSES = 1000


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
            if len(starts) > _MOST_EMPTY_PASSES and starts[-_MOST_EMPTY_PASSES] == starts[-1]:
                raise WdsrayError(
                    "pass after pass is empty: check the steps that leave samples out"
                )
        passes = np.searchsorted(starts, positions, side="right") - 1
        return passes + self.first, positions - np.take(starts, passes)

    def locate_counts(self, counts: Ints) -> tuple[Ints, Ints]:
        """Like `locate`, but a count that completes a pass stays in that pass."""
        passes, within = np.full_like(counts, self.first), np.zeros_like(counts)
        if (begun := counts > 0).any() and not self.empty:
            passes[begun], places = self.locate(counts[begun] - 1)
            within[begun] = places + 1
        return passes, within

    def at(self, positions: Ints) -> Selection:
        return gather(*self.locate(positions), self.order.at)

    def passes(self, counts: Ints) -> Floats:
        passes, within = self.locate_counts(counts)
        made = np.empty((len(counts), len(self.order.sources)))
        for number, places in by_label(passes):
            made[places] = self.order.passes(number, within[places])
        return made


class Repeat(DerivedOrder):
    """Each epoch is `times` passes of the parent, or endlessly many, each in a new order."""

    def __init__(self, parent: Order, times: int | None) -> None:
        if parent.traits.endless:
            raise ValueError(
                "repeat() follows a step that never ends, so it has no effect: drop it"
            )
        super().__init__(renewed(parent), endless=times is None)
        self._times = times
        self.stream = lru_cache(2)(lambda epoch: Stream(self.parent, self.first_pass(epoch)))

    def first_pass(self, epoch: int) -> int:
        return epoch * (self._times or 1)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if self._times is None:
            return 0 if self.stream(epoch).empty else ENDLESS
        if self.traits.same_length:
            return self._times * self.parent.length(0, enough)
        total = 0
        for number in range(self.first_pass(epoch), self.first_pass(epoch + 1)):
            if total < enough:
                total += self.parent.length(number, enough - total)
        return total

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.stream(epoch).at(positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.stream(epoch).passes(counts)


class Restarted(DerivedOrder):
    """A step whose epochs do not go on from one another, so that no position sums them up.

    Every epoch is counted as worth the passes of the first. That is exact when all draw as much
    from each source, and spares planning the earlier ones when they do not.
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


class Take(Restarted):
    """The first `count` items of each of the parent's epochs."""

    def __init__(self, parent: Order, count: int) -> None:
        super().__init__(
            parent,
            endless=False,
            independent=False,
            same_samples=not parent.traits.varies,
            same_length=parent.traits.same_length or parent.traits.endless,
        )
        self._count = count

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return min(self._count, self.parent.length(epoch, min(enough, self._count)))

    def passes_within(self, epoch: int, counts: Ints) -> Floats:
        return self.parent.passes(epoch, counts) - self.parent.passes_at(epoch, 0)


class WithEpoch(DerivedOrder):
    """Epochs of `count` items, each going on in the parent's stream where the last stopped."""

    def __init__(self, parent: Order, count: int) -> None:
        super().__init__(
            parent,
            endless=False,
            independent=False,
            varies=True,
            same_samples=False,
            same_length=True,
        )
        self._count, self.stream = count, Stream(parent)

    def start(self, epoch: int) -> int:
        """Where in the stream an epoch begins."""
        return epoch * self._count

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return 0 if self.stream.empty else self.start(epoch + 1) - self.start(epoch)

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.stream.at(positions + self.start(epoch))

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.stream.passes(counts + self.start(epoch))


def with_epoch(parent: Order, count: int) -> Order:
    # Fresh independent draws are as good as the next ones, and need no scan to be found.
    fresh = parent.traits.independent and parent.traits.scans
    return Take(parent, count) if fresh else WithEpoch(parent, count)


def take(parent: Order, count: int) -> Order:
    return with_epoch(parent, count) if parent.traits.endless else Take(parent, count)
