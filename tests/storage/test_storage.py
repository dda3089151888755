"""Every kind of storage gives the right bytes or a clear error."""

import logging
import os
import pickle
import random
import threading
import traceback
import uuid
import warnings
from dataclasses import replace

import pyarrow.fs as pafs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from tests.support.servers import SECRET, http_server, s3_server
from tests.support.storage_cases import DATA, expected, get, one_shard, read_all, scattered
from tests.support.waiting import eventually
from wdsray.errors import DataError, ShardError, WdsrayError
from wdsray.storage.access import Storage
from wdsray.storage.store import Shard
from wdsray.storage.urls import join

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def bucket(folder):
    with s3_server() as server:
        server.upload(folder, "set/")
        yield server


@pytest.fixture
def s3(bucket):
    bucket.reset()
    yield bucket
    bucket.faults, bucket.status = 0, None


@pytest.fixture
def web(folder):
    with http_server(folder) as server:
        yield server


@pytest.fixture(params=["s3", "web"])
def remote(request):
    """A server, and the URL of its three shards."""
    server = request.getfixturevalue(request.param)
    if request.param == "s3":
        return server, server.url("set/{0..2}.tar")
    return server, server.url("{0..2}.tar?token=" + SECRET).replace("//", f"//me:{SECRET}@")


@pytest.fixture(params=["local", "s3", "arrow", "fsspec"])
def writable(request, tmp_path):
    """A storage, and a folder in it that does not exist yet."""
    name = uuid.uuid4().hex
    if request.param == "s3":
        return Storage(), request.getfixturevalue("s3").url(name)
    if request.param == "arrow":
        return Storage(pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())), name
    return Storage(), f"memory://{name}" if request.param == "fsspec" else str(tmp_path / name)


def test_files_are_written_whole_or_not_at_all(writable):
    storage, folder = writable
    url = join(folder, "a.tar.gz")
    assert (storage.names(folder), storage.read_file(url), storage.stat(url)) == (set(), None, None)
    with storage.create(url) as file:
        file.write(b"first")
        assert storage.stat(url) is None
    with pytest.raises(KeyboardInterrupt), storage.create(url) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert storage.read_file(url) == b"first"
    storage.write_file(url, b"")
    assert (storage.names(folder), storage.read_file(url)) == ({"a.tar.gz"}, b"")
    storage.delete(url)
    storage.delete(url)
    assert storage.names(folder) == set()


@pytest.mark.parametrize("odd", ["run[1]", "a b+é", "50%25", "a#b", "x=1&y", "{a}", "a*"])
def test_odd_names_are_written_listed_read_and_deleted(writable, odd):
    storage, folder = writable
    url = join(folder, f"{odd}/{odd}.tar")
    storage.write_file(url, DATA[0])
    assert storage.names(folder) == {odd} and storage.names(join(folder, odd)) == {f"{odd}.tar"}
    assert get(storage, [storage.stat(url)], [(0, 5, 5)]) == [DATA[0][5:10]]
    storage.delete(url)
    assert storage.stat(url) is None


def test_a_rewrite_straight_after_reading_is_seen(writable):
    storage, folder = writable
    url = join(folder, "a.tar")
    storage.write_file(url, DATA[0])
    (shard,) = storage.list(folder)
    assert shard == storage.stat(url) == storage.list(join(folder, "*.tar"))[0]
    storage = pickle.loads(pickle.dumps(storage))
    assert get(storage, [shard], [(0, 5, 5)]) == [DATA[0][5:10]]
    storage.write_file(url, DATA[1])
    with pytest.raises(ShardError, match="changed"):
        read_all(storage, shard)
    for cache_bytes in (0, None, None):  # The last would find whatever the second had cached.
        (error,) = get(replace(storage, cache_bytes=cache_bytes), [shard], [(0, 99, 5)])
        assert "changed" in str(error)
    assert storage.stat(url).id != shard.id


@pytest.mark.parametrize("ignore_range", [False, True])
@pytest.mark.parametrize("new", [DATA[1], b"short"], ids=["same size", "shorter"])
def test_a_rewrite_on_an_http_server_is_seen(tmp_path, new, ignore_range):
    one_shard(tmp_path / "a.tar", DATA[0])
    with http_server(tmp_path, ignore_range=ignore_range) as server:
        shards = Storage().list(server.url("moved/a.tar"))
        (tmp_path / "a.tar").write_bytes(new)
        assert "changed" in str(get(Storage(), shards, [(0, 99, 5)])[0])


def test_s3_is_listed_in_bulk(s3):
    for n in range(30):
        s3.put(f"many/{n:02}.tar", b"x")
    s3.put("many/.wdsray-07.tar.index", b"x")
    for pattern in ("many/{00..29}.tar", "many/*", "many/??.tar", "many/", "many"):
        s3.reset()
        shards = Storage().list(s3.url(pattern))
        assert [s.name for s in shards] == [f"s3://{s3.bucket}/many/{n:02}.tar" for n in range(30)]
        assert [n for n, shard in enumerate(shards) if shard.sidecar] == [7]
        assert s3.requests <= 3
    with pytest.raises(WdsrayError, match=r"many/30\.tar"):
        Storage().list(s3.url("many/{00..30}.tar"))


