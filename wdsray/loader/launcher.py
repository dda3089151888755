"""A loader's rank: what its arguments say, and for the rest what the launcher does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, get_args

from wdsray.common import checks
from wdsray.plan.ranks import RankSpec, Tail
from wdsray.workers.world import launched


@dataclass(frozen=True)
class Ranks:
    """The arguments of `loader`. What they leave out is looked up at each use.

    Lightning starts its ranks inside `fit`, long after the loaders were made.
    """

    rank: int | None
    world_size: int | None
    tail: Tail

    @classmethod
    def checked(cls, rank: Any, world_size: Any, tail: Any) -> Ranks:
        ranks = cls(
            None if rank is None else checks.whole("rank", rank, 0),
            checks.whole_or_none("world_size", world_size),
            checks.one_of("tail", tail, get_args(Tail)),
        )
        ranks.now()
        return ranks

    def now(self) -> RankSpec:
        own, all_ranks = launched()
        world_size = self.world_size or all_ranks
        if self.rank is None and 1 < world_size != all_ranks > 1:
            raise ValueError(
                f"world_size={world_size}, but {all_ranks} ranks were launched: give rank= too"
            )
        rank = own % world_size if self.rank is None else self.rank
        if rank >= world_size:
            raise ValueError(f"rank={rank}: give one below world_size={world_size}")
        return RankSpec(rank, world_size, self.tail)
