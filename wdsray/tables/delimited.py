"""Split a CSV or TSV file into cells of text, however a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from wdsray.errors import WdsrayError
from wdsray.index.tar.headers import lookalike

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100  # lines
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_column(labels: list[str], wanted: str) -> int | None:
    """The position of a column, by its exact name or else ignoring case and outer spaces."""
    if wanted in labels:
        return labels.index(wanted)
    folded = wanted.strip().casefold()
    return next((at for at, label in enumerate(labels) if label.strip().casefold() == folded), None)


class Delimited:
    """A text table. Its header is the first line that has a cell named `on`."""

    def __init__(self, data: bytes, *, on: str, name: str, separator: str | None) -> None:
        self.name = name
        self._data = self._utf8(data)
        self._skipped, self.separator = self._find_header(on, separator)
        _, header = next(self._records())
        self._header = [cell.strip() for cell in header]
        self._labels = [cell or f"column_{at + 1}" for at, cell in enumerate(self._header)]

    def cells(self) -> pa.Table:
        """Every cell, trimmed and null if empty, without blank rows and repeats of the header."""
        columns = [pc.utf8_trim_whitespace(c) for c in self._split_fast() or self._split_slowly()]
        filled = [pc.not_equal(column, "") for column in columns]
        differs = map(pc.not_equal, columns, self._header)
        keep = pc.and_(reduce(pc.or_, filled), reduce(pc.or_, differs))
        table = pa.table(
            [pc.if_else(f, column, None) for f, column in zip(filled, columns, strict=True)],
            names=self._labels,
        )
        used = [at for at, cell in enumerate(self._header) if cell or pc.any(filled[at]).as_py()]
        return table.select(used) if pc.all(keep).as_py() else table.select(used).filter(keep)

    def place(self, column: str, value: str) -> str:
        """Where `value` first occurs in `column`, for a message."""
        at = self._labels.index(column)
        lines = (n for n, row in self._records() if row[at:] and row[at].strip() == value)
        return f"table {self.name!r}, line {next(lines, '?')}, column {column!r}"

    def _utf8(self, data: bytes) -> bytes:
        encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise WdsrayError(f"table {self.name!r} is a workbook or a zip; save it as CSV UTF-8")
        if encoding is None and b"\0" in data[:2]:
            encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
        try:
            if encoding:
                return data.decode(encoding).encode()
            if not data.isascii():
                data.decode()
            return data.removeprefix(codecs.BOM_UTF8)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
        problem = f"table {self.name!r}, line {line}: the text is not {encoding or 'UTF-8'}"
        if (
            encoding
            or data.startswith(codecs.BOM_UTF8)
            or re.search(b"[\0\x81\x8d\x8f\x90\x9d]", data)
        ):
            raise WdsrayError(f"{problem}; give a Parquet file, or save it as CSV UTF-8")
        warnings.warn(
            f"{problem}, so it is read as Windows-1252; if wrong, save it as CSV UTF-8",
            stacklevel=2,
        )
        return data.decode("cp1252").encode()

    def _lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self._data), "utf-8", newline="")

    def _find_header(self, on: str, separator: str | None) -> tuple[int, str]:
        lines = [line[:100_000] for line in islice(self._lines(), _HEADER_WITHIN)]
        if separator is None and lines and (hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
            separator = hint[1]
        alone = None  # The name by itself is a title if a wider header follows.
        for at in range(len(lines)):
            rows = {}
            for candidate in separator or _SEPARATORS:
                with suppress(csv.Error):
                    row = next(csv.reader(lines[at:], delimiter=candidate, skipinitialspace=True))
                    if find_column(row, on) is not None:
                        rows[candidate] = row
            if rows:
                widest = max(rows, key=lambda candidate: len(rows[candidate]))
                if sum(bool(cell.strip()) for cell in rows[widest]) > 1:
                    return at, widest
                alone = alone or (at, widest)
        if alone:
            return alone
        first = next((line.strip() for line in lines if line.strip()), None)
        if first is None:
            raise WdsrayError(f"table {self.name!r} is empty; export it again")
        if kind := lookalike(self._data[:512]):
            raise WdsrayError(
                f"table {self.name!r} looks like {kind[0]}; give a CSV or Parquet file"
            )
        raise WdsrayError(
            f"table {self.name!r} has no column {on!r}; it starts with {first[:200]!r}. Pass on= "
            "the column that holds the keys, or separator= if cells are not divided as expected"
        )

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The header and each row after it, with the line on which it starts."""
        lines = islice(self._lines(), self._skipped, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = self._skipped + 1
        try:
            for row in reader:
                yield line, row
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            raise WdsrayError(
                f"table {self.name!r}, line {line}: cannot read the row ({error}); look for a "
                'quote that is not closed, and write a quote inside a quoted cell as ""'
            ) from None

    def _split_fast(self) -> list[pa.ChunkedArray] | None:
        """Arrow's reading, or None wherever it could differ from the strict one."""
        data, quoted = self._data, b'"' in self._data
        start = sum(len(line.encode()) for line in islice(self._lines(), self._skipped))
        body = pa.py_buffer(data)[start:]
        if not self.separator.isascii() or (quoted and not self._quotes_are_regular(body)):
            return None
        names = [str(at) for at in range(len(self._header))]
        try:
            table = arrow_csv.read_csv(
                body,
                arrow_csv.ReadOptions(column_names=names),
                arrow_csv.ParseOptions(delimiter=self.separator, newlines_in_values=quoted),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return table.slice(1).columns

    def _quotes_are_regular(self, body: pa.Buffer) -> bool:
        """Whether quotes only wrap whole cells. Arrow lets an open one swallow later rows."""
        between = rf"\x{ord(self.separator):02x}\r\n"
        cell = rf'(?:"(?:[^"]|"")*"|[^"{between}]*)'
        text = pa.array([body.to_pybytes()], pa.large_binary())
        return pc.match_substring_regex(text, rf"\A{cell}(?:[{between}]{cell})*\z")[0].as_py()

    def _split_slowly(self) -> list[pa.ChunkedArray]:
        width = len(self._header)
        named = max(at for at, cell in enumerate(self._header, 1) if cell)
        columns: list[list[str]] = [[] for _ in range(width)]
        for line, row in islice(self._records(), 1, None):
            if len(row) != width:
                # Blank lines, the end of a Markdown fence and the DOS end-of-file mark.
                if not "".join(row).strip(" \t\xa0`\x1a"):
                    continue
                if len(row) < named or "".join(row[width:]).strip():
                    raise WdsrayError(
                        f"table {self.name!r}, line {line}: {self.separator.join(row)[:200]!r} has "
                        f"{len(row)} cell(s), and the header on line {self._skipped + 1} has "
                        f"{width}; complete or remove the row, and quote cells that hold "
                        f"{self.separator!r}"
                    )
                row = (row + [""] * width)[:width]
            for column, cell in zip(columns, row, strict=True):
                column.append(cell)
        return [pa.chunked_array([column], pa.string()) for column in columns]
