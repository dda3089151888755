"""From one file's bytes, or a frame, to cells of text or to a table that has types."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
from collections.abc import Sequence
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from wdsray.errors import WdsrayError, examples, require, warn
from wdsray.index.tar.headers import lookalike
from wdsray.tables.delimited import Delimited, find_column

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def parse(
    data: bytes, name: str, on: Sequence[str], separator: str | None, sheet: str | None
) -> Delimited | pa.Table:
    """Files are told apart by content."""
    try:
        if data.startswith(b"\x1f\x8b"):
            kind = "gzip"
            data = gzip.decompress(data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:64]):
            kind = "Parquet"
            return _parquet(data)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            kind = "Excel or zip"
            return Sheet(_sheet(data, name, on, sheet), name, on, ",")
        kind = "JSON"
        data = _utf8(data, name)
        if re.match(rb'\s*(\[\s*)?\{\s*"', data):
            return _json(data, name)
    except (WdsrayError, MemoryError, Warning):
        raise
    except Exception as error:
        problem = f"table {name!r} is a damaged {kind} file ({str(error)!r:.300})"
        raise WdsrayError(f"{problem}; copy or export it again") from None
    if (other := lookalike(data[:512])) and not (on and on[0].encode() in data[:512].split(b",")):
        raise WdsrayError(f"table {name!r} looks like {other[0]}; give a CSV or Parquet file")
    return Delimited(data, name, on, separator)


class Sheet(Delimited):
    """A workbook's sheet. Its numbers have a decimal point, whatever the spreadsheet shows."""


def _utf8(data: bytes, name: str) -> bytes:
    # The library scores by how much a text looks like prose, which a table of codes does not.
    fits = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
    sound = [fit for fit in fits if "\0" not in str(fit)[:100]]
    best = max(sound, key=lambda f: (f.encoding == "utf_8", f.encoding == "cp1252"), default=None)
    if best is None:
        raise WdsrayError(f"table {name!r} is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    if best.encoding == "cp1252":
        warn(f"table {name!r} is read as Windows-1252; if that is wrong, save it as CSV UTF-8")
    return str(best).removeprefix("\ufeff").encode()


def _sheet(data: bytes, name: str, on: Sequence[str], wanted: str | None) -> bytes:
    """The sheet that is wanted, or else the only one that has the columns, as CSV."""
    book = require("python_calamine", "excel", "A workbook").load_workbook(io.BytesIO(data))
    sheets = {
        title: [list(map(_cell, row)) for row in book.get_sheet_by_name(title).to_python(False)]
        for title in book.sheet_names
        if wanted in (None, title)
    }
    names = lambda row: all(find_column(row, label) is not None for label in on)  # noqa: E731
    fitting = [rows for rows in sheets.values() if any(map(names, rows))] or [*sheets.values()]
    if len(fitting) != 1:
        raise WdsrayError(f"table {name!r}: pass sheet=, one of {examples(book.sheet_names, 20)}")
    csv.writer(text := io.StringIO()).writerows(fitting[0])
    return text.getvalue().encode()


def _cell(value: Any) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _json(data: bytes, name: str) -> pa.Table:
    """JSON Lines, a list of records, or pandas' object of columns."""
    if data.lstrip().startswith(b"[") or re.fullmatch(rb'\{"[^"]*":\{"[^\n]*\}\}\s*', data):
        found = json.loads(data)
        if isinstance(found, dict):
            found = {label: list(cells.values()) for label, cells in found.items()}
        return from_frame(pd.DataFrame(found, dtype=object), name)
    options = pyarrow.json.ReadOptions(block_size=64 << 20)
    table = pyarrow.json.read_json(pa.BufferReader(data), options)
    if dates := [(f.name, pa.string()) for f in table.schema if pa.types.is_timestamp(f.type)]:
        as_written = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
        return pyarrow.json.read_json(pa.BufferReader(data), options, as_written)
    return table


def _parquet(data: bytes) -> pa.Table:
    table = pq.ParquetFile(pa.BufferReader(data)).read()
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


def from_frame(frame: pd.DataFrame, name: str, on: Sequence[str] = ()) -> pa.Table:
    """A named index counts as a column."""
    if levels := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(levels)
    columns = []
    for label, values in frame.items():
        if label in on and values.dtype == object and any(isinstance(v, str) for v in values):
            values = values.map(lambda key: str(key) if pd.api.types.is_integer(key) else key)
        try:
            columns.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            kinds = examples(dict.fromkeys(type(value).__name__ for value in values))
            raise WdsrayError(
                f"table {name!r}: column {label!r} holds {kinds}, which fit no one type; "
                "convert it, for example with .astype(str), or drop it"
            ) from None
    return pa.table(columns, names=list(map(str, frame.columns)))
