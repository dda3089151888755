"""Train a small language model on packed rows, from a mix that moves from prose to code.

The text is Python's own: the paragraphs of its help topics, and the definitions of some modules.
"""

import argparse
import inspect
from collections.abc import Iterable
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from toy_data import CACHE
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import wdsray

LENGTH, ROWS = 128, 4
MODULES = [
    "argparse",
    "ast",
    "calendar",
    "configparser",
    "difflib",
    "inspect",
    "pathlib",
    "tarfile",
]


def corpus(name: str, texts: Iterable[str]) -> wdsray.Samples:
    """The texts as shards, which the first run writes."""
    folder = CACHE / f"python-{name}"
    if not any(folder.glob("*.tar")):
        wdsray.write(({"txt": text} for text in texts if len(text) > 80), folder)
    return wdsray.read(folder)


def packed(tokenizer: Any, steps: int) -> wdsray.Batches:
    def tokenize(sample: dict[str, Any]) -> dict[str, Any]:
        tokens = tokenizer.encode(sample["txt"], verbose=False)  # Long documents are no problem.
        tokens.append(tokenizer.eos_token_id)
        return {"input_ids": tokens, "labels": tokens}  # Packing masks each document's first label.

    def measured(samples: wdsray.Samples) -> wdsray.Samples:
        # The lengths are computed once and cached, so that the plan can pack without reading.
        tokenized = samples.decode().map(tokenize)
        return tokenized.with_column("tokens", lambda sample: len(sample["input_ids"])).shuffle()

    sources = (inspect.getsource(import_module(name)) for name in MODULES)
    prose = corpus("prose", (text for topic in topics.values() for text in topic.split("\n\n")))
    code = corpus("code", (text for source in sources for text in source.split("\n\n")))
    documents = steps * ROWS * LENGTH // 100  # A document has about 100 tokens.
    weights = {0: {"prose": 9, "code": 1}, documents: {"prose": 1, "code": 9}}
    mixed = wdsray.mix(
        {"prose": measured(prose), "code": measured(code)},
        wdsray.Schedule(weights, ramp=True),
        stop="never",
        weigh_by="tokens",
    )
    # Packing reorders the documents within a window, so a small one follows the schedule closely.
    return mixed.window(32).batch_packed("tokens", LENGTH, ROWS, split=True).with_epoch(steps)


def small_model(tokenizer: Any) -> GPT2LMHeadModel:
    """Without a cache or a mask, it attends only within the documents that `position_ids` mark."""
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    shape = {"n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), use_cache=False, **shape, **ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--local", action="store_true", help="read in this process, without Ray")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    torch.manual_seed(0)
    model = small_model(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    losses, sources = [], []
    with packed(tokenizer, args.steps).loader(local=args.local) as loader:
        for step, batch in enumerate(loader, 1):
            loss = model(**{n: batch[n] for n in ("input_ids", "position_ids", "labels")}).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            sources += batch["__source__"]
            if step % max(args.steps // 5, 1) == 0:
                code = sources.count("code") / len(sources)
                print(
                    f"step {step:4}  loss {np.mean(losses):5.2f}  code {code:.0%} of the segments"
                )
                losses, sources = [], []


if __name__ == "__main__":
    main()
