"""Carries batches and samples through Ray Data as Arrow rows."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.reader.read import BatchResult

_LARGE = 256 << 10
_FEWEST_COLUMNS, _MOST_COLUMNS = 4, 96
_SCALARS = {
    bytes: pa.large_binary(),
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
}


def columns_for(batches: int, batch_bytes: float) -> int:
    """Room in a row for two large arrays of each batch. Even an empty column costs Ray time."""
    return min(_FEWEST_COLUMNS + (2 * batches if batch_bytes >= _LARGE else 0), _MOST_COLUMNS)


def pack(outcomes: list[BatchResult], columns: int = _FEWEST_COLUMNS) -> pa.Table:
    """One row, since Ray Data merges and slices blocks but never rows.

    The first large arrays get one of the `columns` each, from which the object store takes them
    without a copy of ours. All rows of a Dataset must have the same number.
    """
    from ray import cloudpickle

    file, large = io.BytesIO(), list[Any]()

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE or len(large) == columns:
            return True
        large.append(buffer.raw())
        return False

    for outcome in outcomes:
        cloudpickle.dump(outcome, file, protocol=5, buffer_callback=in_band)
    large += [b""] * (columns - len(large))
    arrays = {f"array{number}": _cell(data) for number, data in enumerate(large)}
    return pa.table({"count": [len(outcomes)], "batches": _cell(file.getvalue()), **arrays})


def _cell(data: Any) -> pa.Array:
    bounds = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(data)])


def count(block: pa.Table) -> int:
    """How many batches packed rows hold."""
    return sum(block["count"].to_pylist())


def unpack(
    block: pa.Table, copy: Callable[[np.ndarray], Any] | None = np.copy
) -> Iterator[BatchResult]:
    """The batches in packed rows. Without `copy`, large arrays are read-only views of them."""
    columns = [block[name] for name in block.column_names if name.startswith("array")]
    for row, batches in enumerate(block["count"].to_pylist()):
        views = (np.frombuffer(column[row].as_buffer(), np.uint8) for column in columns)
        buffers = map(copy, views) if copy else views
        file = pa.BufferReader(block["batches"][row].as_buffer())
        for _ in range(batches):
            yield pickle.load(file, buffers=buffers)


def sample_rows(samples: Sequence[Any]) -> pa.Table:
    """One row for each sample, with every value as it is. What is no dict goes in `item`."""
    rows = [sample if isinstance(sample, Mapping) else {"item": sample} for sample in samples]
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def _column(cells: list[Any]) -> pa.Array:
    from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray

    kinds = set(map(type, cells))
    present = kinds - {type(None)}
    if not present:
        return pa.nulls(len(cells))
    if len(present) == 1:
        kind = present.pop()
        try:
            if kind in _SCALARS or issubclass(kind, np.number):
                return pa.array(cells, _SCALARS.get(kind))
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass
        if kinds == {np.ndarray} and len({(cell.dtype, cell.ndim) for cell in cells}) == 1:
            first = cells[0]
            if first.dtype.kind in "biuf" and first.ndim and all(cell.size for cell in cells):
                alike = len({cell.shape for cell in cells}) == 1
                return ArrowTensorArray.from_numpy(np.stack(cells) if alike else cells)
    return ArrowPythonObjectArray.from_objects(cells)
