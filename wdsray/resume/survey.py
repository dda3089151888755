"""The opened pipeline as an outline, and the samples that each of its reads offers."""

from __future__ import annotations

import zlib
from collections import Counter
from itertools import pairwise, takewhile

import numpy as np

from wdsray.columns.indexed import IndexedMetadata
from wdsray.common.arrays import Ints
from wdsray.pipeline.epochs import TakeStep
from wdsray.pipeline.map_batches import MapBatchesStep
from wdsray.pipeline.mixture import Mixture, WeighStep
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.order import UNMIXED, Order, Stored
from wdsray.plan.selection import ROW_MASK
from wdsray.plan.step import FilterStep, PlanStep
from wdsray.resume.outline import Outline, ShardOutline, below


class Supply:
    """The samples of one read that its leading filters keep. A place numbers them from 0.

    Attributes:
        order: They, in stored order.
        filters: The text of each.
        shards: What each shard gives.
        first_row: The row of the first shard's first sample.
        first_places: For each of those, the place of its first sample.
        row_spans: For each of those, its rows, kept or not.
    """

    def __init__(self, metadata: IndexedMetadata, leaf: int, filters: list[PlanStep]) -> None:
        self.order: Order = Stored(metadata, leaf, 0)
        self.filters = [step.text for step in filters]
        for step in filters:
            self.order = step.order(self.order, ())
        self._rows = self.order.whole(0).ids & ROW_MASK if filters else None
        source = metadata.leaves[leaf]
        starts = source.shard_starts
        self.first_row = int(starts[0])
        spans = zip(pairwise(starts.tolist()), pairwise(self.places(starts).tolist()), strict=True)
        self.shards: list[ShardOutline] = []
        self.first_places: dict[ShardOutline, int] = {}
        self.row_spans: dict[ShardOutline, range] = {}
        copies = Counter[str]()
        for digest, (rows, places) in zip(source.catalog.summary.digests, spans, strict=True):
            if span := range(*rows):
                shard = self._outline(digest + "+" * copies[digest], span, range(*places))
                self.shards.append(shard)
                self.first_places[shard], self.row_spans[shard] = places[0], span
                copies[digest] += 1

    def _outline(self, digest: str, rows: range, places: range) -> ShardOutline:
        if self._rows is None or len(places) == len(rows):
            return ShardOutline(digest, len(places), 0)
        kept = self._rows[places.start : places.stop] - rows.start
        return ShardOutline(digest, len(places), zlib.crc32(kept.astype("<i8").tobytes()) >> 16)

    def places(self, rows: Ints) -> Ints:
        return rows if self._rows is None else np.searchsorted(self._rows, rows)


class Survey:
    """What a state says of the pipeline that saved it.

    Attributes:
        plain: The order of a run that has never changed.
        lines: Every step, for reports.
        supplies: By the name of the read.
    """

    def __init__(self, pipeline: Pipeline, metadata: IndexedMetadata, plain: Order) -> None:
        self.metadata, self.plain, self.lines = metadata, plain, pipeline.describe()
        self.supplies: dict[str, Supply] = {}
        self.outline = self._outline(pipeline, "")

    def _outline(self, pipeline: Pipeline, path: str) -> Outline:
        steps = [s for s in pipeline.steps if not isinstance(s, MapBatchesStep | WeighStep)]
        if not isinstance(root := pipeline.root, Mixture):
            filters = list(takewhile(lambda step: isinstance(step, FilterStep | TakeStep), steps))
            supply = Supply(self.metadata, len(self.supplies), filters)
            self.supplies[path or UNMIXED] = supply
            texts = [step.text for step in steps[len(filters) :]]
            return Outline(texts, supply.shards, supply.first_row)
        sources = {n: self._outline(source, below(path, n)) for n, source in root.sources.items()}
        orders = {source.name: source.order for source in self.plain.sources}
        sizes = {
            name: root.size_of(name, orders[below(path, name)])
            for number, name in enumerate(sources)
            if root.weigh_by and root.shares.used(number)
        }
        return Outline([step.text for step in steps], mix=root.text, sources=sources, sizes=sizes)

    def supply_for(self, name: str, shards: list[ShardOutline]) -> Supply | None:
        """The read that holds some of an earlier read's shards: its namesake, if that does."""
        known = {shard for shard in shards if shard.kept}
        names = sorted(self.supplies, key=lambda other: other != name)
        holding = (n for n in names if not known.isdisjoint(self.supplies[n].shards))
        return self.supplies.get(next(holding, name))
