"""`where` with a function, after a mix.

The filter goes into each source, so that shares count only the samples that it keeps. But the
function must see all sources at once, so its answer is made first, as a hidden column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.columns.read_rows import Column
from wdsray.common.arrays import Ints, Mask
from wdsray.plan.order import Metadata, Order, Stored
from wdsray.plan.selection import ROW_BITS
from wdsray.plan.step import PlanStep
from wdsray.plan.subset import Subset
from wdsray.plan.where import Satisfies, WhereStep


@dataclass(frozen=True)
class MixedWhereStep(WhereStep):
    """Keeps the samples for which the hidden column `answer` is true."""

    answer: str = field(compare=False)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self._keep)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        return metadata.values(self.answer, ids).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Answers(ColumnProvider):
    """Gives the reads of a mix the hidden column of a step.

    Attributes:
        filters: For each read of the mix, the steps that decide which samples the function sees.
            Only the first read's provider has them, since it serves them all.
    """

    step: MixedWhereStep
    filters: tuple[tuple[PlanStep, ...], ...]

    def compare(self, sources: Sequence[IndexedSource]) -> None:
        sources = sources[: len(self.filters)]
        chosen = cache(partial(self._chosen, IndexedMetadata(list(sources), threaded=False)))

        def answers(first: int, count: int, rows: Ints) -> pa.Array:
            start, stop = chosen().searchsorted([first, first + count])
            return pa.array(np.isin(first + rows, chosen()[start:stop]))

        for number, source in enumerate(sources):
            first, count = (number << ROW_BITS) + source.rows.first, len(source.rows)
            source.rows.columns[self.step.answer] = Column(partial(answers, first, count))

    def apply(self, source: IndexedSource) -> str:
        return ""

    def _chosen(self, metadata: Metadata) -> Ints:
        """The ids that the function keeps, in rising order."""
        parts = []
        for number, steps in enumerate(self.filters):
            order: Order = Stored(metadata, number, 0)
            for step in steps:
                order = step.order(order, ())
            parts.append(order.whole(0).ids)
        ids, test = np.concatenate(parts), self.step.test
        assert callable(test)
        return ids[Satisfies(self.step.columns, test)(metadata, ids)] if len(ids) else ids
