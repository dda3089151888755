"""Carries batches and samples through Ray Data as Arrow rows."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.engine.reading import Outcome

# Large arrays get a column each, which the object store takes without a copy of ours.
_ARRAYS = ("array0", "array1", "array2", "array3")
_LARGE = 256 << 10
_SCALARS = {
    bytes: pa.large_binary(),
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
}


def pack(outcomes: list[Outcome]) -> pa.Table:
    """One row, since Ray Data merges and slices blocks but never rows."""
    from ray import cloudpickle

    large: list[Any] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE or len(large) == len(_ARRAYS):
            return True
        large.append(buffer.raw())
        return False

    head = cloudpickle.dumps(outcomes, protocol=5, buffer_callback=in_band)
    cells = [head, *large, *[b""] * (len(_ARRAYS) - len(large))]
    return pa.table(list(map(_cell, cells)), names=["batches", *_ARRAYS])


def _cell(data: Any) -> pa.Array:
    bounds = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(data)])


def unpack(block: pa.Table, *, copy: bool = True) -> Iterator[Outcome]:
    """The batches in packed rows. Without `copy`, large arrays are read-only views of them."""
    for row in range(len(block)):
        buffers = [np.frombuffer(block[name][row].as_buffer(), np.uint8) for name in _ARRAYS]
        buffers = [buffer.copy() for buffer in buffers] if copy else buffers
        yield from pickle.loads(block["batches"][row].as_buffer(), buffers=buffers)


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
