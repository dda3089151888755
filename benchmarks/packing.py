"""Planning at scale, for packed batches and for groups that never fill a piece."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

import wdsray
from benchmarks import data
from benchmarks.measure import measure
from benchmarks.scale import _forget_peak, _memory
from benchmarks.throughput import Figures
from wdsray.common.arrays import Ints
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import IndexJob, build
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import Selection

LENGTH, PER_SHARD, DISTINCT_SHARDS = 2048, 10_000, 10


def _lengths() -> Ints:
    """Log-normal, with a median of 400 and a sigma of 0.9, and at most a row."""
    drawn = np.random.default_rng(0).lognormal(np.log(400), 0.9, DISTINCT_SHARDS * PER_SHARD)
    return drawn.round().clip(1, LENGTH).astype(np.int64)


def _documents(shards: int) -> wdsray.Samples:
    """Links to a few shards, whose samples hold only their length, in `cls`."""

    def samples() -> Iterator[dict[str, bytes]]:
        return ({"cls": b"%d" % length} for length in _lengths())

    distinct = sorted(data._made("lengths", samples, PER_SHARD).glob("*.tar"))
    folder = data.linked(f"lengths-{shards}", distinct * (shards // DISTINCT_SHARDS))
    return wdsray.read(folder, index_dir=_index(shards))


def _index(shards: int) -> Path:
    return data.ROOT / f"lengths-{shards}-index"


def generate(shards: int) -> Figures:
    """Index the distinct shards, and link the others' index files to theirs."""
    pipeline, index = _documents(shards)._pipeline, _index(shards)
    shardset = pipeline.root.shards
    folder, listed = IndexFolder(shardset), shardset.storage.list(shardset.urls)
    for number, shard in enumerate(listed):
        if (twin := listed[number % DISTINCT_SHARDS]) is shard:
            for file, content in build(shardset, IndexJob(shard, ("cls",))).items():
                folder.save(file, content)
        else:
            (index / folder.index_name(shard)).symlink_to(folder.index_name(twin))
            (index / folder.column_name(shard, "cls")).symlink_to(folder.column_name(twin, "cls"))
    Planner(pipeline, ["cls"], local=True)
    (index / "done").touch()
    return {}


def planning(millions: int, split: bool, window: int | None) -> Figures:
    """Listing the shards, opening the index and laying out every row of an epoch."""
    shards = millions * 1_000_000 // PER_SHARD
    for count in (DISTINCT_SHARDS, shards):
        if not (_index(count) / "done").exists():
            measure("packing.generate", count)

    def plan(count: int) -> Selection:
        samples = _documents(count).window(window) if window else _documents(count)
        batches = samples.shuffle().batch_packed("cls", LENGTH, split=split)
        return Planner(batches._pipeline, local=True).order.whole(0)

    plan(DISTINCT_SHARDS)  # Imports are not planning.
    before, began = _forget_peak(), time.perf_counter()
    picks = plan(shards)
    seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
    figures = _quality(picks, np.resize(_lengths(), shards * PER_SHARD), split)
    del picks
    permutations = []
    for _ in range(3):
        began = time.perf_counter()
        np.random.default_rng(0).permutation(shards * PER_SHARD)
        permutations.append(time.perf_counter() - began)
    timing = {"seconds": seconds, "numpy": float(np.median(permutations))}
    return timing | figures | {"bytes": peak / (shards * PER_SHARD)}


def _quality(picks: Selection, lengths: Ints, split: bool) -> Figures:
    """The fill, and the attention balance on 8 ranks. Raises unless every token comes once."""
    starts, stops = picks.marks["start"], picks.marks["stop"]
    batches = np.repeat(np.arange(len(picks.sizes)), picks.sizes)
    used = np.bincount(batches, stops - starts)
    # A sample's pieces hold as many tokens as it has, and their positions add up to its own.
    for power in (1, 2):
        if (np.bincount(picks.ids, stops**power - starts**power) != lengths**power).any():
            raise AssertionError("tokens are lost or repeated")
    if used.max() > LENGTH or (split and used[:-1].min() < LENGTH):
        raise AssertionError("a row overflows, or has room that splitting should have filled")
    steps = np.bincount(batches, (stops - starts) ** 2)[: len(used) // 8 * 8].reshape(-1, 8)
    return {"fill": 100 * used.mean() / LENGTH, "balance": steps.mean() / steps.max(axis=1).mean()}


def pairs(count: int) -> Figures:
    """`window().shuffle().batch_by(size=4)` over groups of 2, which wait for the last window."""
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"{number:07d}" for number in range(count)]
        wdsray.write(({"__key__": key, "cls": b"0"} for key in keys), folder, max_samples=PER_SHARD)
        table = pa.table({"key": keys, "pair": np.arange(count) // 2})
        samples = wdsray.read(folder).join(table, on="key").window(8192).shuffle()
        planner = Planner(samples.batch_by("pair", 4)._pipeline, local=True)
        planner.order.parent.length(0)  # The join is not the carry.
        before, began = _forget_peak(), time.perf_counter()
        picks = planner.order.whole(0)
        seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
    if not np.array_equal(np.sort(picks.ids), np.arange(count)) or set(picks.sizes) != {2}:
        raise AssertionError("the pairs are not whole")
    return {"seconds": seconds, "megabytes": peak / 1e6}
