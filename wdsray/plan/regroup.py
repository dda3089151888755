"""What the batch steps that look at columns share: windows, leftovers, and columns of lengths."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wdsray.common.arrays import Floats, Ints, inverse
from wdsray.common.arrow import to_floats, to_python
from wdsray.common.caching import cached_property
from wdsray.common.rng import generator
from wdsray.errors import WdsrayError, examples
from wdsray.plan.carry import Carry
from wdsray.plan.order import (
    ENDLESS,
    DerivedOrder,
    Metadata,
    Order,
    PassCounter,
    pass_sizes,
    positions_of,
)
from wdsray.plan.selection import NOTHING, Selection, concat

# So many batches in a row cost about the same, as ranks wait for each other at every step.
SIMILAR_BATCHES = 8

LEAVE_OUT = "leave such samples out with where(), or pass on_error='skip' to read()"

# Enough to go back over anything that a loader has planned but not yet asked for.
_BOOKMARKS_KEPT = 512
_SCANS_KEPT = 4

# An endless stream is searched for a batch through so many passes, within these bounds.
_SEARCHED_PASSES = 4
_FEWEST_SEARCHED_SAMPLES = 1 << 19
_MOST_EMPTY_WINDOWS = 1000


@dataclass(frozen=True)
class Pool:
    """The samples to cut into batches: `carried` from earlier windows, then a window's own.

    The `last` pool of an epoch must leave nothing over.
    """

    samples: Selection
    carried: int
    last: bool


@dataclass(frozen=True)
class Partition:
    """How a pool is cut: batch i is `places[starts[i]:][:sizes[i]]`.

    `marks` belong to the `places`, and `leftover_marks` to the `leftovers`. `neighbours`, if given,
    replace the hints that the `places` had in the pool. See `Selection`.
    """

    places: Ints
    starts: Ints
    sizes: Ints
    leftovers: Ints
    marks: Mapping[str, Ints] = field(default_factory=dict)
    leftover_marks: Mapping[str, Ints] = field(default_factory=dict)
    neighbours: Ints | None = None


@dataclass(frozen=True)
class _Bookmark:
    """Where a window begins: all that it takes to cut it again.

    Attributes:
        window: Its number.
        batch: The number of its first batch.
        carried: The leftovers that join its pool.
        waiting: How many leftovers each source has in all.
    """

    window: int
    batch: int
    carried: Selection
    waiting: Ints | int


_START = _Bookmark(0, 0, NOTHING, 0)


@dataclass
class _Scan:
    """A walk through an epoch's windows. `ahead` is the next one, which has no leftovers yet."""

    carry: Carry
    bookmarks: list[_Bookmark] = field(default_factory=list)
    ahead: _Bookmark = _START
    ended: bool = False


class _Batches:
    """The batches of one window."""

    def __init__(self, order: Order, pool: Pool, cut: Partition) -> None:
        self._samples = replace(pool.samples.take(cut.places), marks=cut.marks)
        if cut.neighbours is not None:
            self._samples = replace(self._samples, neighbours=cut.neighbours)
        self._starts, self.sizes = cut.starts, cut.sizes
        self._counter = PassCounter(order, lambda: _counted(self.at(np.arange(len(self.sizes)))))

    def at(self, numbers: Ints) -> Selection:
        return self._samples.batches(self._starts[numbers], self.sizes[numbers])

    @cached_property
    def _drawn(self) -> Ints:
        sizes = self.sizes
        if self._samples.marks:
            before = np.append(0, np.cumsum(self._samples.counted))
            sizes = before[self._starts + sizes] - before[self._starts]
        return np.append(0, np.cumsum(sizes))

    def passes(self, counts: Ints) -> Floats:
        """The passes that the first `counts` batches amount to."""
        return self._counter.after(self._drawn[counts])


def _counted(selection: Selection) -> Ints:
    return selection.ids[selection.counted] if selection.marks else selection.ids


def _make_room(cache: dict[Any, Any], most: int) -> None:
    if len(cache) >= most:
        del cache[next(iter(cache))]


