"""A shard's index: where each sample's bytes lie, and the file that stores it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from wdsray.common import arrow
from wdsray.common.caching import cached_property
from wdsray.common.limits import Limits
from wdsray.errors import DataError, SampleError, ShardError
from wdsray.index.tar.grouping import group
from wdsray.index.tar.keys import KeyRule
from wdsray.index.tar.members import REPLACE, Listing, Pread, list_members

FORMAT = 2
BLOCK_ROWS = 512  # Rows under one checksum, so that a few rows are quick to check.
MEMBER = pa.struct(
    {"field": pa.string(), "offset": pa.int64(), "size": pa.int64(), "channel": pa.int32()}
)
SCHEMA = pa.schema({"key": pa.string(), "members": pa.list_(MEMBER)})
_ERRORS = {"shard": ShardError, "sample": SampleError}


@dataclasses.dataclass(frozen=True)
class ShardIndex:
    """The whole samples of one shard, and what was wrong with the rest.

    Attributes:
        rows: One row for each sample, in order of first appearance, with the columns of `SCHEMA`.
            Offsets are those of payloads in the uncompressed tar. In an index that came from a
            file, touch only the rows that `validate` has passed: Arrow follows offsets blindly.
        fields: For each field, the number of rows that have it.
        problems: A ShardError if the tar is damaged, then a SampleError for each withheld sample.
        digest: A hash of the rows and their header checksums. Moving or compressing the shard
            leaves it as it is.
        ignored: The number of files that belong to no sample, such as `README`.
        channels: For each field with channels, all of their labels in natural order.
        facts: JSON values about the shard as a whole, stored as they are.
    """

    rows: pa.RecordBatch
    fields: dict[str, int]
    problems: tuple[DataError, ...]
    digest: str
    ignored: int = 0
    channels: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    _checker: Checker | None = dataclasses.field(default=None, repr=False, compare=False)

    def to_bytes(self) -> bytes:
        """The index as an Arrow IPC file. Equal indexes give equal bytes."""
        if self._checker:
            self._checker.check(None)  # Or damaged rows would get sound checksums.
        problems = [
            ["shard" if isinstance(error, ShardError) else "sample", *error.args]
            for error in self.problems
        ]
        parts = {name: getattr(self, name) for name in ("fields", "digest", "ignored", "channels")}
        parts |= {"problems": problems, "facts": self.facts, "checksums": checksums(self.rows)}
        about = json.dumps(parts).encode()
        metadata = {
            "wdsray.format": str(FORMAT),
            "wdsray.about": about,
            "wdsray.about_crc": str(crc32(about)),
        }
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, SCHEMA.with_metadata(metadata)) as writer:
            writer.write_batch(self.rows)
        return sink.getvalue().to_pybytes()

    @classmethod
    def from_buffer(cls, buffer: bytes | memoryview | pa.Buffer) -> ShardIndex:
        """Open an index without copying or reading its rows.

        Raises ValueError if the file is damaged or has another version of the format.
        """
        try:
            reader = pa.ipc.open_file(pa.py_buffer(buffer))
            schema = reader.schema
            metadata = schema.metadata
            if (version := int(metadata[b"wdsray.format"])) != FORMAT:
                raise ValueError(f"it has format version {version}, not {FORMAT}")
            about = metadata[b"wdsray.about"]
            if crc32(about) != int(metadata[b"wdsray.about_crc"]) or not schema.equals(SCHEMA):
                raise ValueError("its description is damaged")
            rows = reader.get_batch(0).replace_schema_metadata()
            rows.validate()
            members = rows["members"].values
            if any(array.null_count for array in (*rows.columns, members, *members.flatten())):
                raise ValueError("it has missing values")
            parts = json.loads(about)
            checker = Checker(rows, **parts.pop("checksums"))
            problems = tuple(_ERRORS[kind](*args) for kind, *args in parts.pop("problems"))
            return cls(rows, problems=problems, _checker=checker, **parts)
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"not a usable wdsray index: {error}") from error

    def validate(self, rows: np.ndarray | None = None) -> None:
        """Raise ValueError if any of these rows has changed since it was written.

        By default all are read, and must also be well formed: a sidecar can come from anywhere.
        """
        if self._checker:
            self._checker.check(rows)
        if rows is None:
            self.rows.validate(full=True)
            offset, size, channel = map(arrow.numbers, self.rows["members"].values.flatten()[1:])
            if (offset < 0).any() or (size < 0).any() or (channel < -1).any():
                raise ValueError("not a usable wdsray index: a number in it is negative")

    def keys(self) -> pa.Array:
        """All keys, checked without reading the members."""
        if self._checker:
            self._checker.check_keys()
        return self.rows["key"]


def scan(
    pread: Pread, size: int, *, rule: KeyRule, limits: Limits, damage: str | None = None
) -> ShardIndex:
    """Index a tar of `size` bytes. Bad data is never raised: it goes into `problems`.

    Args:
        pread: Gives up to `n` bytes of the uncompressed tar for `(offset, n)`. Offsets mostly rise.
        damage: A fault that the decompressor found at the end of the data.
    """
    tar = list_members(pread, size, limits)
    if damage is not None:
        found = f"; the tar inside {tar.damage.problem}" if tar.damage else ""
        tar.damage = ShardError(damage + found, REPLACE)
    return index_listing(tar, rule, limits)


def index_listing(tar: Listing, rule: KeyRule, limits: Limits) -> ShardIndex:
    """The index of a tar that has these members."""
    grouping = group(tar, rule, limits)
    served = grouping.served()
    position, sample = grouping.position[served], grouping.sample[served]
    field, channel = grouping.field[served], grouping.channel[served]
    starts = np.flatnonzero(np.diff(sample, prepend=-1))
    offsets, sizes = (np.fromiter(n, np.int64)[position] for n in (tar.offsets, tar.sizes))
    members = strings(grouping.fields, field), offsets, sizes, channel
    rows = index_rows(strings(grouping.keys, sample[starts]), starts, *members)

    counts = np.bincount(field[channel <= 0], minlength=len(grouping.fields)).tolist()
    fields = {name: count for name, count in zip(grouping.fields, counts, strict=True) if count}
    digest = hashlib.sha256(np.frombuffer(b"".join(tar.checksums), "<u8")[position].tobytes())
    for piece in _content(rows):
        digest.update(piece)
    withheld = [error for _, error in sorted(grouping.withheld.items())]
    problems = (tar.damage, *withheld) if tar.damage else tuple(withheld)
    facts = {"doubtful_zeros": tar.doubtful_zeros} if tar.doubtful_zeros else {}
    return ShardIndex(
        rows, fields, problems, digest.hexdigest(), grouping.ignored, grouping.labels, facts
    )


def index_rows(
    keys: pa.Array, starts: np.ndarray, fields: pa.Array, *numbers: np.ndarray
) -> pa.RecordBatch:
    """Rows whose members begin at `starts`. `numbers` are their offsets, sizes and channels."""
    members = pa.StructArray.from_arrays([fields, *map(arrow.from_numbers, numbers)], fields=MEMBER)
    bounds = arrow.from_numbers(np.append(starts, len(fields)).astype(np.int32))
    return pa.RecordBatch.from_arrays(
        [keys, pa.ListArray.from_arrays(bounds, members)], schema=SCHEMA
    )


def strings(values: list[str], indices: np.ndarray) -> pa.Array:
    """Some of `values` as an array. `pa.array` would import pandas."""
    encoded = list(map(str.encode, values))
    bounds = pa.py_buffer(np.fromiter(map(len, [b"", *encoded]), np.int32).cumsum(dtype=np.int32))
    array = pa.StringArray.from_buffers(len(values), bounds, pa.py_buffer(b"".join(encoded)))
    return arrow.take(array, indices)


def _content(rows: pa.RecordBatch) -> Iterator[bytes]:
    """The values in `rows`, as bytes that do not depend on how Arrow pads or slices them."""
    field, *numbers = rows["members"].flatten().flatten()
    yield np.diff(arrow.numbers(rows["members"].offsets)).tobytes() if len(rows) else b""
    for texts in filter(len, (rows["key"], field)):
        _, offsets, data = texts.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
        yield np.diff(bounds).tobytes()
        yield data[int(bounds[0]) : int(bounds[-1])].to_pybytes()
    for array in numbers:
        yield arrow.numbers(array).tobytes()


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
    """Verifies stored rows against their checksums, each block once. Damage raises ValueError."""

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
