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
from torch.distributed.fsdp import fully_shard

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


def through_dataset(batches):
    data = batches.to_ray(rows="samples").map_batches(lambda rows: rows)
    return {"datasets": {"train": data}, "dataset_config": wdsray.train.DataConfig()}


def train(batches, folder, checkpoints=True, local=False, before_step=lambda info: None):
    """Train a whole and a sharded model from the last checkpoint, and save every third step."""
    rank = ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(192, 3))
    sharded = fully_shard(torch.nn.Sequential(torch.nn.Linear(192, 6), torch.nn.Linear(6, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    adam = torch.optim.Adam(sharded.parameters(), lr=0.01)
    things = {"model": model, "optimizer": optimizer, "sharded": sharded, "adam": adam}

    def keep_weights(name):
        weights = [*model.parameters(), *(part.full_tensor() for part in sharded.parameters())]
        torch.save([steps, torch.cat([w.flatten() for w in weights])], folder / f"{name}-{rank}")

    loader = wdsray.train.get_loader(batches, local=local)
    restored = wdsray.train.restore(loader, **things, steps=0)
    steps = restored["steps"]
    folder.mkdir(exist_ok=True)
    keep_weights("first")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            info, steps = loader.info, steps + 1
            before_step(info)
            for network, stepper in ((model, optimizer), (sharded, adam)):
                stepper.zero_grad()
                torch.nn.functional.cross_entropy(network(batch["x"]), batch["y"]).backward()
                stepper.step()
            with open(folder / f"seen-{bool(restored)}-{rank}", "a") as log:
                print(json.dumps([info.epoch, info.step, info.padding, info.keys]), file=log)
            if steps == 3:
                keep_weights("third")
            if checkpoints and info.step % 3 == 2:
                wdsray.train.report({}, loader, **things, steps=steps)
                ray.train.get_all_reported_checkpoints()  # Waits until it is registered.
    keep_weights("last")


def same_weights(ours, theirs):
    (our_steps, ours), (their_steps, theirs) = torch.load(ours), torch.load(theirs)
    return our_steps == their_steps and torch.equal(ours, theirs)


@pytest.fixture(scope="module")
def runs(batches, tmp_path_factory):
    """One Ray Train run, since starting one takes half a minute. Its workers train calmly in their
    own threads, and then through a Dataset until rank 1 dies. `left` is the run's storage at that
    moment. So equal weights also show that both routes give the same batches."""
    folder = tmp_path_factory.mktemp("runs")

    def die(info):
        if ray.train.get_context().get_world_rank() == 1 and info.step == 4:
            shutil.copytree(folder / "run", folder / "left" / "run")
            os._exit(1)

    def loop():
        if ray.train.get_checkpoint():
            return train("train", folder / "killed")
        train(batches, folder / "calm", checkpoints=False, local=True)
        train("train", folder / "killed", before_step=die)

    fit(loop, folder, failures=1, **through_dataset(batches))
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
    assert not same_weights(calm / "third-0", calm / "last-0")
    assert same_weights(killed / "last-0", calm / "last-0")


def make_mistakes(batches, folder):
    """Note the error of each."""
    rank, loader = ray.train.get_context().get_world_rank(), wdsray.train.get_loader(batches)
    greedy = wdsray.read(batches.plan()["__url__"][0], readers=wdsray.Readers(num_cpus=2))
    attempts = {
        "overlap": lambda: wdsray.train.get_loader(batches.take(5 + rank)),
        "value": lambda: wdsray.train.report({}, loader, where=folder),
        "hang": lambda: rank or next(iter(greedy.batch(1).loader())),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except (wdsray.WdsrayError, TypeError) as error:
            (folder / f"{name}-{rank}").write_text(str(error))


@pytest.fixture(scope="module")
def left(batches, runs):
    """Three workers look at the checkpoint with another pipeline, finish the run, and err."""

    def loop():
        rank = ray.train.get_context().get_world_rank()
        place = {"rank": rank // 2, "world_size": 2}
        loader = wdsray.train.get_loader(batches.take(99), local=True, **place)
        assert wdsray.train.restore(loader, adapt=True) is True
        steps = [batch["__key__"] for batch in loader if not loader.info.padding]
        (runs / "left" / f"adapted-{rank}.json").write_text(json.dumps(steps))
        train("train", runs / "left")
        make_mistakes(batches, runs / "left")

    fit(loop, runs / "left", workers=3, cpus=0.25, **through_dataset(batches))
    return runs / "left"


def test_three_workers_finish_what_two_began(batches, runs, left):
    hands = seen(left, True)
    assert len(hands) == 3
    assert in_order(hands) == planned(batches)[6:]
    assert same_weights(left / "first-2", runs / "calm" / "third-0")


def test_workers_share_a_rank_and_adapt_the_state(batches, left):
    first, same, other = (json.loads((left / f"adapted-{n}.json").read_text()) for n in range(3))
    assert first == same
    assert sorted(first + other) == sorted(planned(batches)[6:13])


def test_set_ups_that_would_hang_or_overlap_are_errors(batches, left):
    assert "rank 1 has take(6) where rank 0 has take(5)" in (left / "overlap-1").read_text()
    assert "could not be restored safely" in (left / "value-2").read_text()
    assert "resources_per_worker={'CPU': 0.5}" in (left / "hang-0").read_text()
    with pytest.raises(wdsray.WdsrayError, match="only inside a Ray Train worker"):
        wdsray.train.get_loader(batches)
