"""The language model example, with a tiny tokenizer in place of the downloaded one."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support.tokenizer import tiny_tokenizer

pytest.importorskip("transformers")


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    module = importlib.import_module("train_language_model")
    monkeypatch.setattr(module, "CACHE", tmp_path)
    monkeypatch.setattr(module, "MODULES", ["calendar"])
    monkeypatch.setattr(module, "topics", dict(list(module.topics.items())[:10]))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield module
    torch.set_num_threads(threads)


def test_it_learns_while_the_mix_moves_to_code(example, monkeypatch, tmp_path, capsys):
    tiny_tokenizer(example.topics.values()).save_pretrained(tmp_path / "tokenizer")
    arguments = ["--tokenizer", str(tmp_path / "tokenizer"), "--steps", "30", "--local"]
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    example.main()
    lines = re.findall(r"loss +(\S+)  code (\d+)%", capsys.readouterr().out)
    (first_loss, first_code), *_, (last_loss, last_code) = (map(float, line) for line in lines)
    assert last_loss < first_loss - 0.5 and last_code > first_code + 20


def test_packed_documents_do_not_see_each_other(example):
    tokenizer = tiny_tokenizer(example.topics.values())
    model = example.small_model(tokenizer).eval()
    with example.packed(tokenizer, 1).loader(local=True) as loader:
        [batch] = loader
    together = model(batch["input_ids"], position_ids=batch["position_ids"]).logits.flatten(0, 1)
    documents = batch["input_ids"].flatten().split(batch["cu_seqlens"].diff().tolist())
    assert len(documents) > example.ROWS
    apart = torch.cat([model(document[None]).logits[0] for document in documents])
    assert torch.allclose(together, apart, atol=1e-4)
