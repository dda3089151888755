"""Reading, columns, joins and content steps, from shards to what the user sees."""

import gzip
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.support.datasets import (
    SHARED,
    image_bytes,
    needs_shared,
    numbered,
    write_shards,
    write_tar,
)
from wdsray.index import indexer

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def only_batch(batches):
    [batch] = batches.loader(format="numpy", local=True)
    return batch


def streamed(samples):
    return samples.to_ray().take_all()


@needs_shared
@pytest.mark.parametrize("name", ["sample.tgz", "compressed.tar", "mpdata.tar", "tendata.tar"])
def test_the_webdataset_test_files_read_as_they_do_there(name, cluster):
    import webdataset

    path = str(SHARED / "webdataset" / name)
    theirs = list(webdataset.WebDataset(path, shardshuffle=False).decode("l8"))
    samples = wdsray.read(path).decode()
    for ours in (list(samples), streamed(samples)):
        for own, other in zip(ours, theirs, strict=True):
            for field in own.keys() - {"__url__"}:
                np.testing.assert_equal(own[field], other[field])
            assert own.keys() == other.keys() - {"__local_path__"}


@needs_shared
def test_real_recordings_batch_by_length_with_little_padding():
    batches = wdsray.read(SHARED / "fsdd").shuffle().batch_by_length("wav.duration", 16)
    members = []
    for epoch in range(2):
        groups = batches.plan(epoch, "wav.duration").groupby("batch")
        cost = groups["wav.duration"].max() * groups.size()
        assert cost.max() <= 16
        assert 1 - groups["wav.duration"].sum().sum() / cost.sum() <= 0.06
        members.append(set(groups["__key__"].apply(frozenset)))
    assert len(members[0] & members[1]) < len(members[0]) / 10


def test_an_awkward_shard_reads_the_same_with_and_without_an_index(tmp_path, cluster):
    names = ["./v1.2/a.JPG", "._a.jpg", "b.png", "v1.2/a.cls", "b.cls", "b.Depth.txt"]
    payloads = [image_bytes(PIXELS), b"junk", image_bytes(PIXELS), b" 1\n", b"2", b"deep"]
    path = Path(write_tar(tmp_path / "shards" / "0.tar", zip(names, payloads, strict=True)))
    path.write_bytes(gzip.compress(path.read_bytes() * 2))
    samples = wdsray.read(path, index_dir=tmp_path / "index")
    samples = samples.rename(image="jpg;png").select("image", "cls", "Depth.txt").decode()
    rows = streamed(samples)
    assert not (tmp_path / "index").exists()
    for found in (rows, list(samples)):
        assert [(s["__key__"], s["cls"], s["Depth.txt"]) for s in found] == [
            ("v1.2/a", 1, None),
            ("b", 2, "deep"),
        ] * 2
        assert all(np.array_equal(sample["image"], PIXELS) for sample in found)
    assert os.listdir(path.parent) == ["0.tar"]


def test_a_field_first_seen_late_is_none_before_and_stays_whole(tmp_path):
    samples = numbered(4)
    samples[3]["late.cls"] = b"7"
    loader = wdsray.read(write_shards(tmp_path, samples, 2)).decode().batch(2).loader(local=True)
    assert [batch["late.cls"] for batch in loader] == [[None, None], [None, 7]]


def test_channels_are_stacked_in_order(tmp_path):
    plane = lambda value: image_bytes(np.full((2, 2), value, np.uint16))  # noqa: E731
    path = write_tar(tmp_path / "0.tar", [(f"s1_w{n}.png", plane(n * 300)) for n in (10, 1, 2)])
    batch = only_batch(wdsray.read(path, channels=r"_w(\d+)").decode().batch(1))
    assert (batch["__key__"], batch["png"][0, 0, 0].tolist()) == (["s1"], [300, 600, 3000])


def test_a_missing_batch_step_and_a_frame_to_write_are_explained(tmp_path):
    with pytest.raises(AttributeError, match=r"loader\(\) works on batches: add batch"):
        wdsray.read(tmp_path).loader()
    with pytest.raises(TypeError, match="to_dict"):
        wdsray.write(pd.DataFrame({"txt": ["a"]}), tmp_path)


