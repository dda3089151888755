"""Whole shards in the node's cache, downloaded and unpacked once per node."""

from __future__ import annotations

import os
import warnings
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from wdsray.errors import ShardError, WdsrayError
from wdsray.storage import unpack
from wdsray.storage.cache import Cache
from wdsray.storage.local import Draft
from wdsray.storage.pipe import PipeStore
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store

LONG_READ = 32 << 20

# An unpacked shard's file name says how its stream ended.
_DAMAGE = {
    "tar": None,
    "tar.cut": "the compressed stream is cut short",
    "tar.corrupt": "the compressed stream is corrupt, so even its earlier samples may be wrong",
}
_MORE_ROOM = (
    "Raise cache_bytes or WDSRAY_CACHE_BYTES, point cache_dir or WDSRAY_CACHE_DIR at a larger "
    "disk, or rewrite the data as plain shards with `wdsray reshard`."
)
_made: Counter[tuple[str, str]] = Counter()


class Copy(NamedTuple):
    """An open, plain tar. The caller closes `fd`."""

    fd: int
    packed: bool
    damage: str | None


def find(cache: Cache, shard: Shard) -> Copy | None:
    """The copy, if this node has it."""
    for name, damage in _DAMAGE.items():
        if (fd := cache.open(shard.id, name)) is not None:
            return Copy(fd, True, damage)
    fd = cache.open(shard.id, f"0-{shard.size}", shard.size)
    return None if fd is None else Copy(fd, False, None)


def obtain(cache: Cache, store: Store, shard: Shard, head: bytes = b"") -> Copy:
    """The copy, made if need be. `head` is the start of the file, if already read."""
    if copy := find(cache, shard):
        return copy
    with cache.lock(shard.id, "copy"):
        if copy := find(cache, shard):
            return copy
        try:
            copy = _make(cache, shard, _ranges(store, shard, head))
        except RangeIgnored:
            copy = None
        copy = copy or store.attempt(shard.url, lambda: _make(cache, shard, store.stream(shard)))
    _made[cache.folder, shard.id] += 1
    if _made[cache.folder, shard.id] == 3:
        message = f"Shards that must be read whole keep evicting each other from {cache.folder}."
        warnings.warn(f"{message} {_MORE_ROOM}", RuntimeWarning, stacklevel=1)
    return copy


def _ranges(store: Store, shard: Shard, head: bytes) -> Generator[bytes, None, None]:
    if isinstance(store, PipeStore):
        raise RangeIgnored
    if head:
        yield head
    for start in range(len(head), shard.size, LONG_READ):
        yield store.get(shard, start, min(start + LONG_READ, shard.size))
    store.verify(shard)


def _make(cache: Cache, shard: Shard, source: Generator[bytes, None, None]) -> Copy:
    """Nothing is kept unless `source` runs to its end, where it verifies the shard."""
    with closing(source):
        codec, chunks = unpack.sniff(source)
        piped = shard.url.startswith("pipe:")
        name = "tar" if codec or piped else f"0-{shard.size}"
        with _disk(cache):
            draft = Draft(cache.folder)
        with draft:
            size = checksum = 0
            try:
                for chunk in unpack.unpack(codec, chunks) if codec else chunks:
                    size += len(chunk)
                    if size > cache.limit:
                        raise WdsrayError(
                            f"The shard {shard.name!r} must be read whole, but as a plain tar it "
                            f"is larger than the cache's {cache.limit:,} bytes. {_MORE_ROOM}"
                        )
                    checksum = zlib.crc32(chunk, checksum) if piped else 0
                    with _disk(cache):
                        draft.file.write(chunk)
            except unpack.Damaged as damage:
                name = f"tar.{damage}"
            for _ in chunks:  # What looks like damage may be a rewrite or a failed command.
                pass
            with _disk(cache):
                draft.file.flush()
                os.fsync(draft.fd)
                if piped:
                    _expect_output(cache, shard, f"{size} {checksum}")
                cache.publish(draft, shard.id, name)
                return Copy(os.dup(draft.fd), name in _DAMAGE, _DAMAGE.get(name))


def _expect_output(cache: Cache, shard: Shard, summary: str) -> None:
    """Remember what a command printed, beyond eviction, since indexes describe that output."""
    record = Path(cache.folder, "pipes", shard.id)
    if not record.exists():
        with Draft(str(record.parent)) as draft:
            draft.file.write(summary.encode())
            draft.publish(str(record), durable=True)
    elif record.read_text() != summary:
        fix = "change the command, if only by a comment such as ' # v2', to index it again"
        raise ShardError("the command's output has changed since it was indexed", fix, shard.name)


@contextmanager
def _disk(cache: Cache) -> Iterator[None]:
    """A fault of the cache's disk is not the shard's, so `on_error` must not skip it."""
    try:
        yield
    except OSError as error:
        raise WdsrayError(
            f"Cannot write to {cache.folder}: {error.strerror}. {_MORE_ROOM}"
        ) from None
