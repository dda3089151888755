"""Works out what a run has delivered, by planning again what it has followed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.arrays import Ints, Mask, by_label
from wdsray.pipeline.planner import probe
from wdsray.plan.order import CannotAdapt, Cursor, DerivedOrder, Order
from wdsray.plan.remainder import Remainder, Remaining
from wdsray.plan.selection import NOTHING, ROW_BITS, ROW_MASK, Selection
from wdsray.plan.tree import Plan, Start
from wdsray.resume.outline import Current, KeptSamples, Outline
from wdsray.resume.pass_state import NOT_BEGUN, PassState, PassStates

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@dataclass(frozen=True)
class Phase:
    """A stretch of a run under one plan.

    Attributes:
        outline: The plan.
        start: Where the run took it up.
        epoch: The loader's epoch when the run left it.
        batch: The batches that the plan had given in that epoch.
        probe: The digest of that epoch's first batches. It is dropped if it could not be checked,
            since checking it later might need phases that have been forgotten.
    """

    outline: Outline
    start: Start
    epoch: int
    batch: int
    probe: str


class Replay:
    """One phase, planned again.

    Args:
        phase: The phase.
        current: Today's pipeline, for the columns.
        earlier: Gives the passes as the phase before left them. It is called only if they matter.

    Attributes:
        phase: The phase, as it is to be kept.
        progress: Where the plan stood when the run left it.
        states: By the name of the read, also for those that had been dropped before this phase.
    """

    def __init__(self, phase: Phase, current: Current, earlier: Callable[[], PassStates]) -> None:
        outline, start, shards = phase.outline, phase.start, phase.outline.shards_by_read()
        self._metadata = _PastMetadata(outline, current)
        opening = partial(state_at_start, start, earlier)
        self._plan = Plan(
            outline.tree(current.steps),
            self._metadata,
            start,
            lambda name: opening(name).remaining(name, shards[name]),
            outline.sizes_by_source(),
        )
        self.phase = phase if self._metadata.complete else replace(phase, probe="")
        if self.phase.probe:
            self.check(phase.epoch, phase.probe)
        self.progress = self._plan.progress(phase.epoch - start.epoch, phase.batch)
        self.states = {name: opening(name) for name in start.left if name not in shards}
        for name, cursor in self.progress.cursors.items():
            begun_before = isinstance(cursor.order, Remainder) and not cursor.epoch
            state = opening(name) if begun_before else NOT_BEGUN
            remaining = _after(cursor, state.remaining(name, shards[name]))
            self.states[name] = state.updated(shards[name], remaining)

    @property
    def can_be_wrong(self) -> bool:
        """Whether it has relied on columns or on a sampler, and `check` can tell if they differ."""
        return self._metadata.consulted and self._metadata.complete

    def check(self, epoch: int, expected: str) -> None:
        """Raise CannotAdapt unless an epoch of the loader's begins with the batches that it did."""
        order = _WithOldIds(self._plan.order, self._metadata)
        if probe(order, epoch - self.phase.start.epoch) != expected:
            raise CannotAdapt(
                "its own batches no longer come out as they did, so a column or a where() "
                "function has changed"
            )


def state_at_start(start: Start, earlier: Callable[[], PassStates], name: str) -> PassState:
    """A read's pass at the start of a phase."""
    return earlier()[start.renamed.get(name, name)] if name in start.left else NOT_BEGUN


def states_after(phases: Sequence[Phase], current: Current) -> PassStates:
    states: PassStates = {}
    for phase in phases:
        states = Replay(phase, current, dict(states).copy).states
    return states


def _after(cursor: Cursor, before: Remaining) -> Remaining:
    """What remains of a read's pass at a cursor, given what did at the start of that epoch."""
    given = cursor.order.at(cursor.epoch, np.arange(cursor.count)) if cursor.count else NOTHING
    drawn, held = given.ids & ROW_MASK, cursor.held.ids & ROW_MASK
    counts = before.counts.copy()
    np.subtract.at(counts, drawn, 1)
    np.add.at(counts, held, 1)
    cuts = {place: n for place, n in before.cuts.items() if place not in drawn}
    starts = cursor.held.mark("start")
    cuts.update(zip(held[starts > 0].tolist(), starts[starts > 0].tolist(), strict=True))
    return Remaining(counts, cuts)


