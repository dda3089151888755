"""Answers a plan's questions from the indexed reads of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import IndexedSource
from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask, by_label, inverse
from wdsray.common.field_names import PLACE
from wdsray.errors import SampleError
from wdsray.plan.selection import ROW_BITS, ROW_MASK
from wdsray.workers import jobs as workers

if TYPE_CHECKING:
    import pandas as pd


class IndexedMetadata:
    """The `Metadata` of some leaves. With `threaded`, planning runs beside the caller's code."""

    def __init__(self, leaves: list[IndexedSource], threaded: bool) -> None:
        self.leaves, self._sandbox = leaves, workers.Sandbox() if threaded else None
        self._rejected: set[int] = set()

    def by_leaf(self, ids: Ints) -> Iterator[tuple[IndexedSource, Ints, Ints | slice]]:
        """Each leaf that has some of the ids, their rows there, and their places among `ids`."""
        if len(self.leaves) == 1:
            yield self.leaves[0], ids, slice(None)
            return
        for number, places in by_label(ids >> ROW_BITS):
            yield self.leaves[number], ids[places] & ROW_MASK, places

    def gather(self, ids: Ints, column_of: Callable[[IndexedSource, Ints], pa.Array]) -> pa.Array:
        """One array from what `column_of` gives for each leaf's rows, in the order of `ids`."""
        groups = list(self.by_leaf(ids))
        parts = [column_of(leaf, rows) for leaf, rows, _ in groups]
        if len(parts) == 1:
            return parts[0]
        joined = arrow.concat([arrow.decoded(part) for part in parts])
        return joined.take(inverse([places for _, _, places in groups])) if parts else joined

    def count(self, leaf: int) -> int:
        return len(self.leaves[leaf].catalog)

    def shard_counts(self, leaf: int) -> Ints | None:
        catalog = self.leaves[leaf].catalog
        return np.diff(catalog.starts) if catalog.counted else None

    def values(self, column: str, ids: Ints) -> pa.Array:
        return self.gather(ids, lambda leaf, rows: leaf.values(column, rows))

    def unreadable(self, column: str, ids: Ints) -> Mask:
        mask = np.zeros(len(ids), bool)
        for leaf, rows, places in self.by_leaf(ids):
            mask[places] = leaf.unreadable(column, rows)
        return mask

    def frame(self, columns: Sequence[str], ids: Ints) -> pd.DataFrame:
        import pandas as pd

        names = dict.fromkeys([*PLACE, *columns])
        return pd.DataFrame({name: arrow.to_series(self.values(name, ids)) for name in names})

    def reject(self, ids: Ints, column: str, problem: str, fix: str) -> None:
        new = np.array([i for i in np.unique(ids).tolist() if i not in self._rejected], np.int64)
        for leaf, rows, _ in self.by_leaf(new) if len(new) else ():
            places = zip(*(arrow.to_python(leaf.values(n, rows)) for n in PLACE[:2]), strict=True)
            leaf.leave_out([SampleError(problem, fix, url, key, column) for key, url in places])
        self._rejected.update(new.tolist())

    def isolated(self, function: Callable[[], Any]) -> Any:
        # Beside a training loop, the global generators are in use: dropout draws from them.
        return self._sandbox(function) if self._sandbox else function()
