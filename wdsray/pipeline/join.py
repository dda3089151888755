"""A table joined to samples by key."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.errors import WdsrayError, examples
from wdsray.storage.access import Storage
from wdsray.storage.urls import redact
from wdsray.tables.read import read_table
from wdsray.transforms.fields import PLACE

Duplicates = Literal["error", "drop", "keep"]


@dataclass(frozen=True, eq=False)
class Join:
    """The table travels with the pipeline, so that no other node has to find its file.

    Attributes:
        name: What messages call the table.
        keys: Its keys, each once.
        columns: Its other columns.
        digest: Of its values, for saved states.
    """

    name: str
    keys: pa.Array
    columns: dict[str, pa.Array]
    digest: str

    @property
    def row_column(self) -> str:
        """The name of a hidden column: each sample's row in the table."""
        return f"__row_{self.digest}__"

    def rows(self, keys: pa.Array) -> pa.Array:
        """The row of each key, or null."""
        return pc.index_in(keys, self.keys)


def load(
    source: Any,
    storage: Storage,
    on: str,
    columns: Sequence[str] | None,
    duplicates: Duplicates,
    **dialect: str | None,
) -> Join:
    name = "the table"
    if isinstance(source, str | os.PathLike):
        url = os.fspath(source)
        name = repr(redact(url))
        # A path on this machine is one, even where the shards have a `filesystem` of their own.
        source = (Storage() if os.path.exists(url) else storage).read_file(url)
        if source is None:
            raise WdsrayError(f"join(): {name} does not exist")
    table = _once_each(read_table(source, on=on, name=name.strip("'"), **dialect), on, duplicates)
    others = [column for column in table.column_names if column != on and column not in PLACE]
    if unknown := [column for column in columns or () if column not in others]:
        raise WdsrayError(
            f"join(): {name} lacks {examples(unknown)}; it has {examples(others, 20)}"
        )
    keys = table[on].cast(pa.large_string()).combine_chunks()
    arrays = {column: _plain(table[column]) for column in (others if columns is None else columns)}
    return Join(name, keys, arrays, _digest([keys, *arrays.values()]))


def _plain(column: pa.ChunkedArray) -> pa.Array:
    # In a column, large_binary would mean JSON text.
    kind = {pa.large_binary(): pa.binary(), pa.string(): pa.large_string()}.get(column.type)
    return (column.cast(kind) if kind else column).combine_chunks()


def _once_each(table: pa.Table, on: str, duplicates: Duplicates) -> pa.Table:
    codes = table[on].combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    if len(firsts) == len(table):
        return table
    if duplicates == "error":
        repeated = firsts[counts > 1]
        raise WdsrayError(
            f"join(): {len(repeated):,} keys stand in more than one row of the table, such as "
            f"{examples(table[on].take(repeated[:6]).to_pylist())}.\nFix: pass duplicates='keep' "
            "to use the first row of each, or duplicates='drop' to use none of them"
        )
    return table.take(firsts if duplicates == "keep" else firsts[counts == 1])


def _digest(arrays: Sequence[pa.Array]) -> str:
    """Of the values alone: Arrow's own bytes also depend on padding and slicing."""
    digest = hashlib.blake2b(digest_size=6)
    for array in arrays:
        if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            numbers = array.cast(pa.float64(), safe=False).fill_null(np.nan)
            digest.update(numbers.to_numpy().astype("<f8").tobytes())
        else:
            for start in range(0, len(array), 1 << 16):
                part = array[start : start + (1 << 16)].to_pylist()
                digest.update(json.dumps(part, default=str).encode())
    return digest.hexdigest()
