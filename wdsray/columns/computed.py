"""`with_column`: a column that the user's function computes from each sample, once."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.columns.read_rows import Column, Rows
from wdsray.columns.requests import request_for
from wdsray.common import arrow, recheck
from wdsray.common.arrays import Ints, Mask, by_label
from wdsray.common.generators import preserved
from wdsray.common.hashing import digest
from wdsray.common.rng import derive, hashed
from wdsray.common.walk import digest_of
from wdsray.errors import DataError, SampleError, WdsrayError
from wdsray.index.column_parts import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.plan.order import Metadata, Order
from wdsray.plan.selection import Selection
from wdsray.plan.step import FilterStep, PlanStep
from wdsray.plan.subset import Filters, Subset, kept_by
from wdsray.reader.context import Context
from wdsray.reader.read import read
from wdsray.reader.recipe import Recipe
from wdsray.reader.request import ReadRequest
from wdsray.reader.spec import ReadSpec, SourceSpec
from wdsray.reader.steps import AddColumns, ContentStep, Map

_JOB_BYTES, _JOB_SAMPLES = 64 << 20, 4096
_WAVE_SAMPLES = 1 << 20  # Their requests are in memory together.
_FILTERED = "filter() has dropped it"
_SKIPPED = "__skipped_{}__"  # A hidden column: whether earlier filters left a sample out.
_seen: set[str] = set()  # The columns that this process has computed, or has said that it reuses.


@dataclass(frozen=True)
class Computed(ColumnProvider):
    """Each shard's part is cached under a digest of all that it depends on.

    Attributes:
        recipe: The content steps so far, and then the function.
        filters: The plan steps so far that decide which samples need a value.
    """

    name: str
    recipe: Recipe
    filters: Filters

    @classmethod
    def of(
        cls, name: str, fn: Callable[[Any], Any], steps: Sequence[ContentStep], filters: Filters
    ) -> Computed:
        return cls(name, Recipe((*steps, _Evaluate(fn))), filters)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def apply(self, source: IndexedSource) -> str:
        wanted = kept_by([self.filters], IndexedMetadata([source], False)) - source.rows.first
        values, left_out, identity = self.compute(source, wanted)
        add_column(source.rows, self.name, wanted, values, left_out)
        return identity

    def compute(self, source: IndexedSource, wanted: Ints) -> tuple[pa.Array, Mask, str]:
        """The values of some rising rows, which of them got none, and the cache's digest."""
        identity = digest_of([self.recipe.steps, source.source, source.versions])
        left_out, arrays, done = np.zeros(len(wanted), bool), [], 0
        for shard, part in _Cache(source, self, wanted, identity).parts():
            left_out[[done + row for row in part.errors]] = True
            bad = [error for error in part.errors.values() if error.problem != _FILTERED]
            source.leave_out([error.at(shard=shard) for error in bad])
            arrays.append(part.values)
            done += len(part.values)
        return arrow.concat(arrays), left_out, identity


def add_column(rows: Rows, name: str, wanted: Ints, values: pa.Array, left_out: Mask) -> None:
    """Add what `ComputedStep` looks at. `values` and `left_out` are for the rows `wanted`."""
    places = np.full(len(rows), -1)
    places[wanted] = np.arange(len(wanted))
    rows.columns[name] = Column(values.take, left_out.take).through(places)
    rows.columns[_SKIPPED.format(name)] = Column(lambda some: pa.array(places[some] < 0))


@dataclass(frozen=True)
class ComputedStep(FilterStep):
    """Leaves out the samples that got no value, since they are bad or a `filter` drops them.

    Attributes:
        columns: Those that the function gets, if it does not get samples.
    """

    name: str
    columns: tuple[str, ...] = ()

    method = "with_column"

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self._keep)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        if metadata.values(_SKIPPED.format(self.name), ids).true_count:
            raise WdsrayError(
                f"with_column({self.name!r}) is computed once, but an earlier where() function "
                "keeps other samples after take() or with_epoch() than of the whole column.\n"
                "Fix: put with_column() before that where()"
            )
        return ~metadata.unreadable(self.name, ids)


