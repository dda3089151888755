"""What the reader is asked for: byte ranges, seeds and joined values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from wdsray.plan.picks import Ints
from wdsray.storage.access import Shard


@dataclass(frozen=True)
class ReadRequest:
    """Consecutive batches, complete in themselves: the reader needs no index and no plan.

    Attributes:
        shards: The shards that the samples lie in.
        samples: Their index rows, with `shard`, `leaf`, `seed`, and the bytes from `start` to
            `stop` that are worth fetching along with each.
        joined: Their values from joined tables, by leaf (None for all) and name.
        sizes: The size of each batch.
    """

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

    @cached_property
    def nbytes(self) -> Ints:
        """The stored bytes of each batch."""
        members = self.samples["members"]
        before = np.append(0, np.cumsum(members.values.field("size").to_numpy()))
        return np.diff(before[members.offsets.to_numpy()[self.bounds]])

    def place(self, row: int) -> dict[str, str]:
        """The shard and the key of a sample, for an error."""
        shard, key = (self.samples[name][row].as_py() for name in ("shard", "key"))
        return {"shard": self.shards[shard].name, "key": key}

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

    def cuts(self, nbytes: float, samples: float) -> Iterator[tuple[int, int]]:
        """The bounds of parts that hold about that many stored bytes, or that many samples."""
        shares = np.maximum(self.nbytes / nbytes, self.sizes / samples)
        before = np.floor(np.cumsum(shares) - shares + 1e-9)
        return pairwise([*np.flatnonzero(np.diff(before, prepend=-1)).tolist(), len(self)])
