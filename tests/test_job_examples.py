"""The examples for single cells, buckets and conversations run, and compute what they say."""

import importlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import wdsray


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.setattr(importlib.import_module("toy_data"), "CACHE", tmp_path)
    return importlib.import_module


def test_cells_of_both_plates_are_embedded_alike(example, tmp_path):
    example("single_cells").main(str(tmp_path / "out"))
    table = pd.read_csv(example("toy_data").cell_screen()[2])
    cells = {
        cell["__key__"]: cell["embedding.npy"] for cell in wdsray.read(tmp_path / "out").decode()
    }
    assert sorted(cells) == sorted(table["site"] + "#" + table["cell"].astype(str))
    # One plate is three times as bright as the other, and is lit from the other side.
    one, other = (
        np.mean([e for key, e in cells.items() if plate in key], 0) for plate in ("P1", "P2")
    )
    assert one.max() > 0.1 and np.allclose(one, other, atol=0.03)


def test_buckets_train_on_distinct_pictures(example, capsys):
    example("image_text_buckets").main()
    printed = capsys.readouterr().out
    assert "300 distinct pictures, in the shapes [(24, 48), (32, 32), (48, 24)]" in printed
    assert int(re.search(r"Accuracy: (\d+)%", printed)[1]) > 90


def test_the_loss_on_two_ranks_is_that_of_the_conversations_one_by_one(example, capsys):
    demo = example("vision_language")
    model, talks, losses, keys = demo.small_model(), demo.conversations(), [], []
    for rank in range(2):
        loader = demo.packed().loader(rank, 2, local=True, image_format=demo.FLOATS)
        batch = next(iter(loader))
        losses.append(demo.loss_of(model, batch, loader.info.total_of("answers") / 2))
        keys += batch["__key__"]
        assert batch["pixel_values_segments"][:, 0].bincount().max() <= 8
    (sum(losses) / 2).backward()  # As DDP averages them.
    together = [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]

    model.zero_grad()
    alone, total = [talks.get(key) for key in keys], 0
    assert {len(talk["pixel_values"]) for talk in alone} >= {0, 1, 2}
    for talk in alone:
        tokens = {name: torch.tensor([talk[name]]) for name in ("input_ids", "labels")}
        images = (
            demo.FLOATS(torch.tensor(np.stack(talk["pixel_values"])))
            if talk["pixel_values"]
            else None
        )
        share = talk["answers"] / sum(one["answers"] for one in alone)
        total += share * model(**tokens, pixel_values=images).loss
    total.backward()
    assert (sum(losses) / 2).item() == pytest.approx(total.item(), rel=1e-5)
    apart = [weight.grad for weight in model.parameters() if weight.grad is not None]
    torch.testing.assert_close(together, apart, atol=1e-6, rtol=1e-4)

    demo.main(epochs=2)
    assert float(capsys.readouterr().out.split()[-1]) < total.item() / 2


def test_the_trainer_takes_the_examples_images_and_refuses_them_under_another_name(
    example, tmp_path
):
    from transformers import TrainingArguments

    from wdsray.train.huggingface import Trainer

    demo = example("vision_language")
    arguments = TrainingArguments(tmp_path, max_steps=1, report_to=[], save_strategy="no")

    def train(talks):
        model, packed = demo.small_model(), talks.batch_packed("tokens", 256)
        before = model.model.multi_modal_projector.linear_1.weight.clone()
        loader = packed.loader(local=True, image_format=demo.FLOATS)
        Trainer(model, arguments, train_dataset=loader).train()
        return not model.model.multi_modal_projector.linear_1.weight.equal(before)

    assert train(demo.conversations())
    with pytest.raises(wdsray.WdsrayError, match=r"rename\(pixel_values='images'\)"):
        train(demo.conversations().rename(images="pixel_values"))
