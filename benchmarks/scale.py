"""Measurements at scale, on synthetic data sets: many links to one shard and to its index."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import wdsray
from benchmarks import data, sides
from benchmarks.epochs import check
from benchmarks.measure import Figures, measure
from benchmarks.throughput import start_ray
from wdsray.index.folder import IndexFolder
from wdsray.index.indexer import IndexJob, build
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec

GROUP = "group.txt"


def synthetic(shards: int, samples: int) -> wdsray.Samples:
    """`shards` shards of `samples` each, with their index in place."""
    if not (_index(shards, samples) / "done").exists():
        # In another process: this one would reuse the freed memory, and seem to need none.
        measure("scale.generate", shards, samples)
    return _read(shards, samples)


def generate(shards: int, samples: int) -> Figures:
    link_index(_read(shards, samples), _index(shards, samples))
    (_index(shards, samples) / "done").touch()
    return {}


def link_index(read: wdsray.Samples, index: Path) -> None:
    """Index the first shard into the folder `index`, and link the others' files to its."""
    shardset = read._pipeline.root.shards
    folder, (first, *rest) = IndexFolder(shardset), shardset.storage.list(shardset.urls)
    for file, content in build(shardset, IndexJob(first, (GROUP,))).items():
        folder.save(file, content)
    for shard in rest:
        (index / folder.index_name(shard)).symlink_to(folder.index_name(first))
        (index / folder.column_name(shard, GROUP)).symlink_to(folder.column_name(first, GROUP))
    Planner(read._pipeline, [GROUP])


def _index(shards: int, samples: int) -> Path:
    return data.ROOT / f"synthetic-{shards}x{samples}-index"


def _read(shards: int, samples: int) -> wdsray.Samples:
    folder = data.linked(f"synthetic-{shards}x{samples}", [data.template(samples)] * shards)
    return wdsray.read(folder, index_dir=_index(shards, samples))


def _memory(name: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))


def _forget_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def _pipeline(kind: str, shards: int) -> wdsray.Batches:
    samples = synthetic(shards, 10_000).shuffle()
    return samples.batch(256) if kind == "shuffled" else samples.batch_by(GROUP, 256)


def planning(kind: str, millions: int) -> Figures:
    """Listing the shards, opening the index and laying out every batch of an epoch."""
    count = millions * 1_000_000
    Planner(_pipeline(kind, 1)._pipeline).order.whole(0)  # Imports are not planning.
    batches, before = _pipeline(kind, millions * 100), _forget_peak()
    began = time.perf_counter()
    picks = Planner(batches._pipeline).order.whole(0)
    seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
    check([picks.ids], count)
    del picks
    began = time.perf_counter()
    np.random.default_rng(0).permutation(count)
    return {"seconds": seconds, "numpy": time.perf_counter() - began, "bytes": peak / count}


def one_rank(ranks: int) -> Figures:
    """All that rank 0 computes for an epoch of 10 million: the plan, and its samples' ranges."""
    batches = _pipeline("shuffled", 1000)
    began = time.perf_counter()
    planner, rank_spec, position = Planner(batches._pipeline), RankSpec(0, ranks, "pad"), Position()
    while True:
        hand = rank_spec.deal(planner.order, position, 1024)
        planner.request(0, hand.numbers)
        if hand.final:
            return {"seconds": time.perf_counter() - began}
        position = Position(0, 0, int(hand.dealt[-1]))


def first_window(shards: int, samples: int) -> Figures:
    """Time and this process's memory up to the first batch, on a Ray that is up."""
    with synthetic(1, 100).batch(1).loader(format="numpy") as loader:
        list(loader)
    batches = synthetic(shards, samples).window(8192).shuffle().decode().batch(256)
    before, began = _forget_peak(), time.perf_counter()
    with batches.loader(format="numpy") as loader:
        size = len(next(iter(loader))["cls"])
        seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
        if size != 256 or len(loader) != -(-shards * samples // 256):
            raise AssertionError((size, len(loader)))
    return {"seconds": seconds, "megabytes": peak / 1e6}


def fifty_epochs() -> Figures:
    """Megabytes in the trainer's process and in that and all of Ray's: in all, and in heaps."""
    start_ray()
    epoch, own, found = sides.wdsray_text(), psutil.Process(), {}
    for number in range(1, 51):
        check([labels.tolist() for labels in epoch()], data.TEXTS)
        if number in (5, 10, 20, 50):
            sizes = {}
            for process in (own, *own.children(recursive=True)):
                with suppress(psutil.NoSuchProcess, FileNotFoundError):  # Ray ends idle workers.
                    sizes[process] = process.memory_full_info().pss, _memory("RssAnon", process.pid)
            totals = {"trainer": sizes[own], "all": np.sum([*sizes.values()], axis=0).tolist()}
            for who, (whole, heap) in totals.items():
                found[f"{who}, epoch {number}"] = whole / 1e6
                found[f"heap of {who}, epoch {number}"] = heap / 1e6
    return found


def eight_idle_ranks() -> Figures:
    """What Ray Train and torch take by themselves, to compare with `eight_ranks`."""
    import ray
    import torch.distributed

    def loop() -> None:
        torch.distributed.barrier()
        time.sleep(5)  # Until Ray Train has started all of its own actors.

    ray.init(num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        _fit_on_eight(loop, folder)
    return {}


def _fit_on_eight(loop: Callable[[], None], folder: str) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=8, resources_per_worker={"CPU": 0.125})
    TorchTrainer(loop, scaling_config=scaling, run_config=RunConfig(storage_path=folder)).fit()


def eight_ranks(in_step: bool) -> Figures:
    """Eight Ray Train workers and one spare CPU, with a barrier at each step or with none."""
    import ray.train
    import torch.distributed

    ray.init(num_cpus=2, include_dashboard=False)
    batches = sides.fused(wdsray.read(data.images()).shuffle()).batch(sides.IMAGE_BATCH)
    len(batches)

    def loop() -> None:
        loader, labels = wdsray.train.get_loader(batches), []
        times = [time.perf_counter()]
        for _, batch in loader:
            labels += batch.tolist()
            if in_step:
                torch.distributed.barrier()
            times.append(time.perf_counter())
        found = {"labels": labels, "times": times}
        Path(folder, f"{ray.train.get_context().get_world_rank()}.json").write_text(
            json.dumps(found)
        )
        ray.train.report({})

    with tempfile.TemporaryDirectory() as folder:
        _fit_on_eight(loop, folder)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(8)]
    check([rank["labels"] for rank in ranks], data.IMAGES)
    seconds = [rank["times"][-1] - rank["times"][0] for rank in ranks]
    gap = max(np.diff(rank["times"][1:]).max() for rank in ranks)
    first = max(rank["times"][1] - rank["times"][0] for rank in ranks)
    return {"fastest": min(seconds), "slowest": max(seconds), "first": first, "longest gap": gap}
