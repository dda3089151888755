"""Finds this process's rank, from torch.distributed or from the launcher's variables."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any, get_args

from wdsray.common import checks
from wdsray.plan.ranks import RankSpec, Tail

_USUAL_RANKS_ON_NODE = 8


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


def process_group() -> Any:
    """The module torch.distributed, if its process group is up."""
    group = sys.modules.get("torch.distributed")
    return group if group and group.is_available() and group.is_initialized() else None


def launched() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if group := process_group():
        return group.get_rank(), group.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def ranks_on_node() -> int:
    """How many ranks share this machine's cores. Lightning's own launcher does not say."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(launched()[1], _USUAL_RANKS_ON_NODE))
