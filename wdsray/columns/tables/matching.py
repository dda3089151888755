"""Finds each sample's row in a table, and near misses for those that have none."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.tables.file_names import rows_of_keys
from wdsray.common import arrow
from wdsray.common.arrays import Ints
from wdsray.errors import WdsrayError, examples, warn

_TEXT = pa.large_string()


def as_text(values: pa.Array) -> pa.Array:
    """Values as a table's cells spell them, so that 7 and 7.0 are both "7"."""
    if arrow.is_json(values):
        return pa.array([v if v is None else str(v) for v in arrow.to_python(values)], _TEXT)
    if pa.types.is_floating(values.type):  # Arrow would write a large whole one as 1e+10.
        values = values.cast(pa.float64()) if values.type == pa.float16() else values
        whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), 2.0**63))
        digits = values.cast(pa.int64(), safe=False).cast(_TEXT)
        return pc.if_else(whole, digits, values.cast(_TEXT))
    return values.cast(_TEXT)


def combination_codes(columns: Sequence[pa.Array]) -> Ints:
    """Codes that are equal where all columns are, numbered by first appearance."""
    codes = columns[0].dictionary_encode().indices.to_numpy().astype(np.int64)
    for column in columns[1:]:
        coded = column.dictionary_encode()
        pairs = pa.array(codes * len(coded.dictionary) + coded.indices.to_numpy())
        codes = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
    return codes


def find_rows(ours: Sequence[pa.Array], theirs: Sequence[pa.Array]) -> Ints:
    """For each sample (`ours`), the table's row (`theirs`) that is equal in all columns, or -1.

    The table's columns are text, and its rows are distinct.
    """
    if len(ours) == 1:
        return _find(ours[0], theirs[0])
    own, other = np.zeros(len(ours[0]), np.int64), np.zeros(len(theirs[0]), np.int64)
    for values, keys in zip(ours, theirs, strict=True):
        coded = keys.dictionary_encode()
        found, width = _find(values, coded.dictionary), len(coded.dictionary)
        pairs = pa.array(other * width + coded.indices.to_numpy()).dictionary_encode()
        wanted = pa.array(np.where((own < 0) | (found < 0), -1, own * width + found))
        own, other = _index_in(wanted, pairs.dictionary), _numbers(pairs.indices)
    return own  # Distinct rows get their codes in order, so a code is a row.


def _find(values: pa.Array, keys: pa.Array) -> Ints:
    if values.type in (pa.string(), _TEXT):
        return _index_in(values.cast(_TEXT), keys)
    coded = values.dictionary_encode()
    distinct = coded.dictionary
    if arrow.is_number(distinct.type) or pa.types.is_boolean(distinct.type):
        # A spreadsheet writes 0.50 and TRUE, and pandas 7.0.
        plain = pc.replace_substring_regex(pc.utf8_lower(keys), r"\.0+$|(\.\d*[1-9])0+$", r"\1")
        keys = plain if len(plain.unique()) == len(keys) else keys
    return np.append(_index_in(as_text(distinct), keys), -1)[_numbers(coded.indices)]


def _index_in(values: pa.Array, keys: pa.Array) -> Ints:
    return _numbers(pc.index_in(values, keys))


def _numbers(indices: pa.Array) -> Ints:
    return indices.cast(pa.int64()).fill_null(-1).to_numpy()


def find_keys(ours: pa.Array, theirs: pa.Array, name: str) -> Ints:
    """`find_rows` for the keys of samples and of their side shards."""
    rows = _find(ours, theirs)
    if len(shared := _shared(rows)):
        warn(
            f"{len(shared):,} keys stand for more than one sample, such as "
            f"{examples(theirs.take(shared[:6]).to_pylist())}, and all of those get the same row "
            f"of {name}. If they are different samples, give them different keys"
        )
    return rows


def find_keys_or_files(
    ours: pa.Array, theirs: pa.Array, name: str, urls: Callable[[], pa.Array]
) -> Ints:
    """`find_rows` for samples' keys, which a table may hold as file names.

    `urls` gives each sample's shard. One key in two shards is two samples, so its row is in doubt.
    """
    rows = _find(ours, theirs)
    if len(ours) and (rows < 0).all():
        rows = rows_of_keys(ours, theirs)
    if len(_shared(rows)):  # It may also be that a shard is read twice.
        _, distinct = np.unique(combination_codes([pa.array(rows), urls()]), return_index=True)
        if len(shared := _shared(rows[distinct])):
            raise WdsrayError(
                f"join(): {len(shared):,} keys stand for samples in several shards, such as "
                f"{examples(theirs.take(shared[:6]).to_pylist())}, and {name} cannot say which it "
                "means.\nFix: join on '__url__' or another column too. If they do share a row, "
                "pass key_pattern='(?P<name>.+)' to read(), and join on={'name': <its column>}"
            )
    return rows


def _shared(rows: Ints) -> Ints:
    return np.flatnonzero(np.bincount(rows[rows >= 0]) > 1)


def twins(ours: Sequence[Any], theirs: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs that differ only in type, letter case, punctuation or leading zeros."""
    spelled = {_folded(value): value for value in theirs}
    return [(value, spelled[_folded(value)]) for value in ours if _folded(value) in spelled]


def _folded(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return tuple(map(_folded, value))
    text = re.sub(r"\.0+$", "", unicodedata.normalize("NFKC", str(value)).casefold())
    return tuple(word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", text))
