"""Real Ray Train runs: equal steps, failures, resizes and clusters that cannot work."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import ray.train
import ray.train.torch
import torch
from datasets_made import screen, write_shards
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import wdsray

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


def training(batches, folder, die_at=None):
    """A loop that saves a checkpoint every third step, and whose rank 1 dies once at `die_at`."""

    def loop():
        rank = ray.train.get_context().get_world_rank()
        torch.manual_seed(0)
        model = ray.train.torch.prepare_model(torch.nn.Linear(192, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        loader = wdsray.train.get_loader(batches)
        restored = wdsray.train.restore(loader, model=model, optimizer=optimizer)
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                info = loader.info
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
                optimizer.step()
                if not restored and rank == 1 and (info.epoch, info.step) == die_at:
                    os._exit(1)
                with open(folder / f"seen-{restored}-{rank}", "a") as log:
                    print(json.dumps([info.epoch, info.step, info.padding, info.keys]), file=log)
                if info.step % 3 == 2:
                    wdsray.train.report({}, loader, model=model, optimizer=optimizer)
                    ray.train.get_all_reported_checkpoints()  # Waits until it is registered.
        torch.save(list(model.parameters()), folder / f"weights-{rank}")

    folder.mkdir(exist_ok=True)
    return loop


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


def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(batches, tmp_path):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    fit(training(batches, calm), calm)
    assert in_order(seen(calm, False)) == planned(batches)
    fit(training(batches, killed, die_at=(0, 4)), killed, failures=1)
    assert seen(killed, True)[0][0][:2] == [0, 3]
    for ours, theirs in zip(*(torch.load(f / "weights-0") for f in (killed, calm)), strict=True):
        assert torch.equal(ours, theirs)


def test_three_workers_finish_what_two_began(batches, tmp_path):
    with pytest.raises(ray.train.TrainingFailedError):
        fit(training(batches, tmp_path, die_at=(0, 4)), tmp_path)
    fit(training(batches, tmp_path), tmp_path, workers=3)
    hands = seen(tmp_path, True)
    assert len(hands) == 3
    assert in_order(hands) == planned(batches)[6:]


def test_the_stock_dataset_route_cuts_no_batch(batches, tmp_path):
    def loop():
        shard = ray.train.get_dataset_shard("train")
        keys = [batch["__key__"] for batch in wdsray.train.iter_batches(shard)]
        (tmp_path / f"{ray.train.get_context().get_world_rank()}.json").write_text(json.dumps(keys))

    fit(loop, tmp_path, datasets={"train": batches.take(12).to_ray()})
    hands = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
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
    fit(loop, tmp_path, cpus=2)
    assert "rank 1 has take(6) where rank 0 has take(5)" in (tmp_path / "overlap-1").read_text()
    for rank in range(2):
        assert "resources_per_worker={'CPU': 0.5}" in (tmp_path / f"hang-{rank}").read_text()
    with pytest.raises(wdsray.WdsrayError, match="only inside a Ray Train worker"):
        wdsray.train.get_loader(batches)
