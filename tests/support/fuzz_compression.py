"""Fuzz compressed shards against the reference readers, with a cap on memory and time.

Run as `python -m tests.support.fuzz_compression SECONDS [FIRST_SEED]`.
"""

import bz2
import gzip
import lzma
import random
import resource
import signal
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.support import fuzzing
from wdsray.storage import compression
from wdsray.storage.access import Storage
from wdsray.storage.compression import zstd

CHECKED = {zstd.CompressionParameter.checksum_flag: 1}
CODECS = {
    "gzip": (gzip.compress, gzip.decompress),
    "bzip2": (bz2.compress, bz2.decompress),
    "xz": (lambda data: lzma.compress(data, preset=0), lzma.decompress),
    "zstd": (lambda data: zstd.compress(data, options=CHECKED), zstd.decompress),
}


@contextmanager
def capped(nbytes=512 << 20, seconds=20):
    """Ends the process after that time, and refuses it more address space than that."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def damaged(data, rng):
    at = rng.choice([rng.randrange(len(data)), rng.randrange(12), len(data) - rng.randrange(1, 12)])
    return rng.choice(
        [
            data,
            data[:at],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + rng.randbytes(4) + data[at + 4 :],
            data[:at] + bytes(40) + data[at + 40 :],
            data[:at] + data[at + 9 :],
            data + rng.choice([bytes(512), rng.randbytes(9)]),
        ]
    )


def ours(data):
    """What a shard's reader gives, and the damage that it reports."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "shard")).write_bytes(data)
        storage = Storage(cache_dir=folder)
        with storage.reader(storage.stat(str(path))) as reader:
            return reader.pread(0, reader.size), reader.damage


def fuzz(module, seed):
    rng = random.Random(seed)
    name = rng.choice(list(CODECS))
    compress, reference = CODECS[name]
    sizes = [rng.choice([0, 1, 5000, 70_000]) for _ in range(rng.randint(1, 3))]
    parts = [rng.randbytes(size) + bytes(rng.choice([0, 0, 1 << 20, 3 << 20])) for size in sizes]
    whole = b"".join(map(compress, parts))
    data = damaged(whole, rng)
    if not module.codec(data):
        return Counter(unrecognised=1)
    with capped():
        found, damage = ours(data)
        try:
            expected = reference(data)
        except Exception:
            expected = None
    if damage is None:
        assert b"".join(parts).startswith(found), (seed, name)
        # Only gzip's reader passes over the zeros that pad a tape's last block.
        assert found == expected or data.rstrip(b"\0") != data, (seed, name)
    else:
        # The readers of bzip2 and xz take a damaged later stream for the end of the file.
        assert data != whole and (expected is None or name in ("bzip2", "xz")), (seed, name)
    return Counter([f"{name} {'damaged' if damage else 'read'}"])


if __name__ == "__main__":
    fuzzing.run(fuzz, compression)
