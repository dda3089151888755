"""In the Trainer, a document in a packed row gives what it gives alone."""

import copy
import json
import multiprocessing
import os

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, modeling_flash_attention_utils

import wdsray
from tests.support.datasets import write_shards
from tests.support.tokenizer import tiny_tokenizer
from wdsray.train.huggingface import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
TEXTS = [" ".join(WORDS[n % 4 :][: 2 + n % 5]) for n in range(15)]
IMAGE = 399  # The token that stands for a quarter of an image.
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}


def language_model(kind="llama", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=400, **SIZES, **options)
    return AutoModelForCausalLM.from_config(config)


def llama():
    return language_model(initializer_range=0.3)


def llava():
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama().config, image_token_index=IMAGE
    )
    assert config.text_config.use_cache
    return transformers.LlavaForConditionalGeneration(config)


def documents(folder, images=False):
    """A tokenizer's output. With `images`, a document has none, one or two, as from a processor."""
    tokenizer = tiny_tokenizer(TEXTS)

    def encode(sample):
        count = sample["cls"] % 3 * images
        tokens = {name: list(values) for name, values in tokenizer(sample["txt"]).items()}
        if not count:
            return tokens
        tokens = {name: [1] * (4 * count) + values for name, values in tokens.items()}
        tokens["input_ids"][: 4 * count] = [IMAGE] * (4 * count)
        pixels = np.random.default_rng(sample["cls"]).random((count, 3, 8, 8), np.float32)
        return tokens | {"pixel_values": pixels}

    stored = [
        {"__key__": f"{n:02}", "txt": text.encode(), "cls": b"%d" % n}
        for n, text in enumerate(TEXTS)
    ]
    samples = wdsray.read(write_shards(folder, stored, 1)).decode().map(encode)
    return samples.with_column("tokens", lambda sample: len(sample["input_ids"]))


def alone(model, samples):
    """Each document's logits by key, and the mean loss over all their text tokens."""
    logits, losses = {}, []
    for number in range(len(samples)):
        sample = samples[number]
        ids = torch.tensor(sample["input_ids"])
        own = logits[f"{number:02}"] = model(
            ids[None], **{n: torch.as_tensor(sample[n]) for n in {"pixel_values"} & set(sample)}
        ).logits[0]
        each = torch.nn.functional.cross_entropy(own[:-1], ids[1:], reduction="none")
        losses.append(each[ids[1:] != IMAGE])
    return logits, torch.cat(losses).mean()


def trainer(model, folder, batches=None, **options):
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, use_cpu=True, **options)
    return Trainer(model, arguments, train_dataset=batches)


def assert_predicts_as_alone(own, batches, logits, loss):
    output = own.predict(batches)
    assert output.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    rows = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
    segments = torch.cat([batches[n]["segment_ids"] for n in range(len(batches))])
    found = torch.as_tensor(rows).flatten(0, 1)[segments.flatten() > 0]
    wanted = torch.cat([logits[key] for key in batches.plan()["__key__"]])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("captions"), images=True)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("make", "data"), [(llama, "texts"), (llava, "captions")])
def test_logits_loss_and_gradients_are_those_of_each_alone(request, tmp_path, make, data, rows):
    model, samples = make(), request.getfixturevalue(data)
    reference, batches = copy.deepcopy(model), samples.batch_packed("tokens", 16, rows)
    logits, loss = alone(reference, samples)
    assert len(batches) > 1
    steps = {"gradient_accumulation_steps": len(batches), "max_steps": 1, "save_strategy": "no"}
    own = trainer(model, tmp_path, batches, optim="sgd", learning_rate=1, max_grad_norm=0, **steps)
    assert_predicts_as_alone(own, batches, logits, loss)
    assert own.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch | {"labels": batch["input_ids"].astype("u2")},
        lambda batch: (
            {n: batch[n] for n in ("input_ids", "position_ids", "attention_mask")}
            | {"labels": batch["input_ids"]}
        ),
    ],
    ids=["added", "fields dropped"],
)
def test_labels_that_are_made_after_packing(texts, tmp_path, change):
    model, batches = llama(), texts.batch_packed("tokens", 16, 4).map_batches(change)
    found = trainer(model, tmp_path).evaluate(batches)["eval_loss"]
    assert found == pytest.approx(alone(model, texts)[1].item(), rel=1e-5)


