"""Orders that take up where another plan stopped. In each, epoch 0 is what was left of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.epochs import Repeat, Take, WithEpoch
from wdsray.plan.mix import Mix
from wdsray.plan.order import ENDLESS, DerivedOrder, Order
from wdsray.plan.selection import ROW_MASK, Selection
from wdsray.resume.ledger import Owed

_AT_A_TIME = 1 << 20
_UNEVEN: dict[str, Any] = {"same_length": False, "same_samples": False}


class Passes(DerivedOrder):
    """The passes through one read, from pass `first` on.

    Args:
        parent: The read, with the steps that reorder each of its passes.
        first: The pass that is in progress.
        left: The deliveries that it takes to finish that pass.
    """

    def __init__(self, parent: Order, first: int = 0, left: int | None = None) -> None:
        super().__init__(parent)
        self.first, self._left = first, left

    @property
    def gone(self) -> int:
        """How far the first pass had come."""
        return 0 if self._left is None else self.pass_size() - self._left

    def pass_size(self) -> int:
        return self.parent.length(0)

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.parent.at(self.first + epoch, positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return (self.first + epoch + (self.gone + counts) / max(self.pass_size(), 1))[:, None]


class Remainder(Passes):
    """Gives of the first pass only what is owed to it, in the order that the whole would have.

    Samples that a packed batch has cut come first. Then come those that are owed twice, because a
    later step was still holding them from the pass before.

    Args:
        owed: Gives what the samples owe. It is slow, and is called only if the first pass is read.
        places: Turns rows into places.
        in_pieces: Whether a later step can go on in a cut sample. If not, that comes whole.
    """

    def __init__(
        self,
        parent: Order,
        first: int,
        left: int | None,
        owed: Callable[[], Owed],
        places: Callable[[Ints], Ints],
        in_pieces: bool,
    ) -> None:
        super().__init__(parent, first, left)
        self.traits = replace(self.traits, **_UNEVEN)
        self._owed, self._places, self._in_pieces = owed, places, in_pieces

    @cached_property
    def _rest(self) -> tuple[Ints, Ints]:
        """The positions in the whole pass, and where in them the cut samples go on."""
        owed = self._owed()
        counts, cut, starts = np.empty_like(owed.counts), list[int](), list[int]()
        for first in range(0, len(counts), _AT_A_TIME):
            positions = np.arange(first, min(first + _AT_A_TIME, len(counts)))
            places = self._places(super().at(0, positions).ids & ROW_MASK)
            counts[positions], found = owed.counts[places], np.isin(places, list(owed.cuts))
            cut += positions[found].tolist()
            starts += [owed.cuts[place] for place in places[found].tolist()]
        counts[cut] -= 1
        levels = (np.flatnonzero(counts > level) for level in range(counts.max(initial=0))[::-1])
        return np.concatenate([np.array(cut, np.int64), *levels]), np.array([*starts, 0])

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self.pass_size() - (0 if epoch else self.gone)

    def at(self, epoch: int, positions: Ints) -> Selection:
        if epoch or self._left is None:
            return super().at(epoch, positions)
        in_pass, starts = self._rest
        selection, starts = super().at(0, in_pass[positions]), starts.take(positions, mode="clip")
        return (
            replace(selection, marks={"start": starts})
            if self._in_pieces and starts.any()
            else selection
        )

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return super().passes(epoch, counts - self.gone if epoch else counts)


class ContinuedMix(Mix):
    """A mix whose stop rule and caps count what the epoch had drawn before the change.

    Args:
        position: In the schedule.
        began: Where each source stood when the epoch began, in passes from its current one's start.
    """

    def __init__(self, *arguments: Any, position: int, began: Sequence[float]) -> None:
        super().__init__(*arguments)
        self._position = position
        self.began = [0.0] * len(began) if self._once_each else began

    def position(self, epoch: int) -> int:
        return self._position + super().position(epoch)

    def _source_length(self, source: int, epoch: int, enough: int) -> int:
        return super()._source_length(source, max(epoch, 1), enough)

    def _goal(self, source: int, epoch: int, length: int, passes: float) -> int:
        if epoch:
            return super()._goal(source, epoch, length, passes)
        beyond = math.floor((self.began[source] + passes - 1) * length + 1e-3)
        return max(self.orders[source].length(0) + beyond, 0) if passes else 0

    def pass_size(self) -> int:
        return super().pass_size() if self.traits.endless else self.length(1)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        columns: list[Floats] = []
        for source, order in enumerate(self.orders):
            stream, drawn = self.drawn(epoch, source, counts)
            inner = stream.passes(drawn)
            columns += [inner.min(axis=1), inner] if order.mixed else [inner]
        return np.column_stack(columns)


class ContinuedRepeat(Repeat):
    """`done` of the first epoch's passes came before the parent's first."""

    def __init__(self, parent: Order, times: int | None, done: int) -> None:
        super().__init__(parent, times)
        self.traits = replace(self.traits, **_UNEVEN)
        self._done = min(done, (times or 1) - 1)

    def first_pass(self, epoch: int) -> int:
        return max(super().first_pass(epoch) - self._done, 0)


class ContinuedWithEpoch(WithEpoch):
    """`done` of the first epoch's items have been delivered."""

    def __init__(self, parent: Order, count: int, done: int) -> None:
        super().__init__(parent, count)
        self.traits = replace(self.traits, **_UNEVEN)
        self._done = min(done, count)

    def start(self, epoch: int) -> int:
        return super().start(epoch) - self._done if epoch else 0

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return super().length(epoch) if self.parent.length(1, 1) else 0


class ContinuedTake(Take):
    """`done` of the first epoch's items have been delivered."""

    def __init__(self, parent: Order, count: int, done: int) -> None:
        super().__init__(parent, count)
        self.traits = replace(self.traits, **_UNEVEN)
        self._left = max(count - done, 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if epoch:
            return super().length(epoch, enough)
        return min(self._left, self.parent.length(0, min(enough, self._left)))
