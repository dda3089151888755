"""A table joined to samples, by their keys or by any columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.read_rows import Column, PieceRows, Rows
from wdsray.columns.tables import matching
from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask
from wdsray.common.field_names import PLACE
from wdsray.errors import WdsrayError, examples, warn
from wdsray.media.audio_video.segments import cell_column
from wdsray.media.values import kind_of
from wdsray.plan.groups import Missing, complain
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, Record, call
from wdsray.plan.subset import Expand, Subset

if TYPE_CHECKING:
    from wdsray.columns.tables.table import Table

Duplicates = Literal["error", "drop", "keep", "expand"]

_COMPARED = 10_000  # Samples and rows without a match, that are searched for slips of spelling.


@dataclass(frozen=True, eq=False)
class Join(ColumnProvider):
    """The table travels with the pipeline, so that no other node has to find its file.

    Attributes:
        name: What messages call the table.
        on: From our columns to the table's.
        keys: The table's columns `on` as text, with each combination once.
        kinds: The types that those had, or None for the cells of a text file.
        columns: Its other columns.
        starts: Where each combination's rows start, and the last end. None if each has one row.
        digest: Of all its values.
        markers: For each column in which text such as "#REF!" became no value, that text.
        id: The one of `columns` that gives pieces their keys.
    """

    name: str
    on: dict[str, str]
    keys: list[pa.Array]
    kinds: list[pa.DataType | None]
    columns: dict[str, pa.Array]
    starts: Ints | None
    digest: str
    markers: dict[str, pa.Array]
    id: str | None = None

    @classmethod
    def of(
        cls,
        table: Table,
        on: Mapping[str, str],
        columns: Sequence[str] | None,
        duplicates: Duplicates,
        decimal: str | None,
        id: str | None = None,
    ) -> Join:
        name, labels = repr(table.name) if table.urls else "the table", list(on.values())
        others = [c for c in table.cells.column_names if c not in labels and c not in PLACE]
        wanted = list(others if columns is None else columns)
        wanted += [] if id is None or id in wanted else [id]
        if unknown := [column for column in wanted if column not in others]:
            raise WdsrayError(
                f"join(): {name} lacks {examples(unknown)}; it has {examples(others, 20)}"
            )
        typed = table.typed(labels, decimal, wanted)
        keys = [_keys(typed[label], label, name, ours == "__key__") for ours, label in on.items()]
        arrays = {column: _plain(typed[column]) for column in wanted}
        if id is not None:
            _check_ids(keys, arrays[id], f"id={id!r} of {name}")
        markers = _markers(table, labels, arrays)
        firsts, rows, starts = _grouped(keys, duplicates)
        if firsts is not None:
            keys = [column.take(firsts) for column in keys]
            arrays = {label: column.take(rows) for label, column in arrays.items()}
            markers = {label: column.take(rows) for label, column in markers.items()}
        kinds = [None if table.files else typed[label].type for label in labels]
        bounds = [] if starts is None else [pa.array(starts)]
        digest = arrow.digest([*keys, *arrays.values(), *bounds])
        return cls(name, dict(on), keys, kinds, arrays, starts, digest, markers, id)

    @property
    def makes_pieces(self) -> bool:
        return self.starts is not None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @property
    def aliases(self) -> dict[str, str]:
        pairs = self.on.items()
        return {label: ours for ours, label in pairs if ours != label and not kind_of(label)}

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.on)

    @property
    def match_column(self) -> str:
        """The name of a hidden column: each sample's place among `keys`, or -1."""
        return f"__match_{self.digest}_{self.reads}__"

    def apply(self, source: IndexedSource) -> str:
        matches = cache(partial(self._match, source, source.rows))
        source.rows.columns[self.match_column] = Column(lambda rows: pa.array(matches()[rows]))
        places = matches
        if self.starts is not None:
            counts = np.append(np.diff(self.starts), 1)[matches()]  # One piece where it has no row.
            pieces = source.expand(PieceRows(source.rows, counts, self.match_column))
            firsts = np.append(self.starts[:-1], -1)[matches()]
            places = cache(lambda: firsts[pieces.owners] + pieces.numbers)

        def values(column: pa.Array, rows: Ints) -> pa.Array:
            found = places()[rows]
            return column.take(pa.array(found, mask=found < 0))

        for name, column in self.columns.items():
            source.rows.columns[name] = Column(partial(values, column))
            if name in source.leaf.recipe.segment_columns:
                cells = arrow.decoded(self.markers.get(name, pa.nulls(len(column), pa.string())))
                source.rows.columns[cell_column(name)] = Column(
                    partial(values, cells.fill_null(""))
                )
                source.rows.hidden.append(cell_column(name))
        if self.id is not None:
            pieces.labels = partial(values, matching.as_text(self.columns[self.id]))
        elif self.starts is not None:
            pieces.by_position = self.name
        return f"{self.match_column}{self.names}{self.id or ''}{_rounded_off(self.columns)}"

    def table_digest(self, source: IndexedSource) -> str:
        """Only the rows that the samples match count, so the table may gain rows for others."""
        rows = source.rows
        while self.match_column not in rows.columns and isinstance(rows, PieceRows):
            rows = rows.parent
        matches = rows.whole(self.match_column).to_numpy()
        used = np.bincount(matches[matches >= 0], minlength=len(self.keys[0])) > 0
        if used.all():
            return self.digest
        counts = np.ones(len(used), np.int64) if self.starts is None else np.diff(self.starts)
        arrays = [keys.filter(used) for keys in self.keys]
        arrays += [column.filter(used.repeat(counts)) for column in self.columns.values()]
        bounds = [] if self.starts is None else [pa.array(np.append(0, np.cumsum(counts[used])))]
        return arrow.digest([*arrays, *bounds])

    def _match(self, source: IndexedSource, rows: Rows) -> Ints:
        ours = [rows.whole(source.stored_name(column)) for column in self.on]
        if self.reads == ("__key__",):
            urls = partial(rows.whole, "__url__")
            found = matching.find_keys_or_files(ours[0], self.keys[0], self.name, urls)
            if (found >= 0).any():
                rows.require_stable_keys("join", self.name)
            return found
        for column, values, kind in zip(self.on, ours, self.kinds, strict=True):
            # Keys and cells have no type. Between JSON and a typed table, 7 is not "7".
            typed = (
                kind is not None and not source.is_from_key(column) and not arrow.is_json(values)
            )
            if (
                typed
                and values.null_count < len(values)
                and arrow.is_number(kind) != arrow.is_number(values.type)
            ):
                return np.full(len(rows), -1)
        return matching.find_rows(ours, self.keys)

    def spelled(self, places: Ints) -> list[Any]:
        """Some of `keys`, as the table had them."""
        columns = []
        for keys, kind in zip(self.keys, self.kinds, strict=True):
            was_number = kind is not None and arrow.is_number(kind)
            columns.append(keys.take(places).cast(kind if was_number else keys.type))
        return _combinations(columns)


