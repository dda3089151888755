"""The first half of a read task: from byte ranges to samples as they are stored."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from wdsray.errors import ShardError
from wdsray.plan.picks import by_label
from wdsray.reader.request import ReadRequest, SourceSpec
from wdsray.storage.fetch import fetch
from wdsray.transforms.steps import Channels


@dataclass
class Fetched:
    """The samples of some work as they lie in the shards, or the error in place of each."""

    work: ReadRequest
    samples: list[dict[str, Any] | ShardError]
    nbytes: int


def fetched(origins: list[SourceSpec], parts: list[ReadRequest]) -> Iterator[Fetched]:
    """Each part's samples. Remote ones are fetched while the part before is being decoded."""
    urls = {shard.url for part in parts for shard in part.shards}
    if all(origin.storage.is_local(url) for origin in origins for url in urls):
        yield from (_fetch(origins, part) for part in parts)
        return
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(_fetch, origins, parts[0])
        for part in parts[1:]:
            current, ahead = ahead, pool.submit(_fetch, origins, part)
            yield current.result()
        yield ahead.result()


def _fetch(origins: list[SourceSpec], work: ReadRequest) -> Fetched:
    lists = work.samples["members"]
    bounds = lists.offsets.to_numpy()
    coded, offsets, sizes, channels = lists.values.flatten()
    coded, offsets, sizes = coded.dictionary_encode(), offsets.to_numpy(), sizes.to_numpy()
    names, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    owner = np.repeat(np.arange(len(lists)), np.diff(bounds))
    shard, leaf = (work.samples[name].to_numpy() for name in ("shard", "leaf"))
    runs = np.column_stack([work.samples[name].to_numpy() for name in ("start", "stop")])

    # A field that no step needs is not fetched; None stands in for it until it is dropped.
    data, nbytes = np.full(len(codes), None, object), 0
    for number, places in by_label(leaf[owner]):
        origin, chosen = origins[number], np.arange(len(codes))[places]
        stored = sizes[chosen].sum()
        if origin.recipe.needed is not None:
            chosen = chosen[np.array([n in origin.recipe.needed for n in names])[codes[chosen]]]
        wanted = offsets[chosen], sizes[chosen]
        # Fetching the neighbours whole pays only if most of their bytes are wanted.
        reach = runs[owner[chosen]] if runs.any() and 2 * wanted[1].sum() > stored else None
        data[chosen] = fetch(origin.storage, work.shards, shard[owner[chosen]], *wanted, reach)
        nbytes += int(wanted[1].sum())

    fields, payloads = np.array(names, object)[codes].tolist(), data.tolist()
    urls = np.array([one.name for one in work.shards], object)[shard].tolist()
    keys, samples = work.samples["key"].to_pylist(), list[Any]()
    for key, url, (start, stop) in zip(keys, urls, pairwise(bounds.tolist()), strict=True):
        sample = {"__key__": key, "__url__": url}
        for member in range(start, stop):
            sample[fields[member]] = payloads[member]
        samples.append(sample)
    for member in np.flatnonzero(channels.to_numpy() >= 0).tolist():
        sample, name = samples[owner[member]], fields[member]
        if payloads[member] is not None:
            if not isinstance(sample[name], Channels):
                sample[name] = Channels()
            sample[name].append(payloads[member])
    if ShardError in set(map(type, payloads)):
        for member, payload in enumerate(payloads):
            if isinstance(payload, ShardError):
                samples[owner[member]] = payload
    return Fetched(work, samples, nbytes)
