"""The Datasource and the Datasink, as users of Ray Data meet them."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray.data

import wdsray
from tests.support.datasets import numbered, write_shards

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("numbers"), numbered(400), 4)


def noted(log, data):
    with open(log, "a") as file:
        file.write(".")
    return data


@pytest.mark.parametrize("kind", ["streamed", "planned", "skipping"])
def test_override_num_blocks_gives_that_many(folder, kind):
    samples = wdsray.read(folder, on_error="skip" if kind == "skipping" else "raise")
    source = wdsray.Datasource(samples if kind == "streamed" else samples.shuffle())
    data = ray.data.read_datasource(source, override_num_blocks=10).materialize()
    assert data.num_blocks() == 10
    assert sorted(int(row["cls"]) for row in data.take_all()) == list(range(400))


@pytest.mark.parametrize("indexed", [False, True])
def test_it_tells_ray_its_files_its_size_and_its_parts(folder, indexed):
    source = wdsray.Datasource(wdsray.read(folder).shuffle() if indexed else folder)
    assert [len(source.get_read_tasks(n)) for n in (1, 3, 50)] == [1, 3, 50 if indexed else 5]
    data = ray.data.read_datasource(source)
    assert sorted(data.input_files()) == sorted(map(str, Path(folder).glob("*.tar")))
    assert data.size_bytes() >= sum(len(s["cls"] + s["txt"]) for s in numbered(400))
    assert sorted(int(row["cls"]) for row in data.take_all()) == list(range(400))


def test_a_limit_and_a_choice_of_columns_read_less(folder, tmp_path):
    logs = {name: tmp_path / name for name in ("cls", "txt")}
    codecs = {name: partial(noted, log) for name, log in logs.items()}
    source = wdsray.Datasource(wdsray.read(folder).decode(codecs=codecs))
    rows = ray.data.read_datasource(source).select_columns(["cls"]).take_all()
    assert [list(row) for row in rows] == [["cls"]] * 400 and not logs["txt"].exists()

    [limited] = source.get_read_tasks(1, per_task_row_limit=3)
    assert ray.get(ray.remote(lambda: sum(map(len, limited()))).remote()) == 3
    assert logs["txt"].stat().st_size == 3
    assert source.get_read_tasks(2)[0].metadata.num_rows == 50  # All that a take() waits for.


def test_the_users_operators_get_no_setting_of_ours_unless_an_order_was_asked_for(folder):
    def changed(data):
        ours, stock = vars(data.context), vars(ray.data.range(1).context)
        return {name for name in stock if repr(ours[name]) != repr(stock[name])}

    samples = wdsray.read(folder).decode().where("cls", range(9))
    assert not changed(samples.to_ray())
    ordered = samples.shuffle().to_ray()
    assert changed(ordered) == {"execution_options"}
    assert ordered.context.execution_options.preserve_order


def test_a_dataset_draws_as_iterating_does(folder):
    samples = wdsray.read(folder).map(lambda sample: {"drawn": random.random()})
    rows = {row["__key__"]: row["drawn"] for row in samples.to_ray().take_all()}
    assert rows == {sample["__key__"]: sample["drawn"] for sample in samples}


def centre(batch):
    return {"key": batch["__key__"], "x": (batch["cls"] - batch["cls"].mean())[:, None] * [1, 2]}


def test_whole_batches_become_rows_of_samples(folder):
    batches = wdsray.read(folder).decode().take(6).batch(3)
    rows = batches.map_batches(centre, num_cpus=0.5).to_ray(rows="samples").take_all()
    assert [row["key"] for row in rows] == [f"s{n:05d}" for n in range(6)]
    assert np.array([row["x"] for row in rows]).tolist() == [[-1, -2], [0, 0], [1, 2]] * 2
    with pytest.raises(Exception, match="a value for each sample in every column"):
        batches.map_batches(lambda b: {**b, "n": 3}).to_ray(rows="samples").take_all()


def test_the_datasink_writes_shards_that_read_back(tmp_path):
    rows = [{"__key__": f"k{n:02d}", "cls": n} for n in range(20)]
    data = ray.data.from_items(rows, override_num_blocks=2)
    data.write_datasink(sink := wdsray.Datasink(tmp_path, max_samples=6))
    assert sink.urls == sorted(map(str, tmp_path.glob("*.tar"))) and len(sink.urls) == 4
    assert sorted(wdsray.read(tmp_path).metadata("cls")["cls"]) == list(range(20))
    with pytest.raises(wdsray.WdsrayError, match="already has"):
        data.write_datasink(wdsray.Datasink(tmp_path))
