"""`where`: keeps samples by the values of their columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.common.arrays import Ints, Mask
from wdsray.common.arrow import ExactNumbers, to_numpy, to_python
from wdsray.errors import WdsrayError, examples, warn
from wdsray.plan.groups import encode
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, call
from wdsray.plan.subset import Subset


@dataclass(frozen=True)
class WhereStep(FilterStep):
    """`test` holds the values to keep, or is a function of one array for each column."""

    columns: tuple[str, ...]
    test: frozenset[Any] | Callable[..., Any]

    method = "where"

    @property
    def text(self) -> str:
        test = "function" if callable(self.test) else self.record()["test"]
        return call("where", *self.columns, test)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    @property
    def expects_gaps(self) -> bool:
        return not callable(self.test) and None in self.test

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, self.keep)

    def keep(self, metadata: Metadata, ids: Ints) -> Mask:
        if callable(self.test):
            return _satisfying(metadata, self.columns, ids, self.test)
        return _matching(metadata, self.columns[0], ids, self.test)


def _matching(metadata: Metadata, column: str, ids: Ints, values: Collection[Any]) -> Mask:
    codes, dictionary = encode(metadata.values(column, ids))
    distinct = [*to_python(dictionary), None]  # Code -1 finds the None.
    hits = [not isinstance(v, list | dict) and v in values for v in distinct]
    mask = np.array(hits)[codes] & ~metadata.unreadable(column, ids)
    if not mask.any() and column != "__source__":
        warn(
            f"where({column!r}, {examples(values)}) keeps no sample; the column holds "
            f"{examples(distinct[:-1])}"
        )
    return mask


def _satisfying(
    metadata: Metadata, columns: Sequence[str], ids: Ints, test: Callable[..., Any]
) -> Mask:
    arrays, mask = readable_columns(metadata, columns, ids)
    if all(pa.types.is_null(array.type) for array in arrays):
        return np.zeros_like(mask)
    example = "lambda x: x > 3" if len(arrays) == 1 else "lambda a, b: (a > 3) & (b < 5)"
    advice = (
        f"where({examples(columns)}, test): the function gets each whole column as one NumPy "
        f"array and must return {len(arrays[0]):,} booleans, as `{example}` does"
    )
    answer = np.asarray(call_on_columns(test, arrays, advice))
    if answer.shape != (len(arrays[0]),) or (answer.dtype != bool and answer.size):
        raise WdsrayError(f"{advice}, but it returned {answer.dtype} of shape {answer.shape}")
    mask[mask] = answer
    if not mask.any():
        warn(f"where({examples(columns)}, test) keeps none of {len(ids):,} samples")
    return mask


def readable_columns(
    metadata: Metadata, columns: Sequence[str], ids: Ints
) -> tuple[list[pa.Array], Mask]:
    """The columns of the samples that are not bad, and which samples those are."""
    arrays = [metadata.values(column, ids) for column in columns]
    readable = ~np.logical_or.reduce([metadata.unreadable(column, ids) for column in columns])
    return [array.filter(readable) for array in arrays], readable


def call_on_columns(function: Callable[..., Any], columns: list[pa.Array], advice: str) -> Any:
    """Give the user's function a NumPy array for each column. Its errors get `advice` as a note."""
    # Without any value there is no type. NaN compares, where None would raise.
    arrays = [to_numpy(c.cast(pa.float64()) if pa.types.is_null(c.type) else c) for c in columns]
    try:
        with np.errstate(invalid="ignore"):  # Among objects, comparing a gap would warn.
            return function(*arrays)
    except Exception as error:
        error.add_note(advice)
        if any(isinstance(array, ExactNumbers) for array in arrays):
            error.add_note("Large integers come as Python's own. Find their gaps with x != x")
        raise
