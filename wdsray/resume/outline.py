"""A plan in plain values: enough to make it again without its pipeline, or its shards."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from wdsray.columns.indexed import IndexedSource
from wdsray.common import arrow
from wdsray.common.arrays import Ints
from wdsray.common.field_names import PLACE
from wdsray.index.counted import COUNTED
from wdsray.pipeline.planner import Planner
from wdsray.plan.mix import MixStep
from wdsray.plan.order import ENDLESS, UNMIXED, CannotAdapt, DerivedOrder, Order, positions_of
from wdsray.plan.remainder import places_in
from wdsray.plan.selection import ROW_MASK, Selection
from wdsray.plan.step import BatchStep, PlanStep, Record, from_record, type_of
from wdsray.plan.tree import Tree, full_name
from wdsray.plan.window import WindowStep


class ShardOutline(NamedTuple):
    """What a source takes from one shard.

    Attributes:
        digest: Of the shard's contents. A second copy in the same source has a suffix.
        kept: How many samples the filters keep.
        check: A checksum of which they are, or 0 for all.
    """

    digest: str
    kept: int
    check: int

    @property
    def counted(self) -> bool:
        """Whether it is known by its name and count, because it was not indexed beforehand."""
        return self.digest.startswith(COUNTED)


@dataclass(frozen=True)
class Outline:
    """A `Tree` as JSON, with a summary of each read's samples in place of its filters.

    Attributes:
        steps: Those after the filters.
        shards: Of a read.
        first_row: Of a read. Pieces of samples are numbered after the samples.
        mix: Of a mix.
        sources: Of a mix.
        sizes: What an item of each source counts for, under `weigh_by`.
        checksums: Of a read. For each column that batches are made from, one for each shard.
    """

    steps: list[Record]
    shards: list[ShardOutline] = field(default_factory=list)
    first_row: int = 0
    mix: Record | None = None
    sources: dict[str, Outline] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, list[int]] = field(default_factory=dict, compare=False)

    def reads(self, path: str = "") -> dict[str, Outline]:
        """The reads by name, in the order that numbers them."""
        if not self.mix:
            return {path or UNMIXED: self}
        inner = (source.reads(full_name(path, name)) for name, source in self.sources.items())
        return {name: read for reads in inner for name, read in reads.items()}

    def shards_by_read(self) -> dict[str, list[ShardOutline]]:
        return {name: read.shards for name, read in self.reads().items()}

    def has_values_of(self, same: Outline) -> bool:
        """Whether an equal outline has the same column values too, as far as both tell."""
        pairs = zip(self.reads().values(), same.reads().values(), strict=True)
        return all(
            ours.checksums[column] == theirs.checksums[column]
            for ours, theirs in pairs
            for column in ours.checksums.keys() & theirs.checksums.keys()
        )

    def sizes_by_source(self, path: str = "") -> dict[str, float]:
        """The `sizes` of all its mixes, by full name."""
        sizes = {full_name(path, name): size for name, size in self.sizes.items()}
        for name, source in self.sources.items():
            sizes |= source.sizes_by_source(full_name(path, name))
        return sizes

    def tree(self, current: Sequence[PlanStep]) -> Tree:
        """A step whose record lacks a function or the like is taken from the `current` ones."""
        sources = {name: source.tree(current) for name, source in self.sources.items()}
        steps = tuple(_restored(record, current) for record in self.steps)
        return Tree(steps, MixStep.from_record(self.mix) if self.mix else None, sources)

    def to_json(self) -> dict[str, Any]:
        sources = {name: source.to_json() for name, source in self.sources.items()}
        shards = list(zip(*self.shards, strict=True))  # By column, which compresses better.
        return vars(self) | {"shards": shards, "sources": sources}

    @classmethod
    def from_json(cls, parts: dict[str, Any]) -> Outline:
        sources = {name: cls.from_json(source) for name, source in parts["sources"].items()}
        shards = [ShardOutline(*shard) for shard in zip(*parts["shards"], strict=True)]
        return replace(cls(**parts), shards=shards, sources=sources)


def _restored(record: Record, current: Sequence[PlanStep]) -> PlanStep:
    kind = type_of(record)
    # A filter may have cut samples into pieces, and an outline cannot number those.
    if kind is None or (kind.fixed_subset and not kind.adapts_midway):
        return _LostStep(record)
    alike = (step for step in current if type(step) is kind and step.record() == record)
    return from_record(record) or next(alike, _LostStep(record))


class _LostStep(PlanStep):
    """Stands in for a saved step that cannot be made again. It can only be at an epoch's start."""

    def __init__(self, record: Record) -> None:
        vars(self)["method"] = record["step"]
        self._batches = issubclass(type_of(record) or PlanStep, BatchStep)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return _LostOrder(parent, self.method, self._batches or parent.traits.batched)


