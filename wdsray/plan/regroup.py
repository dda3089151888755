"""What the batch steps that look at columns share: windows, and the leftovers between them."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from wdsray.errors import WdsrayError
from wdsray.plan.order import ENDLESS, Order, Step, Tally, positions_of
from wdsray.plan.picks import NOTHING, Floats, Ints, Picks, by_label, concat, gather
from wdsray.plan.rng import generator

# Enough to go back over anything that a loader has planned but not yet asked for.
_MARKS_KEPT = 512
_MOST_BARREN_WINDOWS = 1000


@dataclass(frozen=True)
class Partition:
    """How a pool of samples is cut: batch i is `places[starts[i]:][:sizes[i]]`."""

    places: Ints
    starts: Ints
    sizes: Ints
    leftovers: Ints


@dataclass(frozen=True)
class _Mark:
    """Where a window begins: all that it takes to cut it again."""

    window: int
    batch: int
    leftovers: Picks


_START = _Mark(0, 0, NOTHING)


@dataclass
class _Scan:
    marks: list[_Mark] = field(default_factory=lambda: [_START])
    total: int | None = None


class _Batches:
    """The batches of one window."""

    def __init__(self, order: Order, pool: Picks, cut: Partition, last: bool) -> None:
        self._samples, self._starts, self.sizes = pool.take(cut.places), cut.starts, cut.sizes
        self.leftovers, self.last = pool.take(cut.leftovers), last
        self.tally = Tally(order, lambda: self.at(np.arange(len(self.sizes))).ids)

    def at(self, numbers: Ints) -> Picks:
        return self._samples.batches(self._starts[numbers], self.sizes[numbers])


class Regroup(Step):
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
        self._scan = lru_cache(4)(lambda epoch: _Scan())
        self._recent: dict[tuple[int, int], _Batches] = {}
        self._kept = 8 if windowed else 2

    @abstractmethod
    def cut(self, ids: Ints, rng: np.random.RandomState, last: bool) -> Partition:
        """Cut a pool, in which earlier leftovers come first. The `last` leaves nothing over."""

    def _window(self, epoch: int, mark: _Mark) -> _Batches:
        key = (epoch, mark.window)
        if key not in self._recent:
            if len(self._recent) >= self._kept:
                del self._recent[next(iter(self._recent))]
            seen = self.parent.seen(epoch, mark.window)
            fresh = self.parent.at(epoch, positions_of(seen)) if seen else NOTHING
            pool = concat([mark.leftovers, fresh])
            last = self.parent.length(epoch, seen.stop + 1) <= seen.stop
            if len(pool.ids):
                cut = self.cut(pool.ids, generator(self.entropy, "batches", *key), last)
            else:
                cut = Partition(pool.ids, pool.ids, pool.ids, pool.ids)
            self._recent[key] = _Batches(self, pool, cut, last)
        return self._recent[key]

    def _find(self, epoch: int, batch: int) -> _Mark:
        """The window that holds `batch`, or the last one."""
        scan = self._scan(epoch)
        marks = scan.marks
        if batch < marks[0].batch:
            if batch < len(self._window(epoch, _START).sizes):
                return _START
            marks[:] = [_START]
        barren = 0
        while marks[-1].batch <= batch:
            mark = marks[-1]
            batches = self._window(epoch, mark)
            stop = mark.batch + len(batches.sizes)
            if batches.last:
                scan.total = stop
            if batches.last or batch < stop:
                break
            marks.append(_Mark(mark.window + 1, stop, batches.leftovers))
            del marks[:-_MARKS_KEPT]
            barren = 0 if len(batches.sizes) else barren + 1
            if barren > _MOST_BARREN_WINDOWS and self.traits.endless:
                raise WdsrayError("the stream never ends, yet window after window fills no batch")
        return marks[bisect_right(marks, batch, key=lambda mark: mark.batch) - 1]

    def _marks_of(self, epoch: int, batches: Ints) -> tuple[Ints, dict[int, _Mark]]:
        """For each batch the number of its window's first batch, and the marks by that number."""
        found: dict[int, _Mark] = {}
        left = np.unique(batches)
        while len(left):
            mark = self._find(epoch, int(left[0]))
            found[mark.batch] = mark
            left = left[1:][left[1:] >= mark.batch + len(self._window(epoch, mark).sizes)]
        firsts = np.array(sorted(found), np.int64)
        return firsts[np.searchsorted(firsts, batches, side="right") - 1], found

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if self.traits.endless:
            return ENDLESS if self.parent.length(epoch, 1) else 0
        scan = self._scan(epoch)
        if scan.total is None:
            self._find(epoch, enough)
        return enough if scan.total is None else scan.total

    def at(self, epoch: int, positions: Ints) -> Picks:
        firsts, marks = self._marks_of(epoch, positions)
        return gather(firsts, positions - firsts, lambda f, n: self._window(epoch, marks[f]).at(n))

    def passes(self, epoch: int, counts: Ints) -> Floats:
        firsts, marks = self._marks_of(epoch, np.maximum(counts - 1, 0))
        made = np.empty((len(counts), len(self.sources)))
        for first, places in by_label(firsts):
            mark = marks[first]
            batches = self._window(epoch, mark)
            drawn = self.parent.passes_at(epoch, self.parent.seen(epoch, mark.window).start)
            samples = np.append(0, np.cumsum(batches.sizes))[counts[places] - first]
            made[places] = drawn - self._worth(mark.leftovers.ids) + batches.tally.after(samples)
        return made

    def _worth(self, ids: Ints) -> Floats:
        return Tally(self, lambda: ids).after(np.array([len(ids)]))
