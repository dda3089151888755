"""Checks that all ranks have made the same plan."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from wdsray.errors import WdsrayError
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.batch_with import DISAGREEMENT, BatchWithStep
from wdsray.plan.ranks import RankSpec
from wdsray.resume.state import difference
from wdsray.workers.world import group_store, launched

_broadcasts = itertools.count()


def may_differ(pipeline: Pipeline) -> bool:
    """Equal pipelines can plan differently through a sampler, or a shard that one rank skips."""
    return any(
        branch.leaf.policy.on_error != "raise" or branch.find(BatchWithStep)
        for branch in pipeline.branches()
    )


def check(state: Mapping[str, Any], rank: int, broadcast: Callable[[Any], Any]) -> None:
    """Compare a state with rank 0's. Every rank must call this, in the same order of loaders."""
    own = {name: part for name, part in state.items() if name != "history"}
    first = broadcast(own)
    if found := difference(own, first, f"rank {rank}", "rank 0"):
        if any("batch_with(" in step for step in own["steps"]) and own["steps"] == first["steps"]:
            raise WdsrayError(DISAGREEMENT.format(f"rank {rank} and rank 0 got different ones"))
        raise WdsrayError(
            f"The ranks disagree on the plan: {found}.\nFix: give every rank the same shards, "
            "steps and seeds; the loader deals the batches out itself"
        )


def torch_broadcast(rank_spec: RankSpec) -> Callable[[Any], Any] | None:
    """A broadcast from rank 0, if this process is that rank of torch's process group.

    It goes through the group's store. A collective would run on the current GPU under NCCL, which
    is GPU 0 for every rank that has not yet chosen one.
    """
    rank, world_size = place = rank_spec.rank, rank_spec.world_size
    if world_size == 1 or not (store := group_store()) or launched() != place:
        return None

    def broadcast(value: Any) -> Any:
        key = f"wdsray/plan/{next(_broadcasts)}"
        if rank == 0:
            store.set(key, json.dumps(value))
        return json.loads(store.get(key))

    return broadcast
