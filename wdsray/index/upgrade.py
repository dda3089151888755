"""Which files of version 1 still say what building them today would."""

from __future__ import annotations

import numpy as np

from wdsray.index.column_parts import ColumnPart
from wdsray.index.shard_index import ShardIndex
from wdsray.index.tar.keys import is_passed_over, may_hold_clutter

_CORRECTED_FACTS = ("channels",)


def index_holds(index: ShardIndex) -> bool:
    """Not if it has channels, whose labels it lacks; clutter; or problems, which may be padding."""
    if index.format > 1:
        return True
    if index.problems:
        return False
    import pyarrow.compute as pc  # Indexing workers are spared this import.

    members = index.rows["members"]
    if not len(members):
        return True
    fields, _, _, channels = members.flatten().flatten()
    if np.from_dlpack(channels).max() >= 0:
        return False
    keys = index.rows["key"].take(members.value_parent_indices())
    names = pc.binary_join_element_wise(keys, ".", fields, "\0", "")
    text = str(names.buffers()[2][: pc.sum(pc.binary_length(names)).as_py()], "utf-8")
    return not (may_hold_clutter(text) and any(map(is_passed_over, text[:-1].split("\0"))))


def column_holds(column: str, part: ColumnPart) -> bool:
    """Not if it refused files that may be read today, or has a fact that has been corrected."""
    facts = {alternative.strip().rpartition(".")[2] for alternative in column.split(";")}
    return part.format > 1 or not (part.errors or facts.intersection(_CORRECTED_FACTS))