def test_several_rows_under_flash_attention(texts, tmp_path, monkeypatch):
    """The kernels are stand-ins. The code that chooses between them is Hugging Face's."""

    def whole(*states, **_):
        states = (state.transpose(-2, -3) for state in states)
        output = torch.nn.functional.scaled_dot_product_attention(*states, is_causal=True)
        return output.transpose(-2, -3)

    def varlen(*states, cu_seqlens_q, **_):
        pieces = (state.split(cu_seqlens_q.diff().tolist()) for state in states)
        return torch.cat(list(map(whole, *pieces)))

    kernels = (whole, varlen, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr(
        modeling_flash_attention_utils, "lazy_import_flash_attention", lambda _: kernels
    )
    model = llama()
    logits, loss = alone(model, texts)
    model.config._attn_implementation = "flash_attention_2"
    own = trainer(model, tmp_path)
    assert_predicts_as_alone(own, texts.batch_packed("tokens", 16, 3), logits, loss)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("mamba", {}),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_model_that_cannot_keep_documents_apart_is_refused(texts, tmp_path, kind, options):
    own = trainer(language_model(kind, **options), tmp_path, texts.batch_packed("tokens", 16))
    with pytest.raises(wdsray.WdsrayError, match="ForCausalLM cannot keep packed documents apart"):
        own.train()


def test_images_with_positions_of_their_own_are_refused(captions, tmp_path):
    gridded = captions.map(lambda sample: sample | {"image_grid_thw": np.ones((1, 3), int)})
    with pytest.raises(wdsray.WdsrayError, match="gives images positions of its own"):
        trainer(llava(), tmp_path).evaluate(gridded.batch_packed("tokens", 16))


def test_a_mask_within_a_document_is_refused(texts, tmp_path):
    padded = texts.map(lambda sample: sample | {"attention_mask": [0] * len(sample["input_ids"])})
    with pytest.raises(wdsray.WdsrayError, match="tokenize without padding"):
        trainer(llama(), tmp_path).evaluate(padded.batch_packed("tokens", 16))


def evaluations(samples, folder):
    """What padded batches of unequal sizes give, and packed ones, by either kind of metric."""
    labelled = samples.map(lambda sample: sample | {"labels": sample["input_ids"]})
    padded = labelled.batch(6, collate=lambda own: wdsray.pad(own, value={"labels": -100}))
    data = {"padded": padded, "one": labelled.batch_packed("tokens", 64, 3)}
    found, seen = {}, []

    def tokens(prediction, compute_result=True):
        seen.extend(prediction.label_ids[prediction.label_ids >= 0].tolist())
        if compute_result:
            metrics = {"tokens": seen.copy()}
            seen.clear()
            return metrics

    for by_batch in (False, True):
        arguments = transformers.TrainingArguments(
            folder, disable_tqdm=True, use_cpu=True, batch_eval_metrics=by_batch
        )
        own = Trainer(llama(), arguments, eval_dataset=data, compute_metrics=tokens)
        found[str(by_batch)] = own.evaluate()
    return found


def assert_each_sample_counts_once(found, samples):
    ids = [samples[number]["input_ids"] for number in range(len(samples))]
    loss = pytest.approx(alone(llama(), samples)[1].item(), rel=1e-5)
    for metrics in (found["False"], found["True"]):
        assert [metrics["eval_padded_loss"], metrics["eval_one_loss"]] == [loss, loss]
        assert metrics["eval_padded_tokens"] == [token for own in ids for token in own]
        assert sorted(metrics["eval_one_tokens"]) == sorted(t for own in ids for t in own[1:])


def test_evaluation_counts_each_sample_once(texts, tmp_path):
    assert_each_sample_counts_once(evaluations(texts, tmp_path), texts)


def on_each_rank(samples, folder, rank):
    torch.set_num_threads(1)
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=int(rank), world_size=2)
    assert transformers.TrainingArguments(folder, use_cpu=True).world_size == 2
    (folder / f"{rank}.json").write_text(json.dumps(evaluations(samples, folder)))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_evaluation_on_two_processes_leaves_the_padding_out(texts, tmp_path):
    fork = multiprocessing.get_context("fork")  # Importing transformers again takes long.
    ranks = [fork.Process(target=on_each_rank, args=(texts, tmp_path, rank)) for rank in "01"]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(100)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        assert_each_sample_counts_once(json.loads((tmp_path / f"{rank}.json").read_text()), texts)
