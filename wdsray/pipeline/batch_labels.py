"""What the plan knows of a batch, beside its samples."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from wdsray.common.arrays import Ints, by_label
from wdsray.pipeline.planner import Planner
from wdsray.plan.batch_by import BatchByStep
from wdsray.plan.batch_by_shape import BatchByShapeStep
from wdsray.plan.groups import group_names
from wdsray.plan.selection import ROW_BITS


@dataclass(frozen=True)
class BatchLabel:
    """A batch's `group` or its bucket's shape, and how many of its samples are `reused`."""

    group: Any = None
    reused: int = 0


def batch_labels(planner: Planner, epoch: int, numbers: Ints) -> list[BatchLabel]:
    """A label for each of these batches of an epoch."""
    branches = planner.pipeline.branches()
    steps = [branch.find(BatchByStep) for branch in branches]
    bucketed = any(branch.find(BatchByShapeStep) for branch in branches)
    if not (any(steps) or bucketed) or not len(numbers):
        return [BatchLabel()] * len(numbers)
    selection = planner.order.at(epoch, numbers)
    assert selection.sizes is not None
    starts = np.cumsum(selection.sizes) - selection.sizes
    heights, widths = (selection.mark(side)[starts].tolist() for side in ("height", "width"))
    labels = [BatchLabel((h, w) if h else None) for h, w in zip(heights, widths, strict=True)]
    reused = np.add.reduceat(selection.mark("reused"), starts).tolist()
    for leaf, chosen in by_label(selection.ids[starts] >> ROW_BITS):
        for step in steps[leaf]:
            sizes = selection.sizes[chosen] if step.groups else np.ones_like(starts[chosen])
            ids = selection.batches(starts[chosen], sizes).ids
            names = group_names(planner.metadata, step.columns, ids)
            bounds = pairwise([0, *np.cumsum(sizes).tolist()])
            for place, (start, stop) in zip(np.arange(len(starts))[chosen], bounds, strict=True):
                own = [name for name, _ in groupby(names[start:stop])]
                labels[place] = BatchLabel(own if step.groups else own[0], reused[place])
    return labels
