"""Lightning takes a loader as it is, in one process and under Ray Train's DDP strategy."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually
from tests.train.page import run_example

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning"),
]


class Recorder(lightning.LightningModule):
    """Notes each batch that it is given, and can save a checkpoint wherever Lightning might."""

    def __init__(self, folder=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.folder, self.saved = folder, {}
        self.trained, self.validated, self.checked, self.begun = [], [], [], []

    def on_train_epoch_start(self):
        self.begun.append(self.current_epoch)

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        self.trained.append([key for part in parts for key in part["__key__"]])
        return sum((self.weight - part["cls"].float().mean()) ** 2 for part in parts)

    def validation_step(self, batch):
        (self.checked if self.trainer.sanity_checking else self.validated).append(batch["__key__"])
        numbers = batch["cls"].double()
        self.log("mean", numbers.mean(), batch_size=len(numbers), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_batch_end(self, *_):
        self.save("step")

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")

    def save(self, when):
        if self.folder:
            name = f"{when}-{len(self.trained)}"
            self.saved[name] = f"{self.folder}/{name}.ckpt", len(self.trained)
            self.trainer.save_checkpoint(self.saved[name][0])


def trainer(**options):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


def planned(batches, *epochs):
    plans = [batches.plan(epoch) for epoch in epochs]
    return [keys for plan in plans for keys in plan.groupby("batch")["__key__"].agg(list)]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("numbers"), numbered(28), 2)).decode()


def test_fit_gives_each_epoch_its_order_and_validates_on_everything(samples):
    train, val, model = samples.shuffle().batch(6), samples.batch(8), Recorder()
    fitter = trainer(max_epochs=3, val_check_interval=2)
    fitter.fit(model, train.loader(local=True), val.loader(local=True))
    assert (fitter.num_training_batches, fitter.num_val_batches) == (5, [4])
    assert model.trained == planned(train, 0, 1, 2)
    assert model.trained[:5] != model.trained[5:10]
    assert model.checked == planned(val, 0)[:2]
    assert model.validated == planned(val, 0) * 6


def test_limits_take_the_start_of_each_epoch_and_leave_later_validation_whole(samples):
    train, val, model = samples.shuffle().batch(6), samples.batch(8), Recorder()
    loader = val.loader(local=True)
    limits = {"limit_train_batches": 2, "limit_val_batches": 0.75}
    trainer(max_epochs=2, **limits).fit(model, train.loader(local=True), loader)
    assert model.trained == planned(train, 0)[:2] + planned(train, 1)[:2]
    assert model.validated == planned(val, 0)[:3] * 2
    assert trainer().validate(model, loader, verbose=False) == [{"mean": pytest.approx(13.5)}]
    assert model.validated[6:] == planned(val, 0)


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 2}, {"max_steps": 5}, {"max_epochs": 2, "limit_train_batches": 2}],
    ids=",".join,
)
def test_every_checkpoint_resumes_with_exactly_the_remaining_batches(samples, tmp_path, options):
    train, val, whole = samples.shuffle().batch(10), samples.batch(28), Recorder(tmp_path)
    trainer(**options).fit(whole, train.loader(local=True), val.loader(local=True))
    assert {name.split("-")[0] for name in whole.saved} == {"step", "validation", "epoch"}
    for name, (path, steps) in whole.saved.items():
        model = Recorder()
        with train.loader(local=True) as loader, val.loader(local=True) as val_loader:
            trainer(**options).fit(model, loader, val_loader, ckpt_path=path)
        assert model.trained == whole.trained[steps:], name
        assert model.weight == whole.weight, name


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 4}], ids=",".join)
@pytest.mark.parametrize("validates", [True, False])
def test_resuming_again_and_again_skips_no_epoch(samples, tmp_path, limit, validates):
    train, trained, path = samples.shuffle().batch(10), [], None
    for run, (when, steps) in enumerate([("epoch", 3), ("step", 2), ("epoch", 4), ("step", 3)]):
        model = Recorder(tmp_path / str(run))
        val = samples.batch(28).loader(local=True) if validates else None
        trainer(**limit).fit(model, train.loader(local=True), val, ckpt_path=path)
        trained += model.trained[:steps]
        path, _ = model.saved[f"{when}-{steps}"]
    assert trained == planned(train, 0, 1, 2, 3)


@pytest.mark.parametrize("short", [28, 10, 6], ids=["1 batch", "3 batches", "as many"])
def test_several_training_loaders_resume_exactly(samples, tmp_path, short):
    def loaders():
        sizes = enumerate([short, 6])
        return [samples.shuffle(seed=seed).batch(size).loader(local=True) for seed, size in sizes]

    whole = Recorder(tmp_path)
    trainer(max_epochs=2).fit(whole, loaders())
    assert len(whole.trained) == 10
    for name, (path, steps) in whole.saved.items():
        model = Recorder()
        trainer(max_epochs=2).fit(model, loaders(), ckpt_path=path)
        assert (model.trained, model.weight) == (whole.trained[steps:], whole.weight), name


def test_the_pages_examples(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = run_example("Endless streams", samples=samples)["train"]
    model, val = Recorder(), samples.batch(8)
    run_example("Lightning", model=model, train=train, val=val)
    assert (model.trained, model.validated) == (planned(train, 0, 1), planned(val, 0) * 2)


class Varying:
    """A sampler whose epochs have these numbers of batches."""

    def __init__(self, samples, *counts):
        self.keys, self.counts = list(samples.metadata()["__key__"]), counts

    def set_epoch(self, epoch):
        self.count = self.counts[epoch % len(self.counts)]

    def __iter__(self):
        return ([self.keys[self.count + row]] for row in range(self.count))


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 8}], ids=",".join)
def test_epochs_whose_length_varies_are_whole_and_resume(samples, tmp_path, limit, validates):
    train = samples.batch_with(Varying(samples, 2, 4, 2))
    val = samples.batch_with(Varying(samples, 2, 1, 3))

    def fit(model, path=None):
        loaders = [batches.loader(local=True) for batches in (train, val)[: 1 + validates]]
        trainer(**limit).fit(model, *loaders, ckpt_path=path)
        return model

    whole = fit(Recorder(tmp_path))
    assert whole.trained == planned(train, 0, 1, 2)
    assert whole.validated == planned(val, 0, 1, 2) * validates
    for name, (path, steps) in whole.saved.items():
        model = fit(Recorder(), path)
        assert model.begun == [epoch for epoch, start in enumerate([0, 2, 6]) if start >= steps]
        assert (model.trained, model.weight) == (whole.trained[steps:], whole.weight), name


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_the_number_of_ranks_may_change_in_mid_epoch(samples, tmp_path, before, after):
    train, val = samples.shuffle().batch(5), samples.batch(28)
    first, second = Recorder(tmp_path), Recorder()
    trainer(max_epochs=1).fit(first, train.loader(0, before, local=True))
    loaders = train.loader(0, after, local=True), val.loader(local=True)
    trainer(max_epochs=2).fit(second, *loaders, ckpt_path=first.saved["step-2"][0])
    assert second.trained == planned(train, 0)[2 * before :: after] + planned(train, 1)[::after]
    assert len(second.validated) == 2


def test_with_epoch_loses_nothing_of_passes_whose_length_varies(samples):
    batches, model = samples.batch_with(Varying(samples, 2, 3, 4)), Recorder()
    trainer(max_epochs=3).fit(model, batches.with_epoch(3).loader(local=True))
    assert model.trained == planned(batches, 0, 1, 2)


def test_an_endless_stream_needs_with_epoch(samples):
    endless, model = samples.resample().batch(4), Recorder()
    with pytest.raises(wdsray.WdsrayError, match=r"add with_epoch\(n\)"):
        trainer(max_steps=6).fit(Recorder(), endless.loader(local=True))
    trainer(max_steps=6).fit(model, endless.with_epoch(4).loader(local=True))
    assert model.trained == planned(endless.take(6), 0)


def on_each_worker(config):
    import ray.train
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

    def distributed():
        return trainer(max_epochs=2, strategy=RayDDPStrategy(), plugins=[RayLightningEnvironment()])

    def loaders():
        train = wdsray.train.get_loader(config["train"], local=True)
        return train, wdsray.train.get_loader(config["val"], tail="uneven", local=True)

    whole, fitter, (train, val) = Recorder(config["folder"]), distributed(), loaders()
    fitter.fit(whole, train, val)
    [scores] = distributed().validate(whole, val, verbose=False)
    found = {"len": fitter.num_training_batches, "mean": scores["mean"]}
    found |= {"trained": whole.trained, "validated": whole.validated, "weight": whole.weight.item()}
    for name in ("step-2", "epoch-3"):
        model = Recorder()
        distributed().fit(model, *loaders(), ckpt_path=whole.saved[name][0])
        found[name] = [model.trained, model.weight.item()]
    os.chdir(config["folder"])
    for name in ("page", "page again"):  # The second finds the checkpoint of the first.
        model = Recorder()
        run_example("Lightning on Ray Train", model=model, **config)["train_loop"]()
        ray.train.get_all_reported_checkpoints()
        found[name] = model.trained
    rank = ray.train.get_context().get_world_rank()
    Path(config["folder"], f"{rank}.json").write_text(json.dumps(found))


def test_fit_validate_and_resume_on_two_ray_train_workers(samples, tmp_path, cluster):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    train, val = samples.shuffle().batch(6), samples.batch(10)
    TorchTrainer(
        on_each_worker,
        train_loop_config={"train": train, "val": val, "folder": str(tmp_path)},
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=RunConfig(storage_path=str(tmp_path / "runs")),
    ).fit()

    epochs = [planned(train, epoch) for epoch in (0, 1)]
    padded = [keys for epoch in epochs for keys in [*epoch, epoch[0]]]
    for rank in (0, 1):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["len"] == 3
        assert found["trained"] == padded[rank::2]
        assert (found["page"], found["page again"]) == (found["trained"], [])
        assert found["validated"] == planned(val, 0)[rank::2] * 3
        assert found["mean"] == pytest.approx(13.5)
        assert found["step-2"] == [found["trained"][2:], found["weight"]]
        assert found["epoch-3"] == [found["trained"][3:], found["weight"]]


LAUNCHED = """
import json, pathlib, sys
import wdsray
from tests.train.test_lightning import Recorder, trainer

model, loader = Recorder(), wdsray.read(sys.argv[1]).shuffle().decode().batch(4).loader()
assert len(loader) == 6  # No rank has been started yet.
fitter = trainer(max_epochs=2, strategy="ddp", devices=2)
fitter.fit(model, loader)
pathlib.Path(f"{fitter.global_rank}.json").write_text(json.dumps(model.trained))
assert "ray" not in sys.modules
"""


def test_ranks_that_lightning_launches_get_their_own_batches(tmp_path):
    folder = write_shards(tmp_path / "shards", numbered(24), 2)
    (tmp_path / "train.py").write_text(LAUNCHED)
    subprocess.run([sys.executable, "train.py", folder], cwd=tmp_path, check=True, timeout=300)
    expected = planned(wdsray.read(folder).shuffle().batch(4), 0, 1)
    for rank in (0, 1):
        eventually((tmp_path / f"{rank}.json").exists)
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == expected[rank::2]
