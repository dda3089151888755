"""Ray Datasources for one epoch of samples, or of batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data

from wdsray.api.samples import Samples
from wdsray.api.sources import read
from wdsray.columns import selected
from wdsray.common import checks
from wdsray.pipeline.pipeline import ShardSource
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import rows
from wdsray.ray_data.read_tasks import Emit, Epoch, Planned, Streamed
from wdsray.reader.result import BatchResult
from wdsray.storage.urls import Urls


class Datasource(ray.data.Datasource):
    """One epoch of samples, for `ray.data.read_datasource`, with a row for each.

    Where no step orders, chooses or draws at random, it streams the shards and needs no index.
    A `limit` or a `select_columns` on the Dataset makes it fetch less.

    Example:
        >>> source = wdsray.Datasource(wdsray.read("screen").decode())
        >>> ray.data.read_datasource(source).select_columns(["cls"]).take(1)

    Args:
        samples: A pipeline; or URLs as for `wdsray.read`, whose fields then stay bytes.
        epoch: Which epoch.
    """

    def __init__(self, samples: Samples | Urls, epoch: int = 0) -> None:
        super().__init__()
        pipeline = (samples if isinstance(samples, Samples) else read(samples))._pipeline
        pipeline.require_end("A Dataset")
        checks.whole("epoch", epoch, 0)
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
        job = self._epoch.job(partial(_sample_blocks, columns), columns, per_task_row_limit)
        return self._epoch.tasks(job, parallelism, counted=True)


class BatchDatasource(ray.data.Datasource):
    """One epoch of batches, which `emit` turns into blocks."""

    def __init__(self, epoch: Planned, emit: Emit) -> None:
        super().__init__()
        self._epoch, self.job = epoch, epoch.job(emit)

    def estimate_inmemory_data_size(self) -> int:
        return self._epoch.nbytes

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        return self._epoch.tasks(self.job, parallelism, counted=False)


def _needs_no_index(leaf: ShardSource) -> bool:
    """Seeds depend on a sample's place among all, and channels are compared across shards."""
    return not (leaf.recipe.draws or leaf.shards.rule.channels or selected.needs_index(leaf))


def _sample_blocks(
    columns: tuple[str, ...] | None, results: Iterable[BatchResult]
) -> Iterator[pa.Table]:
    if samples := [sample for result in results for sample in result.batch]:
        yield rows.sample_rows(samples, columns)
