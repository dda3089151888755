"""Whole shards in the node's cache, downloaded and decompressed once per node."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from wdsray.common.concurrency import in_order
from wdsray.errors import ShardError, WdsrayError, warn
from wdsray.storage import compression, urls
from wdsray.storage.cache import Cache, CheckedFile, CorruptFile
from wdsray.storage.disk import AtomicFile
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store, past_the_end

_PART, _PARTS_AT_A_TIME = 8 << 20, 4  # One connection to a bucket is far slower than the network.

# A decompressed shard's file name says how its stream ended.
_DAMAGE = {
    "tar.whole": None,
    "tar.cut": "the compressed stream is cut short",
    "tar.corrupt": "the compressed stream is corrupt, so even its earlier samples may be wrong",
    "tar.wide": "its compression window needs too much memory; use xz -9 or zstd --long=27 at most",
}
_MORE_ROOM = (
    "Raise cache_bytes or WDSRAY_CACHE_BYTES, point cache_dir or WDSRAY_CACHE_DIR at a larger "
    "disk, or rewrite the data as plain shards with `wdsray reshard`."
)
_made: Counter[tuple[str, str]] = Counter()  # How often this process has made each copy.


class CacheUnwritable(WdsrayError):
    """The cache's disk is full or read-only. That is no fault of the shard's."""


class Copy:
    """A shard as a plain tar in the cache, made if it is absent and again if it is damaged.

    `head` is the start of the stored file, if that has been read already.
    """

    def __init__(self, cache: Cache, store: Store, shard: Shard, head: bytes = b"") -> None:
        self._cache, self._store, self._shard = cache, store, shard
        self._file = self._obtain(head)
        name = os.path.basename(self._file.path)
        self.size, self.damage = self._file.size, _DAMAGE.get(name)
        self.compressed = name in _DAMAGE

    def pread(self, offset: int, size: int) -> bytes:
        with suppress(CorruptFile):
            return self._file.pread(offset, size)
        self._file = self._obtain(b"")
        return self._file.pread(offset, size)

    def members(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """Each of these ranges, whole."""
        found = list(map(self.pread, starts, sizes))
        if sum(map(len, found)) != sum(sizes):
            raise past_the_end(self._shard)
        return found

    def close(self) -> None:
        self._file.close()

    def _obtain(self, head: bytes) -> CheckedFile:
        cache, store, shard = self._cache, self._store, self._shard
        if file := find(cache, shard):
            return file
        with cache.lock(shard.id, "copy"):
            if file := find(cache, shard):
                return file
            _made[cache.folder, shard.id] += 1
            if _made[cache.folder, shard.id] == 3:
                problem = "Shards that must be read whole keep evicting each other from"
                warn(f"{problem} {cache.folder}. {_MORE_ROOM}")
            with suppress(RangeIgnored):
                return _make(cache, shard, _ranges(store, shard, head))
            return store.retry(shard, lambda: _make(cache, shard, store.stream(shard)))


def find(cache: Cache, shard: Shard) -> CheckedFile | None:
    """The copy's file, if this node has it."""
    files = (cache.open(shard.id, name) for name in (*_DAMAGE, f"0-{shard.size}"))
    return next(filter(None, files), None)


def _ranges(store: Store, shard: Shard, head: bytes) -> Generator[bytes, None, None]:
    if shard.url.startswith(urls.PIPE):
        raise RangeIgnored
    if head:
        yield head

    def part(start: int) -> bytes:
        return bytes(store.get(shard, start, min(start + _PART, shard.size)))

    starts = range(len(head), shard.size, _PART)
    yield from map(part, starts[:1])  # Alone, since the server may ignore ranges.
    yield from in_order(part, starts[1:], _PARTS_AT_A_TIME)


def _make(cache: Cache, shard: Shard, source: Generator[bytes, None, None]) -> CheckedFile:
    """Decompress `source` into the cache. Nothing is kept if reading it raises."""
    with _disk(cache):
        draft = AtomicFile(cache.folder)
    with draft, closing(source):
        codec, chunks = compression.sniff(source)
        piped = shard.url.startswith(urls.PIPE)
        name = "tar.whole" if codec or piped else f"0-{shard.size}"
        size = checksum = 0
        try:
            for chunk in compression.decompress(codec, chunks) if codec else chunks:
                size += len(chunk)
                if size > cache.limit:
                    raise WdsrayError(
                        f"The shard {shard.name!r} must be read whole, but as a plain tar it is "
                        f"larger than the cache's {cache.limit:,} bytes. {_MORE_ROOM}"
                    )
                checksum = zlib.crc32(chunk, checksum) if piped else 0
                with _disk(cache):
                    draft.file.write(chunk)
        except compression.DamagedStream as damage:
            name = f"tar.{damage}"
        for _ in chunks:  # Read to the end: a rewrite or a failed command can look like damage.
            pass
        with _disk(cache):
            if piped:
                _expect_output(cache, shard, f"{size}-{checksum}")
            cache.publish(draft, shard.id, name)
            return CheckedFile(f"{cache.folder}/{shard.id}/{name}", os.dup(draft.fd))


def _expect_output(cache: Cache, shard: Shard, summary: str) -> None:
    """Raise if a command's output is not the one that was indexed. The record is never evicted."""
    record = Path(cache.folder, "outputs", shard.id)
    record.mkdir(parents=True, exist_ok=True)
    if os.listdir(record) not in ([], [summary]):
        fix = "change the command, if only by a comment such as ' # v2', to index it again"
        raise ShardError("the command's output has changed since it was indexed", fix, shard.name)
    (record / summary).touch()


@contextmanager
def _disk(cache: Cache) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheUnwritable(
            f"Cannot write to {cache.folder}: {error.strerror}. {_MORE_ROOM}"
        ) from None
