"""The one contract that every order step meets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from wdsray.common.arrays import Floats, Ints, Mask
from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError
from wdsray.plan.selection import NOTHING, ROW_BITS, Selection, concat

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

ENDLESS = 1 << 62
UNMIXED = "default"

# How many samples of an endless stream a step sees at a time when no `window` says.
ENDLESS_WINDOW = 16_384


class CannotAdapt(WdsrayError):
    """Going on after a change would repeat or skip samples."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        afresh = "start an epoch afresh with loader.set_epoch()"
        fixes = f"{fix}; or {afresh}" if fix else afresh
        super().__init__(f"The state cannot be adapted: {reason}.\nFix: {fixes}")


class Metadata(Protocol):
    """What a plan may ask about its samples. The answers come from the index."""

    def count(self, leaf: int) -> int:
        """The number of samples in a leaf."""

    def shard_counts(self, leaf: int) -> Ints | None:
        """The samples in each of a leaf's shards, if they are indexed only as they are needed."""

    def values(self, column: str, ids: Ints) -> pa.Array:
        """A column's value for each id, null where there is none."""

    def unreadable(self, column: str, ids: Ints) -> Mask:
        """Which values are null because the sample is bad. Those are reported already."""

    def frame(self, columns: Sequence[str], ids: Ints) -> pd.DataFrame:
        """The keys, places and columns of samples."""

    def reject(self, ids: Ints, column: str, problem: str, fix: str) -> None:
        """Report samples that the plan must leave out. Raises unless `on_error` allows that."""

    def isolated(self, function: Callable[[], Any]) -> Any:
        """Call `function` where seeding the global generators disturbs nobody."""


class Described(Protocol):
    @property
    def text(self) -> str:
        """How a message shows it."""


@dataclass(frozen=True)
class Traits:
    """What is known of an order before any shard is opened.

    Attributes:
        batched: Its items are batches.
        endless: It has no end.
        window: Later steps see this many samples at a time.
        run: In such a window, this many neighbours are fetched in one request.
        varies: The order changes from one epoch to the next.
        same_samples: Every epoch holds the same samples.
        same_length: Every epoch holds the same number of items.
        independent: It is an endless series of independent draws.
        scans: Finding an item means planning the windows before it.
    """

    batched: bool = False
    endless: bool = False
    window: int | None = None
    run: int = 1
    varies: bool = False
    same_samples: bool = True
    same_length: bool = True
    independent: bool = False
    scans: bool = False


@dataclass(frozen=True)
class MixSource:
    """Something whose passes are counted: a source of a mix, or all of an unmixed pipeline."""

    name: str
    leaves: range
    order: Order


@dataclass(frozen=True)
class Cursor:
    """How far a run has come in an order.

    Attributes:
        order: The order.
        epoch: Its epoch.
        count: The items that it has given in that epoch.
        held: Samples among those that later steps have not yet delivered.
    """

    order: Order
    epoch: int
    count: int
    held: Selection = NOTHING


class Order(ABC):
    """A sequence of samples or batches for each epoch, with random access.

    Results are pure functions of the arguments; instances keep only caches. Constructors check
    that the step can follow its parent and ask nothing of `metadata`, so building is cheap.
    """

    metadata: Metadata
    traits: Traits
    entropy: int
    leaves: range
    sources: tuple[MixSource, ...]
    inputs: Sequence[Order] = ()  # The orders that it is made from.
    step: Described | None = None  # The step that made it, for messages.

    @abstractmethod
    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        """The number of items. Counting may stop early, at any number from `enough` up."""

    @abstractmethod
    def at(self, epoch: int, positions: Ints) -> Selection:
        """The items at `positions`, which lie below the length."""

    @abstractmethod
    def passes(self, epoch: int, counts: Ints) -> Floats:
        """Passes made through each source (columns) after each count of items (rows)."""

    def whole(self, epoch: int) -> Selection:
        """All the items of an epoch that ends."""
        return self.at(epoch, np.arange(self.length(epoch)))

    def pass_size(self) -> int:
        """The number of items that make one pass."""
        return self.length(0)

    def reshuffled(self) -> Order | None:
        """A version of it whose passes differ, if shuffling its items would break a promise."""
        return None

    def opening_stages(self) -> Ints:
        """Positions that a shuffle of the very first window must not mix across, to start soon."""
        return np.empty(0, np.int64)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        """Where the orders that it draws from stand, when it stands at `cursor`."""
        return []

    def done(self, cursor: Cursor) -> int | None:
        """For an order that counts up to its epoch's end, the count at `cursor`."""
        return None

    @property
    def mixed(self) -> bool:
        return self.sources[0].leaves != self.leaves or self.sources[0].name != UNMIXED

    def span(self, epoch: int) -> int:
        """How many samples a later step sees at a time."""
        if self.traits.window:
            return self.traits.window
        return ENDLESS_WINDOW if self.traits.endless else max(self.length(epoch), 1)

    def seen(self, epoch: int, window: int) -> range:
        """The positions in one of those windows."""
        span = self.span(epoch)
        stop = (window + 1) * span
        return range(window * span, min(stop, self.length(epoch, stop)))

    def passes_at(self, epoch: int, count: int) -> Floats:
        """`passes` for one count."""
        return self.passes(epoch, np.array([count]))[0]


