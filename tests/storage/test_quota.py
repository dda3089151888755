"""On a cluster, only one node asks the Hub for each shard."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.mocks import REPO, Cdn, Hub
from tests.support.servers import serving
from tests.support.storage_cases import expected, scattered
from wdsray.reader.resources import Readers
from wdsray.storage.access import Storage
from wdsray.storage.ranges import fetch
from wdsray.workers.ray_core import peers


@pytest.mark.parametrize("in_runs", [False, True])
def test_a_cluster_resolves_each_shard_once(shards, tmp_path, monkeypatch, in_runs):
    """A node is played by a cache folder of its own."""
    nodes = {f"node-{n}": Storage(cache_dir=tmp_path / f"node-{n}") for n in range(5)}

    def call(node, _, *arguments):
        return SimpleNamespace(result=lambda _: fetch(nodes[node], *arguments))

    monkeypatch.setattr(peers, "STRETCH", 10_000)
    monkeypatch.setattr(peers, "_Call", call)
    monkeypatch.setattr(peers.PeerFetch, "nodes", lambda _: list(nodes))
    with serving(Cdn(folder=shards)) as cdn, serving(Hub(folder=shards, cdn=cdn)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        listed = Storage().list(f"hf://{REPO}/*.tar")
        for seed, (node, storage) in enumerate(nodes.items()):
            here = SimpleNamespace(get_node_id=lambda node=node: node)
            monkeypatch.setattr(peers.ray, "get_runtime_context", lambda here=here: here)
            which, offsets, sizes = np.array(members := scattered(12, seed)).T
            runs = np.column_stack([offsets, offsets + 5000]) if in_runs else None
            found = peers.PeerFetch(Readers())(storage, listed, which, offsets, sizes, runs)
            assert found == expected(members)
        assert hub.calls("/resolve/") == 3
