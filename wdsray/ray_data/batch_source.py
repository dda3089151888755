"""`Batches.to_ray`: a Dataset whose read tasks are chosen anew each time that it is run.

By itself it reads one epoch. A loader instead puts the tasks of its next trip in the Dataset's
context, which Ray Data hands to the Datasource when the trip begins.
"""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from wdsray.errors import WdsrayError
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import datasource, rows
from wdsray.ray_data.read_tasks import Planned, metadata
from wdsray.ray_data.task_log import attempt, task_log
from wdsray.reader.result import BatchResult
from wdsray.workers.ray_core import session
from wdsray.workers.ray_core.tasks import Shared, reader_on_ray, shared, value_of
from wdsray.workers.reading import stages_of

ORIGIN = "wdsray"  # In a Dataset's context.

_TASKS = 200  # For a whole epoch, as Ray Data makes by default.
_STAGE_ATTEMPTS = 3


@dataclass(frozen=True)
class Origin:
    """Where a Dataset came from. Its context keeps this through every operator.

    Attributes:
        source: Tells its Datasource from others that a union or a join brings in.
        pipeline: That of the `Batches`.
        epoch: The argument of `to_ray`.
        rows: Likewise.
        own: Whether `DataConfig` has given each worker all of it, for a loader to take its share.
        trip: The read tasks of that loader's next trip.
    """

    source: str
    pipeline: Shared
    epoch: int
    rows: rows.Rows
    own: bool = False
    trip: ray.ObjectRef | None = None


@dataclass(frozen=True)
class Output:
    """Turns results into a block: for the next of our stages, or as the Dataset's rows.

    Attributes:
        rows: What a row is.
        stages: How many of our stages are still to come.
        log: The `TaskLog`.
        trip: The name under which a loader expects each batch's account there, if one does.
    """

    rows: rows.Rows
    stages: int
    log: Any
    trip: str | None = None

    def __call__(self, results: dict[int, BatchResult]) -> Iterator[pa.Table]:
        if self.stages:
            cell = cloudpickle.dumps((self, results))
            yield pa.table({"results": pa.array([cell], pa.large_binary())})
            return
        if not self.trip and (fatal := next((r.fatal for r in results.values() if r.fatal), None)):
            raise fatal
        batches = {number: result.batch for number, result in results.items() if result.keys}
        block = rows.of_batches(batches, self.rows) if batches else pa.table({})
        if self.trip:  # Before the rows, so that a loader that has those finds their accounts.
            accounts = {
                number: replace(result, batch=rows.Form.of(result.batch, self.rows))
                for number, result in results.items()
            }
            value_of(self.log.post.remote(self.trip, pickle.dumps(accounts)))
        yield block


class BatchDatasource(ray.data.Datasource):
    def __init__(self, planner: Planner, origin: Origin) -> None:
        super().__init__()
        self._planner: Planner | None = planner
        self._origin, self._files = origin, [shard.name for shard in planner.shards]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planner": None}

    def get_name(self) -> str:
        return "Shards"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: ray.data.DataContext | None = None,
    ) -> list[ray.data.ReadTask]:
        if data_context is None:  # Ray only wants to see the metadata.
            return [ray.data.ReadTask(self._read_all, metadata(None, None, self._files))]
        origin = data_context.get_config(ORIGIN)
        if not origin or origin.source != self._origin.source or not origin.own:
            return self._whole_epoch()
        if origin.trip is None:
            raise WdsrayError(
                "Under wdsray.train.DataConfig, every worker would read all of this Dataset.\n"
                "Fix: take this worker's share with wdsray.train.get_loader(name)"
            )
        if per_task_row_limit is not None:
            raise cut_short()
        return ray.get(origin.trip)

    def _whole_epoch(self) -> list[ray.data.ReadTask]:
        origin = self._origin
        planner = self._planner or Planner(origin.pipeline.get())
        planner.pipeline.require_end("A Dataset that is not read through get_loader()")
        output = Output(origin.rows, len(stages_of(planner.spec)), task_log())
        count = max(_TASKS, 2 * int(ray.cluster_resources().get("CPU", 0)))
        return Planned(planner, origin.epoch).tasks(count, output)

    def _read_all(self) -> Iterator[pa.Table]:
        return (block for task in self._whole_epoch() for block in task())


def cut_short() -> WdsrayError:
    return WdsrayError(
        "The Dataset ended before all its batches were read, as it does after limit() or "
        "materialize().\nFix: leave that operator out. To shorten an epoch, use take(n) or "
        "with_epoch(n) before to_ray()"
    )


@dataclass(frozen=True)
class MapStage:
    """An operator that applies our `map_batches`, to the one row that holds a task's results."""

    reader: Shared
    numbers: range

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for cell in block["results"] if len(block) else ():
            output, results = pickle.loads(cell.as_buffer())
            first = next((result.keys[0] for result in results.values() if result.keys), None)
            with attempt(output.log, _STAGE_ATTEMPTS, f"in map_batches, near the key {first!r}"):
                reader = self.reader.get()
                results = {n: reader.map_one(self.numbers, one) for n, one in results.items()}
            yield from replace(output, stages=output.stages - 1)(results)


def dataset(planner: Planner, epoch: int, form: rows.Rows) -> ray.data.Dataset:
    session.connect()
    pipeline, stages = planner.pipeline, stages_of(planner.spec)
    origin = Origin(uuid.uuid4().hex, shared(pipeline), epoch, form)
    # One block is asked for, or Ray would cut the blocks of the tasks that we give it anyway.
    data = datasource.read(
        BatchDatasource(planner, origin), pipeline.readers, ordered=True, blocks=1
    )
    data.context.set_config(ORIGIN, origin)
    for stage in stages:
        reader = shared(reader_on_ray(planner.spec, planner.readers))
        options: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        options |= {"num_cpus": stage.needs.num_cpus, "num_gpus": stage.needs.demand().get("GPU")}
        if stage.needs.concurrency:
            options["compute"] = ray.data.ActorPoolStrategy(size=stage.needs.concurrency)
            data = data.map_batches(
                MapStage, fn_constructor_args=(reader, stage.numbers), **options
            )
        else:
            options["compute"] = ray.data.TaskPoolStrategy(stage.most_tasks)
            data = data.map_batches(MapStage(reader, stage.numbers).__call__, **options)
    return data
