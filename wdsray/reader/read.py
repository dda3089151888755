"""What a read task does: fetch byte ranges, run the content steps and collate."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from wdsray import arrow
from wdsray.errors import DataError, ShardError, WdsrayError, wrap_error
from wdsray.failures import Failures, Policy
from wdsray.reader.fetch import Fetched, fetched
from wdsray.reader.request import ReadRequest, SourceSpec, unpickled
from wdsray.seeding import seed_globals
from wdsray.transforms.collate import collate, collate_onto
from wdsray.transforms.fused import FusedImages, fuses
from wdsray.transforms.steps import ContentStep, apply


@dataclass
class BatchResult:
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


def carry_out(work: ReadRequest, stride: int) -> Iterator[list[BatchResult]]:
    """Yield the work's batches, `stride` at a time. Errors come as values."""
    try:
        origins = unpickled(work.origins)
        parts = [work.part(start, start + stride) for start in range(0, len(work), stride)]
        began = time.perf_counter()
        for stored in fetched(origins, parts):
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
        yield [BatchResult(fatal=wrap_error(error, "a read task", skippable=False))]


def _batches(origins: list[SourceSpec], stored: Fetched) -> Iterator[BatchResult]:
    work = stored.work
    keys = work.samples["key"].to_pylist()
    leaves, seeds = (work.samples[name].to_numpy().tolist() for name in ("leaf", "seed"))
    joined: dict[int, dict[str, list[Any]]] = {leaf: {} for leaf in set(leaves)}
    for (owner, name), column in work.joined.items():
        for leaf in joined.keys() if owner is None else joined.keys() & {owner}:
            joined[leaf][name] = arrow.to_python(column)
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
        began, made, together, pixels = time.perf_counter(), [], FusedImages(), {}
        outcome = BatchResult(planned=dict(Counter(leaves[start:stop])))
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
    origin: SourceSpec, samples: list[Any], stacks: list[np.ndarray], keys: list[str], seed: int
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
        raise wrap_error(error, stage, skippable=False) from None