def test_dots_in_a_key_are_explained(tmp_path):
    path = write_tar(tmp_path / "0.tar", [("take1.5.txt", b"x")])
    with pytest.raises(wdsray.WdsrayError, match=r"'5\.txt'.*key='last_dot'"):
        wdsray.read(path).select("txt").batch(1).loader(local=True)
    with pytest.raises(wdsray.WdsrayError, match="key='last_dot'"):
        wdsray.read(path).metadata("txt.nbytes")
    assert wdsray.read(path, key="last_dot").metadata()["__key__"].tolist() == ["take1.5"]


def test_columns_keep_values_as_written(tmp_path):
    values = [7, "7", "007", None, [7], 7]
    samples = [
        {"__key__": f"k{n}", "json": json.dumps({"a": {"b": value}, "n": n or None}).encode()}
        for n, value in enumerate(values)
    ]
    samples[2]["png"] = image_bytes(PIXELS)
    read = wdsray.read(write_shards(tmp_path, samples, 3))
    frame = read.metadata("json.a.b", "json.n", "png.width", "json.nbytes")
    assert frame["json.a.b"].tolist() == values
    assert frame["json.n"].tolist() == [pd.NA, 1, 2, 3, 4, 5]
    assert frame["png.width"].dropna().to_dict() == {2: 4}
    assert frame["json.nbytes"].tolist() == [len(sample["json"]) for sample in samples]
    assert read.where("json.a.b", 7).metadata()["__key__"].tolist() == ["k0", "k5"]
    with pytest.raises(wdsray.WdsrayError, match=r"1 of 6 samples have no value .* 'k3'"):
        len(read.batch_by("json.a.b"))
    assert [len(read.batch_by("json.a.b", missing=m)) for m in ("drop", "keep")] == [4, 5]
    with pytest.raises(wdsray.WdsrayError, match=r"no column 'jsno\.a'; the samples have 'json'"):
        read.metadata("jsno.a")


def test_a_joined_table_gives_columns_and_fields(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [(f"{key}.txt", b"") for key in ("007", "NA", "x", "y")])
    table = tmp_path / "table.csv"
    table.write_text("id;dose;plate\nNA;0,5;p2\n007;1,5;p1\ny;2,5;p1\ny;3,5;p2\n")
    samples = wdsray.read(shard)
    with pytest.raises(wdsray.WdsrayError, match=r"1 keys stand in more than one row.*'y'"):
        samples.join(table, on="id")
    with pytest.raises(wdsray.WdsrayError, match=r"2 of 4 samples have no row.*'x', 'y'"):
        len(samples.join(table, on="id", duplicates="drop"))
    kept = samples.join(table, on="id", duplicates="keep", missing="keep")
    dropped = samples.join(table, on="id", duplicates="keep", missing="drop")
    table.unlink()
    assert only_batch(kept.batch(4))["dose"] == [1.5, 0.5, None, 2.5]
    doses = [
        batch[0].tolist() for batch in dropped.to_tuple("dose").batch_by("plate").loader(local=True)
    ]
    assert doses == [[1.5, 2.5], [0.5]]


def test_the_index_is_reused_until_a_shard_changes_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "scan_shard", scan := mock.Mock(wraps=indexer.scan_shard))
    monkeypatch.setattr("wdsray.workers.processes.can_start", lambda: False)

    def labels():
        scan.reset_mock()
        found = wdsray.read(tmp_path / "data", index_dir=tmp_path / "index").metadata("cls")
        return found["cls"].tolist(), scan.called

    write_shards(tmp_path / "data", numbered(4), 2)
    assert labels() == ([0, 1, 2, 3], True)
    assert labels() == ([0, 1, 2, 3], False)
    write_shards(tmp_path / "data", [{**sample, "cls": b"9"} for sample in numbered(2)], 1)
    assert labels() == ([9, 9, 2, 3], True)
    for file in (tmp_path / "index").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert labels() == ([9, 9, 2, 3], True)


def test_both_dataset_forms_follow_the_plan(tmp_path, cluster):
    samples = wdsray.read(write_shards(tmp_path, numbered(100), 3)).shuffle().decode()
    batches = samples.batch(30)
    order = batches.plan(epoch=2, columns="cls")["cls"].tolist()
    assert [row["cls"] for row in samples.to_ray(epoch=2).take_all()] == order
    dataset = batches.to_ray(epoch=2).materialize()
    assert dataset.count() == 4
    found = [batch["cls"].tolist() for batch in dataset.iter_rows()]
    assert found == [order[start : start + 30] for start in range(0, 100, 30)]
    assert samples.take(0).to_ray().count() == 0


