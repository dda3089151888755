"""What URLs name, and that their secrets stay hidden."""

import os
from pathlib import Path

import pytest

from wdsray.errors import WdsrayError, WdsrayWarning
from wdsray.storage.access import Storage
from wdsray.storage.store import Shard
from wdsray.storage.urls import absolute, join, redact, sidecar_url


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x")
        os.utime(folder / name, (1000.5, 1000.5))


def listed(folder, urls):
    return [os.path.relpath(shard.name, folder) for shard in Storage().list(urls)]


def test_absolute_splits_and_anchors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = [
        "a{0..1}.tar::./b.tar",
        [Path("c d")],
        "file:///x/e%20f.tar",
        "http://[::1]/g::s3://h/i",
    ]
    local = [f"{tmp_path}/{name}" for name in ("a{0..1}.tar", "b.tar", "c d")]
    assert absolute(given) == (*local, "/x/e f.tar", "http://[::1]/g", "s3://h/i")


@pytest.mark.parametrize("urls", [None, 3, b"a.tar", [None], {"a": "a.tar"}, [], "", "a::"])
def test_absolute_refuses_what_names_nothing(urls):
    with pytest.raises((TypeError, ValueError), match="urls"):
        absolute(urls)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:hunter2@host/a.tar", "https://host/a.tar"),
        ("https://hunter2@host:8080/a@b.tar#hunter2", "https://host:8080/a@b.tar"),
        ("https://host:8080/a@b.tar", "https://host:8080/a@b.tar"),
        ("https://me:hun@ter2@host/a.tar", "https://host/a.tar"),
        ("s3://KEY:12/hunter2+@bucket/a.tar?region=x", "s3://bucket/a.tar"),
        ("https://host/get?id=7&X-Amz-Signature=hunter2&odd=hunter2", "https://host/get?id=7"),
        ("s3://bucket/a-?.tar", "s3://bucket/a-?.tar"),
        ("abfs://box@account.example/a.tar?sig=hunter2", "abfs://box@account.example/a.tar"),
        ("/data/me@lab/a?b=c.tar", "/data/me@lab/a?b=c.tar"),
        (
            "pipe:curl -u me:hunter2 -H 'Auth: hunter2' 'https://host/a.tar?t=hunter2'",
            "pipe:curl ... https://host/a.tar",
        ),
        ("""pipe:sh -c "curl -u 'me:hunter2' https://h/a.tar" """, "pipe:sh ... https://h/a.tar"),
        ("pipe:TOKEN=hunter2 get a.tar", "pipe: ... a.tar"),
    ],
)
def test_names_hold_no_secret(url, name):
    shard = Shard(url, 1, "s")
    assert redact(url) == shard.name == name
    assert "ter2" not in repr(shard)


def test_ids_follow_the_file_and_not_its_signature():
    def id_of(url, size=1, stamp="s"):
        return Shard(url, size, stamp).id

    signed = "https://u:{0}@host/a.tar?versionId=1&X-Amz-Date={0}&X-Amz-Signature={0}&token={0}"
    assert id_of(signed.format(1)) == id_of(signed.format(2))
    ids = [id_of("/x/0.tar", size=2), id_of("/x/0.tar", stamp="t")]
    for url in ("/{}/0.tar", "https://h/get?key={}", "https://h/get?token={}", "pipe:get -n {}"):
        ids += [id_of(url.format("x")), id_of(url.format("y"))]
    assert len(set(ids)) == len(ids)


def test_derived_urls_keep_the_query():
    assert join("s3://k:s@b/out/?region=r", "a.tar") == "s3://k:s@b/out/a.tar?region=r"
    assert join("https://h/d?t=1", "a b#.tar") == "https://h/d/a%20b%23.tar?t=1"
    assert sidecar_url("https://h/a.tar?t=1") == "https://h/.wdsray-a.tar.index?t=1"
    assert (join("/", "a"), sidecar_url("/a?b=c.tar")) == ("/a", "/.wdsray-a?b=c.tar.index")


