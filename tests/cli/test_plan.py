"""`wdsray plan`: its figures are those of the loader, and its page is inert."""

import json
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest

import wdsray
from tests.support.command_line import data, text
from tests.support.datasets import numbered, screen, write_shards
from wdsray.tools.epoch_stats import drift_of


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("wells"), screen(), 3)


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("counted"), numbered(2000), 4)


@pytest.mark.parametrize("tail", ["pad", "drop", "uneven"])
def test_each_rank_gets_what_the_plan_says(wells, tail):
    options = ("--group", "json.experiment", "--ranks", 3, "--seed", 5, "--epoch", 2)
    found = data("plan", wells, *options, "--tail", tail)
    batches, padded = wdsray.read(wells).shuffle(seed=5).batch_by("json.experiment"), 0
    for rank, planned in enumerate(found["ranks"]):
        with batches.loader(rank, 3, tail, "numpy", local=True) as loader:
            loader.set_epoch(2)
            steps = [loader.info for _ in loader]
        samples = sum(len(step.keys) for step in steps if not step.padding)
        assert planned == {"steps": len(steps), "samples": samples}
        padded += sum(step.padding for step in steps)
    assert found["padded_steps"] == padded == (2 if tail == "pad" else 0)
    assert found["dropped_batches"] == (tail == "drop")
    assert found["dropped_samples"] == 99 - sum(rank["samples"] for rank in found["ranks"])
    assert found["purity"] == {"columns": ["json.experiment"], "share": 1, "pure_batches": 13}


def test_purity_padding_and_drift_agree_with_pandas(wells):
    measured = ("--purity", "json.experiment", "--length", "json.well", "--drift", "json.well")
    found = data("plan", wells, "--batch-size", 9, *measured)
    frame = wdsray.read(wells).shuffle().batch(9).plan(columns=["json.experiment", "json.well"])
    largest = frame.groupby("batch")["json.experiment"].agg(lambda g: g.value_counts().max())
    assert found["purity"]["share"] == pytest.approx(largest.sum() / 99)
    well, by_batch = frame["json.well"], frame.groupby("batch")["json.well"]
    assert found["padding"]["share"] == pytest.approx(1 - well.sum() / (9 * by_batch.max().sum()))
    assert found["drift"]["value"] == pytest.approx(by_batch.mean().var() / (well.var() / 9))


def test_drift_tells_stored_order_from_a_shuffle(counted):
    assert data("plan", counted, "--batch-size", 20, "--no-shuffle")["drift"]["value"] > 19
    assert 0.6 < data("plan", counted, "--batch-size", 20)["drift"]["value"] < 1.4


