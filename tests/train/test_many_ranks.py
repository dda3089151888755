"""What must not be done again by each of a thousand ranks."""

from unittest import mock

import pytest
import ray
import ray.train.collective

import wdsray
from tests.support.datasets import numbered, write_shards
from wdsray.train import ray_train
from wdsray.workers.ray_core import capacity


@pytest.mark.parametrize("worker", [0, 1])
def test_the_first_worker_builds_a_shared_index_while_the_others_wait(
    worker, tmp_path, monkeypatch
):
    index, built = tmp_path / "index", []
    batches = wdsray.read(write_shards(tmp_path / "in", numbered(8), 2), index_dir=index).batch(2)
    monkeypatch.setattr(ray_train, "_place", lambda: (worker, 2))
    with mock.patch.multiple(
        ray.train.collective,
        barrier=lambda: built.append(len(list(index.glob("*.index")))),
        broadcast_from_rank_zero=lambda value: value,
    ):
        assert len(wdsray.train.get_loader(batches, format="numpy", local=True)) == 2
    assert built == [0 if worker else 2]


@pytest.mark.parametrize(("nodes", "looks"), [(4, 60), (240, 2)])
def test_a_waiting_rank_asks_less_often_about_a_larger_cluster(nodes, looks, monkeypatch):
    node = {"NodeID": "a", "Alive": True, "Labels": {}, "Resources": {"CPU": 1}}
    monkeypatch.setattr(ray, "nodes", lambda: [node] * nodes)
    monkeypatch.setattr(ray.util, "placement_group_table", groups := mock.Mock(return_value={}))
    monkeypatch.setattr(capacity, "time", clock := mock.Mock())
    watch = capacity.Watch([wdsray.Readers()])
    for second in range(60):
        clock.monotonic.return_value = second
        assert watch.check(second)
    assert groups.call_count == looks
