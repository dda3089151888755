"""Columns from the named groups of a regular expression over the keys."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.indexed import ColumnProvider, IndexedSource
from wdsray.columns.read_rows import Column, Rows
from wdsray.common.arrays import Ints
from wdsray.common.field_names import PLACE
from wdsray.errors import WdsrayError, examples

_BLOCK = 1 << 18  # keys


@dataclass(frozen=True)
class KeyPattern(ColumnProvider):
    """A group's column holds text, and is null where the group matches nothing."""

    pattern: str

    from_key = True

    def __post_init__(self) -> None:
        fix = (
            r"give a regular expression with named groups, such as r'(?P<plate>\w+)/(?P<well>\w+)'"
        )
        if not isinstance(self.pattern, str):
            raise TypeError(f"key_pattern={self.pattern!r:.80}: {fix}")
        try:
            names = self.names
        except re.error as error:
            raise ValueError(f"key_pattern={self.pattern!r} is wrong ({error}): {fix}") from None
        if not names:
            raise ValueError(f"key_pattern={self.pattern!r}: {fix}")
        if taken := [name for name in names if name in PLACE]:
            raise ValueError(
                f"key_pattern: {examples(taken)} is a column already; rename the group"
            )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(re.compile(self.pattern).groupindex)

    def apply(self, source: IndexedSource) -> str:
        self.add_to(source.rows)
        return self.pattern

    def add_to(self, rows: Rows) -> None:
        keys = rows.column("__key__")
        for number, name in enumerate(self.names):
            rows.columns[name] = Column(partial(self._group, keys, number))
        self._require_match(rows)

    def _require_match(self, rows: Rows) -> None:
        """The first key usually settles it."""
        search, keys = re.compile(self.pattern).search, rows.column("__key__")
        bounds = [0, *range(1, len(rows), _BLOCK), len(rows)]
        blocks = (keys.values(np.arange(*block)).to_pylist() for block in pairwise(bounds))
        if len(rows) and not any(any(map(search, block)) for block in blocks):
            first = keys.values(np.arange(min(len(rows), 4))).to_pylist()
            raise WdsrayError(
                f"key_pattern={self.pattern!r} matches no key; the keys look like "
                f"{examples(first, 3)}"
            )

    def _group(self, keys: Column, number: int, rows: Ints) -> pa.Array:
        texts = keys.values(rows).cast(pa.large_string())
        starts = range(0, max(len(rows), 1), _BLOCK)
        found = pa.concat_arrays([self._groups(texts[at : at + _BLOCK])[number] for at in starts])
        return pc.if_else(pc.equal(found, ""), None, found)

    def _groups(self, keys: pa.Array) -> list[pa.Array]:
        # Arrow makes no Python object for a key, but its \w is ASCII, it has no lookarounds, and
        # it takes {,2} for text.
        if not pc.string_is_ascii(keys).false_count and "{," not in self.pattern:
            with suppress(pa.ArrowInvalid):
                return pc.extract_regex(keys, self.pattern).flatten()
        found = list(map(re.compile(self.pattern).search, keys.to_pylist()))
        return [pa.array([m and m[name] for m in found], keys.type) for name in self.names]
