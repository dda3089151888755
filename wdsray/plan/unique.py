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
from wdsray.common.arrays import Ints, Mask
from wdsray.errors import WdsrayError, examples
from wdsray.plan.order import Metadata, Order
from wdsray.plan.step import FilterStep, PlanStep, call
from wdsray.plan.subset import Subset

_BLOCK = 1 << 16  # Samples whose values are hashed at a time.
_PARTS = 64  # The hashes are sorted in parts, which takes far less memory.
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
        blocks = [slice(start, start + _BLOCK) for start in range(0, len(ids), _BLOCK)]
        scores = _scores(metadata, self.best, [ids[b] for b in blocks]) if self.best else None
        hashes = np.empty((2, len(ids)), np.uint64)
        kept, parts = np.empty(len(ids), bool), np.empty(len(ids), np.int8)
        for block in blocks:
            hashes[:, block], missing = _hashes(metadata, self.columns, ids[block])
            bad = np.logical_or.reduce([metadata.unreadable(c, ids[block]) for c in self.reads])
            kept[block] = missing & ~bad
            parts[block] = np.where(missing | bad, -1, (hashes[0, block] % _PARTS).astype(np.int8))
        for part in range(_PARTS):
            if len(places := np.flatnonzero(parts == part)):
                own = None if scores is None else scores.take(places)
                kept[places[_winners(hashes[:, places], own)]] = True
        return kept


def _winners(hashes: np.ndarray, scores: pa.Array | None) -> Ints:
    """For each distinct hash, the first place with the largest score. Gaps sort last."""
    columns = {"high": hashes[0], "low": hashes[1]}
    keys = [(name, "ascending") for name in columns]
    if scores is not None:
        columns["score"] = pc.if_else(scores.is_null(nan_is_null=True), None, scores)
        keys.append(("score", "descending"))
    order = pc.sort_indices(pa.record_batch(columns), keys).to_numpy()
    return order[np.append(True, np.diff(hashes[:, order]).any(axis=0))]


def _scores(metadata: Metadata, column: str, blocks: list[Ints]) -> pa.Array:
    scores = arrow.concat([arrow.decoded(metadata.values(column, ids)) for ids in blocks])
    kind = scores.type
    if not (arrow.is_number(kind) or pa.types.is_temporal(kind) or kind in (pa.bool_(), pa.null())):
        raise WdsrayError(
            f"unique(best={column!r}) needs numbers, but the column holds "
            f"{examples(arrow.to_python(scores.drop_null()[:6]))}.\n"
            "Fix: make numbers of them with with_column(name, fn, columns=[...])"
        )
    return scores.cast(pa.float32()) if kind == pa.float16() else scores


def _hashes(metadata: Metadata, columns: Sequence[str], ids: Ints) -> tuple[np.ndarray, Mask]:
    """Two rows of 64 bits for the samples' values, and which samples lack one in any column."""
    hashes, missing = np.zeros((len(ids), 2), np.uint64), np.zeros(len(ids), bool)
    for seed, column in enumerate(columns):
        spelled = _spelled(arrow.decoded(metadata.values(column, ids)))
        missing |= spelled.is_null().to_numpy(zero_copy_only=False)
        texts = spelled.fill_null(b"").to_numpy(zero_copy_only=False)
        digests = b"".join(map(xxh3_128_digest, texts, repeat(seed)))
        hashes ^= np.frombuffer(digests, np.uint64).reshape(-1, 2)
    return hashes.T, missing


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
