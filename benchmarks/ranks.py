"""A simulation of what one rank costs as the ranks grow in number.

The plan, the index and the requests to a local S3 server are real. Ray's cluster is made up.
"""

from __future__ import annotations

import json
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import ray

import wdsray
from benchmarks import data
from benchmarks.measure import Figures, measure
from benchmarks.scale import _forget_peak, _memory, link_index
from tests.support.servers import FileServer, http_server
from wdsray.loader.rank_plan import RankPlan
from wdsray.loader.sizing import RequestSizer
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.reader.request import ReadRequest
from wdsray.workers.ray_core import capacity
from wdsray.workers.ray_core.tasks import RayReadPool

SHARDS, PER_SHARD, BATCH, STEPS = 1000, 10_000, 256, 32
RANKS_ON_NODE, READING_CPUS = 8, 2  # The CPUs are for each rank.
BATCH_SECONDS, BATCH_BYTES = 0.2, BATCH * 224 * 224 * 3


def simulate(kind: str, ranks: int) -> Figures:
    """Rank 0's first steps over 10 million indexed samples, on a node with an empty cache."""
    with _bucket() as server, tempfile.TemporaryDirectory() as cache:
        samples = _read(*_urls(server), cache)
        batches = (samples.window(8192) if kind == "window" else samples).shuffle().batch(BATCH)
        server.reset()
        before, began = _forget_peak(), time.perf_counter()
        planner = Planner(batches._pipeline)
        plan = RankPlan(planner, RankSpec(0, ranks, "pad"), Position(), list)
        plan.advance(1)
        first = time.perf_counter()
        _, request = plan.advance(STEPS)
        figures = {
            "first step, s": first - began,
            "each later step, ms": (time.perf_counter() - first) / STEPS * 1e3,
            "megabytes": (_memory("VmHWM") - before) / 1e6,
            "listings": sum("list-type" in path for _, path in server.log),
            "index files": sum("list-type" not in path for _, path in server.log),
        }
        state = batches.loader(0, ranks, format="numpy", local=True).state_dict()
        figures["bytes that ranks compare"] = len(json.dumps(state))
    return figures | _on_ray(planner, request, ranks)


@contextmanager
def _bucket() -> Iterator[FileServer]:
    """Shards with an `index_dir`. The server takes no uploads, so it serves a node's own files."""
    shards = data.linked(f"synthetic-{SHARDS}x{PER_SHARD}", [data.template(PER_SHARD)] * SHARDS)
    with tempfile.TemporaryDirectory() as folder, http_server(Path(folder)) as server:
        Path(folder, "shards").symlink_to(shards)
        Path(folder, "index").mkdir()
        # In another process: this one would reuse the freed memory, and seem to need none.
        measure("ranks.generate", *_urls(server), folder)
        yield server


def generate(shards: str, index: str, cache: str) -> Figures:
    link_index(_read(shards, index, cache), Path(cache, "index"))
    return {}


def _urls(server: FileServer) -> tuple[str, str]:
    return server.s3_url("shards/*.tar"), server.s3_url("index/")


def _read(shards: str, index: str, cache: str) -> wdsray.Samples:
    return wdsray.read(shards, index_dir=index, cache_dir=cache)


def _on_ray(planner: Planner, request: ReadRequest, ranks: int) -> Figures:
    """The tasks for these steps, and what Ray's head sends while the rank waits for a minute."""
    with _cluster(ranks) as replies:
        pool = RayReadPool(planner.spec, planner.readers, ranks)
        sizer, start, tasks = RequestSizer(pool, None), 0, 0
        sizer.observe(request, STEPS, STEPS * BATCH_SECONDS, STEPS * BATCH_BYTES)
        sizer.batches_to_plan()
        while start < STEPS:
            start, tasks = start + len(sizer.next_task(request, start, tasks).shares), tasks + 1
        replies.clear()
        watch, now = capacity.Watch(planner.readers), time.monotonic()
        for waited in range(1, 61):
            with mock.patch.object(time, "monotonic", return_value=now + waited):
                watch.check(waited)
    return {"tasks a step": tasks / STEPS, "kB from the head, a minute's wait": sum(replies) / 1e3}


@contextmanager
def _cluster(ranks: int) -> Iterator[list[int]]:
    """Trainers' nodes and readers' nodes. It gives the size of each reply about them."""
    trainers, ids = range(-(-ranks // RANKS_ON_NODE)), (f"{number:056x}" for number in count())

    def node(labels: dict[str, str], cpus: int) -> dict[str, object]:
        return {"NodeID": next(ids), "Alive": True, "Labels": labels, "Resources": {"CPU": cpus}}

    nodes = [node({"wdsray/reads": "never"}, RANKS_ON_NODE) for _ in trainers]
    nodes += [node({}, READING_CPUS * RANKS_ON_NODE) for _ in trainers]
    group = {
        "state": "CREATED",
        "bundles": {rank: {"CPU": 1, "GPU": 1} for rank in range(ranks)},
        "bundles_to_node_id": {r: nodes[r // RANKS_ON_NODE]["NodeID"] for r in range(ranks)},
    }
    replies = []

    def replying(reply: object) -> mock.Mock:
        size = len(pickle.dumps(reply))
        return mock.Mock(side_effect=lambda: replies.append(size) or reply)

    store = {"object_store_memory": len(nodes) * 20e9}
    with (
        mock.patch.multiple(ray, nodes=replying(nodes), cluster_resources=replying(store)),
        mock.patch.object(ray.util, "placement_group_table", replying({"trainers": group})),
    ):
        yield replies
