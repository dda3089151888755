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
from wdsray.reader.collate import Padding, as_arrays, columns_of, filler, stacked

_ADDED = ("position_ids", "segment_ids", "cu_seqlens")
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
        if taken := [name for name in _ADDED if name in columns]:
            raise WdsrayError(f"batch_packed() would overwrite {examples(taken)}. Rename it.")
        layout = _layout(segments, self)
        # An empty list says nothing of its field's kind, so empty samples count only if all are.
        filled = [segment for segment in segments if segment.size] or segments[:1]
        used, packed = layout["segment_ids"] > 0, {n for s in filled for n in s.sequences}
        batch = {
            name: self._rows(name, filled, used) if name in packed else stacked(name, column, [])
            for name, column in columns.items()
        }
        return batch | layout if form is dict else (*batch.values(), *layout.values())

    def _rows(self, name: Any, segments: list[Segment], used: np.ndarray) -> np.ndarray:
        arrays = [segment.sequences[name] for segment in segments if name in segment.sequences]
        kinds = {array.dtype for array in arrays}
        if len(kinds) > 1 or len(arrays) < len(segments):
            found = sorted(map(str, kinds)) + ["absent"] * (len(arrays) < len(segments))
            raise WdsrayError(
                f"batch_packed() cannot join field {name!r}, which is "
                f"{' or '.join(found)} in the samples of one batch. Give every sample that "
                "array, with one dtype, in map(), or leave it out with select()."
            )
        rows = np.full(used.shape, filler(self.value, name, kinds.pop()))
        rows[used] = np.concatenate(arrays)
        return rows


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
        return np.array(field) if field else None if length else np.empty(0, np.int64)
    arrays = as_arrays([field])
    return arrays[0] if arrays and arrays[0].ndim == 1 else None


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
