"""Reads many members of many shards in one call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise, repeat, starmap
from typing import Any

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
    block_of, at = np.cumsum(first) - 1, starts[heads]
    block_starts, block_sizes = at.tolist(), (np.maximum.reduceat(stops, heads) - at).tolist()
    lows, highs = (starts - at[block_of]).tolist(), (stops - at[block_of]).tolist()
    edges = [0, *(np.flatnonzero(np.diff(which)) + 1).tolist(), len(which)]

    cache, blocks_of = storage.cache(), block_of.tolist()
    found: list[Any] = [None] * len(which)
    remote: list[tuple[slice, RangeRead]] = []
    for members in starmap(slice, pairwise(edges)):
        shard, numbers = shards[which[members.start]], blocks_of[members]
        if (store := storage.store(shard.url)).remote:
            around = None if reach is None else np.asarray(reach, np.int64)[order[members]]
            read = RangeRead(cache, store, shard, starts[members], stops[members], around)
            remote.append((members, read))
            continue
        base, own = numbers[0], slice(numbers[0], numbers[-1] + 1)
        try:
            blocks = _read_local(cache, store, shard, block_starts[own], block_sizes[own])
            # Cut now, while the blocks are in the processor's cache.
            cuts = zip(numbers, lows[members], highs[members], strict=True)
            found[members] = [blocks[number - base][low:high] for number, low, high in cuts]
        except ShardError as error:
            found[members] = [error] * len(numbers)

    read_all([read for _, read in remote])
    for members, read in remote:
        found[members] = [read.error] * len(read.data) if read.error else read.data
    results = np.empty(len(order), object)
    results[order] = found
    return results.tolist()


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
