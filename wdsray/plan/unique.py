"""`unique`: one sample of each value.

Values are compared by 128-bit hashes, so that a column of long texts is never in memory whole.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from wdsray.common import arrow
from wdsray.common.arrays import Floats, Ints, Mask
from wdsray.errors import WdsrayError, examples
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, call
from wdsray.plan.subset import Subset

_BLOCK = 1 << 18  # Samples whose values are hashed at a time.
_NOT_TEXT = b"\xff"  # UTF-8 has no such byte, so this keeps 7 apart from "7".


@dataclass(frozen=True)
class UniqueStep(FilterStep):
    """Of the samples that are equal in all `columns`, keeps the first with the largest `best`."""

    columns: tuple[str, ...]
    best: str | None = None

    method = "unique"

    @property
    def text(self) -> str:
        return call("unique", *self.columns, best=self.best)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.columns, self.best) if self.best else self.columns

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        if parent.traits.varies or parent.mixed:
            raise ValueError(
                "unique() keeps the same samples in every pass, but the steps before it give "
                "others in each: put it before take() and with_epoch()"
            )
        return Subset(parent, self.keep)

    def keep(self, metadata: Metadata, ids: Ints) -> Mask:
        codes, missing = _value_codes(metadata, self.columns, ids)
        scores = self._scores(metadata.values(self.best, ids)) if self.best else None
        readable = ~np.logical_or.reduce([metadata.unreadable(name, ids) for name in self.reads])
        competing = readable & ~missing
        if scores is not None:
            competing &= _is_largest(codes, np.where(competing, scores, np.nan))
        places = np.flatnonzero(competing)
        firsts = np.full(len(ids), len(ids))
        np.minimum.at(firsts, codes[places], places)
        kept = readable & missing
        kept[firsts[firsts < len(ids)]] = True
        return kept

    def _scores(self, values: pa.Array) -> Floats:
        """Floats in the order of the values, with NaN for gaps."""
        values = arrow.decoded(values)
        if pa.types.is_temporal(values.type) or arrow.exceeds_floats(values):
            values = pc.if_else(values.is_valid(), pc.rank(values, tiebreaker="dense"), None)
        elif pa.types.is_boolean(values.type):
            values = values.cast(pa.int8())
        if (scores := arrow.to_floats(values)) is None:
            raise WdsrayError(
                f"unique(best={self.best!r}) needs numbers, but the column holds "
                f"{examples(arrow.to_python(values.drop_null()[:6]))}.\n"
                "Fix: make numbers of them with with_column(name, fn, columns=[...])"
            )
        return scores


def _is_largest(codes: Ints, scores: Floats) -> Mask:
    """Whether no other score with the same code is larger. Any number is larger than NaN."""
    largest = np.full(len(codes), np.nan)
    np.fmax.at(largest, codes, scores)
    largest = largest[codes]
    return (scores == largest) | np.isnan(largest)


def _value_codes(metadata: Metadata, columns: Sequence[str], ids: Ints) -> tuple[Ints, Mask]:
    """Codes that are equal where all columns are, and which samples lack a value in any."""
    hashes, missing = np.zeros((2, len(ids)), np.uint64), np.zeros(len(ids), bool)
    for block in (slice(start, start + _BLOCK) for start in range(0, len(ids), _BLOCK)):
        for seed, column in enumerate(columns):
            values = arrow.decoded(metadata.values(column, ids[block]))
            spelled = _spelled(values)
            missing[block] |= spelled.is_null().to_numpy(zero_copy_only=False)
            texts = spelled.fill_null(b"").to_numpy(zero_copy_only=False)
            digests = b"".join(map(xxh3_128_digest, texts, repeat(seed)))
            hashes[:, block] ^= np.frombuffer(digests, np.uint64).reshape(-1, 2).T
    return _codes(*hashes), missing


def _codes(high: np.ndarray, low: np.ndarray) -> Ints:
    """Numbers the distinct pairs. Sorting by one half is far quicker, and nearly always enough."""
    order = np.argsort(high)
    if (_changes(low[order]) & ~(begins := _changes(high[order]))).any():
        order = np.lexsort((low, high))
        begins |= _changes(low[order])
    codes = np.zeros_like(order)
    codes[order[1:]] = np.cumsum(begins)
    return codes


def _changes(values: np.ndarray) -> Mask:
    return values[1:] != values[:-1]


def _spelled(values: pa.Array) -> pa.Array:
    """Bytes that are equal for equal values, whatever type each shard's column has."""
    kind = pa.large_binary()
    if values.type in (pa.string(), pa.large_string()):
        return values.cast(kind)
    if pa.types.is_integer(values.type):
        digits = values.cast(pa.large_string()).cast(kind)
        return pc.binary_join_element_wise(pa.scalar(_NOT_TEXT, kind), digits, pa.scalar(b"", kind))
    plain = arrow.to_python(values) if arrow.is_json(values) else values.to_pylist()
    return pa.array(list(map(_spelled_value, plain)), kind)


def _spelled_value(value: Any) -> bytes | None:
    if value is None or value != value:
        return None
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, float):
        return _NOT_TEXT + repr(int(value) if value.is_integer() else value).encode()
    return _NOT_TEXT + json.dumps(value, sort_keys=True, default=str).encode()
