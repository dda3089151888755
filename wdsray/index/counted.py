"""The catalog of shards whose counts are known, which indexes each when its turn comes.

Rows are numbered by the counts alone, so the plan is the same whatever has been indexed. A sample
that is withheld, or hidden by damage, keeps a row at the end of its shard, with no members.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice, takewhile
from typing import Protocol

import numpy as np
import pyarrow as pa
from braceexpand import braceexpand

from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask, by_label, inverse
from wdsray.common.caching import cached_property
from wdsray.common.concurrency import concurrently
from wdsray.common.hashing import digest
from wdsray.errors import DataError, ShardError, WdsrayError
from wdsray.index.catalog import Catalog, byte_spans, warn_of_zeros, with_spans
from wdsray.index.counts import check_count, counts_of
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import kept_index
from wdsray.index.shard_index import SCHEMA, ShardIndex
from wdsray.index.shardset import ShardSet
from wdsray.index.summary import Summary
from wdsray.storage import urls
from wdsray.storage.store import Shard

COUNTED = "#"  # Begins the digest of a shard that a state knows only by its name and count.
_MOST_NAMES = 10_000_000
_OPEN_INDEXES = 2048
_SHORT = 0.9  # Of the first shard's size.
_STORED_AHEAD = 3  # In stored order, so many shards are scanned before their turn.
_FEWEST_JUDGED = 20  # The failure budget applies to at least this many shards, or to all.


class Scanner(Protocol):
    """Indexes single shards, wherever that is best done."""

    def index(self, shard: Shard) -> ShardIndex | ShardError:
        """The shard's index, now."""

    def start(self, shards: Sequence[Shard]) -> None:
        """Begin to index these in the background, if there is one."""

    def done(self, shards: Sequence[Shard]) -> list[bool]:
        """For each, whether another node has its index ready."""

    def held(self, shards: Sequence[Shard]) -> list[bool]:
        """For each, whether readers must ask the node that scanned it, which has all its bytes."""


