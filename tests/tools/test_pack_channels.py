"""`pack --channels`: a site's files stay together, and read back as one stack."""

import json
import re

import numpy as np
import pytest

import wdsray
from tests.support import command_line
from tests.support.datasets import image_bytes
from tests.tools.test_pack_reshard import by_key, folder_of
from wdsray.tools.pack import pack

WELLS = r"_w(\d+)"


def test_a_screen_reads_back_at_full_depth_with_any_choice_of_channels(tmp_path):
    rng, sites = np.random.default_rng(0), {}
    for key in (f"plate{p}/{well}_s1" for p in (1, 2) for well in ("A01", "A02", "B01")):
        sites[key] = rng.integers(0, 1 << 16, (6, 4, 5), np.uint16)
        (tmp_path / "in" / key).parent.mkdir(parents=True, exist_ok=True)
        for place, label in enumerate((1, 2, 3, 4, 10)):
            data = image_bytes(sites[key][..., place], "TIFF")
            (tmp_path / f"in/{key}_w{label}.tif").write_bytes(data)
    out, options = tmp_path / "out", ["--channels", WELLS]
    report = command_line.data(
        "pack", tmp_path / "in", out, *options, "--max-samples", 4, "--shuffle"
    )
    assert (report["samples"], len(report["shards"])) == (6, 2)
    assert report["channels"] == {"tif": ["1", "2", "3", "4", "10"]}
    assert "'4', '10'" in command_line.text("inspect", out, *options).stdout
    for selected, places in ((None, range(5)), ([10, 2], [4, 1])):
        samples = wdsray.read(out, channels=WELLS, select_channels=selected).decode()
        with samples.batch(6).loader(local=True, format="numpy") as loader:
            [batch] = loader
        assert batch["tif"].dtype == np.uint16 and sorted(batch["__key__"]) == list(sites)
        for key, stack, label in zip(batch["__key__"], batch["tif"], batch["cls"], strict=True):
            assert np.array_equal(stack, sites[key][..., places]) and label == int(key[5]) - 1


def test_a_sites_other_files_join_it(tmp_path):
    names = "a.1_w1.tif a.1_w2.TIF a.1.json a.1.mask.png a.1_w1.txt a.1_w2.txt notes.txt Thumbs.db"
    report = pack(folder_of(tmp_path / "in", *names.split()), str(tmp_path), channels=WELLS)
    assert by_key(report, channels=WELLS) == {
        "a_1": {
            "tif": [b"a.1_w1.tif", b"a.1_w2.TIF"],
            "txt": [b"a.1_w1.txt", b"a.1_w2.txt"],
            "json": b"a.1.json",
            "mask.png": b"a.1.mask.png",
        },
        "notes": {"txt": b"notes.txt"},
    }


def test_reading_without_channels_names_the_expression(tmp_path):
    report = packed(tmp_path, "a_w1.tif a_w2.tif")
    with pytest.warns(match=re.escape(f"channels=r'{WELLS}'")):
        assert list(by_key(report)) == ["a_w1", "a_w2"]


def packed(tmp_path, names, table=None, channels=WELLS):
    (tmp_path / "t.csv").write_text(table or "")
    folder, table = folder_of(tmp_path / "in", *names.split()), table and str(tmp_path / "t.csv")
    return pack(folder, str(tmp_path / "out"), channels=channels, table=table)


@pytest.mark.parametrize("cells", [["a"], ["p/a_w2.tif"], ["a_w1"], ["a_w2.tif", "p\\a_w1.tif"]])
def test_a_table_names_the_site_or_any_of_its_files(tmp_path, cells):
    table = "file,label\n" + "".join(f"{cell},7\n" for cell in cells)
    [sample] = by_key(packed(tmp_path, "p/a_w1.tif p/a_w2.tif", table), channels=WELLS).values()
    assert (sample["cls"], json.loads(sample["json"])["label"]) == (b"7", 7)


def test_what_differs_between_a_sites_rows_becomes_a_list(tmp_path):
    table = "file,ms,dose\na_w10.tif,30,1\na_w2.tif,20,1\nb_w2.tif,5,2\nb_w10.tif,5,2"
    with pytest.warns(match="differ in 'ms'"):
        report = packed(tmp_path, "a_w2.tif a_w10.tif b_w2.tif b_w10.tif", table)
    assert [json.loads(sample["json"]) for sample in by_key(report, channels=WELLS).values()] == [
        {"file": "a", "ms": [20, 30], "dose": 1},
        {"file": "b", "ms": [5, 5], "dose": 2},
    ]


def test_a_site_that_lacks_a_channel_is_packed_with_a_warning(tmp_path):
    with pytest.warns(match="1 of 2 samples lack a channel.*'b', which lacks '2'"):
        report = packed(tmp_path, "a_w1.tif a_w2.tif b_w1.tif")
    assert report["incomplete_samples"] == 1
    assert list(by_key(report, channels=WELLS, select_channels=["1"])) == ["a", "b"]
    with pytest.raises(wdsray.SampleError, match="lacks channel '2'"):
        by_key(report, channels=WELLS)


@pytest.mark.parametrize(
    ("names", "table", "channels", "message"),
    [
        ("a_ch1.tif", None, WELLS, "matches the end of no file's stem, such as 'a_ch1'"),
        ("a_w1.tif a.tif", None, WELLS, "both as one file"),
        ("a_w1x.tif a_w1y.tif", None, r"_w(\d).", "are both channel '1'"),
        ("cat/a_1_1.tif", None, r"_(\d)", "would take that sample's label for a channel"),
        ("a_w1.tif a_w2.tif", "file,label\na_w1,0\na_w2,1", WELLS, "differ in 'label'"),
        ("a_w1.tif a_w2.tif", "file,label\na_w1,0\na,0", WELLS, "two rows"),
    ],
)
def test_what_would_not_read_back_is_refused(tmp_path, names, table, channels, message):
    with pytest.raises(wdsray.WdsrayError, match=message):
        packed(tmp_path, names, table, channels)
    assert not (tmp_path / "out").exists()
