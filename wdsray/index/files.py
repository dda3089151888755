"""The index and column files of a set of shards: found in the cache, or else built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import pyarrow as pa

from wdsray.errors import ShardError, WdsrayError
from wdsray.index.build import IndexJob, build
from wdsray.index.columns import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.index.shardset import ShardSet
from wdsray.index.summary import Summary
from wdsray.index.tar.index import ShardIndex
from wdsray.storage.access import Shard

T = TypeVar("T")

# Calls the function on each job, anywhere, and yields (the job's number, result) in any order.
Distribute = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[tuple[int, Any]]]

_OPEN_FILES = 2048  # Memory maps: they hold no descriptor, and only the pages that were touched.
_FEW_FILES = 16
_DOWNLOADS = 16


class IndexFiles:
    """Opens each file on demand. One that is missing or damaged is built again."""

    def __init__(
        self, shardset: ShardSet, shards: list[Shard], distribute: Distribute, keep_open: bool
    ) -> None:
        self._shardset, self._shards, self._distribute = shardset, shards, distribute
        self._folder = IndexFolder(shardset)
        self._name = self._folder.summary_name(shards)
        self._failed: dict[int, ShardError] = {}
        kept = lru_cache(_OPEN_FILES if keep_open else _FEW_FILES)
        self.index, self.column = kept(self._index), kept(self._column)

    def prepare(self, columns: Sequence[str]) -> Summary:
        """See to it that every shard has its index and these columns, and sum them up."""
        if (summary := self._summary()) and set(columns) <= set(summary.columns):
            return summary
        with self._folder.turn(self._name):
            summary = self._summary()
            done = summary.columns if summary else []
            self._build(self._jobs([column for column in columns if column not in done]))
            if not summary or self._failed:
                summary = Summary.of(self._indexes())
            summary.columns = sorted({*done, *columns})
            if not self._failed:  # A shard that could not be reached is tried again next time.
                with suppress(WdsrayError):  # It only saves time, and the folder may be read-only.
                    self._folder.publish(self._name, summary.to_bytes())
                    self._folder.keep(self._name, summary.to_bytes())
        return summary

    def _summary(self) -> Summary | None:
        buffer = self._folder.read(self._name)
        return None if buffer is None else Summary.from_bytes(buffer.to_pybytes())

    def _jobs(self, columns: Sequence[str]) -> dict[int, IndexJob]:
        folder, jobs = self._folder, {}
        for number, shard in enumerate(self._shards):
            lacking = tuple(c for c in columns if not folder.has(folder.column_name(shard, c)))
            if number not in self._failed and (lacking or not folder.has(folder.index_name(shard))):
                jobs[number] = IndexJob(shard, lacking)
        return jobs

    def _build(self, jobs: dict[int, IndexJob]) -> None:
        numbers = list(jobs)
        results = self._distribute(partial(build, self._shardset), [*jobs.values()]) if jobs else ()
        for place, files in results:
            if isinstance(files, ShardError):
                self._failed[numbers[place]] = files
                continue
            for name, data in files.items():
                self._folder.keep(name, data)

    def _indexes(self) -> Iterator[ShardIndex | ShardError]:
        self.download(number for number in range(len(self._shards)) if number not in self._failed)
        for number in range(len(self._shards)):
            yield self._failed.get(number) or self._index(number)

    def download(self, numbers: Iterable[int], column: str | None = None) -> None:
        """Bring the files that are only on object storage to this node, many at a time."""
        if self._folder.is_shared:
            names = (self._file_name(number, column) for number in numbers)
            with ThreadPoolExecutor(_DOWNLOADS) as pool:
                for _ in pool.map(self._folder.mirror, names):
                    pass

    def _file_name(self, number: int, column: str | None) -> str:
        shard = self._shards[number]
        return self._folder.column_name(shard, column) if column else self._folder.index_name(shard)

    def _index(self, number: int) -> ShardIndex:
        return self._open(number, None, ShardIndex.from_buffer)

    def _column(self, number: int, column: str) -> ColumnPart:
        return self._open(number, column, ColumnPart.from_buffer)

    def _open(self, number: int, column: str | None, parse: Callable[[pa.Buffer], T]) -> T:
        name = self._file_name(number, column)
        try:
            return parse(self._folder.read(name) or pa.py_buffer(b""))
        except ValueError:
            self._build({number: IndexJob(self._shards[number], (column,) if column else ())})
        if number in self._failed:
            raise self._failed[number]
        return parse(self._folder.read(name))
