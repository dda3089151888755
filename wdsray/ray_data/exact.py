"""Keeps values as they are through Ray Data's operators.

Ray has Arrow infer one type for each column that an operator returns. Dicts then gain each other's
keys, and their integers become floats. On the way in, NumPy turns integers with gaps into floats.
Neither happens to a column of Python objects that Ray takes for arrays and fails to stack: it
pickles them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ray.data import DataContext
from ray.data.extensions import ArrowPythonObjectArray

from wdsray.common import arrow
from wdsray.errors import WdsrayError


class ExactDict(dict):
    """A dict that Ray pickles. NumPy makes of it what it makes of any dict."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.fromiter([self], object, 1).reshape(())


class ExactList(list):
    """The same for a list that holds more than plain numbers or text."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))


class ExactTuple(tuple):
    __array__ = ExactList.__array__


_EXACT: dict[type, type] = {dict: ExactDict, list: ExactList, tuple: ExactTuple}
_PLAIN = {exact: kind for kind, exact in _EXACT.items()}


def objects(cells: Sequence[Any]) -> pa.Array:
    """A column of Python objects."""
    if not all(map(_suits_arrow, (cell for cell in cells if type(cell) in _EXACT))):
        cells = [_EXACT[type(cell)](cell) if type(cell) in _EXACT else cell for cell in cells]
    return ArrowPythonObjectArray.from_objects(cells)


def _suits_arrow(value: Any) -> bool:
    """Whether it is a list of plain values, or of such lists. Those stay fit for `np.array`."""
    if type(value) not in (list, tuple):
        return False
    scalars = {int, float, bool, str, bytes, type(None)}
    return set(map(type, value)) <= scalars or all(map(_suits_arrow, value))


def plain(cell: Any) -> Any:
    """A cell of such a column, with its own type again."""
    return _PLAIN[type(cell)](cell) if type(cell) in _PLAIN else cell


def allow_objects(context: DataContext) -> None:
    """In our own copy of a Dataset's context. Ray's default allows them too, but logs each use."""
    if context.enable_fallback_to_arrow_object_ext_type is None:
        context.enable_fallback_to_arrow_object_ext_type = True


def mergeable(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """One task's blocks, in which numbers that differ in presence or type are objects.

    Ray joins a task's blocks, and would fill the gaps or cast the numbers. If a column holds
    objects in one block, it does so in the joined one.
    """
    first: dict[str, pa.DataType] | None = None
    for block in blocks:
        if len(block):
            kinds = dict(zip(block.column_names, block.schema.types, strict=True))
            first = kinds if first is None else first
            for name, kind in (kinds | first).items():
                if arrow.is_number(kind) and kinds.get(name) != first.get(name):
                    cells = block[name].to_pylist() if name in kinds else [None] * len(block)
                    columns = dict(zip(block.column_names, block.columns, strict=True))
                    block = pa.table(columns | {name: objects(cells)})
        yield block


def refuse_rounded(block: pa.Table) -> None:
    """Raise where NumPy has rounded large integers, which Ray hands it beside gaps."""
    for name, column in zip(block.column_names, block.columns, strict=True):
        if column.type == pa.float64() and pc.any(pc.is_nan(column)).as_py():
            largest = pc.max(pc.abs(column)).as_py()
            if 2**53 <= largest <= 2**64:
                raise WdsrayError(
                    f"The column {name!r} has gaps, so Ray Data has turned its large integers into "
                    f"floats such as {largest!r}.\nFix: pass batch_format='pyarrow' to each "
                    "map_batches() after the first operator, or make the values text"
                )
