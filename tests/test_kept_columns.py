"""A cached column is checked before it is reused, and a row goes only to its own sample."""

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.support.datasets import numbered, write_shards


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-2])
def test_a_column_is_computed_again_only_once_its_file_has_changed(
    tmp_path, noise, capsys, monkeypatch
):
    scale, log = tmp_path / "scale", tmp_path / "calls"
    samples = wdsray.read(write_shards(tmp_path / "in", numbered(200), 4)).decode()

    def score(sample):
        with log.open("a") as file:
            print(sample["cls"], file=file)
        return sample["cls"] * float(scale.read_text()) + noise * np.random.default_rng().random()

    def run(factor):
        monkeypatch.setattr("wdsray.columns.computed._seen", set())  # As in a new process.
        scale.write_text(str(factor))
        log.write_text("")
        values = samples.with_column("q", score).metadata("q")["q"].tolist()
        np.testing.assert_allclose(values, np.arange(200) * factor, atol=noise)
        return values, len(set(log.read_text().split())), capsys.readouterr().err

    for factor in (1, 100):
        values, computed, said = run(factor)
        assert computed == 200 and "Reused" not in said
        again, computed, said = run(factor)
        assert again == values and computed == 16 and "Reused 200 of 200 values" in said


def test_one_key_in_two_shards_does_not_share_a_row_unasked(tmp_path):
    shards = [write_shards(tmp_path / name, numbered(1), 1) for name in "ab"]
    table = pd.DataFrame({"key": ["s00000"], "dose": [1]})
    with pytest.raises(wdsray.WdsrayError, match="several shards, such as 's00000'"):
        len(wdsray.read(shards).join(table, "key"))
    assert len(wdsray.read(shards[:1] * 2).join(table, "key")) == 2
    named = wdsray.read(shards, key_pattern="(?P<name>.+)")
    assert len(named.join(table, on={"name": "key"})) == 2