class DerivedOrder(Order):
    """An order made from one other. `traits` are those in which it differs from that parent."""

    def __init__(self, parent: Order, **traits: Any) -> None:
        self.parent, self.inputs = parent, [parent]
        self.traits = replace(parent.traits, **traits)
        self.metadata, self.entropy = parent.metadata, parent.entropy
        self.leaves, self.sources = parent.leaves, parent.sources

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self.parent.length(epoch, enough)

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.parent.at(epoch, positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self.parent.passes(epoch, counts)

    def pass_size(self) -> int:
        return self.parent.pass_size() if self.traits.endless else self.length(0)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        drawn, held = self.consumed(cursor.epoch, cursor.count) if cursor.count else (0, NOTHING)
        return [Cursor(self.parent, cursor.epoch, drawn, concat([cursor.held, held.samples()]))]

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        """After `count` > 0 items: how many it has drawn from its parent, and what it still holds.

        The default suits an order that reorders or groups its parent's epoch: it has drawn all of
        that, and holds the rest of its own. An order overrides it to follow an endless parent.
        """
        if self.parent.traits.endless:
            raise CannotAdapt(f"{type(self).__name__} follows an endless stream without consumed()")
        return self.parent.length(epoch), self.at(epoch, np.arange(count, self.length(epoch)))


class Unchanged(DerivedOrder):
    """The parent's items in the parent's order. Only the traits differ."""

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        return count, NOTHING


class Stored(Order):
    """The samples of one `read`, as they lie in the shards."""

    def __init__(self, metadata: Metadata, leaf: int, entropy: int) -> None:
        self.metadata, self.traits, self.entropy = metadata, Traits(), entropy
        self.leaves = range(leaf, leaf + 1)
        self.sources = (MixSource(UNMIXED, self.leaves, self),)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self.metadata.count(self.leaves.start)

    def at(self, epoch: int, positions: Ints) -> Selection:
        first = self.leaves.start << ROW_BITS
        return Selection(positions + first if first else positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return (epoch + counts / max(self.length(epoch), 1))[:, None]


class PassCounter:
    """Counts the passes through each source, along samples that a step has reordered."""

    def __init__(self, order: Order, ids: Callable[[], Ints]) -> None:
        self._order, self._ids = order, ids

    @cached_property
    def _places(self) -> list[Ints]:
        leaves = self._ids() >> ROW_BITS
        spans = [source.leaves for source in self._order.sources]
        return [np.flatnonzero((leaves >= span.start) & (leaves < span.stop)) for span in spans]

    def drawn(self, counts: Ints) -> Ints:
        """How many of the first `counts` samples (rows) come from each source (columns)."""
        if not self._order.mixed:
            return counts[:, None]
        return np.column_stack([np.searchsorted(places, counts) for places in self._places])

    def after(self, counts: Ints) -> Floats:
        """The passes that the first `counts` samples amount to."""
        return self.drawn(counts) / pass_sizes(self._order)


def pass_sizes(order: Order) -> Ints:
    """The number of items in a pass through each source, but at least 1."""
    return np.array([max(source.order.pass_size(), 1) for source in order.sources])


def positions_of(span: range) -> Ints:
    return np.arange(span.start, span.stop)
