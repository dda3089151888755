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
        if callable(self.test):
            return Subset(parent, Satisfies(self.columns, self.test))
        return Subset(parent, _Matches(self.columns[0], self.test))


@dataclass(frozen=True)
class _Matches:
    """Keeps samples whose value is among `values`."""

    column: str
    values: Collection[Any]

    def __call__(self, metadata: Metadata, ids: Ints) -> Mask:
        codes, dictionary = encode(metadata.values(self.column, ids))
        distinct = [*to_python(dictionary), None]  # Code -1 finds the None.
        hits = [not isinstance(v, list | dict) and v in self.values for v in distinct]
        mask = np.array(hits)[codes] & ~metadata.unreadable(self.column, ids)
        if not mask.any() and self.column != "__source__":
            warn(
                f"where({self.column!r}, {examples(self.values)}) keeps no sample; the column "
                f"holds {examples(distinct[:-1])}"
            )
        return mask


@dataclass(frozen=True)
class Satisfies:
    """Keeps the samples that `test` chooses, given one array for each column."""

    columns: tuple[str, ...]
    test: Callable[..., Any]

    def __call__(self, metadata: Metadata, ids: Ints) -> Mask:
        arrays = [metadata.values(column, ids) for column in self.columns]
        mask = ~np.logical_or.reduce([metadata.unreadable(column, ids) for column in self.columns])
        if all(pa.types.is_null(array.type) for array in arrays):
            return np.zeros_like(mask)
        gaps = pa.nulls(len(ids), pa.float64())  # NaN compares, where None would raise.
        arrays = [gaps if pa.types.is_null(array.type) else array for array in arrays]
        mask[mask] = self._call([to_numpy(array.filter(mask)) for array in arrays])
        if not mask.any():
            warn(f"where({examples(self.columns)}, test) keeps none of {len(ids):,} samples")
        return mask

    def _call(self, arrays: list[np.ndarray]) -> Mask:
        example = "lambda x: x > 3" if len(arrays) == 1 else "lambda a, b: (a > 3) & (b < 5)"
        advice = (
            f"where({examples(self.columns)}, test): the function gets each whole column as one "
            f"NumPy array and must return {len(arrays[0]):,} booleans, as `{example}` does"
        )
        try:
            with np.errstate(invalid="ignore"):  # Among objects, comparing a gap would warn.
                mask = np.asarray(self.test(*arrays))
        except Exception as error:
            error.add_note(advice)
            if any(isinstance(array, ExactNumbers) for array in arrays):
                error.add_note("Large integers come as Python's own. Find their gaps with x != x")
            raise
        if mask.shape != arrays[0].shape or (mask.dtype != bool and mask.size):
            raise WdsrayError(f"{advice}, but it returned {mask.dtype} of shape {mask.shape}")
        return mask
