"""A first run over counted shards on an HTTP server: its delay, its bytes and its drift."""

from __future__ import annotations

import io
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import data, sides
from benchmarks.measure import Figures, measure

SHARDS, LATENCY = 10_000, 0.02
_SIDES, _SEEDS, _CLASS = ("wdsray", "webdataset"), 5, 1300
# The samples in a shard, and the side of their JPEGs. Without one, they are ImageNet's size.
KINDS = {"small": (256, None), "ImageNet": (1251, None), "LAION": (10_000, 256)}


def shards(kind: str, count: int = SHARDS) -> Path:
    """Many names for one shard: of 22 MB, of 106 MB like ImageNet's, or of 269 MB like LAION's."""
    each, side = KINDS[kind]

    def samples() -> Iterator[dict[str, bytes]]:
        jpegs = [sample["jpg"] for sample in islice(data._images(), 256)]
        jpegs = [_shrunk(jpeg, side) for jpeg in jpegs] if side else jpegs
        return ({"jpg": jpeg} for jpeg in islice(cycle(jpegs), each))

    shard = data._made(f"first-pass-{kind}", samples, each) / "000.tar"
    return data.linked(f"first-pass-{kind}-{count}", [shard] * count)


def _shrunk(jpeg: bytes, side: int) -> bytes:
    file = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize((side, side)).save(file, "JPEG", quality=92)
    return file.getvalue()


def _braces(count: int) -> str:
    return f"{{000000..{count - 1:06d}}}.tar"


def _ours(urls: str, kind: str, window: int) -> Any:
    import wdsray

    samples = wdsray.read(urls, counts=KINDS[kind][0]).window(window).shuffle()
    return sides.fused(samples).batch(sides.IMAGE_BATCH)


def _theirs(urls: str, window: int) -> Iterable[Any]:
    import webdataset

    samples = webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(window)
    return sides.in_workers(samples.map(sides.image_sample).batched(sides.IMAGE_BATCH))


def delay(side: str, urls: str, kind: str, window: int, batches: int) -> Figures:
    """Seconds to the first batch of tensors and to the last, with each side's own imports."""
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    began = time.perf_counter()
    loader = _ours(urls, kind, window).loader() if side == "wdsray" else _theirs(urls, window)
    times = [time.perf_counter() - began for _ in islice(sides.labels_of(loader), batches)]
    return {"first": times[0], "last": times[batches - 1]}


def first_batch(kind: str, window: int, batches: int = 100) -> Figures:
    """Both sides' delays on 10,000 shards, each in a fresh process with empty caches."""
    from tests.support.servers import http_server

    with http_server(shards(kind), latency=LATENCY) as server:
        arguments = server.url(_braces(SHARDS)), kind, window, batches
        ours, theirs = (measure("first_pass.delay", side, *arguments) for side in _SIDES)
    figures = {}
    for batch in ("first", "last"):
        figures |= {f"{batch}, wdsray": ours[batch], f"{batch}, webdataset": theirs[batch]}
        figures[f"{batch}, ratio"] = ours[batch] / theirs[batch]
    return figures


def in_step(urls: str, kind: str, window: int, ranks: int) -> Figures:
    """One pass by some ranks in step, and the longest wait for a step after the first."""
    batches, times, count = _ours(urls, kind, window), [time.perf_counter()], 0
    loaders = [
        sides.labels_of(batches.loader(number, ranks, tail="uneven")) for number in range(ranks)
    ]
    while step := [labels for loader in loaders for labels in islice(loader, 1)]:
        count += sum(map(len, step))
        times.append(time.perf_counter())
    rate = count / (times[-1] - times[0])
    return {"samples": count, "rate": rate, "longest wait": float(np.diff(times)[1:].max())}


def whole_pass(kind: str, count: int, window: int, ranks: int) -> Figures:
    """The bytes that a first pass fetches, over those of the shards."""
    from tests.support.servers import http_server

    folder = shards(kind, count)
    with http_server(folder, latency=LATENCY) as server:
        figures = measure("first_pass.in_step", server.url(_braces(count)), kind, window, ranks)
    if figures.pop("samples") != count * KINDS[kind][0]:
        raise AssertionError("the pass did not hold every sample")
    return figures | {"fetched": server.bytes / sum(s.stat().st_size for s in folder.iterdir())}


def _orders(each: int, window: int, count: int, seed: int) -> list[np.ndarray]:
    """Each side's first pass, as the samples' places in the shards. Nothing is read."""
    from webdataset.filters import shuffle

    import wdsray
    from wdsray.pipeline.planner import Planner

    folder = data.linked(f"drift-{count}", [data.template(100)] * count)
    ours = wdsray.read(folder, counts=each).window(window).shuffle(seed=seed)
    stream = np.random.default_rng(seed).permutation(np.arange(count * each).reshape(count, each))
    theirs = shuffle(window, rng=random.Random(seed))(iter(stream.ravel().tolist()))
    return [Planner(ours._pipeline).order.whole(0).ids, np.fromiter(theirs, int)]


def drift(each: int, window: int, count: int = 256) -> Figures:
    """On shards sorted by class, for a value that rises with the class and for a random one."""
    classes, size = np.arange(count * each) // _CLASS, sides.IMAGE_BATCH
    figures = defaultdict[str, float](float)
    for seed in range(_SEEDS):
        drawn = np.random.default_rng(seed).normal(size=len(classes))[classes]
        for side, ids in zip(_SIDES, _orders(each, window, count, seed), strict=True):
            for name, values in {"rising": classes, "random": drawn}.items():
                means = values[ids[: len(ids) // size * size]].reshape(-1, size).mean(axis=1)
                figures[f"{side}, {name}"] += means.var() * size / values.var() / _SEEDS
    return dict(figures)
