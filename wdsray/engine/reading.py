"""What a read task does: fetch byte ranges, run the content steps and collate."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray import values
from wdsray.decode.collate import collate, collate_onto
from wdsray.decode.steps import Channels, ContentStep, apply
from wdsray.decode.together import Together, fuses
from wdsray.engine.work import Origin, Work, unpickled
from wdsray.errors import DataError, ShardError, WdsrayError, blame
from wdsray.failures import Failures, Policy
from wdsray.plan.picks import by_label
from wdsray.seeding import seed_globals
from wdsray.shards.storage.fetch import fetch

_WIDEST_REACH = 64 << 20


@dataclass
class Outcome:
    """One batch, with an account of its making.

    Attributes:
        batch: The collated samples. It means nothing if `keys` is empty.
        keys: Those of the samples in it.
        planned: For each leaf, how many samples the plan had here.
        errors: The leaf and the error of each sample that is not in it.
        fatal: An error that no policy can skip.
    """

    batch: Any = None
    keys: list[str] = field(default_factory=list)
    planned: dict[int, int] = field(default_factory=dict)
    errors: list[tuple[int, DataError]] = field(default_factory=list)
    fatal: WdsrayError | None = None
    fetched_bytes: int = 0
    fetch_seconds: float = 0
    decode_seconds: float = 0

    def settle(self, failures: Failures, policies: Sequence[Policy], *, at_end: bool) -> None:
        """Raise this batch's errors or count them, as each leaf's policy says."""
        if self.fatal:
            raise self.fatal
        for leaf, error in self.errors:
            failures.report(policies[leaf], error)
        for leaf in range(len(policies)) if at_end else self.planned:
            bad = sum(own == leaf for own, _ in self.errors)
            failures.watch(leaf, policies[leaf], bad, self.planned.get(leaf, 0), at_end=at_end)


@dataclass
class _Stored:
    """The samples of some work as they lie in the shards, or the error in place of each."""

    work: Work
    samples: list[dict[str, Any] | ShardError]
    nbytes: int


def carry_out(work: Work, group: int) -> Iterator[list[Outcome]]:
    """Yield the work's batches, `group` at a time. Errors come as values."""
    try:
        origins = unpickled(work.origins)
        parts = [work.part(start, start + group) for start in range(0, len(work), group)]
        began = time.perf_counter()
        for stored in _fetched(origins, parts):
            waited, count = time.perf_counter() - began, len(stored.work)
            outcomes = list(_batches(origins, stored))
            for outcome in outcomes:
                outcome.fetch_seconds, outcome.fetched_bytes = (
                    waited / count,
                    stored.nbytes // count,
                )
            yield outcomes
            began = time.perf_counter()
    except Exception as error:
        yield [Outcome(fatal=blame(error, "a read task", skippable=False))]


def _fetched(origins: list[Origin], parts: list[Work]) -> Iterator[_Stored]:
    """Each part's samples. Remote ones are fetched while the part before is being decoded."""
    shards = [shard for part in parts for shard in part.shards[:1]]
    if all(origin.storage.is_local(shard.url) for origin in origins for shard in shards):
        yield from (_fetch(origins, part) for part in parts)
        return
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(_fetch, origins, parts[0])
        for part in parts[1:]:
            current, ahead = ahead, pool.submit(_fetch, origins, part)
            yield current.result()
        yield ahead.result()


