"""`write`: where pipelines end in new shards."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wdsray import checks
from wdsray.samples import Samples
from wdsray.writer.output import Output

if TYPE_CHECKING:
    import ray.data

    from wdsray.writer.sources import WriteInput

_DEFAULT_BYTES = 256 << 20


def write(
    data: Samples | ray.data.Dataset,
    out: str | os.PathLike[str],
    *,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    overwrite: bool = False,
    filesystem: Any = None,
) -> list[str]:
    """Write tar shards, each with its index, and return their URLs without secrets.

    Fields are encoded by extension, and bytes pass through. The shards depend only on the samples,
    their order and the two bounds. Each appears whole or not at all, and an interrupted call, made
    again, writes only the rest.

    Args:
        data: `Samples`, of which the first epoch is written, or a Ray Dataset with a `__key__`.
        out: A pattern such as "s3://lab/out/part-%06d.tar", or a folder.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard, unless one sample is larger. With neither bound,
            256 MiB.
        overwrite: Start afresh, and delete every shard that fits the pattern. Inputs never are.
        filesystem: A pyarrow or fsspec file system for `out`.
    """
    import ray.data

    from wdsray.writer.encoded import of_pipeline
    from wdsray.writer.sources import of_dataset

    if not isinstance(data, Samples | ray.data.Dataset):
        raise TypeError(f"write() takes Samples or a Ray Dataset, not {type(data).__name__}")

    if isinstance(data, Samples) and data._pipeline.traits.endless:
        raise ValueError("write() needs an end, and this has none: add with_epoch(n) or take(n)")

    def source() -> WriteInput:
        return of_pipeline(data._pipeline) if isinstance(data, Samples) else of_dataset(data)

    return run(source, out, max_samples, max_bytes, overwrite, filesystem)["shards"]


def run(
    source: Callable[[], WriteInput],
    out: str | os.PathLike[str],
    max_samples: int | None,
    max_bytes: int | None,
    overwrite: bool,
    filesystem: Any = None,
) -> dict[str, Any]:
    """Check the arguments, then open the source and write it. Returns the job's report."""
    from wdsray.writer.job import WriteJob

    samples = checks.whole_or_none("max_samples", max_samples)
    nbytes = checks.whole_or_none("max_bytes", max_bytes) or (samples and math.inf)
    checks.one_of("overwrite", overwrite, (True, False))
    output = Output.parse(out, filesystem)
    return WriteJob(
        source(), output, samples or math.inf, nbytes or _DEFAULT_BYTES, overwrite
    ).run()
