"""Lays the samples of a packed batch end to end, in the rows that the plan gave them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.field_names import own_fields
from wdsray.errors import SampleError, WdsrayError, examples
from wdsray.media.values import kind_of
from wdsray.reader.collate import (
    Padding,
    as_arrays,
    as_numbers,
    check_padding,
    columns_of,
    filler,
    stacked,
)

IGNORED = -100  # The label that torch's and Hugging Face's losses leave out.

ADDED = ("position_ids", "segment_ids", "cu_seqlens")
_TARGETS = ("labels", "shift_labels")
_PLANNED = itemgetter("__row__", "__start__", "__stop__", "__length__")


class Segment(NamedTuple):
    """A sample with its `sequences`, cut to the `size` items that go in a `row`."""

    sample: Any
    sequences: dict[Any, np.ndarray]
    row: int
    size: int


@dataclass(frozen=True)
class PackedCollate:
    """The collate function of `batch_packed`. The reader gives it what `cut` made."""

    column: str
    length: int
    rows: int
    value: Padding
    split: bool

    def cut(self, sample: Any, planned: Mapping[str, Any]) -> Segment:
        """The planned part of a sample. Raises SampleError unless it has the planned length."""
        row, start, stop, length = _PLANNED(planned)
        named, fields = _fields(sample)
        sequences = {}
        for name, field in fields.items():
            if (array := _sequence(field, length)) is None:
                continue
            if len(array) != length:
                raise SampleError(
                    f"it has {len(array):,} items, but {self.column!r} says {length:,}",
                    "batch_packed() plans with that column, so compute it from these arrays with "
                    "with_column(). If this field is not to be packed, leave it out with select()",
                    field=str(name) if named else None,
                )
            sequences[name] = array[start:stop]
        if not sequences:
            held = {name: type(fields[name]).__name__ for name in own_fields(fields)}
            raise SampleError(
                f"batch_packed() finds no 1-D array among {examples(held.items(), 8)}",
                "decode() the stored tokens, or tokenize in map(), before the batch step",
            )
        return Segment(sample, sequences, row, stop - start)

    def __call__(self, segments: list[Segment]) -> Any:
        form, columns = columns_of([segment.sample for segment in segments])
        if taken := [name for name in ADDED if name in columns]:
            raise WdsrayError(f"batch_packed() would overwrite {examples(taken)}. Rename it.")
        check_padding(self.value, columns)
        layout = _layout(segments, self)
        # An empty list says nothing of its field's kind, so empty samples count only if all are.
        filled = [segment for segment in segments if segment.size] or segments[:1]
        packed = {name for segment in filled for name in segment.sequences}
        if self.split:
            _refuse_media({name: own for name, own in columns.items() if name not in packed})
        batch = {
            name: self._rows(name, filled, layout) if name in packed else stacked(name, column, [])
            for name, column in columns.items()
        }
        return batch | layout if form is dict else (*batch.values(), *layout.values())

    def _rows(
        self, name: Any, segments: list[Segment], layout: dict[str, np.ndarray]
    ) -> np.ndarray:
        items, value, used = _joined(name, segments), self.value, layout["segment_ids"] > 0
        if targets := name in _TARGETS and items.dtype.kind in "iu":
            value = value.get(name, IGNORED) if isinstance(value, Mapping) else IGNORED
            items = items.astype(np.int64) if items.dtype.kind == "u" else items
        fill = filler(value, name, items.dtype)
        rows = np.full(used.shape, fill)
        rows[used] = items
        if targets and name == "labels":  # A model would predict these from the segment before.
            rows[layout["position_ids"] == 0] = fill
        return rows


def _joined(name: Any, segments: list[Segment]) -> np.ndarray:
    """A field's arrays end to end. A list of whole numbers may stand beside one of floats."""
    arrays = [segment.sequences[name] for segment in segments if name in segment.sequences]
    kinds = {array.dtype.name for array in arrays} | (
        {"absent"} if len(arrays) < len(segments) else set()
    )
    if len(kinds) == 1:
        return np.concatenate(arrays)
    if kinds == {"int64", "float64"}:
        numbers = as_numbers([number for array in arrays for number in array.tolist()])
        if numbers is not None:
            return numbers
    raise WdsrayError(
        f"batch_packed() cannot join field {name!r}, which is "
        f"{' or '.join(sorted(kinds, reverse=True))} in the samples of one batch. Give every "
        "sample that array, with one dtype, in map(), or leave it out with select()."
    )


def _refuse_media(columns: Mapping[Any, list[Any]]) -> None:
    for name, column in columns.items():
        if any(_is_media(name, value) for value in column):
            raise WdsrayError(
                f"batch_packed(split=True) cannot cut field {name!r}, so every piece of a sample "
                "would get all of it.\nFix: pack whole samples with split=False, or leave the "
                "field out with select()"
            )


def _is_media(name: Any, value: Any) -> bool:
    """Whether a value is or holds an array, a Pillow image or a picture's or recording's bytes."""
    if isinstance(value, str | Number | None):
        return False
    if isinstance(value, bytes):
        return kind_of(str(name)) in ("image", "audio", "video")
    if isinstance(value, Mapping):
        return any(_is_media(*item) for item in value.items())
    if isinstance(value, list | tuple):
        return any(_is_media(name, item) for item in value)
    return bool(value.ndim) if hasattr(value, "ndim") else hasattr(value, "__array_interface__")


def _fields(sample: Any) -> tuple[bool, Mapping[Any, Any]]:
    """Whether a sample has fields, and those by name or position; or else itself as one."""
    if type(sample) is dict or isinstance(sample, Mapping):
        return True, sample
    return (True, dict(enumerate(sample))) if isinstance(sample, tuple) else (False, {0: sample})


def _sequence(field: Any, length: int) -> np.ndarray | None:
    """A field as a 1-D array, if it is one or is a list of numbers."""
    if type(field) is str:
        return None
    if type(field) is np.ndarray:
        return field if field.ndim == 1 else None
    if isinstance(field, list):
        if not all(issubclass(kind, Number | np.bool_) for kind in set(map(type, field))):
            return None
        return _exact(field) if field else None if length else np.empty(0, np.int64)
    arrays = as_arrays([field])
    return arrays[0] if arrays and arrays[0].ndim == 1 else None


def _exact(numbers: list[Any]) -> np.ndarray:
    array = np.array(numbers)
    rounds = array.dtype.kind == "f" and (np.abs(array) >= 2.0**53).any()
    if rounds and as_numbers(numbers) is None:
        raise SampleError(
            "batch_packed() finds a list whose numbers no one dtype holds exactly",
            "make it an array of the dtype that you want, in map()",
        )
    return array


def _layout(segments: list[Segment], shape: PackedCollate) -> dict[str, np.ndarray]:
    """The added fields. The padding at a row's end is a segment of its own, with id 0."""
    rows: list[list[int]] = [[] for _ in range(shape.rows)]
    for segment in segments:
        rows[segment.row].append(segment.size)
    sizes = [size for row in rows for size in (*row, shape.length - sum(row))]
    ids = np.array([number for row in rows for number in (*range(1, len(row) + 1), 0)], np.int64)
    counting = np.arange(shape.length, dtype=np.int64)
    return {
        "position_ids": np.concatenate([counting[:size] for size in sizes]).reshape(shape.rows, -1),
        "segment_ids": ids.repeat(sizes).reshape(shape.rows, -1),
        "cu_seqlens": np.array([0, *accumulate(filter(None, sizes))], np.int32),
    }
