"""A cluster of several nodes: a head without CPUs, a trainer node and reader nodes."""

import json
import os
import signal
import time

import numpy as np
import pytest
import ray
import ray.train
from ray.cluster_utils import Cluster
from ray.train.torch import TorchTrainer

import wdsray
from tests.support.datasets import numbered, write_shards

READERS = wdsray.Readers(label_selector={"role": "reader"})
STORE = {"object_store_memory": 300 << 20}


@pytest.fixture(scope="module")
def nodes(no_cluster):
    """Shared, so the test that kills a node comes last."""
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **STORE}
    )
    try:
        cluster.connect()
        for _ in range(2):
            cluster.add_node(num_cpus=1, labels={"role": "reader"}, **STORE)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def traced(sample):
    time.sleep(0.01)
    node = ray.get_runtime_context().get_node_id()
    # Large enough to lie in the node's object store, and so to be lost with it.
    return {"noise": np.random.rand(20_000), "node": node, "process": os.getpid()}


def test_readers_decode_and_trainers_train(nodes, tmp_path):
    readers = {node.node_id for node in nodes.worker_nodes}
    trainer = nodes.add_node(num_cpus=3, resources={"trainer": 2}, **STORE).node_id
    samples = wdsray.read(write_shards(tmp_path / "data", numbered(120), 4), readers=READERS)
    batches = samples.map(traced).batch(4)

    def loop():
        decoded = sorted({n for batch in wdsray.train.get_loader(batches) for n in batch["node"]})
        found = {"trained": ray.get_runtime_context().get_node_id(), "decoded": decoded}
        (tmp_path / f"{ray.train.get_context().get_world_rank()}.json").write_text(
            json.dumps(found)
        )

    TorchTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"trainer": 1}),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert {rank["trained"] for rank in ranks} == {trainer}
    assert {node for rank in ranks for node in rank["decoded"]} == readers


def test_killing_a_reader_and_then_its_node_changes_no_batch(nodes, tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(480), 4), readers=READERS)
    batches = samples.shuffle().map(traced).batch(4)

    def summary(batch):
        return batch["__key__"], batch["noise"].sum()

    with batches.loader(format="numpy") as loader:
        calm = [summary(batch) for batch in loader]
    disturbed, dead = [], None
    with batches.loader(format="numpy") as loader:
        for step, batch in enumerate(loader):
            disturbed.append(summary(batch))
            if step == 15:
                os.kill(int(batch["process"][0]), signal.SIGKILL)
            if step == 40:
                dead = next(n for n in nodes.worker_nodes if n.node_id == batch["node"][0])
                nodes.remove_node(dead, allow_graceful=False)
    assert dead and disturbed == calm