class CountedCatalog(Catalog):
    """Its `summary` has counts, and digests of the shards' names. Fields are not known.

    Args:
        shardset: The shards, with their `counts`.
        scanner: Builds the indexes that are missing.
        report: Called with each problem in a shard, at its turn.
        judge: Called with how many shards were lost, and out of how many.
        index_all: Opens the ordinary catalog, for a caller who asks for keys or columns.
    """

    counted = True

    def __init__(
        self,
        shardset: ShardSet,
        scanner: Scanner,
        report: Callable[[DataError], None],
        judge: Callable[[int, int], None],
        index_all: Callable[[], Catalog],
    ) -> None:
        assert shardset.counts is not None
        self._storage, self._folder = shardset.storage, IndexFolder(shardset)
        self._report, self._judge, self._index_all = report, judge, index_all
        self._scanner, self._rule, self.named = scanner, shardset.rule, _named(shardset)
        counts = counts_of(shardset.counts, [shard.url for shard in self.named], self._storage)
        self.summary, self.starts = _summary(self.named, counts), np.cumsum([0, *counts])
        self._failed: dict[int, ShardError] = {}
        self._started: set[int] = set()  # The shards that a scan has been asked for.
        self._lost: set[int] = set()  # Those that have given no sample.
        self._whole: dict[int, int] = {}  # The whole samples in each shard that has had its turn.
        self._index = lru_cache(_OPEN_INDEXES)(self._open)
        # A shard that is said to be empty gets no turn. One number for all is most often wrong for
        # a short last shard, whose turn may be hours away.
        doubted = [number for number, count in enumerate(counts) if not count]
        if isinstance(shardset.counts, int) and self.named[-1].size < _SHORT * self.named[0].size:
            doubted.append(len(counts) - 1)
        self._take_up(doubted)

    @cached_property
    def shards(self) -> list[Shard]:
        """With their sizes and versions, which takes a request for each that is only a URL."""
        concurrently(self._look_up, [n for n, shard in enumerate(self.named) if not shard.stamp])
        return self.named

    @cached_property
    def indexed(self) -> Catalog:
        """The ordinary catalog of the same shards. Its rows leave out the samples that are lost."""
        return self._index_all()

    def locate(self, rows: Ints, neighbours: Ints | None) -> pa.RecordBatch:
        groups = list(by_label(self.shard_of(rows)))
        numbers = [number for number, _ in groups]
        self._take_up(numbers)
        parts, held = [], self._scanner.held([self.named[number] for number in numbers])
        for (number, places), is_held in zip(groups, held, strict=True):
            local, index = rows[places] - self.starts[number], self._rows(number)
            spans = np.zeros((2, len(local)), np.int64)
            if is_held:  # Readers ask the home of a span's first byte, which has the whole shard.
                spans[1] = self.named[number].size
            elif neighbours is not None and (whole := self._whole[number]):
                around = np.clip(neighbours[places] - self.starts[number], 0, whole - 1)
                spans[:] = byte_spans(index, *around.T)
            parts.append(with_spans(arrow.take(index, local), *spans))
        found = pa.concat_batches(parts)
        if len(parts) > 1:
            found = arrow.take(found, inverse([places for _, places in groups]))
        return found.append_column("shard", arrow.from_numbers(self.shard_of(rows)))

    def expect(self, rows: Ints, upcoming: Ints) -> None:
        if len(upcoming):
            numbers = dict.fromkeys(self.shard_of(upcoming).tolist())
        else:
            after = int(self.shard_of(rows[-1:])[0]) + 1
            numbers = dict.fromkeys(range(after, min(after + _STORED_AHEAD, len(self.named))))
        self._scan_ahead(numbers)

    def pending(self, rows: Ints) -> Mask:
        if not self._whole:  # The first shards are not to share the network with later ones.
            return np.ones(len(rows), bool)
        of_rows = self.shard_of(rows)
        new = [number for number in dict.fromkeys(of_rows.tolist()) if number not in self._whole]
        self._scan_ahead(new)
        new = self._without_index(new)
        done = self._scanner.done([self.named[number] for number in new])
        return np.isin(of_rows, [n for n, is_done in zip(new, done, strict=True) if not is_done])

    def _scan_ahead(self, numbers: Iterable[int]) -> None:
        new = [number for number in numbers if number not in self._started]
        self._started.update(new)
        concurrently(self._look_up, new)
        self._scanner.start([self.named[number] for number in self._without_index(new)])

    def _without_index(self, numbers: Iterable[int]) -> list[int]:
        """Those of the shards that exist, and whose index is not on this node."""
        present = (number for number in numbers if number not in self._failed)
        return [number for number in present if not self._folder.has_index(self.named[number])]

    def _look_up(self, number: int) -> None:
        """Find out the size and version of a shard that has only been named."""
        if (shard := self.named[number]).stamp or number in self._failed:
            return
        try:
            [self.named[number]] = self._storage.list(shard.url)
        except WdsrayError:
            if self._storage.stat(shard.url):
                raise
            fix = "leave it out of the URLs, or pass on_error='warn' to go on without it"
            self._failed[number] = ShardError("does not exist", fix)

    def _open(self, number: int) -> ShardIndex | ShardError:
        self._look_up(number)
        if number in self._failed:
            return self._failed[number]
        shard = self.named[number]
        return kept_index(self._folder, shard) or self._scanner.index(shard)

    def _take_up(self, numbers: Sequence[int]) -> None:
        """Index those shards that have not had their turn, check them, and report on them."""
        new = [number for number in numbers if number not in self._whole]
        self._started.update(new)
        summaries = concurrently(lambda n: Summary.of([self._index(n)], all_channels=False), new)
        for number, own in zip(new, summaries, strict=True):
            shard, count = self.named[number], self.summary.counts[number]
            problems, [whole] = [error for _, error in own.errors()], own.counts
            check_count(shard.name, count, whole, problems)
            for problem in problems:
                self._report(problem.at(shard=shard.name))
            warn_of_zeros([(shard.name, zeros) for _, zeros in own.doubtful])
            if own.compressed:
                self.named[number] = replace(shard, compressed=True)
            if count and not whole:
                self._lost.add(number)
                fewest = min(len(self.named), _FEWEST_JUDGED)
                self._judge(len(self._lost), max(len(self._whole) + 1, fewest))
            self._whole[number] = whole

    def _rows(self, number: int) -> pa.RecordBatch:
        """The shard's index, with a row that has no members for each sample that is lost."""
        parts = []
        if whole := self._whole[number]:
            if isinstance(index := self._index(number), ShardError):
                raise index  # Its index was removed during the run, and cannot be built again.
            parts.append(index.rows)
        if lost := self.summary.counts[number] - whole:
            nothing = pa.record_batch([[""], [[]]], schema=SCHEMA)
            parts.append(arrow.take(nothing, np.zeros(lost, np.int64)))
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts)

    def values(self, column: str, rows: Ints) -> pa.Array:
        if column == "__url__":
            return super().values(column, rows)
        places, present = self._in_indexed(rows)
        found = self.indexed.values(column, places)
        return found.take(pa.array(np.cumsum(present) - 1, mask=~present))

    def unreadable(self, column: str, rows: Ints) -> Mask:
        places, present = self._in_indexed(rows)
        mask = ~present
        mask[present] = self.indexed.unreadable(column, places)
        return mask

    def new_errors(self, column: str, rows: Ints) -> list[DataError]:
        if column == "__url__":
            return []
        return self.indexed.new_errors(column, self._in_indexed(rows)[0])

    def store(self, columns: Sequence[str]) -> None:
        self.indexed.store(columns)

    def _in_indexed(self, rows: Ints) -> tuple[Ints, Mask]:
        """The rows there of the samples that are not lost, and which samples those are."""
        numbers, starts = self.shard_of(rows), self.indexed.starts
        places = rows - self.starts[numbers] + starts[numbers]
        present = places < starts[numbers + 1]
        return places[present], present


def _named(shardset: ShardSet) -> list[Shard]:
    """The shards. If the URLs spell out remote ones, only the first and the last are looked up."""
    storage, names = shardset.storage, []
    with suppress(ValueError):  # The listing says what is wrong with the braces.
        expanded = (name for url in shardset.urls for name in braceexpand(url, escape=False))
        names = list(islice(expanded, _MOST_NAMES))

    def is_remote_shard(url: str) -> bool:
        path = urls.split(url).path
        is_shard = urls.names_shard(path) and not urls.WILDCARD.search(path)
        return is_shard and not storage.is_local(url)

    if not (2 < len(names) < _MOST_NAMES and all(map(is_remote_shard, names))):
        return storage.list(shardset.urls)
    first, last = storage.list([names[0], names[-1]])
    return [first, *(Shard(name, 0, "") for name in names[1:-1]), last]


def _summary(shards: Sequence[Shard], counts: list[int]) -> Summary:
    """Names are taken below the shards' common folder, so that moving them changes no digest."""
    paths = [shard.name.split("/") for shard in shards]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    common = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names = ("/".join([*path[common:], str(n)]) for path, n in zip(paths, counts, strict=True))
    digests = [COUNTED + digest(name, 5) for name in names]
    return Summary(counts, digest=digest("".join(digests)), digests=digests)
