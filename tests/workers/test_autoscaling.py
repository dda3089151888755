"""A cluster as cluster.yaml makes it: a head, a GPU node, and a reader that comes when asked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray._private.state import actors
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster

import wdsray
from tests.support.autoscaler import CLUSTER, launches
from tests.support.datasets import write_shards
from tests.support.trainers import dataset_loader
from tests.support.waiting import eventually
from wdsray.workers.ray_core import capacity
from wdsray.workers.ray_core.peers import PeerFetch


def node(kind, **resources):
    """As the launcher starts it, whose variables reach Ray's processes but no shell."""
    labels = {**CLUSTER["available_node_types"][kind]["labels"], "ray.io/node-group": kind}
    return {"labels": labels, "object_store_memory": 200 << 20, **resources}


@pytest.fixture(scope="module")
def nodes(no_cluster):
    head = node("head", num_cpus=0, include_dashboard=False)
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.connect()
        cluster.trainer = cluster.add_node(**node("trainer", num_cpus=1, num_gpus=1))
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def samples(tmp_path):
    rows = [{"__key__": f"{n}", "txt": b"a"} for n in range(8)]
    return wdsray.read(write_shards(tmp_path, rows, 2))


def state():
    return get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)


def where(_):
    return {"node": ray.get_runtime_context().get_node_id()}


def test_reading_waits_for_a_reader_and_asks_for_no_gpu_node(nodes, samples, monkeypatch):
    def read():
        with samples.map(where).batch(2).loader(format="numpy") as loader:
            return {node for batch in loader for node in batch["node"]}

    warnings = []
    monkeypatch.setattr(capacity, "_SHORT_SECONDS", 0)
    monkeypatch.setattr(capacity, "warn", warnings.append)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read)
        try:
            eventually(lambda: reading.done() or (warnings and state().pending_resource_requests))
            waiting = [group.request for group in state().pending_resource_requests]
        finally:
            reader = nodes.add_node(**node("reader", num_cpus=1))
    assert reading.result() == {reader.node_id}
    assert nodes.trainer.node_id not in PeerFetch(wdsray.Readers()).nodes()
    assert warnings[0].startswith("Waiting up to 1,200 s")
    assert launches(CLUSTER, waiting * 1000) == {"reader": 20}


def test_a_dataset_leaves_no_actor_on_the_trainers_node(nodes, samples):
    class Stage:
        def __call__(self, batch):
            return batch | where(batch)

    @ray.remote(num_gpus=1)
    def train(batches):
        with dataset_loader(batches.to_ray()) as loader:
            return {batch["node"] for batch in loader}

    used = ray.get(train.remote(samples.batch(4).map_batches(Stage)))
    assert used and nodes.trainer.node_id not in used
    lasting = [actor for actor in actors().values() if actor["IsDetached"]]
    assert {"_StatsActor", "ActorLocationTracker"} <= {a["ActorClassName"] for a in lasting}
    assert {actor["Address"]["NodeID"] for actor in lasting} == {nodes.head_node.node_id}


def test_a_dataset_asks_for_readers_unless_an_operator_needs_other_nodes(nodes, samples):
    def labels(**options):
        data = samples.batch(4).to_ray().map_batches(where, **options)
        [shard] = wdsray.train.DataConfig().configure({"train": data}, 1, None, None)
        return shard["train"].get_context().execution_options.label_selector

    assert labels() == wdsray.Readers().labels()
    assert labels(num_gpus=1, batch_size=1) is None
    assert labels(label_selector={"role": "trainer"}) is None
