"""`pack` and `reshard`, as the command line calls them."""

import datetime
import gzip
import io
import json
from itertools import groupby

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import wdsray
from tests.support.datasets import image_bytes, screen, write_shards, write_tar
from wdsray.media.imaging import images
from wdsray.tools.pack import pack
from wdsray.tools.reshard import reshard


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())
    return str(root)


def by_key(report, **options):
    samples = wdsray.read(report["shards"], **options)
    found = (samples[number] for number in range(len(samples)))
    return {s["__key__"]: {k: v for k, v in s.items() if k[:2] != "__"} for s in found}


def test_class_folders(tmp_path):
    names = "cat/a.JPG cat/a.mask.png cat/a.json dog/a.1.jpg dog/a.2.jpg dog/._a.jpg README x.txt"
    folder = folder_of(tmp_path, *names.split())
    with pytest.warns(match="left out 1 files"):
        report = pack(folder, f"{folder}/shards", max_samples=2)
        again = pack(folder, f"{folder}/shards", max_samples=2)
    assert again == json.loads(json.dumps(report)) | {"reused_shards": 2}
    assert (report["samples"], report["classes"], report["renamed_keys"]) == (3, ["cat", "dog"], 2)
    reasons = ("hidden_files", "files_without_extension", "files_outside_class_folders")
    assert report["left_out"] == dict.fromkeys(reasons, 1)
    cat, dog = (
        {"cls": b"0", "json": b'{"class": "cat"}'},
        {"cls": b"1", "json": b'{"class": "dog"}'},
    )
    cat |= {"jpg": b"cat/a.JPG", "mask.png": b"cat/a.mask.png", "file.json": b"cat/a.json"}
    assert by_key(report) == {
        "cat/a": cat,
        "dog/a_1": dog | {"jpg": b"dog/a.1.jpg"},
        "dog/a_2": dog | {"jpg": b"dog/a.2.jpg"},
    }
    (tmp_path / "dog/a.1.jpg").write_bytes(b"edited")
    with pytest.warns(match="left out"), pytest.raises(wdsray.WdsrayError, match="overwrite"):
        pack(folder, f"{folder}/shards", max_samples=2)


@pytest.mark.parametrize("kind", ["csv", "spreadsheet", "parquet", "excel", "lines", "folder"])
def test_files_and_a_table_that_lies_among_them(tmp_path, kind):
    folder = folder_of(tmp_path / "in", *(f"img/00{n}.png" for n in range(5)))
    names = ["000", "001.png", "img/002", "C:\\photos\\img\\003.png", "009.png"]
    frame = pd.DataFrame({"Label": list("babab"), "file": names, "dose": [0.5, 1, 2, 3, 4]})
    table = tmp_path / "in/table.dat"
    if kind == "parquet":
        frame.to_parquet(table)
    elif kind == "excel":
        frame.to_excel(table := table.with_suffix(".xlsx"), index=False)
    elif kind == "lines":
        frame.to_json(table, orient="records", lines=True)
    elif kind == "folder":
        table.mkdir()
        for number, part in enumerate([frame[:2], frame[2:]]):
            part.to_csv(table / f"{number}.csv", index=False)
    elif kind == "csv":
        frame.to_csv(table, index=False)
    else:
        text = "My screen;;\n" + frame.to_csv(index=False, sep=";", decimal=",")
        table.write_text(text, "utf-16")
    with pytest.warns(match="img/004.png|009.png"):
        report = pack(folder, str(tmp_path / "out"), table=str(table), shuffle=True)
    assert report["left_out"] == {"rows_without_file": 1, "files_without_row": 1}
    assert (report["on"], report["classes"]) == ("file", ["a", "b"])
    found = by_key(report)
    assert list(found) != sorted(found) == [f"img/00{n}" for n in range(4)]
    assert [found[key]["cls"] for key in sorted(found)] == [b"1", b"0", b"1", b"0"]
    assert json.loads(found["img/000"]["json"]) == {"Label": "b", "file": "000", "dose": 0.5}


