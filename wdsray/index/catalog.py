"""All samples of a set of shards as one table, of which only the rows in use are in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask, by_label, inverse
from wdsray.common.field_names import natural_order
from wdsray.errors import DataError, SampleError, WdsrayError, examples, printable, warn
from wdsray.index.counts import check_count, counts_of
from wdsray.index.index_files import Distribute, IndexFiles
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.grouping import WHOLE_STACKS


class Catalog:
    """Rows are numbered through the shards, in the order they were listed.

    Args:
        shardset: The shards.
        columns: Columns that will be asked for, to extract while the shards are being indexed.
        distribute: Runs the indexing, where the cache does not have it.
        report: Called with each problem in the index. It raises unless that may be skipped.
        keep_open: Whether index files stay mapped, which trades memory for time.

    Attributes:
        shards: As they were listed.
        named: The same, but a counted shard may be only a URL until its turn comes.
    """

    counted = False  # Whether its rows are numbered by `counts=`, and not by the index.

    def __init__(
        self,
        shardset: ShardSet,
        columns: Sequence[str],
        distribute: Distribute,
        report: Callable[[DataError], None],
        keep_open: bool,
    ) -> None:
        self.shards = self.named = shardset.storage.list(shardset.urls)
        self._files = IndexFiles(shardset, self.shards, distribute, keep_open)
        self.summary = self._files.prepare(columns)
        for number in self.summary.compressed:
            self.shards[number] = replace(self.shards[number], compressed=True)
        self.starts = np.cumsum([0, *self.summary.counts])
        self._loaded: dict[str, pa.Array] = {}
        self._bad: dict[str, dict[int, DataError]] = {}
        self._reported: set[int] = set()
        self._rule = shardset.rule
        self._labels = {label for labels in self.summary.channels.values() for label in labels}
        self._check_channels()
        self._check_counts(shardset)
        for number, error in chain(self.summary.errors(), self._lacking_channels()):
            report(error.at(shard=self.shards[number].name))
        warn_of_zeros([(self.shards[n].name, zeros) for n, zeros in self.summary.doubtful])
        if self.summary.ignored and not len(self) and not self.summary.problems:
            raise WdsrayError(
                f"{self.shards[0].name!r} and the rest hold {self.summary.ignored:,} files but no "
                "sample. Name each file KEY.FIELD, such as 0001.jpg, and keep them out of "
                "top folders named like __this__"
            )

    @property
    def channels(self) -> dict[str, list[str]]:
        """For each field with channels, their labels in the order that they are stacked."""
        found = self.summary.channels.items()
        return {name: self._rule.selected or sorted(own, key=natural_order) for name, own in found}

    def _check_counts(self, shardset: ShardSet) -> None:
        if shardset.counts is None:
            return
        counts = counts_of(shardset.counts, [shard.url for shard in self.shards], shardset.storage)
        problems, left_out = defaultdict(list), {number for number, *_ in self.summary.lacking}
        for number, error in self.summary.errors():
            problems[number].append(error)
        for number, (shard, count) in enumerate(zip(self.shards, counts, strict=True)):
            if number not in left_out:
                check_count(shard.name, count, self.summary.counts[number], problems[number])

    def _check_channels(self) -> None:
        if self.summary.pack_channels and self._rule.channels is None:
            pattern = f"'{self.summary.pack_channels}'"
            warn(
                "These shards were packed with a file for each channel, and each file is now a "
                f"sample. To stack them, pass channels=r{printable(pattern)} (--channels)"
            )
        if self._rule.channels is not None and len(self) and not self._labels:
            keys = examples(self.values("__key__", np.arange(min(len(self), 4))).to_pylist(), 3)
            raise WdsrayError(
                f"channels={self._rule.channels!r} matches the end of no key; the keys look like "
                f"{keys}.\nFix: make it cover all from the channel's mark to the key's end, as "
                r"r'-ch(\d+)sk1' does in 'r01c01-ch2sk1'"
            )
        unknown = [label for label in self._rule.selected if label not in self._labels]
        if unknown and self._labels:
            found = examples(sorted(self._labels, key=natural_order), 20)
            raise WdsrayError(
                f"select_channels= names {examples(unknown)}, which no sample has: "
                f"channels={self._rule.channels!r} finds {found}.\nFix: give the labels as the "
                "expression's group matches them, at the end of the keys"
            )

    def _lacking_channels(self) -> Iterator[tuple[int, DataError]]:
        """An error for each sample of a shard that lacks a channel which other shards have."""
        for number, field, labels in self.summary.lacking:
            other = self.shards[self.summary.channels[field][labels[0]]].name
            problem = f"lacks channel {examples(labels)}, which the samples of {other!r} have"
            for key in self._files.keys(number).to_pylist():
                yield number, SampleError(problem, WHOLE_STACKS, key=key, field=field)

    def store(self, columns: Sequence[str]) -> None:
        """Check all files, and raise unless each can be kept where later runs will look."""
        self._files.store([column for column in columns if column in self.summary.columns])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def values(self, column: str, rows: Ints) -> pa.Array:
        """The rows' values of `__key__`, `__url__` or a column that was prepared."""
        if column == "__url__":
            numbers, codes = np.unique(self.shard_of(rows), return_inverse=True)
            return pa.array([self.named[n].name for n in numbers], pa.string()).take(codes)
        if column not in self._loaded and len(rows) * 4 >= len(self):
            filled = np.flatnonzero(self.summary.counts).tolist()
            ready = self._files.ensure(filled, None if column == "__key__" else column)
            self._loaded[column] = arrow.concat([self._part(number, column) for number in ready])
        if column in self._loaded:
            return self._loaded[column].take(rows)

        def in_shard(number: int, local: Ints, _: object) -> pa.Array:
            if column == "__key__":
                return self._files.rows(number, local)["key"].take(local).cast(pa.large_string())
            return arrow.decoded(self._part(number, column).take(local))

        return self._gather(rows, None if column == "__key__" else column, in_shard, arrow.concat)

    def unreadable(self, column: str, rows: Ints) -> Mask:
        """Which of the rows `values` could not read."""
        bad = self._bad.get(column)
        return np.isin(rows, list(bad)) if bad else np.zeros(len(rows), bool)

    def new_errors(self, column: str, rows: Ints) -> list[DataError]:
        """The errors of those rows that have not been reported yet."""
        if not self._bad.get(column):
            return []
        new = sorted(set(rows[self.unreadable(column, rows)].tolist()) - self._reported)
        self._reported.update(new)
        return [self._bad[column][row] for row in new]

    def _part(self, number: int, column: str) -> pa.Array:
        if column == "__key__":
            return self._files.keys(number).cast(pa.large_string())
        part, bad = self._files.column(number, column), self._bad.setdefault(column, {})
        for local, error in part.errors.items():
            bad[int(self.starts[number]) + local] = error.at(shard=self.shards[number].name)
        return part.values

    def locate(self, rows: Ints, neighbours: Ints | None) -> pa.RecordBatch:
        """The rows of the index, with each one's `shard`, and `neighbours` turned into bytes."""
        if 0 < len(self._rule.selected) < len(self._labels):
            neighbours = (
                None  # The bytes around a sample hold the channels that are not to be fetched.
            )

        def in_shard(number: int, local: Ints, places: Ints | slice) -> pa.RecordBatch:
            if neighbours is None:
                return arrow.take(self._files.rows(number, local), local)
            count = self.summary.counts[number]
            first, last = np.clip(neighbours[places] - self.starts[number], 0, count - 1).T
            index = self._files.rows(number, np.concatenate([local, first, last]))
            return with_spans(arrow.take(index, local), *byte_spans(index, first, last))

        found = self._gather(rows, None, in_shard, pa.concat_batches)
        if neighbours is None:
            found = with_spans(found, *np.zeros((2, len(rows)), np.int64))
        return found.append_column("shard", arrow.from_numbers(self.shard_of(rows)))

    def expect(self, rows: Ints, upcoming: Ints) -> None:
        """Get ready for what follows `rows`: the shards of `upcoming`, or else the next stored."""

    def pending(self, rows: Ints) -> Mask:
        """The rows for which `locate` would have to wait until their shard is indexed."""
        return np.zeros(len(rows), bool)

    def _gather(
        self,
        rows: Ints,
        column: str | None,
        take: Callable[[int, Ints, Ints | slice], Any],
        concat: Callable[[list[Any]], Any],
    ) -> Any:
        """Call `take` on each shard's share of `rows`, and join the results in their order."""
        groups = list(by_label(self.shard_of(rows)))
        self._files.download((number for number, _ in groups), column)
        parts = [take(n, rows[places] - self.starts[n], places) for n, places in groups]
        joined = concat(parts)
        if len(parts) < 2:
            return joined
        return arrow.take(joined, inverse([places for _, places in groups]))


def byte_spans(index: pa.RecordBatch, first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Where the bytes from each `first` row to its `last` start and stop."""
    bounds, members = arrow.numbers(index["members"].offsets), index["members"].values
    offsets, sizes = (arrow.numbers(members.field(name)) for name in ("offset", "size"))
    final = bounds[last + 1] - 1
    return offsets[bounds[first]], offsets[final] + sizes[final]


def with_spans(rows: pa.RecordBatch, starts: Ints, stops: Ints) -> pa.RecordBatch:
    """The rows with the bytes that are worth fetching along with each."""
    rows = rows.append_column("start", arrow.from_numbers(starts))
    return rows.append_column("stop", arrow.from_numbers(stops))


def warn_of_zeros(doubtful: Sequence[tuple[str, int]]) -> None:
    """Tell of shards whose closing zeros could be damage. Each comes with their length."""
    for name, zeros in doubtful[:1]:
        warn(
            f"{name!r} ends in {zeros:,} zero bytes, which are taken for the padding of a large "
            "blocking factor (tar -b). If it was made without one, it has lost its end: copy it "
            f"again. Shards like it: {len(doubtful):,}"
        )
