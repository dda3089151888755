"""Reads many members of many shards in one call.

Neighbouring members are read together. Remote ones come from the node's cache, or else in
concurrent requests.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from itertools import pairwise, repeat, starmap
from typing import Any

import numpy as np

from wdsray.common.concurrency import concurrently
from wdsray.errors import ShardError
from wdsray.storage import disk
from wdsray.storage.access import Storage
from wdsray.storage.cache import Cache, CorruptFile
from wdsray.storage.copies import Copy
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import Shard, Store, check_version, past_the_end

# On local disk, one more system call costs about as much as copying this many bytes.
_LOCAL_GAP = 4096
_LARGE = 16384  # A member this large is read alone, straight into its own bytes.
_LOCAL_SPAN = 1 << 20

_CACHED_GAP = 16384  # The cache reads and verifies blocks of this size anyway.
_REMOTE_GAP = 32 << 10  # Unwanted bytes that are worth reading to save a request.
_REMOTE_SPAN = 8 << 20  # Merging stops here, so that long stretches come in parallel.
_WIDEST_READ_AHEAD = 64 << 20  # It passes through memory; members so large need no help.

Extents = dict[tuple[int, int], list[int]]  # The members that lie in each (start, stop).


def fetch(
    storage: Storage,
    shards: Sequence[Shard],
    which: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    ahead: np.ndarray | None = None,
) -> list[bytes | ShardError]:
    """Member i is `sizes[i]` bytes at `offsets[i]` in the tar of `shards[which[i]]`.

    Results come in the order asked, and always from the version of the shard that was listed. A
    shard that has changed or cannot be read gives its error in place of each of its members.

    `ahead[i]` is a (start, stop) around member i that this node will want soon. If the member is
    remote and not cached, that range comes in the same request, once for all processes.
    """
    which, offsets, sizes = (np.asarray(a, np.int64) for a in (which, offsets, sizes))
    if not len(which):
        return []
    order = _by_place(which, offsets)
    which, starts = which[order], offsets[order]
    stops = starts + sizes[order]

    # Local neighbours are read as one block, and then cut apart. The blocks of all shards are
    # worked out at once, since a shuffled batch has only a few members in each shard.
    large = stops - starts >= _LARGE
    first = np.ones(len(which), bool)
    first[1:] = (which[1:] != which[:-1]) | (starts[1:] - stops[:-1] > _LOCAL_GAP)
    first[1:] |= large[1:] | large[:-1] | (starts[1:] // _LOCAL_SPAN != starts[:-1] // _LOCAL_SPAN)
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
            around = None if ahead is None else np.asarray(ahead, np.int64)[order[members]]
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

    requests = [(read, *request) for _, read in remote for request in read.plan().items()]
    concurrently(lambda request: RangeRead.download(*request), requests)
    for members, read in remote:
        found[members] = [read.error] * len(read.data) if read.error else read.data
    results = np.empty(len(order), object)
    results[order] = found
    return results.tolist()


def _by_place(which: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The order that sorts members by shard and offset."""
    width = int(offsets.max()) + 1
    if width * (int(which.max()) + 1) < 1 << 63:  # One key sorts several times faster than two.
        return np.argsort(which * width + offsets)
    return np.lexsort((offsets, which))


def _read_local(
    cache: Cache, store: Store, shard: Shard, starts: list[int], sizes: list[int]
) -> list[bytes]:
    if shard.compressed or not isinstance(store, disk.LocalStore):
        store.check(shard)
        with closing(Copy(cache, store, shard)) as copy:
            return copy.members(starts, sizes)
    fd = store.open(shard)
    try:
        total = sum(sizes)
        blocks = list(map(os.pread, repeat(fd), sizes, starts)) if total < 1 << 30 else []
        whole = sum(map(len, blocks)) == total
        if not whole:
            blocks = list(map(disk.pread, repeat(fd), starts, sizes))
            whole = sum(map(len, blocks)) == total
        check_version(shard, disk.file_info(os.fstat(fd)))
    except OSError as error:
        raise ShardError(f"cannot be read: {error.strerror}", None, shard.name) from None
    finally:
        os.close(fd)
    if not whole:
        raise past_the_end(shard)
    return blocks


