"""From stored samples to batches: the content steps, then collation."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from wdsray import arrow
from wdsray.errors import DataError, ShardError, wrap_error
from wdsray.generators import seed_all
from wdsray.reader import columnwise, seeds
from wdsray.reader.fetch import Fetched
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import SourceSpec
from wdsray.transforms.collate import collate, collate_onto
from wdsray.transforms.fused import FusedImages, fuses
from wdsray.transforms.packing import PackedCollate
from wdsray.transforms.steps import ContentStep, Context, Filtered, Map, apply


class Monitor:
    """Follows the reader through a request. This one does nothing.

    Attributes:
        fuse: Whether a batch's samples may be worked on together.
        bad_rows: Samples not to touch, by their row in the request, with the error of each.
    """

    fuse = True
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
        if not isinstance(self.step, Map):
            return self.step.text
        function = self.step.function
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        return self.step.text.replace("()", f"({name})")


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
        self._sources, self._request, self._stored = sources, part.request, list[Any](part.samples)
        self._monitor, self._first_batch, self._first_row = monitor, first_batch, first_row
        samples = part.request.samples
        self._keys = samples["key"].to_pylist()
        self._leaves, self._seeds = (samples[n].to_numpy().tolist() for n in ("leaf", "seed"))
        self._joined: dict[int, dict[str, list[Any]]] = {leaf: {} for leaf in set(self._leaves)}
        for (owner, name), column in part.request.joined.items():
            for leaf in self._joined.keys() if owner is None else self._joined.keys() & {owner}:
                self._joined[leaf][name] = arrow.to_python(column)
        if any(sources[leaf].source is not None for leaf in self._joined):
            for sample, leaf in zip(self._stored, self._leaves, strict=True):
                if not isinstance(sample, ShardError):
                    sample["__source__"] = sources[leaf].source

    def __iter__(self) -> Iterator[BatchResult]:
        for batch, bounds in enumerate(pairwise(self._request.bounds), self._first_batch):
            yield self._make(batch, range(*bounds))

    def _make(self, batch: int, rows: range) -> BatchResult:
        planned = dict(Counter(self._leaves[rows.start : rows.stop]))
        result, stacks = BatchResult(planned=planned, seed=self._seeds[rows.start]), list[Any]()
        self._monitor.enter(batch)
        with result.timing("decode()"):
            made, pixels = self._together(rows, list(planned), stacks)
        samples = self._each(batch, rows, made, pixels, result)
        self._monitor.enter(batch)
        if samples:
            with result.timing("collate"):
                source = self._sources[self._leaves[rows.start]]
                result.batch = _collate(source, samples, stacks, result)
        return result

    def _values(self, row: int) -> dict[str, Any]:
        """A sample's joined values."""
        return {name: column[row] for name, column in self._joined[self._leaves[row]].items()}

    def _together(
        self, rows: range, leaves: list[int], stacks: list[np.ndarray]
    ) -> tuple[list[Any] | None, dict[int, Any]]:
        """What is quicker for all at once: the finished samples, or else some rows' pixels."""
        if not self._monitor.fuse:
            return None, {}
        steps = {leaf: self._sources[leaf].recipe.steps for leaf in leaves}
        if fused := {leaf for leaf in leaves if fuses(steps[leaf])}:
            images, pixels = FusedImages(), {}
            for row in rows:
                leaf, sample = self._leaves[row], self._stored[row]
                if leaf in fused and not isinstance(sample, ShardError):
                    pixels[row] = images.add(
                        steps[leaf], sample, self._seeds[row], self._values(row)
                    )
            stacks += images.run()
            return None, pixels
        if len(leaves) > 1 or not columnwise.is_plain(steps[leaves[0]]):
            return None, {}
        part = slice(rows.start, rows.stop)
        joined = {name: column[part] for name, column in self._joined[leaves[0]].items()}
        return columnwise.apply_to_all(steps[leaves[0]], self._stored[part], joined), {}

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
        if made is not None and not isinstance(packer, PackedCollate):
            result.keys = self._keys[rows.start : rows.stop]
            return made
        timed: dict[int, list[Any]] = {
            leaf: list(map(_Timed, self._sources[leaf].recipe.steps)) for leaf in result.planned
        }
        monitor, samples = self._monitor, []
        for row in rows:
            leaf, sample, values = self._leaves[row], self._stored[row], self._values(row)
            try:
                if error := monitor.bad_rows.get(self._first_row + row):
                    raise error
                if isinstance(sample, ShardError):
                    raise sample
                monitor.enter(batch, self._first_row + row)
                if made is None:
                    own, seed = self._sources[leaf].generators, self._seeds[row]
                    sample = apply(timed[leaf], sample, seed, values, pixels.get(row), own)
                else:
                    sample = made[row - rows.start]
                if isinstance(packer, PackedCollate):
                    sample = packer.cut(sample, values)
                samples.append(sample)
                result.keys.append(self._keys[row])
            except Filtered:
                result.filtered += 1
            except DataError as error:
                result.errors.append((leaf, error.at(**self._request.place(row))))
        for step in (step for steps in timed.values() for step in steps):
            result.add_time(step.name, step.seconds)
        return samples


def _collate(
    source: SourceSpec, samples: list[Any], stacks: list[np.ndarray], result: BatchResult
) -> Any:
    if source.recipe.collate is None:
        return samples
    if type(samples[0]) is dict:
        for name in source.expected:
            if name not in samples[0]:
                for sample in samples:
                    if type(sample) is dict:
                        sample.setdefault(name, None)
    try:
        if source.recipe.collate is collate:  # Another function may expect the two to be apart.
            return collate_onto(samples, stacks)
        seed_all(seeds.for_collate(result.seed), source.generators)
        return source.recipe.collate(samples)
    except Exception as error:
        stage = f"collate, on the batch that begins with key {result.keys[0]!r},"
        raise wrap_error(error, stage, skippable=False) from None
