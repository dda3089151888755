"""What a release has stored must open in every later one. Never regenerate tests/stored/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.support.catalogs import catalog_of, payloads, shardset
from tests.support.datasets import numbered, write_shards
from tests.support.tar_builder import make_tar
from wdsray.index.column_parts import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.index.shard_index import ShardIndex
from wdsray.index.summary import Summary
from wdsray.storage.access import Shard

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


@pytest.mark.usefixtures("cluster")
def test_states_of_format_1_resume_the_same_batches(tmp_path):
    stored = json.loads((STORED / "states-1.json").read_text())
    for name, batches in pipelines(tmp_path).items():
        with batches.loader() as loader:
            loader.load_state_dict(stored[name]["state"])
            assert [", ".join(batch["seen"]) for batch in loader] == stored[name]["rest"], name


def test_index_files_of_format_1_open():
    index = ShardIndex.from_buffer((STORED / "1.index").read_bytes())
    index.validate()
    assert index.rows["key"].to_pylist() == ["s00000", "s00001"]
    assert index.rows["members"][1].as_py() == [
        {"field": "cls", "offset": 2560, "size": 1, "channel": -1},
        {"field": "txt", "offset": 3584, "size": 6, "channel": -1},
    ]
    assert ColumnPart.from_buffer((STORED / "1.column").read_bytes()).values.to_pylist() == [0, 1]
    summary = Summary.from_bytes((STORED / "1.json").read_bytes())
    assert (summary.counts, summary.fields) == ([2], {"cls": 2, "txt": 2})


def test_cached_files_keep_their_names():
    folder, shard = IndexFolder(shardset("/data")), Shard("/data/0.tar", 1, "2")
    assert folder.index_name(shard) == "3cc56bbe5622b6dadeba89ef24767e21.index"
    assert (
        folder.column_name(shard, "cls")
        == "3cc56bbe5622b6dadeba89ef24767e21-f33dee40d526a237.column"
    )
    assert folder.summary_name([shard]) == "3cc56bbe5622b6dadeba89ef24767e21.json"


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
            folder.keep(name, (STORED / stored).read_bytes())
    return shard.parent / "index"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_cache_is_used_without_opening_the_shard(tmp_path, version):
    shard, built = Path(write_shards(tmp_path, numbered(2), 1), "part-000.tar"), []
    folder = cache_of(shard, *(f"{version}.{kind}" for kind in ("index", "column", "json")))
    catalog, _ = catalog_of(shard, ["cls"], built, index_dir=folder)
    assert payloads(catalog) == {"s00000": [b"0", b"text 0"], "s00001": [b"1", b"text 1"]}
    assert (catalog.values("cls", np.arange(2)).to_pylist(), built) == ([0, 1], [])
    assert catalog.summary.digests == [
        ShardIndex.from_buffer((STORED / "1.index").read_bytes()).digest[:10]
    ]
    assert catalog.summary.digest == json.loads((STORED / "1.json").read_text())["digest"]
    assert ShardIndex.from_buffer(next(folder.glob("*.index")).read_bytes()).format == 2


def test_a_summary_of_format_1_is_not_believed(tmp_path):
    shard = Path(write_shards(tmp_path, numbered(2), 1), "part-000.tar")
    folder = cache_of(shard, "1.index", None, "1.json")
    [summary] = folder.glob("*.json")
    summary.write_text(summary.read_text().replace("[2]", "[1]"))
    assert len(catalog_of(shard, index_dir=folder)[0]) == 2


def test_an_index_of_format_1_gains_its_channel_labels_and_keeps_its_digest(tmp_path):
    shard, rule = Path(shutil.copy(STORED / "channels.tar", tmp_path)), {"channels": r"_w(\d)"}
    folder = cache_of(shard, "1-channels.index", **rule)
    catalog, _ = catalog_of(shard, index_dir=folder, **rule)
    assert catalog.channels == {"png": ["1", "2", "3"]}
    old, new = STORED / "1-channels.index", next(folder.glob("*.index"))
    assert len({ShardIndex.from_buffer(path.read_bytes()).digest for path in (old, new)}) == 1


def test_an_index_of_format_1_loses_its_clutter(tmp_path):
    (shard := tmp_path / "a.tar").write_bytes(make_tar("d/a.png", "d/Thumbs.db"))
    catalog, _ = catalog_of(shard, index_dir=cache_of(shard, "1-clutter.index"))
    assert payloads(catalog) == {"d/a": [b"d/a.png"]}


@pytest.mark.usefixtures("cluster")
def test_a_written_shard_of_format_1_is_read_through_its_sidecar(tmp_path):
    from wdsray.index.indexer import sidecar_index

    for name in ("part-000.tar", "part-000.tar.idx"):
        shutil.copy(STORED / name, tmp_path)
    samples = wdsray.read(tmp_path)
    shards = samples._pipeline.root.shards
    assert sidecar_index(shards, shards.storage.list(shards.urls)[0])
    assert [sample["txt"] for sample in samples.decode()] == ["text 0", "text 1"]
