"""Members of remote shards: from the node's cache, or else in merged, concurrent requests."""

from __future__ import annotations

from contextlib import closing, nullcontext, suppress

import numpy as np

from wdsray.errors import ShardError
from wdsray.storage.cache import Cache
from wdsray.storage.checksums import Corrupt
from wdsray.storage.copies import Copy
from wdsray.storage.retry import RangeIgnored, concurrently
from wdsray.storage.store import Shard, Store, past_the_end

_GAP = 32 << 10  # Unwanted bytes that are worth reading to save a request.
_SPAN = 8 << 20  # Merging stops here, so that long stretches come in parallel.
_WIDEST_REACH = 64 << 20  # It passes through memory; members so large need no help.

Extents = dict[tuple[int, int], list[int]]  # The members that lie in each (start, stop).


def read_all(reads: list[RangeRead]) -> None:
    """Give each read its `data`, or else its `error`."""
    requests = [(read, *request) for read in reads for request in read.plan().items()]
    concurrently(lambda request: RangeRead.download(*request), requests)


class RangeRead:
    """Members of one shard, sorted by offset."""

    def __init__(
        self,
        cache: Cache,
        store: Store,
        shard: Shard,
        starts: np.ndarray,
        stops: np.ndarray,
        reach: np.ndarray | None,
    ) -> None:
        self._cache, self._store, self._shard = cache, store, shard
        self._starts: list[int] = starts.tolist()
        self._stops: list[int] = stops.tolist()
        self._reach: list[list[int]] = [[0, 0]] * len(starts) if reach is None else reach.tolist()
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
        # A reach is usually cached under its own name, which saves a search.
        if missing := self._take(missing, [self._reach[i] for i in missing]):
            missing = self._search(missing, cache.extents(shard.id))
        widest = min(_WIDEST_REACH, cache.limit // 4) if missing and cache.keeps_ranges else 0
        requests: Extents = {}
        merged: list[list[int]] = []
        for i in missing:
            low, high = self._reach[i]
            if 0 <= low <= starts[i] and stops[i] <= high <= min(low + widest, shard.size):
                requests.setdefault((low, high), []).append(i)
            elif (
                merged
                and starts[i] - stops[merged[-1][-1]] <= _GAP
                and stops[i] - starts[merged[-1][0]] <= _SPAN
            ):
                merged[-1].append(i)
            else:
                merged.append([i])
        for group in merged:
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
        for i in members:
            self.data[i] = bytes(data[self._starts[i] - low : self._stops[i] - low])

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
                with file, suppress(Corrupt):
                    for i in group:
                        start, stop = self._starts[i], self._stops[i]
                        self.data[i] = file.pread(start - low, stop - start)
        return [i for i in members if not self.data[i]]
