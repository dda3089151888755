"""`window`: bounded memory and long reads, without the bias of a few shards at a time.

`window(8192)` splits the data into 256 equal parts, the strata, and takes a run of 32 consecutive
samples from each. So each window is a miniature of the whole, however the shards are sorted.
Shards that are indexed only as they are needed take turns instead: see `shard_turns`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Ints, ranges
from wdsray.common.rng import derive, generator
from wdsray.plan.order import DerivedOrder, Order, Unchanged
from wdsray.plan.selection import Selection, gather
from wdsray.plan.shard_turns import OPEN, ShardTurns
from wdsray.plan.step import PlanStep, draw_seed

RUN = 32
_FEWEST_RUNS = 8

# Neighbours further apart than this, after a filter, are not worth fetching as one.
_WIDEST_GAP = 4


@dataclass(frozen=True)
class WindowStep(PlanStep):
    samples: int
    run: int | None = None

    method = "window"
    keeps_all = per_pass = adapts_midway = True

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        run = self.run or max(1, min(RUN, self.samples // _FEWEST_RUNS))
        if parent.traits.varies:  # Shuffled, drawn or mixed: spread already, with no runs left.
            return Unchanged(parent, window=self.samples, run=run)
        return Spread(parent, self.samples, run, draw_seed(later))


class Strata:
    """Where each window's runs lie in a pass of `total` samples. Memory is one number a run."""

    def __init__(self, total: int, size: int, run: int, rng: np.random.RandomState | None) -> None:
        self.total = total
        self.full, rest = divmod(total, size)
        runs = -(-size // run)
        self.lengths = np.diff(np.arange(runs + 1) * size // runs)

        # The short last window also gets long runs, from evenly spaced strata.
        pieces = -(-rest // run)
        self.spare = np.zeros(runs, np.int64)
        if pieces:
            spaced = (2 * np.arange(pieces) + 1) * runs // (2 * pieces)
            self.spare[spaced] = np.diff(np.arange(pieces + 1) * rest // pieces)
        widths = self.lengths * self.full + self.spare
        self.starts = np.cumsum(widths) - widths

        # Window k takes run (stride * k + shift) % full of a stratum. With a stride coprime to
        # `full`, that is a permutation of the stratum's runs that needs no table.
        self.strides, self.shifts = np.ones(runs, np.int64), np.zeros(runs, np.int64)
        if rng is not None and self.full:
            self.starts += rng.randint(total)
            self.shifts = rng.randint(self.full, size=runs)
            self.strides = rng.randint(self.full, size=runs)
            while (unfit := np.gcd(self.strides, self.full) != 1).any():
                self.strides[unfit] = rng.randint(self.full, size=unfit.sum())

    def runs(self, window: int) -> tuple[Ints, Ints]:
        """The first position and the length of each run. Positions wrap at `total`."""
        if window == self.full:
            return self.starts + self.lengths * self.full, self.spare
        chosen = (self.strides * window + self.shifts) % self.full
        return self.starts + self.lengths * chosen, self.lengths


class Spread(DerivedOrder):
    """Rearranges a pass into windows of evenly spread runs, cut anew on each pass.

    `drawn_by` is the seed of a later step that takes samples at random. Without one, the first
    pass takes each stratum's runs in stored order.
    """

    def __init__(self, parent: Order, size: int, run: int, drawn_by: int | None) -> None:
        super().__init__(parent, window=size, run=run, varies=True)
        self._size, self._run, self._drawn = size, run, drawn_by is not None
        self.entropy = derive(parent.entropy, "window", drawn_by or 0)
        self._strata = lru_cache(2)(self._stratify)
        self._window = lru_cache(8)(self._cut)

    def _stratify(self, epoch: int) -> Strata | ShardTurns:
        counts, total = self.metadata.shard_counts(self.leaves.start), self.length(epoch)
        if counts is not None and total <= counts.sum():
            counts = np.diff(np.minimum(np.cumsum(counts), total), prepend=0)  # After take(n).
            if np.count_nonzero(counts) > OPEN:  # Fewer can all be open at once.
                return ShardTurns(counts, self._size, self._run, derive(self.entropy, epoch))
        rng = generator(self.entropy, epoch) if self._drawn or epoch else None
        return Strata(total, self._size, self._run, rng)

    def _cut(self, epoch: int, window: int) -> Selection:
        strata = self._strata(epoch)
        starts, lengths = strata.runs(window)
        ids = self.parent.at(epoch, ranges(starts, lengths) % strata.total).ids
        neighbours = neighbours_of(ids, np.repeat(np.arange(len(lengths)), lengths))
        if isinstance(strata, Strata):
            return Selection(ids, neighbours)
        # The samples share out the hint, so that it passes through later steps to every rank.
        upcoming = self.parent.at(epoch, np.append(starts[0], strata.upcoming(window))).ids
        return Selection(ids, neighbours, marks={"upcoming": np.resize(upcoming + 1, len(ids))})

    def opening_stages(self) -> Ints:
        strata = self._strata(0)
        return strata.starts if isinstance(strata, ShardTurns) else super().opening_stages()

    def at(self, epoch: int, positions: Ints) -> Selection:
        windows, offsets = np.divmod(positions, self._size)
        return gather(windows, offsets, lambda w, places: self._window(epoch, w).take(places))


def neighbours_of(ids: Ints, labels: Ints, most: int | None = None) -> Ints:
    """For each sample, the first and last id of the stretch to fetch along with it.

    A stretch holds samples that have one label and lie close together, and at `most` so many.
    """
    order = np.lexsort((ids, labels))
    rising = ids[order]
    gaps = np.diff(rising)
    begins = np.append(True, (gaps > _WIDEST_GAP) | (np.diff(labels[order]) != 0))
    if most is not None:
        distinct = begins | np.append(True, gaps != 0)
        ranks = np.cumsum(distinct)
        begins = distinct & ((ranks - ranks[begins][np.cumsum(begins) - 1]) % most == 0)
    bounds = np.column_stack([rising[begins], rising[np.append(begins[1:], True)]])
    neighbours = np.empty((len(ids), 2), np.int64)
    neighbours[order] = bounds[np.cumsum(begins) - 1]
    return neighbours
