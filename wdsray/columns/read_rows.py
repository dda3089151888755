"""The rows of one `read` and their columns, before and after samples are cut into pieces.

A read numbers its stored samples from 0. A step that cuts them into pieces gives the pieces the
numbers after those. So steps before the cut see samples, and steps after it see pieces.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.common.arrays import Ints, Mask, ranges
from wdsray.errors import DataError, WdsrayError
from wdsray.index.catalog import Catalog
from wdsray.index.column_parts import readings
from wdsray.plan.subset import piece_columns
from wdsray.storage.access import Storage

PARENT = "__parent__"  # The key of the stored sample, also for pieces of pieces.


@dataclass(frozen=True)
class Column:
    """Functions of some rows, as `Catalog` has them."""

    values: Callable[[Ints], pa.Array]
    unreadable: Callable[[Ints], Mask] = lambda rows: np.zeros(len(rows), bool)
    new_errors: Callable[[Ints], list[DataError]] = lambda rows: []

    @classmethod
    def of(cls, catalog: Catalog, name: str) -> Column:
        methods = catalog.values, catalog.unreadable, catalog.new_errors
        return cls(*(partial(method, name) for method in methods))  # type: ignore[arg-type]

    def through(self, places: Ints) -> Column:
        """The column whose row i is row `places[i]` of this one, or null where that is -1."""

        def present(rows: Ints) -> Ints:
            found = places[rows]
            return found[found >= 0]

        def values(rows: Ints) -> pa.Array:
            if len(found := self.values(present(rows))) == len(rows):
                return found
            absent = places[rows] < 0
            return found.take(pa.array(np.cumsum(~absent) - 1, mask=absent))

        def unreadable(rows: Ints) -> Mask:
            mask = places[rows] >= 0
            mask[mask] = self.unreadable(present(rows))
            return mask

        return Column(values, unreadable, lambda rows: self.new_errors(present(rows)))


@dataclass(frozen=True)
class Side:
    """Attached shards. `places` has each row's row in their catalog, or -1."""

    catalog: Catalog
    storage: Storage
    fields: tuple[str, ...]
    places: Ints


class Rows:
    """The stored samples, or the pieces that one step makes of them. Methods count rows from 0.

    Attributes:
        first: The number of its first row among all the rows of the leaf.
        columns: Those that were added to these rows.
        sides: The shards that are attached to them, or to the samples that they are pieces of.
        hidden: Columns that the reader needs, though they are no fields.
        by_position: The table whose order of rows is a part of their keys, if there is one.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.first, self._catalog = 0, catalog
        self.columns: dict[str, Column] = {}
        self.sides: list[Side] = []
        self.hidden: list[str] = []
        self.by_position: str | None = None

    def __len__(self) -> int:
        return len(self._catalog)

    def has(self, name: str) -> bool:
        """Whether the column has been added by now."""
        return name in self.columns

    def column(self, name: str) -> Column:
        if name in self.columns:
            return self.columns[name]
        for side in self.sides:
            if readings(name, side.fields):
                return Column.of(side.catalog, name).through(side.places)
        return self._inherited(name)

    def _inherited(self, name: str) -> Column:
        return Column.of(self._catalog, name)

    def whole(self, name: str) -> pa.Array:
        return self.column(name).values(np.arange(len(self)))

    def require_stable_keys(self, method: str, other: str) -> None:
        """Raise if a key could have meant another piece when `other` was made."""
        if self.by_position:
            raise WdsrayError(
                f"{method}(): the keys in {other} end in #0, #1 and so on, which are only "
                f"positions in {self.by_position}. If that loses or moves a row, they mean other "
                "pieces.\nFix: name a column that tells a sample's rows apart, as in join(..., "
                "duplicates='expand', id='cell_id'), and make them again. To keep the old keys, "
                "store each row's position as that column"
            )

    def stored(self, rows: Ints) -> Ints:
        """The rows of the catalog that hold these."""
        return rows

    def shard_starts(self) -> Ints:
        """The first row of each shard, and then the number of rows."""
        return self._catalog.starts


class PieceRows(Rows):
    """`counts[i]` rows for row i of `parent`, which gains the columns that lead `Expand` here.

    Attributes:
        owners: For each piece, its row in `parent`.
        numbers: Its place among that row's pieces.
        labels: What follows the "#" in some pieces' keys. By default, their numbers.
        cut_by: The step whose size and overlap decide what those numbers mean, if any.
    """

    def __init__(self, parent: Rows, counts: Ints, name: str) -> None:
        super().__init__(parent._catalog)
        self.parent, self.first = parent, parent.first + len(parent)
        self.owners = np.repeat(np.arange(len(parent)), counts)
        self.numbers = ranges(np.zeros_like(counts), counts)
        self.sides = [replace(side, places=side.places[self.owners]) for side in parent.sides]
        self.hidden, self.by_position = list(parent.hidden), parent.by_position
        self.labels: Callable[[Ints], pa.Array] = lambda rows: pa.array(self.numbers[rows])
        self.cut_by: str | None = None
        self._starts = np.append(0, np.cumsum(counts))
        first, count = piece_columns(name)
        parent.columns[first] = Column(lambda rows: pa.array(self.first + self._starts[rows]))
        parent.columns[count] = Column(lambda rows: pa.array(counts[rows]))
        self.columns["__key__"] = Column(self._keys)

    def __len__(self) -> int:
        return len(self.owners)

    def has(self, name: str) -> bool:
        return name in self.columns or self.parent.has(name)

    def _keys(self, rows: Ints) -> pa.Array:
        keys = self._inherited("__key__").values(rows).cast(pa.large_string())
        labels, mark = self.labels(rows).cast(keys.type), pa.scalar("#", keys.type)
        return pc.binary_join_element_wise(keys, labels, mark, null_handling="skip")

    def _inherited(self, name: str) -> Column:
        return self.parent.column(name).through(self.owners)

    def stored(self, rows: Ints) -> Ints:
        return self.parent.stored(self.owners[rows])

    def shard_starts(self) -> Ints:
        return self._starts[self.parent.shard_starts()]
