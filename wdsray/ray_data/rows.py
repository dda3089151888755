"""Samples and batches as Arrow rows, and the way back to batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray

from wdsray.common import arrow
from wdsray.common.arrays import is_unpicklable_tensor
from wdsray.errors import WdsrayError, examples
from wdsray.ray_data import exact
from wdsray.reader.collate import stacked

BATCH = "__batch__"  # The number of a row's batch in its epoch.
ITEM = "item"  # A sample or a batch that is no dict.
Rows = Literal["batches", "samples"]

_SCALARS = {
    bytes: pa.large_binary(),
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
}
_OTHER_ROWS = "pass rows='batches', which takes any batch"


class Form(NamedTuple):
    """What rows do not tell of the batch that they came from.

    Attributes:
        fields: Its fields, or None if it is no dict. A block also has those of other batches.
        lists: Those that are lists, and must not become arrays.
        size: The number of its rows.
        keys: Their `__key__`, if they have one. A collate function may have reordered them.
    """

    fields: tuple[str, ...] | None
    lists: frozenset[str] = frozenset()
    size: int = 1
    keys: list[str] | None = None

    @classmethod
    def of(cls, batch: Any, rows: Rows) -> Form:
        if not _has_columns(batch, rows):
            return cls(None)
        lists = {name: value for name, value in batch.items() if isinstance(value, list)}
        if rows == "batches":
            return cls(tuple(batch), frozenset(lists))
        # Ragged arrays should be stacked if an operator evens them out.
        kept = (name for name, v in lists.items() if v and type(stacked(name, v, [])) is not list)
        return cls(tuple(batch), frozenset(kept), len(next(iter(batch.values()))), keys_of(batch))


def keys_of(batch: Mapping[str, Any]) -> list[str] | None:
    keys = batch.get("__key__")
    return keys if isinstance(keys, list) and all(isinstance(key, str) for key in keys) else None


def of_samples(samples: Sequence[Any], columns: Sequence[str] | None = None) -> pa.Table:
    """One row for each sample, with every value as it is."""
    rows = [sample if isinstance(sample, Mapping) else {ITEM: sample} for sample in samples]
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    if unknown := [name for name in columns or () if name not in names]:
        raise WdsrayError(
            f"There is no column {examples(unknown)} in these samples; they have {examples(names)}."
            "\nFix: if only some have it, name it in select(), which gives None for the others"
        )
    names = list(columns or names)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def of_batches(batches: Mapping[int, Any], rows: Rows) -> pa.Table:
    """The rows of some numbered batches. They are one table, so that Ray casts no column."""
    if rows == "batches":
        whole = (b if _has_columns(b, rows) else {ITEM: b} for b in batches.values())
        return of_samples([{**b, BATCH: n} for n, b in zip(batches, whole, strict=True)])
    parts = list(map(_columns, batches.values()))
    sizes = [len(next(iter(part.values()))) for part in parts]
    columns = {
        name: _joined([part.get(name, [None] * n) for part, n in zip(parts, sizes, strict=True)])
        for name in dict.fromkeys(chain.from_iterable(parts))
    }
    return pa.table({**columns, BATCH: np.repeat(list(batches), sizes)})


def to_batch(parts: Sequence[pa.Table], form: Form, rows: Rows) -> Any:
    """A batch from its rows, which may lie in several blocks."""
    for part in parts:
        exact.refuse_rounded(part)
    added = (name for part in parts for name in part.column_names if name != BATCH)
    present, batch = dict.fromkeys(added), {}
    own = (ITEM,) if form.fields is None else form.fields
    for name in dict.fromkeys([*(name for name in own if name in present), *present]):
        pieces = [
            _cells(part, name, rows == "batches" and name not in form.lists) for part in parts
        ]
        if name not in own and all(cell is None for piece in pieces for cell in piece):
            continue
        if rows == "batches":
            batch[name] = pieces[0][0] if _is_dense(pieces[0], 2) else _as_list(pieces[0])[0]
        elif name not in form.lists and _are_alike(pieces):
            batch[name] = np.concatenate(pieces)
        else:
            cells = [cell for piece in pieces for cell in _as_list(piece)]
            batch[name] = cells if name in form.lists else stacked(name, cells, [])
    return batch[ITEM] if form.fields is None and list(batch) == [ITEM] else batch


def _has_columns(batch: Any, rows: Rows) -> bool:
    """Where a row is a batch, another kind of mapping stays whole, to keep its type."""
    is_dict = type(batch) is dict or (rows == "samples" and isinstance(batch, Mapping))
    return is_dict and bool(batch) and all(isinstance(name, str) for name in batch)


def _columns(batch: Any) -> dict[str, Any]:
    if not _has_columns(batch, "samples"):
        raise WdsrayError(
            f"to_ray(rows='samples') needs batches that are dicts, not a {type(batch).__name__}.\n"
            f"Fix: use select() in place of to_tuple(), and return dicts from map_batches(); or "
            f"{_OTHER_ROWS}"
        )
    columns = {n: c.numpy(force=True) if hasattr(c, "detach") else c for n, c in batch.items()}
    lengths = {name: _length(column) for name, column in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise WdsrayError(
            "to_ray(rows='samples') needs a value for each sample in every column, but their "
            f"lengths are {examples(lengths.items(), 12)}.\nFix: repeat a value of the whole "
            f"batch; or {_OTHER_ROWS}"
        )
    return columns


def _length(column: Any) -> int | None:
    return len(column) if isinstance(column, list | tuple) or np.ndim(column) else None


def _is_dense(column: Any, least_axes: int = 1) -> bool:
    is_numbers = type(column) is np.ndarray and column.dtype.kind in "biuf"
    return is_numbers and column.ndim >= least_axes and column.size > 0 and column.dtype.isnative


def _are_alike(columns: Sequence[Any]) -> bool:
    return all(map(_is_dense, columns)) and len({(c.dtype, c.shape[1:]) for c in columns}) == 1


def _joined(columns: Sequence[Any]) -> pa.Array:
    if not _are_alike(columns):
        return _column([cell for column in columns for cell in column])
    whole = columns[0] if len(columns) == 1 else np.concatenate(columns)
    return ArrowTensorArray.from_numpy(whole) if whole.ndim > 1 else pa.array(whole)


def _picklable(cell: Any) -> Any:
    """Tensors that Ray could not hand on become arrays, also in lists of images."""
    if type(cell) is list and not set(map(type, cell)) <= _SCALARS.keys():
        return list(map(_picklable, cell))
    return cell.numpy(force=True) if is_unpicklable_tensor(cell) else cell


def _column(cells: list[Any]) -> pa.Array:
    kinds = set(map(type, cells))
    present = kinds - {type(None)}
    # Only text and bytes keep their gaps in NumPy.
    if len(present) == 1 and (present == kinds or present <= {str, bytes}):
        kind = present.pop()
        try:
            if kind in _SCALARS or issubclass(kind, np.number | np.bool_):
                return pa.array(cells, _SCALARS.get(kind))
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass
    if all(map(_is_dense, cells)) and len({(cell.dtype, cell.ndim) for cell in cells}) == 1:
        alike = len({cell.shape for cell in cells}) == 1
        return ArrowTensorArray.from_numpy(np.stack(cells) if alike else np.fromiter(cells, object))
    return exact.objects(list(map(_picklable, cells)))


def _cells(part: pa.Table, name: str, lists_are_arrays: bool) -> Any:
    """A column's values: an array if they are numbers or tensors without gaps, or else a list."""
    if name not in part.column_names:
        return [None] * len(part)
    column = part[name]
    is_tensor = "tensor" in getattr(column.type, "extension_name", "")
    is_number = arrow.is_number(column.type) or pa.types.is_boolean(column.type)
    if (is_tensor or is_number) and not column.null_count:
        return BlockAccessor.for_block(part).to_numpy(name)
    if lists_are_arrays and pa.types.is_nested(column.type):
        return arrow.to_python(column.combine_chunks())
    return list(map(exact.plain, column.to_pylist()))


def _as_list(cells: Any) -> list[Any]:
    return cells.tolist() if _is_dense(cells) and cells.ndim == 1 else list(cells)
