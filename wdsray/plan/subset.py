"""Steps that leave samples out, as `where` and `split` do, or that give pieces in their place."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.common.arrays import Floats, Ints, Mask, ranges
from wdsray.common.arrow import to_numpy, to_python
from wdsray.errors import WdsrayError, examples, warn
from wdsray.plan.groups import complain, encode
from wdsray.plan.order import ENDLESS, UNMIXED, DerivedOrder, Metadata, MixSource, Order
from wdsray.plan.selection import ROW_MASK, Selection


class Subset(DerivedOrder):
    """The samples that `keep` chooses, in the parent's order."""

    def __init__(self, parent: Order, keep: Callable[[Metadata, Ints], Mask]) -> None:
        super().__init__(parent, same_length=parent.traits.same_samples)
        if not parent.mixed:
            self.sources = (MixSource(UNMIXED, self.leaves, self),)
        self._keep = keep
        self._choice = lru_cache(2)(self._choose)

    def _choose(self, epoch: int) -> Ints:
        ids = self.parent.whole(epoch).ids
        return np.flatnonzero(self._keep(self.metadata, ids)) if len(ids) else ids

    def kept(self, epoch: int) -> Ints:
        """The parent's positions that stay."""
        return self._choice(epoch if self.traits.varies else 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self.kept(epoch))

    def at(self, epoch: int, positions: Ints) -> Selection:
        return self.parent.at(epoch, self.kept(epoch)[positions])

    def passes(self, epoch: int, counts: Ints) -> Floats:
        kept = self.kept(epoch)
        if not self.mixed:
            return (epoch + counts / max(len(kept), 1))[:, None]
        return self.parent.passes(epoch, np.append(0, kept + 1)[counts])


def piece_columns(name: str) -> tuple[str, str]:
    """The hidden columns of an expansion: the row of a sample's first piece, and their number."""
    return f"__first_{name}__", f"__count_{name}__"


class Expand(DerivedOrder):
    """Each sample's pieces in its place, one after another."""

    def __init__(self, parent: Order, name: str) -> None:
        super().__init__(parent, same_length=parent.traits.same_samples)
        if not parent.mixed:
            self.sources = (MixSource(UNMIXED, self.leaves, self),)
        self._columns = piece_columns(name)
        self._expansion = lru_cache(2)(self._expand)

    def _expand(self, epoch: int) -> tuple[Ints, Ints]:
        """The pieces' ids, and where among them each of the parent's samples ends."""
        ids = self.parent.whole(epoch).ids
        if not len(ids):
            return ids, ids
        first, count = (self.metadata.values(column, ids).to_numpy() for column in self._columns)
        return ranges(ids & ~ROW_MASK | first, count), np.cumsum(count)

    def _pieces(self, epoch: int) -> tuple[Ints, Ints]:
        return self._expansion(epoch if self.traits.varies else 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self._pieces(epoch)[0])

    def at(self, epoch: int, positions: Ints) -> Selection:
        return Selection(self._pieces(epoch)[0][positions])

    def passes(self, epoch: int, counts: Ints) -> Floats:
        ids, ends = self._pieces(epoch)
        if not self.mixed:
            return (epoch + counts / max(len(ids), 1))[:, None]
        return self.parent.passes(epoch, np.searchsorted(ends, counts, side="right"))


@dataclass(frozen=True)
class Matches:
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
            return np.zeros_like(mask)  # As in a source of a mix that lacks the columns.
        gaps = pa.nulls(len(ids), pa.float64())  # NaN compares, where None would raise.
        arrays = [gaps if pa.types.is_null(array.type) else array for array in arrays]
        mask[mask] = self._call([to_numpy(array.filter(mask)) for array in arrays])
        return mask

    def _call(self, arrays: list[np.ndarray]) -> Mask:
        example = "lambda x: x > 3" if len(arrays) == 1 else "lambda a, b: (a > 3) & (b < 5)"
        advice = (
            f"where({examples(self.columns)}, test): the function gets each whole column as one "
            f"NumPy array and must return {len(arrays[0]):,} booleans, as `{example}` does"
        )
        try:
            mask = np.asarray(self.test(*arrays))
        except Exception as error:
            error.add_note(advice)
            raise
        if mask.shape != arrays[0].shape or (mask.dtype != bool and mask.size):
            raise WdsrayError(f"{advice}, but it returned {mask.dtype} of shape {mask.shape}")
        return mask


@dataclass(frozen=True)
class Share:
    """Keeps samples whose value hashes into [low, high). Adding samples moves none."""

    name: str
    columns: tuple[str, ...]
    low: float
    high: float
    seed: int
    depth: int

    def __call__(self, metadata: Metadata, ids: Ints) -> Mask:
        bits, readable = np.zeros(len(ids), np.uint64), np.ones(len(ids), bool)
        for number, column in enumerate(self.columns):
            codes, dictionary = encode(metadata.values(column, ids))
            readable &= ~metadata.unreadable(column, ids)
            if (absent := (codes < 0) & readable).any():
                fix = "give them a value, or leave them out with where() before split()"
                raise complain(metadata, ids, absent, f"have no {column!r} to split by", fix)
            hashes = [self._hash(number, value) for value in to_python(dictionary)]
            bits ^= np.array([*hashes, 0], np.uint64)[codes]
        fraction = (bits >> np.uint64(11)) / (1 << 53)
        mask = (self.low <= fraction) & (fraction < self.high) & readable
        if not mask.any() and self.low < self.high:
            warn(
                f"split: part {self.name!r} is empty, as none of the {len(np.unique(bits)):,} "
                "groups hashed into it. Try another seed, or choose its groups with where()"
            )
        return mask

    def _hash(self, number: int, value: object) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # One fraction in a new shard makes the whole column float.
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        salted = f"{'>' * self.depth}{self.seed}:{number}:{text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(salted, digest_size=8).digest())
