"""The samples of an earlier plan, of which some may be gone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray.common.arrays import Ints, Mask, by_label
from wdsray.plan.selection import ROW_BITS, ROW_MASK
from wdsray.resume.outline import CannotAdapt, Outline
from wdsray.resume.survey import Supply, Survey

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class _PastRead:
    """Finds the samples of an earlier read among today's."""

    def __init__(self, name: str, read: Outline, supply: Supply | None) -> None:
        self._name, self._supply, shards = name, supply, read.shards
        self.starts = np.cumsum([0, *(shard.kept for shard in shards)])
        places, rows = (supply.first_places, supply.row_spans) if supply else ({}, {})
        self._first_places = np.array([places.get(shard, -1) for shard in shards], np.int64)
        self.whole = bool((self._first_places >= 0).all())
        spans = [rows.get(shard, range(0)) for shard in shards]
        self._moves = np.cumsum([read.first_row, *map(len, spans)])[:-1] - [
            span.start for span in spans
        ]

    def _shard_of(self, places: Ints) -> Ints:
        return np.searchsorted(self.starts, places, side="right") - 1

    def ids_now(self, places: Ints) -> Ints:
        shards = self._shard_of(places)
        if self._supply is None or (self._first_places[shards] < 0).any():
            raise CannotAdapt(
                f"the earlier batches were made by looking at a column, and source {self._name!r} "
                "has since lost samples whose values are needed to make them again",
                "keep those shards and filters for now. To end a source, give it the weight 0",
            )
        return self._supply.order.at(
            0, places - self.starts[shards] + self._first_places[shards]
        ).ids

    def rows_then(self, places: Ints) -> Ints:
        """The rows that the samples had. Only a read that is `whole` can tell."""
        return (self.ids_now(places) & ROW_MASK) + self._moves[self._shard_of(places)]


class PastMetadata:
    """The `Metadata` of an outline. Its ids number only the samples that the filters kept.

    Most steps ask only how many samples there are, and so can be replayed without the shards.
    """

    def __init__(self, outline: Outline, survey: Survey) -> None:
        self._metadata = survey.metadata
        self._reads = [
            _PastRead(name, read, survey.supply_for(name, read.shards))
            for name, read in outline.reads().items()
        ]
        self.whole = all(read.whole for read in self._reads)

    def _each(self, ids: Ints, find: Callable[[_PastRead, Ints], Ints]) -> Ints:
        found = np.empty_like(ids)
        for leaf, where in by_label(ids >> ROW_BITS):
            found[where] = find(self._reads[leaf], ids[where] & ROW_MASK)
        return found

    def ids_then(self, ids: Ints) -> Ints:
        """The ids that the samples had in the pipeline that is outlined."""
        return ids & ~ROW_MASK | self._each(ids, _PastRead.rows_then)

    def count(self, leaf: int) -> int:
        return int(self._reads[leaf].starts[-1])

    def values(self, column: str, ids: Ints) -> pa.Array:
        return self._metadata.values(column, self._each(ids, _PastRead.ids_now))

    def unreadable(self, column: str, ids: Ints) -> Mask:
        return self._metadata.unreadable(column, self._each(ids, _PastRead.ids_now))

    def frame(self, columns: Sequence[str], ids: Ints) -> pd.DataFrame:
        return self._metadata.frame(columns, self._each(ids, _PastRead.ids_now))

    def reject(self, ids: Ints, column: str, problem: str, fix: str) -> None:
        """They were reported when the run met them."""

    def isolated(self, function: Callable[[], Any]) -> Any:
        return self._metadata.isolated(function)
