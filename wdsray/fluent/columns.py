"""The methods of `Samples` that add columns, or choose samples by them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from wdsray import checks
from wdsray.errors import examples
from wdsray.fluent.chain import MISSING, Chain, Columns
from wdsray.pipeline import join
from wdsray.pipeline.filters import JoinStep, SplitStep, WhereStep
from wdsray.plan.groups import Missing
from wdsray.plan.subset import Share
from wdsray.transforms.steps import AddColumns


class ColumnMethods(Chain):
    def join(
        self,
        table: Any,
        on: str,
        *,
        columns: Columns | None = None,
        missing: Missing = "error",
        duplicates: join.Duplicates = "error",
        separator: str | None = None,
        decimal: str | None = None,
    ) -> Self:
        """Add a table's columns, as columns and as fields. The table is read now.

        Args:
            table: The path or URL of a CSV, TSV or Parquet file, or a pandas or Arrow table.
            on: Its column that holds the samples' keys.
            columns: The columns to add; by default, all the others.
            missing: For samples with no row: "error", "drop" them, or "keep" them with None.
            duplicates: For keys in several rows: "error", "drop" those rows, or "keep" the first.
            separator: A text file's separator, where it cannot be told.
            decimal: Its decimal mark, likewise.
        """
        checks.one_of("missing", missing, MISSING)
        checks.one_of("duplicates", duplicates, MISSING)
        wanted = None if columns is None else checks.names("columns", columns, empty=True)
        leaves = [branch.leaf for branch in self._pipeline.branches()]
        dialect = {"separator": separator, "decimal": decimal}
        loaded = join.load(table, leaves[0].shards.storage, on, wanted, duplicates, **dialect)
        earlier = {name for leaf in leaves for other in leaf.joins for name in other.columns}
        if twice := earlier & loaded.columns.keys():
            raise ValueError(f"join(): {examples(twice)} is joined already; choose with columns=")
        pipeline = self._pipeline.each_leaf(lambda leaf: replace(leaf, joins=(*leaf.joins, loaded)))
        added = AddColumns(tuple(loaded.columns))
        return type(self)(pipeline.with_content(lambda _: added).then(JoinStep(loaded, missing)))

    def where(self, column: str, test: Any) -> Self:
        """Keep samples by a column's value.

        `test` is a value, a collection of values, or a function from the column, as one NumPy
        array, to an array of booleans.
        """
        [column] = checks.names("column", [column])
        if not callable(test):
            many = isinstance(test, Collection) and not isinstance(test, str | bytes)
            items = list(test) if many else [test]
            test = frozenset(
                item.item() if isinstance(item, np.generic) else item for item in items
            )
        return self._then(WhereStep(column, test))

    def split(
        self, shares: Mapping[str, float], by: Columns | None = None, seed: int = 0
    ) -> dict[str, Self]:
        """Divide the samples by a stable hash of their keys, or of `by`, whose groups stay whole.

        Adding or moving shards moves no sample to another part. Shares are met on average.
        """
        shares, seed = checks.amounts("shares", shares), checks.whole("seed", seed, 0)
        columns = ("__key__",) if by is None else checks.names("by", by)
        edges = [0.0, *accumulate(shares.values())]
        if not edges[-1]:
            raise ValueError("split(): give at least one part a share above 0")
        # A part that is split again needs another hash, since it holds one range of the first.
        depth = max(len(b.find(SplitStep)) for b in self._pipeline.branches())
        parts = {}
        for name, (low, high) in zip(shares, pairwise(e / edges[-1] for e in edges), strict=True):
            parts[name] = self._then(SplitStep(Share(name, columns, low, high, seed, depth)))
        return parts
