"""The node's cache moves each byte once, within its bound, whatever its processes do."""

import gzip
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.servers import http_server, s3_server
from tests.support.storage_cases import read_all
from wdsray.errors import DataError, WdsrayError, WdsrayWarning
from wdsray.storage.access import Storage
from wdsray.storage.cache import cache_root
from wdsray.storage.ranges import fetch

SAMPLES, SIZE, STEP = 512, 3584, 4096  # Each payload follows a 512-byte header.
DATA = [random.Random(seed).randbytes(SAMPLES * STEP) for seed in range(2)]

RANK = """
import pickle, sys
from wdsray.storage.ranges import fetch
storage, shards, calls = pickle.load(open(sys.argv[1], "rb"))
pickle.dump([fetch(storage, shards, *call) for call in calls], open(sys.argv[1], "wb"))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSRAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def web(tmp_path, cache):
    (tmp_path / "shards").mkdir()
    for n, data in enumerate(DATA):
        (tmp_path / f"shards/{n}.tar").write_bytes(data)
    with http_server(tmp_path / "shards") as server:
        yield server


def one_pass(seed):
    """Batches of shuffled samples, as arguments of `fetch`, with runs cut anew for each seed."""
    cuts = [0, *range(5 + seed * 11 % 32, SAMPLES, 32), SAMPLES]
    rows = [
        (shard, sample * STEP + 512, SIZE, low * STEP + 512, high * STEP)
        for shard in range(2)
        for low, high in pairwise(cuts)
        for sample in range(low, high)
    ]
    batches = np.random.default_rng(seed).permutation(rows).reshape(-1, 64, 5)
    return [(*batch.T[:3], batch[:, 3:]) for batch in batches]


def expected(call):
    return [DATA[n][at : at + size] for n, at, size in zip(*call[:3], strict=True)]


def start_rank(path, storage, shards, calls):
    path.write_bytes(pickle.dumps((storage, shards, calls)))
    return subprocess.Popen([sys.executable, "-c", RANK, path])


def run_ranks(folder, storage, shards, calls):
    ranks = [start_rank(folder / f"rank{r}", storage, shards, calls[r::4]) for r in range(4)]
    assert [rank.wait() for rank in ranks] == [0] * 4
    for r in range(4):
        assert pickle.loads((folder / f"rank{r}").read_bytes()) == list(map(expected, calls[r::4]))


def held(cache):
    return sum(file.stat().st_size for file in cache.glob("*/*") if file.name != "extents")


def temporary(cache):
    return [*cache.rglob("*.tmp"), *cache.rglob("*.lock")]


def member(storage, shard, n, size=100_000):
    return fetch(storage, [shard], *np.array([[0], [n * 200_000], [size]]))[0]


def test_the_root_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("WDSRAY_CACHE_DIR", "/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/b")
    monkeypatch.setenv("HOME", "/c")
    for name, root in [("WDSRAY_CACHE_DIR", "/a"), ("XDG_CACHE_HOME", "/b/wdsray")]:
        assert str(cache_root()) == root
        monkeypatch.delenv(name)
    assert str(cache_root()) == "/c/.cache/wdsray"


def test_four_ranks_fetch_each_byte_once_and_a_second_pass_nothing(tmp_path, cache):
    storage = Storage()
    with s3_server(latency=0.02) as server:
        for n, data in enumerate(DATA):
            server.put(f"{n}.tar", data)
        shards = storage.list(server.url("*.tar"))
        run_ranks(tmp_path, storage, shards, one_pass(0))
        assert 0.8 < server.bytes / sum(map(len, DATA)) <= 1
        assert server.requests <= 2 * SAMPLES / 10
        server.reset()
        for call in one_pass(1):
            assert fetch(storage, shards, *call) == expected(call)
        assert server.requests == 0
    assert not temporary(cache)


def test_new_cuts_fetch_only_what_is_not_cached(web):
    storage = Storage()
    shards = storage.list(web.url("{0,1}.tar"))
    calls = [tuple(array[:12] for array in one_pass(0)[0]), *one_pass(1)]
    for call in calls:
        assert fetch(storage, shards, *call) == expected(call)
    assert web.bytes <= sum(map(len, DATA))


def test_a_small_cache_stays_bounded_and_right_under_contention(web, cache, tmp_path):
    storage = Storage(cache_bytes=600_000)
    shards = storage.list(web.url("{0,1}.tar"))
    run_ranks(tmp_path, storage, shards, one_pass(0)[:8])
    with ThreadPoolExecutor(4) as pool:
        calls = one_pass(1)[:8]
        results = list(pool.map(lambda call: fetch(storage, shards, *call), calls))
    assert results == list(map(expected, calls))
    assert 0 < held(cache) <= 600_000
    assert not temporary(cache)


def test_the_least_recently_used_goes_first_and_other_files_never(web, cache, monkeypatch):
    monkeypatch.setenv("WDSRAY_CACHE_BYTES", "350000")
    (cache / "mine").mkdir(parents=True)
    (cache / "mine/0-4").write_text("mine")
    storage = Storage()
    (shard,) = storage.list(web.url("0.tar"))
    for n in (0, 1, 2, 0, 3):
        member(storage, shard, n)
    web.reset()
    for n in (0, 2, 3):
        member(storage, shard, n)
    assert web.requests == 0
    assert member(storage, shard, 1) == DATA[0][200_000:300_000]
    assert web.requests == 1
    assert (cache / "mine/0-4").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:Found a damaged file")
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 10)])
def test_a_lost_or_cut_extent_is_fetched_again(web, cache, harm):
    (shard,) = Storage().list(web.url("0.tar"))
    member(Storage(), shard, 0)
    harm(cache / shard.id / "0-100000")
    assert member(Storage(), shard, 0) == member(Storage(), shard, 0) == DATA[0][:100_000]
    assert web.bytes == 200_000


@pytest.mark.filterwarnings("ignore:Found a damaged file", "ignore:Shards that must be read whole")
@pytest.mark.parametrize("kind", ["extents", "whole", "compressed", "local"])
def test_damage_anywhere_in_the_cache_changes_no_byte(web, cache, kind):
    storage, rng, calls = Storage(), random.Random(0), one_pass(0)[:2]
    for n, data in enumerate(DATA):
        (web.folder / f"{n}.tgz").write_bytes(gzip.compress(data, 0))
    names = "{0,1}.tar" if kind in ("extents", "whole") else "{0,1}.tgz"
    shards = storage.list(web.folder / names if kind == "local" else web.url(names))
    shards = [replace(shard, compressed=shard.url.endswith("gz")) for shard in shards]

    def read():
        for shard, data in zip(shards, DATA, strict=True) if kind != "extents" else ():
            with storage.reader(shard, whole=True) as reader:
                assert reader.pread(0, 1 << 40) == data
        assert [fetch(storage, shards, *call) for call in calls] == list(map(expected, calls))

    read()
    for _ in range(12):
        files = sorted(file for file in cache.rglob("*") if file.is_file())
        for file in rng.sample(files, len(files) // 2 + 1):
            data = bytearray(file.read_bytes())
            at, harm = rng.randrange(len(data) + 1), rng.randrange(5)
            if harm == 0:
                data[at - 1 : at] = bytes(
                    byte ^ 1 << rng.randrange(8) for byte in data[at - 1 : at]
                )
            elif harm == 1:
                data[at:] = bytes(len(data) - at)
            elif harm == 2:
                del data[at:]
            elif harm == 3:
                data = data[at:] + data[:at]
            else:
                data = rng.choice(files).read_bytes()
            file.write_bytes(data)
        assert [fetch(storage, shards, *call) for call in calls] == list(map(expected, calls))
        read()
    web.reset()
    read()
    assert web.requests == 0


def test_a_damaged_extent_is_reported_once_and_mended(web, cache):
    (shard,) = Storage().list(web.url("0.tar"))
    member(Storage(), shard, 0)
    with open(cache / shard.id / "0-100000", "r+b") as file:
        file.write(bytes(4096))
    with pytest.warns(WdsrayWarning, match="damaged file in the cache") as seen:
        assert member(Storage(), shard, 0) == member(Storage(), shard, 0) == DATA[0][:100_000]
    assert (len(seen), web.bytes) == (1, 200_000)


def test_a_process_killed_in_mid_download_blocks_nobody(web, cache, tmp_path):
    storage, call = Storage(), one_pass(0)[0]
    shards = storage.list(web.url("{0,1}.tar"))
    web.faults, web.kinds = 1, ("stall",)
    rank = start_rank(tmp_path / "rank", storage, shards, [call])
    while not web.injected and rank.poll() is None:
        time.sleep(0.01)
    rank.kill()
    assert rank.wait() == -signal.SIGKILL
    web.faults = 0
    assert fetch(storage, shards, *call) == expected(call)
    assert not temporary(cache)


def test_zero_bytes_turns_the_range_cache_off(web, cache):
    storage = Storage(cache_bytes=0)
    (shard,) = storage.list(web.url("0.tar"))
    assert member(storage, shard, 0) == member(storage, shard, 0) == DATA[0][:100_000]
    assert web.bytes == 200_000 and not cache.exists()


def test_an_unusable_cache_folder_costs_only_a_warning(web, tmp_path):
    (tmp_path / "file").touch()
    storage = Storage(cache_dir=tmp_path / "file")
    (shard,) = storage.list(web.url("0.tar"))
    with pytest.warns(WdsrayWarning, match="WDSRAY_CACHE_DIR"):
        assert member(storage, shard, 0) == DATA[0][:100_000]
    with pytest.warns(WdsrayWarning, match="WDSRAY_CACHE_DIR"):
        assert read_all(storage, shard, whole=True)[0] == DATA[0]


def test_a_full_disk_stops_only_what_must_be_kept_whole(web, cache, tmp_path):
    (web.folder / "0.tgz").write_bytes(gzip.compress(DATA[0], 0))
    storage = Storage()
    plain, compressed = storage.list(web.url("0.{tar,tgz}"))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(WdsrayWarning, match="WDSRAY_CACHE_DIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
        try:
            found = member(storage, plain, 0), read_all(storage, plain, whole=True)[0]
            with pytest.raises(WdsrayError, match="Cannot write to") as caught:
                read_all(storage, compressed)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert found == (DATA[0][:100_000], DATA[0])
    assert not isinstance(caught.value, DataError) and held(cache) == 0


def test_a_shard_read_whole_is_downloaded_once(web):
    storage = Storage()
    (shard,) = storage.list(web.url("0.tar"))
    with storage.reader(shard, whole=True) as reader:
        assert (reader.pread(0, 1 << 40), reader.compressed) == (DATA[0], False)
    assert member(storage, shard, 3) == DATA[0][600_000:700_000]
    assert web.bytes == shard.size


def test_a_plain_shard_that_does_not_fit_is_read_all_the_same(web, cache):
    storage = Storage(cache_bytes=100_000)
    with storage.reader(storage.stat(web.url("0.tar")), whole=True) as reader:
        assert reader.pread(0, 1 << 40) == DATA[0]
    assert held(cache) == 0


def test_compressed_shards_are_decompressed_once_per_node(web, tmp_path):
    for n, data in enumerate(DATA):
        (web.folder / f"{n}.tgz").write_bytes(gzip.compress(data, 1))
    storage = Storage()
    first, second = storage.list(web.url("{0,1}.tgz"))
    with storage.reader(first) as reader:
        assert reader.compressed
    shards = [replace(shard, compressed=True) for shard in (first, second)]
    run_ranks(tmp_path, storage, shards, one_pass(0))
    assert web.bytes == first.size + second.size


def test_a_compressed_shard_that_cannot_fit_says_what_to_do(tmp_path, cache):
    (tmp_path / "bomb.tar").write_bytes(gzip.compress(bytes(1 << 20)) * 4096)
    storage = Storage(cache_bytes=3 << 20)
    with pytest.raises(WdsrayError, match=r"bomb\.tar.*cache_bytes"):
        storage.reader(storage.stat(str(tmp_path / "bomb.tar"))).__enter__()
    assert held(cache) == 0 and not temporary(cache)


def test_compressed_shards_that_evict_each_other_give_a_warning(tmp_path, cache):
    for name in "ab":
        (tmp_path / f"{name}.tgz").write_bytes(gzip.compress(name.encode() * 100_000))
    storage = Storage(cache_bytes=150_000)
    shards = [replace(shard, compressed=True) for shard in storage.list(tmp_path)]
    with pytest.warns(WdsrayWarning, match="evicting each other.*cache_bytes"):
        assert [member(storage, shard, 0, 1) for shard in shards * 3] == [b"a", b"b"] * 3
