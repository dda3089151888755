"""A tiny compressed shard takes no memory, however large it says or proves to be."""

import lzma
import tarfile
import tracemalloc
import zlib

import pytest

import wdsray
from tests.support.fuzz_compression import CODECS
from tests.support.tar_builder import make_tar

MIB = 1 << 20


def bomb(codec, member):
    """A sample of 64 MiB of zeros, or a small one before as many."""
    compress, header = CODECS[codec][0], tarfile.TarInfo("a.bin")
    header.size = 64 * MIB if member else 0
    return compress(header.tobuf()) + compress(bytes(MIB)) * 64 + compress(bytes(1024))


@pytest.mark.parametrize("member", [True, False])
@pytest.mark.parametrize("codec", CODECS)
def test_it_is_unpacked_and_scanned_a_piece_at_a_time(tmp_path, codec, member):
    (shard := tmp_path / "a.tar").write_bytes(bomb(codec, member))
    with pytest.raises(wdsray.WdsrayError, match="larger than the cache"):
        len(wdsray.read(shard, cache_dir=tmp_path, cache_bytes=8 * MIB))
    tracemalloc.start()
    try:
        if member:
            assert len(wdsray.read(shard, cache_dir=tmp_path)) == 1
        else:
            with pytest.raises(wdsray.ShardError):
                len(wdsray.read(shard, cache_dir=tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def wide_xz(tar):
    data = bytearray(lzma.compress(tar))
    data[16] = 40  # The first block's dictionary: 4 GiB.
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    return data


def wide_zstd(tar):
    """A frame with a window of 2 GiB, and one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(tar) << 3 | 1).to_bytes(3, "little") + tar


@pytest.mark.parametrize("compress", [wide_xz, wide_zstd])
def test_a_huge_window_is_refused_by_name(tmp_path, compress):
    (shard := tmp_path / "a.tar").write_bytes(compress(make_tar("a.txt")))
    with pytest.raises(wdsray.ShardError, match="window needs too much memory"):
        len(wdsray.read(shard))
