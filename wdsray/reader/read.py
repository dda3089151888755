"""The reader: fetch byte ranges, run the content steps, collate, and map whole batches."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from wdsray.common import seeds
from wdsray.common.generators import preserved, seed_all
from wdsray.errors import WdsrayError, wrap_error
from wdsray.media.notices import with_warnings
from wdsray.reader.batch import BatchMaker, Monitor
from wdsray.reader.fetch import Fetch, fetched
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec

_UNMONITORED = Monitor()


def read(
    spec: ReadSpec,
    request: ReadRequest,
    monitor: Monitor = _UNMONITORED,
    fetches: Sequence[Fetch] = (),
) -> Iterator[BatchResult]:
    """Yield the request's batches, before any `map_batches`. It raises nothing: see `fatal`."""
    try:
        batch, began = 0, time.perf_counter()
        for part in fetched(spec.sources, request, fetches):
            waited, count = time.perf_counter() - began, len(part.request)
            maker = BatchMaker(spec.sources, part, monitor, batch, request.bounds[batch])
            for result in with_warnings(iter(maker)):
                result.fetch_seconds, result.fetched_bytes = waited / count, part.nbytes // count
                yield result
            monitor.enter(None)
            batch, began = batch + count, time.perf_counter()
    except Exception as error:
        yield BatchResult(fatal=wrap_error(error, "reading", skippable=False))


def map_batch(spec: ReadSpec, numbers: Sequence[int], result: BatchResult) -> BatchResult:
    """Apply those of the numbered `map_batches` that are for this batch's source."""
    for number in numbers if result.keys else ():
        step = spec.batch_maps[number]
        if next(iter(result.planned)) not in step.leaves:
            continue
        where = f"{step.batch_map.name}, on the batch that begins with key {result.keys[0]!r},"
        try:
            seed_all(seeds.for_batch_map(result.seed, number), step.generators)
            with result.timing(step.batch_map.name):
                result.batch = step.function(result.batch)
            if result.batch is None:
                raise WdsrayError(f"{where} returned None. It must return the batch")
        except Exception as error:
            return BatchResult(fatal=wrap_error(error, where, skippable=False))
    return result


def read_locally(spec: ReadSpec, request: ReadRequest) -> Iterator[BatchResult]:
    """Finished batches, each made when it is asked for. The caller's generators do not notice."""
    own = [held for source in spec.sources for held in source.generators]
    own += [held for step in spec.batch_maps for held in step.generators]
    results, maps = read(spec, request), range(len(spec.batch_maps))
    for _ in range(len(request)):
        with preserved(own):
            result = map_batch(spec, maps, next(results))
        yield result
        if result.fatal:
            return
