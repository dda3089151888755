"""Finds each loose sample's row in a table."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

import pyarrow as pa

from wdsray.columns.tables.file_names import files_of_cells
from wdsray.columns.tables.table import Table
from wdsray.common.field_names import natural_order
from wdsray.errors import WdsrayError, examples, warn
from wdsray.tools.class_labels import LABELS
from wdsray.tools.loose_files import LeftOut, LooseSample, Site

Row = dict[str, Any]
_TEXT = pa.large_string()


def with_rows(
    samples: list[LooseSample], table: Table, on: str | None, decimal: str | None, left_out: LeftOut
) -> tuple[str, list[Row], list[LooseSample]]:
    """Set each sample's row. Returns the column of file names, all rows, and the samples left."""
    name, known = table.name, _Names(samples)
    on = on or _guess(table, known, len(samples))
    typed = table.typed([on], decimal)
    if (names := _as_text(typed[on])) is None:
        raise WdsrayError(
            f"The column {on!r} of {name!r} holds {typed[on].type} values.\nFix: name the column "
            "of file names with on= (--on)"
        )
    rows = typed.set_column(typed.column_names.index(on), on, names).to_pylist()
    own: dict[str, list[tuple[str, Row]]] = defaultdict(list)
    for row, found in zip(rows, known.find(names), strict=True):
        if not found:
            left_out["rows_without_file"].append(row[on])
        elif len(found) > 1:
            raise WdsrayError(
                f"{row[on]!r} in {name!r} could be {examples(sorted(found))}.\nFix: put the "
                f"folder into the column {on!r} too"
            )
        else:
            [(stem, file)] = found.items()
            own[stem].append((file, row))
    [in_header] = known.find(pa.array([on], _TEXT))
    if table.files and in_header and not in_header.keys() & own.keys():
        raise WdsrayError(
            f"The first line of {name!r} names the file {on!r}, so it is no header.\nFix: add one, "
            f"or pass on='column_{table.cells.column_names.index(on) + 1}' (--on)"
        )
    _merge_rows(
        [(s, _by_channel(s, own[s.stem], on, name)) for s in samples if s.stem in own], on, name
    )
    if lacking := [name for sample in samples if not sample.row for name in sample.names]:
        left_out["files_without_row"] = lacking
    return on, rows, [sample for sample in samples if sample.row]


def _by_channel(
    sample: LooseSample, named: list[tuple[str, Row]], on: str, table: str
) -> list[Row]:
    """A sample's one row, or its rows in channel order. Each comes with the file that it names."""
    rows = [row for _, row in named]
    if len(rows) == 1:
        return rows
    labels = _channel_names(sample)
    found = [labels.get(file, "") for file, _ in named]
    if "" in found or len(set(found)) < len(rows):
        raise WdsrayError(
            f"{table!r} has two rows for the sample {sample.stem!r}: "
            f"{examples(row[on] for row in rows)}.\nFix: keep one row for the files that share "
            "a stem"
        )
    return [rows[found.index(label)] for label in sorted(found, key=natural_order)]


def _merge_rows(samples: list[tuple[LooseSample, list[Row]]], on: str, table: str) -> None:
    """Merge each sample's rows. A column in which any sample's rows differ becomes a list."""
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


def _channel_names(sample: LooseSample) -> dict[str, str]:
    """The label of each channel's file, by its path with and without the extension."""
    stacks = sample.stacks if isinstance(sample, Site) else {}
    return {
        name: label
        for field, stack in stacks.items()
        for label, channel in stack.items()
        for name in (channel.name, channel.name[: -len(field) - 1])
    }


class _Names:
    """What a table may call the samples: their stems, and their files' paths."""

    def __init__(self, samples: list[LooseSample]) -> None:
        stems = defaultdict[str, set[str]](set)
        for sample in samples:
            for name in (sample.stem, *sample.names, *_channel_names(sample)):
                stems[name].add(sample.stem)
        self._stems = list(stems.items())
        # A file's name need not be UTF-8. No cell then equals it.
        self._names = pa.array([name.encode(errors="backslashreplace") for name in stems], _TEXT)

    def find(self, cells: pa.Array) -> list[dict[str, str]]:
        """For each cell, the stem of each sample that it may mean, with the name that fits."""
        return [
            {stem: name for name, stems in map(self._stems.__getitem__, found) for stem in stems}
            for found in files_of_cells(cells, self._names)
        ]


def _as_text(column: pa.ChunkedArray) -> pa.Array | None:
    with suppress(pa.ArrowException):
        return column.cast(_TEXT).combine_chunks()
    return None


def _guess(table: Table, known: _Names, count: int) -> str:
    name, columns, matching = table.name, table.cells.column_names, []
    for column in columns:
        if (names := _as_text(table.cells[column].drop_null())) is not None:
            found = sum(map(bool, known.find(names.unique())))
            if 2 * found > min(len(names), count):
                matching.append(column)
    if len(matching) != 1:
        problem = "Several columns" if matching else "No column"
        raise WdsrayError(
            f"{problem} of {name!r} {'name' if matching else 'names'} most of the files: "
            f"{examples(matching or columns, 20)}.\nFix: say which holds file names with on= (--on)"
        )
    return matching[0]
