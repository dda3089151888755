"""`wdsray.write` of `Batches`: a sample for each row, after `map_batches`."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import wdsray
from tests.support.datasets import numbered, screen, write_shards
from wdsray.media.encoder import encode


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "in", numbered(12), 2)


@pytest.fixture
def batches(shards):
    return wdsray.read(shards).decode().batch(5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def tars(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".tar")}


def written(folder):
    samples = wdsray.read(folder).decode()
    return [samples[n] for n in range(len(samples))]


def keys(folder):
    return list(wdsray.read(folder).metadata()["__key__"])


def test_a_stopped_write_does_only_the_rest_with_one_model_for_each_worker(tmp_path, out, workers):
    class Embed:
        def __init__(self):
            with open(tmp_path / "built", "a") as log:
                print(os.getpid(), file=log)

        def __call__(self, batch):
            if batch["cls"][0] >= 200 and (tmp_path / "stop").exists():
                raise RuntimeError("stopped")
            with open(tmp_path / "seen", "a") as log:
                print(batch["cls"][0], file=log)
            return {"__key__": batch["__key__"], "e": np.random.rand(len(batch["cls"]), 3)}

    def write(out, concurrency):
        embedded = batches.map_batches(Embed, concurrency=concurrency)
        return wdsray.write(embedded, out, max_samples=21)  # So shards end inside batches.

    batches = wdsray.read(write_shards(tmp_path / "in", numbered(240), 2)).decode().batch(2)
    (tmp_path / "stop").touch()
    with pytest.raises(wdsray.WdsrayError, match="stopped"):
        write(out, 1)
    for name in ("stop", "built", "seen", "out/part-000002.tar"):
        (tmp_path / name).unlink()
    assert len(write(out, 2)) == 12
    built = (tmp_path / "built").read_text().split()
    assert len(built) == len(set(built)) <= 2
    seen = set(map(int, (tmp_path / "seen").read_text().split()))
    missing = {
        *range(40, 64, 2),
        *range(188, 240, 2),
    }  # Each from the last batch of the shard before.
    assert missing <= seen and 0 < len(seen - missing) <= 16

    write(tmp_path / "whole", 1)
    assert contents(out) == contents(tmp_path / "whole")
    whole = batches.map_batches(Embed).loader(local=True, format="numpy")
    loaded = np.concatenate([batch["e"] for batch in whole])
    assert np.array_equal([sample["e.npy"] for sample in written(out)], loaded)


@pytest.mark.parametrize(
    "change",
    [
        lambda keys: keys[::-1],
        lambda keys: [key for key in keys if key[-1] in "014"],
        lambda keys: [f"{key}-{view}" for key in keys for view in "abc"],
    ],
    ids=["reordered", "fewer", "more"],
)
def test_a_function_may_change_the_rows_and_any_shard_can_be_made_again(batches, out, change):
    changed = batches.map_batches(lambda batch: {"__key__": change(batch["__key__"]), "cls": 1})
    urls, whole = wdsray.write(changed, out, max_samples=2), contents(out)
    assert keys(out) == [key for batch in changed.loader(local=True) for key in batch["__key__"]]
    for url in urls[1::2]:
        os.remove(url)
    wdsray.write(changed, out, max_samples=2)
    assert contents(out) == whole


def test_values_are_split_by_row_and_read_back(batches, out):
    def model(batch):
        numbers = torch.tensor(batch["cls"])
        thirds = (numbers[:, None] / torch.tensor([3.0, 7.0], requires_grad=True)).bfloat16()
        return {
            "__key__": np.array(batch["__key__"]),
            "wide": thirds,
            "narrow.pth": thirds,
            "half": thirds.half(),
            "cls": numbers,
            "score": numbers / 2,
            "caption": [text.upper() for text in batch["txt"]],
            "boxes": [np.ones((n, 4)) for n in batch["cls"]],
            "json": {"top": torch.stack([numbers, -numbers], 1), "model": "v2.1"},
            "scale": torch.tensor(0.5),
            "nothing": None,
        }

    wdsray.write(batches.map_batches(model), out)
    sample, thirds = written(out)[7], (7 / torch.tensor([3.0, 7.0])).bfloat16()
    assert sample["wide.npy"].dtype == np.float32 and sample["half.npy"].dtype == np.float16
    assert sample.pop("wide.npy").tolist() == sample.pop("half.npy").tolist() == thirds.tolist()
    assert sample["narrow.pth"].dtype == torch.bfloat16
    assert torch.equal(sample.pop("narrow.pth"), thirds)
    assert sample.pop("boxes.npy").shape == (7, 4)
    assert sample == {
        "__key__": "s00007",
        "__url__": str(out / "part-000000.tar"),
        "cls": 7,
        "score.json": 3.5,
        "caption.txt": "TEXT 7",
        "json": {"top": [7, -7], "model": "v2.1"},
        "scale.json": 0.5,
    }


@pytest.mark.parametrize("collate", [None, wdsray.pad])
@pytest.mark.parametrize("decoded", [False, True])
def test_batches_alone_give_the_shards_of_their_samples(tmp_path, out, collate, decoded):
    stored = [
        well
        | {"wav": encode("wav", np.full(80 + n, 0.5, np.float32), rate=8000)}
        | {"npy": encode("npy", np.ones((1 + n % 3, 1 + n % 4)))}
        for n, well in enumerate(screen()[:9])
    ]
    table = pd.DataFrame({"key": [well["__key__"] for well in stored], "index": np.arange(9) / 2})
    samples = wdsray.read(write_shards(tmp_path / "in", stored, 2)).join(table, on="key")
    samples = (samples.decode() if decoded else samples).rename(image="png")
    wdsray.write(samples, out)
    wdsray.write(samples.batch(4, collate=collate), tmp_path / "batched")
    assert tars(tmp_path / "batched") == tars(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"e": b["cls"]}, r"'__key__'.* None .*'e'.\nFix: return it"),
        (lambda b: b | {"__key__": "one"}, "a list of keys"),
        (lambda b: b | {"e": np.zeros(3)}, r"5 keys .*'s00000'.*'e' has 3 values.\nFix"),
        (lambda b: b | {"json": {"e": [1]}}, "'json.e' has 1 values"),
        (lambda b: b | {"e": set(b["txt"])}, "'e' is a set"),
        (lambda b: b | {"e": pd.DataFrame(np.eye(5))}, "'e' is a DataFrame"),
        (lambda b: b | {"e": np.eye(5), "e_lengths": [2] * 5}, r"longest is \[2\].*\[5\]"),
        (lambda b: (b["__key__"], b["cls"]), "dicts.* got a tuple"),
        (lambda b: b | {"__key__": ["same"] * 5}, r"have the key 'same'.*\n.*map_batches"),
        (lambda b: b | {"cls": b["txt"]}, "part-000.tar', key 's00000', field 'cls'"),
    ],
)
def test_refusals_name_the_field_and_leave_no_shard(batches, out, change, message):
    with pytest.raises(wdsray.WdsrayError, match=message):
        wdsray.write(batches.map_batches(change), out)
    assert not list(out.glob("*"))


@pytest.mark.parametrize("size", [2, 3])
def test_views_are_never_taken_for_samples(tmp_path, out, size):
    wells = wdsray.read(write_shards(tmp_path / "in", screen()[:6], 1))
    views = wells.decode(image={"png": [wdsray.image.RandomResizedCrop(4)] * 2}).batch(size)
    with pytest.raises(wdsray.WdsrayError, match="'png' has one for each view"):
        wdsray.write(views, out)
    stacked = views.map_batches(lambda b: {"__key__": b["__key__"], "npy": np.stack(b["png"], 1)})
    wdsray.write(stacked, out)
    assert np.array_equal(written(out)[1]["npy"][0], views[0]["png"][0][1])


def test_a_packed_batch_is_written_by_segment(tmp_path, out):
    stored = [{"__key__": f"d{n}", "npy": encode("npy", np.full(n, n))} for n in range(1, 8)]
    documents = wdsray.read(write_shards(tmp_path / "in", stored, 1)).decode()
    packed = documents.batch_packed("npy.length", 8, rows=2)
    with pytest.raises(wdsray.WdsrayError, match=r"\n.*packed batch"):
        wdsray.write(packed, out)

    def pooled(batch):
        rows = zip(batch["npy"], batch["segment_ids"], strict=True)
        sums = [row[ids == n].sum() for row, ids in rows for n in range(1, ids.max() + 1)]
        return {"__key__": batch["__key__"], "cls": sums}

    wdsray.write(packed.map_batches(pooled), out)
    assert {s["__key__"]: s["cls"] for s in written(out)} == {f"d{n}": n * n for n in range(1, 8)}


@pytest.mark.parametrize("options", [{"quota": ("cls", {0: 2})}, {"groups": 2}])
@pytest.mark.parametrize("count", [6, 1000])
def test_samples_that_batch_by_reuses_are_written_once(tmp_path, out, options, count):
    wells = wdsray.read(write_shards(tmp_path / "in", screen(), 2)).shuffle().decode()
    batches = wells.batch_by("json.experiment", 4, **options).take(count)
    wdsray.write(batches, out, max_samples=7)
    assert batches.plan()["reused"].any()
    assert sorted(keys(out)) == sorted(set(batches.plan()["__key__"]))


def test_the_result_attaches_to_pieces(shards, out):
    table = pd.DataFrame({"key": ["s00001"] * 3 + ["s00002"] * 2, "x": range(5)})
    pieces = wdsray.read(shards).join(table, on="key", duplicates="expand", id="x", missing="drop")
    batches = pieces.shuffle().batch(2)
    wdsray.write(batches.map_batches(lambda b: {"__key__": b["__key__"], "y": -b["x"]}), out)
    both = pieces.attach(wdsray.read(out)).decode().batch(5)[0]
    assert both["__key__"][2] == "s00001#2" and both["y.json"].tolist() == [0, -1, -2, -3, -4]


def test_another_model_or_batch_size_is_another_job(tmp_path, shards, out):
    def write(size=4, shift=0, **options):
        class Model:
            def __init__(self):
                self.weight = float(weights.read_text())

            def __call__(self, batch):
                return {"__key__": batch["__key__"], "e": batch["cls"] * self.weight + shift}

        batches = wdsray.read(shards).decode().batch(size, **options)
        return wdsray.write(batches.map_batches(Model), out)

    (weights := tmp_path / "weights").write_text("2")
    assert write() == write()
    before = contents(out)
    for change in ({"size": 3}, {"shift": 1}, {"collate": lambda samples: wdsray.pad(samples)}):
        with pytest.raises(wdsray.WdsrayError, match="not written from this input"):
            write(**change)
    weights.write_text("3")
    with pytest.raises(wdsray.WdsrayError, match=r"comes out otherwise in 'e\.json'"):
        write()
    assert contents(out) == before


def test_a_sample_that_is_bad_in_one_run_only_shifts_no_other(tmp_path, out):
    def flaky(sample):
        return 1 / 0 if sample["__key__"] == "s00098" and down.exists() else sample

    (down := tmp_path / "down").touch()
    samples = wdsray.read(write_shards(tmp_path / "in", numbered(120), 1), on_error="skip")
    batches = samples.map(flaky).batch(12)
    with pytest.warns(match="skipped 1 samples"):
        os.remove(wdsray.write(batches, out, max_samples=100)[1])
    whole = keys(out / "part-000000.tar")
    down.unlink()
    with pytest.warns(match="skipped 1 samples"):
        wdsray.write(batches, out, max_samples=100)
    assert keys(out) == whole + [f"s{n:05d}" for n in range(101, 120)]
