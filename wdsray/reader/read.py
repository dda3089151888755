"""The reader: fetch byte ranges, run the content steps, collate, and map whole batches."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from wdsray import arrow
from wdsray.errors import DataError, ShardError, WdsrayError, wrap_error
from wdsray.generators import seed_all
from wdsray.reader import seeds
from wdsray.reader.fetch import Fetch, Fetched, fetched
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec, SourceSpec
from wdsray.storage.fetch import fetch as fetch_directly
from wdsray.transforms.collate import collate, collate_onto
from wdsray.transforms.fused import FusedImages, fuses
from wdsray.transforms.notices import with_warnings
from wdsray.transforms.packing import PackedCollate
from wdsray.transforms.steps import ContentStep, Filtered, apply


class Monitor:
    """Follows the reader through a request. This one does nothing.

    Attributes:
        fuse: Whether a batch's images may be decoded together, ahead of their samples.
        bad_rows: Samples not to touch, by their row in the request, with the error of each.
    """

    fuse = True
    bad_rows: Mapping[int, DataError] = {}

    def enter(self, batch: int | None, row: int | None = None) -> None:
        """The reader turns to a sample of a batch, to a batch as a whole, or to fetching."""


_UNMONITORED = Monitor()


def read(
    spec: ReadSpec,
    request: ReadRequest,
    monitor: Monitor = _UNMONITORED,
    fetch: Fetch = fetch_directly,
) -> Iterator[BatchResult]:
    """Yield the request's batches, before any `map_batches`. It raises nothing: see `fatal`."""
    try:
        batch, began = 0, time.perf_counter()
        for part in fetched(spec.sources, request, fetch):
            waited, count = time.perf_counter() - began, len(part.request)
            results = _batches(spec.sources, part, monitor, batch, request.bounds[batch])
            for result in with_warnings(results):
                result.fetch_seconds, result.fetched_bytes = waited / count, part.nbytes // count
                yield result
            monitor.enter(None)
            batch, began = batch + count, time.perf_counter()
    except Exception as error:
        yield BatchResult(fatal=wrap_error(error, "reading", skippable=False))


def map_batch(spec: ReadSpec, numbers: Sequence[int], result: BatchResult) -> BatchResult:
    """Apply those of the numbered `map_batches` that are for this batch's source."""
    for number in numbers if result.keys else ():
        step, began = spec.batch_maps[number], time.perf_counter()
        if next(iter(result.planned)) not in step.leaves:
            continue
        where = f"{step.batch_map.name}, on the batch that begins with key {result.keys[0]!r},"
        try:
            seed_all(seeds.for_batch_map(result.seed, number), step.generators)
            result.batch = step.function(result.batch)
            if result.batch is None:
                raise WdsrayError(f"{where} returned None. It must return the batch")
        except Exception as error:
            return BatchResult(fatal=wrap_error(error, where, skippable=False))
        result.decode_seconds += time.perf_counter() - began
    return result


def _batches(
    sources: Sequence[SourceSpec], part: Fetched, monitor: Monitor, first_batch: int, first_row: int
) -> Iterator[BatchResult]:
    request, stored = part.request, part.samples
    keys = request.samples["key"].to_pylist()
    leaves, row_seeds = (request.samples[name].to_numpy().tolist() for name in ("leaf", "seed"))
    joined: dict[int, dict[str, list[Any]]] = {leaf: {} for leaf in set(leaves)}
    for (owner, name), column in request.joined.items():
        for leaf in joined.keys() if owner is None else joined.keys() & {owner}:
            joined[leaf][name] = arrow.to_python(column)
    fused = {leaf for leaf in joined if monitor.fuse and fuses(sources[leaf].recipe.steps)}

    def inputs(row: int) -> tuple[Sequence[ContentStep], Any, int, dict[str, Any]]:
        source, sample, columns = sources[leaves[row]], stored[row], joined[leaves[row]]
        if isinstance(sample, ShardError):
            raise sample
        if source.source is not None:
            sample["__source__"] = source.source
        values = {name: column[row] for name, column in columns.items()} if columns else columns
        return source.recipe.steps, sample, row_seeds[row], values

    for batch, (start, stop) in enumerate(pairwise(request.bounds), first_batch):
        began, samples, images, pixels = time.perf_counter(), [], FusedImages(), {}
        result = BatchResult(planned=dict(Counter(leaves[start:stop])), seed=row_seeds[start])
        monitor.enter(batch)
        for row in range(start, stop) if fused else ():
            if leaves[row] in fused and not isinstance(stored[row], ShardError):
                pixels[row] = images.add(*inputs(row))
        stacks = images.run()
        for row in range(start, stop):
            try:
                if first_row + row in monitor.bad_rows:
                    raise monitor.bad_rows[first_row + row]
                monitor.enter(batch, first_row + row)
                source, (steps, sample, seed, values) = sources[leaves[row]], inputs(row)
                sample = apply(steps, sample, seed, values, pixels.get(row), source.generators)
                if isinstance(source.recipe.collate, PackedCollate):
                    sample = source.recipe.collate.cut(sample, values)
                samples.append(sample)
                result.keys.append(keys[row])
            except Filtered:
                result.filtered += 1
            except DataError as error:
                result.errors.append((leaves[row], error.at(**request.place(row))))
        monitor.enter(batch)
        if samples:
            result.batch = _collate(sources[leaves[start]], samples, stacks, result)
        result.decode_seconds = time.perf_counter() - began
        del samples, images, pixels, stacks  # A batch can be too large to hold twice.
        yield result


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