class AddComputed(AddColumns):
    """Makes the column a field, of samples that have fields."""

    def __call__(self, sample: Any, context: Context) -> Any:
        return super().__call__(sample, context) if isinstance(sample, Mapping) else sample


class _Cache:
    """The parts of one column for the rows `wanted`, from the index folder or else computed."""

    def __init__(
        self, source: IndexedSource, column: Computed, wanted: Ints, identity: str
    ) -> None:
        self._column = column.name
        self._source, self._recipe = source, source.readable(column.recipe)
        self._folder, self._identity = IndexFolder(source.leaf.shards), identity
        starts = source.rows.shard_starts()
        self._rows: dict[int, Ints] = {}
        self._names: dict[int, str] = {}
        for number, (start, stop) in enumerate(pairwise(np.searchsorted(wanted, starts).tolist())):
            if start < stop:
                self._rows[number] = rows = wanted[start:stop]
                chosen = hashlib.sha256((rows - starts[number]).astype("<i8").tobytes()).hexdigest()
                shard = source.catalog.shards[number]
                self._names[number] = self._folder.column_name(shard, identity + chosen)

    def parts(self) -> list[tuple[str, ColumnPart]]:
        """Each shard's name and part, in order."""
        parts = self._load(list(self._rows))
        if len(parts) < len(self._rows) or self._are_stale(parts):
            with self._folder.lock(digest(self._identity)):
                parts = self._load(list(self._rows))  # Another process may have renewed them.
                if self._are_stale(parts):
                    self._discard(parts)
                self._tell_reuse(parts)
                for wave in self._waves([number for number in self._rows if number not in parts]):
                    parts |= self._compute(wave)
        else:
            self._tell_reuse(parts)
        return [(self._source.catalog.shards[n].name, parts[n]) for n in self._rows]

    def _are_stale(self, parts: dict[int, ColumnPart]) -> bool:
        """Whether a few of their samples now get other values, as when a file has changed."""
        if not parts:
            return False
        source, numbers = self._source, list(parts)
        starts = np.cumsum([0, *(len(part.values) for part in parts.values())])
        places = recheck.some_of(int(starts[-1]))
        owners = np.searchsorted(starts, places, side="right") - 1
        chosen = [(numbers[n], int(at - starts[n])) for n, at in zip(owners, places, strict=True)]
        kept = [_value(parts[number], row) for number, row in chosen]
        jobs = list(self._jobs(np.array([self._rows[number][row] for number, row in chosen])))
        shards = [source.catalog.shards[number] for number in dict(chosen)]

        def compute() -> list[Any]:
            done = dict(source.run("Checking", source.leaf, shards, self._work(False), jobs))
            fresh = _joined([done[place] for place in sorted(done)])
            # A shard that cannot be read just now says nothing of the function.
            unread = {row for row, error in fresh.errors.items() if type(error) is not SampleError}
            return [old if row in unread else _value(fresh, row) for row, old in enumerate(kept)]

        return recheck.first_change(kept, compute) is not None

    def _discard(self, parts: dict[int, ColumnPart]) -> None:
        """Empty their files first, so that an interrupted run leaves no mix of old and new."""
        for number in parts:
            self._folder.publish(self._names[number], b"")
            self._folder.save(self._names[number], b"")
        parts.clear()

    def _tell_reuse(self, parts: dict[int, ColumnPart]) -> None:
        if parts and self._identity not in _seen:
            reused, total = (sum(len(self._rows[n]) for n in some) for some in (parts, self._rows))
            recheck.tell(f"Reused {reused:,} of {total:,} values of the column {self._column!r}.")
        _seen.add(self._identity)

    def _work(self, strict: bool) -> Callable[[ReadRequest], ColumnPart]:
        source = self._source
        spec = SourceSpec(source.leaf.shards.storage, self._recipe, source.source)
        return partial(_evaluate, spec, strict)

    def _load(self, numbers: list[int]) -> dict[int, ColumnPart]:
        parts = {}
        for number in numbers:
            with suppress(ValueError):
                parts[number] = ColumnPart.from_buffer(
                    self._folder.read(self._names[number]) or b""
                )
        return parts

    def _waves(self, numbers: list[int]) -> Iterator[list[int]]:
        ends = np.cumsum([len(self._rows[number]) for number in numbers], dtype=np.int64)
        return (np.array(numbers)[places].tolist() for _, places in by_label(ends // _WAVE_SAMPLES))

    def _compute(self, numbers: list[int]) -> Iterator[tuple[int, ColumnPart]]:
        """Each part is stored as soon as it is whole, so an interrupted run keeps it."""
        source = self._source
        jobs = [(number, job) for number in numbers for job in self._jobs(self._rows[number])]
        work = self._work(source.leaf.policy.on_error == "raise")
        shards = [source.catalog.shards[number] for number in numbers]
        counts, pending = Counter(n for n, _ in jobs), defaultdict[int, dict[int, ColumnPart]](dict)
        for place, part in source.run(
            "Computing", source.leaf, shards, work, [job for _, job in jobs]
        ):
            number = jobs[place][0]
            pending[number][place] = part
            if len(pending[number]) == counts[number]:
                whole = _joined([part for _, part in sorted(pending.pop(number).items())])
                # A shard that could not be read is tried again next time.
                if all(type(error) is SampleError for error in whole.errors.values()):
                    self._folder.publish(self._names[number], data := whole.to_bytes())
                    self._folder.save(self._names[number], data)
                yield number, whole

    def _jobs(self, rows: Ints) -> Iterator[ReadRequest]:
        source, ids = self._source, rows + self._source.rows.first
        keys = source.values("__key__", ids).to_pylist()
        seeds = hashed(derive(0, "with_column"), np.array([crc32(key.encode()) for key in keys]))
        request = request_for(
            IndexedMetadata([source], False), [self._recipe], Selection(ids), seeds
        )
        return (request.part(*cut) for cut in request.cuts(_JOB_BYTES, _JOB_SAMPLES))


class _Evaluate(Map):
    text = "with_column()"

    def __call__(self, sample: Any, context: Context) -> Any:
        return SimpleNamespace(value=plain(self._call(sample, context)))


def plain(value: Any) -> Any:
    """The value as JSON holds it, with numbers and lists in place of arrays and tensors."""
    if isinstance(value, dict):
        return {plain(name): plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, int | float | str | list | None):
        raise WdsrayError(
            f"with_column(): the function returned a {type(value).__name__}. It must return a "
            "small value, such as a number or text. For a new field, use map()"
        )
    return value


def _evaluate(source: SourceSpec, strict: bool, request: ReadRequest) -> ColumnPart:
    """With `strict`, the first bad sample is raised, and so never cached."""
    values: list[Any] = []
    errors: dict[int, DataError] = {}
    with preserved(source.generators):
        for row, result in enumerate(read(ReadSpec((source,)), request)):
            if result.fatal or (strict and result.errors):
                raise result.fatal or result.errors[0][1]
            values.append(result.batch[0].value if result.keys else None)
            if not result.keys:
                errors[row] = result.errors[0][1] if result.errors else SampleError(_FILTERED)
    return ColumnPart(arrow.from_python(values), errors)


def _value(part: ColumnPart, row: int) -> Any:
    return (
        {"left out": True} if row in part.errors else arrow.to_python(part.values[row : row + 1])[0]
    )


def _joined(parts: Sequence[ColumnPart]) -> ColumnPart:
    starts = accumulate((len(part.values) for part in parts), initial=0)
    errors = {
        start + row: e
        for start, part in zip(starts, parts, strict=False)
        for row, e in part.errors.items()
    }
    return ColumnPart(arrow.concat([part.values for part in parts]), errors)