class _LostOrder(DerivedOrder):
    def __init__(self, parent: Order, method: str, batched: bool) -> None:
        super().__init__(
            parent, batched=batched, varies=True, same_samples=False, same_length=False
        )
        self._error = CannotAdapt(f"what {method}() gave cannot be worked out again")

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        raise self._error

    def at(self, epoch: int, positions: Ints) -> Selection:
        raise self._error


class KeptSamples:
    """The samples of one read that its filters keep. A place numbers them from 0.

    Attributes:
        order: Those samples, in stored order.
        first_row: The row of the first shard's first sample.
        shards: What each shard gives.
        first_places: For each of those, the place of its first sample.
        row_spans: For each of those, its rows, kept or not.
    """

    def __init__(self, order: Order, source: IndexedSource) -> None:
        self.order, starts = order, source.shard_starts
        self.first_row, self._source = int(starts[0]), source
        self.shards: list[ShardOutline] = []
        self.first_places: dict[ShardOutline, int] = {}
        self.row_spans: dict[ShardOutline, range] = {}
        row_spans, place_spans = (
            [range(*span) for span in pairwise(bounds.tolist())]
            for bounds in (starts, places_in(order)(starts))
        )
        copies, digests = Counter[str](), source.catalog.summary.digests
        for digest, rows, places in zip(digests, row_spans, place_spans, strict=True):
            if rows:
                name = digest + "+" * copies[digest]
                shard = ShardOutline(name, len(places), self._checksum(rows, places))
                self.shards.append(shard)
                self.first_places[shard], self.row_spans[shard] = places.start, rows
                copies[digest] += 1

    def _checksum(self, rows: range, places: range) -> int:
        if len(places) == len(rows):
            return 0
        kept = (self.order.at(0, positions_of(places)).ids & ROW_MASK) - rows.start
        return zlib.crc32(kept.astype("<i8").tobytes()) >> 16

    def pinned_columns(self, steps: Sequence[PlanStep]) -> list[str]:
        """Those that the steps make batches from. After a window, stored ones are too long."""
        source, windowed = self._source, any(isinstance(step, WindowStep) for step in steps)
        columns = (c for s in steps if s.changes_order and not s.fixed_subset for c in s.reads)
        return [c for c in columns if c not in PLACE and (source.is_added(c) or not windowed)]

    def checksums(self, column: str) -> list[int]:
        """Of the column's values, for each shard."""
        source, sums = self._source, []
        rows = (self.order.whole(0).ids & ROW_MASK) - source.rows.first
        values = arrow.decoded(source.rows.column(source.stored_name(column)).values(rows))
        for shard, first in self.first_places.items():
            sums.append(int(arrow.digest([values[first : first + shard.kept]])[:4], 16))
        return sums


class Current:
    """The pipeline that is open now, with what a state needs to know of it.

    Attributes:
        reads: By name.
        outline: Of its plan.
    """

    def __init__(self, planner: Planner) -> None:
        self.plan, self.metadata = planner.plan, planner.metadata
        steps = [branch.steps for branch in planner.pipeline.branches()]
        self.steps = [step for own in steps for step in own]
        self._steps_of = dict(zip(self.plan.reads, steps, strict=True))
        reads = zip(self.plan.reads.items(), self.metadata.leaves, strict=True)
        self.reads = {name: KeptSamples(read.kept, leaf) for (name, read), leaf in reads}
        self.outline = self._outline(self.plan.tree, "")

    def _outline(self, tree: Tree, path: str) -> Outline:
        steps = [step.record() for step in tree.steps[len(tree.filters) :]]
        if not tree.mix:
            read = self.reads[path or UNMIXED]
            columns = read.pinned_columns(self._steps_of[path or UNMIXED])
            checksums = {column: read.checksums(column) for column in columns}
            return Outline(steps, read.shards, read.first_row, checksums=checksums)
        sources = {n: self._outline(s, full_name(path, n)) for n, s in tree.sources.items()}
        sizes = {
            name: float(self.plan.mixes[path].sizes[number])
            for number, name in enumerate(sources)
            if tree.mix.weigh_by and tree.mix.shares.used(number)
        }
        return Outline(steps, mix=tree.mix.record(), sources=sources, sizes=sizes)

    def read_with(self, name: str, shards: list[ShardOutline]) -> KeptSamples | None:
        """The read that holds some of an earlier read's shards: its namesake, if that does."""
        known = {shard for shard in shards if shard.kept}
        names = sorted(self.reads, key=lambda other: other != name)
        holding = (n for n in names if not known.isdisjoint(self.reads[n].shards))
        return self.reads.get(next(holding, name))
