"""What can be added to the samples of a `read`: columns, fields of other shards, and pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

    from wdsray.pipeline.rows import Rows
    from wdsray.plan.picks import Ints

# Gives a column's values at some rows.
Column = Callable[["Ints"], "pa.Array"]


class Addition(ABC):
    """An addition as the user wrote it. It holds only its arguments, so it is picklable."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns that it adds."""

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that it is made from."""
        return ()

    @abstractmethod
    def apply(self, rows: Rows) -> Rows:
        """The rows with this addition."""


Columns = Mapping[str, Column]
