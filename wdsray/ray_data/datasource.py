"""The Ray Datasource: a list of read tasks whose blocks arrive in order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from wdsray.ray_data import cluster
from wdsray.ray_data.worker import prepare_worker
from wdsray.readers import Readers

Read = Callable[[], Iterable[pa.Table]]


class ShardDatasource(ray.data.Datasource):
    """Ray asks for the tasks several times, so they are made beforehand."""

    def __init__(self, reads: Sequence[Read]) -> None:
        super().__init__()
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        self._tasks = [ray.data.ReadTask(_Named(read), unknown) for read in reads]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, *args: Any, **kwargs: Any
    ) -> list[ray.data.ReadTask]:
        return self._tasks


class _Named:
    """Ray looks up a read function's `__name__`, which a `partial` lacks."""

    NAME = __name__ = "read_shards"

    def __init__(self, read: Read) -> None:
        self._read = read

    def __call__(self) -> Iterable[pa.Table]:
        prepare_worker()
        return self._read()


def dataset(reads: Sequence[Read], readers: Readers, concurrency: int | None) -> ray.data.Dataset:
    """The blocks of the reads, one read after another. A retried read must repeat its blocks."""
    cluster.connect()
    # A task for many small samples is large because it lists them, not by mistake.
    warnings.filterwarnings("ignore", f"The serialized size of .* named '{_Named.NAME}'")
    data = ray.data.read_datasource(
        ShardDatasource(reads or [lambda: [pa.table({})]]),
        override_num_blocks=max(len(reads), 1),
        compute=ray.data.TaskPoolStrategy(concurrency and min(concurrency, max(len(reads), 1))),
        **readers.options(),
    )
    data.context.execution_options.preserve_order = True
    data.context.execution_no_progress_timeout_s = -1  # A trainer may pause for hours.
    data.context.max_errored_blocks = 0  # Whatever the user has set for other datasets.
    return data
