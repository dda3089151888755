"""Planning `unique` for millions of samples. The shards are links, and their columns made up."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import wdsray
from benchmarks import data
from benchmarks.measure import Figures, measure
from benchmarks.scale import _forget_peak, _memory
from wdsray.common.arrays import Floats, Ints
from wdsray.index.column_parts import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.index.shard_index import MEMBER, SCHEMA, ShardIndex
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import ROW_BITS, ROW_MASK

SHARD = 10_000
_DIGITS = 32  # As many as an MD5 has.


def _folder(count: int) -> Path:
    return data.ROOT / f"choosing-{count}"


def _read(count: int, part: slice = slice(None)) -> wdsray.Samples:
    links = data.linked(f"choosing-{count}-links", [data.template(100)] * (count // SHARD))
    return wdsray.read(data.shards(links)[part], index_dir=_folder(count))


def _columns(count: int) -> tuple[Ints, Floats]:
    """Values, of which about one in nine repeats another, and scores."""
    rng = np.random.default_rng(0)
    return rng.integers(4 * count, size=count) * 0x9E3779B1, rng.random(count)


def _text(numbers: Ints) -> pa.Array:
    return pc.utf8_lpad(pa.array(numbers).cast(pa.large_string()), _DIGITS, "0")


def generate(count: int) -> Figures:
    shardset = _read(count)._pipeline.root.shards
    folder = IndexFolder(shardset)
    member = {"field": "json", "offset": 512, "size": 1, "channel": -1}
    members = pa.repeat(pa.scalar([member], pa.list_(MEMBER)), SHARD)
    rows = pa.record_batch([_text(np.arange(SHARD)).cast(pa.string()), members], schema=SCHEMA)
    parts = (column.reshape(-1, SHARD) for column in _columns(count))
    for shard, values, scores in zip(shardset.storage.list(shardset.urls), *parts, strict=True):
        index = ShardIndex(rows, {"json": SHARD}, (), shard.id, facts={"packed": False})
        folder.save(folder.index_name(shard), index.to_bytes())
        columns = _text(values).dictionary_encode(), pa.array(values), pa.array(scores)
        for name, column in zip(("json.md5", "json.hash", "json.score"), columns, strict=True):
            folder.save(folder.column_name(shard, name), ColumnPart(column, {}).to_bytes())
    for kind in KINDS.values():
        Planner(kind(count)._pipeline, local=True)  # This writes the summaries.
    (_folder(count) / "done").touch()
    return {}


def _halves(count: int) -> wdsray.Samples:
    half = count // SHARD // 2
    halves = [_read(count, slice(half)), _read(count, slice(half, None))]
    return wdsray.mix(halves, stop="all_exhausted_without_replacement")


KINDS: dict[str, Callable[[int], wdsray.Samples]] = {
    "text": lambda n: _read(n).unique("json.md5"),
    "integers": lambda n: _read(n).unique("json.hash"),
    "text, best": lambda n: _read(n).unique("json.md5", best="json.score"),
    "text, best, mixed": lambda n: _halves(n).unique("json.md5", best="json.score"),
}


def planning(kind: str, millions: float) -> Figures:
    """Opening the indexes, choosing the samples, and shuffling them for a first batch."""
    count = int(millions * 1_000_000)
    for size in (2 * SHARD, count):
        if not (_folder(size) / "done").exists():
            measure("choosing.generate", size)
    len(KINDS[kind](2 * SHARD))  # Imports are not planning.
    batches = KINDS[kind](count).shuffle().batch(256)
    before, began = _forget_peak(), time.perf_counter()
    order = Planner(batches._pipeline).order
    order.at(0, np.arange(1))
    seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before

    ids, (values, scores) = order.whole(0).ids, _columns(count)
    kept = np.sort((ids >> ROW_BITS) * (count // 2) + (ids & ROW_MASK))
    ranking = np.argsort(-scores) if "best" in kind else np.arange(count)
    expected = np.sort(ranking[np.unique(values[ranking], return_index=True)[1]])
    if not np.array_equal(kept, expected):
        raise AssertionError(
            f"{kind} kept {len(kept):,} samples, not the {len(expected):,} expected"
        )
    return {"seconds": seconds, "bytes": peak / count}
