"""What can be added to the samples of a `read`: columns, fields of other shards, and pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wdsray.columns.indexed import IndexedSource


class ColumnProvider(ABC):
    """An addition as the user wrote it. It holds only its arguments, so it is picklable."""

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that it adds."""
        return ()

    @property
    def aliases(self) -> dict[str, str]:
        """Other names that it gives to columns, where those names are free."""
        return {}

    @abstractmethod
    def apply(self, source: IndexedSource) -> str:
        """Add to `source.rows`. Returns a text that changes whenever what it adds may."""
