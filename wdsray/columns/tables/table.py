"""The one reader of tables, for `join` and for `pack`."""

from __future__ import annotations

import csv
import gzip
import io
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wdsray.columns.tables.cells import Cells
from wdsray.columns.tables.delimited import Delimited, Sheet, find_column, names_all
from wdsray.errors import WdsrayError, examples, require, warn
from wdsray.index.tar.headers import lookalike
from wdsray.storage import urls
from wdsray.storage.access import Storage
from wdsray.storage.listing import FileKind

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_TEXTS = pa.string(), pa.large_string(), pa.string_view()
_COMMENT, _FILLED = re.compile(r"(?m)^(#|//|```).*"), re.compile(r"[^\s,\x1a]")
_NAMES = re.compile(r"(?i)^[^_~].*\.(csv|tsv|parquet|jsonl|ndjson|xlsx?|ods)(\.gz)?$")
_JSON = re.compile(r"(?i)^[^_].*\.json(\.gz)?$")  # Beside other tables, it tends to be statistics.
_TABLES = FileKind("table", [_NAMES, _JSON], "It does not exist, or holds no table files.")


class Table:
    """Any table that `join` takes. It must have the columns `on`.

    Attributes:
        cells: Its contents. Those of text files and workbooks are all text.
        urls: The files that it was read from.
        files: Those of them that are text files or workbooks.
    """

    def __init__(
        self,
        source: Any,
        on: Sequence[str] = (),
        storage: Storage | None = None,
        separator: str | None = None,
        sheet: str | None = None,
    ) -> None:
        if separator is not None and not (len(separator) == 1 and separator not in '"\r\n'):
            raise ValueError(f"separator={separator!r}: give one character, such as ';' or '\\t'")
        given = list(source) if isinstance(source, list | tuple) else [source]
        self.name, self.files, parts = type(source).__name__, list[Delimited](), []
        self.urls: list[str] = []
        if given and all(isinstance(url, str | os.PathLike) for url in given):
            self.name = urls.redact(os.fspath(given[0])) + ", ..." * (len(given) > 1)
            for url in map(os.fspath, given):
                # A path on this machine is one, even where the shards have a `filesystem`.
                own = Storage() if storage is None or os.path.exists(url) else storage
                for file in own.list(url, _TABLES):
                    self.urls.append(file.name)
                    part = _parse(own.read_file(file.url) or b"", file.name, on, separator, sheet)
                    if isinstance(part, Delimited):
                        self.files.append(part)
                        part = part.cells()
                    parts.append(_named(part, on, file.name))
        else:
            parts.append(_named(_in_memory(source, on, self.name), on, self.name))
        if 0 < len(self.files) < len(parts) or len(set(map(type, self.files))) > 1:
            raise WdsrayError(f"table {self.name!r} has files of several formats; use a glob")
        if len(layouts := {frozenset(part.column_names) for part in parts}) > 1:
            rare = sorted(frozenset.union(*layouts) - frozenset.intersection(*layouts))
            warn(f"table {self.name!r}: only some files have {examples(rare)}; the rest give None")
        try:
            self.cells = pa.concat_tables(parts, promote_options="permissive")
        except pa.ArrowException as error:
            raise WdsrayError(f"table {self.name!r}: its files differ in types ({error})") from None

    def typed(
        self, on: Sequence[str], decimal: str | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """The columns `on` and `columns`, or all, with text typed where that loses nothing.

        Rows with nothing in one of `on` are left out with a warning. `decimal` is "." or ",",
        for numbers that could be read either way.
        """
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal={decimal!r}: give '.' or ','")
        table = self.cells
        for label in (label for label in on if table[label].null_count):
            first = table.filter(table[label].is_null())[:1].to_pylist()[0].values()
            warn(
                f"table {self.name!r}: left out {table[label].null_count:,} row(s) with nothing in "
                f"column {label!r}, the first holding {examples(v for v in first if v is not None)}"
            )
            table = table.filter(table[label].is_valid())
        found = {n: table[n] for n in (table.column_names if columns is None else [*on, *columns])}
        texts = {n: Cells(found[n], n, self.files) for n in found if n not in on and self.files}
        return pa.table(found | {n: c.typed(decimal, texts.values()) for n, c in texts.items()})


def _parse(
    data: bytes, name: str, on: Sequence[str], separator: str | None, sheet: str | None
) -> Delimited | pa.Table:
    """Files are told apart by content."""
    try:
        if data.startswith(b"\x1f\x8b"):
            kind = "gzip"
            data = gzip.decompress(data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:64]):
            kind = "Parquet"
            stored = pq.ParquetFile(pa.BufferReader(data)).read()  # pandas restores its index.
            table = _from_frame(stored.to_pandas(types_mapper=pd.ArrowDtype), name, on)
            places = {label: at for at, label in enumerate(stored.column_names)}
            return table.select(sorted(table.column_names, key=lambda n: places.get(n, -1)))
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            kind = "Excel or zip"
            return Sheet(_sheet(data, name, on, sheet), name, on, ",")
        kind = "JSON"
        data = _utf8(data, name)
        if re.match(rb'([#`/].*\n)*\s*(\[\s*)?\{\s*"', data):
            return _json(data, name, on)
    except (WdsrayError, MemoryError, Warning):
        raise
    except Exception as error:
        problem = f"table {name!r} is a damaged {kind} file ({str(error)!r:.300})"
        raise WdsrayError(f"{problem}; copy or export it again") from None
    if (other := lookalike(data[:512])) and not (on and on[0].encode() in data[:512].split(b",")):
        raise WdsrayError(f"table {name!r} looks like {other[0]}; give a CSV or Parquet file")
    return Delimited(data, name, on, separator)


