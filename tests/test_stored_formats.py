"""What a release has stored must open in every later one. Never regenerate tests/stored/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wdsray
from tests.support.catalogs import catalog_of, payloads, shardset
from tests.support.datasets import numbered, write_shards
from tests.support.tar_builder import make_tar
from wdsray.index.folder import IndexFolder
from wdsray.index.shard_index import ShardIndex
from wdsray.storage.store import Shard
from wdsray.tools.pack import pack

STORED = Path(__file__).parent / "stored"


def noise(sample):
    import random

    import numpy as np

    return {"seen": f"{sample['__key__']} {random.randrange(100)} {np.random.randint(100)}"}


def pipelines(folder):
    keys = [sample["__key__"] for sample in numbered(90)]
    table = pd.DataFrame({"key": keys, "group": [f"g{n * n % 7}" for n in range(90)]})
    s = wdsray.read(write_shards(folder, numbered(90), 3)).join(table, on="key").map(noise)
    part = s.split({"a": 2, "b": 1}, seed=1)
    return {
        "groups": s.shuffle(seed=1).batch_by("group", size=8),
        "windows": s.where("cls", range(80)).window(24).shuffle().batch_by_length("cls", 400),
        "draws": s.resample(seed=2, balance="group").batch(5).with_epoch(6),
        "mix": wdsray.mix(part, {"a": 0.7, "b": 0.3}, "all_exhausted").repeat(2).batch(30),
        "sampler": s.batch_with([[5, 1], [7], [3, 2, 80]]).repeat(2),
    }


def test_states_of_format_1_resume_the_same_batches(tmp_path):
    stored = json.loads((STORED / "states-1.json").read_text())
    for name, batches in pipelines(tmp_path).items():
        with batches.loader() as loader:
            loader.load_state_dict(stored[name]["state"])
            assert [", ".join(batch["seen"]) for batch in loader] == stored[name]["rest"], name


def test_cached_files_keep_their_names():
    folder, shard = IndexFolder(shardset("/data")), Shard("/data/0.tar", 1, "2")
    assert folder.index_name(shard) == "8fe03529fedc82924018302560708f11.index"
    assert (
        folder.column_name(shard, "cls")
        == "8fe03529fedc82924018302560708f11-f33dee40d526a237.column"
    )
    assert folder.summary_name([shard]) == "8fe03529fedc82924018302560708f11.json"


def cache_of(shard, index, column=None, summary=None, **rule):
    """An index folder for the shard, filled with these stored files."""
    shards = shardset(shard, shard.parent / "index", **rule)
    folder, [listed] = IndexFolder(shards), shards.storage.list(shards.urls)
    names = (
        folder.index_name(listed),
        folder.column_name(listed, "cls"),
        folder.summary_name([listed]),
    )
    for name, stored in zip(names, (index, column, summary), strict=True):
        if stored:
            folder.save(name, (STORED / stored).read_bytes())
    return shard.parent / "index"


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ("1.index 1.column 1.json", 2),
        ("2.index 2.column 2.json", 1),
        ("2.index 3.column 2.json", 0),
    ],
)
def test_a_stored_cache_is_used_if_it_is_current_and_else_built_again(tmp_path, files, jobs):
    shard, built = Path(write_shards(tmp_path, numbered(2), 1), "part-000.tar"), []
    folder = cache_of(shard, *files.split())
    for _ in range(2):  # The second time, nothing more is built.
        catalog, _ = catalog_of(shard, ["cls"], built, index_dir=folder)
        assert payloads(catalog) == {"s00000": [b"0", b"text 0"], "s00001": [b"1", b"text 1"]}
        assert catalog.values("cls", np.arange(2)).to_pylist() == [0, 1]
        assert len(built) == jobs
    # States hold these digests, so a rebuilt index must have those of the stored one.
    assert catalog.summary.digest == json.loads((STORED / "1.json").read_text())["digest"]
    assert catalog.summary.digests == json.loads((STORED / "2.json").read_text())["digests"]


def test_an_index_of_format_1_gains_its_channel_labels_and_keeps_its_digest(tmp_path):
    shard, rule = Path(shutil.copy(STORED / "channels.tar", tmp_path)), {"channels": r"_w(\d)"}
    folder = cache_of(shard, "1-channels.index", **rule)
    catalog, _ = catalog_of(shard, index_dir=folder, **rule)
    assert catalog.channels == {"png": ["1", "2", "3"]}
    old = pa.ipc.open_file(STORED / "1-channels.index").schema.metadata[b"wdsray.about"]
    new = ShardIndex.from_buffer(next(folder.glob("*.index")).read_bytes())
    assert new.digest == json.loads(old)["digest"]


def test_an_index_of_format_1_loses_its_clutter(tmp_path):
    (shard := tmp_path / "a.tar").write_bytes(make_tar("d/a.png", "d/Thumbs.db"))
    catalog, _ = catalog_of(shard, index_dir=cache_of(shard, "1-clutter.index"))
    assert payloads(catalog) == {"d/a": [b"d/a.png"]}


def test_a_shard_with_a_sidecar_of_format_1_is_scanned(tmp_path):
    for name in ("part-000.tar", "part-000.tar.idx"):
        shutil.copy(STORED / name, tmp_path)
    catalog, problems = catalog_of(tmp_path)
    assert payloads(catalog) == {"s00000": [b"0", b"text 0"], "s00001": [b"1", b"text 1"]}
    assert catalog.shards[0].sidecar and not problems


def test_a_rerun_changes_no_shard_whose_sidecar_has_format_1(tmp_path):
    """Without the record in its sidecar, a shard is kept only if it comes out the same again."""
    (note := tmp_path / "note").write_text("text")
    path, out = str(note), tmp_path / "out"
    samples = wdsray.read(write_shards(tmp_path / "in", numbered(6), 1))
    samples = samples.map(
        lambda sample: sample | {"txt": sample["txt"].replace(b"text", Path(path).read_bytes())}
    )

    def rerun():
        (out / ".wdsray-part-000000.tar.index").unlink(missing_ok=True)
        shutil.copy(STORED / "part-000.tar.idx", out / "part-000000.tar.idx")
        wdsray.write(samples, out, max_samples=2)

    def shards():
        return {shard.name: shard.read_bytes() for shard in out.glob("*.tar")}

    wdsray.write(samples, out, max_samples=2)
    before = shards()
    assert before["part-000000.tar"] == (STORED / "part-000.tar").read_bytes()
    rerun()
    assert shards() == before and len(before) == 3
    note.write_text("other")
    with pytest.raises(wdsray.WdsrayError, match="overwrite=True"):
        rerun()
    assert shards() == before


def texts(count, changed=None):
    words = ["new" if n == changed else f"text {n}" for n in range(count)]
    return [{"__key__": f"s{n}", "txt": text} for n, text in enumerate(words)]


def files_in(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.fixture(params=["iterable", "samples"])
def half_written(request, tmp_path):
    """A folder with the first 4 of `texts(7)` from a write of format 1, and a writer."""
    out = Path(shutil.copytree(STORED / "write-1", tmp_path / "out"))

    def write(rows, folder=out):
        if request.param == "samples":
            rows = wdsray.read(wdsray.write(rows, tmp_path / "in", overwrite=True))
        return wdsray.write(rows, folder, max_samples=2)

    return out, write


@pytest.mark.parametrize("lost", [None, "part-000001.tar.idx", "part-000000.tar"])
def test_a_write_of_format_1_is_finished(half_written, tmp_path, lost):
    out, write = half_written
    if lost:
        (out / lost).unlink()
    urls = write(texts(7))
    write(texts(7), tmp_path / "fresh")
    assert files_in(out, "*.tar") == files_in(tmp_path / "fresh", "*.tar")
    assert write(texts(7)) == urls and len(wdsray.read(out)) == 7


@pytest.mark.parametrize("rows", [texts(7, changed=0), texts(7, changed=3), texts(3), texts(2)])
def test_a_write_of_format_1_is_left_alone_by_another_job(half_written, rows):
    out, write = half_written
    with pytest.raises(wdsray.WdsrayError, match="overwrite=True"):
        write(rows)
    assert files_in(out) == files_in(STORED / "write-1")


def test_a_finished_write_of_format_1_opens_with_its_visible_indexes(monkeypatch):
    monkeypatch.setattr("wdsray.index.indexer.scan_shard", lambda *_: pytest.fail("It scans."))
    catalog, problems = catalog_of(STORED / "write-1")
    assert list(payloads(catalog)) == ["s0", "s1", "s2", "s3"] and not problems


def test_an_unfinished_write_of_format_1_is_refused(tmp_path):
    out = shutil.copytree(STORED / "write-1", tmp_path / "out")
    shutil.copy(STORED / "unfinished-1.json", out / ".wdsray-unfinished-8246fa99.json")
    with pytest.raises(wdsray.WdsrayError, match="unfinished"):
        len(wdsray.read(out))
    assert len(wdsray.write(texts(7), out, max_samples=2)) == 4 and len(wdsray.read(out)) == 7


def test_classes_of_format_1_keep_their_numbers(tmp_path):
    for folder in ("in/ant", "out"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "in/ant/a.txt").write_text("a")
    shutil.copy(STORED / "classes-1.json", tmp_path / "out/.wdsray-classes-00000000.json")
    assert pack(f"{tmp_path}/in", f"{tmp_path}/out")["classes"] == ["dog", "cat", "ant"]
