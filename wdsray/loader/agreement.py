"""Checks that all ranks have made the same plan."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wdsray.errors import WdsrayError
from wdsray.loader.state import difference
from wdsray.plan.batch_with import DISAGREEMENT

if TYPE_CHECKING:
    from wdsray.loader.loader import Loader


def check(loader: Loader, rank: int, broadcast: Callable[[Any], Any]) -> None:
    """Compare with rank 0. Every rank must call this, as `broadcast` waits for all."""
    own = loader.state_dict()
    first = broadcast(own)
    if found := difference(own, first, f"rank {rank}", "rank 0"):
        if any("batch_with(" in step for step in own["steps"]) and own["steps"] == first["steps"]:
            raise WdsrayError(DISAGREEMENT.format(f"rank {rank} and rank 0 got different ones"))
        raise WdsrayError(
            f"The ranks disagree on the plan: {found}.\nFix: give every rank the same shards, "
            "steps and seeds; the loader deals the batches out itself"
        )


def torch_broadcast(rank: int, world_size: int) -> Callable[[Any], Any] | None:
    """A broadcast from rank 0, if this process is that rank of torch's process group."""
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized():
        return None
    if (group.get_rank(), group.get_world_size()) != (rank, world_size):
        return None

    def broadcast(value: Any) -> Any:
        box = [value]
        group.broadcast_object_list(box, src=0)
        return box[0]

    return broadcast
