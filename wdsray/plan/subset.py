"""The orders of filters: they leave samples out, or give pieces in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Floats, Ints, Mask, ranges
from wdsray.plan.order import ENDLESS, UNMIXED, DerivedOrder, Metadata, MixSource, Order, Stored
from wdsray.plan.selection import ROW_MASK, Selection
from wdsray.plan.step import PlanStep

Filters = tuple[PlanStep, ...]  # The steps that decide which samples of a read any pass can give.


def kept_by(filters: Sequence[Filters], metadata: Metadata, first_leaf: int = 0) -> Ints:
    """The ids that some consecutive reads keep, each by its own filters, in rising order."""
    parts = []
    for leaf, steps in enumerate(filters, first_leaf):
        order: Order = Stored(metadata, leaf, 0)
        for step in steps:
            order = step.order(order, ())
        parts.append(order.whole(0).ids)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Subset(DerivedOrder):
    """The samples that `keep` chooses, in the parent's order."""

    def __init__(self, parent: Order, keep: Callable[[Metadata, Ints], Mask]) -> None:
        super().__init__(parent, same_length=parent.traits.same_samples)
        if not parent.mixed:
            self.sources = (MixSource(UNMIXED, self.leaves, self),)
        self._keep = keep
        self._choice = lru_cache(2)(self._choose)

    def _choose(self, epoch: int) -> Ints:
        ids = self.parent.whole(epoch).ids
        return np.flatnonzero(self._keep(self.metadata, ids)) if len(ids) else ids

    def kept(self, epoch: int) -> Ints:
        """The parent's positions that stay."""
        return self._choice(epoch if self.traits.varies else 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self.kept(epoch))

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.parent.at(epoch, self.kept(epoch)[positions])

    def passes(self, epoch: int, counts: Ints) -> Floats:
        kept = self.kept(epoch)
        if not self.mixed:
            return (epoch + counts / max(len(kept), 1))[:, None]
        return self.parent.passes(epoch, np.append(0, kept + 1)[counts])


def piece_columns(name: str) -> tuple[str, str]:
    """The hidden columns of an expansion: the row of a sample's first piece, and their number."""
    return f"__first_{name}__", f"__count_{name}__"


class Expand(DerivedOrder):
    """Each sample's pieces in its place, one after another."""

    def __init__(self, parent: Order, name: str) -> None:
        super().__init__(parent, same_length=parent.traits.same_samples)
        if not parent.mixed:
            self.sources = (MixSource(UNMIXED, self.leaves, self),)
        self._columns = piece_columns(name)
        self._expansion = lru_cache(2)(self._expand)

    def _expand(self, epoch: int) -> tuple[Ints, Ints]:
        """The pieces' ids, and where among them each of the parent's samples ends."""
        ids = self.parent.whole(epoch).ids
        if not len(ids):
            return ids, ids
        first, count = (self.metadata.values(column, ids).to_numpy() for column in self._columns)
        return ranges(ids & ~ROW_MASK | first, count), np.cumsum(count)

    def _pieces(self, epoch: int) -> tuple[Ints, Ints]:
        return self._expansion(epoch if self.traits.varies else 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self._pieces(epoch)[0])

    def at(self, epoch: int, positions: Ints) -> Selection:
        return Selection(self._pieces(epoch)[0][positions])

    def passes(self, epoch: int, counts: Ints) -> Floats:
        ids, ends = self._pieces(epoch)
        if not self.mixed:
            return (epoch + counts / max(len(ids), 1))[:, None]
        return self.parent.passes(epoch, np.searchsorted(ends, counts, side="right"))
