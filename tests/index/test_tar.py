"""Every kind of tar is read as `tarfile` reads it, and damage is never taken for an ending."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.catalogs import catalog_of
from tests.support.datasets import SHARED
from tests.support.tar_builder import (
    damage_of,
    entry,
    index_of,
    keys_of,
    make_tar,
    patched,
    samples_of,
    withheld,
)
from wdsray.common.limits import Limits
from wdsray.errors import ShardError
from wdsray.index.shard_index import scan
from wdsray.index.tar.keys import KeyRule

seeded = settings(max_examples=150)
FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
HARD, SOFT = tarfile.LNKTYPE, tarfile.SYMTYPE


@st.composite
def shards(draw):
    """A tar whose samples' members are adjacent, its headers' places, and where its zeros start."""
    format = draw(st.sampled_from(FORMATS))
    longest = 20 if format == tarfile.USTAR_FORMAT else 150
    folders = st.sampled_from(["", "v1.2/", "d" * 90 + "/e/"])
    stems = st.text("ab9 é語\n", min_size=1, max_size=longest)
    keys = draw(st.lists(st.builds(str.__add__, folders, stems), max_size=6, unique=True))
    fields = st.lists(st.sampled_from(["jpg", "cls", "depth.npy"]), min_size=1, unique=True)
    sizes = st.sampled_from([0, 1, 511, 512, 513, 1500, 9000])
    members = [
        (f"{key}.{field}", (f"{key}{field}".encode() * 3000)[: draw(sizes)])
        for key in keys
        for field in draw(fields)
    ]
    data = make_tar(*members, format=format, mtime=draw(st.sampled_from([0, 1.5])))
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as tar:
        return data, tar.getmembers(), tar.offset


def by_tarfile(data, infos):
    samples = {}
    for info in infos:
        folder, slash, base = info.name.rpartition("/")
        stem, field = base.split(".", 1)
        samples.setdefault(folder + slash + stem, {})[field] = data[info.offset_data :][: info.size]
    return list(samples.items())


def assert_whole_samples_survive(broken, data, infos, at):
    """Damage at byte `at` is reported, serves only whole samples, and withholds at most one."""
    index = index_of(broken)
    served = samples_of(broken, index)
    assert damage_of(index)
    assert served == by_tarfile(data, infos)[: len(served)]
    begun = by_tarfile(data, [info for info in infos if info.offset_data <= at])
    assert keys_of(index) + list(withheld(index)) == [key for key, _ in begun]
    assert len(withheld(index)) <= 1


@seeded
@given(shards())
def test_agrees_with_tarfile(shard):
    data, infos, _ = shard
    assert index_of(data).problems == ()
    assert samples_of(data) == by_tarfile(data, infos)


@seeded
@given(shards(), st.data())
def test_a_cut_anywhere_is_reported(shard, choose):
    data, infos, end = shard
    edges = [0, end, end + 512, *(at for i in infos for at in (i.offset, i.offset_data))]
    at = choose.draw(st.integers(0, end + 1023) | st.sampled_from(edges))
    assert_whole_samples_survive(data[:at], data, infos, at)


@seeded
@given(shards().filter(lambda shard: shard[1]), st.data())
def test_a_changed_header_byte_is_reported(shard, choose):
    data, infos, _ = shard
    info = choose.draw(st.sampled_from(infos))
    header = choose.draw(st.sampled_from([info.offset, info.offset_data - 512]))
    at = header + choose.draw(st.integers(0, 511).filter(lambda at: not 148 <= at < 156))
    broken = data[:at] + bytes([data[at] ^ choose.draw(st.integers(1, 255))]) + data[at + 1 :]
    assert_whole_samples_survive(broken, data, infos, header)


@pytest.mark.parametrize("payload", [b"", b"x", bytes(512), bytes(512) + b"x", bytes(4000)])
@pytest.mark.parametrize("mtime", [0, 1.5])
def test_a_zeroed_header_is_neither_an_end_nor_a_join(payload, mtime):
    members = [(f"{key}.{field}", payload) for key in "abc" for field in ("jpg", "cls")]
    data = make_tar(*members, "z.jpg", format=tarfile.PAX_FORMAT, mtime=mtime)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        infos = tar.getmembers()
    for at in {at for info in infos for at in (info.offset, info.offset_data - 512)}:
        assert_whole_samples_survive(data[:at] + bytes(512) + data[at + 512 :], data, infos, at)


def test_a_download_that_left_zeros_is_reported():
    data = make_tar(*[(f"{n}.jpg", b"x" * 5000) for n in range(20)])
    index = index_of(data[:13000].ljust(len(data), b"\0"))
    assert "zero bytes" in damage_of(index)
    assert (keys_of(index), list(withheld(index))) == (["0", "1"], ["2"])
    assert "zero bytes" in damage_of(index_of(bytes(1 << 20)))


def test_zeros_that_could_be_padding_or_a_lost_end_give_a_warning(tmp_path):
    data = make_tar(*[f"{n}.txt" for n in range(205)])
    (tmp_path / "a.tar").write_bytes(data[:8192].ljust(len(data), b"\0"))
    with pytest.warns(match="ends in 206,848 zero bytes.*lost its end"):
        assert len(catalog_of(tmp_path)[0]) == 8
    assert not index_of(blocked(make_tar("a.txt"), 100)).facts


def test_a_cut_in_an_unsorted_tar_withholds_every_incomplete_sample():
    data = make_tar("a.jpg", "b.jpg", "c.jpg", "d.jpg", "a.cls", "b.cls", "c.cls", "d.cls")
    index = index_of(data[: 6 * 1024 + 514])
    assert (keys_of(index), list(withheld(index))) == (["a", "b"], ["c", "d"])


def test_a_cut_after_the_last_member_withholds_nothing():
    data = make_tar("a.jpg", "b.jpg")
    for length in (2048 + 512, 5000):
        assert "cut short" in damage_of(index_of(data[:length]))
        assert keys_of(index_of(data[:length])) == ["a", "b"]


def test_a_fault_from_the_decompressor_is_reported_once():
    data = make_tar("a.jpg", "b.jpg")
    for length, keys in ((len(data), ["a", "b"]), (1540, ["a"]), (0, [])):
        index = index_of(data[:length], damage="its gzip data ends early")
        assert damage_of(index).count("its gzip data ends early") == 1
        assert keys_of(index) == keys


@pytest.mark.parametrize("padded", [(True, True), (True, False), (False, True), (False, False)])
def test_joined_tars_give_the_samples_of_both(padded):
    data = make_tar("a.jpg", ("b.jpg", b"1"), padded=padded[0])
    data += make_tar(("b.jpg", b"2"), entry("c.jpg", HARD, "b.jpg"), padded=padded[1])
    assert index_of(data).problems == ()
    assert samples_of(data)[1:] == [
        (k, {"jpg": v}) for k, v in zip("bbc", (b"1", b"2", b"2"), strict=True)
    ]


def blocked(data, factor):
    return data + bytes(-len(data) % (512 * factor))


@seeded
@given(shards().filter(lambda shard: shard[1]), st.integers(1, 1000))
def test_any_blocking_factor_is_an_ending(shard, factor):
    data, infos, end = shard
    padded = blocked(data[: end + 1024], factor)
    assert index_of(padded).problems == ()
    assert samples_of(padded) == by_tarfile(data, infos)


@pytest.mark.parametrize("factor", [7, 33, 100, 2048])
def test_joined_tars_of_another_blocking_factor(factor):
    index = index_of(b"".join(blocked(make_tar(n, padded=False), factor) for n in ("a.x", "b.x")))
    assert (keys_of(index), index.problems) == (["a", "b"], ())


def test_unpadded_tars_may_happen_to_fill_whole_records():
    small = make_tar(("a.jpg", b"x" * 3584), padded=False)
    index = index_of(small + small + make_tar("b.jpg"))
    assert (len(small), index.problems, keys_of(index)) == (5120, (), ["a", "a", "b"])


def test_empty_tars_have_no_samples():
    empty, one = make_tar(), make_tar("a.jpg")
    for data, keys in [
        (empty, []),
        (bytes(1024), []),
        (empty + one + empty + one + empty, ["a"] * 2),
    ]:
        assert (keys_of(index_of(data)), index_of(data).problems) == (keys, ())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>404</title>" + b" " * 2000, "HTML page"),
        (b"<?xml version='1.0'?><Error>", "XML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(900), "zip"),
        (b"Not Found", "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(data, words):
    assert words in damage_of(index_of(data))


def test_links_give_the_bytes_of_their_target():
    data = make_tar(
        entry("early.jpg", SOFT, "d/chain.jpg"),
        ("./d/" + "x" * 120 + ".jpg", b"pixels"),
        entry("hard.jpg", HARD, "./d/" + "x" * 120 + ".jpg"),
        entry("d/chain.jpg", SOFT, "../hard.jpg"),
        entry("latest", SOFT, "d"),
        entry("through.jpg", SOFT, "latest/chain.jpg"),
    )
    assert index_of(data).problems == ()
    assert [fields for _, fields in samples_of(data)] == [{"jpg": b"pixels"}] * 5


@pytest.mark.parametrize("target", ["gone.jpg", "/a.jpg", "../a.jpg", "b.jpg", "loop", "d", ""])
def test_a_link_to_no_member_withholds_its_sample(target):
    others = [entry("loop", SOFT, "b.jpg"), entry("d", tarfile.DIRTYPE)]
    index = index_of(make_tar("a.jpg", "b.cls", entry("b.jpg", SOFT, target), *others))
    assert keys_of(index) == ["a"]
    assert withheld(index)["b"].field == "jpg"
    assert repr(target) in withheld(index)["b"].problem


def test_a_link_to_a_cut_member_is_withheld():
    data = make_tar("a.jpg", entry("b.jpg", SOFT, "c.jpg"), ("c.jpg", b"x" * 900))
    assert keys_of(index_of(data[:2500])) == ["a"]


def test_old_and_unusual_headers():
    data = make_tar("é.jpg")
    for variant in (
        patched(patched(data, 257, bytes(8)), 156, b"\0"),  # v7
        patched(data, 156, b"7"),  # contiguous file
        patched(data, 124, b"          6 "),
        patched(data, 124, b"\x80" + (6).to_bytes(11)),
        patched(data, 345, b"14000000000\0"),  # GNU access time where ustar has its prefix
        patched(data, 0, b"", signed=True),
    ):
        assert samples_of(variant) == [("é", {"jpg": "é.jpg".encode()})]


@pytest.mark.parametrize(
    "size", [b"-0000001000\0", b"\xff" * 12, b"\x80" + b"\xff" * 11, b"9" * 12]
)
def test_an_impossible_size_is_damage(size):
    assert "garbled" in damage_of(index_of(patched(make_tar("a.jpg"), 124, size)))


@pytest.mark.parametrize(
    "records", [b"0 path=a.jpg\n", b"99 path=a.b\n", b"13 size=-512\n", b"-1 a=\n"]
)
def test_malformed_pax_records_are_damage(records):
    data = patched(make_tar(("pax", records), "a.jpg"), 156, b"x")
    assert "garbled" in damage_of(index_of(data))


@pytest.mark.parametrize("format", FORMATS)
def test_names_that_are_not_utf8_stay_distinct(format):
    data = make_tar(("caf\udce9.jpg", b""), ("caf\udce8.jpg", b""), format=format)
    assert keys_of(index_of(data)) == [r"caf\xe9", r"caf\xe8"]


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_member_over_8_gib(format):
    info = tarfile.TarInfo("big.bin")
    info.size = 9 << 30
    head, tail = info.tobuf(format), make_tar("next.bin", padded=False)
    resume = len(head) + info.size

    def pread(offset, count):
        assert count < 1 << 20
        return (head[offset:] if offset < resume else tail[offset - resume :])[:count]

    index = scan(pread, resume + len(tail), rule=KeyRule(), limits=Limits())
    members = index.rows["members"].flatten().to_pylist()
    assert index.problems == ()
    assert [(m["offset"], m["size"]) for m in members] == [(len(head), 9 << 30), (resume + 512, 8)]


def test_limits_name_the_option_that_raises_them():
    data = make_tar(("a.jpg", b"x" * 11), "b.jpg", "c" * 200 + ".jpg")
    assert "member_bytes" in str(withheld(index_of(data, Limits(member_bytes=10)))["a"])
    assert "header_bytes" in damage_of(index_of(data, Limits(header_bytes=100)))


def test_short_reads_are_continued_and_failed_reads_are_raised():
    data = make_tar(("a.jpg", b"x" * 9000), "b.jpg", mtime=1.5, format=tarfile.PAX_FORMAT)
    options = {"rule": KeyRule(), "limits": Limits()}
    assert scan(lambda at, n: data[at : at + min(n, 100)], len(data), **options) == index_of(data)
    assert "ends before" in damage_of(
        scan(lambda at, n: data[:2000][at : at + n], len(data), **options)
    )

    def refuse(offset, count):
        raise ShardError("access denied")

    with pytest.raises(ShardError, match="access denied"):
        scan(refuse, len(data), **options)


def gnu_tar(folder, *options):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    return subprocess.check_output(["tar", "-cf", "-", "--sort=name", *options, "-C", folder, "."])


@pytest.mark.parametrize(
    "option",
    [
        "-Hgnu",
        "-Holdgnu",
        "-Hposix",
        "-Hustar",
        "-Hv7",
        *(f"-b{n}" for n in (1, 7, 100, 126, 333, 2048, 10000)),
        "--label=v1.0",
    ],
)
def test_shards_made_by_gnu_tar(tmp_path, option):
    (tmp_path / "v1.2").mkdir()
    (tmp_path / "v1.2/é.jpg").write_bytes(b"pixels")
    os.link(tmp_path / "v1.2/é.jpg", tmp_path / "a.jpg")
    os.symlink("v1.2/é.jpg", tmp_path / "b.jpg")
    data = gnu_tar(tmp_path, option)
    assert (index_of(data).problems, index_of(data).ignored) == ((), 0)
    assert samples_of(data) == [(key, {"jpg": b"pixels"}) for key in ("a", "b", "v1.2/é")]


@pytest.mark.parametrize("options", ["-Hgnu", "-Hposix", "-Hposix --sparse-version=0.0"])
def test_a_sparse_member_is_refused_and_the_next_is_read(tmp_path, options):
    with open(tmp_path / "a.npy", "wb") as file:
        for piece in range(40):
            file.seek(piece << 16)
            file.write(b"x")
    (tmp_path / "b.npy").write_bytes(b"dense")
    data = gnu_tar(tmp_path, "--sparse", *options.split())
    if len(data) > 1 << 20:
        pytest.skip("this file system has no sparse files")
    assert "--sparse" in str(withheld(index_of(data))["a"])
    assert samples_of(data) == [("b", {"npy": b"dense"})]


@pytest.mark.parametrize(
    "name", ["fsdd/digits-000.tar", "webdataset/mpdata.tar", "webdataset/tendata.tar"]
)
def test_published_shards(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip("needs ../shared/data")
    data = path.read_bytes()
    with tarfile.open(path) as tar:
        assert samples_of(data) == by_tarfile(data, tar.getmembers())
    assert index_of(data).problems == ()
