"""The examples run, with small settings."""

import importlib
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import wdsray
from tests.support import trainers
from tests.support.datasets import SHARED, image_bytes, needs_shared, screen, write_shards

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def examples(cluster, monkeypatch):
    """Lets this process, whose workers are up, import the examples and undo their settings."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("XDG_CACHE_HOME", None)


@pytest.fixture
def run(examples, monkeypatch, capsys):
    """Run an example as the main program, and give what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with trainers.in_this_process():
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]


def test_embeddings_are_centred_on_whole_experiments(run, tmp_path):
    run("preprocess_embeddings", tmp_path / "out", "--shards", write_shards(tmp_path, screen(), 3))
    wells = wdsray.read(tmp_path / "*.tar").attach(wdsray.read(tmp_path / "out")).decode()
    loader = wells.batch_by("json.experiment").loader(local=True, format="numpy")
    experiments = [batch["embedding.npy"] for batch in loader]
    assert all(np.abs(embeddings.mean(0)).max() < 1e-5 for embeddings in experiments)
    assert np.concatenate(experiments).any(axis=1).sum() == len(screen()) - 1  # One is alone.


@pytest.fixture
def generic_batches(examples, monkeypatch):
    """Give train_experiments.py some options, and get the batches it would train and test on."""
    demo, found = importlib.import_module("train_experiments"), []

    def fit(loop, model, epochs, datasets, **_):
        for batches in datasets.values():
            with batches.loader() as loader:
                for batch in loader:
                    assert model(batch["image"]).isfinite().all()
                    found.append((loader.info.keys, batch["image"], batch["label"]))
        return {"accuracy": 0, "tested": 0}

    def generic_batches(*arguments):
        demo.main(list(map(str, arguments)))
        return found

    monkeypatch.setattr(demo.launch, "fit", fit)
    monkeypatch.setattr(wdsray.Batches, "to_ray", lambda batches: batches)
    return generic_batches


def test_train_experiments_takes_photos_of_any_size_with_text_labels_in_json(
    generic_batches, tmp_path
):
    samples = []
    for n in range(30):
        shape = (20 + n, 90 - n) if n % 7 == 0 else (20 + n, 90 - n, 3)
        field, format = ("png", "PNG") if n % 2 else ("jpg", "JPEG")
        row = {"kind": ["cat", "dog", None][n % 2 if n else 2]}
        image = image_bytes(np.full(shape, 100 * (n % 2), np.uint8), format)
        samples.append({"__key__": str(n), field: image, "json": json.dumps(row).encode()})
    shards = write_shards(tmp_path, samples, 2)
    found = generic_batches("--shards", shards, "--label", "json.kind", "--group", "none")
    assert sorted(int(key) for keys, _, _ in found for key in keys) == list(range(1, 30))
    for keys, images, labels in found:
        assert images.shape[1:] == (3, 32, 32)
        assert labels.tolist() == [int(key) % 2 for key in keys]
        assert images.mean((1, 2, 3)) == pytest.approx(labels * 100, abs=1)


@pytest.mark.parametrize(("plates", "channels_last"), [(1, True), (3, False)])
def test_train_experiments_takes_deep_tiffs_and_a_table(
    generic_batches, tmp_path, plates, channels_last
):
    levels, file = np.arange(1, 6, dtype=np.uint16) * 100, io.BytesIO()
    image = np.tile(levels[:, None, None], (1, 40, 50))
    layout = {"photometric": "minisblack", "planarconfig": "contig" if channels_last else None}
    tifffile.imwrite(file, image.transpose(1, 2, 0) if channels_last else image, **layout)
    samples = [{"__key__": f"{n:03d}", "tif": file.getvalue()} for n in range(30)]
    rows = [f"{n:03d},P{n % plates},{10 + 5 * (n % 2)}" for n in range(30)]
    (table := tmp_path / "wells.csv").write_text("\n".join(["well,plate,dose", *rows]))
    found = generic_batches(
        *("--shards", write_shards(tmp_path / "shards", samples, 2), "--table", table),
        *("--on", "well", "--group", "plate", "--label", "dose", "--batch-size", 8, "--deep"),
    )
    assert sum(len(keys) for keys, _, _ in found) == 30
    for keys, images, labels in found:
        assert len({int(key) % plates for key in keys}) == 1
        assert labels.tolist() == [int(key) % 2 for key in keys]
        assert images.mean((0, 2, 3)) == pytest.approx(levels, abs=0.1)


@needs_shared
def test_spoken_digits_are_learnt(run):
    printed = run("train_digits", SHARED / "fsdd", "--epochs", 2)
    [accuracy] = numbers(r"recordings: (\S+)% of 200", printed)
    assert accuracy > 70


def test_the_plain_loop_skips_bad_pictures_and_counts_them(run):
    printed = run("plain_loop", "--epochs", 2, "--steps", 10)
    given, skipped = numbers(r"(\S+) samples,", printed), numbers(r"(\S+) skipped", printed)
    assert np.add(given, skipped).tolist() == [640, 1280]
    assert skipped[-1] > 0


def test_the_mix_ends_at_its_caps(run):
    assert numbers(r"\d\.\d\d", run("mix_tasks").splitlines()[-1]) == [1, 1.5, 4]


def test_speech_batches_need_little_padding(run):
    printed = run("lightning_speech", "--epochs", 2)
    [accuracy], [padding] = numbers(r"Accuracy: (\S+)%", printed), numbers(r"with (\S+)%", printed)
    assert accuracy > 90
    assert padding < 10


def test_the_custom_sampler_pairs_different_experiments(run):
    lines = [re.findall(r"(E\d+)\+(E\d+)", line) for line in run("custom_sampler").splitlines()]
    assert list(map(len, lines)) == [3] * 4
    assert len(set(map(tuple, lines))) == 4
    assert all(one != other for line in lines for one, other in line)


def test_the_plot_shows_drift_only_for_a_few_shards_at_a_time(run, tmp_path):
    out = tmp_path / "plot.png"
    printed = run("plot_shuffles", "--shards", 32, "--each", 256, "--out", out)
    few, *ours = numbers(r"drift (\S+)", printed)
    assert few > 2 > max(ours)
    with Image.open(out) as picture:
        assert picture.format == "PNG"
