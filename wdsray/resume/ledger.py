"""What each sample of a read still owes to the pass in progress."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from wdsray.common.arrays import Ints
from wdsray.resume.outline import CannotAdapt, ShardOutline


@dataclass(frozen=True)
class Owed:
    """What some samples owe.

    Attributes:
        counts: The deliveries, by place.
        cuts: For the places of samples that a packed batch has cut, the items that it gave.
    """

    counts: Ints
    cuts: dict[int, int] = field(default_factory=dict)

    @property
    def untouched(self) -> bool:
        return not self.cuts and bool((self.counts == 1).all())

    def part(self, start: int, stop: int) -> Owed:
        cuts = {place - start: n for place, n in self.cuts.items() if start <= place < stop}
        return Owed(self.counts[start:stop], cuts)


@dataclass(frozen=True)
class Ledger:
    """It is kept by shard, so that shards can come, go and come back.

    Attributes:
        shards: By digest, a shard and what its samples owe.
        through: Whether the pass is through. New shards then wait for the next.
    """

    shards: Mapping[str, tuple[ShardOutline, Owed]]
    through: bool = False

    @property
    def untouched(self) -> bool:
        """Whether all of the pass is still to come."""
        return not self.through and all(owed.untouched for _, owed in self.shards.values())

    def knows_any(self, shards: list[ShardOutline]) -> bool:
        known = {shard for shard, _ in self.shards.values() if shard.kept}
        return not known.isdisjoint(shards)

    def owed(self, name: str, shards: list[ShardOutline]) -> Owed:
        """What the samples of these shards owe."""
        starts = _starts(shards)
        whole = Owed(np.full(starts[-1], not self.through, np.int32))
        for shard, start in zip(shards, starts, strict=False) if not self.through else ():
            known, owed = self.shards.get(shard.digest, (None, None))
            if owed is None or owed.untouched:
                continue
            if known != shard:
                raise CannotAdapt(
                    f"source {name!r} is in the middle of a pass, and now takes other samples "
                    "from a shard that it had before",
                    "leave its filters and tables as they were until the pass is through",
                )
            whole.counts[start : start + shard.kept] = owed.counts
            whole.cuts.update({start + place: n for place, n in owed.cuts.items()})
        return whole

    def updated(self, shards: list[ShardOutline], owed: Owed) -> Ledger:
        """With new entries for these shards."""
        starts = zip(shards, _starts(shards), strict=False)
        entries = {s.digest: (s, owed.part(start, start + s.kept)) for s, start in starts}
        through = not owed.counts.any() if len(owed.counts) else self.through
        return Ledger({**self.shards, **entries}, through)


def _starts(shards: list[ShardOutline]) -> list[int]:
    return list(accumulate((shard.kept for shard in shards), initial=0))


BLANK = Ledger({})
