"""Tells of a column that no sample has, and of the one that was probably meant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wdsray.columns.indexed import Branch, IndexedSource
from wdsray.columns.selected import AddSelected
from wdsray.common.field_names import PLACE, dotted, suggestion
from wdsray.errors import DataError, WdsrayError, examples, warn
from wdsray.index.column_parts import readings
from wdsray.media import metadata
from wdsray.reader.steps import Map
from wdsray.storage.ranges import fetch

_LOOKED_AT = 16  # samples


def check_all(
    branches: Sequence[Branch], leaves: Sequence[IndexedSource], listed: Sequence[str]
) -> None:
    """Check the columns that the steps use, and those that the caller only wants `listed`."""
    fatal = dict.fromkeys(listed, True)
    for branch, leaf in zip(branches, leaves, strict=True):
        for step in leaf.recipe.steps:
            if type(step) is Map:
                break  # It may make fields of any name.
            fatal |= dict.fromkeys(step.required if isinstance(step, AddSelected) else (), True)
        for planned in branch.steps:
            for column in planned.reads:
                fatal[column] = fatal.get(column) or not planned.expects_gaps
    for column, is_fatal in fatal.items():
        check(leaves, column, fatal=is_fatal)


def check(leaves: Sequence[IndexedSource], column: str, *, fatal: bool) -> None:
    """Raise if no leaf knows the column. If it is known but empty, raise or else warn."""
    known = list(dict.fromkeys(name for leaf in leaves for name in leaf.names))
    knowing = [leaf for leaf in leaves if leaf.knows(column)]
    if known and not knowing:
        plain = "use a field, a path into one ('json.plate') or a fact ('wav.duration')"
        near = dotted([column.partition(".")[0]], known) or suggestion(column, known)
        raise WdsrayError(
            f"There is no column {column!r}; the samples have {examples(known, 20)}.\nFix: "
            f"{near or _in_json(leaves[0], column) or plain}"
        )
    if column in PLACE or not knowing or any(_has(leaf, column) for leaf in knowing):
        return
    leaf = knowing[0]
    if leaf.is_from_key(column):
        keys = examples(leaf.catalog.values("__key__", _some(leaf)).to_pylist(), 3)
        fix = f"key_pattern finds it in no key, and the keys look like {keys}"
    else:
        paths = list(dict.fromkeys(_paths(leaf, leaf.stored_name(column))))
        others = f"some samples have {examples(paths, 20)}" if paths else "check its spelling"
        fix = suggestion(column, paths) or others
    message = f"No sample has a value for the column {column!r}.\nFix: {fix}"
    if fatal:
        raise WdsrayError(message)
    warn(message)


def _in_json(leaf: IndexedSource, column: str) -> str | None:
    """A suggestion for a name that lacks its "json."."""
    paths = _paths(leaf, "json") if "json" in leaf.catalog.summary.fields else ()
    return f"did you mean 'json.{column}'?" if f"json.{column}" in paths else None


def _has(leaf: IndexedSource, column: str) -> bool:
    """A bad value counts, since it is reported. The first sample usually settles it."""
    name, stored = leaf.stored_name(column), leaf.stored_rows
    fields = [*leaf.catalog.summary.fields, *(f for side in stored.sides for f in side.fields)]
    if not len(stored) or not (leaf.is_from_key(name) or readings(name, fields)):
        return True
    found = stored.column(name)
    for rows in map(np.arange, (1, leaf.catalog.starts[1] or 1, len(stored))):
        if found.values(rows).null_count < len(rows) or found.unreadable(rows).any():
            return True
    return False


def _some(leaf: IndexedSource) -> np.ndarray:
    return np.unique(np.linspace(0, len(leaf.catalog) - 1, _LOOKED_AT).astype(np.int64))


def _paths(leaf: IndexedSource, column: str) -> Iterator[str]:
    """The paths that some samples have in the fields that the column would be in."""
    catalog, shards = leaf.catalog, leaf.leaf.shards
    fields = {field for field, _ in readings(column, catalog.summary.fields)}
    for row in catalog.locate(_some(leaf), None).to_pylist():
        for member in (member for member in row["members"] if member["field"] in fields):
            place = np.array([[row["shard"]], [member["offset"]], [member["size"]]])
            [data] = fetch(shards.storage, catalog.shards, *place)
            with suppress(DataError):
                if isinstance(data, bytes):
                    value = metadata.extract(member["field"], data, (), shards.limits)
                    yield from _leaves(member["field"], value)


def _leaves(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(f"{path}.{name}", inner)
    elif value is not None:
        yield path
