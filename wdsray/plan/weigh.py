"""`weigh_by`: what an item of a source counts for, in tokens, seconds or the like."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wdsray.common.arrow import decoded, to_floats, to_python
from wdsray.errors import WdsrayError, examples
from wdsray.plan.groups import complain
from wdsray.plan.order import Order
from wdsray.plan.step import PlanStep

_MOST_SAMPLES, _MOST_BATCHES = 1 << 20, 1 << 12
_PASSES_OF_ENDLESS = 64


@dataclass(frozen=True)
class WeighStep(PlanStep):
    """Ends each source of a mix with `weigh_by`, so that the column is extracted for it."""

    column: str

    method = "weigh_by"
    keeps_all = adapts_midway = True
    changes_order = False

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return parent


def mean_size(source: Order, column: str, name: str) -> float:
    """The mean of a column for each item of a pass; of a long pass, for its first items.

    It looks at the second pass, which is shuffled even where the first is in stored order.
    """
    most = _MOST_BATCHES if source.traits.batched else _MOST_SAMPLES
    if source.traits.endless:
        most = min(most, _PASSES_OF_ENDLESS * source.pass_size())
    if not (count := min(source.length(1, most), most)):
        return 1.0
    selection, metadata = source.at(1, np.arange(count)), source.metadata
    ids = selection.ids[selection.counted]
    values = decoded(metadata.values(column, ids))
    if (sizes := to_floats(values)) is None:
        raise WdsrayError(
            f"mix(weigh_by={column!r}) needs numbers, but source {name!r} holds "
            f"{examples(to_python(values[:6]))}. Name a column such as 'wav.duration'"
        )
    known = np.isfinite(sizes) & (sizes >= 0)
    if (lacking := ~known & ~metadata.unreadable(column, ids)).any():
        problem = f"of source {name!r} have no {column!r} from 0 up to weigh by"
        raise complain(metadata, ids, lacking, problem, "leave them out with where()")
    if not (total := math.fsum(sizes[known].tolist())):
        raise WdsrayError(
            f"mix(weigh_by={column!r}): it is 0 throughout source {name!r}, which so can never "
            "have its share. Give that source the weight 0"
        )
    return total / count