def _utf8(data: bytes, name: str) -> bytes:
    # The library scores by how much a text looks like prose, which a table of codes does not.
    fits = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
    sound = [f for f in fits if "\0" not in str(f)[:8] and ("_16" not in f.encoding or 0 in data)]
    if not sound:
        raise WdsrayError(f"table {name!r} is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    best = max(sound, key=lambda fit: (fit.bom, fit.encoding == "utf_8", fit.encoding == "cp1252"))
    if best.encoding == "cp1252":
        warn(f"table {name!r} is read as Windows-1252; if that is wrong, save it as CSV UTF-8")
    return str(best).removeprefix("\ufeff").encode()


def _sheet(data: bytes, name: str, on: Sequence[str], wanted: str | None) -> bytes:
    """The sheet that is wanted, or else the only one that has the columns, as CSV."""
    book = require("python_calamine", "excel", "A workbook").load_workbook(io.BytesIO(data))
    titles = [title for title in book.sheet_names if wanted in (None, title)]
    sheets = [book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in titles]
    fitting = [rows for rows in sheets if any(names_all(row, on) for row in rows)] or sheets
    if len(fitting) != 1:
        raise WdsrayError(f"table {name!r}: pass sheet=, one of {examples(book.sheet_names, 20)}")
    rows = ([repr(c).removesuffix(".0") if type(c) is float else c for c in r] for r in fitting[0])
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _json(data: bytes, name: str, on: Sequence[str]) -> pa.Table:
    """JSON Lines, a list of records, or one object: of columns, or from ids to records."""
    text, decoder, at = _COMMENT.sub("", data.decode()), json.JSONDecoder(), 0
    found: Any = []
    while start := _FILLED.search(text, at):
        value, at = decoder.raw_decode(text, start.start())
        found += value if isinstance(value, list) else [value]
    found = _unfolded(found[0], on) if len(found) == 1 else found
    return _from_frame(pd.DataFrame(found, dtype=object), name, on)


def _unfolded(whole: dict[str, Any], on: Sequence[str]) -> Any:
    """A file's only object, as records or as columns. Ids become the column `key`."""
    kinds, named = set(map(type, whole.values())), bool(on) and names_all(list(whole), on)
    if kinds == {dict}:
        numbered = all(row.isdecimal() for cells in whole.values() for row in cells)
        if named or numbered:  # As pandas writes a frame.
            return {label: pd.Series(cells, dtype=object) for label, cells in whole.items()}
        return [{"key": key, **record} for key, record in whole.items()]
    if "key" in on and not named:
        return [{"key": key, "value": value} for key, value in whole.items()]
    return whole if kinds == {list} and len(set(map(len, whole.values()))) == 1 else [whole]


def _from_frame(frame: pd.DataFrame, name: str, on: Sequence[str]) -> pa.Table:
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


def _in_memory(source: Any, on: Sequence[str], name: str) -> pa.Table:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, name, on)
    if hasattr(source, "to_arrow_refs"):  # A Ray Dataset, whose blocks come in any order.
        blocks = list(source.iter_batches(batch_size=None, batch_format="pyarrow"))
        table = pa.concat_tables(blocks or [pa.table({})], promote_options="permissive")
        flat = [f.name for f in table.schema if pa.types.is_primitive(f.type) or f.type in _TEXTS]
        return table.sort_by([(label, "ascending") for label in flat]) if flat else table
    if not isinstance(source, pa.Table):
        raise TypeError(f"the table is a {name}: give files, a DataFrame or a Ray Dataset")
    return source


def _named(table: pa.Table, on: Sequence[str], name: str) -> pa.Table:
    """The table with plain types, and the columns `on` spelled as they are there."""
    labels = table.column_names
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise WdsrayError(f"table {name!r} has two columns named {examples(repeated)}; rename one")
    for label in on:
        if (at := find_column(labels, label)) is None:
            raise WdsrayError(
                f"table {name!r} has no column {label!r}; it has {examples(labels, 20)}. Pass on= "
                "the right one, or separator= if cells are not divided as expected"
            )
        labels[at] = label
    kinds = [t.value_type if pa.types.is_dictionary(t) else t for t in table.schema.types]
    kinds = [pa.string() if t in _TEXTS else t for t in kinds]
    return pa.table(list(map(pa.ChunkedArray.cast, table.columns, kinds)), names=labels)
