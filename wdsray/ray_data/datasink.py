"""The Ray Datasink, and the encoding of a Dataset's rows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import Block, BlockAccessor

from wdsray.errors import WdsrayError, examples
from wdsray.ray_data.exact import plain, refuse_rounded
from wdsray.ray_data.rows import BATCH
from wdsray.reader.result import BatchResult
from wdsray.storage.urls import redact
from wdsray.writer.entries import Encoded, entry
from wdsray.writer.output import Output
from wdsray.writer.shards import Bounds, cut, store

_BYTES, _SAMPLES = 16 << 20, 2048  # Encoded at a time.


class Datasink(ray.data.Datasink):
    """Writes rows with a `__key__` as tar shards, for `Dataset.write_datasink`.

    Each of Ray's write tasks cuts its own shards, so `part-%06d.tar` gives `part-TASK-NUMBER.tar`
    and a task's last shard may be small. For even shards that can be resumed, use `wdsray.write`.

    Example:
        >>> dataset.write_datasink(sink := wdsray.Datasink("out", max_samples=1000))
        >>> samples = wdsray.read(sink.urls)

    Args:
        out: A pattern such as "s3://lab/out/part-%06d.tar", or a folder, with no shards yet.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard. With neither bound, 256 MiB.
        filesystem: A pyarrow or fsspec file system for `out`.

    Attributes:
        urls: The shards, without secrets, once the write is complete.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        max_samples: int | None = None,
        max_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self._output, self._bounds = (
            Output.parse(out, filesystem),
            Bounds.of(max_samples, max_bytes),
        )
        self.urls: list[str] = []

    def get_name(self) -> str:
        return "Shards"

    @property
    def min_rows_per_write(self) -> int | None:
        return self._bounds.samples if isinstance(self._bounds.samples, int) else None

    def on_write_start(self, *_: Any, **__: Any) -> None:
        output = self._output
        before, after = map(re.escape, re.split(r"%\d*d", output.pattern))
        names = output.storage.names(output.folder)
        if old := sorted(name for name in names if re.fullmatch(f"{before}[0-9-]+{after}", name)):
            raise WdsrayError(
                f"{redact(output.folder)!r} already has {examples(old, 3)}.\nFix: write elsewhere, "
                "or use wdsray.write(..., overwrite=True)"
            )
        self._all_tasks.mark_unfinished()

    @property
    def _all_tasks(self) -> Output:
        return replace(self._output, pattern=re.sub(r"%\d*d", r"\g<0>-%04d", self._output.pattern))

    def write(self, blocks: Iterable[Block], ctx: Any) -> list[str]:
        pattern = re.sub(r"%\d*d", lambda m: f"{m[0] % ctx.task_idx}-%04d", self._output.pattern)
        output, urls = replace(self._output, pattern=pattern), []
        stream = (encoded for block in blocks for encoded in encode_rows(block))
        for shard in filter(None, cut(stream, output, 0, self._bounds)):
            store(output, [shard])
            urls.append(redact(output.url(shard.number)))
        return urls

    def on_write_complete(self, write_result: Any) -> None:
        self._all_tasks.mark_finished()
        self.urls = sorted(url for urls in write_result.write_returns for url in urls)


def encode_rows(block: Block) -> Iterator[Encoded]:
    whole = BlockAccessor.for_block(block)
    if isinstance(block, pa.Table):
        refuse_rounded(block)
    count = whole.num_rows()
    step = max(min(count * _BYTES // max(whole.size_bytes(), 1), _SAMPLES), 1)
    for start in range(0, count, step):
        part = BlockAccessor.for_block(whole.slice(start, min(start + step, count)))
        rows = part.iter_rows(public_row_format=True)
        rows = ({name: plain(cell) for name, cell in row.items() if name != BATCH} for row in rows)
        yield Encoded.of(BatchResult([entry(row, 0, {}) for row in rows]))
