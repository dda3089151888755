"""`wdsray.write` where shards are there already: resuming, refusing and replacing."""

import os
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
import ray.data

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.waiting import eventually, running
from wdsray.storage.urls import sidecar_url

pytestmark = pytest.mark.usefixtures("cluster")

JOB = """
import os, sys, time
import numpy as np
import wdsray, wdsray.writer.job

wdsray.writer.job._FLUSH_SECONDS = 0  # Or whole shards might still be waiting for the held sample.
shards, out, notes = sys.argv[1:]

class Noise:
    kinds = {"a", "b", "c"}

    def __call__(self, sample):
        with open(f"{notes}/read", "a") as log:
            print(sample["__key__"], file=log)
        while sample["__key__"] >= "s00040" and os.path.exists(f"{notes}/hold"):
            time.sleep(0.05)
        return sample | {"bin": np.random.bytes(np.random.randint(2000))}

if __name__ == "__main__":
    wdsray.write(wdsray.read(shards).map(Noise()), out, max_bytes=30_000)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("*.tar")}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "in", numbered(12), 2)


def test_a_killed_job_does_only_the_rest_and_gives_the_same_bytes(tmp_path, monkeypatch):
    source = write_shards(tmp_path / "in", numbered(80), 2)
    (tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, tmp_path / "job.py", source]
    (tmp_path / "hold").touch()
    with running([*command, tmp_path / "out", tmp_path]):
        eventually((tmp_path / "out/.wdsray-part-000001.tar.index").exists)
    (tmp_path / "hold").unlink()
    time.sleep(1)  # Until Ray has ended the dead driver's tasks.
    with pytest.raises(wdsray.WdsrayError, match="finish the write"):
        len(wdsray.read(tmp_path / "out"))
    before = stamps(tmp_path / "out")
    done = [url for name in before if Path(sidecar_url(url := f"{tmp_path}/out/{name}")).exists()]
    finished = {key for url in done for key in wdsray.read(url).metadata()["__key__"]}
    assert 0 < len(finished) <= 40

    monkeypatch.setattr("wdsray.writer.job._FLUSH_SECONDS", 0)  # To undo the script's setting.

    def run(out):
        monkeypatch.setattr(sys, "argv", ["job.py", source, str(tmp_path / out), str(tmp_path)])
        runpy.run_path(str(tmp_path / "job.py"), run_name="__main__")

    (tmp_path / "read").unlink()
    run("out")
    keys = {sample["__key__"] for sample in numbered(80)}
    read = set((tmp_path / "read").read_text().split())
    assert read - finished == keys - finished and 0 < len(read & finished) <= 5
    assert all(stamps(tmp_path / "out")[Path(u).name] == before[Path(u).name] for u in done)

    run("whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("form", [lambda s: s, wdsray.Samples.to_ray], ids=["samples", "dataset"])
def test_only_missing_shards_and_indexes_are_written(tmp_path, shards, form):
    out = tmp_path / "out"
    wdsray.write(form(wdsray.read(shards)), out, max_samples=3)
    whole, before = contents(out), stamps(out)
    for name in ("part-000001.tar", ".wdsray-part-000002.tar.index"):
        (out / name).unlink()
    assert len(wdsray.write(form(wdsray.read(shards)), out, max_samples=3)) == 4
    assert contents(out) == whole
    kept = [name for name, stamp in stamps(out).items() if before[name] == stamp]
    assert sorted(kept) == ["part-000000.tar", "part-000003.tar"]


def test_another_job_is_refused_until_it_may_overwrite(tmp_path, shards):
    def tagged(tag):
        return wdsray.read(shards).map(lambda sample: sample | {"tag.txt": tag})

    out = tmp_path / "out"
    wdsray.write(tagged("a"), out, max_samples=3)
    (out / "notes.txt").write_text("mine")
    before = contents(out)

    def refused(source, size=3):
        with pytest.raises(wdsray.WdsrayError, match="overwrite=True"):
            wdsray.write(source, out, max_samples=size)
        assert contents(out) == before

    refused(tagged("b"))
    refused(tagged("a"), size=4)
    refused(tagged("a").shuffle())
    refused(tagged("a").to_ray())
    write_shards(shards, [sample | {"txt": sample["txt"].upper()} for sample in numbered(12)], 2)
    refused(tagged("a"))

    with pytest.raises(wdsray.SampleError):
        wdsray.write(tagged("a").map(lambda _: 1 / 0), out, overwrite=True)
    with pytest.warns(match="keeps no"), pytest.raises(wdsray.WdsrayError, match="no sample to"):
        wdsray.write(tagged("a").where("cls", -1), out, overwrite=True)
    assert contents(out) == before
    wdsray.write(tagged("b"), out, overwrite=True)
    names = sorted(path.name for path in out.glob("[!.]*"))
    assert names == ["notes.txt", "part-000000.tar"]


def test_a_dataset_with_other_or_fewer_rows_is_refused(tmp_path):
    def write(rows):
        wdsray.write(ray.data.from_items(rows, override_num_blocks=1), tmp_path, max_samples=2)

    write(numbered(4))
    before = contents(tmp_path)
    with pytest.raises(wdsray.WdsrayError, match="other contents"):
        write(numbered(8, "t"))
    with pytest.raises(wdsray.WdsrayError, match="makes only 1 shards"):
        write(numbered(2))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "source",
    [
        lambda link: wdsray.read(link),
        lambda link: wdsray.read(link).to_ray().map(dict),
        lambda link: wdsray.read(link).shuffle().to_ray().map(dict),
        lambda link: ray.data.range(1).union(wdsray.read(link).to_ray()),
        lambda link: ray.data.read_webdataset(os.path.relpath(link)).map(dict),
        lambda link: ray.data.read_webdataset(f"{link}/part-000.tar").map(dict),
    ],
)
def test_the_input_is_never_overwritten(tmp_path, shards, source):
    (tmp_path / "link").symlink_to(shards)
    before = contents(shards)
    with pytest.raises(wdsray.WdsrayError, match="its own input"):
        wdsray.write(source(tmp_path / "link"), f"{shards}/part-%03d.tar", overwrite=True)
    assert contents(shards) == before


def tidying(pattern):
    return lambda sample: sample | {"txt": pattern.sub(b"", sample["txt"])}


def test_another_regular_expression_is_another_job(shards, tmp_path):
    def write(pattern):
        return wdsray.write(wdsray.read(shards).map(tidying(re.compile(pattern))), tmp_path / "out")

    write(b"a")
    with pytest.raises(wdsray.WdsrayError, match="not written from this input"):
        write(b"b")
