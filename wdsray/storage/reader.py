"""Random access to one shard's tar, wherever it lies and however it is compressed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Protocol

from wdsray.errors import ShardError, warn
from wdsray.storage import compression, copies, local
from wdsray.storage.cache import Cache
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store

_FIRST_READ, _SHORT_READ = 256 << 10, 64 << 10
_FAR = 4 << 20  # Reading more than this in vain costs more than another request.


class Reader(Protocol):
    """A plain tar.

    Attributes:
        size: Its bytes.
        compressed: The shard is compressed or piped.
        damage: Why decompression stopped early. What came before can be read.
    """

    size: int
    compressed: bool = False
    damage: str | None = None

    def pread(self, offset: int, size: int) -> bytes:
        """These bytes; fewer only at the end."""

    def close(self) -> None:
        return


class _LocalReader(Reader):
    def __init__(self, shard: Shard, fd: int) -> None:
        self._shard, self._fd, self.size = shard, fd, os.fstat(fd).st_size

    def pread(self, offset: int, size: int) -> bytes:
        if offset + size > self.size and (size := self.size - offset) <= 0:
            return b""
        try:
            return local.pread(self._fd, offset, size)
        except OSError as error:
            raise ShardError(f"cannot be read: {error.strerror}", None, self._shard.name) from None

    def close(self) -> None:
        os.close(self._fd)


class _RemoteReader(Reader):
    """Reads ahead for a caller whose offsets rise: ever further, until it skips a large member."""

    def __init__(self, shard: Shard, store: Store, head: bytes) -> None:
        self._shard, self._store, self.size = shard, store, shard.size
        self._start, self._buffer, self._ahead = 0, head, _FIRST_READ

    def pread(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        if offset < self._start:  # A look back, as for a link, must not cost the read-ahead.
            return bytes(self._get(offset, stop))
        if stop > self._start + len(self._buffer):
            far = offset > self._start + len(self._buffer) + _FAR
            self._ahead = _SHORT_READ if far else min(4 * self._ahead, copies.LONG_READ)
            kept = self._buffer[offset - self._start :]
            ahead = min(max(stop, offset + self._ahead), self.size)
            self._start, self._buffer = offset, kept + self._get(offset + len(kept), ahead)
        return self._buffer[offset - self._start : stop - self._start]

    def _get(self, start: int, stop: int) -> bytes | memoryview:
        with suppress(RangeIgnored):
            return self._store.get(self._shard, start, stop)
        raise ShardError("the server stopped honouring Range", "try again", self._shard.name)


@contextmanager
def open_reader(cache: Cache, store: Store, shard: Shard, whole: bool) -> Iterator[Reader]:
    """See `Storage.reader`."""
    with closing(_open(cache, store, shard, whole)) as reader:
        try:
            yield reader
        finally:
            if not store.remote:  # Remote reads are confirmed one by one.
                store.check(shard)  # A rewrite looks like damage, and is the better explanation.


def _open(cache: Cache, store: Store, shard: Shard, whole: bool) -> Reader:
    head = b""
    if isinstance(store, local.LocalStore):
        with closing(_LocalReader(shard, store.open(shard))) as probe:
            if not compression.codec(probe.pread(0, 16)):
                return _LocalReader(shard, store.open(shard))
    elif cached := copies.find(cache, shard):
        cached.close()
    elif store.remote and not shard.compressed:
        if whole and cache.keeps_ranges and shard.size <= cache.limit:
            try:
                return copies.Copy(cache, store, shard)
            except copies.Unwritable as error:
                warn(f"Reading without a cache. {error}")
        with suppress(RangeIgnored):
            head = bytes(store.get(shard, 0, min(shard.size, _FIRST_READ))) if shard.size else b""
            if not compression.codec(head):
                return _RemoteReader(shard, store, head)
    return copies.Copy(cache, store, shard, head)
