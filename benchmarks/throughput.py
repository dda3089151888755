"""Measurements of loading. Each runs in a process of its own, and returns named figures."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tarfile
import time
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import wdsray
from benchmarks import data, sides
from wdsray.ray_data.worker import keep_freed_memory
from wdsray.transforms.fused import transform_all

Figures = dict[str, float]

_TIMED_SECONDS = 9
_COPIES = 3


def check(batches: Iterable[Any], count: int, times: int = 1) -> None:
    counts = np.bincount(np.concatenate([np.asarray(batch) for batch in batches]), minlength=count)
    if len(counts) != count or (counts != times).any():
        raise AssertionError(f"{(counts != times).sum()} of {count} samples were lost or repeated")


def epochs(side: str, count: int) -> Figures:
    """The first epoch from a cold start and with no index, then further ones back to back."""
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    module, _, name = side.rpartition(".")
    make = getattr(import_module(f"benchmarks.{module or 'sides'}"), name)
    began = time.perf_counter()
    epoch = make()
    batches = iter(epoch())
    delivered = [[next(batches).tolist()]]
    first_batch = time.perf_counter() - began
    delivered[0] += [labels.tolist() for labels in batches]
    times = [time.perf_counter()]
    while times[-1] - times[0] < _TIMED_SECONDS:
        delivered.append([])
        for labels in epoch():
            delivered[-1].append(labels.tolist())
            times.append(time.perf_counter())
    rate = (len(delivered) - 1) * count / (time.perf_counter() - times[0])
    for labels in delivered:
        check(labels, count)
    return {
        "rate": rate,
        "longest wait": max(np.diff(times).tolist()),
        "first batch": first_batch,
        "first epoch": times[0] - began,
    }


def groups(side: str) -> Figures:
    """Like `epochs`, but on a Ray whose workers are up, so that its start hides neither side's."""
    import ray.data

    ray.init(include_dashboard=False)
    ray.data.range(8, override_num_blocks=8).map(lambda row: time.sleep(0.5) or row).materialize()
    return epochs(side, data.IMAGES)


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


def image_copies() -> Path:
    """The images under three sets of names, so that one long pass never meets a warm cache."""
    return data.linked("image-copies", sorted(data.images().glob("*.tar")) * _COPIES)


def windowed(urls: str) -> Figures:
    """One pass with the index present, timed from its first sixth on."""
    index = str(Path(os.environ["WDSRAY_CACHE_DIR"], "index"))
    samples = sides.fused(wdsray.read(urls, index_dir=index).window(2048).shuffle())
    loader, delivered, times = samples.batch(sides.IMAGE_BATCH).loader(), [], []
    for _, labels in loader:
        delivered.append(labels.tolist())
        times.append(time.perf_counter())
    check(delivered, data.IMAGES, _COPIES)
    skipped = len(times) // 6
    return {"rate": sum(map(len, delivered[skipped + 1 :])) / (times[-1] - times[skipped])}


def _image_batches() -> wdsray.Batches:
    return sides.fused(wdsray.read(data.images()).shuffle()).batch(sides.IMAGE_BATCH)


def resume() -> Figures:
    """Seconds from making a loader to its first batch, with and without a state at 90%."""
    batches = _image_batches()
    with batches.loader() as loader:
        for _ in zip(range(round(0.9 * len(loader))), loader, strict=False):
            state = loader.state_dict()
    seconds: dict[str, list[float]] = {"fresh": [], "resumed": []}
    for name in [*seconds] * 3:
        time.sleep(1)
        began = time.perf_counter()
        with batches.loader() as loader:
            if name == "resumed":
                loader.load_state_dict(state)
            next(iter(loader))
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in seconds.items()}


def trainer() -> Figures:
    """The share of its time that a trainer waits, when it consumes at 70% of the loader's rate.

    It starts on a loader that has just been drained at full speed, so with nothing read ahead.
    """
    loader = _image_batches().loader()
    sum(1 for _ in loader)
    began = time.perf_counter()
    steps = sum(1 for _ in loader)
    pause = (time.perf_counter() - began) / steps / 0.7
    began, busy = time.perf_counter(), 0.0
    for _ in range(3):
        for _ in loader:
            step = time.perf_counter()
            time.sleep(pause)
            busy += time.perf_counter() - step
    return {"waiting": 1 - busy / (time.perf_counter() - began)}


def indexing(workload: str) -> Figures:
    """Samples a second on one core: building index files, and listing members with `tarfile`."""
    from wdsray.index.build import IndexJob, build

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