class Regroup(DerivedOrder):
    """Cuts one window after another. Subclasses say how a pool of samples becomes batches."""

    def __init__(self, parent: Order, *, same_length: bool, varies: bool) -> None:
        windowed = bool(parent.traits.window) or parent.traits.endless
        super().__init__(
            parent,
            batched=True,
            window=None,
            varies=varies,
            same_length=same_length,
            scans=windowed,
        )
        self._scans: dict[int, _Scan] = {}
        self._totals: dict[int, int] = {}
        self._recent: dict[tuple[int, int], _Batches] = {}
        self._kept = 8 if windowed else 2

    @abstractmethod
    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        """Cut a pool that is not empty."""

    def carry(self) -> Carry:
        """A new place for an epoch's leftovers to wait in."""
        return Carry()

    def fresh(self, epoch: int, window: int) -> Selection:
        """A window's own samples."""
        seen = self.parent.seen(epoch, window)
        return self.parent.at(epoch, positions_of(seen)) if seen else NOTHING

    def _is_last(self, epoch: int, window: int) -> bool:
        stop = self.parent.seen(epoch, window).stop
        return self.parent.length(epoch, stop + 1) <= stop

    def _cut(self, epoch: int, window: int, pool: Pool) -> Partition:
        """Cut a window's pool, and keep its batches among the recent ones."""
        if len(ids := pool.samples.ids):
            cut = self.cut(pool, generator(self.entropy, "batches", epoch, window))
        else:
            cut = Partition(ids, ids, ids, ids)
        self._recent[epoch, window] = _Batches(self, pool, cut)
        return cut

    def _window(self, epoch: int, at: _Bookmark) -> _Batches:
        if (epoch, at.window) not in self._recent:
            _make_room(self._recent, self._kept)
            fresh, last = self.fresh(epoch, at.window), self._is_last(epoch, at.window)
            pool = Pool(concat([at.carried, fresh]), len(at.carried.ids), last)
            self._cut(epoch, at.window, pool)
        return self._recent[epoch, at.window]

    def _advance(self, epoch: int, scan: _Scan) -> int:
        """Cut the next window, and return its number of batches."""
        _make_room(self._recent, self._kept)
        fresh, last = self.fresh(epoch, scan.ahead.window), self._is_last(epoch, scan.ahead.window)
        at = replace(scan.ahead, carried=scan.carry.release(fresh, last))
        pool = Pool(concat([at.carried, fresh]), len(at.carried.ids), last)
        cut = self._cut(epoch, at.window, pool)
        leftovers = replace(pool.samples.take(cut.leftovers), marks=cut.leftover_marks)
        scan.carry.hold(leftovers, cut.leftovers)
        waiting = at.waiting + self._by_source(leftovers) - self._by_source(at.carried)
        scan.ahead = _Bookmark(at.window + 1, at.batch + len(cut.sizes), NOTHING, waiting)
        scan.bookmarks, scan.ended = [*scan.bookmarks, at][-_BOOKMARKS_KEPT:], last
        if last:
            self._totals[epoch] = scan.ahead.batch
        return len(cut.sizes)

    def _by_source(self, selection: Selection) -> Ints:
        ids = _counted(selection)
        return PassCounter(self, lambda: ids).drawn(np.array([len(ids)]))

    def _find(self, epoch: int, batch: int) -> _Bookmark:
        """The window that holds `batch`, or the last one."""
        if epoch in self._scans and batch < self._scans[epoch].bookmarks[0].batch:
            if batch < len(self._window(epoch, _START).sizes):
                return _START
            del self._scans[epoch]
        # The scan is taken out while it runs, so that an error leaves no half-made one behind.
        scan, empty = self._scans.pop(epoch, None) or _Scan(self.carry()), 0
        while scan.ahead.batch <= batch and not scan.ended:
            empty = 0 if self._advance(epoch, scan) else empty + 1
            if empty and self.traits.endless:
                self._limit_search(epoch, empty)
        _make_room(self._scans, _SCANS_KEPT)
        self._scans[epoch] = scan
        return scan.bookmarks[bisect_right(scan.bookmarks, batch, key=lambda at: at.batch) - 1]

    def _limit_search(self, epoch: int, empty: int) -> None:
        """Raise once enough windows in a row have filled no batch."""
        searched = empty * self.parent.span(epoch)
        enough = max(_SEARCHED_PASSES * self.parent.pass_size(), _FEWEST_SEARCHED_SAMPLES)
        if searched > enough or empty > _MOST_EMPTY_WINDOWS:
            raise WdsrayError(
                f"The stream never ends, yet {self.step.text if self.step else 'its batch step'} "
                f"fills no batch from {searched:,} samples in a row.\nFix: ask for smaller batches "
                "or fewer groups, and check that the samples have the column"
            )

    def _visit(self, epoch: int, numbers: Ints) -> Iterator[tuple[_Bookmark, _Batches, Ints]]:
        """Each window that holds some of these batches, once, with their places in `numbers`."""
        order = np.argsort(numbers, kind="stable")
        rising, start = numbers[order], 0
        while start < len(rising):
            at = self._find(epoch, int(rising[start]))
            batches = self._window(epoch, at)
            stop = max(int(np.searchsorted(rising, at.batch + len(batches.sizes))), start + 1)
            yield at, batches, np.sort(order[start:stop])
            start = stop

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if self.traits.endless:
            return ENDLESS if self.parent.length(epoch, 1) else 0
        if epoch not in self._totals:
            self._find(epoch, enough)
        return self._totals.get(epoch, enough)

    def at(self, epoch: int, positions: Ints) -> Selection:
        parts, asked = [], []
        for at, batches, places in self._visit(epoch, positions):
            parts.append(batches.at(positions[places] - at.batch))
            asked.append(places)
        if len(parts) < 2 or (np.diff(positions) >= 0).all():
            return concat(parts or [NOTHING])
        return concat(parts).take(inverse(asked))

    def whole(self, epoch: int) -> Selection:
        parts, done = [NOTHING], 0
        while done < self._totals.get(epoch, ENDLESS):
            at = self._find(epoch, done)
            batches = self._window(epoch, at)
            parts.append(batches.at(np.arange(done - at.batch, len(batches.sizes))))
            done = at.batch + len(batches.sizes)
        return concat(parts)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        made = np.empty((len(counts), len(self.sources)))
        for at, batches, places in self._visit(epoch, np.maximum(counts - 1, 0)):
            drawn = self.parent.passes_at(epoch, self.parent.seen(epoch, at.window).start)
            waiting = at.waiting / pass_sizes(self)
            made[places] = drawn - waiting + batches.passes(counts[places] - at.batch)
        return made

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        self._scans.pop(epoch, None)  # Only a scan that stops at that window has its leftovers.
        at = self._find(epoch, count - 1)
        batches = self._window(epoch, at)
        rest = replace(batches.at(np.arange(count - at.batch, len(batches.sizes))), sizes=None)
        waiting = self._scans[epoch].carry.waiting()
        return self.parent.seen(epoch, at.window).stop, concat([rest, waiting])


def lengths_of(
    metadata: Metadata, column: str, ids: Ints, step: str, noun: str = "length"
) -> Floats:
    """The samples' lengths; NaN for those that were reported and are left out."""
    values = metadata.values(column, ids)
    if (lengths := to_floats(values)) is None:
        raise WdsrayError(
            f"{step} needs numbers, but {column!r} holds {examples(to_python(values[:6]))}. "
            f"Name a column of {noun}s, such as 'wav.frames', or make one with with_column()"
        )
    if (known := lengths >= 0).all():
        return lengths
    if (unknown := ~known & ~metadata.unreadable(column, ids)).any():
        metadata.reject(ids[unknown], column, f"its {noun} is missing or negative", LEAVE_OUT)
    return np.where(known, lengths, np.nan)
