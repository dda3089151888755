"""The methods of `Samples` that add tables and side shards, or cut samples into pieces."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from wdsray.api.chain import MISSING, Chain, Columns
from wdsray.columns.attach import Attach, AttachStep
from wdsray.columns.chunk import Chunk, Slice
from wdsray.columns.indexed import Branch, ColumnProvider, ShardSource
from wdsray.columns.join import Duplicates, Join, JoinStep
from wdsray.columns.read_rows import PARENT
from wdsray.columns.tile import CutTile, TileStep
from wdsray.common import checks
from wdsray.common.field_names import PLACE
from wdsray.errors import examples
from wdsray.plan.groups import Missing
from wdsray.plan.step import PlanStep
from wdsray.reader.steps import AddColumns, Map, Select, ToTuple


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

    def attach(
        self,
        other: Chain,
        *,
        on: str | Sequence[str] | Mapping[str, str] | None = None,
        missing: Missing = "error",
    ) -> Self:
        """Add the fields of other shards by key, however those are sharded or ordered.

        Example:
            >>> wdsray.write(samples.decode().map(embed).select("embedding.npy"), "embeddings")
            >>> both = samples.attach(wdsray.read("embeddings"))

        Args:
            other: What `read` gave, as it is or after `select`.
            on: Columns to match by in place of the key, so that many samples share one of `other`,
                such as a plate's illumination image. It is decoded once for a batch. Give a column
                that holds its keys; or columns that both have; or a dict from ours to its.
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
        attach = Attach(side, None if on is None else _pairs([on] if isinstance(on, str) else on))
        return self._add(lambda _: attach, AttachStep(attach, missing))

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

    def tile(self, field: str, size: int | tuple[int, int], overlap: int = 0) -> Self:
        """Make a sample of each square of a large image, with the keys KEY#0, KEY#1 and so on.

        `decode` cuts the tile from the image, and from the sample's other images and arrays of
        that size, before any transform. Tiles run row by row, and are 0 beyond the edge. Those of
        one image in one batch share one fetch and one decode. The columns "tile.left" and
        "tile.top" say where each lies, and "__parent__" is its image's key.

        Example:
            >>> tiles = samples.tile("png", 4).decode().batch_by("__parent__")

        Args:
            field: The image, whose header gives the number of tiles.
            size: A tile's side, or its (height, width).
            overlap: How many pixels each tile shares with its neighbours.

        Returns:
            New `Samples`.
        """
        [field], overlap = checks.names("field", [field]), checks.whole("overlap", overlap, 0)
        sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        height, width = (checks.whole("size", side) for side in sides)
        if overlap >= min(height, width):
            raise ValueError(f"overlap={overlap!r}: give less than the size, {size!r}")
        for recipe in (branch.leaf.recipe for branch in self._pipeline.branches()):
            if any(isinstance(step, Map) for step in recipe.steps) or any(
                decoder.transforms for decoder in recipe.decoders
            ):
                raise ValueError(
                    "tile() cuts stored images: put it before map(), filter() and transforms, "
                    "which then work on each tile. To tile what they make, write() that first"
                )
        tile = TileStep(field, (height, width), overlap)
        self._refuse_known("tile", tile.names, "call tile() only once")
        return self._add(lambda _: tile, tile, CutTile((), field))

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


def _pairs(on: Any) -> dict[str, str]:
    """From our columns to the table's."""
    if isinstance(on, str):
        return {"__key__": on}
    ours = checks.names("on", list(on) if isinstance(on, Mapping) else on)
    theirs = checks.names("on", list(on.values())) if isinstance(on, Mapping) else ours
    return dict(zip(ours, theirs, strict=True))
