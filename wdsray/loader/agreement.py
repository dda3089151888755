"""Checks that all ranks have made the same plan."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wdsray.errors import WdsrayError
from wdsray.plan.batch_with import DISAGREEMENT
from wdsray.resume.state import difference

if TYPE_CHECKING:
    from wdsray.loader.loader import Loader

_broadcasts = itertools.count()


def check(loader: Loader, rank: int, broadcast: Callable[[Any], Any]) -> None:
    """Compare with rank 0. Every rank must call this, in the same order of loaders."""
    own = {name: part for name, part in loader.state_dict().items() if name != "history"}
    first = broadcast(own)
    if found := difference(own, first, f"rank {rank}", "rank 0"):
        if any("batch_with(" in step for step in own["steps"]) and own["steps"] == first["steps"]:
            raise WdsrayError(DISAGREEMENT.format(f"rank {rank} and rank 0 got different ones"))
        raise WdsrayError(
            f"The ranks disagree on the plan: {found}.\nFix: give every rank the same shards, "
            "steps and seeds; the loader deals the batches out itself"
        )


def torch_broadcast(rank: int, world_size: int) -> Callable[[Any], Any] | None:
    """A broadcast from rank 0, if this process is that rank of torch's process group.

    It goes through the group's store. A collective would run on the current GPU under NCCL, which
    is GPU 0 for every rank that has not yet chosen one.
    """
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized():
        return None
    if (group.get_rank(), group.get_world_size()) != (rank, world_size):
        return None

    def broadcast(value: Any) -> Any:
        store, key = group.group.WORLD.get_group_store(), f"wdsray/plan/{next(_broadcasts)}"
        if rank == 0:
            store.set(key, json.dumps(value))
        return json.loads(store.get(key))

    return broadcast
