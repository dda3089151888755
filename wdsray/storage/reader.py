"""Random access to one shard's tar, wherever it lies and however it is packed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from wdsray.errors import ShardError
from wdsray.storage import copies, local, unpack
from wdsray.storage.cache import Cache
from wdsray.storage.pipe import PipeStore
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store


class FileReader:
    """A plain tar on local disk.

    Attributes:
        size: The bytes of the tar, unpacked.
        packed: The shard is compressed or piped.
        damage: Why unpacking stopped early. What came before can be read.
    """

    def __init__(self, shard: Shard, copy: copies.Copy) -> None:
        self._shard = shard
        self._fd, self.packed, self.damage = copy
        self.compressed = self.packed
        self.size = os.fstat(self._fd).st_size

    def pread(self, offset: int, size: int) -> bytes:
        """These bytes; fewer only at the end."""
        if offset + size > self.size and (size := self.size - offset) <= 0:
            return b""
        try:
            return local.pread(self._fd, offset, size)
        except OSError as error:
            raise ShardError(f"cannot be read: {error.strerror}", None, self._shard.name) from None


class RemoteReader:
    """A plain tar far away, in long reads for a caller whose offsets rise."""

    packed = compressed = False
    damage: str | None = None

    def __init__(self, shard: Shard, store: Store, head: bytes) -> None:
        self._shard, self._store, self.size = shard, store, shard.size
        self._start, self._buffer = 0, head

    def pread(self, offset: int, size: int) -> bytes:
        """These bytes; fewer only at the end."""
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        if offset < self._start:  # A look back, as for a link, must not cost the read-ahead.
            return self._get(offset, stop)
        if stop > self._start + len(self._buffer):
            kept = self._buffer[offset - self._start :]
            ahead = min(max(stop, offset + copies.LONG_READ), self.size)
            self._start, self._buffer = offset, kept + self._get(offset + len(kept), ahead)
        return self._buffer[offset - self._start : stop - self._start]

    def _get(self, start: int, stop: int) -> bytes:
        with suppress(RangeIgnored):
            return self._store.get(self._shard, start, stop)
        raise ShardError("the server stopped honouring Range", "try again", self._shard.name)


Reader = FileReader | RemoteReader


@contextmanager
def open_reader(cache: Cache, store: Store, shard: Shard, whole: bool) -> Iterator[Reader]:
    """See `Storage.reader`."""
    with ExitStack() as stack:
        reader: Reader | None = None
        copy, head = None, b""
        if isinstance(store, local.LocalStore):
            fd = store.open(shard)
            stack.callback(os.close, fd)
            if not unpack.codec(store.attempt(shard.url, lambda: os.pread(fd, 16, 0))):
                reader = FileReader(shard, copies.Copy(fd, False, None))
        elif not isinstance(store, PipeStore) and not (copy := copies.find(cache, shard)):
            keep = shard.packed or (whole and cache.keeps_ranges and shard.size <= cache.limit)
            if not keep:
                with suppress(RangeIgnored):
                    stop = min(shard.size, copies.LONG_READ)
                    head = store.get(shard, 0, stop) if stop else b""
                    reader = None if unpack.codec(head) else RemoteReader(shard, store, head)
        if reader is None:
            copy = copy or copies.obtain(cache, store, shard, head)
            stack.callback(os.close, copy.fd)
            reader = FileReader(shard, copy)
        try:
            yield reader
        except ShardError:
            store.check(shard)  # A rewrite looks like damage, and is the better explanation.
            raise
        store.check(shard)
