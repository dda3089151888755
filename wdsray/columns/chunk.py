"""`chunk`: a sample for each piece of a long one."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.read_rows import Column, PieceRows
from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask
from wdsray.errors import SampleError, WdsrayError, examples
from wdsray.media.audio_video.segments import CHUNK_OF, CHUNK_START, CHUNK_STOP, counted_fields
from wdsray.media.values import kind_of
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep
from wdsray.plan.subset import Expand, Subset, piece_columns
from wdsray.reader.context import Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.recipe import Recipe
from wdsray.reader.steps import AddColumns, ContentStep, Map

_WHOLE = "__chunk_whole__"
_MOST_PIECES = 10_000_000  # Of one sample. More than that means a damaged length.
_ROUNDING = 1e-9
_MOST_COLOURS = 4


@dataclass(frozen=True)
class Chunk(ColumnProvider, FilterStep):
    """Pieces start every `size - overlap`, and the last one ends with the sample."""

    column: str
    size: float
    overlap: float = 0

    method = "chunk"

    @property
    def makes_pieces(self) -> bool:
        return True

    @property
    def names(self) -> tuple[str, ...]:
        return "chunk.start", "chunk.stop"

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def needs(self, recipe: Recipe) -> list[str]:
        return _last_start(recipe.stored_name(self.column))

    def apply(self, source: IndexedSource) -> str:
        name, stride = source.stored_name(self.column), self.size - self.overlap
        lengths = self._lengths(source.rows.whole(name))
        latest = lengths  # No piece of a video begins after its last frame.
        for column in () if source.rows.has(name) else _last_start(name):
            latest = np.where((last := self._lengths(source.rows.whole(column))) < 0, lengths, last)
        counts = np.maximum(np.ceil((latest - self.overlap) / stride - _ROUNDING), 1)
        counts = np.where((lengths >= 0) & (counts <= _MOST_PIECES), counts, 0).astype(np.int64)
        pieces = source.expand(PieceRows(source.rows, counts, "chunk"))

        def start(rows: Ints) -> np.ndarray:
            return pieces.numbers[rows] * stride

        def stop(rows: Ints) -> np.ndarray:
            owners, numbers = pieces.owners[rows], pieces.numbers[rows] + 1
            return np.where(
                numbers < counts[owners], numbers * stride + self.overlap, lengths[owners]
            )

        def length(rows: Ints) -> pa.Array:
            exact = stop(rows) - start(rows)
            return pa.array(np.where(exact > self.size + 1e-6, exact, np.minimum(exact, self.size)))

        hidden = {
            CHUNK_OF: Column(lambda rows: pa.repeat(name, len(rows))),
            CHUNK_START: Column(lambda rows: pa.array(start(rows))),
            CHUNK_STOP: Column(lambda rows: pa.array(stop(rows))),
            _WHOLE: Column(lambda rows: pa.array(lengths[pieces.owners[rows]])),
        }
        pieces.hidden += hidden
        pieces.cut_by = self.method
        pieces.columns |= hidden | {
            "chunk.start": hidden[CHUNK_START],
            "chunk.stop": hidden[CHUNK_STOP],
            name: Column(length),
        }
        # Stored write jobs hold a digest of this, so it must not follow the display text.
        return f"chunk({json.dumps(self.column)}, {self.size}, overlap={self.overlap})"

    def adjusted(self, recipe: Recipe, source: IndexedSource) -> Recipe:
        return _with_slice_placed(recipe, source.fields)

    def _lengths(self, values: pa.Array) -> np.ndarray:
        """With -1 where there is none."""
        if values.null_count == len(values):
            return np.full(len(values), -1)
        if not arrow.is_number(values.type):
            raise WdsrayError(
                f"chunk(): the column {self.column!r} must hold lengths, but it holds "
                f"{examples(arrow.to_python(values.drop_null()[:6]))}"
            )
        kind = pa.int64() if pa.types.is_integer(values.type) else pa.float64()
        return values.cast(kind).fill_null(-1).to_numpy()

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Expand(Subset(parent, self._keep), "chunk")

    def _keep(self, metadata: Metadata, ids: Ints) -> Mask:
        keep = metadata.values(piece_columns("chunk")[1], ids).to_numpy() > 0
        if not keep.all():
            metadata.values(
                self.column, bad := ids[~keep]
            )  # This reports those that are unreadable.
            fix = "give it a length from 0 up, or leave it out with where() before chunk()"
            problem = "chunk() finds no usable length"
            metadata.reject(bad[~metadata.unreadable(self.column, bad)], self.column, problem, fix)
        return keep


@dataclass(frozen=True)
class Slice(AddColumns):
    """Cuts arrays and lists down to the chunk, here or after the first later step that makes any.

    Attributes:
        fields: Those to cut. Without any, all that are as long as the column says.
    """

    column: str = ""
    fields: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return f"slice({', '.join(self.fields)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        context.waiting = self
        return sample

    def attempt(self, sample: Any, context: Context) -> Any:
        bounds = [context.joined[name] for name in (CHUNK_START, CHUNK_STOP, _WHOLE)]
        if any(bound % 1 for bound in bounds):
            return sample
        start, stop, whole = map(int, bounds)

        def cut(value: Any, kinds: tuple[type, ...] = (list,)) -> Any:
            if isinstance(value, Mapping):
                return {name: cut(inner) for name, inner in value.items()}
            if axis := _image_axis(value, self.column, whole):
                if value.shape[axis] == whole:
                    context.waiting = None
                    return value[(slice(None),) * axis + (slice(start, stop),)]
            elif (type(value) in kinds or getattr(value, "ndim", 0) > 0) and len(value) == whole:
                context.waiting = None
                return value[start:stop]
            return value

        if self.fields:
            if not isinstance(sample, Mapping):
                return sample
            parts = {name: cut(sample.get(name), (list, str, bytes)) for name in self.fields}
            if any(
                part is sample.get(name) and stop - start < whole for name, part in parts.items()
            ):
                context.waiting = self
            result: Any = {**sample, **parts}
        else:
            result = tuple(map(cut, sample)) if type(sample) is tuple else cut(sample)
        return sample if context.waiting else result

    def failure(self, context: Context) -> SampleError:
        what = f"not all of {examples(self.fields)} are" if self.fields else "no array or list is"
        return SampleError(
            f"chunk() has nothing to cut: {self.column!r} is {context.joined[_WHOLE]}, and {what} "
            "of that length",
            "add decode(), with video= for a video, or correct the column. To cut text or bytes, "
            "name them with fields=",
        )


def _image_axis(value: Any, column: str, length: int) -> int:
    """The axis along which a width or a height runs. For any other length it is the first."""
    side, shape = column.rpartition(".")[2], tuple(getattr(value, "shape", ()))
    if side not in ("height", "width") or len(shape) < 2:
        return 0
    if isinstance(value, np.ndarray) and len(shape) > 2:
        channels_last = not shape[-3] <= _MOST_COLOURS < shape[-1] or length not in shape[-2:]
    else:
        channels_last = False  # One plane, or a tensor.
    return len(shape) - channels_last - (2 if side == "height" else 1)


def _with_slice_placed(recipe: Recipe, stored: Collection[str]) -> Recipe:
    """The slice waits for the first `decode`. Recordings and videos are cut by that instead."""
    steps = list(recipe.steps)
    cut = next((step for step in steps if isinstance(step, Slice)), None)
    decodes = [step for step in steps if isinstance(step, Decode)]
    if cut is None or not decodes:
        return recipe
    place = max(steps.index(cut), steps.index(decodes[0]))
    steps.remove(cut)
    column = recipe.stored_name(cut.column)
    if cut.fields or not _decoder_cuts(steps, column, stored):
        steps.insert(place, cut)
    counted = tuple(counted_fields(column))
    for number, step in enumerate(steps):
        if isinstance(step, Decode) and step.decoder.cuts(column):
            steps[number] = replace(step, counted=counted)
    return replace(recipe, steps=tuple(steps))


def _last_start(column: str) -> list[str]:
    """For the duration of videos, the column that says when their last frames appear."""
    names = (name.strip().rpartition(".") for name in column.split(";"))
    videos = [field for field, _, fact in names if fact == "duration" and kind_of(field) == "video"]
    return [";".join(f"{field}.last_start" for field in videos)] if videos else []


def _decoder_cuts(steps: Sequence[ContentStep], column: str, stored: Collection[str]) -> bool:
    """Whether a `decode` meets a recording or a video that it cuts by this column."""
    mapped = False  # A function may make one out of any field.
    for step in steps:
        mapped |= type(step) is Map
        if not (isinstance(step, Decode) and step.decoder.cuts(column)):
            continue
        if mapped or any(step.decoder.seeks(field.removesuffix(".gz")) for field in stored):
            return True
    return False
