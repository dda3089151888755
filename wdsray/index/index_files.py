"""The index and column files of a set of shards: found in the cache, or else built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import pyarrow as pa

from wdsray.common.arrays import Ints
from wdsray.common.concurrency import concurrently
from wdsray.errors import ShardError, WdsrayError
from wdsray.index.column_parts import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import IndexJob, build, sidecar_index
from wdsray.index.shard_index import ShardIndex
from wdsray.index.shardset import ShardSet
from wdsray.index.summary import Summary
from wdsray.storage.store import Shard

T = TypeVar("T")

# Calls the function on each job, anywhere, and yields (the job's number, result) in any order.
Distribute = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[tuple[int, Any]]]

_OPEN_FILES = 2048  # Memory maps: they hold no descriptor, and only the pages that were touched.
_FEW_FILES = 16
_LARGE_COLUMN = 256 << 10
_MOST_SIDECARS = 1024  # More are worth spreading over workers.


class IndexFiles:
    """Opens each file on demand, and checks what is used of it. A damaged one is built again.

    A file is named by its shard's `number` and a `column`, which is None for the index itself.
    """

    def __init__(
        self, shardset: ShardSet, shards: list[Shard], distribute: Distribute, keep_open: bool
    ) -> None:
        self._shardset, self._shards, self._distribute = shardset, shards, distribute
        self._folder = IndexFolder(shardset)
        self._name = self._folder.summary_name(shards)
        self._failed: dict[int, ShardError] = {}
        self._counts: list[int] = []
        self._checked: set[tuple[int, str]] = set()  # Large columns are verified only once.
        self._opened = lru_cache(_OPEN_FILES if keep_open else _FEW_FILES)(self._open)

    def prepare(self, columns: Sequence[str]) -> Summary:
        """Build the indexes and columns that are missing, and return the summary."""
        summary = self._summary()
        if not summary or not set(columns) <= set(summary.columns):
            with self._folder.lock(self._name):
                summary = self._complete(self._summary(), columns)
        self._counts = summary.counts
        return summary

    def rows(self, number: int, wanted: Ints) -> pa.RecordBatch:
        """All rows of a shard's index, of which only those `wanted` are safe to touch."""

        def checked(index: ShardIndex) -> pa.RecordBatch:
            index.validate(wanted)
            return index.rows

        return self._use(number, None, checked)

    def keys(self, number: int) -> pa.Array:
        return self._use(number, None, ShardIndex.keys)

    def column(self, number: int, column: str) -> ColumnPart:
        return self._use(number, column, lambda part: part)

    def download(self, numbers: Iterable[int], column: str | None = None) -> None:
        """Bring the files that are only on object storage to this node, many at a time."""
        if self._folder.is_shared:
            concurrently(self._folder.download, [self._file_name(n, column) for n in numbers])

    def ensure(self, numbers: Sequence[int], column: str | None = None) -> Iterator[int]:
        """Yield each number once its file opens. At the first that does not, build all such."""
        self.download((number for number in numbers if number not in self._failed), column)
        bad = (n for n in numbers if n not in self._failed and not self._opens(n, column))
        for number in numbers:
            if number not in self._failed and not self._opens(number, column):
                self._build({n: self._job(n, column) for n in bad})
            yield number

    def store(self, columns: Sequence[str]) -> None:
        """Check every file whole, and put it in `index_dir` or raise."""
        self._folder.refresh()
        for column in (None, *columns):
            for number in self.ensure(self._readable(), column):
                self._use(number, column, ShardIndex.validate if column is None else bool)
                self._folder.store(self._file_name(number, column))
        if not self._failed:
            self._folder.store(self._name)

    def _summary(self) -> Summary | None:
        buffer = self._folder.read(self._name)
        return None if buffer is None else Summary.from_bytes(buffer.to_pybytes())

    def _complete(self, summary: Summary | None, columns: Sequence[str]) -> Summary:
        """Build what `summary` lacks. Another process may have done so while this one waited."""
        done = summary.columns if summary else []
        if summary and set(columns) <= set(done):
            return summary
        self._build(self._jobs([column for column in columns if column not in done]))
        if not summary or self._failed:
            summary = Summary.of(self._indexes(), not self._shardset.rule.selected)
        summary.columns = sorted({*done, *columns})
        if not self._failed:  # A shard that could not be reached is tried again next time.
            self._folder.publish(self._name, summary.to_bytes())
            self._folder.save(self._name, summary.to_bytes())
        return summary

    def _readable(self) -> list[int]:
        return [number for number in range(len(self._shards)) if number not in self._failed]

    def _jobs(self, columns: Sequence[str]) -> dict[int, IndexJob]:
        folder, jobs = self._folder, {}
        for number in self._readable():
            shard = self._shards[number]
            lacking = tuple(c for c in columns if not folder.has(folder.column_name(shard, c)))
            if lacking or not folder.has(folder.index_name(shard)):
                jobs[number] = IndexJob(shard, lacking)
        return jobs

    def _build(self, jobs: dict[int, IndexJob]) -> None:
        jobs = self._take_sidecars(jobs)
        numbers = list(jobs)
        results = self._distribute(partial(build, self._shardset), [*jobs.values()]) if jobs else ()
        for place, files in results:
            if isinstance(files, ShardError):
                self._failed[numbers[place]] = files
                continue
            for name, data in files.items():
                self._folder.save(name, data)

    def _take_sidecars(self, jobs: dict[int, IndexJob]) -> dict[int, IndexJob]:
        """Return the jobs that are left. A remote sidecar is mostly waiting, so threads do it."""
        storage = self._shardset.storage

        def is_done(job: IndexJob) -> bool:
            if job.columns or storage.is_local(job.shard.url):
                return False
            with suppress(ShardError):  # A worker will report it.
                if index := sidecar_index(self._shardset, job.shard):
                    self._folder.save(self._folder.index_name(job.shard), index.to_bytes())
                    return True
            return False

        if len(jobs) > _MOST_SIDECARS or not any(job.shard.sidecar for job in jobs.values()):
            return jobs
        done = concurrently(is_done, list(jobs.values()))
        return {n: job for (n, job), taken in zip(jobs.items(), done, strict=True) if not taken}

    def _indexes(self) -> Iterator[ShardIndex | ShardError]:
        for number in self.ensure(range(len(self._shards))):
            yield self._failed.get(number) or self._use(number, None, lambda index: index)

    def _opens(self, number: int, column: str | None) -> bool:
        with suppress(ValueError):
            return bool(self._opened(number, column))
        return False

    def _job(self, number: int, column: str | None) -> IndexJob:
        return IndexJob(self._shards[number], (column,) if column else ())

    def _file_name(self, number: int, column: str | None) -> str:
        shard = self._shards[number]
        return self._folder.column_name(shard, column) if column else self._folder.index_name(shard)

    def _use(self, number: int, column: str | None, action: Callable[[Any], T]) -> T:
        """Call `action` on a file. After a ValueError, download or build the file and retry."""
        with suppress(ValueError):
            return action(self._opened(number, column))
        self._opened.cache_clear()
        self._checked.discard((number, column))
        if self._folder.is_shared:
            self._folder.download(self._file_name(number, column), again=True)
            with suppress(ValueError):
                return action(self._open(number, column))
        self._build({number: self._job(number, column)})
        if number in self._failed:
            raise self._failed[number]
        try:
            return action(self._opened(number, column))
        except ValueError as error:
            raise WdsrayError(
                f"The index of {self._shards[number].name!r} is wrong even when built anew: "
                f"{error}.\nFix: check the disk that holds the index folder, and delete the folder"
            ) from None

    def _open(self, number: int, column: str | None) -> ShardIndex | ColumnPart:
        buffer = self._folder.read(self._file_name(number, column)) or b""
        file: ShardIndex | ColumnPart
        if column is None:
            file = ShardIndex.from_buffer(buffer)
            count = len(file.rows)
        else:
            file = ColumnPart.from_buffer(buffer, checked=(number, column) in self._checked)
            count = len(file.values)
        if self._counts and self._counts[number] not in (0, count):
            raise ValueError("it does not have the samples that it should")
        if column is not None and len(buffer) > _LARGE_COLUMN:
            self._checked.add((number, column))
        return file