class RangeRead:
    """Members of one remote shard, sorted by offset. It ends with their `data` or an `error`."""

    def __init__(
        self,
        cache: Cache,
        store: Store,
        shard: Shard,
        starts: np.ndarray,
        stops: np.ndarray,
        ahead: np.ndarray | None,
    ) -> None:
        self._cache, self._store, self._shard = cache, store, shard
        self._starts: list[int] = starts.tolist()
        self._stops: list[int] = stops.tolist()
        self._ahead: list[list[int]] = [[0, 0]] * len(starts) if ahead is None else ahead.tolist()
        self.data = [b""] * len(starts)
        self.error: ShardError | None = None

    def plan(self) -> Extents:
        """Take what is cached, and return the requests that the rest needs."""
        cache, shard, starts, stops = self._cache, self._shard, self._starts, self._stops
        missing = [i for i in range(len(starts)) if stops[i] > starts[i]]
        if shard.compressed:
            return {(0, 0): missing}
        if max(stops) > shard.size:
            self.error = past_the_end(shard)
            return {}
        # A read-ahead range is usually cached under its own name, which saves a search.
        if missing := self._take(missing, [self._ahead[i] for i in missing]):
            missing = self._search(missing, cache.extents(shard.id))
        widest = min(_WIDEST_READ_AHEAD, cache.limit // 4) if missing and cache.keeps_ranges else 0
        requests: Extents = {}
        alone = []
        for i in missing:
            low, high = self._ahead[i]
            if 0 <= low <= starts[i] and stops[i] <= high <= min(low + widest, shard.size):
                requests.setdefault((low, high), []).append(i)
            else:
                alone.append(i)
        for group in self._neighbours(alone, _REMOTE_GAP, _REMOTE_SPAN):
            requests.setdefault((starts[group[0]], max(stops[i] for i in group)), []).extend(group)
        return requests

    def download(self, extent: tuple[int, int], members: list[int]) -> None:
        """Get these members, and with them the uncached part of the extent."""
        if self.error:
            return
        try:
            if not self._shard.compressed:
                with suppress(RangeIgnored):
                    return self._download(*extent, sorted(members))
            starts = [self._starts[i] for i in members]
            sizes = [self._stops[i] - self._starts[i] for i in members]
            with closing(Copy(self._cache, self._store, self._shard)) as copy:
                for i, data in zip(members, copy.members(starts, sizes), strict=True):
                    self.data[i] = data
        except ShardError as error:
            self.error = error

    def _download(self, low: int, high: int, members: list[int]) -> None:
        cache, shard = self._cache, self._shard
        with cache.lock(shard.id, f"{low}-{high}") if cache.keeps_ranges else nullcontext():
            have = cache.extents(shard.id)
            if not (members := self._search(members, have)):
                return
            # Extents that overlap a missing member may be gone, so only the others trim the range.
            first, last = self._starts[members[0]], max(self._stops[i] for i in members)
            low = int(have[have[:, 1] <= first, 1].max(initial=low))
            high = int(have[have[:, 0] >= last, 0].min(initial=high))
            data = self._store.get(shard, low, high)
            if cache.keeps_ranges:
                cache.put(shard.id, low, data)
        self._cut(members, low, memoryview(data))

    def _cut(self, members: list[int], start: int, data: memoryview) -> None:
        for i in members:
            self.data[i] = bytes(data[self._starts[i] - start : self._stops[i] - start])

    def _neighbours(self, members: list[int], gap: int, span: int) -> list[list[int]]:
        """Groups that are worth reading as one."""
        groups: list[list[int]] = []
        for i in members:
            if (
                groups
                and self._starts[i] - self._stops[groups[-1][-1]] <= gap
                and self._stops[i] - self._starts[groups[-1][0]] <= span
            ):
                groups[-1].append(i)
            else:
                groups.append([i])
        return groups

    def _search(self, members: list[int], have: np.ndarray) -> list[int]:
        """Take the members that lie inside one of these extents, and return the others."""
        if not len(have):
            return members
        have = have[np.argsort(have[:, 0])]
        # Of the extents that start at or before a member, the one that runs furthest may hold it.
        furthest = np.maximum.accumulate(have[:, 1])
        best = np.maximum.accumulate(np.where(have[:, 1] == furthest, np.arange(len(have)), 0))
        before = np.searchsorted(have[:, 0], [self._starts[i] for i in members], "right") - 1
        return self._take(members, have[best[before]].tolist())

    def _take(self, members: list[int], extents: list[list[int]]) -> list[int]:
        """Take each member from its extent, if that is cached and sound. Return the others."""
        inside: Extents = {}
        for i, (low, high) in zip(members, extents, strict=True):
            if low <= self._starts[i] and self._stops[i] <= high:
                inside.setdefault((low, high), []).append(i)
        for (low, high), group in inside.items():
            if file := self._cache.open(self._shard.id, f"{low}-{high}"):
                with file, suppress(CorruptFile):
                    for near in self._neighbours(group, _CACHED_GAP, _LOCAL_SPAN):
                        first, last = self._starts[near[0]], max(self._stops[i] for i in near)
                        self._cut(near, first, file.view(first - low, last - first))
        return [i for i in members if not self.data[i]]