class _PastRead:
    """Finds the samples of an earlier read among today's."""

    def __init__(self, name: str, read: Outline, now: KeptSamples | None) -> None:
        self._name, self._now, shards = name, now, read.shards
        self._shards, self._unchecked = shards, dict(read.checksums)
        self.starts = np.cumsum([0, *(shard.kept for shard in shards)])
        self.counted = any(shard.counted for shard in shards)
        places, rows = (now.first_places, now.row_spans) if now else ({}, {})
        self._first_places = np.array([places.get(shard, -1) for shard in shards], np.int64)
        self.complete = bool((self._first_places >= 0).all())
        spans = [rows.get(shard, range(0)) for shard in shards]
        starts_then = np.cumsum([read.first_row, *map(len, spans)])[:-1]
        self._moves = starts_then - [span.start for span in spans]

    def _shard_of(self, places: Ints) -> Ints:
        return np.searchsorted(self.starts, places, side="right") - 1

    def ids_now(self, places: Ints) -> Ints:
        shards = self._shard_of(places)
        if self._now is None or (self._first_places[shards] < 0).any():
            raise CannotAdapt(
                f"the earlier batches were made by looking at a column, and source {self._name!r} "
                "has since lost samples whose values are needed to make them again",
                "keep those shards and filters for now. To end a source, give it the weight 0",
            )
        places_now = places - self.starts[shards] + self._first_places[shards]
        return self._now.order.at(0, places_now).ids

    def check(self, column: str) -> None:
        """Raise CannotAdapt if the column has other values in a shard that is still there."""
        if self._now is None or column not in self._unchecked:
            return
        now = dict(zip(self._now.shards, self._now.checksums(column), strict=True))
        then = zip(self._shards, self._unchecked[column], strict=True)
        if any(now.get(shard, checksum) != checksum for shard, checksum in then):
            raise CannotAdapt(
                f"the earlier batches were made from the column {column!r}, which has changed",
                "leave it as it was until the pass is through",
            )
        del self._unchecked[column]

    def rows_then(self, places: Ints) -> Ints:
        """The rows that the samples had. Only a read that is `complete` can tell."""
        return (self.ids_now(places) & ROW_MASK) + self._moves[self._shard_of(places)]


class _PastMetadata:
    """The `Metadata` of an outline. Its ids number only the samples that the filters kept.

    Most steps ask only how many samples there are, and so can be replayed without the shards.

    Attributes:
        complete: Whether all of its samples are still there.
        consulted: Whether a step has asked for more than their number.
    """

    def __init__(self, outline: Outline, current: Current) -> None:
        self._metadata = current.metadata
        self._reads = [
            _PastRead(name, read, current.read_with(name, read.shards))
            for name, read in outline.reads().items()
        ]
        self.complete, self.consulted = all(read.complete for read in self._reads), False

    def _each(self, ids: Ints, find: Callable[[_PastRead, Ints], Ints]) -> Ints:
        found = np.empty_like(ids)
        for leaf, where in by_label(ids >> ROW_BITS):
            found[where] = find(self._reads[leaf], ids[where] & ROW_MASK)
        return found

    def _ids_now(self, ids: Ints, columns: Sequence[str] = ()) -> Ints:
        leaves = np.flatnonzero(np.bincount(ids >> ROW_BITS)).tolist()
        for leaf, column in product(leaves, columns):
            self._reads[leaf].check(column)
        self.consulted = True
        return self._each(ids, _PastRead.ids_now)

    def ids_then(self, ids: Ints) -> Ints:
        """The ids that the samples had in the pipeline that is outlined."""
        return ids & ~ROW_MASK | self._each(ids, _PastRead.rows_then)

    def count(self, leaf: int) -> int:
        return int(self._reads[leaf].starts[-1])

    def shard_counts(self, leaf: int) -> Ints | None:
        read = self._reads[leaf]
        return np.diff(read.starts) if read.counted else None

    def values(self, column: str, ids: Ints) -> pa.Array:
        return self._metadata.values(column, self._ids_now(ids, [column]))

    def unreadable(self, column: str, ids: Ints) -> Mask:
        return self._metadata.unreadable(column, self._ids_now(ids))

    def frame(self, columns: Sequence[str], ids: Ints) -> pd.DataFrame:
        return self._metadata.frame(columns, self._ids_now(ids, columns))

    def reject(self, ids: Ints, column: str, problem: str, fix: str) -> None:
        """They were reported when the run met them."""

    def isolated(self, function: Callable[[], Any]) -> Any:
        self.consulted = True
        return self._metadata.isolated(function)


class _WithOldIds(DerivedOrder):
    """A replayed order with the ids that its own pipeline gave."""

    def __init__(self, parent: Order, metadata: _PastMetadata) -> None:
        super().__init__(parent)
        self._ids_then = metadata.ids_then

    def at(self, epoch: int, positions: Ints) -> Selection:
        selection = self.parent.at(epoch, positions)
        return replace(selection, ids=self._ids_then(selection.ids))
