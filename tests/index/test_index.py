"""Names become the right samples, and an index survives being stored."""

import dataclasses
import subprocess
import sys
import tarfile

import pyarrow as pa
import pytest

from tests.support.tar_builder import entry, index_of, keys_of, make_tar, samples_of, withheld
from wdsray.index import shard_index as index_module
from wdsray.index.shard_index import ShardIndex
from wdsray.index.tar.keys import KeyRule

WELLS = r"_w(\d+)"


@pytest.mark.parametrize(
    ("name", "rule", "key", "field"),
    [
        ("v1.2/a.png", "first_dot", "v1.2/a", "png"),
        ("././a.png", "first_dot", "a", "png"),
        ("take1.5.wav", "first_dot", "take1", "5.wav"),
        ("v1.2/take1.5.wav", "last_dot", "v1.2/take1.5", "wav"),
        ("A.Depth.NPY", "first_dot", "A", "depth.npy"),
        ("val/__background__/a.jpg", "first_dot", "val/__background__/a", "jpg"),
        ("thumbs/desktop.jpg", "first_dot", "thumbs/desktop", "jpg"),
    ],
)
def test_key_and_field(name, rule, key, field):
    data = make_tar(name)
    assert samples_of(data, index_of(data, key=rule)) == [(key, {field: name.encode()})]


@pytest.mark.parametrize("rule", ["first_dot", "last_dot"])
def test_clutter_is_passed_over_and_files_without_a_field_are_counted(rule):
    clutter = ["._a.jpg", "d/._a.jpg", "./.DS_Store", "__MACOSX/a.jpg", "__meta__/b.json"]
    folders = [entry("v1.2", tarfile.DIRTYPE), entry("v1.3/", tarfile.AREGTYPE)]
    data = make_tar(*clutter, *folders, "README", "v1.2/LICENSE", ".gitignore", "b.", "a.jpg")
    index = index_of(data, key=rule)
    assert (keys_of(index), index.ignored, index.problems) == (["a"], 4, ())


@pytest.mark.parametrize("prefix", ["", "./", "d/"])
@pytest.mark.parametrize(
    "name",
    [
        *("Thumbs.db", "ehthumbs_vista.db", "Desktop.ini", "a.jpg:Zone.Identifier", "~$wells.xlsx"),
        *("$RECYCLE.BIN/b.jpg", "System Volume Information/b.log", "@eaDir/a.jpg/thumb.jpg"),
        *(".ipynb_checkpoints/a-checkpoint.jpg", ".Trash-1000/b.jpg", "__pycache__/b.pyc"),
    ],
)
def test_what_systems_leave_behind_is_no_sample(prefix, name):
    for names in ([prefix + name, "a.jpg"], ["a.jpg", prefix + name]):
        index = index_of(make_tar(*names))
        assert (keys_of(index), index.fields, index.ignored) == (["a"], {"jpg": 1}, 0)


def test_top_folders_that_webdataset_reserves_are_counted_as_ignored():
    index = index_of(make_tar("__index__/b.json", "./__notes__/d/c.txt", "__a__.jpg"))
    assert (keys_of(index), index.ignored) == (["__a__"], 2)


def test_an_unsorted_tar_gives_whole_samples():
    data = make_tar("b.jpg", "a.jpg", "c.png", "a.cls", "b.cls")
    assert samples_of(data) == [
        ("b", {"jpg": b"b.jpg", "cls": b"b.cls"}),
        ("a", {"jpg": b"a.jpg", "cls": b"a.cls"}),
        ("c", {"png": b"c.png"}),
    ]
    assert index_of(data).fields == {"jpg": 2, "png": 1, "cls": 2}


@pytest.mark.parametrize(
    "twin", ["a.jpg", "a.JPG", "./a.jpg", entry("a.jpg", tarfile.LNKTYPE, "a.jpg")]
)
def test_a_repeated_member_withholds_its_sample(twin):
    index = index_of(make_tar("a.jpg", "a.cls", "b.jpg", twin))
    assert (keys_of(index), index.fields) == (["b"], {"jpg": 1})
    assert withheld(index)["a"].field == "jpg"


