"""`tile`: a sample for each square of a large image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.read_rows import Column, PieceRows, Rows
from wdsray.common.arrays import Ints, Mask
from wdsray.common.field_names import FieldName
from wdsray.errors import WdsrayError
from wdsray.media.crops.resize import Region
from wdsray.media.cutouts import Tile
from wdsray.media.values import kind_of
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep
from wdsray.plan.subset import Expand, Subset, piece_columns
from wdsray.reader.context import Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.recipe import Recipe
from wdsray.reader.steps import AddColumns

_LEFT, _TOP, _WIDTH, _HEIGHT = (f"__tile_{name}__" for name in ("left", "top", "width", "height"))


@dataclass(frozen=True)
class TileStep(ColumnProvider, FilterStep):
    """Tiles start every `size - overlap` pixels, row by row, until they cover the image."""

    field: str
    shape: tuple[int, int]
    overlap: int = 0

    method = "tile"

    @property
    def makes_pieces(self) -> bool:
        return True

    @property
    def names(self) -> tuple[str, ...]:
        return "tile.left", "tile.top"

    @property
    def reads(self) -> tuple[str, ...]:
        return FieldName(self.field).column("height"), FieldName(self.field).column("width")

    def apply(self, source: IndexedSource) -> str:
        names = [source.stored_name(column) for column in self.reads]
        if any(kind_of(name.rpartition(".")[0]) == "video" for name in names[0].split(";")):
            raise WdsrayError(
                f"tile() cuts images, and {self.field!r} is a video. To crop its frames, use "
                "decode(video=wdsray.Video(image=wdsray.image.Crop(...)))"
            )
        sides = np.array([source.rows.whole(n).cast(pa.int64()).fill_null(0) for n in names])
        strides = np.array(self.shape)[:, None] - self.overlap
        down, across = np.maximum(-((self.overlap - sides) // strides), 1)
        fits = (sides > 0).all(0) & (sides.prod(0, float) <= source.leaf.shards.limits.pixels)
        pieces = source.expand(PieceRows(source.rows, np.where(fits, down * across, 0), "tile"))

        def corner(rows: Ints) -> Ints:
            return np.array(np.divmod(pieces.numbers[rows], across[pieces.owners[rows]])) * strides

        hidden = {
            _TOP: Column(lambda rows: pa.array(corner(rows)[0])),
            _LEFT: Column(lambda rows: pa.array(corner(rows)[1])),
            _HEIGHT: Column(lambda rows: pa.array(sides[0, pieces.owners[rows]])),
            _WIDTH: Column(lambda rows: pa.array(sides[1, pieces.owners[rows]])),
        }
        pieces.hidden += hidden
        pieces.cut_by = self.method
        pieces.columns |= hidden | {"tile.left": hidden[_LEFT], "tile.top": hidden[_TOP]}
        for name, side in zip(names, self.shape, strict=True):
            pieces.columns[name] = _constant(side)
        return f"tile({self.field!r}, {self.shape}, {self.overlap})"

    def adjusted(self, recipe: Recipe, source: IndexedSource) -> Recipe:
        """The cut moves into `decode`, so that a transform there works on the tile."""
        marks = [step for step in recipe.steps if isinstance(step, CutTile)]
        if not marks or not recipe.decoders:
            return recipe
        if any(decoder.centres for decoder in recipe.decoders):
            raise WdsrayError(
                "Crop(center=) takes places in the whole image, but tile() has cut that up. Use "
                "one of the two"
            )
        field, own = FieldName(recipe.stored_name(self.field)), _attached_to_tiles(source.rows)
        steps = (
            _DecodeTile(step.decoder, step.counted, field=field, shape=self.shape, own=own)
            if isinstance(step, Decode)
            else step
            for step in recipe.steps
            if step not in marks
        )
        return replace(recipe, steps=tuple(steps))

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Expand(Subset(parent, self._keep), "tile")

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        keep = metadata.values(piece_columns("tile")[1], ids).to_numpy() > 0
        if not keep.all():
            bad, column = ids[~keep], self.reads[0]
            metadata.values(column, bad)  # This reports those that are unreadable.
            problem = "tile() finds no image, or one with more pixels than Limits allows"
            fix = "leave it out with where() before tile(), or pass read(limits=...)"
            metadata.reject(bad[~metadata.unreadable(column, bad)], self.field, problem, fix)
        return keep


def _attached_to_tiles(rows: Rows) -> frozenset[str]:
    """The fields that were attached after `tile`, and so may each be a tile's own."""
    level = rows
    while isinstance(level, PieceRows) and level.cut_by != TileStep.method:
        level = level.parent
    before = len(level.parent.sides) if isinstance(level, PieceRows) else len(rows.sides)
    return frozenset(name for side in rows.sides[before:] for name in side.fields)


def _constant(value: int) -> Column:
    return Column(lambda rows: pa.repeat(value, len(rows)))


@dataclass(frozen=True)
class CutTile(AddColumns):
    """Marks a recipe as one of tiles. It is left there only if nothing is decoded."""

    field: str = ""

    @property
    def text(self) -> str:
        return f"cut({self.field})"

    def __call__(self, sample: Any, context: Context) -> Any:
        if sample.get(FieldName(self.field).find(sample)) is not None:
            raise WdsrayError(f"tile() cuts {self.field!r} as it is decoded: add decode()")
        return sample


@dataclass(frozen=True, kw_only=True)
class _DecodeTile(Decode):
    field: FieldName
    shape: tuple[int, int]
    own: frozenset[str]

    def tile(self, context: Context) -> Tile:
        joined, (height, width) = context.joined, self.shape
        left, top = joined[_LEFT], joined[_TOP]
        region = Region(left, top, left + width, top + height)
        return Tile(self.field, region, (joined[_WIDTH], joined[_HEIGHT]), self.own)
