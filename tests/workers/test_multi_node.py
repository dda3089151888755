"""A cluster of several nodes: a head for the trainer, and readers with caches of their own."""

import gzip
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import wdsray
from tests.support.datasets import write_shards
from tests.support.servers import http_server
from wdsray.reader.read import read
from wdsray.workers.ray_core import peers

COUNT, SHARDS = 1920, 12
READERS = wdsray.Readers(label_selector={"role": "reader"})
STORE_BYTES = 200 << 20
NODE = {"num_cpus": 1, "object_store_memory": STORE_BYTES, "include_log_monitor": False}


@pytest.fixture(scope="module")
def nodes(no_cluster, tmp_path_factory):
    """Shared, so the test that kills a node comes last."""
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    try:
        cluster.connect()
        for _ in range(3):
            own = {"WDSRAY_CACHE_DIR": str(tmp_path_factory.mktemp("node"))}
            cluster.add_node(labels={"role": "reader"}, env_vars=own, **NODE)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def server(tmp_path):
    rng = np.random.default_rng(0)
    samples = [{"__key__": f"{n:05d}", "bin": rng.bytes(10_000)} for n in range(COUNT)]
    write_shards(tmp_path, samples, SHARDS)
    with http_server(tmp_path) as server:
        yield server


def traced(sample):
    time.sleep(0.001)
    return sample | {"node": ray.get_runtime_context().get_node_id(), "process": os.getpid()}


def pipeline(urls):
    return wdsray.read(urls, readers=READERS).window(960).shuffle().map(traced).batch(16)


def contents(batches):
    return [(batch["__key__"], batch["bin"]) for batch in batches]


def decoders(batches):
    return {node for batch in batches for node in batch["node"]}


def four_ranks(batches):
    loaders = [batches.loader(rank, 4, format="numpy") for rank in range(4)]
    found = [batch for step in zip(*loaders, strict=True) for batch in step]
    for loader in loaders:
        loader.close()
    return found


@pytest.mark.parametrize("compressed", [False, True])
def test_three_nodes_and_four_ranks_fetch_each_byte_once(nodes, server, compressed):
    local = pipeline(server.folder / "*.tar").loader(format="numpy", local=True)
    for shard in list(server.folder.glob("*.tar")) if compressed else ():
        shard.with_suffix(".tgz").write_bytes(gzip.compress(shard.read_bytes(), 1))
    pattern = "*.tgz" if compressed else "*.tar"
    batches = pipeline(server.s3_url(pattern))
    len(batches)
    server.reset()
    found = four_ranks(batches)
    ratio = server.bytes / sum(shard.stat().st_size for shard in server.folder.glob(pattern))
    assert contents(found) == contents(local)
    assert decoders(found) == {node.node_id for node in nodes.worker_nodes}
    assert (0 if compressed else 0.8) < ratio <= 1.2  # Indexing leaves copies on some nodes.


@pytest.mark.parametrize("shuffled", [True, False])
def test_counted_shards_are_scanned_and_fetched_once_per_cluster(nodes, server, shuffled):
    def batches(urls):
        samples = wdsray.read(urls, counts=COUNT // 20, readers=READERS)
        return (samples.window(96).shuffle() if shuffled else samples).batch(16)

    samples = [{"__key__": f"{n:05d}", "bin": b"%5d" % n * 2000} for n in range(COUNT)]
    folder = Path(write_shards(server.folder / "counted", samples, 20))
    found = four_ranks(batches(server.url("counted/part-{000..019}.tar")))
    assert contents(found) == contents(batches(folder).loader(format="numpy", local=True))
    assert server.bytes == sum(shard.stat().st_size for shard in folder.iterdir())


def test_a_server_that_dies_while_it_is_looked_up_changes_no_batch(nodes, server, monkeypatch):
    def lost(**_):
        raise ValueError("Failed to look up actor")

    monkeypatch.setattr(peers._Server, "options", lost)
    monkeypatch.setattr(peers, "_silent", {})
    planner = pipeline(server.s3_url("*.tar"))._planner
    fetches, request = [peers.PeerFetch(READERS)], planner.request(0, np.arange(1))
    [result] = read(planner.spec, request, fetches=fetches)
    assert contents([result.batch]) == contents([pipeline(server.folder / "*.tar")[0]])
    assert peers._silent


def test_batches_larger_than_the_object_store_arrive(nodes, server):
    def grow(sample):
        return {"array": np.full(STORE_BYTES + 1, int(sample["__key__"]), np.uint8)}

    batches = wdsray.read(server.folder, readers=READERS).take(3).map(grow).batch(1)
    with batches.loader(format="numpy") as loader:
        assert [batch["array"][0, -1] for batch in loader] == [0, 1, 2]


def test_losing_a_server_a_reader_and_a_node_changes_no_batch(nodes, server):
    calm = contents(pipeline(server.folder / "*.tar").loader(format="numpy", local=True))
    found = []
    with pipeline(server.s3_url("*.tar")).loader(format="numpy", prefetch_bytes=4 << 20) as loader:
        for step, batch in enumerate(loader):
            found.append(batch)
            if step == 5:
                named = ray.util.list_named_actors(all_namespaces=True)
                servers = [actor for actor in named if actor["name"].startswith("cache-")]
                ray.kill(ray.get_actor(**servers[0]))
            if step == 15:
                os.kill(int(batch["process"][0]), signal.SIGKILL)
            if step == 40:  # The batches that lie in its object store are lost with it.
                [node] = (n for n in nodes.worker_nodes if n.node_id == batch["node"][0])
                nodes.remove_node(node, allow_graceful=False)
    assert contents(found) == calm
