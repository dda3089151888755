"""Column values as Arrow arrays, without changing any of them.

A column whose values are of one plain type is an array of that type. Any other, with lists,
objects or types that vary, holds each value's JSON text in a binary array, so `7` and `"7"` stay
apart and each comes back as written.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    import pandas as pd

_BLOCK = 1 << 16
_JSON = pa.large_binary()
_PLAIN = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.large_string()}


# `pa.array`, `take` and `to_numpy` import pandas, which would cost each worker and the first batch
# a third of a second. So indexing, requests and the reader use these three.
def from_numbers(values: np.ndarray) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, data])


def numbers(array: pa.Array) -> np.ndarray:
    """A read-only view of numbers without gaps."""
    return np.from_dlpack(array)


def take(rows: Any, places: np.ndarray) -> Any:
    return rows.take(from_numbers(places))


def from_python(values: Sequence[Any]) -> pa.Array:
    """An array for values that came from samples."""
    kinds = {type(value) for value in values} - {type(None)}
    kinds = {float} if kinds == {int, float} else kinds
    if not kinds:
        return pa.nulls(len(values))
    if len(kinds) == 1 and (kind := _PLAIN.get(kinds.pop())):
        try:
            return pa.array(values, kind)
        except (OverflowError, UnicodeError, pa.ArrowInvalid):
            pass  # A huge integer or a lone surrogate, which JSON text can hold.
    return _as_json(values)


def _as_json(values: Sequence[Any]) -> pa.Array:
    texts = [None if v is None else json.dumps(v, sort_keys=True, default=_plain) for v in values]
    return pa.array(texts, _JSON)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def decoded(array: pa.Array) -> pa.Array:
    """The array without dictionary encoding."""
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def concat(arrays: Sequence[pa.Array]) -> pa.Array:
    """Join the parts of a column, whose types may differ."""
    if len(arrays) == 1:
        return arrays[0]
    types = {array.type for array in arrays if array.null_count < len(array)}
    if len(types) > 1:
        return from_python([value for array in arrays for value in to_python(array)])
    kind = types.pop() if types else pa.null()
    parts = [a if a.type == kind else pa.nulls(len(a), kind) for a in arrays]
    return pa.concat_arrays(parts) if parts else pa.nulls(0)


def to_python(array: pa.Array) -> list[Any]:
    """The values. Lists of numbers, and lists of such lists of one length, are NumPy arrays."""
    array = decoded(array)
    if array.type == _JSON:
        return [None if text is None else json.loads(text) for text in array.to_pylist()]
    kind, values = array.type, array.to_pylist()
    while isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        kind = kind.value_type
    if kind != array.type and is_number(kind):
        return [value if value is None else _as_array(value, kind) for value in values]
    return values


def _as_array(value: list[Any], kind: pa.DataType) -> Any:
    try:
        return np.array(value, kind.to_pandas_dtype())
    except (TypeError, ValueError):  # Integers with a gap, or ragged lists.
        return value


def to_numpy(array: pa.Array) -> np.ndarray:
    """Numbers with NaN for gaps; anything else as objects, with None. Nothing is rounded."""
    array = decoded(array)
    has_gaps = array.null_count > 0
    if not (
        is_json(array) or pa.types.is_nested(array.type) or (has_gaps and exceeds_floats(array))
    ):
        return array.to_numpy(zero_copy_only=False)
    values = to_python(array)
    if all(type(value) in (int, float, type(None)) for value in values):
        return np.array([np.nan if v is None else v for v in values], object).view(ExactNumbers)
    return np.fromiter(values, object, len(values))


class ExactNumbers(np.ndarray):
    """Python's numbers, with NaN for gaps.

    Among objects, NumPy sorts wrongly around a NaN, and `np.unique` then misses equal values. Here
    the gaps sort last, as they do among floats.
    """

    def argsort(self, *arguments: Any, **options: Any) -> Any:
        values = np.asarray(self)
        return np.where(values != values, np.inf, values).argsort(*arguments, **options)

    def sort(self, axis: Any = -1, *arguments: Any, **options: Any) -> None:
        self[...] = np.take_along_axis(self, self.argsort(axis, kind="stable"), axis)


def exceeds_floats(array: pa.Array) -> bool:
    """Whether it holds integers that a float64 would round."""
    if not pa.types.is_integer(array.type):
        return False
    return any(abs(end or 0) > 1 << 53 for end in pc.min_max(array).as_py().values())


def to_series(array: pa.Array) -> pd.Series:
    """A pandas column in which integers with gaps stay integers."""
    import pandas as pd

    array = decoded(array)
    if array.type == _JSON or pa.types.is_nested(array.type):
        return pd.Series(np.fromiter(to_python(array), object, len(array)), dtype=object)
    if pa.types.is_integer(array.type) and array.null_count:
        if array.type == pa.uint64():
            return array.to_pandas(types_mapper=lambda _: pd.UInt64Dtype())
        return array.cast(pa.int64()).to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    return array.to_pandas()


def to_floats(array: pa.Array) -> np.ndarray | None:
    """Numbers as float64, with NaN for gaps; None if the array holds anything else."""
    if not (is_number(array.type) or pa.types.is_null(array.type)):
        return None
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_json(array: pa.Array) -> bool:
    return bool(array.type == _JSON)


def digest(arrays: Sequence[pa.Array]) -> str:
    """Of the values alone: Arrow's own bytes also depend on padding and slicing."""
    digest = hashlib.blake2b(digest_size=6)
    for array in arrays:
        for part in (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK)):
            if is_number(part.type):
                numbers = part.cast(pa.float64(), safe=False).fill_null(np.nan)
                digest.update(numbers.to_numpy().astype("<f8").tobytes())
            else:
                digest.update(_json_list(part).encode())
    return digest.hexdigest()


def _json_list(values: pa.Array) -> str:
    """What `json.dumps` gives, for plain text without a Python object for each value."""
    is_text = values.type == pa.large_string() and not values.null_count
    if not is_text or pc.match_substring_regex(values, r"[^ !#-\[\]-~]").true_count:
        return json.dumps(values.to_pylist(), default=str)
    whole = pa.LargeListArray.from_arrays([0, len(values)], values)
    return '["' + pc.binary_join(whole, pa.scalar('", "', values.type))[0].as_py() + '"]'
