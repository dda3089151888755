"""Reads many members of many shards in one call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import repeat

import numpy as np

from wdsray.errors import ShardError
from wdsray.storage import local
from wdsray.storage.access import Storage
from wdsray.storage.cache import Cache
from wdsray.storage.copies import Copy
from wdsray.storage.ranges import RangeRead, read_all
from wdsray.storage.store import Shard, Store, expect, past_the_end

# On local disk, one more system call costs about as much as copying this many bytes.
_GAP = 4096
_LARGE = 16384  # A member this large is read alone, straight into its own bytes.
_SPAN = 1 << 20


def fetch(
    storage: Storage,
    shards: Sequence[Shard],
    which: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    reach: np.ndarray | None = None,
) -> list[bytes | ShardError]:
    """Member i is `sizes[i]` bytes at `offsets[i]` in the tar of `shards[which[i]]`.

    Results come in the order asked, and always from the version of the shard that was listed. A
    shard that has changed or cannot be read gives its error in place of each of its members.

    `reach[i]` is a (start, stop) around member i that this node will want soon. If the member is
    remote and not cached, that range comes in the same request, once for all processes.
    """
    which, offsets, sizes = (np.asarray(a, np.int64) for a in (which, offsets, sizes))
    if not len(which):
        return []
    order = _by_place(which, offsets)
    which, starts = which[order], offsets[order]
    stops = starts + sizes[order]

    # Neighbours are read together as a block, and then cut apart.
    large = stops - starts >= _LARGE
    first = np.ones(len(which), bool)
    first[1:] = (which[1:] != which[:-1]) | (starts[1:] - stops[:-1] > _GAP)
    first[1:] |= large[1:] | large[:-1] | (starts[1:] // _SPAN != starts[:-1] // _SPAN)
    heads = np.flatnonzero(first)
    block_starts = starts[heads]
    block_sizes = np.maximum.reduceat(stops, heads) - block_starts
    edges = [0, *(np.flatnonzero(np.diff(which[heads])) + 1).tolist(), len(heads)]
    member_edges = [*heads[edges[:-1]].tolist(), len(which)]

    cache = storage.cache()
    blocks: list[bytes] = []
    block_at, block_size = block_starts.tolist(), block_sizes.tolist()
    failed: list[tuple[slice, ShardError]] = []
    remote: list[tuple[slice, RangeRead]] = []
    for n, number in enumerate(which[member_edges[:-1]].tolist()):
        shard, members = shards[number], slice(member_edges[n], member_edges[n + 1])
        store, own = storage.store(shard.url), slice(edges[n], edges[n + 1])
        if not store.remote:
            try:
                blocks += _read_local(cache, store, shard, block_at[own], block_size[own])
                continue
            except ShardError as error:
                failed.append((members, error))
        else:
            around = None if reach is None else np.asarray(reach, np.int64)[order[members]]
            read = RangeRead(cache, store, shard, starts[members], stops[members], around)
            remote.append((members, read))
        blocks += repeat(b"", own.stop - own.start)

    block_of = np.empty_like(order)
    block_of[order] = np.cumsum(first) - 1
    lows = offsets - block_starts[block_of]
    cuts = zip(block_of.tolist(), lows.tolist(), (lows + sizes).tolist(), strict=True)
    results: list[bytes | ShardError] = [blocks[block][low:high] for block, low, high in cuts]

    read_all([read for _, read in remote])
    for members, read in remote:
        if read.error:
            failed.append((members, read.error))
        for place, data in zip(order[members].tolist(), read.data, strict=True):
            results[place] = data
    for members, failure in failed:
        for place in order[members].tolist():
            results[place] = failure
    return results


def _by_place(which: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    width = int(offsets.max()) + 1
    if width * (int(which.max()) + 1) < 1 << 63:  # One key sorts several times faster than two.
        return np.argsort(which * width + offsets)
    return np.lexsort((offsets, which))


def _read_local(
    cache: Cache, store: Store, shard: Shard, starts: list[int], sizes: list[int]
) -> list[bytes]:
    if shard.compressed or not isinstance(store, local.LocalStore):
        store.check(shard)
        with closing(Copy(cache, store, shard)) as copy:
            return copy.members(starts, sizes)
    fd = store.open(shard)
    try:
        total = sum(sizes)
        blocks = list(map(os.pread, repeat(fd), sizes, starts)) if total < 1 << 30 else []
        whole = sum(map(len, blocks)) == total
        if not whole:
            blocks = list(map(local.pread, repeat(fd), starts, sizes))
            whole = sum(map(len, blocks)) == total
        expect(shard, local.info(os.fstat(fd)))
    except OSError as error:
        raise ShardError(f"cannot be read: {error.strerror}", None, shard.name) from None
    finally:
        os.close(fd)
    if not whole:
        raise past_the_end(shard)
    return blocks
