"""`gather`, with ranks that take turns in this process. test_torchrun.py has real ones."""

import pickle
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

import wdsray
from tests.support.datasets import numbered, screen, write_shards
from wdsray import WdsrayError
from wdsray.train import gather


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("numbers"), numbered(10), 2)).decode()


def evaluated(loader):
    return {key: loader.info.padding for _ in loader for key in loader.info.keys}


def on_ranks(monkeypatch, loaders):
    """What each rank gathers. A first round only notes what each sends."""
    values, sent = list(map(evaluated, loaders)), []

    def all_gather_object(parts, own):
        if len(sent) < len(loaders):
            sent.append(pickle.dumps(own))
            raise InterruptedError
        parts[:] = map(pickle.loads, sent)

    group = SimpleNamespace(get_world_size=loaders.__len__, all_gather_object=all_gather_object)
    monkeypatch.setattr("wdsray.train.gathering.process_group", lambda: group)
    for pair in zip(loaders, values, strict=True):
        with suppress(InterruptedError):
            gather(*pair)
    return list(map(gather, loaders, values))


@pytest.mark.parametrize("tail", ["pad", "uneven"])
@pytest.mark.parametrize("ranks", [[0, 1], [0, 1, 2, 3, 4], [0, 0, 1, 1]])
def test_each_sample_comes_once_in_order_and_never_from_padding(samples, monkeypatch, ranks, tail):
    batches = samples.shuffle().batch(4)
    loaders = [batches.loader(rank, max(ranks) + 1, tail, local=True) for rank in ranks]
    for epoch in range(2):
        expected = [(key, False) for key in batches.plan(epoch)["__key__"]]
        assert [list(v.items()) for v in on_ranks(monkeypatch, loaders)] == [expected] * len(ranks)


def test_a_batch_that_stands_in_for_an_emptied_one_is_left_out(samples, monkeypatch):
    batches = samples.filter(lambda sample: sample["cls"] not in (2, 3, 5)).batch(2)
    found, _ = on_ranks(monkeypatch, [batches.loader(rank, 2, local=True) for rank in (0, 1)])
    assert found == {f"s{n:05d}": False for n in (0, 1, 4, 6, 7, 8, 9)}


def test_shards_that_are_indexed_at_their_turn(tmp_path, monkeypatch):
    batches = wdsray.read(write_shards(tmp_path, numbered(6), 2), counts=3).batch(2)
    found, _ = on_ranks(monkeypatch, [batches.loader(rank, 2, local=True) for rank in (0, 1)])
    assert found == {f"s{n:05d}": False for n in range(6)}


def test_each_piece_has_a_value_of_its_own(tmp_path):
    tiles = wdsray.read(write_shards(tmp_path, screen()[:2], 1)).tile("png", 4).shuffle().decode()
    loader = tiles.batch(3).loader(local=True)
    assert list(gather(loader, evaluated(loader))) == tiles.metadata()["__key__"].tolist()


def test_tensors_leave_their_batch_and_their_graph_behind(samples):
    loader, weight = samples.batch(10).loader(local=True), torch.ones((), requires_grad=True)
    [batch] = loader
    rows = ({"score": score} for score in batch["cls"] * weight)
    score = gather(loader, dict(zip(batch["__key__"], rows, strict=True)))["s00007"]["score"]
    assert score == 7 and not score.requires_grad and score.untyped_storage().nbytes() == 4


def test_whatever_would_lose_values_is_refused(samples):
    def refused(loader, message, values=None):
        found = evaluated(loader)
        with pytest.raises((WdsrayError, TypeError, ValueError), match=message):
            gather(loader, values or found)

    batches = samples.batch(4)
    refused(batches.loader(0, 2, local=True), "one of 2 ranks, but only 1")
    refused(batches.loader(0, 2, "drop", local=True), "tail='drop' loses")
    refused(batches.loader(local=True), "values for 'loss'", {"loss": 1.0})
    refused(batches.loader(local=True), "not a list", [1.0])
    refused(wdsray.mix([samples, samples]).batch(4).loader(local=True), "have the key 's00000'")
