"""The parts of writing that need no Ray: keys, patterns and iterables."""

import io
import os
import random
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from webdataset.tariterators import base_plus_ext

import wdsray
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.index.shard_index import scan
from wdsray.index.tar.keys import KeyRule
from wdsray.reader.steps import Select
from wdsray.writer import tar as writer
from wdsray.writer.output import Output

PIECES = ["a", "é", "/", ".", " ", "_", "__", "__MACOSX", "\n", "\\", "\udc80", "x" * 99]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
@example("v1.2/a b")
def test_a_key_is_refused_or_reads_back(key):
    try:
        data = writer.entries([(writer.check_key(key), "Seg.PNG", b"data")]) + writer.END
    except SampleError:
        assert not key.isalpha() and key != "v1.2/a b"
        return
    index = scan(lambda at, n: data[at : at + n], len(data), rule=KeyRule(), limits=Limits())
    assert index.rows["key"].to_pylist() == [key] and index.fields == {"seg.png": 1}
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        [name] = tar.getnames()
    assert base_plus_ext(name) == (key, "seg.png")
    assert os.path.normpath(f"/out/{name}") == f"/out/{name}"


@pytest.mark.parametrize("fields", [["a/b"], [""], ["jpg", "JPG"], []])
def test_fields_that_would_not_read_back_are_refused(fields):
    with pytest.raises(SampleError):
        writer.entries([("key", field, b"") for field in fields])


@pytest.mark.parametrize("out", ["", "a.tar", "%d/a.tar", "%d-%d.tar", "%d.tar.gz", "%6d.tar"])
def test_a_bad_pattern_is_refused(out):
    with pytest.raises(ValueError, match="give a folder, or a pattern"):
        Output.parse(out)


def test_any_iterable_of_dicts_is_written_and_resumed(tmp_path):
    def samples(stop=None):
        for number in range(10):
            if number == stop:
                raise KeyError(number)
            yield {"cls": number, "caption": f"text {number}"}

    with pytest.raises(KeyError):
        wdsray.write(samples(stop=7), tmp_path, max_samples=3)
    first = (tmp_path / "part-000000.tar").stat().st_mtime_ns
    urls = wdsray.write(samples(), tmp_path, max_samples=3)
    assert len(urls) == 4 and (tmp_path / "part-000000.tar").stat().st_mtime_ns == first
    last = wdsray.read(urls).decode()[-1]
    assert (last["__key__"], last["cls"], last["caption.txt"]) == ("000000009", 9, "text 9")
    with pytest.raises(TypeError, match="not dict"):
        wdsray.write({"cls": [1]}, tmp_path / "other")


def test_a_job_is_finished_after_our_own_classes_were_renamed(tmp_path, request):
    rows = [{"cls": number} for number in range(4)]
    samples = wdsray.read(wdsray.write(rows, tmp_path / "in")).select("cls")
    first, last = map(Path, wdsray.write(samples, tmp_path / "out", max_samples=2))
    stamp, data = first.stat().st_mtime_ns, last.read_bytes()
    last.unlink()
    request.addfinalizer(lambda: setattr(Select, "__name__", "Select"))
    Select.__name__ = "Keep"
    wdsray.write(samples, tmp_path / "out", max_samples=2)
    assert (first.stat().st_mtime_ns, last.read_bytes()) == (stamp, data)


def joined(samples, value):
    return samples.join(pd.DataFrame({"key": ["a"], "dose": [value]}), on="key")


@pytest.mark.parametrize(
    "make",
    [
        joined,
        lambda samples, seed: samples.shuffle(seed=seed).map(lambda _: {"x": random.random()}),
        lambda samples, n: wdsray.mix({f"s{n}": samples}).map(lambda s: {"x": s["__source__"]}),
        lambda samples, size: samples.decode().chunk("npy.length", size + 4),
    ],
)
def test_the_same_samples_with_other_contents_are_another_job(tmp_path, make):
    samples = wdsray.read(wdsray.write([{"__key__": "a", "npy": np.arange(8)}], tmp_path / "in"))
    urls = wdsray.write(make(samples, 1), tmp_path / "out")
    assert wdsray.write(make(samples, 1), tmp_path / "out") == urls
    with pytest.raises(wdsray.WdsrayError, match="not written from this input"):
        wdsray.write(make(samples, 2), tmp_path / "out")
