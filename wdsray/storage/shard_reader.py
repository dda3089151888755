"""Random access to one shard's tar, wherever it lies and however it is compressed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from wdsray.errors import ShardError, warn
from wdsray.storage import compression, copies, disk
from wdsray.storage.cache import Cache
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store

_FIRST_READ, _SHORT_READ, _LONG_READ = 256 << 10, 64 << 10, 32 << 20
_FAR = 4 << 20  # Skipping this far with a new request is cheaper than reading through.


class ShardReader(NamedTuple):
    """A plain tar.

    Attributes:
        pread: Takes an offset and a size, and gives those bytes; fewer only at the end.
        size: Its bytes.
        compressed: The shard is compressed or piped.
        damage: Why decompression stopped early. What came before can be read.
    """

    pread: Callable[[int, int], bytes]
    size: int
    compressed: bool = False
    damage: str | None = None


def _read_local(shard: Shard, fd: int, offset: int, size: int) -> bytes:
    if offset + size > shard.size and (size := shard.size - offset) <= 0:
        return b""
    try:
        return disk.pread(fd, offset, size)
    except OSError as error:
        raise ShardError(f"cannot be read: {error.strerror}", None, shard.name) from None


class _ReadAhead:
    """Buffers a remote shard for a scan. Requests grow, and shrink again after a long skip."""

    def __init__(self, shard: Shard, store: Store, head: bytes) -> None:
        self._shard, self._store = shard, store
        self._start, self._buffer, self._ahead = 0, head, _FIRST_READ

    def pread(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self._shard.size)
        if stop <= offset:
            return b""
        if offset < self._start:  # Looking back, as for a link, keeps the buffer.
            return bytes(self._get(offset, stop))
        if stop > self._start + len(self._buffer):
            far = offset > self._start + len(self._buffer) + _FAR
            self._ahead = _SHORT_READ if far else min(4 * self._ahead, _LONG_READ)
            kept = self._buffer[offset - self._start :]
            ahead = min(max(stop, offset + self._ahead), self._shard.size)
            self._start, self._buffer = offset, kept + self._get(offset + len(kept), ahead)
        return self._buffer[offset - self._start : stop - self._start]

    def _get(self, start: int, stop: int) -> bytes | memoryview:
        with suppress(RangeIgnored):
            return self._store.get(self._shard, start, stop)
        raise ShardError("the server stopped honouring Range", "try again", self._shard.name)


@contextmanager
def open_reader(cache: Cache, store: Store, shard: Shard, whole: bool) -> Iterator[ShardReader]:
    """See `Storage.reader`."""
    with ExitStack() as stack:
        reader = _open(stack, cache, store, shard, whole)
        if not store.remote:  # Remote reads are confirmed one by one.
            stack.callback(store.check, shard)  # Else a rewrite would pass for damage.
        yield reader


def _open(stack: ExitStack, cache: Cache, store: Store, shard: Shard, whole: bool) -> ShardReader:
    def from_copy(head: bytes = b"") -> ShardReader:
        copy = stack.enter_context(closing(copies.Copy(cache, store, shard, head)))
        return ShardReader(copy.pread, copy.size, copy.compressed, copy.damage)

    if isinstance(store, disk.LocalStore):
        stack.callback(os.close, fd := store.open(shard))
        pread = partial(_read_local, shard, fd)
        return from_copy() if compression.codec(pread(0, 16)) else ShardReader(pread, shard.size)
    if cached := copies.find(cache, shard):
        cached.close()
    elif store.remote and not shard.compressed:
        if whole and cache.keeps_ranges and shard.size <= cache.limit:
            try:
                return from_copy()
            except copies.CacheUnwritable as error:
                warn(f"Reading without a cache. {error}")
        with suppress(RangeIgnored):
            head = bytes(store.get(shard, 0, min(shard.size, _FIRST_READ))) if shard.size else b""
            if compression.codec(head):
                return from_copy(head)
            return ShardReader(_ReadAhead(shard, store, head).pread, shard.size)
    return from_copy()
