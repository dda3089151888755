"""Turns a list of samples into a batch without changing any value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.field_names import PLACE, own_fields, suggestion
from wdsray.errors import WdsrayError, examples
from wdsray.media.crops.cropper import Views

Padding = float | Mapping[Any, float]

_FLOATS = (float, np.floating)
# Booleans come first, because bool is a subclass of int.
_NUMBERS = (((bool, np.bool_), bool), ((int, np.integer), int), (_FLOATS, float))


class Columns(NamedTuple):
    """Samples of one `form` (dict, tuple or None for any other), by field name or position."""

    form: type | None
    values: dict[Any, list[Any]]

    def stacked(self, stacks: Sequence[np.ndarray] = ()) -> Any:
        """What `collate` gives. A column that is the rows of one of `stacks` is not copied."""
        unused = list(stacks)
        batch = {name: stacked(name, column, unused) for name, column in self.values.items()}
        if self.form is dict:
            return batch
        return tuple(batch.values()) if self.form is tuple else batch[0]

    def samples(self) -> list[Any]:
        """The dicts or tuples again."""
        rows = zip(*self.values.values(), strict=True)
        return list(map(dict, map(zip, repeat(self.values), rows)) if self.form is dict else rows)


def collate(samples: list[Any]) -> Any:
    """Turn a list of samples into a batch of columns, without changing any value.

    A column is a NumPy array if its values are all numbers, all booleans, or all arrays or tensors
    of one shape and dtype. Integers beside floats become floats, if those hold them exactly.
    Otherwise it is a list of the values as they were, with None where a sample lacks the field.
    Several views of an image give a column for each.

    Example:
        >>> wdsray.collate([{"cls": 0, "txt": "a"}, {"cls": 1, "txt": "b"}])
        {'cls': array([0, 1]), 'txt': ['a', 'b']}

    Args:
        samples: Dicts, tuples or anything else.

    Returns:
        A dict of columns from dicts, a tuple of columns from tuples, or else one column.
    """
    return columns_of(samples).stacked()


def pad(samples: list[Any], *, value: Padding = 0) -> Any:
    """Like `collate`, but pad arrays at the end of every axis that differs.

    Lists of numbers, such as a tokenizer gives, count as arrays. Every array field gains
    `<field>_lengths`, even when nothing needed padding: int64 of shape (B,) for 1-D arrays, and
    otherwise (B, ndim), each sample's shape.

    Example:
        >>> wdsray.pad([{"labels": [7]}, {"labels": [8, 9]}], value={"labels": -100})
        {'labels': array([[   7, -100], [   8,    9]]), 'labels_lengths': array([1, 2])}

    Args:
        samples: Dicts, tuples or arrays.
        value: What to pad with, or a dict of that by field, in which the others get 0. A name that
            matches no field is an error.

    Returns:
        The batch. For tuples the lengths follow the last column, in the order of their columns.
        Bare arrays give (padded, lengths).
    """
    form, columns = columns_of(samples)
    check_padding(value, columns)
    batch: dict[Any, Any] = {}
    lengths: dict[str, Any] = {}
    for name, column in columns.items():
        present = [item for item in column if item is not None]
        arrays = as_arrays(present) or _number_lists(present)
        if not arrays or not any(array.ndim for array in arrays):
            batch[name] = stacked(name, column, [])
            continue
        sizes = [len(array) if array.ndim == 1 else array.shape for array in arrays]
        if len(arrays) < len(column):
            rest = iter(sizes)
            batch[name] = column
            lengths[f"{name}_lengths"] = [None if item is None else next(rest) for item in column]
        else:
            batch[name] = _padded(name, arrays, value, columns.get("__key__"))
            lengths[f"{name}_lengths"] = np.array(sizes, np.int64)
    if taken := batch.keys() & lengths.keys():
        raise WdsrayError(f"pad would overwrite {examples(sorted(taken))}. Rename that field.")
    if form is dict:
        return batch | lengths
    return (*batch.values(), *lengths.values()) if form is tuple or lengths else batch[0]


def adapted(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """A collate function as the reader calls it.

    Hugging Face's make a tensor of every field, so they are not shown `__key__` and its like.
    """
    inner = function.func if isinstance(function, partial) else function
    package = (getattr(inner, "__module__", None) or "").partition(".")[0]
    return partial(_without_place, function) if package in ("transformers", "trl") else function


def _without_place(function: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    def bare(sample: Any) -> Any:
        is_dict = isinstance(sample, Mapping)
        return {name: sample[name] for name in own_fields(sample)} if is_dict else sample

    return function(list(map(bare, samples)))


def columns_of(samples: list[Any]) -> Columns:
    types = set(map(type, samples))
    if all(issubclass(kind, Mapping) for kind in types):
        if types == {dict} and len(set(map(len, samples))) == 1:
            try:
                return Columns(dict, {name: [one[name] for one in samples] for name in samples[0]})
            except KeyError:
                pass
        names = dict.fromkeys(chain.from_iterable(samples))
        return Columns(dict, {name: [sample.get(name) for sample in samples] for name in names})
    if all(issubclass(kind, tuple) for kind in types):
        if len(widths := set(map(len, samples))) > 1:
            raise WdsrayError(
                f"One batch holds tuples of lengths {examples(sorted(widths))}. "
                "Make every sample a tuple of the same length, or use dicts."
            )
        return Columns(tuple, dict(enumerate(map(list, zip(*samples, strict=True)))))
    return Columns(None, {0: list(samples)})


def stacked(name: Any, column: list[Any], stacks: list[np.ndarray]) -> Any:
    if all(type(item) is Views for item in column) and len(set(map(len, column))) == 1:
        return [stacked(name, list(view), stacks) for view in zip(*column, strict=True)]
    if name in PLACE or isinstance(column[0], str | bytes | dict | list | None):
        return column
    if arrays := as_arrays(column):
        for place, stack in enumerate(stacks):
            if len(stack) == len(arrays) and all(map(_same_view, stack, arrays)):
                return stacks.pop(place)  # No two columns may share memory.
        alike = len({(array.shape, array.dtype) for array in arrays}) == 1
        return np.stack(arrays) if alike else column
    return column if (array := as_numbers(column)) is None else array


def as_numbers(values: list[Any]) -> np.ndarray | None:
    """The values as a 1-D array, if they are numbers and one dtype holds them all exactly."""
    types = set(map(type, values))
    families = {next((f for bases, f in _NUMBERS if issubclass(t, bases)), None) for t in types}
    if len(types) == 1 and isinstance(values[0], np.number | complex):
        return np.array(values)
    if families == {int}:
        try:
            return np.array(values if types == {int} else list(map(int, values)), np.int64)
        except OverflowError:
            return None
    if families == {int, float}:
        return _as_floats(values, np.result_type(*(t for t in types if issubclass(t, _FLOATS))))
    return np.array(values) if families in ({float}, {bool}) else None


def _as_floats(values: list[Any], own: np.dtype) -> np.ndarray | None:
    """Integers and floats in the floats' `own` dtype, or in float64 if an integer needs that."""
    integers = [int(value) for value in values if not isinstance(value, _FLOATS)]
    for dtype in (own, np.promote_types(own, np.float64)):
        with suppress(OverflowError), np.errstate(over="ignore"):
            if np.array(integers, dtype).tolist() == integers:  # Python compares them exactly.
                return np.array(values, dtype)
    return None


