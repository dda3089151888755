"""Lays the samples of a packed batch end to end, in the rows that the plan gave them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.field_names import own_fields, suggestion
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
_CHANNELS = (1, 3, 4)
_PLANNED = itemgetter("__row__", "__start__", "__stop__", "__length__")


class Segment(NamedTuple):
    """A sample, and the part of it that goes in a row.

    Attributes:
        sample: All of it.
        sequences: Its arrays that have the planned length, cut to that part.
        unmatched: The lengths of its other arrays, if `fields` does not say what to pack.
        row: The row of the batch.
        size: The items in the part.
    """

    sample: Any
    sequences: dict[Any, np.ndarray]
    unmatched: dict[Any, int]
    row: int
    size: int


@dataclass(frozen=True)
class PackedCollate:
    """The collate function of `batch_packed`. The reader gives it what `cut` made.

    `images` are the fields that hold images or videos under names that do not show it.
    """

    column: str
    length: int
    rows: int
    value: Padding
    split: bool
    fields: tuple[str | int, ...] | None = None
    images: tuple[str | int, ...] = ()

    def cut(self, sample: Any, planned: Mapping[str, Any]) -> Segment:
        """The planned part of a sample. Raises SampleError unless it has the planned length."""
        row, start, stop, length = _PLANNED(planned)
        named, fields = _fields(sample)
        sequences, unmatched = {}, {}
        for name, array, required in self._arrays(fields, length):
            if len(array) == length:
                sequences[name] = array[start:stop]
            elif required:
                raise self._wrong_length(name if named else None, len(array), length)
            else:
                unmatched[name] = len(array)
        if unmatched and not sequences:
            name, items = next(iter(unmatched.items()))
            raise self._wrong_length(name if named else None, items, length)
        if not sequences:
            held = {name: type(fields[name]).__name__ for name in own_fields(fields)}
            raise SampleError(
                f"batch_packed() finds no array to pack among {examples(held.items(), 8)}",
                "decode() the stored tokens, or tokenize in map(), before the batch step. To pack "
                "images or frames, name them in fields=",
            )
        return Segment(sample, sequences, unmatched, row, stop - start)

    def _arrays(
        self, fields: Mapping[Any, Any], length: int
    ) -> Iterator[tuple[Any, np.ndarray, bool]]:
        """The fields that may be packed, as arrays, and whether each must be."""
        if self.fields is not None:
            yield from ((name, _named_array(name, fields), True) for name in self.fields)
            return
        for name, field in fields.items():
            if (array := _array(field, length)) is None:
                continue
            if array.ndim == 1:  # Tokens, labels and masks are not floats. Embeddings are.
                yield name, array, array.dtype.kind != "f" or isinstance(field, list)
            elif name not in self.images and not _is_image(name, array):
                yield name, array, False

    def _wrong_length(self, name: Any, items: int, length: int) -> SampleError:
        return SampleError(
            f"it has {items:,} items, but {self.column!r} says {length:,}",
            "batch_packed() plans with that column, so compute it from these arrays with "
            "with_column(). If this field is not to be packed, name those that are in fields=",
            field=None if name is None else str(name),
        )

    def __call__(self, segments: list[Segment]) -> Any:
        form, columns = columns_of([segment.sample for segment in segments])
        # An empty list says nothing of its field's kind, so empty samples count only if all are.
        filled = [segment for segment in segments if segment.size] or segments[:1]
        packed = {name for name in columns if self._is_packed(name, filled)}
        layout, batch, owners = _layout(segments, self), {}, {}
        check_padding(self.value, columns)
        if self.split:
            _refuse_media({name: own for name, own in columns.items() if name not in packed})
        for name, column in columns.items():
            if name in packed:
                batch[name] = self._rows(name, filled, layout)
            elif set(map(type, column)) - {type(None)} == {list}:
                batch[name], owners[f"{name}_segments"] = _end_to_end(name, column, segments)
            else:
                batch[name] = stacked(name, column, [])
        added = layout | owners
        if taken := [name for name in added if name in columns]:
            raise WdsrayError(f"batch_packed() would overwrite {examples(taken)}. Rename it.")
        return batch | added if form is dict else (*batch.values(), *added.values())

    def _is_packed(self, name: Any, segments: list[Segment]) -> bool:
        """Raises if a field has the planned length too often for chance, but not always."""
        arrays = [segment.sequences[name] for segment in segments if name in segment.sequences]
        odd = [segment for segment in segments if name in segment.unmatched]
        if not odd:
            return len(arrays) == len(segments) or any(array.ndim == 1 for array in arrays)
        if len(set(map(len, arrays))) > len(odd):
            key = _fields(odd[0].sample)[1].get("__key__")
            raise WdsrayError(
                f"batch_packed() cannot tell whether to pack field {name!r}. It is as long as "
                f"{self.column!r} says in most samples of a batch, but has "
                f"{odd[0].unmatched[name]:,} items in {repr(key) if key else 'one'}.\nFix: name "
                "the fields to pack in fields=. A sample of another length then follows on_error"
            )
        return False

    def _rows(
        self, name: Any, segments: list[Segment], layout: dict[str, np.ndarray]
    ) -> np.ndarray:
        items, value, used = _joined(name, segments), self.value, layout["segment_ids"] > 0
        if targets := name in _TARGETS and items.dtype.kind in "iu":
            value = value.get(name, IGNORED) if isinstance(value, Mapping) else IGNORED
            items = items.astype(np.int64) if items.dtype.kind == "u" else items
        fill = filler(value, name, items.dtype)
        rows = np.full((*used.shape, *items.shape[1:]), fill)
        rows[used] = items
        if targets and name == "labels":  # A model would predict these from the segment before.
            rows[layout["position_ids"] == 0] = fill
        return rows


def _joined(name: Any, segments: list[Segment]) -> np.ndarray:
    """A field's arrays end to end. A list of whole numbers may stand beside one of floats."""
    arrays = [segment.sequences[name] for segment in segments if name in segment.sequences]
    forms = {(array.dtype.name, array.shape[1:]) for array in arrays}
    kinds = {f"{dtype} items of shape {shape}" if shape else dtype for dtype, shape in forms}
    kinds |= {"absent"} if len(arrays) < len(segments) else set()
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


