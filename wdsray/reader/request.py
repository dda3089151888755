"""What the reader is asked for: byte ranges, seeds and joined values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.common import arrow
from wdsray.common.arrays import Ints
from wdsray.common.caching import cached_property
from wdsray.errors import ShardError
from wdsray.storage.access import Storage
from wdsray.storage.store import Shard


@dataclass(frozen=True)
class ReadRequest:
    """Consecutive batches, complete in themselves: the reader needs no index and no plan.

    Attributes:
        shards: The shards that the samples lie in.
        samples: Their index rows, with `shard`, `leaf`, `seed`, and the bytes from `start` to
            `stop` that are worth fetching along with each.
        joined: Their values from joined tables, by leaf (None for all) and name.
        sizes: The size of each batch.
        attached: More fields for them, in other shards.
    """

    shards: list[Shard]
    samples: pa.RecordBatch
    joined: dict[tuple[int | None, str], pa.Array]
    sizes: Ints
    attached: tuple[Attached, ...] = ()

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each batch begins among the samples, and where the last ends."""
        return [0, *np.cumsum(self.sizes).tolist()]

    @cached_property
    def nbytes(self) -> Ints:
        """The stored bytes of each batch."""
        return self._stored_bytes(pieces_once=False)

    def _stored_bytes(self, *, pieces_once: bool) -> Ints:
        """With `pieces_once`, neighbouring pieces of a sample count for the last of them alone."""
        members = self.samples["members"]
        bounds = arrow.numbers(members.offsets)
        offsets, sizes = (arrow.numbers(members.values.field(n)) for n in ("offset", "size"))
        own = np.diff(np.append(0, np.cumsum(sizes))[bounds])
        if pieces_once:
            firsts, shards = np.append(offsets, -1)[bounds[:-1]], self.samples["shard"]
            own[:-1] *= (np.diff(firsts) != 0) | (np.diff(arrow.numbers(shards)) != 0)
        for side in self.attached:
            own[side.rows] += side.request._stored_bytes(pieces_once=pieces_once)
        return np.diff(np.append(0, np.cumsum(own))[self.bounds])

    def place(self, row: int) -> dict[str, str]:
        """The shard and the key of a sample, for an error."""
        shard, key = (self.samples[name][row].as_py() for name in ("shard", "key"))
        return {"shard": self.shards[shard].name, "key": key}

    def describe(self, batch: int, row: int | None = None) -> str:
        """A sample, or else a whole batch, for a message."""
        place = self.place(self.bounds[batch] if row is None else row)
        sample = "shard {shard!r}, key {key!r}".format(**place)
        return sample if row is not None else f"the batch that begins at {sample}"

    def part(self, start: int, stop: int) -> ReadRequest:
        """Some of the batches, holding on to nothing of the others."""
        first, last = self.bounds[start], self.bounds[min(stop, len(self))]
        rows, sides = np.arange(first, last), (side.part(first, last) for side in self.attached)
        samples = arrow.take(self.samples, rows)
        used, numbers = np.unique(arrow.numbers(samples["shard"]), return_inverse=True)
        place = samples.schema.get_field_index("shard")
        return replace(
            self,
            shards=[self.shards[number] for number in used.tolist()],
            samples=samples.set_column(place, "shard", arrow.from_numbers(numbers)),
            joined={name: arrow.take(column, rows) for name, column in self.joined.items()},
            sizes=self.sizes[start:stop],
            attached=tuple(side for side in sides if len(side.rows)),
        )

    def cuts(self, nbytes: float, samples: float) -> Iterator[tuple[int, int]]:
        """The bounds of parts that hold about that many stored bytes, or that many samples.

        Bytes alone do not part the pieces of a sample, since each part would decode it again.
        """
        shares = np.maximum(self._stored_bytes(pieces_once=True) / nbytes, self.sizes / samples)
        before = np.floor(np.cumsum(shares) - shares + 1e-9)
        return pairwise([*np.flatnonzero(np.diff(before, prepend=-1)).tolist(), len(self)])


@dataclass(frozen=True)
class Attached:
    """Fields in other shards. `request` has a batch of one for each of the samples at `rows`."""

    storage: Storage
    rows: Ints
    request: ReadRequest

    def part(self, first: int, last: int) -> Attached:
        """What belongs to the samples from row `first` up to `last`."""
        start, stop = np.searchsorted(self.rows, [first, last]).tolist()
        return Attached(self.storage, self.rows[start:stop] - first, self.request.part(start, stop))

    def merge(self, fetched: list[Any], into: list[Any]) -> None:
        """Add the fetched fields to their samples, which keep their own key and URL."""
        for row, fields in zip(self.rows.tolist(), fetched, strict=True):
            if isinstance(fields, ShardError):
                into[row] = fields
            elif not isinstance(into[row], ShardError):
                into[row] = into[row] | fields | {"__url__": into[row]["__url__"]}
