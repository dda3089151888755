"""Members of remote shards: from the node's cache, or else in merged, concurrent requests."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from wdsray.errors import ShardError
from wdsray.storage import copies, local
from wdsray.storage.cache import Cache
from wdsray.storage.retry import RangeIgnored
from wdsray.storage.store import THREADS, Shard, Store, past_the_end

_GAP = 32 << 10  # Unwanted bytes that are worth reading to save a request.
_SPAN = 8 << 20  # Merging stops here, so that long stretches come in parallel.
_WIDEST_REACH = 64 << 20  # It passes through memory; members so large need no help.


class Wanted:
    """Members of one shard, sorted by offset. `fill` sets `data`, or else `error`."""

    def __init__(
        self,
        store: Store,
        shard: Shard,
        starts: np.ndarray,
        stops: np.ndarray,
        reach: np.ndarray | None,
    ) -> None:
        self.store, self.shard = store, shard
        self.starts: list[int] = starts.tolist()
        self.stops: list[int] = stops.tolist()
        self.reach: list[list[int]] | None = None if reach is None else reach.tolist()
        self.data = [b""] * len(starts)
        self.error: ShardError | None = None
        self.unverified = False

    def read(self, fd: int, base: int, members: list[int]) -> None:
        """Take members from a file that starts at offset `base` of the tar, and close it."""
        try:
            for i in members:
                at, size = self.starts[i] - base, self.stops[i] - self.starts[i]
                self.data[i] = local.pread(fd, at, size)
                if len(self.data[i]) != size:
                    raise past_the_end(self.shard)
        finally:
            os.close(fd)


def fill(cache: Cache, shards: list[Wanted]) -> None:
    """Get every member. No thread outlives the call."""
    jobs: list[tuple[Wanted, Callable[[], None]]] = []
    for wanted in shards:
        with _noting(wanted):
            jobs += [(wanted, job) for job in _plan(cache, wanted)]
    _run(jobs)
    _run([(w, partial(w.store.verify, w.shard)) for w in shards if w.unverified])


def _run(jobs: list[tuple[Wanted, Callable[[], None]]]) -> None:
    def run(wanted: Wanted, job: Callable[[], None]) -> None:
        if wanted.error is None:
            with _noting(wanted):
                job()

    if len(jobs) == 1:
        run(*jobs[0])
    elif jobs:
        with ThreadPoolExecutor(THREADS, "wdsray-fetch") as pool:
            list(pool.map(run, *zip(*jobs, strict=True)))


@contextmanager
def _noting(wanted: Wanted) -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        wanted.error = error


def _plan(cache: Cache, wanted: Wanted) -> Iterator[Callable[[], None]]:
    """Take what is cached, and yield a job for each request that the rest needs."""
    starts, stops = wanted.starts, wanted.stops
    members = [i for i in range(len(starts)) if stops[i] > starts[i]]
    if wanted.shard.packed:
        yield partial(_from_copy, cache, wanted, members)
        return
    if max(stops) > wanted.shard.size:
        raise past_the_end(wanted.shard)
    missing = members
    if wanted.reach:  # A reach is usually cached under its own name, which saves a search.
        missing = _take(cache, wanted, missing, [wanted.reach[i] for i in missing])
    if missing:
        missing = _from_extents(cache, wanted, missing, cache.extents(wanted.shard.id))
    widest = min(_WIDEST_REACH, cache.limit // 4) if missing and cache.keeps_ranges else 0
    runs: dict[tuple[int, int], list[int]] = {}
    merged: list[list[int]] = []
    for i in missing:
        low, high = wanted.reach[i] if wanted.reach else (0, 0)
        if 0 <= low <= starts[i] and stops[i] <= high <= min(low + widest, wanted.shard.size):
            runs.setdefault((low, high), []).append(i)
        elif (
            merged
            and starts[i] - stops[merged[-1][-1]] <= _GAP
            and stops[i] - starts[merged[-1][0]] <= _SPAN
        ):
            merged[-1].append(i)
        else:
            merged.append([i])
    for group in merged:
        runs.setdefault((starts[group[0]], max(stops[i] for i in group)), []).extend(group)
    for (low, high), group in runs.items():
        yield partial(_download, cache, wanted, sorted(group), low, high)


def _from_extents(cache: Cache, wanted: Wanted, members: list[int], have: np.ndarray) -> list[int]:
    """Take the members that lie inside one of these extents, and return the others."""
    if not len(have) or not members:
        return members
    have = have[np.argsort(have[:, 0])]
    # Of the extents that start at or before a member, the one that runs furthest may hold it.
    furthest = np.maximum.accumulate(have[:, 1])
    best = np.maximum.accumulate(np.where(have[:, 1] == furthest, np.arange(len(have)), 0))
    before = np.searchsorted(have[:, 0], [wanted.starts[i] for i in members], "right") - 1
    return _take(cache, wanted, members, have[best[before]].tolist())


def _take(cache: Cache, wanted: Wanted, members: list[int], extents: list[list[int]]) -> list[int]:
    """Take each member from its extent, if that is cached and holds it. Return the others."""
    inside: dict[tuple[int, int], list[int]] = {}
    missing = []
    for i, (low, high) in zip(members, extents, strict=True):
        if low <= wanted.starts[i] and wanted.stops[i] <= high:
            inside.setdefault((low, high), []).append(i)
        else:
            missing.append(i)
    for (low, high), group in inside.items():
        if (fd := cache.open(wanted.shard.id, f"{low}-{high}", high - low)) is None:
            missing += group
        else:
            wanted.read(fd, low, group)
    return sorted(missing)


def _download(cache: Cache, wanted: Wanted, members: list[int], low: int, high: int) -> None:
    """Get these members, and with them the uncached part of the range from `low` to `high`."""
    store, shard = wanted.store, wanted.shard
    with suppress(RangeIgnored):
        if not cache.keeps_ranges:
            _cut(wanted, members, low, store.get(shard, low, high))
            wanted.unverified = True
            return
        with cache.lock(shard.id, f"{low}-{high}"):
            have = cache.extents(shard.id)
            if not (members := _from_extents(cache, wanted, members, have)):
                return
            # Extents that overlap a missing member may be gone, so only the others trim the range.
            first, last = wanted.starts[members[0]], max(wanted.stops[i] for i in members)
            low = int(have[have[:, 1] <= first, 1].max(initial=low))
            high = int(have[have[:, 0] >= last, 0].min(initial=high))
            data = store.get(shard, low, high)
            store.verify(shard)
            cache.put(shard.id, low, data)
        _cut(wanted, members, low, data)
        return
    _from_copy(cache, wanted, members)


def _cut(wanted: Wanted, members: list[int], base: int, data: bytes) -> None:
    for i in members:
        wanted.data[i] = data[wanted.starts[i] - base : wanted.stops[i] - base]


def _from_copy(cache: Cache, wanted: Wanted, members: list[int]) -> None:
    wanted.read(copies.obtain(cache, wanted.store, wanted.shard).fd, 0, members)
