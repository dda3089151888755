"""`to_ray`: an epoch as an ordinary Ray Dataset, and the way back to batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
import ray.data

from wdsray.api.samples import Samples
from wdsray.errors import WdsrayError
from wdsray.pipeline.planner import Planner
from wdsray.ray_data import rows, session, settings
from wdsray.ray_data.datasource import BatchDatasource, Datasource
from wdsray.ray_data.errors import unwrap
from wdsray.ray_data.read_tasks import Emit, Planned
from wdsray.ray_data.remote import Stage, stages_of
from wdsray.reader.resources import Readers
from wdsray.reader.result import BatchResult

_ARRAY_COLUMNS = 4


def of_samples(samples: Samples, epoch: int) -> ray.data.Dataset:
    session.connect()
    pipeline = samples._pipeline
    return read(Datasource(samples, epoch), pipeline.readers, ordered=pipeline.traits.varies)


def of_batches(planner: Planner, epoch: int, form: str) -> ray.data.Dataset:
    session.connect()
    final, stages = _batch_blocks if form == "batches" else _sample_blocks, stages_of(planner.spec)
    source = BatchDatasource(Planned(planner, epoch), _batch_blocks if stages else final)
    data = read(source, planner.pipeline.readers, ordered=True)
    return source.job.reader.add_stages(data, partial(_after_stage, stages[-1:], final))


def read(
    source: ray.data.Datasource, readers: Readers, *, ordered: bool, blocks: int | None = None
) -> ray.data.Dataset:
    options = {"compute": ray.data.TaskPoolStrategy(readers.concurrency), **readers.options()}
    data = ray.data.read_datasource(source, override_num_blocks=blocks, **options)
    settings.apply(data.context, settings.ORDERED if ordered else {})
    return data


def results_in(data: ray.data.Dataset | ray.data.DataIterator) -> Iterator[BatchResult]:
    """The batches in a Dataset that has a row for each."""
    try:
        for block in data.iter_batches(batch_size=None, batch_format="pyarrow"):
            if len(block) and "batches" not in block.column_names:
                raise WdsrayError("iter_batches() needs a Dataset from Batches.to_ray()")
            yield from rows.unpack(block)
    except Exception as error:
        raise unwrap(error) from None


def _after_stage(
    last: tuple[Stage, ...], final: Emit, stage: Stage, _: pa.Table, results: Iterable[BatchResult]
) -> Iterator[pa.Table]:
    for result in results:
        if result.fatal:
            raise result.fatal
        yield from (final if stage in last else _batch_blocks)([result])


def _batch_blocks(results: Iterable[BatchResult]) -> Iterator[pa.Table]:
    return (rows.Packer([result], _ARRAY_COLUMNS).row() for result in results)


def _sample_blocks(results: Iterable[BatchResult]) -> Iterator[pa.Table]:
    return (rows.batch_rows(result.batch) for result in results)
