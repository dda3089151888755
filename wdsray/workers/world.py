"""Finds this process's rank, from torch.distributed or from the launcher's variables."""

from __future__ import annotations

import os
import sys
from typing import Any

_USUAL_RANKS_ON_NODE = 8


def process_group() -> Any:
    """The module torch.distributed, if its process group is up."""
    group = sys.modules.get("torch.distributed")
    return group if group and group.is_available() and group.is_initialized() else None


def group_store() -> Any:
    """The store of torch's process group, if that is up. Torch 2.8 has no public way to it."""
    return (group := process_group()) and group.distributed_c10d._get_default_store()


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
