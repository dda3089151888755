"""`batch_with`: the user's own sampler, run whole and unchanged."""

from __future__ import annotations

import copy
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.errors import WdsrayError, examples
from wdsray.generators import reseed, seeded
from wdsray.plan.epochs import Restarted
from wdsray.plan.order import ENDLESS, Order, Tally, everything
from wdsray.plan.picks import Floats, Ints, Picks
from wdsray.plan.rng import derive

if TYPE_CHECKING:
    import pandas as pd

_DEEPEST_ATTRIBUTE = 4


@dataclass(frozen=True)
class _Drawn:
    picks: Picks
    bounds: Ints
    tally: Tally


class BatchWith(Restarted):
    """Every rank runs a fresh copy of the sampler with the same seeds, so all get one plan."""

    def __init__(self, parent: Order, sampler: Any, columns: tuple[str, ...], seed: int) -> None:
        traits = parent.traits
        if traits.endless or traits.window:
            raise ValueError(
                "batch_with() shows the sampler all samples at once, so it cannot follow window() "
                "or an endless step: drop that step (repeat() and with_epoch() work on the batches)"
            )
        if traits.varies and not is_factory(sampler):
            raise ValueError(
                "batch_with(): an earlier step reorders the samples in each epoch, so the indexes "
                "of a ready-made sampler would name other samples each time. Drop that step and "
                "let the sampler shuffle, or pass a function that makes the sampler from the frame"
            )
        super().__init__(parent, batched=True, varies=True, same_samples=False, same_length=False)
        self.entropy = derive(parent.entropy, "sampler", seed)
        self._sampler, self._columns = sampler, columns
        self._epoch = lru_cache(2)(self._draw)
        self._checked = False

    def _draw(self, epoch: int) -> _Drawn:
        samples = everything(self.parent, epoch)
        frame = self.facts.frame(self._columns, samples.ids) if is_factory(self._sampler) else None
        run = partial(_run, self._sampler, frame, len(samples.ids), epoch, self.entropy)
        indexes, sizes = self.facts.isolated(run)
        if not self._checked:
            if not all(map(np.array_equal, (indexes, sizes), self.facts.isolated(run))):
                raise WdsrayError(DISAGREEMENT.format("two runs with the same seeds differ"))
            self._checked = True
        picks = samples.take(indexes)
        return _Drawn(picks, np.append(0, np.cumsum(sizes)), Tally(self, lambda: picks.ids))

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self._epoch(epoch).bounds) - 1

    def at(self, epoch: int, positions: Ints) -> Picks:
        drawn = self._epoch(epoch)
        starts = drawn.bounds[positions]
        return drawn.picks.batches(starts, drawn.bounds[positions + 1] - starts)

    def passes_within(self, epoch: int, counts: Ints) -> Floats:
        drawn = self._epoch(epoch)
        return drawn.tally.after(drawn.bounds[counts])


DISAGREEMENT = (
    "batch_with(): ranks would disagree on the batches, as {}. The sampler takes randomness from "
    "something that cannot be seeded, such as numpy.random.default_rng() without a seed, the "
    "clock, the rank or the order of a set.\nFix: use the global generators, or seed your own from "
    "the number given to set_epoch()"
)


def is_factory(sampler: Any) -> bool:
    """Whether `sampler` is a function (or class) that makes the sampler from the frame."""
    return inspect.isclass(sampler) or not isinstance(sampler, Iterable)


def _run(
    sampler: Any, frame: pd.DataFrame | None, count: int, epoch: int, entropy: int
) -> tuple[Ints, Ints]:
    seed = derive(entropy, epoch)
    with seeded(seed):
        sampler = copy.deepcopy(sampler) if frame is None else sampler(frame.copy())
        if not isinstance(sampler, Iterable):
            raise WdsrayError(f"batch_with(): the function returned {sampler!r:.80}, not batches")
        parts = list(_parts(sampler, _DEEPEST_ATTRIBUTE, set()))
        for part in parts:
            _reseed(part, seed)
        for part in parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
        batches, drawn = list[Ints](), 0
        for batch in sampler:
            batches.append(_indexes(batch, len(batches), count))
            drawn += len(batches[-1])
            if drawn > 100 * count + 1_000_000:
                raise WdsrayError(
                    f"batch_with(): the sampler has given {drawn:,} indexes for {count:,} samples "
                    "and seems endless. Make it stop, as with itertools.islice, and add repeat()"
                )
    sizes = np.array([len(batch) for batch in batches], np.int64)
    return np.concatenate([np.empty(0, np.int64), *batches]), sizes


def _parts(thing: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """`thing` and the objects in its attributes: inner samplers, and their generators."""
    if id(thing) in seen or inspect.ismodule(thing) or inspect.isclass(thing):
        return
    seen.add(id(thing))
    yield thing
    if depth:
        short = isinstance(thing, list | tuple) and len(thing) <= 64
        for part in thing if short else getattr(thing, "__dict__", {}).values():
            yield from _parts(part, depth - 1, seen)


def _reseed(part: Any, seed: int) -> None:
    """Move a generator of the sampler's own to a state for this epoch, keeping its seed's say."""
    torch = sys.modules.get("torch")
    if isinstance(part, random.Random):
        reseed(part, derive(seed, part.getrandbits(63)))
    elif isinstance(part, np.random.RandomState):
        reseed(part, derive(seed, part.randint(1 << 31)))
    elif isinstance(part, np.random.Generator):
        reseed(part, derive(seed, part.bit_generator.random_raw()))
    elif torch is not None and isinstance(part, torch.Generator):
        reseed(part, derive(seed, part.initial_seed()))


def _indexes(batch: Any, number: int, count: int) -> Ints:
    where = f"batch_with(): batch {number} of the sampler"
    if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
        raise WdsrayError(
            f"{where} is {batch!r:.80}, not a list of indexes. Wrap a sampler of single indexes "
            "in torch.utils.data.BatchSampler"
        )
    items = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    if not items:
        raise WdsrayError(f"{where} is empty. Make the sampler leave empty batches out")
    if bad := [item for item in items if not _is_index(item, count)]:
        raise WdsrayError(
            f"{where} holds {examples(bad)}, but the indexes of these samples are the whole "
            f"numbers from 0 to {count - 1:,}: the rows of metadata()"
        )
    return np.array([int(item) for item in items], np.int64)


def _is_index(item: Any, count: int) -> bool:
    try:
        return not isinstance(item, bool) and 0 <= item.__index__() < count
    except (AttributeError, TypeError):
        return False
