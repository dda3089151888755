"""Finished shards are checked before they are reused, and a part never passes for the whole."""

import os

import numpy as np
import pytest

import wdsray
from tests.support.datasets import numbered, write_shards
from wdsray.tools.verify import verify


@pytest.fixture
def samples(tmp_path):
    return wdsray.read(write_shards(tmp_path / "in", numbered(60), 2)).decode()


def test_shards_are_refused_once_a_file_that_the_function_reads_has_changed(
    tmp_path, samples, workers, capsys
):
    (scale := tmp_path / "scale").write_text("1")

    def score(sample):
        value = sample["cls"] * float(scale.read_text()) + np.random.default_rng().normal() * 1e-3
        return {"json": {"id": os.urandom(8).hex(), "score": value}}

    def write(**options):
        wdsray.write(samples.map(score), tmp_path / "out", max_samples=20, **options)
        return round(wdsray.read(tmp_path / "out").decode()[1]["json"]["score"])

    assert write() == write() == 1
    assert "Reused 3 of 3 shards" in capsys.readouterr().err
    scale.write_text("100")
    with pytest.raises(wdsray.WdsrayError, match=r"otherwise in 'json'.*\n.*overwrite=True"):
        write()
    assert write(overwrite=True) == 100


@pytest.mark.filterwarnings("error:write.. skipped")
@pytest.mark.parametrize(("before", "after"), [("1", "3"), ("3", "1")])
def test_so_they_are_if_a_filter_keeps_other_samples(tmp_path, samples, before, after):
    (step := tmp_path / "step").write_text(before)
    kept = samples.filter(lambda sample: (59 - sample["cls"]) % int(step.read_text()) == 0)
    assert wdsray.write(kept, tmp_path / "out") == wdsray.write(kept, tmp_path / "out")
    step.write_text(after)
    with pytest.raises(wdsray.WdsrayError, match="comes out otherwise"):
        wdsray.write(kept, tmp_path / "out")


@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.batch(4)], ids=["samples", "batches"])
@pytest.mark.parametrize("bounds", [{"max_samples": 7}, {"max_bytes": 16_000}])
def test_every_run_counts_the_bad_samples_and_not_the_filtered_ones(tmp_path, form, bounds):
    def spoil(sample):
        if sample["cls"] in (0, 13, 20, 21, 22, 23, 59):  # One batch is all bad.
            raise ValueError("bad")
        return {"cls": "many"} if sample["cls"] == 38 else sample

    def write():
        with pytest.warns(match="skipped 8 samples"):
            return wdsray.write(form(kept), out, **bounds)

    shards, out = write_shards(tmp_path / "in", numbered(60), 2), tmp_path / "out"
    spoilt = wdsray.read(shards, on_error="skip", failure_budget=1).decode().map(spoil)
    kept = spoilt.filter(lambda sample: sample["cls"] not in (12, 14, *range(40, 48), 58))
    urls, whole = write(), {path: path.read_bytes() for path in out.iterdir()}
    assert len(wdsray.read(out)) == 60 - 8 - 11
    for lost in ([], urls[::2], urls[1::2]):
        for url in lost:
            os.remove(url)
        write()
        assert {path: path.read_bytes() for path in out.iterdir()} == whole


def interrupted(count):
    yield from numbered(count)
    raise KeyboardInterrupt


@pytest.mark.parametrize("spelling", ["", "/*.tar", "/part-00000{0..1}.tar"])
def test_an_interrupted_write_is_refused_until_it_is_finished(tmp_path, spelling):
    with pytest.raises(KeyboardInterrupt):
        wdsray.write(interrupted(5), tmp_path, max_samples=2)
    for use in (len, verify):
        with pytest.raises(wdsray.WdsrayError, match=r"unfinished.*\n.*finish the write"):
            use(wdsray.read(f"{tmp_path}{spelling}", on_error="skip"))
    assert len(wdsray.read(tmp_path / "part-000000.tar")) == 2
    assert len(wdsray.read(wdsray.write(numbered(4), f"{tmp_path}/b-%d.tar", max_samples=2))) == 4
    wdsray.write(numbered(4), tmp_path, max_samples=2)
    assert len(wdsray.read(f"{tmp_path}{spelling}")) >= 4


def test_an_interrupted_rerun_leaves_a_finished_write_whole_unless_it_added_to_it(tmp_path):
    wdsray.write(numbered(4), tmp_path, max_samples=2)
    with pytest.raises(KeyboardInterrupt):
        wdsray.write(interrupted(3), tmp_path, max_samples=2)
    assert len(wdsray.read(tmp_path)) == 4
    with pytest.raises(KeyboardInterrupt):
        wdsray.write(interrupted(7), tmp_path, max_samples=2)
    with pytest.raises(wdsray.WdsrayError, match="unfinished"):
        len(wdsray.read(tmp_path))
