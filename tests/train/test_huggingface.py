"""Hugging Face's Trainer resumes from any checkpoint with exactly the remaining batches."""

import json
import shutil

import pytest
import torch
import transformers

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.train.page import run_example
from wdsray.train.huggingface import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, cls):
        self.seen.append(cls.tolist())
        noisy = torch.nn.functional.dropout(cls.float(), 0.3)
        return {"loss": (self.weight - noisy.mean()).square().sum()}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("numbers"), numbered(28), 2)
    return wdsray.read(folder).shuffle().decode()


def train(batches, folder, checkpoint=None, adapt=False, **options):
    model, options = Model(), {"num_train_epochs": 2, "save_steps": 1} | options
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, use_cpu=True, **options)
    trainer = Trainer(model, arguments, train_dataset=batches.loader(local=True), adapt=adapt)
    trainer.train(checkpoint and str(checkpoint))
    return model


def planned(batches, *epochs):
    plans = [batches.plan(epoch, "cls") for epoch in epochs]
    return [batch for plan in plans for batch in plan.groupby("batch")["cls"].agg(list)]


@pytest.mark.parametrize(
    ("options", "batches_by_step"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"gradient_accumulation_steps": 2}, [2, 3, 5]),
        ({"restore_callback_states_from_checkpoint": True, "num_train_epochs": 1}, [1, 2]),
    ],
)
def test_every_checkpoint_resumes_exactly(samples, tmp_path, options, batches_by_step):
    batches = samples.batch(10)
    whole = train(batches, tmp_path, **options)
    assert whole.seen == planned(batches, *range(options.get("num_train_epochs", 2)))
    for step, done in enumerate(batches_by_step, 1):
        model = train(batches, tmp_path / "again", tmp_path / f"checkpoint-{step}", **options)
        assert (model.seen, model.weight.item()) == (whole.seen[done:], whole.weight.item())


def test_an_endless_stream_resumes_and_adapts(samples, tmp_path):
    endless, checkpoint = samples.repeat(), tmp_path / "checkpoint-2"
    whole = train(endless.batch(4), tmp_path, max_steps=4)
    assert train(endless.batch(4), tmp_path, checkpoint, max_steps=4).seen == whole.seen[2:]
    with pytest.raises(wdsray.WdsrayError, match="adapt=True"):
        train(endless.batch(10), tmp_path, checkpoint, max_steps=4)
    rest = train(endless.batch(10), tmp_path, checkpoint, adapt=True, max_steps=4).seen
    assert sorted(n for batch in whole.seen[:2] + rest for n in batch) == list(range(28))


def test_epochs_of_another_length_need_max_steps(samples, tmp_path):
    train(samples.batch(10), tmp_path, max_steps=2)
    with pytest.raises(wdsray.WdsrayError, match=r"(?s)had 3 batches .* now has 1.*max_steps"):
        train(samples.batch(28), tmp_path, tmp_path / "checkpoint-2", adapt=True)


def test_the_evaluation_loss_is_a_mean_over_samples(samples, tmp_path):
    class Mean(Model):
        def forward(self, cls, return_loss=True):
            return {"loss": cls.float().mean() + self.weight.sum()}

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, learning_rate=0, use_cpu=True
    )
    batches = samples.batch(25)
    trainer = Trainer(Mean(), arguments, train_dataset=batches, eval_dataset=batches)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert losses == pytest.approx([13.5, 13.5])


def test_a_checkpoint_without_the_loader_is_refused(samples, tmp_path):
    train(samples.batch(10), tmp_path, max_steps=1)
    file = tmp_path / "checkpoint-1" / "trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["LoaderState"]
    file.write_text(json.dumps(state))
    with pytest.raises(wdsray.WdsrayError, match="has no loader state"):
        train(samples.batch(10), tmp_path, file.parent)


def test_the_pages_example_resumes_in_the_second_epoch(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches, first, second = samples.batch(6), Model(), Model()
    run_example("Hugging Face", model=first, train=batches)
    shutil.rmtree("run/checkpoint-10")
    run_example("Hugging Face", model=second, train=batches)
    assert first.seen == planned(batches, 0, 1)
    assert second.seen == first.seen[7:]