@pytest.mark.parametrize(
    ("names", "table", "message"),
    [
        (["a.b.png", "a_b.png"], None, "cannot be told apart"),
        ([".hidden"], None, "Found no file"),
        (["x/a.png", "y/a.png"], "file\na.png", "could be 'x/a', 'y/a'"),
        (["a.png", "a.txt"], "file\na.png\na.txt", "two rows"),
        (["a.png"], "file,id\na.png,a", "Several columns"),
        (["a.png"], "file,id\nb.png,1", "No column"),
        (["a.png", "b.png", "c.png"], "a.png,cat\nb.png,dog\nc.png,cat", "on='column_1'"),
        (["train/cat/a.png", "train/dog/b.png", "test/cat/c.png"], None, "like splits"),
        (["train2017/a.png", "val2017/b.png"], None, "like splits"),
        (["x/cat/a.png", "x/dog/b.png", "y/cat/c.png", "y/dog/d.png"], None, "either could be"),
        (["pets/cat/a.png", "pets/dog/b.png"], None, "either could be"),
        (["images/a.png", "masks/a_mask.png"], None, "parts of the same"),
        (["scans/a.png", "masks/a.png"], None, "parts of the same"),
        (["scans/a.png", "boxes/a.xml"], None, "parts of the same"),
    ],
)
def test_pack_refuses_what_it_would_have_to_guess(tmp_path, names, table, message):
    (tmp_path / "t.csv").write_text(table or "")
    folder = folder_of(tmp_path / "in", *names)
    with pytest.raises(wdsray.WdsrayError, match=message):
        pack(folder, str(tmp_path / "out"), table=table and str(tmp_path / "t.csv"))


@pytest.mark.parametrize("options", [{"shuffle": True}, {"group_by": ["json.experiment"]}])
def test_reshard_reorders_and_changes_no_byte(tmp_path, options):
    stored = {sample.pop("__key__"): sample for sample in screen()}
    shards = wdsray.read(write_shards(tmp_path / "in", screen(), 3))
    report = reshard(shards, str(tmp_path / "out"), max_samples=40, **options)
    found = by_key(report)
    assert (len(report["shards"]), report["samples"]) == (3, 99)
    assert found == stored and list(found) != list(stored)
    runs = len(list(groupby(key[:3] for key in found)))
    assert runs == 13 if "group_by" in options else runs > 60


def test_resize_keeps_format_depth_and_channels(tmp_path):
    def flat(channels, dtype=np.uint8, step=40):
        return np.tile((np.arange(1, channels + 1) * step).astype(dtype), (40, 60, 1)).squeeze()

    stack, palette = io.BytesIO(), io.BytesIO()
    tifffile.imwrite(stack, flat(5, np.uint16, 9001), photometric=1, planarconfig="contig")
    Image.fromarray(flat(3)).quantize(4).save(palette, "PNG")
    large = {
        "jpg": image_bytes(flat(3), "JPEG"),
        "grey.jpg": image_bytes(flat(1), "JPEG"),
        "really_png.jpg": image_bytes(flat(2, step=85) + np.uint8(85)),
        "stains.png": image_bytes(flat(4) * np.uint8([1, 1, 1, 0])),
        "deep.png": image_bytes(flat(1, np.uint16, 40_001)),
        "colour.png": bytes(imagecodecs.png_encode(flat(3, np.uint16, 9001))),
        "palette.png": palette.getvalue(),
        "stack.tif": stack.getvalue(),
        "float.tif": image_bytes(flat(1, np.float32, 0.25), "TIFF"),
        "webp": image_bytes(flat(3), "WEBP"),
    }
    same = {"small.jpg": image_bytes(flat(3)[:20], "JPEG"), "json": b"{ }"}
    shard = write_tar(tmp_path / "in.tar", [(f"a.{k}", v) for k, v in (large | same).items()])
    found = by_key(reshard(wdsray.read(shard), str(tmp_path / "out"), resize=20))["a"]
    assert same.items() <= found.items()
    for name, data in large.items():
        before, after = (images.native(one, wdsray.Limits()) for one in (data, found[name]))
        assert (found[name][:3], after.dtype) == (data[:3], before.dtype), name
        lossy = data[:2] in (b"\xff\xd8", b"RI")
        np.testing.assert_allclose(after, before[:20, :30], atol=5 * lossy, err_msg=name)
    assert Image.open(io.BytesIO(found["palette.png"])).mode == "P"


