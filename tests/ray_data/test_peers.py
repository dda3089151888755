"""Nodes with caches of their own fetch each byte once between them."""

import gzip
import os

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import wdsray
from tests.support.datasets import write_shards
from tests.support.servers import http_server
from wdsray.ray_data.peers import STRETCH, homes

COUNT, SHARDS = 1920, 12
READERS = wdsray.Readers(label_selector={"role": "reader"})
STORE = {"object_store_memory": 200 << 20}


def test_homes_are_even_and_a_new_node_moves_only_its_share():
    shards = [f"shard {n // 20}" for n in range(20_000)]
    offsets, nodes = np.arange(20_000) % 20 * STRETCH, [f"node {n}" for n in range(21)]
    before, after = homes(shards, offsets, nodes[:20]), homes(shards, offsets, nodes)
    assert 850 < np.bincount(before).min() <= np.bincount(before).max() < 1150
    assert set(after[before != after]) == {20}
    assert (homes(shards, offsets + STRETCH - 1, nodes[19::-1]) == 19 - before).all()


@pytest.fixture(scope="module")
def nodes(no_cluster, tmp_path_factory):
    """Shared, so the test that kills a node comes last."""
    head = {"num_cpus": 0, "include_dashboard": False, **STORE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.connect()
        for _ in range(3):
            own = {"WDSRAY_CACHE_DIR": str(tmp_path_factory.mktemp("node"))}
            cluster.add_node(num_cpus=1, labels={"role": "reader"}, env_vars=own, **STORE)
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
    return sample | {"cache": os.environ["WDSRAY_CACHE_DIR"]}


def pipeline(urls):
    return wdsray.read(urls, readers=READERS).window(960).shuffle().map(traced).batch(16)


def contents(batches):
    return [(batch["__key__"], batch["bin"]) for batch in batches]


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
    assert len({cache for batch in found for cache in batch["cache"]}) == 3
    assert (0 if compressed else 0.8) < ratio <= 1.2  # Indexing leaves copies on some nodes.


def test_losing_a_server_and_then_a_node_changes_no_batch(nodes, server):
    calm = contents(pipeline(server.folder / "*.tar").loader(format="numpy", local=True))
    found = []
    with pipeline(server.s3_url("*.tar")).loader(format="numpy", prefetch_bytes=1 << 20) as loader:
        for step, batch in enumerate(loader):
            found.append(batch)
            if step == 5:
                named = ray.util.list_named_actors(all_namespaces=True)
                servers = [actor for actor in named if actor["name"].startswith("cache-")]
                ray.kill(ray.get_actor(**servers[0]))
            if step == 30:
                nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
    assert contents(found) == calm
