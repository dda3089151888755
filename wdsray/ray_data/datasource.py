"""One epoch of samples as a Ray Datasource."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data

from wdsray.columns.indexed import ShardSource
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import autoscaling, rows
from wdsray.ray_data.read_tasks import Epoch, Planned, Streamed
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult
from wdsray.workers.ray_core import session


class SampleDatasource(ray.data.Datasource):
    """A row for each sample. `wdsray.Datasource` is this, with its arguments checked."""

    def __init__(self, pipeline: Pipeline, epoch: int) -> None:
        super().__init__()
        self._projection_map: dict[str, str] | None = None
        leaf = pipeline.root
        if isinstance(leaf, ShardSource) and not pipeline.steps and _needs_no_index(leaf):
            self._epoch: Epoch = Streamed(leaf)
        else:
            self._epoch = Planned(Planner(pipeline), epoch)

    def get_name(self) -> str:
        return "Shards"

    def supports_projection_pushdown(self) -> bool:
        return True

    def estimate_inmemory_data_size(self) -> int:
        """The bytes as stored. Decoding makes most media larger."""
        return self._epoch.nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, *_: Any, **__: Any
    ) -> list[ray.data.ReadTask]:
        columns = None if self._projection_map is None else tuple(self._projection_map)
        return self._epoch.tasks(
            parallelism, partial(_blocks, columns), columns, per_task_row_limit
        )


def read(
    source: ray.data.Datasource,
    readers: Readers,
    *,
    ordered: bool,
    blocks: int | None = None,
    final: bool = False,
) -> ray.data.Dataset:
    """A Dataset whose read tasks run where `readers` says. No operator follows a `final` one."""
    session.connect()
    autoscaling.start_shared_actors()
    options = {"compute": ray.data.TaskPoolStrategy(readers.concurrency), **readers.options()}
    data = ray.data.read_datasource(source, override_num_blocks=blocks, **options)
    data.context.execution_options.preserve_order |= ordered
    if final:
        autoscaling.confine(data, readers)
    return data


def _needs_no_index(leaf: ShardSource) -> bool:
    """Seeds depend on a sample's place among all, and channels are compared across shards."""
    return not (leaf.recipe.draws or leaf.shards.rule.channels or leaf.selects_columns)


def _blocks(columns: tuple[str, ...] | None, results: dict[int, BatchResult]) -> Iterator[pa.Table]:
    yield rows.of_samples([one for result in results.values() for one in result.batch], columns)