@dataclass(frozen=True)
class JoinStep(FilterStep):
    """Deals with the samples that have no row in the table, and with those that have several."""

    join: Join
    missing: Missing

    method = "join"

    def record(self) -> Record:
        """A state pins the table's values apart from this, with `Join.table_digest`."""
        join = self.join
        record = super().record() | {"on": list(join.reads), "expand": join.makes_pieces}
        return record if join.id is None else record | {"id": join.id}

    @property
    def text(self) -> str:
        join = self.join
        on = None if join.reads == ("__key__",) else join.reads
        pieces = {"expand": join.makes_pieces, "id": join.id}
        return call("join", table=join.digest, missing=self.missing, on=on, **pieces)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.join.reads

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        kept = Subset(parent, self._keep)
        return kept if self.join.starts is None else Expand(kept, self.join.match_column)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        matches = metadata.values(self.join.match_column, ids).to_numpy()
        lacking = matches < 0
        if lacking.any():
            for column in self.join.on:
                metadata.values(column, ids[lacking])  # This reports the samples that are bad.
                lacking &= ~metadata.unreadable(column, ids)
        if lacking.any():
            self._explain(metadata, ids, matches, lacking)
        return (matches >= 0) | (lacking & (self.missing == "keep"))

    def _explain(self, metadata: Metadata, ids: Ints, matches: Ints, lacking: Mask) -> None:
        """Raise, or warn where the lack looks like a mistake."""
        join, some = self.join, ids[lacking][:_COMPARED]
        ours = _combinations([metadata.values(column, some) for column in join.on])
        unused = np.bincount(matches[matches >= 0], minlength=len(join.keys[0])) == 0
        theirs = join.spelled(np.flatnonzero(unused if unused.any() else ~unused)[:_COMPARED])
        twins = matching.twins(ours, theirs)
        if not twins and self.missing != "error" and not lacking.all():
            return
        ours, theirs = map(list, zip(*twins, strict=True)) if twins else (ours, theirs)
        shown = [", ".join(list(dict.fromkeys(map(repr, side)))[:3]) for side in (ours, theirs)]
        fix = (
            f"for {examples(join.on)} they have {shown[0]}, while the table's keys in "
            f"{examples(join.on.values())} look like {shown[1] or 'nothing: it has no rows'}"
            f"{'. Spell them alike, and with one type' * bool(twins)}"
        )
        problem = complain(metadata, ids, lacking, f"have no row in {join.name}", fix)
        if self.missing == "error":
            raise WdsrayError(
                f"{problem}. If both are right, pass missing='drop' to leave such samples out, or "
                "missing='keep' to give them None"
            )
        warn(str(problem))


