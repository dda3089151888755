"""A loader's steps from a Ray Dataset, in trips through the user's operators.

A trip is one execution of the Dataset, over some of this rank's steps within one epoch. Only one
runs at a time, since each needs its operators' actors. A task makes one block and ends, so that it
never holds a CPU while its trainer waits for another rank.
"""

from __future__ import annotations

import math
import pickle
import re
import threading
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa
import ray
import ray.data

from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError
from wdsray.loader.launcher import Ranks
from wdsray.loader.loader import Loader
from wdsray.loader.prefetch import Deliveries, Prefetcher
from wdsray.loader.rank_plan import Delivery, RankPlan
from wdsray.loader.tensors import Converter
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.ray_data.batch_source import ORIGIN, Origin, Output, cut_short
from wdsray.ray_data.exact import allow_objects
from wdsray.ray_data.read_tasks import Read, RemoteReader
from wdsray.ray_data.regroup_rows import results_in
from wdsray.ray_data.unwrap import unwrap
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.workers.ray_core import capacity
from wdsray.workers.ray_core.tasks import value_of
from wdsray.workers.reading import stages_of

# Samples in a trip, which is planned before it begins. The first is short, to begin soon.
_FIRST_TRIP, _LATER_TRIPS = 1 << 17, 1 << 20
# A task's stored bytes until some have been measured; then its decoded bytes and its time.
_FIRST_TASK_BYTES, _BLOCK_BYTES, _TASK_SECONDS = 8 << 20, 64 << 20, 1.0
_TASK_SAMPLES = 8192
# The rows that a limit cuts off look like those that a filter drops. Ray's statistics tell which.
_LIMIT = re.compile(r"^Operator \d+ limit=\d+", re.MULTILINE)