def test_patterns_expand_in_a_stable_order(tmp_path, monkeypatch):
    root = tmp_path / "run [1] {a,b}"
    shards = ["a0.tar", "a1.tar", "b 0.tgz", "c.TAR.zst"]
    clutter = ["a0.tar.idx", "t.csv", ".a.tar", "._a0.tar", "a2.tar.tmp", "_SUCCESS"]
    touch(root, *reversed(shards), *clutter, "sub/deep/d.tar", ".git/e.tar", "sub/bare")
    monkeypatch.chdir(root)
    assert listed(root, root) == listed(root, "./") == listed(root, "*") == shards
    assert listed(root, "a{1..0}.tar::b {0..0}.tgz") == ["a1.tar", "a0.tar", "b 0.tgz"]
    assert listed(root, ["{c,b}*", "a?.tar"]) == ["c.TAR.zst", "b 0.tgz", "a0.tar", "a1.tar"]
    assert listed(root, "**/*.tar") == ["a0.tar", "a1.tar", "sub/deep/d.tar"]
    assert listed(root, "s*/d*") == listed(root, "*/deep/d.tar") == ["sub/deep/d.tar"]
    assert listed(root, "sub/*/") == ["sub/deep/d.tar"]
    assert listed(root, "sub/*") == listed(root, (root / "sub/bare").as_uri()) == ["sub/bare"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a{0..3}.tar", r"a1\.tar', '.*a3\.tar' \(2 of 4"),
        ("*.{tgz,zst}", r"tgz', '.*zst' \(2 of 2"),
        ("a{0..2}*.{tar,tgz}", r"a1\*\.tar', '.*a1\*\.tgz' \(2 of 6"),
        ("{a1.tar,a*.tar}", r"a1\.tar"),
        ("z*.tar", r"z\*\.tar"),
        ("tables", "directly in it"),
        ("a{0..3.tar", "do not pair up"),
    ],
)
def test_gaps_and_empty_matches_are_named(tmp_path, pattern, message):
    touch(tmp_path, "a0.tar", "a2.tar", "tables/t.csv")
    with pytest.raises(WdsrayError, match=message):
        Storage().list(tmp_path / pattern)


def test_the_alternatives_of_a_glob_need_not_all_match(tmp_path, recwarn):
    touch(tmp_path, "train/0.tar", "train/1.tar")
    both = ["train/0.tar", "train/1.tar"]
    for pattern in ("train/*.{tar,tgz}", "train/{*.tgz,*.tar}", "train/{0..1}*.{tgz,tar}"):
        assert listed(tmp_path, tmp_path / pattern) == both
    recwarn.clear()
    assert listed(tmp_path, tmp_path / "train/*.{tar,tgz}") == both and not recwarn
    with pytest.warns(WdsrayWarning, match="vla"):
        assert listed(tmp_path, tmp_path / "{train,vla}/*.tar") == both


def test_fsspecs_cache_prefixes_are_dropped():
    assert absolute("simplecache::s3://b/a.tar::filecache::gs://b/c") == (
        "s3://b/a.tar",
        "gs://b/c",
    )


def test_a_loop_of_links_repeats_no_shard(tmp_path):
    touch(tmp_path, "d/a.tar")
    (tmp_path / "d/d").symlink_to(tmp_path / "d")
    with pytest.raises(WdsrayError, match="loop"):
        Storage().list(tmp_path / "**/*.tar")


def test_a_broken_link_in_a_folder_is_not_passed_over(tmp_path):
    touch(tmp_path, "a.tar")
    (tmp_path / "b.tar").symlink_to("gone")
    assert listed(tmp_path, tmp_path) == ["a.tar", "b.tar"]


@pytest.mark.parametrize("pattern", ["", "*.tar", "{a,b,c}.tar"])
def test_only_a_fresh_sidecar_counts(tmp_path, pattern):
    touch(tmp_path, "a.tar", ".wdsray-a.tar.index", "b.tar", ".wdsray-b.tar.index", "c.tar")
    os.utime(tmp_path / ".wdsray-b.tar.index", (5, 5))
    assert [shard.sidecar for shard in Storage().list(tmp_path / pattern)] == [True, False, False]
