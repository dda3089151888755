"""Real Ray Train runs: equal steps, failures, resizes and clusters that cannot work."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import ray.train
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import wdsray
from tests.support.datasets import screen, write_shards

pytestmark = pytest.mark.usefixtures("cluster")

EPOCHS = 2


def augment(sample):
    noise = random.random() + np.random.rand() + torch.rand(()).item()
    return {"x": (sample["png"].ravel() / 255 + noise).astype(np.float32), "y": sample["cls"]}


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("wells"), screen(), 3)
    return wdsray.read(folder).shuffle().decode().map(augment).batch_by("json.experiment")


def fit(loop, folder, workers=2, cpus=0.25, failures=0, **options):
    scaling = ScalingConfig(num_workers=workers, resources_per_worker={"CPU": cpus})
    run = RunConfig("run", str(folder), failure_config=FailureConfig(max_failures=failures))
    return TorchTrainer(loop, scaling_config=scaling, run_config=run, **options).fit()


def train(batches, folder, checkpoints=True, before_step=lambda info: None):
    """Train from the last checkpoint if there is one, and save one every third step."""
    rank = ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(192, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = wdsray.train.get_loader(batches)
    restored = wdsray.train.restore(loader, model=model, optimizer=optimizer)
    folder.mkdir(exist_ok=True)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            info = loader.info
            before_step(info)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            with open(folder / f"seen-{restored}-{rank}", "a") as log:
                print(json.dumps([info.epoch, info.step, info.padding, info.keys]), file=log)
            if checkpoints and info.step % 3 == 2:
                wdsray.train.report({}, loader, model=model, optimizer=optimizer)
                ray.train.get_all_reported_checkpoints()  # Waits until it is registered.
    torch.save(list(model.parameters()), folder / f"weights-{rank}")


@pytest.fixture(scope="module")
def runs(batches, tmp_path_factory):
    """One Ray Train run, since starting one takes half a minute. Its workers read a Dataset, train
    calmly, and train again until rank 1 dies. `left` is the run's storage at that moment."""
    folder = tmp_path_factory.mktemp("runs")

    def die(info):
        if ray.train.get_context().get_world_rank() == 1 and info.step == 4:
            shutil.copytree(folder / "run", folder / "left" / "run")
            os._exit(1)

    def loop():
        if ray.train.get_checkpoint():
            return train(batches, folder / "killed")
        shard, rank = ray.train.get_dataset_shard("train"), ray.train.get_context().get_world_rank()
        keys = [batch["__key__"] for batch in wdsray.train.iter_batches(shard)]
        (folder / f"stock-{rank}.json").write_text(json.dumps(keys))
        train(batches, folder / "calm", checkpoints=False)
        train(batches, folder / "killed", before_step=die)

    fit(loop, folder, failures=1, datasets={"train": batches.take(12).to_ray()})
    return folder


def seen(folder, restored):
    """Each rank's (epoch, step, padding, keys)."""
    logs = sorted(Path(folder).glob(f"seen-{restored}-*"))
    return [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]


def in_order(hands):
    return [
        keys for step in zip(*hands, strict=True) for _, _, padding, keys in step if not padding
    ]


def planned(batches):
    plans = (batches.plan(epoch).groupby("batch")["__key__"].apply(list) for epoch in range(EPOCHS))
    return [keys for plan in plans for keys in plan]


def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(batches, runs):
    calm, killed = runs / "calm", runs / "killed"
    assert in_order(seen(calm, False)) == planned(batches)
    assert seen(killed, True)[0][0][:2] == [0, 3]
    for ours, theirs in zip(*(torch.load(f / "weights-0") for f in (killed, calm)), strict=True):
        assert torch.equal(ours, theirs)


def test_three_workers_finish_what_two_began(batches, runs):
    fit(lambda: train(batches, runs / "left"), runs / "left", workers=3)
    hands = seen(runs / "left", True)
    assert len(hands) == 3
    assert in_order(hands) == planned(batches)[6:]


def test_the_stock_dataset_route_cuts_no_batch(batches, runs):
    hands = [json.loads((runs / f"stock-{rank}.json").read_text()) for rank in range(2)]
    assert [len(hand) for hand in hands] == [6, 6]
    assert sorted(hands[0] + hands[1]) == sorted(planned(batches)[:12])


def test_set_ups_that_would_hang_or_overlap_are_errors(batches, tmp_path):
    def loop():
        rank = ray.train.get_context().get_world_rank()
        attempts = {
            "overlap": lambda: wdsray.train.get_loader(batches.take(5 + rank)),
            "hang": lambda: next(iter(wdsray.train.get_loader(batches))),
        }
        for name, attempt in attempts.items():
            try:
                attempt()
            except wdsray.WdsrayError as error:
                (tmp_path / f"{name}-{rank}").write_text(str(error))

    len(batches)
    fit(loop, tmp_path, cpus=1)
    assert "rank 1 has take(6) where rank 0 has take(5)" in (tmp_path / "overlap-1").read_text()
    for rank in range(2):
        assert "resources_per_worker={'CPU': 0.5}" in (tmp_path / f"hang-{rank}").read_text()
    with pytest.raises(wdsray.WdsrayError, match="only inside a Ray Train worker"):
        wdsray.train.get_loader(batches)
