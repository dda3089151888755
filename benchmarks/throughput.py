"""Measurements of loading. Each runs in a process of its own, and returns named figures."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tarfile
import time
from collections.abc import Iterable
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

import wdsray
from benchmarks import data, sides
from benchmarks.epochs import check
from benchmarks.measure import Figures
from wdsray.reader.fused import transform_all
from wdsray.workers.housekeeping import keep_freed_memory


def _decode(shards: list[str]) -> tuple[float, float]:
    """Images a second, one at a time and a batch at a time. The two take turns."""
    jpegs = []
    for shard in shards:
        with tarfile.open(shard) as tar:
            jpegs += [tar.extractfile(m).read() for m in tar if m.name.endswith(".jpg")]
    transform = wdsray.image.RandomResizedCrop(sides.SIZE, flip=True)
    seeds = np.random.default_rng(0).integers(1 << 63, size=2 * len(jpegs)).tolist()
    jpegs, limits, singly, batched = 2 * jpegs, wdsray.Limits(), 0.0, 0.0
    keep_freed_memory()
    for start in range(0, len(jpegs), 2 * sides.IMAGE_BATCH):
        one = slice(start, start + sides.IMAGE_BATCH)
        other = slice(one.stop, one.stop + sides.IMAGE_BATCH)
        began = time.perf_counter()
        for jpeg, seed in zip(jpegs[one], seeds[one], strict=True):
            transform(jpeg, seed)
        middle = time.perf_counter()
        filled = transform_all(transform, jpegs[other], seeds[other], limits)[1]
        singly, batched = singly + middle - began, batched + time.perf_counter() - middle
        if len(filled) < sides.IMAGE_BATCH:
            raise AssertionError("an image did not decode")
    return len(jpegs) / 2 / singly, len(jpegs) / 2 / batched


def bare() -> Figures:
    """The fused transform alone, on JPEGs in memory, in one process for each core."""
    cores, shards = len(os.sched_getaffinity(0)), data.shards(data.images())
    with multiprocessing.Pool(cores) as pool:
        rates = pool.map(_decode, [shards[core::cores] for core in range(cores)])
    return dict(zip(("rate", "batched rate"), np.sum(rates, axis=0).tolist(), strict=True))


def start_ray() -> None:
    """For figures of reading in Ray tasks."""
    import ray

    ray.init(include_dashboard=False)


def _image_batches() -> wdsray.Batches:
    return sides.fused(wdsray.read(data.images()).shuffle()).batch(sides.IMAGE_BATCH)


def _labels(batches: Iterable[Any]) -> list[list[int]]:
    return [labels.tolist() for labels in sides.labels_of(batches)]


def resume() -> Figures:
    """Seconds from making a loader to its first batch, with and without a state at 90%."""
    batches = _image_batches()
    with batches.loader() as loader:
        stream = iter(loader)
        before = _labels(islice(stream, round(0.9 * len(loader))))
        state = loader.state_dict()
        after = _labels(stream)
    check(before + after, data.IMAGES)
    expected = {"fresh": before[: len(after)], "resumed": after}
    seconds: dict[str, list[float]] = {"fresh": [], "resumed": []}
    for name in [*seconds] * 3:
        time.sleep(1)
        began = time.perf_counter()
        with batches.loader() as loader:
            if name == "resumed":
                loader.load_state_dict(state)
            stream = iter(loader)
            first = next(stream)
            seconds[name].append(time.perf_counter() - began)
            delivered = _labels(chain([first], islice(stream, len(after) - 1)))
        if delivered != expected[name]:
            raise AssertionError(f"a {name} loader gave other batches than the unbroken one")
    return {name: statistics.median(values) for name, values in seconds.items()}


def trainer() -> Figures:
    """The share of its time that a trainer waits, when it consumes at 70% of the loader's rate.

    It starts on a loader that has just been drained at full speed, so with nothing read ahead.
    """
    loader = _image_batches().loader()
    epochs = [_labels(loader)]
    began = time.perf_counter()
    epochs.append(_labels(loader))
    pause = (time.perf_counter() - began) / len(epochs[-1]) / 0.7
    began, busy = time.perf_counter(), 0.0
    for _ in range(3):
        epochs.append([])
        for labels in sides.labels_of(loader):
            epochs[-1].append(labels.tolist())
            step = time.perf_counter()
            time.sleep(pause)
            busy += time.perf_counter() - step
    waiting = 1 - busy / (time.perf_counter() - began)
    for delivered in epochs:
        check(delivered, data.IMAGES)
    return {"waiting": waiting}


def python_step(side: str, seconds: float) -> Figures:
    """How much longer a step of pure Python takes while a loader feeds it than by itself.

    The step leaves one of two cores free, and is long enough for that core to keep up.
    """

    def step(turns: int) -> None:
        total = 0
        for number in range(turns):
            total += number & 3

    def timed(steps: Iterable[Any], turns: int) -> float:
        began = time.perf_counter()
        for _ in steps:
            step(turns)
        return time.perf_counter() - began

    turns = round(seconds * 1e6 / timed([0], 10**6))
    epoch, count = getattr(sides, side)(), round(1.5 / seconds)
    batches = chain.from_iterable(epoch() for _ in repeat(None))
    slowdowns = []
    for _ in range(7):
        timed(islice(batches, count // 3), turns)
        fed = timed(islice(batches, count), turns)
        time.sleep(0.7)  # For the prefetching to come to rest.
        slowdowns.append(fed / timed(range(count), turns))
    return {"slowdown": statistics.median(slowdowns)}


def indexing(workload: str) -> Figures:
    """Samples a second on one core: building index files, and listing members with `tarfile`."""
    from wdsray.index.indexer import IndexJob, build

    folder = getattr(data, workload)()
    shardset = wdsray.read(folder)._pipeline.root.shards
    shards, ours, theirs = shardset.storage.list(shardset.urls), [], []
    for shard in shards:
        began = time.perf_counter()
        files = build(shardset, IndexJob(shard, ()))
        middle = time.perf_counter()
        with tarfile.open(shard.url) as tar:
            members = [(member.name, member.offset_data, member.size) for member in tar]
        ours.append(middle - began)
        theirs.append(time.perf_counter() - middle)
        if not isinstance(files, dict) or not members:
            raise AssertionError(files)
    count = {"images": data.IMAGES, "texts": data.TEXTS}[workload]
    return {"wdsray": count / sum(ours), "tarfile": count / sum(theirs)}