def test_the_endpoint_is_part_of_an_id_however_it_is_given(s3, monkeypatch):
    path, ids = f"{s3.bucket}/set/0.tar", set()
    with s3_server() as other:  # moto shares its buckets, so the object is the very same.
        for server in (s3, other):
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            for storage, url in [(Storage(), f"s3://{path}"), (Storage(server.filesystem()), path)]:
                (shard,) = storage.list(url)
                assert get(storage, [shard], [(0, 5, 5)]) == [DATA[0][5:10]]
                assert not storage.is_local(url)
                ids.add(shard.id)
    assert len(ids) == 4


def test_a_pyarrow_filesystem_wrapped_for_fsspec_is_read_from_its_first_byte(s3):
    storage = Storage(ArrowFSWrapper(s3.filesystem()), retries=0, outage_timeout=0)
    assert get(storage, storage.list(f"{s3.bucket}/set"), [(0, 0, 5)]) == [DATA[0][:5]]


def test_a_sidecar_on_the_web_counts_only_if_it_is_no_older(tmp_path):
    for name in ("a.tar", "b.tar", ".wdsray-a.tar.index", ".wdsray-b.tar.index"):
        (tmp_path / name).write_bytes(b"x")
    os.utime(tmp_path / ".wdsray-b.tar.index", (5, 5))
    with http_server(tmp_path) as server:
        shards = Storage().list(server.url("{a,b}.tar"))
        assert list(map(Storage().read_sidecar, shards)) == [b"x", None]


def test_an_unknown_scheme_is_named():
    with pytest.raises(WdsrayError, match="nonesuch://"):
        Storage().list("nonesuch://bucket/a.tar")


def test_remote_reads_are_few_and_leave_no_thread(remote):
    server, url = remote
    storage, members = Storage(cache_bytes=0), scattered(300)
    shards, before = storage.list(url), set(threading.enumerate())
    server.reset()
    assert read_all(storage, shards[0])[0] == DATA[0]
    assert server.requests <= 3
    server.reset()
    assert get(storage, shards, members) == expected(members)
    assert server.requests <= 9
    assert not [thread for thread in set(threading.enumerate()) - before if "wdsray" in thread.name]


def test_faults_change_no_byte(remote):
    server, url = remote
    server.faults, state = 0.05, random.getstate()
    storage = Storage(cache_bytes=0, timeout=0.3)
    shards, seed = storage.list(url), 0
    while server.injected < 6:
        members = scattered(12, seed := seed + 1)
        assert get(storage, shards, members) == expected(members)
    assert random.getstate() == state


@pytest.mark.parametrize("kind", ["fail", "reset", "cut", "stall"])
def test_each_kind_of_fault_is_retried_and_then_stops_the_run(remote, monkeypatch, kind):
    server, url = remote
    storage = Storage(retries=1, timeout=0.2 if kind == "stall" else 60, outage_timeout=0)
    shards = Storage().list(url)
    server.reset()
    monkeypatch.setattr(server, "kinds", (kind,))
    server.faults = 1
    with pytest.raises(WdsrayError, match="outage_timeout") as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        get(storage, shards, [(0, 50, 5000)])
    assert not isinstance(caught.value, DataError) and SECRET not in str(caught.value)
    eventually(lambda: server.requests >= 2)
    assert server.requests == 2


def test_uploads_and_listings_survive_faults(s3, monkeypatch):
    monkeypatch.setattr(s3, "kinds", ("fail", "reset", "cut"))
    monkeypatch.setattr(s3, "_random", random.Random(1))
    s3.faults, storage = 0.2, Storage()
    for n in range(4):
        storage.write_file(s3.url(f"rough/{n}"), DATA[0] * (40 if n == 0 else 1))
        assert storage.read_file(s3.url(f"rough/{n}")) == DATA[0] * (40 if n == 0 else 1)
        assert len(storage.names(s3.url("rough"))) == n + 1
    assert s3.injected


@pytest.mark.parametrize("status", [403, 404])
def test_refusals_are_not_retried_and_show_no_secret(remote, status, caplog):
    server, url = remote
    caplog.set_level(logging.DEBUG)
    shard = replace(Storage().list(url)[0], stamp="unopened")
    server.reset()
    server.status = status
    (error,) = get(Storage(), [shard], [(0, 0, 5)])
    assert isinstance(error, ShardError) and error.shard == shard.name
    assert server.requests == 1
    with pytest.raises(WdsrayError) as caught:
        Storage().list(url)
    for seen in (error, caught.value):
        while seen:
            assert SECRET not in "".join(traceback.format_exception(seen))
            seen = seen.__context__
    assert SECRET not in caplog.text


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_a_server_that_ignores_range_is_not_downloaded_per_range(web, cache_bytes):
    web.ignore_range, storage = True, Storage(cache_bytes=cache_bytes)
    shards = storage.list(web.url("{0..2}.tar"))
    web.reset()
    for seed in range(5):
        assert get(storage, shards, scattered(12, seed)) == expected(scattered(12, seed))
    data, reader = read_all(storage, shards[0])
    assert data == DATA[0] and not reader.compressed
    assert [method for method, _ in web.log].count("GET") == 6  # For each, one finds out.


def test_http_files(web):
    storage = Storage()
    assert storage.read_file(web.url("moved/1.tar")) == DATA[1]
    assert (
        storage.read_file(web.url(".wdsray-1.tar.index")) is storage.stat(web.url("9.tar")) is None
    )
    assert isinstance(storage.stat(web.url("1.tar")), Shard)
    with pytest.raises(WdsrayError, match="read-only"):
        storage.write_file(web.url("new"), b"")


def test_the_file_server_stands_in_for_s3(web):
    storage, members = Storage(), scattered(20)
    assert get(storage, storage.list(web.s3_url("*.tar")), members) == expected(members)
