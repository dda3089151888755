"""The fields of other shards, added to samples by key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.indexed import ColumnProvider, IndexedSource, ShardSource
from wdsray.columns.read_rows import Column, PieceRows, Rows, Side
from wdsray.columns.tables import matching
from wdsray.common.arrays import Ints, Mask
from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError, examples, warn
from wdsray.media.audio_video.segments import CHUNK_OF
from wdsray.plan.groups import Missing, complain
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, Record, call, record_of
from wdsray.plan.subset import Subset
from wdsray.storage.urls import redact


@dataclass(frozen=True)
class Attach(ColumnProvider):
    other: ShardSource

    @property
    def name(self) -> str:
        return examples(map(redact, self.other.shards.urls), 3)

    @property
    def hidden(self) -> tuple[str, str]:
        """Two columns: each sample's row in the other shards or -1, and some of their keys."""
        tag = digest(repr((self.other.shards.urls, self.other.shards.rule)), 8)
        return f"__match_{tag}__", f"__keys_{tag}__"

    def apply(self, source: IndexedSource) -> str:
        catalog, recipe = source.open(self.other), self.other.recipe
        stored = catalog.summary.fields
        fields = tuple(name for name in stored if recipe.needed is None or name in recipe.needed)
        if stored and not fields:
            raise WdsrayError(f"attach(): select() keeps none of the fields {examples(stored)}")
        if clash := [name for name in fields if name in source.fields]:
            raise WdsrayError(
                f"attach(): both the samples and {self.name} have the field {examples(clash)}.\n"
                "Fix: attach only the new fields, with attach(other.select(...))"
            )
        keys = catalog.values("__key__", np.arange(len(catalog))).cast(pa.large_string())
        coded = keys.dictionary_encode()
        if len(coded.dictionary) < len(keys):
            repeated = np.flatnonzero(np.bincount(coded.indices.to_numpy()) > 1)
            raise WdsrayError(
                f"attach(): {len(repeated):,} keys stand more than once in {self.name}, such as "
                f"{examples(coded.dictionary.take(repeated[:6]).to_pylist())}.\nFix: attach only "
                "one set of shards, and give each sample a key of its own"
            )
        del coded
        places = matching.find_keys(source.rows.whole("__key__"), keys, self.name)
        if (places >= 0).any():
            source.rows.require_stable_keys("attach", self.name)
            self._require_same_chunks(source.rows, keys, places)
        source.attach(Side(catalog, self.other.shards.storage, fields, places))
        shown, (match, like) = pa.scalar(examples(keys[:4].to_pylist(), 3)), self.hidden
        source.rows.columns[match] = Column(lambda rows: pa.array(places[rows]))
        source.rows.columns[like] = Column(lambda rows: pa.repeat(shown, len(rows)))
        return digest(repr(([s.id for s in catalog.shards], self.other.shards.rule, fields)))

    def _require_same_chunks(self, rows: Rows, keys: pa.Array, places: Ints) -> None:
        """Raise if the other shards have more chunks of a sample, and so were cut otherwise."""
        if not isinstance(rows, PieceRows) or CHUNK_OF not in rows.columns:
            return
        spare = keys.take(np.setdiff1d(np.arange(len(keys)), places))
        owners = pc.replace_substring_regex(spare, r"#\d+$", "")
        ours = rows.parent.whole("__key__").cast(keys.type)
        if len(extra := spare.filter(pc.is_in(owners, ours))):
            raise WdsrayError(
                f"attach(): {self.name} has pieces that chunk() does not make, such as "
                f"{examples(extra[:6].to_pylist())}, so its keys mean other pieces.\nFix: chunk "
                "with the size and overlap that it was written with, or write it again"
            )


@dataclass(frozen=True)
class AttachStep(FilterStep):
    """Deals with the samples that the other shards lack."""

    attach: Attach
    missing: Missing

    method = "attach"

    def record(self) -> Record:
        selects = [record_of("Select", step) for step in self.attach.other.recipe.steps]
        return super().record() | {"selects": selects}

    @property
    def text(self) -> str:
        return call(
            "attach", *(s.text for s in self.attach.other.recipe.steps), missing=self.missing
        )

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self._keep)

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        match, like = self.attach.hidden
        lacking = metadata.values(match, ids).to_numpy() < 0
        if lacking.all() or (lacking.any() and self.missing == "error"):
            fix = f"the keys there look like {metadata.values(like, ids[:1])[0].as_py()}"
            problem = complain(metadata, ids, lacking, f"are not in {self.attach.name}", fix)
            if self.missing == "error":
                raise WdsrayError(
                    f"{problem}. If they are right, pass missing='drop' to leave such samples "
                    "out, or missing='keep'"
                )
            warn(str(problem))
        return ~lacking | (self.missing == "keep")