def _end_to_end(name: Any, lists: list[Any], segments: list[Segment]) -> tuple[Any, np.ndarray]:
    """The items of all samples' lists as one column, and each item's row and segment id."""
    items = [item for own in lists for item in own or ()]
    rows = np.array([segment.row for segment in segments], np.int64)
    ids = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    owners = np.column_stack([rows, ids]).repeat([len(own or ()) for own in lists], axis=0)
    return stacked(name, items, []) if items else items, owners


def _is_image(name: Any, array: np.ndarray) -> bool:
    """Whether its name or its shape says so. Its height may be the sample's length by chance."""
    has_channels = array.ndim > 2 and (array.shape[-1] in _CHANNELS or array.shape[-3] == 3)
    return has_channels or kind_of(str(name)) in ("image", "video")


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


def _array(field: Any, length: int) -> np.ndarray | None:
    """A field as an array with an axis, if it is one or is a list of numbers."""
    if type(field) is str:
        return None
    if type(field) is np.ndarray:
        return field if field.ndim else None
    if isinstance(field, list):
        if not all(issubclass(kind, Number | np.bool_) for kind in set(map(type, field))):
            return None
        return _exact(field) if field else None if length else np.empty(0, np.int64)
    arrays = as_arrays([field])
    return arrays[0] if arrays and arrays[0].ndim else None


def _named_array(name: Any, fields: Mapping[Any, Any]) -> np.ndarray:
    """A field that `fields` names. It may also be a list of lists of numbers."""
    if (array := _array(field := fields.get(name), 0)) is not None:
        return array
    with suppress(ValueError):  # The lists are ragged.
        if isinstance(field, list) and (nested := np.array(field)).dtype.kind in "biuf":
            return nested
    found = "absent" if field is None else f"a {type(field).__name__} and no array of numbers"
    raise SampleError(
        f"batch_packed(fields=) names it, but it is {found}",
        suggestion(str(name), map(str, fields)) or "make it an array, with decode() or in map()",
        field=str(name),
    )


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
