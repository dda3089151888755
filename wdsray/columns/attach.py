"""The fields of other shards, added to samples by key or by any columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.indexed import ColumnProvider, IndexedSource, ShardSource
from wdsray.columns.key_pattern import KeyPattern
from wdsray.columns.read_rows import Column, PieceRows, Rows, Side
from wdsray.columns.tables import matching
from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask
from wdsray.common.field_names import PLACE
from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError, examples, warn
from wdsray.index.catalog import Catalog
from wdsray.index.column_parts import readings
from wdsray.plan.groups import Missing, complain
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, Record, call, record_of
from wdsray.plan.subset import Subset
from wdsray.storage.urls import redact


@dataclass(frozen=True)
class Attach(ColumnProvider):
    """`on` leads from our columns to the other shards'. Without it, keys are matched."""

    other: ShardSource
    on: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return examples(map(redact, self.other.shards.urls), 3)

    @property
    def hidden(self) -> tuple[str, str]:
        """Two columns: each sample's row in the other shards or -1, and some of their keys."""
        tag = digest(repr((self.other.shards.urls, self.other.shards.rule, self.on)), 8)
        return f"__match_{tag}__", f"__keys_{tag}__"

    def apply(self, source: IndexedSource) -> str:
        catalog, recipe = source.open(self.other), self.other.recipe
        stored = catalog.summary.fields
        fields = tuple(name for name in stored if recipe.needs(name))
        if stored and not fields:
            raise WdsrayError(f"attach(): select() keeps none of the fields {examples(stored)}")
        if clash := [name for name in fields if name in source.fields]:
            raise WdsrayError(
                f"attach(): both the samples and {self.name} have the field {examples(clash)}.\n"
                "Fix: attach only the new fields, with attach(other.select(...)), or store them "
                "under other names, such as KEY.illumination.tif"
            )
        theirs = self._identifying(catalog)
        places = self._match(source, theirs)
        source.attach(Side(catalog, self.other.shards.storage, fields, places))
        shown, (match, like) = pa.scalar(_shown(theirs, slice(4))), self.hidden
        source.rows.columns[match] = Column(lambda rows: pa.array(places[rows]))
        source.rows.columns[like] = Column(lambda rows: pa.repeat(shown, len(rows)))
        version = [s.id for s in catalog.shards], self.other.shards.rule, fields
        return digest(repr((*version, self.on, self.other.providers) if self.on else version))

    def _identifying(self, catalog: Catalog) -> list[pa.Array]:
        """The columns that tell the other shards' samples apart, as text."""
        rows, names = Rows(catalog), list(self.on.values()) if self.on else ["__key__"]
        for pattern in self.other.providers:
            assert isinstance(pattern, KeyPattern)
            pattern.add_to(rows)
        columns = []
        for name in names:
            stored = name in PLACE or rows.has(name) or readings(name, catalog.summary.fields)
            if not stored and list(self.on or ()) != [name]:
                raise WdsrayError(f"attach(): {self.name} has no column {name!r}")
            columns.append(
                matching.as_text(arrow.decoded(rows.whole(name if stored else "__key__")))
            )
            if columns[-1].null_count:
                lacking = rows.whole("__key__").filter(columns[-1].is_null())
                raise WdsrayError(
                    f"attach(): {name!r} has no value for {examples(lacking[:6].to_pylist())} of "
                    f"{self.name}.\nFix: give each a value, or match by '__key__' in a dict"
                )
        codes = matching.combination_codes(columns)
        if len(repeated := np.flatnonzero(np.bincount(codes) > 1)):
            what = f"values of {examples(names)}" if self.on else "keys"
            firsts = np.unique(codes, return_index=True)[1][repeated[:6]]
            raise WdsrayError(
                f"attach(): {len(repeated):,} {what} stand more than once in {self.name}, such as "
                f"{_shown(columns, firsts)}.\nFix: attach only one set of shards, and give each "
                f"sample {'a value' if self.on else 'a key'} of its own"
            )
        return columns

    def _match(self, source: IndexedSource, theirs: list[pa.Array]) -> Ints:
        """Each sample's row in the other shards, or -1."""
        if self.on:
            ours = [source.rows.whole(source.stored_name(column)) for column in self.on]
            return matching.find_rows(ours, theirs)
        places = matching.find_keys(source.rows.whole("__key__"), theirs[0], self.name)
        if (places >= 0).any():
            source.rows.require_stable_keys("attach", self.name)
            self._require_same_pieces(source.rows, theirs[0], places)
        return places

    def _require_same_pieces(self, rows: Rows, keys: pa.Array, places: Ints) -> None:
        """Raise if the other shards have more pieces of a sample, and so were cut otherwise."""
        if not isinstance(rows, PieceRows) or not rows.cut_by:
            return
        spare = keys.take(np.setdiff1d(np.arange(len(keys)), places))
        owners = pc.replace_substring_regex(spare, r"#\d+$", "")
        ours = rows.parent.whole("__key__").cast(keys.type)
        if len(extra := spare.filter(pc.is_in(owners, ours))):
            raise WdsrayError(
                f"attach(): {self.name} has pieces that {rows.cut_by}() does not make, such as "
                f"{examples(extra[:6].to_pylist())}, so its keys mean other pieces.\nFix: cut "
                "with the size and overlap that it was written with, or write it again"
            )


def _shown(columns: Sequence[pa.Array], rows: Ints | slice) -> str:
    each = [(c[rows] if isinstance(rows, slice) else c.take(rows)).to_pylist() for c in columns]
    return examples(each[0] if len(each) == 1 else list(zip(*each, strict=True)), 3)


@dataclass(frozen=True)
class AttachStep(FilterStep):
    """Deals with the samples that the other shards lack."""

    attach: Attach
    missing: Missing

    method = "attach"

    def record(self) -> Record:
        selects = [record_of("Select", step) for step in self.attach.other.recipe.steps]
        record = super().record() | {"selects": selects}
        return record | {"on": self.attach.on} if self.attach.on else record

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.attach.on or ())

    @property
    def text(self) -> str:
        selects = (step.text for step in self.attach.other.recipe.steps)
        return call("attach", *selects, on=self.attach.on, missing=self.missing)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self._keep)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        match, like = self.attach.hidden
        lacking = metadata.values(match, ids).to_numpy() < 0
        bad = np.zeros(len(ids), bool)
        for column in self.reads if lacking.any() else ():
            metadata.values(column, ids[lacking])  # This reports the samples that are bad.
            bad |= metadata.unreadable(column, ids)
        lacking &= ~bad
        if lacking.all() or (lacking.any() and self.missing == "error"):
            fix = f"the keys there look like {metadata.values(like, ids[:1])[0].as_py()}"
            if self.reads:
                ours = _shown([metadata.values(c, ids[lacking][:1]) for c in self.reads], slice(1))
                fix = f"for {examples(self.reads)} they have {ours}, while {fix}"
            problem = complain(metadata, ids, lacking, f"are not in {self.attach.name}", fix)
            if self.missing == "error":
                raise WdsrayError(
                    f"{problem}. If they are right, pass missing='drop' to leave such samples "
                    "out, or missing='keep'"
                )
            warn(str(problem))
        return ~bad & (~lacking | (self.missing == "keep"))
