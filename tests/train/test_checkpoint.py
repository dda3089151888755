"""Checkpoint folders. What is sharded is tested on two ranks, which run this file."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import wdsray
from wdsray.train import checkpoint

# Written by wdsray.train.report of the first release, after one step on one batch.
VERSION_1 = Path(__file__).parent / "checkpoint-1"


def loader(size=5):
    samples = wdsray.read(Path(__file__).parents[1] / "stored" / "media").select("cls").decode()
    return samples.shuffle().batch(size).loader(local=True)


def save(folder, **things):
    checkpoint.save(folder, loader(), things, 0, lambda value: value)


def test_a_folder_of_version_1_loads():
    model, restored = torch.nn.Linear(2, 4), loader()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    things = {"model": model, "optimizer": optimizer, "best": math.inf}
    assert checkpoint.load(VERSION_1, restored, things, adapt=False) == {"best": math.inf}
    assert model.weight.tolist() == [[2.5, 2]] * 4
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 2]] * 4
    assert [b["__key__"] for b in restored] == [b["__key__"] for b in loader()][1:]
    with pytest.warns(UserWarning, match="with 31 of 36 to come"):
        checkpoint.load(VERSION_1, loader(8), {}, adapt=True)


def test_plain_values_come_back(tmp_path):
    values = {"best": np.float32(0.5), "log": {"loss": [1.0, None]}, "rng": torch.get_rng_state()}
    save(tmp_path, **values)
    found = checkpoint.load(tmp_path, loader(), dict.fromkeys(values), adapt=False)
    assert torch.equal(found.pop("rng"), values["rng"])
    assert found == {"best": 0.5, "log": {"loss": [1.0, None]}}


def test_what_could_not_be_restored_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"report\(where=.* could not be restored safely"):
        save(tmp_path, where=tmp_path)
    with pytest.raises(wdsray.WdsrayError, match="has no 'model', only 'loader'"):
        checkpoint.load(tmp_path, loader(), {"model": torch.nn.Linear(1, 1)}, adapt=False)
    (tmp_path / "format.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(wdsray.WdsrayError, match="has format 3"):
        checkpoint.load(tmp_path, loader(), {}, adapt=False)


def test_sharded_models_and_optimizers(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path, rank]) for rank in "01"]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def on_two_ranks(folder, rank):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def make(shard, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        model.unused = torch.nn.Parameter(torch.ones(2))
        model = shard(model)
        return {"optimizer": torch.optim.Adam(model.parameters(), lr=0.1), "model": model}

    def train(things, steps):
        for _ in range(steps):
            things["optimizer"].zero_grad()
            output = things["model"](torch.arange(12.0).reshape(4, 3) ** 2)
            (output[0] - 5).square().sum().backward()
            things["optimizer"].step()
        return output if steps else None

    def whole(model):
        return model

    def wrapped(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    def wrapped_by_name(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def warm_up(things):
        things["model"](torch.ones(4, 3)).sum().backward()

    def freeze(things):
        next(things["model"].parameters()).requires_grad_(False)

    def train_frozen(things):
        freeze(things)
        train(things, 1)

    cases = [(fully_shard, fully_shard, 2), (fully_shard, fully_shard, 0), (wrapped, wrapped, 2)]
    cases += [(fully_shard, whole, 2), (whole, fully_shard, 2)]
    cases += [(fully_shard, fully_shard, 2, first) for first in (warm_up, freeze, train_frozen)]
    cases += [(wrapped, wrapped, 2, warm_up), (wrapped_by_name, wrapped_by_name, 2, freeze)]
    cases += [(fully_shard, whole, 2, freeze), (whole, fully_shard, 2, freeze)]
    for number, (before, after, steps, *first) in enumerate(cases):
        old, new, own = make(before, 0), make(after, 1), folder / f"{number}-{rank}"
        train(old, steps)
        own.mkdir()
        checkpoint.save(own, loader(), old, rank, lambda value: value)
        shutil.copytree(own, folder / str(number), dirs_exist_ok=True)  # As Ray Train merges them.
        torch.distributed.barrier()
        for prepare in first:
            prepare(new)
        trainable = [parameter.requires_grad for parameter in new["model"].parameters()]
        checkpoint.load(folder / str(number), loader(), new, adapt=False)
        assert [parameter.requires_grad for parameter in new["model"].parameters()] == trainable
        new["model"].requires_grad_(True)
        torch.testing.assert_close(train(new, 3), train(old, 3), msg=f"case {number}")

    things = make(fully_shard, 0)
    things["optimizer"] = torch.optim.Adam(things["model"][1].parameters())
    with pytest.raises(wdsray.WdsrayError, match=r"optimizer lacks: '0\.bias', '0\.weight'"):
        checkpoint.load(folder / "0", loader(), things, adapt=False)

    things = make(fully_shard, 0)
    with pytest.raises(wdsray.WdsrayError, match="also pass the one model"):
        save(own, optimizer=things["optimizer"])
    shutil.copytree(VERSION_1, own, dirs_exist_ok=True)
    torch.save(things["model"].state_dict(), own / "model.pt")  # As version 1 did under FSDP.
    with pytest.raises(wdsray.WdsrayError, match="only rank 0's part of 'model'"):
        checkpoint.load(own, loader(), {"model": things["model"]}, adapt=False)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]), int(sys.argv[2]))
