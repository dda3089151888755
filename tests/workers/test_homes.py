"""Which node fetches which bytes."""

import numpy as np

from wdsray.workers.ray_core.peers import STRETCH, homes


def test_homes_are_even_and_a_new_node_moves_only_its_share():
    shards = [f"shard {n // 20}" for n in range(20_000)]
    offsets, nodes = np.arange(20_000) % 20 * STRETCH, [f"node {n}" for n in range(21)]
    before, after = homes(shards, offsets, nodes[:20]), homes(shards, offsets, nodes)
    assert 850 < np.bincount(before).min() <= np.bincount(before).max() < 1150
    assert set(after[before != after]) == {20}
    assert (homes(shards, offsets + STRETCH - 1, nodes[19::-1]) == 19 - before).all()