def _fetch(origins: list[Origin], work: Work) -> _Stored:
    lists = work.samples["members"]
    bounds = lists.offsets.to_numpy()
    coded, offsets, sizes, channels = lists.values.flatten()
    coded, offsets, sizes = coded.dictionary_encode(), offsets.to_numpy(), sizes.to_numpy()
    names, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    owner = np.repeat(np.arange(len(lists)), np.diff(bounds))
    shard, leaf = (work.samples[name].to_numpy() for name in ("shard", "leaf"))

    # A field that no step needs is not fetched; None stands in for it until it is dropped.
    data, nbytes = np.full(len(codes), None, object), 0
    for number, places in by_label(leaf[owner]):
        origin, chosen = origins[number], np.arange(len(codes))[places]
        stored = sizes[chosen].sum()
        if origin.recipe.needed is not None:
            chosen = chosen[np.array([n in origin.recipe.needed for n in names])[codes[chosen]]]
        wanted = offsets[chosen], sizes[chosen]
        # Fetching the neighbours whole pays only if most of their bytes are wanted.
        reach = (
            _reach(work.samples, owner[chosen], *wanted) if 2 * wanted[1].sum() > stored else None
        )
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
    return _Stored(work, samples, nbytes)


def _reach(
    samples: pa.RecordBatch, owner: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> np.ndarray | None:
    start, stop = (samples[name].to_numpy()[owner] for name in ("start", "stop"))
    sound = (start <= offsets) & (offsets + sizes <= stop) & (stop - start <= _WIDEST_REACH)
    if not sound.any():
        return None
    return np.column_stack(
        [np.where(sound, start, offsets), np.where(sound, stop, offsets + sizes)]
    )


def _batches(origins: list[Origin], stored: _Stored) -> Iterator[Outcome]:
    work = stored.work
    keys = work.samples["key"].to_pylist()
    leaves, seeds = (work.samples[name].to_numpy().tolist() for name in ("leaf", "seed"))
    joined: dict[int, dict[str, list[Any]]] = {leaf: {} for leaf in set(leaves)}
    for (owner, name), column in work.joined.items():
        for leaf in joined.keys() if owner is None else joined.keys() & {owner}:
            joined[leaf][name] = values.to_python(column)
    fused = {leaf for leaf in joined if fuses(origins[leaf].recipe.steps)}

    def inputs(row: int) -> tuple[Sequence[ContentStep], Any, int, dict[str, Any]]:
        origin, sample, columns = origins[leaves[row]], stored.samples[row], joined[leaves[row]]
        if isinstance(sample, ShardError):
            raise sample
        if origin.source is not None:
            sample["__source__"] = origin.source
        extra = {name: column[row] for name, column in columns.items()} if columns else columns
        return origin.recipe.steps, sample, seeds[row], extra

    for start, stop in pairwise(work.bounds):
        began, made, together, pixels = time.perf_counter(), [], Together(), {}
        outcome = Outcome(planned=dict(Counter(leaves[start:stop])))
        for row in range(start, stop) if fused else ():
            if leaves[row] in fused and not isinstance(stored.samples[row], ShardError):
                pixels[row] = together.add(*inputs(row))
        stacks = together.run()
        for row in range(start, stop):
            try:
                made.append(apply(*inputs(row), pixels.get(row)))
                outcome.keys.append(keys[row])
            except DataError as error:
                url = work.shards[work.samples["shard"][row].as_py()].name
                outcome.errors.append((leaves[row], error.at(shard=url, key=keys[row])))
        if made:
            origin = origins[leaves[start]]
            outcome.batch = _collate(origin, made, stacks, outcome.keys, seeds[start])
        outcome.decode_seconds = time.perf_counter() - began
        yield outcome


def _collate(
    origin: Origin, samples: list[Any], stacks: list[np.ndarray], keys: list[str], seed: int
) -> Any:
    if origin.recipe.collate is None:
        return samples
    if type(samples[0]) is dict:
        for name in origin.expected:
            if name not in samples[0]:
                for sample in samples:
                    if type(sample) is dict:
                        sample.setdefault(name, None)
    seed_globals(~seed % (1 << 64))  # For collate functions that mix samples at random.
    try:
        if origin.recipe.collate is collate:  # Another function may expect the two to be apart.
            return collate_onto(samples, stacks)
        return origin.recipe.collate(samples)
    except Exception as error:
        stage = f"collate, on the batch that begins with key {keys[0]!r},"
        raise blame(error, stage, skippable=False) from None
