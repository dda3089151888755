"""`write`: where pipelines end in new shards."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from wdsray.api.batches import Batches
from wdsray.api.samples import Samples
from wdsray.common import checks
from wdsray.pipeline.pipeline import Pipeline
from wdsray.workers.choice import uses_ray
from wdsray.writer.batch_input import of_batches
from wdsray.writer.inputs import WriteInput, of_iterable
from wdsray.writer.job import WriteJob
from wdsray.writer.output import Output
from wdsray.writer.pipeline_input import of_pipeline, on_this_machine
from wdsray.writer.shards import Bounds

if TYPE_CHECKING:
    import ray.data


def write(
    data: Samples | Batches | ray.data.Dataset | Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    *,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    overwrite: bool = False,
    filesystem: Any = None,
) -> list[str]:
    """Write tar shards, each with its index.

    Fields are encoded by extension, and bytes pass through. The shards depend only on the samples,
    their order and the two bounds. Each appears whole or not at all, and an interrupted call, made
    again, writes only the rest.

    Example:
        >>> urls = wdsray.write([{"__key__": "a", "txt": "hello"}], "out/part-%03d.tar")

    Args:
        data: `Samples`, of which the first epoch is written; `Batches`, which give a sample for
            each `__key__` after `map_batches`; a Ray Dataset with a `__key__`; or any iterable of
            dicts, in which a missing key is the dict's number.
        out: A pattern such as "s3://lab/out/part-%06d.tar", or a folder.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard, unless one sample is larger. With neither bound,
            256 MiB.
        overwrite: Start afresh, and delete every shard that fits the pattern. The inputs of
            a pipeline or of a Dataset never are.
        filesystem: A pyarrow or fsspec file system for `out`.

    Returns:
        The shards' URLs, without secrets.
    """
    return run(_opener(data), out, max_samples, max_bytes, overwrite, filesystem)["shards"]


def _opener(data: Any) -> Callable[[], WriteInput]:
    if isinstance(data, Samples):
        data._pipeline.require_end("write()")
        return partial(input_of, data._pipeline)
    if isinstance(data, Batches):
        data._pipeline.require_end("write()")
        return partial(of_batches, data._pipeline)
    if isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        from wdsray.ray_data.write_inputs import of_dataset

        return partial(of_dataset, data)
    if isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        raise TypeError("write() takes a DataFrame's rows as dicts: give frame.to_dict('records')")
    if isinstance(data, Mapping | str | bytes) or not _is_iterable(data):
        raise TypeError(
            "write() takes Samples, Batches, a Ray Dataset or an iterable of dicts, "
            f"not {type(data).__name__}"
        )
    return partial(of_iterable, data)


def input_of(pipeline: Pipeline, *, undot: bool = False) -> WriteInput:
    """Ray reads it if one runs, and otherwise this machine's processes."""
    if uses_ray([pipeline.readers]):
        from wdsray.ray_data import write_inputs

        return write_inputs.of_pipeline(pipeline, undot=undot)
    return of_pipeline(pipeline, on_this_machine, undot=undot)


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def run(
    source: Callable[[], WriteInput],
    out: str | os.PathLike[str] | Output,
    max_samples: int | None,
    max_bytes: int | None,
    overwrite: bool,
    filesystem: Any = None,
) -> dict[str, Any]:
    """Check the arguments, then open the source and write it. Returns the job's report."""
    bounds = Bounds.of(max_samples, max_bytes)
    checks.one_of("overwrite", overwrite, (True, False))
    output = Output.parse(out, filesystem)
    return WriteJob(source(), output, bounds, overwrite).run()
