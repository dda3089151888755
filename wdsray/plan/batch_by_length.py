"""`batch_by_length`: samples of similar length, up to a budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.order import Order
from wdsray.plan.regroup import LEAVE_OUT, SIMILAR_BATCHES, Partition, Pool, Regroup, lengths_of
from wdsray.plan.step import BatchStep, PlanStep

# Samples whose lengths differ by less than this share may change places between passes.
_JITTER = 0.04

# Batches within this ratio of each other cost about the same.
_SIMILAR_COST = 0.8


@dataclass(frozen=True)
class BatchByLengthStep(BatchStep):
    column: str
    budget: float
    max_size: int | None = None

    method = "batch_by_length"

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchByLength(parent, self.column, self.budget, self.max_size)


class BatchByLength(Regroup):
    """In every batch, longest x count <= budget.

    Samples are sorted by jittered length. The batch sizes allow for the worst jitter, so they
    depend on the lengths alone: membership varies by pass while the number of batches does not.
    """

    def __init__(self, parent: Order, column: str, budget: float, max_size: int | None) -> None:
        same_length = parent.traits.same_samples and not parent.traits.window
        super().__init__(parent, same_length=same_length, varies=True)
        self._column, self._budget, self._max_size = column, budget, max_size

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        lengths = self._lengths(pool.samples.ids)
        places = np.flatnonzero(~np.isnan(lengths))
        rng.shuffle(places)
        jittered = lengths[places] * rng.uniform(1, 1 + _JITTER, len(places))
        places = places[np.argsort(-jittered, kind="stable")]

        sizes = self._sizes(np.sort(lengths[places]))
        spare = len(places) - int(sizes[:-1].sum())
        leftovers = places[:0]
        if len(sizes) and spare < sizes[-1]:
            sizes[-1] = spare
            if not pool.last:
                # The last two batches can swap samples freely. Let the newest ones wait for the
                # next window, or else a very short sample would be carried for ever.
                places[-sizes[-2:].sum() :].sort()
                leftovers, sizes = places[-spare:], sizes[:-1]
        starts = np.cumsum(sizes) - sizes
        longest = np.maximum.reduceat(lengths[places[: sizes.sum()]], starts) if len(sizes) else 0
        order = _similar_costs_together(longest * sizes / self._budget, rng)
        return Partition(places, starts[order], sizes[order], leftovers)

    def _sizes(self, rising: Floats) -> Ints:
        """The capacity of each batch, from the longest samples down."""
        worst = rising[np.searchsorted(rising, rising * (1 + _JITTER), side="right") - 1][::-1]
        most = self._max_size or len(rising)
        sizes, start = [], 0
        while start < len(worst):
            longest = float(worst[start])
            sizes.append(most if longest * most <= self._budget else int(self._budget // longest))
            start += sizes[-1]
        return np.array(sizes, np.int64)

    def _lengths(self, ids: Ints) -> Floats:
        """The samples' lengths; NaN for those that were reported and are left out."""
        lengths = lengths_of(self.metadata, self._column, ids, "batch_by_length")
        if (over := lengths > self._budget).any():
            problem = f"it is longer than the whole budget of {self._budget:g}"
            fix = f"raise the budget to {lengths[over].max():g}, {LEAVE_OUT}"
            self.metadata.reject(ids[over], self._column, problem, fix)
        return np.where(over, np.nan, lengths)


def _similar_costs_together(costs: Floats, rng: np.random.RandomState) -> Ints:
    """A random order in which the batches that ranks take at one step cost about the same."""
    order = rng.permutation(len(costs))
    classes = np.searchsorted(-(_SIMILAR_COST ** np.arange(1, 32)), -costs[order])
    order = order[np.argsort(classes, kind="stable")]
    whole = len(order) - len(order) % SIMILAR_BATCHES
    rows = order[:whole].reshape(-1, SIMILAR_BATCHES)
    return np.concatenate([rows[rng.permutation(len(rows))].ravel(), order[whole:]])
