"""What a read task is given: byte ranges, and what to make of them."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.errors import WdsrayError
from wdsray.plan.picks import Ints
from wdsray.storage.access import Shard, Storage
from wdsray.transforms.recipe import Recipe

CHUNK = 32  # Samples that are not batched still travel this many at a time.


@dataclass(frozen=True)
class SourceSpec:
    """How to read one leaf's samples. Batches get None for the `expected` fields they lack."""

    storage: Storage
    recipe: Recipe
    source: str | None
    expected: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadRequest:
    """Consecutive batches, complete in themselves: a task needs no index and no plan.

    Attributes:
        origins: A pickled list with an `SourceSpec` for each leaf.
        shards: The shards that the samples lie in.
        samples: Their index rows, with `shard`, `leaf`, `seed`, and the bytes from `start` to
            `stop` that are worth fetching along with each.
        joined: Their values from joined tables, by leaf (None for all) and name.
        sizes: The size of each batch.
    """

    origins: bytes
    shards: list[Shard]
    samples: pa.RecordBatch
    joined: dict[tuple[int | None, str], pa.Array]
    sizes: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each batch begins among the samples, and where the last ends."""
        return [0, *np.cumsum(self.sizes).tolist()]

    def part(self, start: int, stop: int) -> ReadRequest:
        """Some of the batches, holding on to nothing of the others."""
        rows = np.arange(self.bounds[start], self.bounds[min(stop, len(self))])
        samples = self.samples.take(rows)
        used, numbers = np.unique(samples["shard"].to_numpy(), return_inverse=True)
        place = samples.schema.get_field_index("shard")
        return replace(
            self,
            shards=[self.shards[number] for number in used.tolist()],
            samples=samples.set_column(place, "shard", pa.array(numbers)),
            joined={name: column.take(rows) for name, column in self.joined.items()},
            sizes=self.sizes[start:stop],
        )


def pickled(origins: list[SourceSpec]) -> bytes:
    from ray import cloudpickle

    try:
        return cloudpickle.dumps(origins)
    except Exception as error:
        raise WdsrayError(
            f"A map, codec or collate function cannot be sent to Ray's workers: {error}.\nFix: "
            "open files, locks and connections inside the function, not around it"
        ) from None


@lru_cache(8)
def unpickled(origins: bytes) -> Any:
    """Once per worker, so that a function that holds a tokenizer or a model loads it once."""
    return pickle.loads(origins)