def test_splits_number_their_classes_alike(tmp_path):
    folder = folder_of(tmp_path / "val", "dog/b.png")
    (tmp_path / "val/cat").mkdir()
    (tmp_path / "t.csv").write_text("file,label\na.png,cat\nb.png,dog")
    assert by_key(pack(folder, str(tmp_path / "one")))["dog/b"]["cls"] == b"1"
    with pytest.warns(match="rows without file"):
        report = pack(folder, str(tmp_path / "two"), table=str(tmp_path / "t.csv"))
    assert by_key(report)["dog/b"]["cls"] == b"1"


def test_reshard_takes_dotted_keys_gzipped_images_and_any_table(tmp_path):
    png = gzip.compress(image_bytes(np.zeros((40, 60), np.uint8)))
    dotted = wdsray.read(write_tar(tmp_path / "a.tar", [("a.1.txt", b"x")]), key="last_dot")
    table = pd.DataFrame({"key": ["a.1"], "mg/l": [2], "day": [datetime.date(2020, 1, 2)]})
    found = by_key(reshard(dotted.join(table, "key"), str(tmp_path / "one")))["a_1"]
    assert found.items() >= {"txt": b"x", "mg_l.json": b"2", "day.txt": b"2020-01-02"}.items()
    gzipped = wdsray.read(write_tar(tmp_path / "b.tar", [("b.png.gz", png)]))
    found = by_key(reshard(gzipped, str(tmp_path / "two"), resize=20))["b"]
    assert Image.open(io.BytesIO(gzip.decompress(found["png.gz"]))).size == (30, 20)


def labels(report):
    return {key: int(sample["cls"]) for key, sample in by_key(report).items() if "cls" in sample}


@pytest.mark.parametrize(
    ("names", "level", "expected"),
    [
        (["cat/1.png", "dog/1.png"], None, [0, 1]),
        (["cat/images/a.png", "dog/images/b.png"], None, [0, 1]),
        (["test/dog/a.png", "train/cat/b.png", "train/dog/c.png"], 2, [1, 0, 1]),
        (["clean/a.png", "noisy/b.png"], 1, [0, 1]),
        (["test/a.png", "train/b.png"], 0, []),
    ],
)
def test_which_folders_are_classes(tmp_path, names, level, expected):
    report = pack(folder_of(tmp_path / "in", *names), str(tmp_path / "out"), class_level=level)
    assert (list(labels(report).values()), report["samples"]) == (expected, len(names))


@pytest.mark.parametrize(
    ("folders", "outs"),
    [
        (["val", "train"], ["one", "two"]),
        (["one", "two"], ["out/a-%d.tar", "out/b-%d.tar"]),
        (["one", "two"], ["out/val", "out/train"]),
    ],
)
def test_a_second_pack_gives_no_number_another_meaning(tmp_path, folders, outs):
    first = folder_of(tmp_path / "in" / folders[0], "dog/a.png")
    second = folder_of(tmp_path / "in" / folders[1], "cat/b.png", "dog/c.png")
    for _ in range(2):
        one, two = (
            labels(pack(folder, str(tmp_path / out)))
            for folder, out in zip([first, second], outs, strict=True)
        )
        assert one["dog/a"] == two["dog/c"] == 1 - two["cat/b"]
