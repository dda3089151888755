"""Finds each loose sample's row in a table."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import pyarrow as pa

from wdsray.columns.tables.table import Table
from wdsray.errors import WdsrayError, examples, warn
from wdsray.index.tar.keys import natural_order
from wdsray.tools.loose_files import LeftOut, Loose, Site

Row = dict[str, Any]
LABELS = ("cls", "label", "class")


def with_rows(
    samples: list[Loose], table: Table, on: str | None, decimal: str | None, left_out: LeftOut
) -> tuple[str, list[Row], list[Loose]]:
    """The column that names the files, all rows, and the samples that have one, each with it."""
    name, finder = table.name, _Finder(samples)
    on = on or _guess(table, finder, len(samples))
    typed = table.typed([on], decimal)
    if (names := _as_text(typed[on])) is None:
        raise WdsrayError(
            f"The column {on!r} of {name!r} holds {typed[on].type} values.\nFix: name the column "
            "of file names with on= (--on)"
        )
    rows = typed.set_column(typed.column_names.index(on), on, names).to_pylist()
    own: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        found = finder.find(row[on])
        if not found:
            left_out["rows_without_file"].append(row[on])
        elif len(found) > 1:
            raise WdsrayError(
                f"{row[on]!r} in {name!r} could be {examples(sorted(found))}.\nFix: put the "
                f"folder into the column {on!r} too"
            )
        else:
            own[next(iter(found))].append(row)
    _assign(
        [(s, _by_channel(s, own[s.stem], on, name)) for s in samples if s.stem in own], on, name
    )
    if lacking := [name for sample in samples if not sample.row for name in sample.names]:
        left_out["files_without_row"] = lacking
    return on, rows, [sample for sample in samples if sample.row]


def _by_channel(sample: Loose, rows: list[Row], on: str, table: str) -> list[Row]:
    """A sample's one row, or its rows for different channels in the order of their stack."""
    if len(rows) == 1:
        return rows
    labels = {name.rpartition("/")[2]: label for name, label in _channel_names(sample).items()}
    found = [labels.get(re.split(r"[/\\]", row[on])[-1], "") for row in rows]
    if "" in found or len(set(found)) < len(rows):
        raise WdsrayError(
            f"{table!r} has two rows for the sample {sample.stem!r}: "
            f"{examples(row[on] for row in rows)}.\nFix: keep one row for the files that share "
            "a stem"
        )
    return [rows[found.index(label)] for label in sorted(found, key=natural_order)]


def _assign(samples: list[tuple[Loose, list[Row]]], on: str, table: str) -> None:
    """Make one row of each sample's. A column in which they differ holds a list, in all samples."""
    differing = {
        column: sample.stem
        for sample, (first, *others) in samples
        for row in others
        for column in row
        if column != on and repr(row[column]) != repr(first[column])
    }
    for column, stem in differing.items():
        if column.lower() in LABELS:
            raise WdsrayError(
                f"In {table!r}, the channels of {stem!r} differ in {column!r}.\nFix: give all of a "
                "sample's files one label, or rename the column if it describes the channel"
            )
    if differing:
        warn(
            f"In {table!r}, the channels of one sample differ in {examples(differing)}, so each "
            "sample's json has a list there, in the order of its channels"
        )
    for sample, rows in samples:
        sample.row = rows[0] | {column: [row[column] for row in rows] for column in differing}
        if len(rows) > 1:
            sample.row[on] = sample.stem


def _channel_names(sample: Loose) -> dict[str, str]:
    """The label of each channel's file, by its path with and without the extension."""
    stacks = sample.stacks if isinstance(sample, Site) else {}
    return {
        name: label
        for field, stack in stacks.items()
        for label, channel in stack.items()
        for name in (channel.name, channel.name[: -len(field) - 1])
    }


class _Finder:
    """Finds samples by the end of a file's path, with or without the extension."""

    def __init__(self, samples: list[Loose]) -> None:
        self._whole: dict[str, dict[str, Loose]] = defaultdict(dict)
        self._ends: dict[str, dict[str, Loose]] = defaultdict(dict)
        for sample in samples:
            for name in (sample.stem, *sample.names, *_channel_names(sample)):
                self._whole[name][sample.stem] = sample
                for end in _ends(name):
                    self._ends[end][sample.stem] = sample

    def find(self, text: str) -> dict[str, Loose]:
        ends = _ends(text.replace("\\", "/").removeprefix("./"))
        # The table may give more of a path than lies under the folder, or less, but not another.
        longer = (self._whole[end] for end in ends if end in self._whole)
        return self._whole.get(ends[0]) or self._ends.get(ends[0]) or next(longer, {})


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    with suppress(pa.ArrowException):
        return column.cast(pa.string())
    return None


def _guess(table: Table, finder: _Finder, count: int) -> str:
    name, columns, matching = table.name, table.cells.column_names, []
    for column in columns:
        if (names := _as_text(table.cells[column].drop_null())) is not None:
            found = sum(bool(finder.find(cell)) for cell in names.unique().to_pylist())
            if 2 * found > min(len(names), count):
                matching.append(column)
    if len(matching) != 1:
        problem = "Several columns" if matching else "No column"
        raise WdsrayError(
            f"{problem} of {name!r} {'name' if matching else 'names'} most of the files: "
            f"{examples(matching or columns, 20)}.\nFix: say which holds file names with on= (--on)"
        )
    return matching[0]
