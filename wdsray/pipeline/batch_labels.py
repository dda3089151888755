"""What the plan knows of a batch, beside its samples."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from wdsray.common.arrays import Ints, by_label
from wdsray.pipeline.batching import BatchByStep
from wdsray.pipeline.planner import Planner
from wdsray.plan.groups import group_names
from wdsray.plan.picks import ROW_BITS


@dataclass(frozen=True)
class BatchLabel:
    """The `group` of a batch from `batch_by`, and how many of its samples are `reused`."""

    group: Any = None
    reused: int = 0


def batch_labels(planner: Planner, epoch: int, numbers: Ints) -> list[BatchLabel]:
    """A label for each of these batches of an epoch."""
    steps = [branch.find(BatchByStep) for branch in planner.pipeline.branches()]
    labels = [BatchLabel()] * len(numbers)
    if not any(steps) or not len(numbers):
        return labels
    picks = planner.order.at(epoch, numbers)
    assert picks.sizes is not None
    starts = np.cumsum(picks.sizes) - picks.sizes
    reused = np.add.reduceat(picks.mark("reused"), starts).tolist()
    for leaf, chosen in by_label(picks.ids[starts] >> ROW_BITS):
        for grouping in (step.grouping for step in steps[leaf]):
            sizes = picks.sizes[chosen] if grouping.groups else np.ones_like(starts[chosen])
            ids = picks.batches(starts[chosen], sizes).ids
            names = group_names(planner.facts, grouping.columns, ids)
            bounds = pairwise([0, *np.cumsum(sizes).tolist()])
            for place, (start, stop) in zip(np.arange(len(starts))[chosen], bounds, strict=True):
                own = [name for name, _ in groupby(names[start:stop])]
                labels[place] = BatchLabel(own if grouping.groups else own[0], reused[place])
    return labels
