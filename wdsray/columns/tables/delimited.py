"""Split a CSV or TSV file into cells of text, however a spreadsheet saved it."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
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
_UNNAMED = re.compile(r"column_([1-9][0-9]*)")
# The start of what R's write.table gives by default, with and without quotes.
_SPACED = re.compile(rb'("[^"\n]*" )*"[^"\n]*"\r?\n"[^"\n]*" [-"\w]|([\w.]+ )+[\w.]+\r?\n1 ')

_Rows = dict[tuple[int, str], list[str]]  # The cells of each line, for each possible separator.


def find_column(labels: Sequence[str], wanted: str) -> int | None:
    """The position of a column, by its exact name or else ignoring case and outer spaces."""
    if wanted in labels:
        return labels.index(wanted)
    folded = wanted.strip().casefold()
    return next((at for at, label in enumerate(labels) if label.strip().casefold() == folded), None)


def names_all(row: Sequence[object], wanted: Sequence[str]) -> bool:
    return all(find_column(list(map(str, row)), name) is not None for name in wanted)


class Delimited:
    """A table in UTF-8. Its header is the first line that names `on`, or the first full one.

    Columns without a name are `column_1` and so on. If `on` asks for a column in that way, and the
    header would have a name there, the table has no header.
    """

    def __init__(self, data: bytes, name: str, on: Sequence[str], separator: str | None) -> None:
        self.name, self._data = name, data
        # A cell may be a whole document. Python has only this one limit, for all its readers.
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))
        rows = self._first_rows(separator or (" " if _SPACED.match(data) else None))
        place = _find_header(rows, on)
        headless = _lacks_header(rows[place], on)
        self._skipped, self.separator = _first_row(rows) if headless else place
        titles = "".join(islice(self._lines(), self._skipped))
        self._data = self._data[len(titles.encode()) :]
        self._quoting = not self._quotes_are_text()
        if self._has_row_names():
            self._data = f"column_1{self.separator}".encode() + self._data
        elif headless:
            names = (f"column_{at + 1}" for at in range(len(next(self._records())[1])))
            self._data = f"{self.separator.join(names)}\n".encode() + self._data
            self._skipped -= 1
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

    def _first_rows(self, separator: str | None) -> _Rows:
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
        return rows

    def _quotes_are_text(self) -> bool:
        """Whether each line is a row, and its quotes are not those that a CSV writer adds.

        Speech corpora are written so, with tabs or bars between the cells.
        """
        if self.separator not in "\t|" or b'"' not in self._data:
            return False
        mark = self.separator.encode()
        lines = [line for line in self._data.splitlines() if line.strip()]
        if len({line.count(mark) for line in lines}) > 1:
            return False
        cells = [cell.strip() for line in lines if b'"' in line for cell in line.split(mark)]
        if not all(re.fullmatch(rb'"([^"]|"")*"|[^"]*', cell) for cell in cells):
            return True
        # A writer quotes either all text, or only the cells that need it.
        return b'"' not in lines[0] and any(
            re.fullmatch(rb'"[^\s",;]+( [^\s",;]+)*"', c) for c in cells
        )

    def _has_row_names(self) -> bool:
        """Whether each row starts with a name that the header has no cell for, as R writes them."""
        header, *rows = (row for _, row in islice(self._records(), _HEADER_WITHIN) if row)
        names = {row[0] for row in rows}
        if {len(row) for row in rows} != {len(header) + 1} or len(names) < len(rows):
            return False
        # Else the further cell could come from a closing separator, or from a comma in a value.
        marked = self._data.startswith(b'"') or all(map(str.isdecimal, names))
        return any(row[-1].strip() for row in rows) and (marked or self.separator != ",")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The header and each row after it, with the line on which it starts."""
        reader = csv.reader(
            self._lines(),
            delimiter=self.separator,
            quotechar='"' if self._quoting else None,
            skipinitialspace=True,
            strict=True,
        )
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
        quoted, between = self._quoting and b'"' in self._data, rf"\x{ord(self.separator):02x}\r\n"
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
                arrow_csv.ParseOptions(
                    delimiter=self.separator, quote_char=quoted and '"', newlines_in_values=quoted
                ),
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
                    f"{len(row)} cell(s), and the table has {width} columns; "
                    f"complete or remove the row, and quote cells that hold {self.separator!r}"
                )
            rows.append(row + [""] * (width - len(row)))
        return [pa.chunked_array([[row[at] for row in rows]], pa.string()) for at in range(width)]


class Sheet(Delimited):
    """A workbook's sheet as CSV. Its decimal mark is a point, whatever the spreadsheet shows."""


def _find_header(rows: _Rows, on: Sequence[str]) -> tuple[int, str]:
    if on and (named := [place for place, row in rows.items() if names_all(row, on)]):
        # The name by itself is a title if a wider header follows.
        return min(named, key=lambda p: (sum(map(bool, rows[p])) < 2, p[0], -len(rows[p])))
    shapes = [(mark, len(row)) for (_, mark), row in rows.items() if len(row) > 1]
    mark, width = mode(shapes or [(next(iter(rows))[1], 1)])
    full = (p for p, row in rows.items() if p[1] == mark and len(row) >= width and all(row[1:]))
    return next(full, next(iter(rows)))


def _lacks_header(candidate: list[str], on: Sequence[str]) -> bool:
    numbers = [int(match[1]) for name in on if (match := _UNNAMED.fullmatch(name))]
    if not on or len(numbers) < len(on) or names_all(candidate, on):
        return False
    return all(number > len(candidate) or candidate[number - 1] for number in numbers)


def _first_row(rows: _Rows) -> tuple[int, str]:
    """The first line, and the separator that divides the most lines. A comma loses a tie."""
    divided = Counter(mark for (_, mark), row in rows.items() if len(row) > 1)
    torn = Counter(m for (_, m), row in rows.items() for cell in row if cell.count('"') % 2)
    line, only = next(iter(rows))
    ranks = {mark: (divided[mark], -torn[mark], ",;|\t".find(mark)) for mark in divided}
    return line, max(ranks, key=ranks.__getitem__, default=only)
