"""What remains of each read's pass in progress, and which of today's reads continues it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np

from wdsray.plan.order import CannotAdapt
from wdsray.plan.remainder import Remaining
from wdsray.resume.outline import ShardOutline

T = TypeVar("T")


@dataclass(frozen=True)
class PassState:
    """One read's pass. It is kept by shard, so that shards can come, go and come back.

    Attributes:
        shards: By digest, a shard and what remains of it.
        finished: Whether the pass is through. New shards then wait for the next.
    """

    shards: Mapping[str, tuple[ShardOutline, Remaining]]
    finished: bool = False

    @property
    def untouched(self) -> bool:
        """Whether all of the pass is still to come."""
        return not self.finished and all(part.untouched for _, part in self.shards.values())

    def knows_any(self, shards: list[ShardOutline]) -> bool:
        known = {shard for shard, _ in self.shards.values() if shard.kept}
        return not known.isdisjoint(shards)

    def remaining(self, name: str, shards: list[ShardOutline]) -> Remaining:
        """What remains of these shards. All of a new one does, unless the pass is finished."""
        kinds = {shard.counted for shard in (*shards[:1], *(s for s, _ in self.shards.values()))}
        if len(kinds) > 1 and not (self.finished or self.untouched):
            raise CannotAdapt(
                f"source {name!r} is in the middle of a pass, and its shards cannot be matched: "
                "one run knows them by counts=, and the other by their index",
                "until the pass is through, leave counts= and the steps that need an index alone",
            )
        starts = _starts(shards)
        whole = Remaining(np.full(starts[-1], not self.finished, np.int32))
        for shard, start in zip(shards, starts, strict=False) if not self.finished else ():
            known, part = self.shards.get(shard.digest, (None, None))
            if part is None or part.untouched:
                continue
            if known != shard:
                raise CannotAdapt(
                    f"source {name!r} is in the middle of a pass, and now takes other samples "
                    "from a shard that it had before",
                    "leave its filters and tables as they were until the pass is through",
                )
            whole.counts[start : start + shard.kept] = part.counts
            whole.cuts.update({start + place: n for place, n in part.cuts.items()})
        return whole

    def updated(self, shards: list[ShardOutline], remaining: Remaining) -> PassState:
        """With new entries for these shards."""
        starts = zip(shards, _starts(shards), strict=False)
        entries = {s.digest: (s, remaining.part(start, start + s.kept)) for s, start in starts}
        finished = not remaining.counts.any() if len(remaining.counts) else self.finished
        return PassState({**self.shards, **entries}, finished)


def _starts(shards: list[ShardOutline]) -> list[int]:
    return list(accumulate((shard.kept for shard in shards), initial=0))


NOT_BEGUN = PassState({})
PassStates = Mapping[str, PassState]


def renamings(
    known: Collection[str], states: PassStates, reads: Mapping[str, list[ShardOutline]]
) -> dict[str, str]:
    """Match each of today's reads to a `known` one, and return the old names of those renamed.

    Reads are matched by their shards first, and then by name. If a read has gone and another has
    taken its name, it gets a spare name, in case it comes back.
    """

    def shares_shards(name: str, old: str) -> bool:
        return states.get(old, NOT_BEGUN).knows_any(reads[name])

    was = {name: name for name in reads if shares_shards(name, name)}
    free = [old for old in known if old not in was]
    for name in (name for name in reads if name not in was):
        if alike := [old for old in free if shares_shards(name, old)]:
            was[name] = alike[0]
    for depth in (0, -1):  # The same name; or the same in another mix.
        for name in (name for name in reads if name not in was):
            free = [old for old in free if old not in was.values()]
            if alike := [old for old in free if old.split("/")[depth:] == name.split("/")[depth:]]:
                was[name] = alike[0]
    for old in (old for old in known if old in reads and old not in was.values()):
        spare = f"{old}'"
        while spare in known or spare in reads or spare in was:
            spare += "'"
        was[spare] = old
    return {name: old for name, old in was.items() if name != old}


def renamed(entries: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """The entries under their new names."""
    kept = {n: entry for n, entry in entries.items() if n not in names and n not in names.values()}
    return kept | {name: entries[old] for name, old in names.items() if old in entries}