def _markers(table: Table, on: list[str], arrays: dict[str, pa.Array]) -> dict[str, pa.Array]:
    cells = table.cells.select([*on, *(n for n in arrays if arrays[n].null_count and n not in on)])
    for label in on:
        cells = cells.filter(cells[label].is_valid())
    return {
        name: pc.if_else(arrays[name].is_null(), _plain(cells[name]), None).dictionary_encode()
        for name in cells.column_names[len(on) :]
        if table.files and cells[name].null_count < arrays[name].null_count
    }


def _combinations(columns: Sequence[pa.Array]) -> list[Any]:
    lists = list(map(arrow.to_python, columns))
    return lists[0] if len(lists) == 1 else list(zip(*lists, strict=True))


def _keys(column: pa.ChunkedArray, label: str, name: str, of_samples: bool) -> pa.Array:
    """As text. Samples' keys can only stand in a column that shows how they are spelled."""
    keys = _plain(column)
    try:
        if of_samples and pa.types.is_floating(keys.type):
            # A gap turns a frame's integers into floats, which are exact only up to a point.
            exact = 2 ** {16: 11, 32: 24, 64: 53}[keys.type.bit_width]
            if (pc.max(pc.abs(keys.cast(pa.float64()))).as_py() or 0) < exact:
                keys = keys.cast(pa.int64())
        spelled = keys.type in (pa.large_string(), pa.binary(), pa.null())
        if not of_samples or spelled or pa.types.is_integer(keys.type):
            return matching.as_text(keys)
    except pa.ArrowException:
        pass
    raise WdsrayError(
        f"join(): column {label!r} of {name} holds {column.type} values, which do not show how the "
        f"keys are spelled; load it as text, for example with dtype={{{label!r}: str}}"
    )


def _check_ids(keys: list[pa.Array], ids: pa.Array, name: str) -> None:
    """Raise unless each row has an id, which no other row of the same sample has."""
    fix = "Fix: name a column of numbers or text that tells each sample's rows apart"
    if pa.types.is_nested(ids.type):
        raise WdsrayError(f"join(): {name} holds {ids.type} values.\n{fix}")
    texts = matching.as_text(ids)
    bad = pc.or_kleene(ids.is_null(nan_is_null=True), pc.equal(texts, ""))
    rows, problem = np.flatnonzero(bad), "has no value"
    if not len(rows):
        codes = matching.combination_codes([*keys, texts])
        rows, problem = np.flatnonzero(np.bincount(codes)[codes] > 1), "is repeated for one sample"
    if len(rows):
        shown = examples(_combinations([column.take(rows[:6]) for column in (*keys, texts)]))
        raise WdsrayError(f"join(): {name} {problem} in {len(rows):,} rows: {shown}.\n{fix}")


def _plain(column: pa.ChunkedArray) -> pa.Array:
    # In a column, large_binary would mean JSON text.
    kind = {pa.large_binary(): pa.binary(), pa.string(): pa.large_string()}.get(column.type)
    return (column.cast(kind) if kind else column).combine_chunks()


def _grouped(keys: list[pa.Array], duplicates: Duplicates) -> tuple[Ints | None, ...]:
    """The first row of each combination that stays, the rows that stay, and `Join.starts`."""
    codes = matching.combination_codes(keys)
    counts = np.bincount(codes)
    if len(counts) == len(codes) and duplicates != "expand":
        return None, None, None
    rows, starts = np.argsort(codes, kind="stable"), np.append(0, np.cumsum(counts))
    firsts = rows[starts[:-1]]
    if duplicates == "error":
        repeated = firsts[counts > 1]
        raise WdsrayError(
            f"join(): {len(repeated):,} keys stand in more than one row of the table, such as "
            f"{examples(_combinations([k.take(repeated[:6]) for k in keys]))}.\nFix: pass "
            "duplicates='expand' for a sample for each row, duplicates='keep' to use the first row "
            "of each, or duplicates='drop' to use none of them"
        )
    firsts = firsts[counts == 1] if duplicates == "drop" else firsts
    return (firsts, rows, starts) if duplicates == "expand" else (firsts, firsts, None)


def _rounded_off(columns: Mapping[str, pa.Array]) -> str:
    """A digest of the integers that `arrow.digest` rounds. Saved states pin that one as it is."""
    large = (column for column in columns.values() if arrow.exceeds_floats(column))
    return "".join(arrow.digest([column.cast(pa.large_string())]) for column in large)
