"""Carries batches and samples through Ray Data as Arrow rows."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from ray import cloudpickle

from wdsray.errors import WdsrayError, examples
from wdsray.reader.result import BatchResult

_LARGE = 256 << 10
_MOST_COLUMNS = 96  # Each costs Ray time.
_SCALARS = {
    bytes: pa.large_binary(),
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
}


class Packer:
    """Puts batches in one row, since Ray Data merges and slices blocks but never rows.

    Each large array gets a column, from which the object store takes it without a copy of ours.

    Args:
        results: The first batches.
        columns: The number of such columns, where Ray may merge blocks and all must be alike.
    """

    def __init__(self, results: Iterable[BatchResult] = (), columns: int | None = None) -> None:
        self._columns, self._count = columns, 0
        self._file, self._arrays = io.BytesIO(), list[memoryview]()
        for result in results:
            self.add(result)

    @property
    def nbytes(self) -> int:
        return self._file.tell() + sum(array.nbytes for array in self._arrays)

    def add(self, result: BatchResult) -> None:
        cloudpickle.dump(result, self._file, protocol=5, buffer_callback=self._in_band)
        self._count += 1

    def row(self, **numbers: int) -> pa.Table:
        arrays = self._arrays + [memoryview(b"")] * ((self._columns or 0) - len(self._arrays))
        return pa.table(
            {
                "count": [self._count],
                **{name: [number] for name, number in numbers.items()},
                "batches": _cell(self._file.getbuffer()),
                **{f"array{number}": _cell(array) for number, array in enumerate(arrays)},
            }
        )

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE or len(self._arrays) == (self._columns or _MOST_COLUMNS):
            return True
        self._arrays.append(buffer.raw())
        return False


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


def sample_rows(samples: Sequence[Any], columns: Sequence[str] | None = None) -> pa.Table:
    """One row for each sample, with every value as it is. What is no dict goes in `item`."""
    rows = [sample if isinstance(sample, Mapping) else {"item": sample} for sample in samples]
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    if unknown := [name for name in columns or () if name not in names]:
        raise WdsrayError(
            f"There is no column {examples(unknown)} in these samples; they have {examples(names)}."
            "\nFix: if only some have it, name it in select(), which gives None for the others"
        )
    names = list(columns or names)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def batch_rows(batch: Any) -> pa.Table:
    """One row for each sample of a batch that is a dict of columns."""
    if not isinstance(batch, Mapping):
        raise WdsrayError(
            f"to_ray(rows='samples') needs batches that are dicts, not a {type(batch).__name__}."
            "\nFix: use select() in place of to_tuple(), and return dicts from map_batches()"
        )
    columns = {n: c.numpy(force=True) if hasattr(c, "detach") else c for n, c in batch.items()}
    lengths = {name: _length(column) for name, column in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise WdsrayError(
            "to_ray(rows='samples') needs a value for each sample in every column, but their "
            f"lengths are {examples(lengths.items(), 12)}.\nFix: repeat a value of the whole batch"
        )
    return pa.table({name: _column(list(column)) for name, column in columns.items()})


def _length(column: Any) -> int | None:
    return len(column) if isinstance(column, list | tuple) or np.ndim(column) else None


def _column(cells: list[Any]) -> pa.Array:
    from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray

    kinds = set(map(type, cells))
    present = kinds - {type(None)}
    if not present:
        return pa.nulls(len(cells))
    if len(present) == 1:
        kind = present.pop()
        try:
            if kind in _SCALARS or issubclass(kind, np.number | np.bool_):
                return pa.array(cells, _SCALARS.get(kind))
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass
        if kinds == {np.ndarray} and len({(cell.dtype, cell.ndim) for cell in cells}) == 1:
            first = cells[0]
            if first.dtype.kind in "biuf" and first.ndim and all(cell.size for cell in cells):
                alike = len({cell.shape for cell in cells}) == 1
                return ArrowTensorArray.from_numpy(np.stack(cells) if alike else cells)
    return ArrowPythonObjectArray.from_objects(cells)
