"""Read the table that `join` adds to samples: CSV, TSV, Parquet, a frame or an Arrow table."""

from __future__ import annotations

import gzip
import warnings
import zlib
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wdsray.errors import WdsrayError, examples
from wdsray.tables.cells import type_columns
from wdsray.tables.delimited import Delimited, find_column


def read_table(
    source: bytes | pd.DataFrame | pa.Table,
    *,
    on: str,
    name: str,
    separator: str | None = None,
    decimal: str | None = None,
) -> pa.Table:
    """A table whose column `on` holds keys as text, with no nulls. Duplicate keys are left in.

    Cells of a text file are typed only where nothing is lost; other sources keep their types.
    Rows with values but no key are left out with a warning.

    Args:
        source: The bytes of a file, which may be gzipped, or a table in memory.
        name: What messages call the table.
        separator: The character between a text file's cells, if it should not be detected.
        decimal: "." or ",", for a text file whose numbers could be read either way.

    Raises:
        WdsrayError: The table is malformed or ambiguous. The message says where, and the fix.
    """
    if separator is not None and not (len(separator) == 1 and separator not in '"\r\n'):
        raise ValueError(f"separator={separator!r}: give one character, such as ';' or '\\t'")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r}: give '.' or ','")
    if isinstance(source, bytes):
        data = _gunzip(source, name) if source.startswith(b"\x1f\x8b") else source
        if not (data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:64])):
            file = Delimited(data, on=on, name=name, separator=separator)
            return type_columns(_keyed(file.cells(), on, name), on, file, decimal)
        source = _parquet(data, name)
    elif isinstance(source, pd.DataFrame):
        source = _from_frame(source, on, name)
    elif not isinstance(source, pa.Table):
        raise TypeError(f"table {name!r} is a {type(source).__name__}: give a file or a DataFrame")
    columns = [_plain(column) for column in source.columns]
    return _keyed(pa.table(columns, names=source.column_names), on, name)


def _gunzip(data: bytes, name: str) -> bytes:
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise WdsrayError(
            f"table {name!r} is a damaged gzip file ({error}); copy it again"
        ) from None


def _parquet(data: bytes, name: str) -> pa.Table:
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        problem = f"table {name!r} is a damaged Parquet file ({str(error)!r}); copy it again"
        raise WdsrayError(problem) from None
    # pandas stores an unnamed index as a column, and a named range only as a description.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, str):
            if index.startswith("__index_level_") and index in table.column_names:
                table = table.drop_columns(index)
        elif index["name"] is not None and index["name"] not in table.column_names:
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == len(table):
                table = table.add_column(0, str(index["name"]), pa.array(values, pa.int64()))
    return table


def _from_frame(frame: pd.DataFrame, on: str, name: str) -> pa.Table:
    levels = [
        (label, frame.index.get_level_values(level))
        for level, label in enumerate(frame.index.names)
        if label is not None and label not in frame.columns
    ]
    labels, columns = [], []
    for label, values in [*levels, *frame.items()]:
        if label == on and values.dtype == object:
            values = values.map(lambda key: str(key) if pd.api.types.is_integer(key) else key)
        try:
            columns.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            kinds = examples(dict.fromkeys(type(value).__name__ for value in values))
            raise WdsrayError(
                f"table {name!r}: column {label!r} holds {kinds}, which fit no one type; "
                "convert it, for example with .astype(str), or drop it"
            ) from None
        labels.append(str(label))
    return pa.table(columns, names=labels)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    is_text = column.type in (pa.large_string(), pa.string_view())
    return column.cast(pa.string()) if is_text else column


def _keyed(table: pa.Table, on: str, name: str) -> pa.Table:
    """The table with its key column named `on`, as text, and without rows that have no key."""
    labels = table.column_names
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise WdsrayError(f"table {name!r} has two columns named {examples(repeated)}; rename one")
    at = find_column(labels, on)
    if at is None:
        raise WdsrayError(
            f"table {name!r} has no column {on!r}; it has {examples(labels, 20)}. "
            "Pass on= the column that holds the keys"
        )
    keys = table.column(at)
    try:
        # A gap turns a frame's integers into floats, which are exact only up to a point.
        if pa.types.is_floating(keys.type):
            exact = 2 ** {16: 11, 32: 24, 64: 53}[keys.type.bit_width]
            if (pc.max(pc.abs(keys.cast(pa.float64()))).as_py() or 0) < exact:
                keys = keys.cast(pa.int64())
        kinds = (pa.string(), pa.binary(), pa.large_binary(), pa.null())
        if not (pa.types.is_integer(keys.type) or keys.type in kinds):
            raise TypeError
        table = table.set_column(at, on, keys.cast(pa.string()))
    except (pa.ArrowException, TypeError):
        raise WdsrayError(
            f"table {name!r}: column {on!r} holds {keys.type} values, which do not show how the "
            f"keys are spelled; load it as text, for example with dtype={{{on!r}: str}}"
        ) from None
    if keys.null_count:
        first = table.filter(keys.is_null()).slice(0, 1).to_pylist()[0]
        warnings.warn(
            f"table {name!r}: left out {keys.null_count:,} row(s) with nothing in column {on!r}, "
            f"the first holding {examples(value for value in first.values() if value is not None)}",
            stacklevel=2,
        )
        table = table.filter(keys.is_valid())
    return table
