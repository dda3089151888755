"""Checksums of an index's rows, a block at a time, so that a few rows are quick to check."""

from __future__ import annotations

from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

BLOCK_ROWS = 512


class _Buffers:
    """The rows as plain memory, where a damaged offset gives a wrong slice and not a crash."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        _, key_ends, keys = rows["key"].buffers()
        _, ends, _, _, field_ends, fields, _, offsets, _, sizes, _, channels = rows[1].buffers()
        self.count, self._keys, self._fields = len(rows), _view(keys), _view(fields)
        self._key_ends, self._ends = _view(key_ends, "i"), _view(ends, "i")
        self._field_ends = _view(field_ends, "i")
        self._numbers = _view(offsets, "q"), _view(sizes, "q"), _view(channels, "i")

    def keys_crc(self, start: int, stop: int) -> int:
        return _strings_crc(self._key_ends[start : stop + 1], self._keys, 0)

    def block_crc(self, block: int) -> bytes:
        start, stop = block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, self.count)
        ends = self._ends[start : stop + 1]
        first, last, crc = ends[0], ends[-1], crc32(ends, self.keys_crc(start, stop))
        crc = _strings_crc(self._field_ends[first : last + 1], self._fields, crc)
        for numbers in self._numbers:
            crc = crc32(numbers[first:last], crc)
        return crc.to_bytes(4)


def checksums(rows: pa.RecordBatch) -> dict[str, Any]:
    """What a `Checker` of these rows needs, as JSON values. The rows must not be a slice."""
    buffers, count = _Buffers(rows), len(rows)
    blocks = b"".join(map(buffers.block_crc, range(-(-count // BLOCK_ROWS))))
    return {
        "count": count,
        "keys": buffers.keys_crc(0, count) if count else 0,
        "blocks": blocks.hex(),
    }


class Checker:
    """Holds stored rows against their checksums, each block once. Damage raises ValueError."""

    def __init__(self, rows: pa.RecordBatch, count: int, keys: int, blocks: str) -> None:
        if len(rows) != count:
            raise ValueError("its number of rows is damaged")
        self._rows, self._keys, self._blocks = rows, keys, blocks
        self._keys_checked = not count
        self._unchecked = np.ones(len(blocks) // 8, bool)
        self._left = len(self._unchecked)

    @cached_property
    def _buffers(self) -> _Buffers:
        return _Buffers(self._rows)

    def check(self, rows: np.ndarray | None) -> None:
        """Check the blocks that hold these rows, or all blocks."""
        if not self._left:
            return
        blocks = np.arange(len(self._unchecked)) if rows is None else rows // BLOCK_ROWS
        for block in set(blocks[self._unchecked[blocks]].tolist()):
            if self._buffers.block_crc(block).hex() != self._blocks[8 * block : 8 * block + 8]:
                raise ValueError("not a usable wdsray index: its rows are damaged")
            self._unchecked[block] = False
        self._left = int(np.count_nonzero(self._unchecked))

    def check_keys(self) -> None:
        if not self._keys_checked and self._buffers.keys_crc(0, len(self._rows)) != self._keys:
            raise ValueError("not a usable wdsray index: its keys are damaged")
        self._keys_checked = True


def _view(buffer: pa.Buffer | None, kind: Any = "B") -> memoryview:
    view = memoryview(buffer or b"").cast("B")
    return view[: len(view) - len(view) % np.dtype(kind).itemsize].cast(kind)


def _strings_crc(ends: memoryview, text: memoryview, crc: int) -> int:
    return crc32(text[ends[0] : ends[-1]], crc32(ends, crc)) if ends else crc
