"""Turns samples of the plan into a request for the reader."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.indexed import IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.columns.read_rows import Side
from wdsray.common import arrow
from wdsray.common.arrays import Ints, inverse
from wdsray.common.seeds import Seeds
from wdsray.plan.selection import ROW_BITS, ROW_MASK, Selection
from wdsray.reader.recipe import Recipe
from wdsray.reader.request import Attached, ReadRequest
from wdsray.storage.store import Shard


def request_for(
    metadata: IndexedMetadata, recipes: Sequence[Recipe], selection: Selection, seeds: Seeds
) -> ReadRequest:
    """`recipes` has the one that each leaf's samples will go through."""
    sizes = np.ones_like(selection.ids) if selection.sizes is None else selection.sizes
    groups = list(metadata.by_leaf(selection.ids))
    shards: list[Shard] = []
    parts = []
    for leaf, rows, places in groups:
        neighbours = (
            None
            if selection.neighbours is None
            else leaf.stored(selection.neighbours[places] & ROW_MASK)
        )
        part = _renumbered(
            leaf.catalog.locate(leaf.stored(rows), neighbours), leaf.catalog.named, shards
        )
        if leaf.catalog.counted:
            upcoming = selection.mark("upcoming")[places]
            leaf.catalog.expect(rows, (upcoming[upcoming > 0] - 1) & ROW_MASK)
        if leaf.rows is not leaf.stored_rows:
            part = _with(part, "key", leaf.values("__key__", rows).cast(part["key"].type))
        parts.append(part)
    samples = pa.concat_batches(parts)
    if len(parts) > 1:
        samples = arrow.take(samples, inverse([places for _, _, places in groups]))
    samples = samples.append_column("leaf", arrow.from_numbers(selection.ids >> ROW_BITS))
    samples = samples.append_column("seed", arrow.from_numbers(seeds))
    joined: dict[tuple[int | None, str], pa.Array] = {
        (None, f"__{name}__"): arrow.from_numbers(mark)
        for name, mark in selection.marks.items()
        if name != "upcoming"
    }
    for leaf, _, _ in groups:
        number = metadata.leaves.index(leaf)
        for name in (*recipes[number].joined, *leaf.rows.hidden):
            joined[number, name] = metadata.gather(selection.ids, partial(_joined, leaf, name))
    request = ReadRequest(shards, samples, joined, sizes)
    sides = (s for leaf, _, at in groups for s in _attached(leaf, request, selection, at))
    return replace(request, attached=tuple(sides))


def _with(rows: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    place = rows.schema.get_field_index(name)
    return rows.set_column(place, rows.schema.field(place), column)


def _renumbered(rows: pa.RecordBatch, listed: list[Shard], used: list[Shard]) -> pa.RecordBatch:
    """The rows with `shard` counting in `used`, to which their shards are appended."""
    numbers, renumbered = np.unique(arrow.numbers(rows["shard"]), return_inverse=True)
    rows = _with(rows, "shard", arrow.from_numbers(renumbered + len(used)))
    used += [listed[number] for number in numbers.tolist()]
    return rows


def _joined(owner: IndexedSource, column: str, leaf: IndexedSource, rows: Ints) -> pa.Array:
    return leaf.field_values(column, rows) if leaf is owner else pa.nulls(len(rows))


def _attached(
    leaf: IndexedSource, request: ReadRequest, selection: Selection, places: Ints | slice
) -> Iterator[Attached]:
    for side in leaf.rows.sides:
        rows = side.places[(selection.ids[places] & ROW_MASK) - leaf.rows.first]
        own, rows = np.arange(len(selection.ids))[places][rows >= 0], rows[rows >= 0]
        if not len(own):
            continue
        neighbours, shards = None, list[Shard]()
        if selection.neighbours is not None:
            neighbours = _neighbours(
                side, rows, (selection.neighbours[own] & ROW_MASK) - leaf.rows.first
            )
        samples = _only(side.catalog.locate(rows, neighbours), side)
        samples = _renumbered(samples, side.catalog.shards, shards)
        samples = _with(samples, "key", arrow.take(request.samples["key"], own))
        for name in ("leaf", "seed"):
            samples = samples.append_column(name, arrow.take(request.samples[name], own))
        joined = {name: arrow.take(column, own) for name, column in request.joined.items()}
        yield Attached(side.storage, own, ReadRequest(shards, samples, joined, np.ones_like(own)))


def _neighbours(side: Side, rows: Ints, neighbours: Ints) -> Ints:
    """The neighbours there, where the side shards keep the samples' order."""
    first, last = side.places[neighbours].T
    near = (
        (first >= 0)
        & (first <= rows)
        & (rows <= last)
        & (last - first <= 2 * np.ptp(neighbours, axis=1))
    )
    return np.column_stack([np.where(near, first, rows), np.where(near, last, rows)])


def _only(rows: pa.RecordBatch, side: Side) -> pa.RecordBatch:
    """Without the members that the side's `select` leaves out."""
    if len(side.fields) == len(side.catalog.summary.fields):
        return rows
    lists = rows["members"]
    keep = pc.is_in(lists.values.field("field"), pa.array(side.fields))
    before = np.append(0, np.cumsum(keep.to_numpy(zero_copy_only=False)))
    offsets = pa.array(before[arrow.numbers(lists.offsets)], pa.int32())
    return _with(
        rows, "members", pa.ListArray.from_arrays(offsets, lists.values.filter(keep), lists.type)
    )
