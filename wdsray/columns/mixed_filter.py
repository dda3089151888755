"""After a mix, the filters that compare samples: `unique`, and `where` with a function.

A filter goes into each source, so that shares count only the samples that it keeps. But these must
see all sources at once, so their answer is made first, as a hidden column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.columns.read_rows import Column
from wdsray.common.arrays import Ints, Mask
from wdsray.plan.order import Metadata, Order
from wdsray.plan.selection import ROW_BITS, ROW_MASK
from wdsray.plan.step import FilterStep, PlanStep, Record
from wdsray.plan.subset import Filters, Subset, kept_by
from wdsray.plan.unique import UniqueStep
from wdsray.plan.where import WhereStep


@dataclass(frozen=True)
class MixedFilterStep(FilterStep):
    """Stands for `step` in each source, and keeps the samples whose column `answer` is true."""

    step: WhereStep | UniqueStep
    answer: str

    def __post_init__(self) -> None:
        vars(self)["method"] = self.step.method

    def record(self) -> Record:
        return self.step.record()

    @property
    def text(self) -> str:
        return self.step.text

    @property
    def reads(self) -> tuple[str, ...]:
        return self.step.reads

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self._keep)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        return metadata.values(self.answer, ids).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Answers(ColumnProvider):
    """Gives the reads of a mix the hidden column of a step.

    Attributes:
        filters: For each read of the mix, the steps that decide which samples are compared. Only
            the first read's provider has them, since it serves them all.
    """

    step: MixedFilterStep
    filters: tuple[Filters, ...]

    def compare(self, sources: Sequence[IndexedSource]) -> None:
        sources = sources[: len(self.filters)]
        metadata, levels = IndexedMetadata(list(sources), threaded=False), [s.rows for s in sources]

        @cache
        def masks() -> list[Mask]:
            ids, found = self.chosen(metadata), [np.zeros(len(rows), bool) for rows in levels]
            for number, (mask, rows) in enumerate(zip(found, levels, strict=True)):
                start, stop = ids.searchsorted([number << ROW_BITS, number + 1 << ROW_BITS])
                mask[(ids[start:stop] & ROW_MASK) - rows.first] = True
            return found

        def answers(number: int, rows: Ints) -> pa.Array:
            return pa.array(masks()[number][rows])

        for number, rows in enumerate(levels):
            rows.columns[self.step.answer] = Column(partial(answers, number))

    def apply(self, source: IndexedSource) -> str:
        return ""

    def chosen(self, metadata: Metadata, first_leaf: int = 0) -> Ints:
        """The ids that the step keeps, in rising order."""
        ids = kept_by(self.filters, metadata, first_leaf)
        return ids[self.step.step.keep(metadata, ids)] if len(ids) else ids
