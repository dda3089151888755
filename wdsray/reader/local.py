"""The reader as the calling process uses it."""

from __future__ import annotations

from collections.abc import Iterator

from wdsray.common.generators import preserved
from wdsray.reader.read import map_batch, read
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import ReadSpec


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
