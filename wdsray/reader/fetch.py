"""The first half of the reader: from byte ranges to samples as they are stored."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from wdsray.common import arrow
from wdsray.common.arrays import Ints, by_label
from wdsray.common.concurrency import cancellation
from wdsray.errors import ShardError
from wdsray.media.decoder import Decoder
from wdsray.reader.excerpts import LONG, Member, excerpts
from wdsray.reader.request import ReadRequest
from wdsray.reader.spec import SourceSpec
from wdsray.reader.stored import StoredSamples
from wdsray.storage.ranges import fetch as fetch_directly

# Takes the arguments of `wdsray.storage.ranges.fetch`. A request may be given one for each source.
Fetch = Callable[..., list[bytes | ShardError]]

# A request is fetched in parts of about this size, whichever is less.
_PART_BYTES, _PART_SAMPLES = 12 << 20, 8192


@dataclass
class Fetched:
    """A request with its samples, and the bytes that were read for them."""

    request: ReadRequest
    stored: StoredSamples
    nbytes: int


def fetched(
    sources: Sequence[SourceSpec], request: ReadRequest, fetches: Sequence[Fetch]
) -> Iterator[Fetched]:
    """The request, part by part. A remote part is fetched while the one before is decoded."""
    parts = (request.part(*cut) for cut in request.cuts(_PART_BYTES, _PART_SAMPLES))
    if all(source.storage.is_local(shard.url) for source in sources for shard in request.shards):
        yield from (_fetch(sources, part, fetches) for part in parts)
        return
    cancelled = threading.Event()

    def fetch_ahead(part: ReadRequest) -> Fetched:
        cancellation.set(cancelled)
        return _fetch(sources, part, fetches)

    futures = (_fetchers(os.getpid()).submit(fetch_ahead, part) for part in parts)
    try:
        ahead = next(futures, None)
        while ahead:
            current, ahead = ahead.result(), next(futures, None)
            yield current
    finally:
        cancelled.set()


@cache
def _fetchers(process: int) -> ThreadPoolExecutor:
    """Lasting threads. Each new one would fill another of glibc's arenas with fetched bytes."""
    return ThreadPoolExecutor(64, "wdsray-fetch")


def _bounds(request: ReadRequest, leaf: int, decoder: Decoder) -> dict[str, list[Any]]:
    """The joined columns, if any, that make a leaf's samples segments."""
    return {
        name: column.to_pylist()
        for (owner, name), column in request.joined.items()
        if owner in (leaf, None) and name in decoder.segment_values
    }


def _distinct(members: Ints, places: Ints) -> tuple[Ints, Ints | None]:
    """One member for each place, and for every member that one. None if all are distinct."""
    if np.diff(np.sort(places)).all():
        return members, None
    _, firsts, codes = np.unique(places, return_index=True, return_inverse=True)
    return members[np.sort(firsts)], members[firsts[codes]]


def _fetch(
    sources: Sequence[SourceSpec], request: ReadRequest, fetches: Sequence[Fetch]
) -> Fetched:
    lists = request.samples["members"]
    bounds = arrow.numbers(lists.offsets)
    coded, offsets, sizes, channels = lists.values.flatten()
    coded, offsets, sizes = coded.dictionary_encode(), arrow.numbers(offsets), arrow.numbers(sizes)
    names, codes = coded.dictionary.to_pylist(), arrow.numbers(coded.indices)
    owner = np.repeat(np.arange(len(lists)), np.diff(bounds))
    shard, leaf = (arrow.numbers(request.samples[name]) for name in ("shard", "leaf"))
    runs = np.column_stack([arrow.numbers(request.samples[name]) for name in ("start", "stop")])

    in_line = np.array([one.has_lines for one in request.shards], bool)[shard[owner]]
    lines = np.flatnonzero(in_line & (sizes > 0))  # Each holds all the fields of its sample.

    # A field that no step needs is not fetched; None stands in for it until it is dropped.
    data, nbytes, repeats = np.full(len(codes), None, object), 0, False
    for number, places in by_label(leaf[owner]):
        source, chosen = sources[number], np.arange(len(codes))[places]
        stored, fetch = sizes[chosen].sum(), fetches[number] if fetches else fetch_directly
        needed = np.array(list(map(source.recipe.needs, names)), bool)[codes[chosen]]
        chosen = chosen[np.where(in_line[chosen], sizes[chosen] > 0, needed)]
        if (decoder := source.recipe.first_decoder) and (
            joined := _bounds(request, number, decoder)
        ):
            seeks = np.array(list(map(decoder.seeks, names)))[codes[chosen]] & ~in_line[chosen]
            in_part = seeks & (sizes[chosen] > LONG) & (arrow.numbers(channels)[chosen] < 0)
            long, chosen = chosen[in_part], chosen[~in_part]
            members = [
                Member(shard[row], offset, size, {name: of[row] for name, of in joined.items()})
                for row, offset, size in zip(
                    owner[long], offsets[long].tolist(), sizes[long].tolist(), strict=True
                )
            ]
            ranges = partial(fetch, source.storage, request.shards)
            files, size = excerpts(members, decoder.audio, ranges)
            data[long], nbytes = np.fromiter(files, object), nbytes + size
        # Pieces of one sample have the same members, and each of those is fetched once.
        spots = offsets[chosen] * len(request.shards) + shard[owner[chosen]]
        every, (chosen, copies) = chosen, _distinct(chosen, spots)
        wanted = offsets[chosen], sizes[chosen]
        # Fetching the neighbours whole pays only if most of their bytes are wanted.
        ahead = runs[owner[chosen]] if runs.any() and 2 * sizes[every].sum() > stored else None
        data[chosen] = fetch(source.storage, request.shards, shard[owner[chosen]], *wanted, ahead)
        nbytes += int(wanted[1].sum())
        if copies is not None:
            data[every], repeats = data[copies], True

    stacked = np.flatnonzero(arrow.numbers(channels) >= 0)
    samples = StoredSamples(
        keys=request.samples["key"].to_pylist(),
        urls=np.array([one.name for one in request.shards], object)[shard].tolist(),
        bounds=bounds.tolist(),
        fields=np.array(names, object)[codes].tolist(),
        payloads=data.tolist(),
        channels=list(zip(stacked.tolist(), owner[stacked].tolist(), strict=True)),
        repeats=repeats,
    )
    samples.parse_lines(owner[lines].tolist())
    for side in request.attached:
        extra = _fetch([replace(s, storage=side.storage) for s in sources], side.request, fetches)
        samples.attached.append((side, extra.stored))
        samples.repeats |= extra.stored.repeats
        nbytes += extra.nbytes
    return Fetched(request, samples, nbytes)
