"""Where the samples that fill no batch wait for a later window."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from wdsray.common.arrays import Ints, ranges
from wdsray.plan.selection import NOTHING, Selection

# Up to so many windows' worth of leftovers are quicker to pool again than to look up.
_FEW_WINDOWS = 2

_GROUP, _ARRIVAL, _ID, _NEIGHBOURS = 0, 1, 2, slice(3, 5)
_GONE = -1
_EMPTY = np.empty((5, 0), np.int64)


class Carry:
    """For steps that leave few samples over: all of them join the next pool."""

    def __init__(self) -> None:
        self._waiting = NOTHING

    def release(self, fresh: Selection, last: bool) -> Selection:
        """Give up the samples that are to be pooled with a window's `fresh` ones."""
        return self._waiting

    def hold(self, leftovers: Selection, places: Ints) -> None:
        """Keep what that pool left over, which lay at these `places` in it."""
        self._waiting = leftovers

    def waiting(self) -> Selection:
        """All that it holds, oldest first."""
        return self._waiting


class GroupCarry(Carry):
    """For leftovers that may pile up. Once they do, a group is released only when it is full.

    From then on, the samples are kept in a few tables sorted by group, each at most half as long
    as the one before, so that adding and finding samples both stay cheap. A table has one column
    for each sample, which holds its group, its number in order of arrival, its id and neighbours.

    Args:
        groups: Gives a hash of each id's group. A collision only releases samples early.
        size: How many samples fill a piece.
    """

    def __init__(self, groups: Callable[[Ints], Ints], size: int) -> None:
        super().__init__()
        self._groups, self._size = groups, size
        self._tables: list[Ints] = []
        self._pool = _EMPTY
        self._full = NOTHING.ids  # Groups that were held although they fill a piece.
        self._arrived, self._hinted = 0, False

    def release(self, fresh: Selection, last: bool) -> Selection:
        if last or (not self._arrived and len(self._waiting.ids) <= _FEW_WINDOWS * len(fresh.ids)):
            waiting, self._tables, self._arrived = self.waiting(), [], 0
            return waiting
        if not self._arrived:
            self._store(self._table(self._waiting))
        arriving = self._table(fresh)
        groups, counts = np.unique(np.append(arriving[_GROUP], self._full), return_counts=True)
        found = [_find(table, groups) for table in self._tables]
        counts += sum(np.bincount(owners, minlength=len(groups)) for _, owners in found)
        parts = []
        for table, (places, owners) in zip(self._tables, found, strict=True):
            wanted = places[counts[owners] >= self._size]
            parts.append(table[:, wanted])
            table[_ARRIVAL, wanted] = _GONE
        released = _by_arrival(parts)
        self._pool = np.hstack([released, arriving])
        return self._selection(released)

    def hold(self, leftovers: Selection, places: Ints) -> None:
        if self._arrived:
            self._store(self._pool[:, places])
        else:
            self._waiting = leftovers

    def waiting(self) -> Selection:
        return self._selection(_by_arrival(self._tables)) if self._arrived else self._waiting

    def _table(self, samples: Selection) -> Ints:
        ids, first = samples.ids, self._arrived
        self._arrived, self._hinted = (
            first + len(ids),
            self._hinted or samples.neighbours is not None,
        )
        neighbours = [ids, ids] if samples.neighbours is None else samples.neighbours.T
        return np.stack([self._groups(ids), first + np.arange(len(ids)), ids, *neighbours])

    def _store(self, table: Ints) -> None:
        groups, counts = np.unique(table[_GROUP], return_counts=True)
        self._full = groups[counts >= self._size]
        while self._tables and self._tables[-1].shape[1] <= 2 * table.shape[1]:
            table = _present([self._tables.pop(), table])
        if table.size:
            self._tables.append(table.take(np.argsort(table[_GROUP], kind="stable"), axis=1))

    def _selection(self, table: Ints) -> Selection:
        return Selection(table[_ID].copy(), table[_NEIGHBOURS].T.copy() if self._hinted else None)


def _find(table: Ints, groups: Ints) -> tuple[Ints, Ints]:
    """The places of the groups' samples in a table, and for each its group's place in `groups`."""
    starts = np.searchsorted(table[_GROUP], groups)
    sizes = np.searchsorted(table[_GROUP], groups, side="right") - starts
    places, owners = ranges(starts, sizes), np.repeat(np.arange(len(groups)), sizes)
    present = table[_ARRIVAL, places] != _GONE
    return places[present], owners[present]


def _present(tables: list[Ints]) -> Ints:
    return np.hstack([_EMPTY, *(table[:, table[_ARRIVAL] != _GONE] for table in tables)])


def _by_arrival(tables: list[Ints]) -> Ints:
    table = _present(tables)
    return table[:, np.argsort(table[_ARRIVAL])]
