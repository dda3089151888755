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


@pytest.mark.parametrize(("before", "after"), [("1", "3"), ("3", "1")])
def test_so_they_are_if_a_filter_keeps_other_samples(tmp_path, samples, before, after):
    (step := tmp_path / "step").write_text(before)
    kept = samples.filter(lambda sample: (59 - sample["cls"]) % int(step.read_text()) == 0)
    assert wdsray.write(kept, tmp_path / "out") == wdsray.write(kept, tmp_path / "out")
    step.write_text(after)
    with pytest.raises(wdsray.WdsrayError, match="comes out otherwise"):
        wdsray.write(kept, tmp_path / "out")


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
