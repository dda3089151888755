"""The methods of `Samples` that add columns, or choose samples by them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from wdsray.api.chain import MISSING, Chain, Columns
from wdsray.columns.attach import Attach, AttachStep
from wdsray.columns.chunk import Chunk, Slice
from wdsray.columns.computed import AddComputed, Computed, ComputedStep
from wdsray.columns.indexed import Branch, ColumnProvider, ShardSource
from wdsray.columns.join import Duplicates, Join, JoinStep
from wdsray.columns.mixed_where import Answers, MixedWhereStep
from wdsray.columns.read_rows import PARENT
from wdsray.common import checks
from wdsray.common.field_names import PLACE
from wdsray.errors import examples
from wdsray.plan.groups import Missing
from wdsray.plan.split import SplitStep
from wdsray.plan.step import PlanStep
from wdsray.plan.where import WhereStep
from wdsray.reader.steps import AddColumns, Select, ToTuple


class ColumnMethods(Chain):
    def join(
        self,
        table: Any,
        on: str | Sequence[str] | Mapping[str, str],
        *,
        columns: Columns | None = None,
        missing: Missing = "error",
        duplicates: Duplicates = "error",
        id: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
    ) -> Self:
        """Add a table's columns, as columns and as fields. The table is read now.

        Example:
            >>> dosed = samples.join("wells.csv", on="key")
            >>> mapped = samples.join(plate_map, on={"json.plate": "plate", "json.well": "well"})

        Args:
            table: A CSV, TSV, Parquet, JSON Lines or Excel file; a folder, glob or list of such
                files; or a pandas frame, an Arrow table or a Ray Dataset.
            on: The table's column of sample keys; or a dict from our columns to the table's; or a
                list of columns that have one name in both. Many samples may share a row.
            columns: The columns to add; by default, all the others.
            missing: For samples with no row: "error", "drop" them, or "keep" them with None.
            duplicates: For samples with several rows: "error", "drop" those rows, "keep" the
                first, or "expand" to a sample for each, with the keys KEY#0, KEY#1 and so on.
            id: With "expand", a column that tells a sample's rows apart. The keys are then
                KEY#<id>, and stay the same when the table changes.
            separator: A text file's separator, where it cannot be told.
            decimal: Its decimal mark, likewise.
            sheet: The name of a workbook's sheet, where several have the columns.

        Returns:
            New `Samples`.
        """
        from wdsray.columns.tables.table import Table

        checks.one_of("missing", missing, MISSING)
        checks.one_of("duplicates", duplicates, (*MISSING, "expand"))
        if id is not None:
            [id] = checks.names("id", [id])
            if duplicates != "expand":
                raise ValueError(
                    f"id={id!r} names the pieces of duplicates='expand': pass that too"
                )
        wanted = None if columns is None else checks.names("columns", columns, empty=True)
        pairs, storage = _pairs(on), self._pipeline.branches()[0].leaf.shards.storage
        read = Table(table, list(pairs.values()), storage, separator, sheet)
        join = Join.of(read, pairs, wanted, duplicates, decimal, id)
        self._refuse_known("join", join.names, "choose with columns=")
        return self._add(lambda _: join, JoinStep(join, missing), AddColumns(join.names))

    def attach(self, other: Chain, *, missing: Missing = "error") -> Self:
        """Add the fields of other shards by key, however those are sharded or ordered.

        Example:
            >>> wdsray.write(samples.decode().map(embed).select("embedding.npy"), "embeddings")
            >>> both = samples.attach(wdsray.read("embeddings"))

        Args:
            other: What `read` gave, as it is or after `select`.
            missing: For samples that it lacks: "error", "drop" them, or "keep" them as they are.

        Returns:
            New `Samples`, whose content steps all see the attached fields.
        """
        if not isinstance(other, ColumnMethods):
            raise TypeError(f"attach(): give Samples, as in wdsray.read(...), not {other!r:.80}")
        checks.one_of("missing", missing, MISSING)
        for step in (s for b in self._pipeline.branches() for s in b.leaf.recipe.steps):
            if isinstance(step, Select | ToTuple):
                raise ValueError(f"{step.text} would drop the fields: put attach() before it")
        side, steps = other._pipeline.root, other._pipeline.all_steps()
        if not isinstance(side, ShardSource) or any(type(step) is not Select for _, step in steps):
            raise ValueError(
                "attach(): give shards as read() gives them, or after select(). Other steps go "
                "after attach(), where they see the fields of both"
            )
        attach = Attach(side)
        return self._add(lambda _: attach, AttachStep(attach, missing))

    def with_column(self, name: str, fn: Callable[[Any], Any]) -> Self:
        """Add a column, and a field, that a function computes from each sample.

        It is computed once and cached, and again when the function, the steps before it or a
        shard changes. Samples for which it fails follow `on_error`.

        Example:
            >>> measured = samples.decode().with_column("mean", lambda s: s["png"].mean())
            >>> bright = measured.where("mean", lambda mean: mean > 100)

        Args:
            name: The column's name.
            fn: Takes a sample, after the content steps so far, and returns a small value.

        Returns:
            New `Samples`.
        """
        [name], fn = checks.names("name", [name]), checks.function("fn", fn)
        self._refuse_known("with_column", [name], "choose another name")
        ends = (step for b in self._pipeline.branches() for step in b.leaf.recipe.steps[-1:])
        field = None if any(isinstance(step, ToTuple) for step in ends) else AddComputed((name,))
        return self._add(lambda branch: Computed.of(name, fn, branch), ComputedStep(name), field)

    def chunk(
        self, column: str, size: float, overlap: float = 0, *, fields: Columns | None = None
    ) -> Self:
        """Make a sample of each piece of a long one, with the keys KEY#0, KEY#1 and so on.

        From here on, `column` is the length of the piece, and the columns "chunk.start" and
        "chunk.stop" say where it lies. Recordings and videos are decoded only there.

        Example:
            >>> windows = recordings.chunk("wav.duration", 30, overlap=5).decode()
            >>> blocks = documents.chunk("npy.length", 2048).decode()

        Args:
            column: The length of each sample, in tokens, seconds or frames.
            size: The length of a piece. The last may be shorter.
            overlap: How much of the piece before it each one repeats.
            fields: The arrays, lists or texts to cut. By default, every array and list that is
                as long as `column` says.

        Returns:
            New `Samples`.
        """
        [column] = checks.names("column", [column])
        amounts = checks.amount("size", size), checks.amount("overlap", overlap, zero=True)
        size, overlap = (int(amount) if amount.is_integer() else amount for amount in amounts)
        if overlap >= size:
            raise ValueError(f"overlap={overlap!r}: give less than the size, {size!r}")
        chunk = Chunk(column, size, overlap)
        self._refuse_known("chunk", chunk.names, "call chunk() only once")
        named = () if fields is None else checks.names("fields", fields)
        return self._add(lambda _: chunk, chunk, Slice((), column, named))

    def _refuse_known(self, method: str, names: Collection[str], fix: str) -> None:
        providers = (one for b in self._pipeline.branches() for one in b.leaf.providers)
        if twice := {*PLACE, PARENT, *(name for one in providers for name in one.names)} & {*names}:
            raise ValueError(f"{method}(): {examples(sorted(twice))} is a column already; {fix}")

    def _add(
        self,
        make: Callable[[Branch], ColumnProvider],
        step: PlanStep,
        content: AddColumns | None = None,
    ) -> Self:
        branches = iter(self._pipeline.branches())

        def extended(leaf: ShardSource) -> ShardSource:
            recipe = leaf.recipe if content is None else leaf.recipe.then(content, step.text)
            return replace(leaf, providers=(*leaf.providers, make(next(branches))), recipe=recipe)

        return type(self)(self._pipeline.each_leaf(extended).then(step))

    def where(self, column: Columns, test: Any) -> Self:
        """Keep samples by the values of columns. Batches stay full, and `len` true.

        Example:
            >>> ones = samples.where("cls", 1)
            >>> wide = samples.where(["png.width", "png.height"], lambda w, h: w >= h)

        Args:
            column: One column, or for a function, several.
            test: A value, a collection of values, or a function that gets each column as one
                NumPy array and returns an array of booleans. After a mix, it gets the samples of
                all sources together.

        Returns:
            New `Samples`.
        """
        columns = checks.names("column", column)
        if not callable(test):
            if len(columns) > 1:
                raise TypeError("where(): with several columns, give a function of as many arrays")
            many = isinstance(test, Collection) and not isinstance(test, str | bytes)
            items = list(test) if many else [test]
            test = frozenset(
                item.item() if isinstance(item, np.generic) else item for item in items
            )
            if columns == ("__source__",):
                self._require_sources(test)
        step = WhereStep(columns, test)
        if callable(test) and self._pipeline.precedes_mix(step):
            added = max(len(branch.leaf.providers) for branch in self._pipeline.branches())
            mixed = MixedWhereStep(columns, test, f"__where_{added}__")
            filters = iter([tuple(self._pipeline.filters())])
            return self._add(lambda _: Answers(mixed, next(filters, ())), mixed)
        return self._then(step)

    def _require_sources(self, names: Collection[Any]) -> None:
        sources = [branch.source for branch in self._pipeline.branches()]
        if any(sources) and (unknown := [name for name in names if name not in sources]):
            raise ValueError(
                f"where('__source__') names {examples(unknown)}, but the sources are "
                f"{examples(sources, 20)}"
            )

    def split(
        self, shares: Mapping[str, float], by: Columns | None = None, seed: int = 0
    ) -> dict[str, Self]:
        """Divide the samples by a stable hash, so that adding or moving shards moves none.

        Example:
            >>> parts = samples.split({"train": 9, "val": 1}, by="json.experiment")

        Args:
            shares: Each part's name and share. Shares are met on average.
            by: Columns whose groups stay whole. By default, the key of the stored sample, so
                that all of its pieces lie in one part.
            seed: Another gives another division.

        Returns:
            `Samples` for each name.
        """
        shares, seed = checks.amounts("shares", shares), checks.whole("seed", seed, 0)
        branches = self._pipeline.branches()
        in_pieces = any(one.makes_pieces for b in branches for one in b.leaf.providers)
        key = PARENT if in_pieces else "__key__"
        columns = (key,) if by is None else checks.names("by", by)
        edges = [0.0, *accumulate(shares.values())]
        if not edges[-1]:
            raise ValueError("split(): give at least one part a share above 0")
        depths = tuple(len(branch.find(SplitStep)) for branch in branches)
        parts = {}
        for name, (low, high) in zip(shares, pairwise(e / edges[-1] for e in edges), strict=True):
            step = SplitStep(columns, low, high, seed, name, depths, depths)
            parts[name] = self._then(step.within(slice(None)))
        return parts


def _pairs(on: Any) -> dict[str, str]:
    """From our columns to the table's."""
    if isinstance(on, str):
        return {"__key__": on}
    ours = checks.names("on", list(on) if isinstance(on, Mapping) else on)
    theirs = checks.names("on", list(on.values())) if isinstance(on, Mapping) else ours
    return dict(zip(ours, theirs, strict=True))
