"""Planning at scale, for packed batches, for buckets and for groups that never fill a piece."""

from __future__ import annotations

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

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
CONVERSATION_ROW = 4096
_PER_MILLION = 1_000_000 // PER_SHARD  # Shards.


def _lengths() -> Ints:
    """Log-normal, with a median of 400 and a sigma of 0.9, and at most a row."""
    drawn = np.random.default_rng(0).lognormal(np.log(400), 0.9, DISTINCT_SHARDS * PER_SHARD)
    return drawn.round().clip(1, LENGTH).astype(np.int64)


def _documents() -> Iterator[dict[str, bytes]]:
    return ({"cls": b"%d" % length} for length in _lengths())


def _pictures() -> Iterator[dict[str, bytes]]:
    """Blank images whose aspect ratios are log-normal around 1.15."""

    @cache
    def blank(width: int) -> bytes:
        Image.new("1", (width, 100)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    widths = np.random.default_rng(0).lognormal(np.log(115), 0.35, DISTINCT_SHARDS * PER_SHARD)
    return ({"png": blank(round(width))} for width in widths)


def _conversations() -> Iterator[dict[str, bytes]]:
    """30% are text alone, half have an image, and 20% have 2 to 12. An image is 64 tokens."""
    rng, count = np.random.default_rng(0), DISTINCT_SHARDS * PER_SHARD
    kinds = rng.choice(3, count, p=[0.3, 0.5, 0.2])
    images = np.where(kinds < 2, kinds, rng.integers(2, 13, count))
    text = 10 + rng.lognormal(np.log(np.where(images, 250, 600)), 0.85).astype(np.int64)
    tokens = np.minimum(text + 64 * images, CONVERSATION_ROW)
    pairs = zip(tokens, images, strict=True)
    return ({"json": b'{"tokens": %d, "images": %d}' % pair} for pair in pairs)


# The samples of a few distinct shards, and the columns that are indexed.
_DATA = {
    "lengths": (_documents, ("cls",)),
    "pictures": (_pictures, ("png.height", "png.width")),
    "conversations": (_conversations, ("json.tokens", "json.images")),
}


def _read(name: str, shards: int) -> wdsray.Samples:
    """Links to the distinct shards."""
    distinct = sorted(data._made(name, _DATA[name][0], PER_SHARD).glob("*.tar"))
    folder = data.linked(f"{name}-{shards}", distinct * (shards // DISTINCT_SHARDS))
    return wdsray.read(folder, index_dir=_index(name, shards))


def _index(name: str, shards: int) -> Path:
    return data.ROOT / f"{name}-{shards}-index"


def generate(name: str, shards: int) -> Figures:
    """Index the distinct shards, and link the others' index files to theirs."""
    pipeline, index, columns = _read(name, shards)._pipeline, _index(name, shards), _DATA[name][1]
    shardset = pipeline.root.shards
    folder, listed = IndexFolder(shardset), shardset.storage.list(shardset.urls)
    for number, shard in enumerate(listed):
        if (twin := listed[number % DISTINCT_SHARDS]) is shard:
            for file, content in build(shardset, IndexJob(shard, columns)).items():
                folder.save(file, content)
            continue
        (index / folder.index_name(shard)).symlink_to(folder.index_name(twin))
        for column in columns:
            (index / folder.column_name(shard, column)).symlink_to(folder.column_name(twin, column))
    Planner(pipeline, columns, local=True)
    (index / "done").touch()
    return {}


def _planned(
    name: str, shards: int, window: int | None, batch: Callable[[wdsray.Samples], wdsray.Batches]
) -> tuple[Selection, Figures]:
    """Listing the shards, opening the index and laying out every batch of an epoch."""
    for count in (DISTINCT_SHARDS, shards):
        if not (_index(name, count) / "done").exists():
            measure("packing.generate", name, count)

    def plan(count: int) -> Selection:
        samples = _read(name, count).window(window) if window else _read(name, count)
        return Planner(batch(samples.shuffle())._pipeline, local=True).order.whole(0)

    plan(DISTINCT_SHARDS)  # Imports are not planning.
    before, began = _forget_peak(), time.perf_counter()
    picks = plan(shards)
    seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
    permutations = []
    for _ in range(3):
        began = time.perf_counter()
        np.random.default_rng(0).permutation(shards * PER_SHARD)
        permutations.append(time.perf_counter() - began)
    timing = {"seconds": seconds, "numpy": float(np.median(permutations))}
    return picks, timing | {"bytes": peak / (shards * PER_SHARD)}


def planning(millions: int, split: bool, window: int | None) -> Figures:
    """Rows of documents."""
    picks, figures = _planned(
        "lengths",
        millions * _PER_MILLION,
        window,
        lambda s: s.batch_packed("cls", LENGTH, split=split),
    )
    return figures | _quality(picks, np.resize(_lengths(), millions * 1_000_000), split)


def conversations(shards: int, most: int, window: int | None) -> Figures:
    """Rows of conversations with at most so many images: how full they are of both."""
    limits, columns = {"json.images": most}, _DATA["conversations"][1]
    picks, figures = _planned(
        "conversations",
        shards,
        window,
        lambda s: s.batch_packed("json.tokens", CONVERSATION_ROW, limits=limits),
    )
    if not np.array_equal(np.sort(picks.ids), np.arange(shards * PER_SHARD)):
        raise AssertionError("samples are lost or repeated")
    rows = np.repeat(np.arange(len(picks.sizes)), picks.sizes)
    frame = _read("conversations", shards).metadata(*columns)
    tokens, images = (np.bincount(rows, frame[name].to_numpy()[picks.ids]) for name in columns)
    if tokens.max() > CONVERSATION_ROW or images.max() > most:
        raise AssertionError("a row is over its length or its limit")
    fills = {"fill": 100 * tokens.mean() / CONVERSATION_ROW, "limit": 100 * images.mean() / most}
    return {"seconds": figures["seconds"], **fills}


def buckets(millions: int, window: int | None) -> Figures:
    """Batches of 32 images, in the buckets of a megapixel."""
    picks, figures = _planned(
        "pictures",
        millions * _PER_MILLION,
        window,
        lambda s: s.batch_by_shape("png", 32, 1024 * 1024),
    )
    if not np.array_equal(np.sort(picks.ids), np.arange(millions * 1_000_000)):
        raise AssertionError("samples are lost or repeated")
    return figures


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
