"""Split a CSV or TSV file into cells of text, however a spreadsheet saved it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice, product
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from wdsray.errors import WdsrayError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100  # lines


def find_column(labels: Sequence[str], wanted: str) -> int | None:
    """The position of a column, by its exact name or else ignoring case and outer spaces."""
    if wanted in labels:
        return labels.index(wanted)
    folded = wanted.strip().casefold()
    return next((at for at, label in enumerate(labels) if label.strip().casefold() == folded), None)


def names_all(row: Sequence[object], wanted: Sequence[str]) -> bool:
    return all(find_column(list(map(str, row)), name) is not None for name in wanted)


class Delimited:
    """A table in UTF-8. Its header is the first line that names `on`, or the first full one."""

    def __init__(self, data: bytes, name: str, on: Sequence[str], separator: str | None) -> None:
        self.name, self._data = name, data
        # A cell may be a whole document. Python has only this one limit, for all its readers.
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))
        if re.match(rb'("[^"\n]*" )*"[^"\n]*"\r?\n"1" ', data):  # R's write.table
            self._data, separator = b'"" ' + data, " "
        self._skipped, self.separator = self._find_header(on, separator)
        titles = "".join(islice(self._lines(), self._skipped))
        self._data = self._data[len(titles.encode()) :]
        self._header = [cell.strip() for cell in next(self._records())[1]]
        self._labels = [cell or f"column_{at + 1}" for at, cell in enumerate(self._header)]

    def cells(self) -> pa.Table:
        """Every cell, trimmed and null if empty, without blank rows and repeats of the header."""
        columns = [pc.utf8_trim_whitespace(c) for c in self._split_fast() or self._split_slowly()]
        filled = [pc.not_equal(column, "") for column in columns]
        differs = map(pc.not_equal, columns, self._header)
        keep = pc.and_(reduce(pc.or_, filled), reduce(pc.or_, differs))
        gapped = [pc.if_else(f, column, None) for f, column in zip(filled, columns, strict=True)]
        used = [at for at, cell in enumerate(self._header) if cell or pc.any(filled[at]).as_py()]
        table = pa.table(gapped, names=self._labels).select(used)
        return table if pc.all(keep).as_py() else table.filter(keep)

    def places(self, column: str, value: str) -> Iterator[str]:
        """Where `value` stands in `column`, for a message."""
        at = find_column(self._labels, column)
        for line, row in () if at is None else self._records():
            if row[at:] and row[at or 0].strip() == value:
                yield f"table {self.name!r}, line {line}, column {column!r}"

    def _lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self._data), "utf-8", newline="")

    def _find_header(self, on: Sequence[str], separator: str | None) -> tuple[int, str]:
        lines = [line[:100_000] for line in islice(self._lines(), _HEADER_WITHIN)]
        if separator is None and lines and (hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
            separator, lines[0] = hint[1], ""
        rows = {}
        for at, mark in product(range(len(lines)), separator or _SEPARATORS):
            with suppress(csv.Error):
                row = next(csv.reader(lines[at:], delimiter=mark, skipinitialspace=True))
                if filled := [place for place, cell in enumerate(row) if cell.strip()]:
                    rows[at, mark] = [cell.strip() for cell in row[: filled[-1] + 1]]
        if not rows:
            raise WdsrayError(f"table {self.name!r} is empty; export it again")
        if on and (named := [place for place, row in rows.items() if names_all(row, on)]):
            # The name by itself is a title if a wider header follows.
            return min(named, key=lambda p: (sum(map(bool, rows[p])) < 2, p[0], -len(rows[p])))
        shapes = [(mark, len(row)) for (_, mark), row in rows.items() if len(row) > 1]
        mark, width = mode(shapes or [(next(iter(rows))[1], 1)])
        full = (p for p, row in rows.items() if p[1] == mark and len(row) >= width and all(row[1:]))
        return next(full, next(iter(rows)))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The header and each row after it, with the line on which it starts."""
        lines = self._lines()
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
        quoted, between = b'"' in self._data, rf"\x{ord(self.separator):02x}\r\n"
        # Quotes must only wrap whole cells, since Arrow lets an open one swallow later rows.
        cell = rf'(?:"(?:[^"]|"")*"|[^"{between}]*)'
        regular = rf"\A{cell}(?:[{between}]{cell})*\z"
        whole = pa.scalar(self._data, "large_binary")
        if quoted and not pc.match_substring_regex(whole, regular).as_py():
            return None
        names = list(map(str, range(len(self._header))))
        with suppress(ValueError):
            return arrow_csv.read_csv(
                whole.as_buffer(),
                arrow_csv.ReadOptions(column_names=names),
                arrow_csv.ParseOptions(delimiter=self.separator, newlines_in_values=quoted),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )[1:].columns
        return None

    def _split_slowly(self) -> list[pa.ChunkedArray]:
        width = len(self._header)
        named = max(at for at, cell in enumerate(self._header, 1) if cell)
        rows = []
        for line, row in islice(self._records(), 1, None):
            # Blank lines, the end of a Markdown fence and the DOS end-of-file mark.
            if len(row) != width and not "".join(row).strip(" \t\xa0`\x1a"):
                continue
            if len(row) < named or "".join(row[width:]).strip():
                raise WdsrayError(
                    f"table {self.name!r}, line {line}: {self.separator.join(row)[:200]!r} has "
                    f"{len(row)} cell(s), and the header on line {self._skipped + 1} has {width}; "
                    f"complete or remove the row, and quote cells that hold {self.separator!r}"
                )
            rows.append(row + [""] * (width - len(row)))
        return [pa.chunked_array([[row[at] for row in rows]], pa.string()) for at in range(width)]


class Sheet(Delimited):
    """A workbook's sheet as CSV. Its decimal mark is a point, whatever the spreadsheet shows."""
