"""The passes through one read in a run that has changed. Epoch 0 is the pass in progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.common.caching import cached_property
from wdsray.plan.order import ENDLESS, DerivedOrder, Order, Stored
from wdsray.plan.selection import ROW_MASK, Selection

_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class Remaining:
    """What is left of a pass. A sample's place is its number among those that the filters keep.

    Attributes:
        counts: By place, how many more times the sample must be delivered.
        cuts: For the places of samples that a packed batch has cut, the items delivered so far.
    """

    counts: Ints
    cuts: dict[int, int] = field(default_factory=dict)

    @property
    def untouched(self) -> bool:
        return not self.cuts and bool((self.counts == 1).all())

    def part(self, start: int, stop: int) -> Remaining:
        cuts = {place - start: n for place, n in self.cuts.items() if start <= place < stop}
        return Remaining(self.counts[start:stop], cuts)


def places_in(kept: Order) -> Callable[[Ints], Ints]:
    """A function from rows to their places among the `kept` samples, which are in stored order."""
    if isinstance(kept, Stored):
        return lambda rows: rows
    return (kept.whole(0).ids & ROW_MASK).searchsorted


class Passes(DerivedOrder):
    """Whole passes, from pass `first` on.

    Args:
        parent: The read, with the steps that reorder each of its passes.
        first: The pass that is in progress.
        left: The deliveries that it takes to finish that pass, or None if it has not begun.
    """

    def __init__(self, parent: Order, first: int, left: int | None) -> None:
        super().__init__(parent)
        self._first, self._left = first, left

    @property
    def delivered(self) -> int:
        """How far the first pass had come."""
        return 0 if self._left is None else self.pass_size() - self._left

    def pass_size(self) -> int:
        return self.parent.length(0)

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.parent.at(self._first + epoch, positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        made = (self.delivered + counts) / max(self.pass_size(), 1)
        return (self._first + epoch + made)[:, None]


class Remainder(Passes):
    """Gives only what remains of the first pass, in the order that the whole pass would have.

    Samples that a packed batch has cut come first. Next come those that must come twice, because a
    later step was still holding them from the pass before.

    Args:
        remaining: It is slow, and is called only if the first pass is read.
        kept: The read's samples in stored order.
        in_pieces: Whether a later step can go on in a cut sample. If not, that comes whole.
    """

    def __init__(
        self,
        parent: Order,
        first: int,
        left: int | None,
        remaining: Callable[[], Remaining],
        kept: Order,
        in_pieces: bool,
    ) -> None:
        super().__init__(parent, first, left)
        self.traits = replace(self.traits, same_length=False, same_samples=False)
        self._remaining, self._kept, self._in_pieces = remaining, kept, in_pieces

    @cached_property
    def _rest(self) -> tuple[Ints, Ints]:
        """The positions in the whole pass, and where in them the cut samples go on."""
        remaining, places_of = self._remaining(), places_in(self._kept)
        counts, cut, starts = np.empty_like(remaining.counts), list[int](), list[int]()
        for first in range(0, len(counts), _AT_A_TIME):
            positions = np.arange(first, min(first + _AT_A_TIME, len(counts)))
            places = places_of(super().at(0, positions).ids & ROW_MASK)
            counts[positions], found = (
                remaining.counts[places],
                np.isin(places, list(remaining.cuts)),
            )
            cut += positions[found].tolist()
            starts += [remaining.cuts[place] for place in places[found].tolist()]
        counts[cut] -= 1
        levels = (np.flatnonzero(counts > level) for level in range(counts.max(initial=0))[::-1])
        return np.concatenate([np.array(cut, np.int64), *levels]), np.array([*starts, 0])

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self.pass_size() - (0 if epoch else self.delivered)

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
        return super().passes(epoch, counts - self.delivered if epoch else counts)
