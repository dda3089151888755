"""From stored samples to batches: the content steps, then collation."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from wdsray.common import arrow, seeds
from wdsray.common.caching import cached_property
from wdsray.common.generators import seed_all
from wdsray.errors import DataError, ShardError, wrap_error
from wdsray.media import sharing
from wdsray.reader import columnwise
from wdsray.reader.collate import Columns, collate, columns_of
from wdsray.reader.context import Context
from wdsray.reader.fetch import Fetched
from wdsray.reader.fused import FusedImages, fuses
from wdsray.reader.packing import PackedCollate
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import SourceSpec
from wdsray.reader.steps import ContentStep, Filtered, Map, apply


class Monitor:
    """Follows the reader through a request. This one does nothing.

    Attributes:
        collates: Whether to make batches. If not, only the content steps run.
        bad_rows: Samples not to touch, by their row in the request, with the error of each.
    """

    collates = True
    bad_rows: Mapping[int, DataError] = {}

    def enter(self, batch: int | None, row: int | None = None) -> None:
        """The reader turns to a sample of a batch, to a batch as a whole, or to fetching."""


@dataclass(slots=True)
class _Timed:
    """A step that adds up its time."""

    step: ContentStep
    seconds: float = 0

    def __call__(self, sample: Any, context: Context) -> Any:
        began = time.perf_counter()
        try:
            return self.step(sample, context)
        finally:
            self.seconds += time.perf_counter() - began

    @property
    def name(self) -> str:
        return self.step.name if isinstance(self.step, Map) else self.step.text


class BatchMaker:
    """Makes the batches of one fetched part of a request.

    Args:
        sources: How to read each leaf.
        part: The stored samples.
        monitor: Is told of places in the whole request.
        first_batch: The number of the part's first batch there.
        first_row: That of its first sample.
    """

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        part: Fetched,
        monitor: Monitor,
        first_batch: int,
        first_row: int,
    ) -> None:
        self._sources, self._request, self._stored = sources, part.request, part.stored
        self._monitor, self._first_batch, self._first_row = monitor, first_batch, first_row
        self._keys, samples = part.stored.keys, part.request.samples
        self._leaves, self._seeds = (arrow.numbers(samples[n]).tolist() for n in ("leaf", "seed"))
        self._joined: dict[int, dict[str, list[Any]]] = {leaf: {} for leaf in set(self._leaves)}
        for (owner, name), column in part.request.joined.items():
            for leaf in self._joined.keys() if owner is None else self._joined.keys() & {owner}:
                self._joined[leaf][name] = arrow.to_python(column)

    @cached_property
    def _shared(self) -> sharing.SharedFiles | None:
        stored = self._stored
        return sharing.SharedFiles(chain.from_iterable(stored.files)) if stored.repeats else None

    @cached_property
    def _samples(self) -> list[Any]:
        samples, sources = self._stored.samples, self._sources
        if any(sources[leaf].source is not None for leaf in self._joined):
            for sample, leaf in zip(samples, self._leaves, strict=True):
                if not isinstance(sample, ShardError):
                    sample["__source__"] = sources[leaf].source
        return samples

    def __iter__(self) -> Iterator[BatchResult]:
        for batch, bounds in enumerate(pairwise(self._request.bounds), self._first_batch):
            yield self._make(batch, range(*bounds))

    def _make(self, batch: int, rows: range) -> BatchResult:
        leaves, source = (
            self._leaves[rows.start : rows.stop],
            self._sources[self._leaves[rows.start]],
        )
        planned = dict(Counter(leaves)) if len(self._joined) > 1 else {leaves[0]: len(leaves)}
        result, stacks = BatchResult(planned=planned, seed=self._seeds[rows.start]), list[Any]()
        self._monitor.enter(batch)
        with result.timing("decode()"):
            columns = self._columnwise(rows, *planned)
        samples: Columns | list[Any]
        if columns and not isinstance(source.recipe.collate, PackedCollate):
            samples, result.keys = columns, self._keys[rows.start : rows.stop]
        elif columns:
            samples = self._each(batch, rows, columns.samples(), {}, result)
        else:
            with sharing.using(self._shared):
                with result.timing("decode()"):
                    pixels = self._fused(rows, planned, stacks)
                samples = self._each(batch, rows, None, pixels, result)
        self._monitor.enter(batch)
        if result.keys and self._monitor.collates:
            with result.timing("collate"):
                result.batch = _collate(source, samples, stacks, result)
        return result

    def _values(self, row: int) -> dict[str, Any]:
        """A sample's joined values."""
        return {name: column[row] for name, column in self._joined[self._leaves[row]].items()}

    def _columnwise(self, rows: range, leaf: int, *other_leaves: int) -> Columns | None:
        """The finished samples, if the steps can run on all at once."""
        source = self._sources[leaf]
        if other_leaves or self._monitor.bad_rows or not columnwise.is_plain(source.recipe.steps):
            return None
        if not (fields := self._stored.columns(rows)):
            return None
        if source.source is not None:
            fields["__source__"] = [source.source] * len(rows)
        joined = {name: of[rows.start : rows.stop] for name, of in self._joined[leaf].items()}
        return columnwise.apply_to_all(source.recipe.steps, fields, joined)

    def _fused(
        self, rows: range, leaves: Iterable[int], stacks: list[np.ndarray]
    ) -> dict[int, Any]:
        """The pixels of the rows that have a fused crop, which are rows of the new `stacks`."""
        steps = {leaf: self._sources[leaf].recipe.steps for leaf in leaves}
        fused = {leaf for leaf in steps if not self._monitor.bad_rows and fuses(steps[leaf])}
        images, pixels = FusedImages(), {}
        for row in rows if fused else ():
            leaf, sample = self._leaves[row], self._samples[row]
            if leaf in fused and not isinstance(sample, ShardError):
                pixels[row] = images.add(steps[leaf], sample, self._seeds[row], self._values(row))
        stacks += images.run()
        return pixels

    def _each(
        self,
        batch: int,
        rows: range,
        made: list[Any] | None,
        pixels: dict[int, Any],
        result: BatchResult,
    ) -> list[Any]:
        """The good samples. The others are noted in `result`."""
        packer = self._sources[self._leaves[rows.start]].recipe.collate
        timed: dict[int, list[Any]] = {
            leaf: list(map(_Timed, self._sources[leaf].recipe.steps)) for leaf in result.planned
        }
        monitor, shared = self._monitor, None if made else self._shared
        outcomes: dict[int, Any] = dict.fromkeys(rows)
        for row in self._side_by_side(rows) if shared else rows:
            leaf, values = self._leaves[row], self._values(row)
            try:
                if made:
                    sample = made[row - rows.start]
                elif error := monitor.bad_rows.get(self._first_row + row):
                    raise error
                elif isinstance(sample := self._samples[row], ShardError):
                    raise sample
                else:
                    monitor.enter(batch, self._first_row + row)
                    own, seed = self._sources[leaf].generators, self._seeds[row]
                    sample = apply(timed[leaf], sample, seed, values, pixels.get(row), own)
                if isinstance(packer, PackedCollate):
                    sample = packer.cut(sample, values)
                outcomes[row] = sample
            except Filtered:
                result.filtered += 1
                del outcomes[row]
            except DataError as error:
                outcomes[row] = error.at(**self._request.place(row))
            if shared:
                shared.release(self._stored.files[row])
        samples = []
        for row, outcome in outcomes.items():
            if isinstance(outcome, DataError):
                result.errors.append((self._leaves[row], outcome))
            else:
                samples.append(outcome)
                result.keys.append(self._keys[row])
        for step in (step for steps in timed.values() for step in steps):
            result.add_time(step.name, step.seconds)
        return samples

    def _side_by_side(self, rows: range) -> list[int]:
        """The rows with each sample's pieces together, so that few whole images are held."""
        groups, files = defaultdict[tuple[int, ...], list[int]](list), self._stored.files
        for row in rows:
            groups[tuple(map(id, files[row]))].append(row)
        return list(chain.from_iterable(groups.values()))


def _collate(
    source: SourceSpec, samples: Columns | list[Any], stacks: list[np.ndarray], result: BatchResult
) -> Any:
    function = source.recipe.collate
    if isinstance(samples, Columns):
        if function is collate and (
            samples.form is tuple or samples.values.keys() >= {*source.expected}
        ):
            return samples.stacked()
        samples = samples.samples()
    if function is None:
        return samples
    if type(samples[0]) is dict:
        for name in source.expected:
            if name not in samples[0]:
                for sample in samples:
                    if type(sample) is dict:
                        sample.setdefault(name, None)
    try:
        if function is collate:  # Another function may expect the two to be apart.
            return columns_of(samples).stacked(stacks)
        if source.recipe.has_user_collate:
            seed_all(seeds.for_collate(result.seed), source.generators)
        return function(samples)
    except Exception as error:
        stage = f"collate, on the batch that begins with key {result.keys[0]!r},"
        raise wrap_error(error, stage, skippable=False) from None