@pytest.mark.parametrize("kind", [int, str])
def test_drift_is_one_for_perfect_shuffles_of_uneven_batches(kind):
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(30), np.arange(1, 31))
    column = pa.array([kind(n // 50) if n % 9 else None for n in range(len(batch))])
    drifts = [drift_of(column.take(rng.permutation(len(batch))), batch) for _ in range(300)]
    assert np.mean(drifts) == pytest.approx(1, abs=0.05)
    assert drift_of(column, batch) > 5
    assert drift_of(pa.array([0.1] * len(batch)), batch) is None


def test_a_budget_batches_by_length(counted):
    options = ("plan", counted, "--length", "cls")
    assert data(*options, "--budget", 20000)["padding"]["share"] < 0.1
    assert data(*options, "--batch-size", 20)["padding"]["share"] > 0.4
    assert "--skip-bad" in text(*options, "--budget", 1900, code=1).stderr
    assert data(*options, "--budget", 1900, "--skip-bad")["skipped"]["samples"] == 99


def test_the_plan_names_each_batchs_group_and_counts_reused_samples(wells, tmp_path):
    options = ("--group", "json.experiment", "--batch-size", 4, "--quota", "cls=0:2")
    found = data("plan", wells, *options, "--even", "--together", "--report", tmp_path / "p.html")
    batches = wdsray.read(wells).shuffle()
    batches = batches.batch_by(
        "json.experiment", 4, quota=("cls", {0: 2}), even=True, together=True
    )
    with batches.loader(format="numpy", local=True) as loader:
        assert found["groups"] == [loader.info.group for _ in loader]
    assert found["reused_samples"] == loader.stats()["reused_samples"] == found["samples"] - 99 > 0
    page = Page((tmp_path / "p.html").read_text())
    assert "".join(found["groups"]) in page.text and page.tags.count("li") == found["batches"]
    pairs = data("plan", wells, *options[:4], "--groups", 2, "--drop-last")
    assert pairs["batch_size"]["min"] == 8 and {len(set(pair)) for pair in pairs["groups"]} == {2}


def test_packing_shows_its_fill(counted, tmp_path):
    options = ("plan", counted, "--length", "cls", "--pack", 3000, "--batch-size", 4, "--ranks", 2)
    whole, split = data(*options), data(*options, "--split")
    for found in whole, split:
        assert found["samples"] == 2000
        assert found["packing"]["fill"] == sum(range(2000)) / (found["batches"] * 12_000) > 0.99
    assert whole["packing"]["cuts"] == 0 < split["packing"]["cuts"] < split["batches"] * 4
    printed = text(*options, "--report", tmp_path / "p.html").stdout
    assert f"{whole['packing']['fill']:.2%}" in printed and "Attention balance" in printed
    assert "not padding" in Page((tmp_path / "p.html").read_text()).text


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    sizes = [(10, 10), (10, 10), (10, 25), (10, 20), (10, 8)]
    facts = [{"height": h, "width": w, "tokens": 1, "<b>": 2} for h, w in sizes]
    samples = [{"__key__": str(n), "json": json.dumps(f).encode()} for n, f in enumerate(facts)]
    return write_shards(tmp_path_factory.mktemp("described"), samples, 1)


def test_buckets_show_their_samples_batches_and_what_is_cropped(described, tmp_path):
    options = ("plan", described, "--bucket", "json", "--batch-size", 2, "--shapes")
    found = data(*options, "8x8, 4x8,32x4")["bucketing"]
    assert [list(bucket.values()) for bucket in found["buckets"]] == [
        [[32, 4], 0, 0, 0, 0],
        [[8, 8], 3, 2, pytest.approx(0.2 / 3), pytest.approx(0.2)],
        [[4, 8], 2, 1, pytest.approx(0.1), pytest.approx(0.2)],
    ]
    assert found["cropped"] == pytest.approx(0.08)
    printed = text(*options, 256 * 256, "--report", tmp_path / "p.html").stdout
    assert "192 x 320" in printed and "192 x 320" in Page((tmp_path / "p.html").read_text()).text


def test_packing_shows_its_fill_of_each_limit(described, tmp_path):
    options = ("plan", described, "--length", "json.tokens", "--pack", 9, "--batch-size", 2)
    options += ("--row-limit", "json.<b>=4")
    [limit] = data(*options)["packing"]["limits"]
    rows = [1, 0, 0, 0, 1, 0, 0, 0, 0, 2]
    assert limit == {"column": "json.<b>", "limit": 4, "fill": 10 / 16, "max": 4, "rows": rows}
    assert "62.5%" in text(*options, "--report", tmp_path / "p.html").stdout
    page = Page((tmp_path / "p.html").read_text())
    assert page.text.count("Limit on json.<b>") == 2 and "b" not in page.tags


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", ["my_mix:batches", "{folder}/my_mix.py:make"])
def test_a_pipeline_by_name_and_its_report(wells, counted, tmp_path, monkeypatch, name):
    odd = "<script>alert(1)</script>&amp;"
    (tmp_path / "my_mix.py").write_text(
        "import wdsray\n"
        "print('this must not reach the JSON')\n"
        f"sources = {{{odd!r}: wdsray.read({wells!r}), 'b': wdsray.read({counted!r})}}\n"
        f"batches = wdsray.mix(sources, {{{odd!r}: 1, 'b': 3}}, 'never').batch(10).with_epoch(80)\n"
        "make = lambda: batches\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    found = data("plan", name.format(folder=tmp_path), "--epoch", 1, "--report", "plan.html")
    sources = found["sources"]
    assert (sources[odd]["share"], sources["b"]["samples"]) == (0.25, 600)
    assert sources[odd]["passes"] == pytest.approx(200 / 99)
    page = Page((tmp_path / "plan.html").read_text())
    assert f"Source {odd}" in page.text and page.tags.count("svg") == 4
    assert "script" not in page.tags and not page.attributes & {"src", "href"}


def test_what_cannot_be_planned_is_explained(wells, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        f"import wdsray\nsamples = wdsray.read({wells!r})\nendless = samples.repeat().batch(2)\n"
        "def broken():\n    return 1 / 0\n"
    )
    for arguments, code, words in [
        ([wells], 2, "--batch-size"),
        ([wells, "--batch-size", 2, "--ranks", 0], 2, "ranks"),
        ([wells, "--batch-size", 200, "--drop-last"], 3, "no batches"),
        ([wells, "--batch-size", 2, "--length", "json.experiment"], 3, "must be a number"),
        ([wells, "--batch-size", 2, "--even"], 2, "need --group"),
        ([wells, "--group", "cls", "--batch-size", 2, "--quota", "a=1"], 2, "role=negcon:8"),
        ([wells, "--pack", 100], 2, "needs --length"),
        ([wells, "--batch-size", 2, "--row-limit", "cls=3"], 2, "so does --row-limit"),
        ([wells, "--pack", 9, "--length", "cls", "--row-limit", "cls"], 2, "COLUMN=NUMBER"),
        ([wells, "--batch-size", 2, "--bucket", "png"], 2, "go together"),
        ([wells, "--batch-size", 2, "--bucket", "png", "--shapes", "8*8"], 2, "512x512"),
        ([f"{file}:samples"], 2, "is a Samples"),
        ([f"{file}:absent"], 2, "does not exist"),
        ([f"{file}:endless"], 2, "with_epoch"),
        ([f"{file}:endless", "--seed", 1], 2, "leave those options out"),
        ([f"{file}:broken"], 3, "line 5, in broken"),
    ]:
        assert words in text("plan", *arguments, code=code).stderr
