"""Channels are chosen by label, and mean the same in every shard."""

import numpy as np
import pytest

from tests.support.catalogs import catalog_of, payloads
from tests.support.datasets import write_tar
from tests.support.tar_builder import index_of, keys_of, make_tar, withheld
from wdsray.errors import WdsrayError
from wdsray.index.tar.keys import KeyRule
from wdsray.writer import tar
from wdsray.writer.output import Output

WELLS = r"_w(\w+)"


def shards(folder, *contents):
    for number, names in enumerate(contents):
        write_tar(folder / f"{number}.tar", [(name, name.encode()) for name in names.split()])
    return folder


def test_selected_channels_come_in_the_order_given_and_no_other_is_located(tmp_path):
    shards(tmp_path, "a_w1.png a_w2.png a_w10.png a.cls", "b_w10.png b_w1.png b_w3.png")
    catalog, problems = catalog_of(tmp_path, channels=WELLS, select_channels=[10, "1"])
    assert payloads(catalog) == {
        "a": [b"a_w10.png", b"a_w1.png", b"a.cls"],
        "b": [b"b_w10.png", b"b_w1.png"],
    }
    assert (catalog.channels, catalog.summary.fields) == (
        {"png": ["10", "1"]},
        {"png": 2, "cls": 1},
    )
    assert not problems
    assert catalog.locate(np.array([0]), np.array([[0, 0]]))["stop"].to_pylist() == [0]


def test_a_sample_needs_only_the_selected_channels():
    names = ["a_w1.png", "a_w2.png", "a_w3.png", "b_w1.png", "b_w3.png", "c_w2.png"]
    index = index_of(make_tar(*names), channels=WELLS, select_channels=["3", "1"])
    assert (keys_of(index), list(withheld(index))) == (["a", "b"], ["c"])
    assert "lacks channel '3', '1'" in withheld(index)["c"].problem


def test_each_selection_has_its_own_digest_so_that_states_tell_them_apart():
    data = make_tar("a_w1.png", "a_w2.png")
    choices = [None, ["2", "1"], ["1"], ["2"]]
    assert len({index_of(data, channels=WELLS, select_channels=c).digest for c in choices}) == 4


@pytest.mark.parametrize("given", ["12", [], ["1", 1], {"1"}, [None]])
def test_a_bad_selection_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=r"select_channels=.*give a list"):
        KeyRule(channels=WELLS, select_channels=given)


def test_an_unknown_label_is_an_error_that_lists_the_labels(tmp_path):
    shards(tmp_path, "a_w01.png a_wDAPI.png")
    with pytest.raises(WdsrayError, match=r"names '1', .* finds '01', 'DAPI'"):
        catalog_of(tmp_path, channels=WELLS, select_channels=[1])
    with pytest.raises(WdsrayError, match="matches the end of no key"):
        catalog_of(tmp_path, channels=r"_ch(\d)", select_channels=[1])
    with pytest.raises(ValueError, match="give that too"):
        KeyRule(select_channels=[1])


@pytest.mark.parametrize(
    ("sites", "kept"),
    [
        (["a_w1.png a_w2.png", "b_w1.png b_w3.png"], []),
        (["a_w1.png a_w2.png a.cls", "b_w1.png b.cls", "c_w2.png c_w1.png"], ["a", "c"]),
        (["a_w1.png a_w2.png", "b.txt", "c_w3.tif"], ["a", "b", "c"]),
    ],
)
def test_the_same_samples_are_withheld_in_one_shard_or_in_many(tmp_path, sites, kept):
    together, within = catalog_of(shards(tmp_path / "one", " ".join(sites)), channels=WELLS)
    shards(tmp_path / "many", *sites)
    for _ in ("built", "cached"):
        apart, across = catalog_of(tmp_path / "many", channels=WELLS)
        assert list(payloads(apart)) == list(payloads(together)) == kept
        assert apart.summary.fields == together.summary.fields
        assert [(e.key, e.field, e.problem[:18], e.fix) for e in across] == [
            (e.key, e.field, e.problem[:18], e.fix) for e in within
        ]
        assert all(error.shard.endswith(".tar") for error in across)


@pytest.mark.parametrize("selected", [None, ["2"]])
def test_a_written_shard_needs_no_scan_to_be_read_by_channel(tmp_path, monkeypatch, selected):
    files = [(f"{'é' * 80}/{site}_w{n}", "tif", bytes(n)) for site in "ab" for n in (1, 2)]
    Output.parse(tmp_path).put(0, [tar.entries([*files, ("c", "cls", b"1")]), tar.END], {})
    rule = {"channels": WELLS, "select_channels": selected}
    scanned = index_of((tmp_path / "part-000000.tar").read_bytes(), **rule)
    monkeypatch.setattr("wdsray.index.indexer.scan", None)
    catalog, _ = catalog_of(tmp_path, **rule)
    index = catalog._files._opened(0, None)
    assert (index.rows, index.digest) == (scanned.rows, scanned.digest)