def test_alternatives_take_the_first_that_has_a_value(tmp_path):
    files = [("a.json", b'{"x": 1, "y": 5}'), ("a.txt", b"t"), ("b.json", b'{"y": 2}')]
    samples = wdsray.read(write_tar(tmp_path / "0.tar", [*files, ("b.cls", b"3")]))
    assert samples.metadata("json.x;json.y")["json.x;json.y"].tolist() == [1, 2]
    chosen = samples.select("txt", "cls").decode().to_tuple("txt;cls")
    assert [chosen[0], chosen[1]] == [("t",), (3,)]
    assert len(samples.where("cls", 3).select("txt").rename(cls="txt")) == 1


def test_a_field_that_no_sample_has_is_told_from_one_that_some_lack(tmp_path):
    files = [("a.txt", b"t"), ("a.cls", b"1"), ("b.txt", b"u")]
    table = pd.DataFrame({"key": ["a", "b"], "Dose": [1, 2]})
    samples = wdsray.read(write_tar(tmp_path / "0.tar", files)).join(table, on="key")
    with pytest.raises(wdsray.WdsrayError, match=r"Fix: did you mean 'Dose'\?"):
        samples.select("dose")[0]
    with pytest.raises(wdsray.WdsrayError, match="Fix: name one of those"):
        samples.select("png")[0]
    with pytest.raises(wdsray.WdsrayError, match=r"key 'b'(?s:.*)use select\(\)"):
        samples.to_tuple("cls")[1]


@pytest.mark.parametrize("step", ["join", "attach"])
def test_when_no_key_matches_only_the_error_advises_dropping(tmp_path, step):
    samples = wdsray.read(write_tar(tmp_path / "0.tar", [("a.txt", b"t")]))
    side = wdsray.read(write_tar(tmp_path / "1.tar", [("z.cls", b"1")]))
    given = (pd.DataFrame({"key": ["z"], "y": [1]}), "key") if step == "join" else (side,)
    with pytest.raises(wdsray.WdsrayError, match=r"like 'z'\. .* pass missing='drop'"):
        len(getattr(samples, step)(*given))
    with pytest.warns(UserWarning, match=r"like 'z'$"):
        assert len(getattr(samples, step)(*given, missing="drop")) == 0


def test_joined_columns_keep_their_own_type_in_a_mix(tmp_path):
    samples = wdsray.read(write_shards(tmp_path, numbered(2), 1))
    tables = {"int": [1, 2], "float": [0.5, 1.5]}
    sources = {
        name: samples.join(pd.DataFrame({"key": ["s00000", "s00001"], "y": y}), on="key").batch(2)
        for name, y in tables.items()
    }
    loader = wdsray.mix(sources, stop="all_exhausted").loader(format="numpy", local=True)
    assert [batch["y"].dtype.name for batch in loader] == ["int64", "float64"]


def test_a_new_field_is_written_as_side_shards_and_attached(tmp_path, cluster):
    samples = wdsray.read(write_shards(tmp_path / "main", numbered(12), 3))
    new = samples.shuffle().decode().map(lambda s: {"e.npy": np.full(2, s["cls"])}).select("e.npy")
    wdsray.write(new, tmp_path / "side", max_samples=5)
    assert set(wdsray.read(tmp_path / "side")[0]) == {"__key__", "__url__", "e.npy"}
    both = samples.attach(wdsray.read(tmp_path / "side")).decode()
    [batch] = both.with_column("sum", lambda s: s["e.npy"].sum()).batch(12).loader(format="numpy")
    assert batch["sum"].tolist() == (2 * batch["cls"]).tolist() == list(range(0, 24, 2))
    rows = streamed(samples.select("txt.nbytes"))
    assert sorted(row["txt.nbytes"] for row in rows) == [6] * 10 + [7] * 2


def test_a_ray_dataset_is_a_table_and_pieces_are_written_under_their_own_keys(tmp_path, cluster):
    import ray.data

    rows = [{"key": "s00001", "caption": text, "v": [1.0, 2.0]} for text in "ba"]
    samples = wdsray.read(write_shards(tmp_path / "main", numbered(2), 1))
    joined = samples.join(ray.data.from_items(rows), "key", duplicates="expand", missing="drop")
    wdsray.write(joined, tmp_path / "out")
    written = wdsray.read(tmp_path / "out").decode()
    assert [written.get(f"s00001#{n}")["caption.txt"] for n in (0, 1)] == ["a", "b"]
    assert written[0]["v.npy"].tolist() == [1, 2]
