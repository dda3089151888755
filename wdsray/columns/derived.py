"""`with_column(columns=)`: a column that the user's function makes from whole columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.columns import missing_columns
from wdsray.columns.computed import add_column, plain
from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.common import arrow
from wdsray.common.arrays import Mask
from wdsray.common.generators import preserved, seed_all
from wdsray.common.rng import derive
from wdsray.common.walk import generators_of
from wdsray.errors import WdsrayError, examples
from wdsray.plan.selection import ROW_BITS, ROW_MASK
from wdsray.plan.subset import Filters, kept_by
from wdsray.plan.where import call_on_columns, readable_columns


@dataclass(frozen=True)
class Derived(ColumnProvider):
    """It is made whenever a pipeline is opened, and so is never stale.

    Attributes:
        filters: For each read, the steps that decide which samples the function sees. Only the
            first read's provider has them, since it serves all reads of a mix.
    """

    name: str
    function: Callable[..., Any]
    columns: tuple[str, ...]
    filters: tuple[Filters, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def compare(self, sources: Sequence[IndexedSource]) -> None:
        if not (sources := sources[: len(self.filters)]):
            return
        for column in self.columns:
            missing_columns.check(sources, column, fatal=True)
        metadata = IndexedMetadata(list(sources), threaded=False)
        ids = kept_by(self.filters, metadata)
        arrays, readable = readable_columns(metadata, self.columns, ids)
        values = _spread(self._call(arrays), readable)
        for number, source in enumerate(sources):
            own = slice(*ids.searchsorted([number << ROW_BITS, number + 1 << ROW_BITS]).tolist())
            rows = (ids[own] & ROW_MASK) - source.rows.first
            add_column(source.rows, self.name, rows, values[own], ~readable[own])

    def apply(self, source: IndexedSource) -> str:
        values = source.rows.whole(self.name)
        exact = values.cast(pa.large_string()) if arrow.exceeds_floats(values) else values
        return f"{self.name}:{values.type}:{arrow.digest([exact])}"

    def _call(self, arrays: list[pa.Array]) -> pa.Array:
        if not (count := len(arrays[0])):
            return pa.nulls(0)
        advice = (
            f"with_column({self.name!r}, columns=[{examples(self.columns)}]): the function gets "
            f"each whole column as one NumPy array and must return {count:,} values"
        )
        with preserved(generators := generators_of(self.function)):
            seed_all(derive(0, "with_column", self.name), generators)  # So that all ranks agree.
            result = call_on_columns(self.function, arrays, advice)
        is_array = isinstance(result, list | tuple | range | pa.Array | pa.ChunkedArray)
        if not (is_array or getattr(result, "ndim", 0) > 0):
            raise WdsrayError(f"{advice}, but it returned {result!r:.80}")
        if len(result) != count:
            raise WdsrayError(f"{advice}, but it returned {len(result):,}")
        return _to_column(result)


def _spread(values: pa.Array, present: Mask) -> pa.Array:
    """The values at the places that are `present`, and nulls at the others."""
    return values if present.all() else values.take(pa.array(present.cumsum() - 1, mask=~present))


def _to_column(result: Any) -> pa.Array:
    """From a list, or an array of NumPy, pandas, Arrow or torch."""
    import pandas as pd

    if isinstance(result, pa.Array | pa.ChunkedArray):
        result = result.to_pylist()
    elif isinstance(result, np.ma.MaskedArray):
        result = result.tolist()
    elif isinstance(getattr(result, "dtype", None), pd.api.extensions.ExtensionDtype):
        result = result.astype(object)  # NumPy would make floats of integers beside a gap.
    if not isinstance(result, list | tuple | range):
        result = np.asarray(result)
        if result.dtype.kind in "biuf":
            return _numbers(result)
        if result.dtype.kind == "U" and result.ndim == 1:
            return pa.array(result, pa.large_string())
    objects = np.fromiter(result, object, len(result))
    objects[pd.isna(objects)] = None
    return arrow.from_python(list(map(plain, objects)))


def _numbers(array: np.ndarray) -> pa.Array:
    """Further axes become lists, which reach a sample as an array."""
    is_half = array.dtype == np.float16
    values = pa.array(array.astype(np.float32 if is_half else array.dtype, copy=False).ravel())
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
