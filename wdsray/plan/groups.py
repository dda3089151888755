"""Turns columns into groups of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.common.arrays import Ints, Mask
from wdsray.common.arrow import to_python
from wdsray.errors import WdsrayError, examples
from wdsray.plan.order import Metadata

Missing = Literal["error", "drop", "keep"]


def encode(values: pa.Array) -> tuple[Ints, pa.Array]:
    """A code for each value, and the values that the codes index. Missing values get -1."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_null(values.type):
        return np.full(len(values), -1), values[:0]
    coded = values.dictionary_encode()
    indices = coded.indices.fill_null(-1) if coded.null_count else coded.indices
    return indices.to_numpy(), coded.dictionary


def complain(metadata: Metadata, ids: Ints, lacking: Mask, problem: str, fix: str) -> WdsrayError:
    """The error for samples that lack something, with a count and examples."""
    some = metadata.frame((), ids[lacking][:6])
    return WdsrayError(
        f"{lacking.sum():,} of {len(ids):,} samples {problem}, such as {examples(some['__key__'])} "
        f"(the first is in shard {some['__url__'][0]!r}).\nFix: {fix}"
    )


def group_codes(metadata: Metadata, columns: Sequence[str], ids: Ints, missing: Missing) -> Ints:
    """One code per sample, equal where all columns are equal; -1 for samples to leave out."""
    combined = None
    for column in columns:
        codes, _ = encode(metadata.values(column, ids))
        if (absent := codes < 0).any():
            absent &= ~metadata.unreadable(column, ids)
            if missing == "error" and absent.any():
                fix = "pass missing='drop' to leave them out, or missing='keep' to group them"
                raise complain(metadata, ids, absent, f"have no value for {column!r}", fix)
            if missing == "keep":
                codes = np.where(absent, codes.max() + 1, codes)
        if combined is not None:
            pairs = combined.astype(np.int64) * (int(codes.max(initial=0)) + 1) + codes
            codes = np.where((combined < 0) | (codes < 0), -1, encode(pa.array(pairs))[0])
        combined = codes
    assert combined is not None
    return combined


def group_hashes(metadata: Metadata, columns: Sequence[str], ids: Ints) -> Ints:
    """Like `group_codes`, but equal from call to call in one process. Groups may collide."""
    hashes = np.zeros(len(ids), np.int64)
    for column in columns:
        codes, dictionary = encode(metadata.values(column, ids))
        distinct = [*to_python(dictionary), None]  # Code -1 finds the None.
        own = [hash(repr(v) if isinstance(v, list | dict) else v) for v in distinct]
        hashes = hashes * 0x5851F42D4C957F2D + np.array(own, np.int64)[codes]
    return hashes


def group_names(metadata: Metadata, columns: Sequence[str], ids: Ints) -> list[Any]:
    """Each sample's value, or a tuple of its values if there are several columns."""
    values = [to_python(metadata.values(column, ids)) for column in columns]
    return values[0] if len(columns) == 1 else list(zip(*values, strict=True))


def members(codes: Ints) -> tuple[Ints, Ints, Ints]:
    """The places sorted by group, and each group's start and size among them.

    Groups come in order of first appearance and keep their members' order, so the result does
    not depend on how the codes were numbered. Places with code -1 belong to no group.
    """
    shifted = codes + 1
    if shifted.max(initial=0) < 1 << 16:
        shifted = shifted.astype(np.uint16)  # NumPy then sorts by radix, in linear time.
    places = np.argsort(shifted, kind="stable")
    sizes = np.bincount(shifted, minlength=1)
    starts = np.cumsum(sizes) - sizes
    present = np.flatnonzero(sizes[1:]) + 1
    present = present[np.argsort(places[starts[present]])]
    return places, starts[present], sizes[present]
