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
from wdsray.reader.steps import Filtered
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
        members = self.samples["members"]
        before = np.append(0, np.cumsum(arrow.numbers(members.values.field("size"))))
        nbytes = np.diff(before[arrow.numbers(members.offsets)[self.bounds]])
        for side in self.attached:
            np.add.at(
                nbytes, np.searchsorted(self.bounds, side.rows, "right") - 1, side.request.nbytes
            )
        return nbytes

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
        """The bounds of parts that hold about that many stored bytes, or that many samples."""
        shares = np.maximum(self.nbytes / nbytes, self.sizes / samples)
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
        return replace(
            self, rows=self.rows[start:stop] - first, request=self.request.part(start, stop)
        )

    def merge(self, fetched: list[Any], into: list[Any]) -> None:
        """Add the fetched fields to their samples, which keep their own key and URL."""
        for row, fields in zip(self.rows.tolist(), fetched, strict=True):
            if isinstance(fields, ShardError):
                into[row] = fields
            elif not isinstance(into[row], ShardError):
                into[row] = into[row] | fields | {"__url__": into[row]["__url__"]}


class _Reported(ShardError, Filtered):
    """Drops a sample without an error, since its shard's problems have been reported."""


class Lost(Attached):
    """The samples that a count has promised, but that are withheld or hidden by damage."""

    @classmethod
    def among(cls, request: ReadRequest) -> list[Lost]:
        """One for the request's samples that have no members, if there are any."""
        rows = np.flatnonzero(np.diff(arrow.numbers(request.samples["members"].offsets)) == 0)
        if not len(rows):
            return []
        samples = arrow.take(request.samples, rows)
        return [cls(Storage(), rows, ReadRequest(request.shards, samples, {}, np.ones_like(rows)))]

    def merge(self, fetched: list[Any], into: list[Any]) -> None:
        for row in self.rows.tolist():
            into[row] = _Reported("is withheld, or hidden by damage")