class DatasetFeed:
    """Gives a rank the batches of its own iterator over a Dataset from `Batches.to_ray`."""

    def __init__(
        self,
        iterator: ray.data.DataIterator,
        planner: Planner,
        rank_spec: RankSpec,
        converter: Converter,
    ) -> None:
        self._iterator, self._origin = iterator, origin_of(iterator)
        self._planner, self._rank_spec, self._converter = planner, rank_spec, converter
        self._stages = stages_of(planner.spec)
        self._watch = capacity.Watch([planner.pipeline.readers], [s.needs for s in self._stages])
        self._prefetcher: Prefetcher | None = None
        self._one_trip = threading.Lock()  # A stopped thread may still be ending its trip.
        self._task_bytes = float(_FIRST_TASK_BYTES)

    @cached_property
    def cpus(self) -> float:
        readers = self._planner.pipeline.readers
        return readers.concurrency or max(capacity.slots(readers), 1) / self._rank_spec.world_size

    @cached_property
    def _reader(self) -> RemoteReader:
        return RemoteReader.of(self._planner.spec, self._planner.readers)

    def get(self, position: Position) -> Delivery:
        if not self._prefetcher:
            self._prefetcher = Prefetcher(partial(self._steps, position), self._converter)
        if (step := self._prefetcher.get(self._watch.check)).last:
            self.pause()
        return step

    def pause(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()

    close = pause

    def _steps(self, position: Position, stopped: threading.Event) -> Deliveries:
        """The rest of the epoch."""
        trip: Generator[BatchResult, None, None] | None = None

        def read_aside(request: ReadRequest) -> list[BatchResult]:
            """For a stand-in. The trip in progress makes way, and begins again afterwards."""
            nonlocal trip
            if trip:
                trip.close()
            trip = None
            return list(self._trip(request, range(len(request))))

        planner, rank_spec, samples = self._planner, self._rank_spec, _FIRST_TRIP
        _, first = RankPlan(planner, rank_spec, position, read_aside).advance(1)
        plan = RankPlan(planner, rank_spec, position, read_aside)
        while not stopped.is_set():
            number, ranks = plan.position.batch + rank_spec.rank, rank_spec.world_size
            steps, request = plan.advance(math.ceil(samples / first.sizes[0]) if first else 1)
            if request is None:
                yield steps[0]
                return
            # A batch that pads the last step counts on past the epoch's end.
            trip = self._trip(request, range(number, number + ranks * len(steps), ranks))
            with closing(trip) as results:
                for step in steps:
                    filled = plan.fill(step, next(results))
                    if step.last:
                        next(results, None)  # So that Ray sees the trip through.
                    yield filled
                    if step.last:
                        return
                    if trip is None:
                        plan.position = step.after
                        break
            samples = _LATER_TRIPS

    def _trip(
        self, request: ReadRequest, numbers: Sequence[int]
    ) -> Generator[BatchResult, None, None]:
        name, log = uuid.uuid4().hex, self._reader.log
        accounts: dict[int, BatchResult] = {}
        seconds, nbytes, stored = 0.0, 0, 0

        def account_of(number: int) -> BatchResult | None:
            if number not in accounts:
                for posted in value_of(log.take.remote(name)):
                    accounts.update(pickle.loads(posted))
            return accounts.pop(number, None)

        def measured(blocks: Iterator[pa.Table]) -> Iterator[pa.Table]:
            nonlocal nbytes
            for block in blocks:
                nbytes += block.nbytes
                yield block
            if _LIMIT.search(self._iterator.stats()):
                raise cut_short()

        with self._one_trip:
            value_of(log.open.remote(name))
            context, tasks = self._iterator.get_context(), self._tasks(request, numbers, name)
            context.execution_options.preserve_order = True
            allow_objects(context)
            context.set_config(ORIGIN, replace(self._origin, trip=ray.put(tasks)))
            blocks = iter(self._iterator.iter_batches(batch_size=None, batch_format="pyarrow"))
            try:
                for result in results_in(measured(blocks), numbers, account_of, self._origin.rows):
                    seconds += result.fetch_seconds + result.decode_seconds
                    if stored := stored + result.fetched_bytes:
                        scale = max(seconds / _TASK_SECONDS, nbytes / _BLOCK_BYTES, 1e-9)
                        self._task_bytes = stored / scale
                    yield result
            except Exception as error:
                raise unwrap(error) from None
            finally:
                getattr(blocks, "close", bool)()
                context.set_config(ORIGIN, self._origin)
                if ray.is_initialized():
                    log.close.remote(name)

    def _tasks(
        self, request: ReadRequest, numbers: Sequence[int], trip: str
    ) -> list[ray.data.ReadTask]:
        output = Output(self._origin.rows, len(self._stages), self._reader.log, trip)
        samples = min(len(request.samples) / math.ceil(self.cpus), _TASK_SAMPLES)
        return [
            self._reader.task(partial(_block, output, request.part(*cut), numbers[slice(*cut)]))
            for cut in request.cuts(self._task_bytes, samples)
        ]


def _block(
    output: Output, request: ReadRequest, numbers: Sequence[int], read: Read
) -> Iterator[pa.Table]:
    return output(dict(zip(numbers, read(request), strict=False)))


def origin_of(iterator: ray.data.DataIterator) -> Origin:
    """Raises unless the iterator is this worker's own, over one of our Datasets."""
    if (origin := iterator.get_context().get_config(ORIGIN)) is None:
        raise WdsrayError(
            "get_loader() needs a Dataset that began with Batches.to_ray().\nFix: add a batch step "
            "before to_ray(); or read this one with ray.train.get_dataset_shard()"
        )
    if not origin.own:
        raise WdsrayError(
            "Ray's own split has dealt this Dataset out, which cuts batches and drops rows.\nFix: "
            "pass dataset_config=wdsray.train.DataConfig() to the trainer"
        )
    return origin


def loader_of(iterator: ray.data.DataIterator, ranks: Ranks, converter: Converter) -> Loader:
    origin = origin_of(iterator)
    planner = Planner(origin.pipeline.get(), threaded=True)
    loader = Loader(planner, ranks, converter, partial(DatasetFeed, iterator))
    loader.set_epoch(origin.epoch)
    return loader