def _same_view(row: np.ndarray, array: np.ndarray) -> bool:
    return type(array) is np.ndarray and row.__array_interface__ == array.__array_interface__


def as_arrays(column: list[Any]) -> list[np.ndarray] | None:
    """The values as NumPy arrays, if all are arrays or tensors."""
    torch = sys.modules.get("torch")  # no tensor can exist unless torch is loaded
    kinds = (np.ndarray, torch.Tensor) if torch else (np.ndarray,)
    if not all(isinstance(item, kinds) for item in column):
        return None
    try:
        return [x if isinstance(x, np.ndarray) else x.numpy(force=True) for x in column]
    except TypeError:  # sparse tensors, and dtypes that NumPy lacks, such as bfloat16
        return None


def _number_lists(column: list[Any]) -> list[np.ndarray] | None:
    """The values as 1-D arrays of one dtype, if all are lists of numbers and any has one."""
    if not all(isinstance(item, list) for item in column):
        return None
    numbers = as_numbers(list(chain.from_iterable(column)))
    if numbers is None or numbers.dtype.kind not in "iuf":
        return None
    if numbers.dtype.kind != "f" and np.can_cast(numbers.dtype, np.int64):
        numbers = numbers.astype(np.int64, copy=False)
    return np.split(numbers, np.cumsum(list(map(len, column)))[:-1])


def check_padding(value: Padding, fields: Collection[Any]) -> None:
    """Refuse a misspelt name, which would leave its field padded with 0."""
    for name in value if isinstance(value, Mapping) else ():
        if name not in fields:
            fix = suggestion(str(name), map(str, fields)) or (
                "if only some samples have it, name it in select(), which gives None for the others"
            )
            raise WdsrayError(
                f"value= names {name!r}, but this batch's fields are "
                f"{examples(own_fields(fields), 12)}.\nFix: {fix}"
            )


def filler(value: Padding, name: Any, dtype: np.dtype) -> np.ndarray:
    """What a field is padded with. It must be a value that the field can hold."""
    number = value.get(name, 0) if isinstance(value, Mapping) else value
    with np.errstate(invalid="ignore"):
        fill = np.array(number).astype(dtype)
    if dtype.kind in "biu" and fill.item() != number:
        raise WdsrayError(
            f"Padding with value={number!r} does not fit field {name!r}, which is {dtype}. "
            "Choose another value, or convert the field in map()."
        )
    return fill


def _padded(
    name: Any, arrays: list[np.ndarray], value: Padding, keys: Sequence[str] | None
) -> np.ndarray:
    first = arrays[0]
    for at, array in enumerate(arrays):
        if (array.ndim, array.dtype) != (first.ndim, first.dtype):
            one, other = (keys[0], keys[at]) if keys else (0, at)
            raise WdsrayError(
                f"pad cannot join field {name!r}: sample {one!r} is {first.dtype} {first.shape} "
                f"but {other!r} is {array.dtype} {array.shape}. "
                "Give them one dtype and one number of axes in map()."
            )
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    fill = filler(value, name, first.dtype)
    out = np.full((len(arrays), *map(max, zip(*shapes, strict=True))), fill)
    for row, array in zip(out, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return out
