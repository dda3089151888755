"""What a release has stored must open in every later one. Never regenerate tests/stored/."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import wdsray
from tests.support.datasets import numbered, write_shards
from wdsray.index.columns import ColumnPart
from wdsray.index.summary import Summary
from wdsray.index.tar.index import ShardIndex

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


@pytest.mark.usefixtures("cluster")
def test_a_written_shard_of_format_1_is_read_through_its_sidecar(tmp_path):
    from wdsray.index.build import sidecar_index

    for name in ("part-000.tar", "part-000.tar.idx"):
        shutil.copy(STORED / name, tmp_path)
    samples = wdsray.read(tmp_path)
    shards = samples._pipeline.root.shards
    assert sidecar_index(shards, shards.storage.list(shards.urls)[0])
    assert [sample["txt"] for sample in samples.decode()] == ["text 0", "text 1"]
