"""Runs the user's own batch sampler, seeded, and checks what it yields."""

from __future__ import annotations

import copy
import inspect
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from wdsray.common.arrays import Ints
from wdsray.common.generators import reseed, seeded
from wdsray.common.rng import derive
from wdsray.common.walk import attributes_of
from wdsray.errors import WdsrayError, examples, warn

if TYPE_CHECKING:
    import pandas as pd


@dataclass(eq=False)
class Sampler:
    """A sampler, and what its indexes mean.

    Attributes:
        source: An iterable of batches, or a function or class that makes one from the frame.
        keys: Index i means `keys[i]`. Without them, it means row i of the frame.
        informed: Whether the user is known to mean those rows, or has been told that they do.
    """

    source: Any
    keys: pa.Array | None = None
    informed: bool = False

    @property
    def is_factory(self) -> bool:
        return inspect.isclass(self.source) or not isinstance(self.source, Iterable)

    def parts(self) -> list[Any]:
        """The sampler and the objects in its attributes."""
        return attributes_of(self.source)

    def inform(self) -> None:
        """Warn, once, if the indexes that it has given may have been meant for other rows."""
        if not self.informed:
            self.informed = True
            warn(
                "batch_with(): the sampler's indexes are taken to mean the rows of metadata(), in "
                "the order of the shards. If it was built on your own table or data set, its "
                "batches hold the wrong samples.\nFix: say which sample each index means, with "
                "keys=table['key'], or with keys=samples.metadata()['__key__'] if they are right"
            )

    def run(
        self, frame: pd.DataFrame | None, count: int, epoch: int, entropy: int
    ) -> tuple[pa.Array, Ints]:
        """An epoch's batches: the keys or else the rows among `count` samples, and the sizes."""
        seed = derive(entropy, epoch)
        count, rows = (
            (count, "the rows of metadata()")
            if self.keys is None
            else (len(self.keys), "the places in keys=")
        )
        with seeded(seed):
            batches, drawn = list[Any](), 0
            for batch in self._prepared(frame, epoch, seed):
                batches.append(_items(batch, len(batches), count, rows))
                drawn += len(batches[-1])
                if drawn > 100 * count + 1_000_000:
                    raise WdsrayError(
                        f"batch_with(): the sampler has given {drawn:,} indexes for {count:,} "
                        "samples and seems endless. Make it stop, as with itertools.islice, and "
                        "add repeat()"
                    )
        sizes = np.array([len(batch) for batch in batches], np.int64)
        named = {isinstance(batch[0], str) for batch in batches}
        if len(named) > 1:
            raise WdsrayError(
                "batch_with(): the sampler gives both keys and indexes. Give one kind"
            )
        if True in named:
            return pa.array(list(chain.from_iterable(batches)), pa.large_string()), sizes
        indexes = pa.array(np.concatenate([np.empty(0, np.int64), *batches]))
        return indexes if self.keys is None else self.keys.take(indexes), sizes

    def _prepared(self, frame: pd.DataFrame | None, epoch: int, seed: int) -> Iterable[Any]:
        """A fresh copy, with its own generators seeded and its epoch set."""
        sampler = copy.deepcopy(self.source) if frame is None else self.source(frame.copy())
        if not isinstance(sampler, Iterable):
            raise WdsrayError(f"batch_with(): the function returned {sampler!r:.80}, not batches")
        parts = attributes_of(sampler)
        for part in parts:
            _reseed(part, seed)
        for part in parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
        return sampler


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


def _items(batch: Any, number: int, count: int, rows: str) -> list[str] | Ints:
    """A batch's keys, or its indexes."""
    where = f"batch_with(): batch {number} of the sampler"
    if not isinstance(batch, Iterable) or isinstance(batch, str) or getattr(batch, "ndim", 1) == 0:
        raise WdsrayError(
            f"{where} is {batch!r:.80}, not a list of indexes or keys. Wrap a sampler of single "
            "ones in torch.utils.data.BatchSampler"
        )
    items = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    if not items:
        raise WdsrayError(f"{where} is empty. Make the sampler leave empty batches out")
    if all(isinstance(item, str) for item in items):
        return items
    if bad := [item for item in items if not _is_index(item, count)]:
        raise WdsrayError(
            f"{where} holds {examples(bad)}, but the indexes of these samples are the whole "
            f"numbers from 0 to {count - 1:,}: {rows}"
        )
    return np.array([int(item) for item in items], np.int64)


def _is_index(item: Any, count: int) -> bool:
    try:
        return not isinstance(item, bool) and 0 <= item.__index__() < count
    except (AttributeError, TypeError):
        return False
