"""Local, compressed and piped shards give the right bytes or a clear error."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
from dataclasses import replace

import fsspec
import psutil
import pyarrow as pa
import pyarrow.fs as pafs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.servers import SECRET
from tests.support.storage_cases import DATA, expected, get, one_shard, read_all
from wdsray.errors import ShardError, WdsrayError
from wdsray.storage.access import Storage

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.parametrize(
    "options",
    [
        {"filesystem": "s3"},
        {"allow_pipe": "no"},
        {"cache_bytes": -1},
        {"cache_bytes": "1G"},
        {"cache_dir": "s3://bucket"},
        {"retries": 1.5},
        {"timeout": 0},
        {"outage_timeout": -1},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Storage(**options)


def test_local_reading_imports_nothing_heavy():
    code = "import sys, wdsray.storage.ranges; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "torch", "pandas", "pyarrow", "urllib3", "obstore"} & set(loaded)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 200_000), st.integers(0, 40_000)), max_size=40
    )
)
def test_local_members_come_in_the_order_asked(folder, members):
    assert get(Storage(), Storage().list(folder), members) == expected(members)


def test_a_member_over_two_gibibytes(tmp_path):
    if psutil.virtual_memory().available < 4 << 30:
        pytest.skip("needs 4 GiB of memory")
    with open(tmp_path / "big.tar", "wb") as file:
        file.seek(1 << 31)
        file.write(b"the end")
    (data,) = get(Storage(), Storage().list(tmp_path), [(0, 1, (1 << 31) + 6)])
    assert (len(data), data[-7:]) == ((1 << 31) + 6, b"the end")


def test_a_failing_shard_spoils_only_its_members(tmp_path):
    shards = [one_shard(tmp_path / f"{name}.tar", b"0123456789") for name in "abcd"]
    (tmp_path / "a.tar").write_bytes(b"9876543210")
    (tmp_path / "b.tar").unlink()
    descriptors = psutil.Process().num_fds()
    good, *bad = get(Storage(), shards, [(3, 1, 2), (0, 1, 2), (1, 1, 2), (2, 9, 2)])
    assert good == b"12"
    assert [error.shard for error in bad] == [shard.name for shard in shards[:3]]
    assert "changed" in str(bad[0]) and "beyond the end" in str(bad[2])
    assert psutil.Process().num_fds() <= descriptors


def test_a_rewrite_while_a_local_shard_is_open_is_seen(tmp_path):
    shard = one_shard(tmp_path / "a.tar", DATA[0])
    with pytest.raises(ShardError, match="changed"), Storage().reader(shard):
        (tmp_path / "a.tar").write_bytes(DATA[1])


def test_a_folder_that_cannot_be_written_gets_advice_that_fits(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WdsrayError, match="make the folder writable"):
        Storage().write_file(str(tmp_path / "file/index"), b"")


def test_a_killed_writer_leaves_no_file(tmp_path):
    code = (
        "import os, sys; from wdsray.storage.access import Storage\n"
        "with Storage().create(sys.argv[1]) as file:\n"
        "    file.write(bytes(1 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out/a.tar"]).returncode == -9
    assert [name for name in os.listdir(tmp_path / "out") if not name.startswith(".")] == []


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_joined_streams_are_decompressed_whatever_their_name(tmp_path, codec):
    tail = bytes(3 << 20) + b"end"
    shard = one_shard(tmp_path / "a.tar", COMPRESSORS[codec](DATA[0]) + COMPRESSORS[codec](tail))
    data, reader = read_all(Storage(), shard)
    assert (data == DATA[0] + tail, reader.compressed, reader.damage) == (True, True, None)
    assert get(Storage(), [replace(shard, compressed=True)], [(0, len(data) - 3, 3)]) == [b"end"]


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("harm", ["cut short", "corrupt"])
def test_what_precedes_damage_stays_readable(tmp_path, codec, harm):
    second = COMPRESSORS[codec](DATA[1])
    second = second[:-3] if harm == "cut short" else b"?" + second[1:]
    shard = one_shard(tmp_path / "a.tar", COMPRESSORS[codec](DATA[0]) + second)
    for _ in range(2):  # The second reader finds the cached copy.
        data, reader = read_all(Storage(), shard)
        assert harm in reader.damage
        assert len(data) > 280_000 and (DATA[0] + DATA[1]).startswith(data)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("rest", [b"", b"\xff" * 500], ids=["cut short", "corrupt"])
def test_a_stream_that_gives_no_byte_is_a_shard_error(tmp_path, codec, rest):
    (tmp_path / "a.tar").write_bytes(COMPRESSORS[codec](DATA[0])[:10] + rest)
    with pytest.raises(ShardError, match="the compressed stream is"):
        wdsray.read(tmp_path / "a.tar").batch(1).loader(local=True)


def test_pipes_are_opt_in_and_run_once(tmp_path, folder):
    url = f"pipe:echo >> {tmp_path}/runs; gzip -c {folder}/{{0..1}}.tar"
    with pytest.raises(WdsrayError, match="allow_pipe"):
        Storage().list(url)
    storage = Storage(allow_pipe=True)
    shards = storage.list(url)
    assert not (tmp_path / "runs").exists()
    assert [read_all(storage, shard)[0] for shard in shards] == DATA[:2]
    assert get(storage, shards, [(1, 5, 5)]) == [DATA[1][5:10]]
    assert (tmp_path / "runs").read_text() == "\n\n"
    with pytest.raises(WdsrayError, match="allow_pipe"):
        get(Storage(), shards, [(1, 5, 5)])


@pytest.mark.parametrize(
    ("end", "timeout", "message"), [("exit 3", 60, "status 3"), ("sleep 60", 0.2, "nothing for")]
)
def test_a_failing_pipe_is_an_error_without_secrets(capfd, end, timeout, message):
    storage = Storage(allow_pipe=True, retries=1, timeout=timeout)
    (shard,) = storage.list(f"pipe:echo {SECRET} | tee /dev/stderr; {end}")
    with pytest.raises(ShardError, match=message) as caught:
        read_all(storage, shard)
    assert SECRET not in str(caught.value) + capfd.readouterr().err


def test_a_pipe_whose_output_changes_is_caught(tmp_path):
    storage = Storage(allow_pipe=True, cache_bytes=400_000)
    (tmp_path / "source").write_bytes(DATA[0])
    first, second = storage.list(f"pipe:cat {tmp_path}/source # {{1,2}}")
    read_all(storage, first)
    read_all(storage, second)  # Evicts the first.
    (tmp_path / "source").write_bytes(DATA[1])
    assert "changed" in str(get(storage, [first], [(0, 0, 5)])[0])


@pytest.mark.parametrize("command", ["cat ~/a=1.tar", "cat <$HOME/a=1.tar|cat", "dd if={}/a=1.tar"])
def test_a_pipe_has_the_version_of_the_file_that_it_names(tmp_path, monkeypatch, command):
    monkeypatch.setenv("HOME", str(tmp_path))
    storage = Storage(allow_pipe=True)
    for data in DATA[:2]:
        (tmp_path / "a=1.tar").write_bytes(data)
        assert read_all(storage, *storage.list("pipe:" + command.format(tmp_path)))[0] == data


def test_a_users_local_filesystem_is_local(folder):
    for filesystem in (pafs.LocalFileSystem(), fsspec.filesystem("file")):
        assert Storage(filesystem).list(folder) == Storage().list(folder)
        assert Storage(filesystem).is_local(str(folder))