def test_channels_are_stacked_in_natural_order():
    names = ["s1_w10.png", "s1.json", "s1_w2.png", "s2_w2.png", "s1_w1.png", "s2_w1.png"]
    data = make_tar(*names, "s2_w10.png", "s_w1x.png")
    index = index_of(data, channels=WELLS)
    members = index.rows["members"][0].as_py()
    assert [(data[m["offset"] :][: m["size"]], m["channel"]) for m in members] == [
        (b"s1_w1.png", 0),
        (b"s1_w2.png", 1),
        (b"s1_w10.png", 2),
        (b"s1.json", -1),
    ]
    assert (keys_of(index), index.fields) == (["s1", "s2", "s_w1x"], {"png": 3, "json": 1})


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["b_w1.png"], "lacks channel '2'"),
        (["b_w1.png", "b_w2.png", "b_W2.png"], "more than once"),
        (["b_w1.png", "b_w2.png", "b.png"], "both as one file"),
    ],
)
def test_a_stack_that_is_not_whole_is_withheld(names, words):
    index = index_of(make_tar("a_w1.png", "a_w2.png", *names), channels="(?i)" + WELLS)
    assert keys_of(index) == ["a"]
    assert words in withheld(index)["b"].problem


@pytest.mark.parametrize(
    "rule", [{"key": "dot"}, *({"channels": c} for c in ("_w", "(a)(b)", "(", 1))]
)
def test_a_bad_rule_is_refused(rule):
    with pytest.raises(ValueError, match=f"{next(iter(rule))}=.*give"):
        KeyRule(**rule)


def test_the_digest_follows_the_headers():
    variants = [
        make_tar(("a.jpg", b"1")),
        make_tar(("b.jpg", b"1")),
        make_tar(("a.png", b"1")),
        make_tar(("a.jpg", b"12")),
        make_tar(("a.jpg", b"1"), mtime=1),
    ]
    assert len({index_of(data).digest for data in variants}) == len(variants)
    assert index_of(variants[0]).digest == index_of(make_tar(("a.jpg", b"1"), padded=False)).digest


@pytest.mark.parametrize("length", [0, 4000, None])
def test_an_index_reads_back_as_written(tmp_path, length):
    data = make_tar("é.jpg", "b.jpg", "b.jpg", "README", "c.cls")[:length]
    index = dataclasses.replace(index_of(data), facts={"size": 7, "packed": None})
    (tmp_path / "index").write_bytes(index.to_bytes())
    with pa.memory_map(str(tmp_path / "index")) as file:
        before = pa.total_allocated_bytes()
        loaded = ShardIndex.from_buffer(file.read_buffer())
        assert pa.total_allocated_bytes() <= before
    loaded.validate()
    assert dataclasses.replace(loaded, problems=index.problems) == index
    assert list(map(repr, loaded.problems)) == list(map(repr, index.problems))
    assert loaded.to_bytes() == index.to_bytes()


def test_a_damaged_index_file_is_refused_or_means_the_same():
    index = index_of(make_tar("a.jpg", "a.cls", "b.jpg"))
    stored = index.to_bytes()
    for at in range(len(stored)):
        with pytest.raises(ValueError, match="not a usable"):
            ShardIndex.from_buffer(stored[:at])
        for flip in (0x01, 0x80):
            try:
                loaded = ShardIndex.from_buffer(
                    stored[:at] + bytes([stored[at] ^ flip]) + stored[at + 1 :]
                )
                loaded.validate()
            except ValueError:
                continue
            assert loaded == index


def test_another_format_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_module, "FORMAT", 3)
        stored = index_of(make_tar("a.jpg")).to_bytes()
    with pytest.raises(ValueError, match="version 3"):
        ShardIndex.from_buffer(stored)


def test_indexing_imports_no_heavy_package():
    code = (
        "import sys; from wdsray.index.shard_index import *; data = sys.stdin.buffer.read();"
        "index = scan(lambda at, n: data[at:at + n], len(data), rule=KeyRule(), limits=Limits());"
        "ShardIndex.from_buffer(index.to_bytes()).validate();"
        "print(len(index.rows), {'pandas', 'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", code], input=make_tar("a.jpg")
    ).split() == [b"1", b"set()"]
